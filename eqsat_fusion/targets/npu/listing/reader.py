"""Reads a listing back. It checks the syntax; the verifier checks what the program does."""

from __future__ import annotations

import functools
import json
import operator
import re
from typing import Any

from eqsat_fusion.errors import Error
from eqsat_fusion.files import PathLike, read_text
from eqsat_fusion.fusion.plan import Cost, Kernel, Role
from eqsat_fusion.ir.constants import Constant
from eqsat_fusion.ir.strided import Box
from eqsat_fusion.ir.types import TensorType
from eqsat_fusion.targets.npu.hardware import Hardware
from eqsat_fusion.targets.npu.isa.code import Code, Launch
from eqsat_fusion.targets.npu.isa.table import Routine, UopTable
from eqsat_fusion.targets.npu.isa.uops import Chunk, Tile, Uop, line_end, line_start
from eqsat_fusion.targets.npu.listing.encoding import read_form
from eqsat_fusion.targets.npu.listing.weights import read_constant
from eqsat_fusion.targets.npu.listing.writer import MAGIC, VERSION
from eqsat_fusion.targets.saved_nodes import read_node
from eqsat_fusion.targets.saved_types import natural, read_type

_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError)
_ADDRESS = re.compile(r"-?0x[0-9a-fA-F]+")


def is_listing(path: PathLike) -> bool:
    try:
        with open(path, "rb") as file:
            start = file.read(1024)
    except (OSError, ValueError):
        return False
    return MAGIC.encode() in start.replace(b"\0", b"")  # also in UTF-16


def read_listing(path: PathLike) -> tuple[Code, Hardware, str]:
    reader = _Reader(path)
    try:
        return reader.program()
    except Error as error:
        raise Error(f"{path}:{reader.number}: {error}") from None
    except _MALFORMED as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise Error(
            f"{path}:{reader.number}: this line is malformed ({cause}); save the program again"
        ) from None


class _Reader:
    hardware: Hardware

    def __init__(self, path: PathLike) -> None:
        self.path = path
        lines = enumerate(map(str.strip, read_text(path).split("\n")), 1)
        self.pending = [(number, line) for number, line in lines if line[:1] not in "#"][::-1]
        self.number = 1
        self.routines: dict[Any, Routine] = {}

    def _next(self) -> str:
        if not self.pending:
            raise Error("the listing ends too early; save the program again")
        self.number, line = self.pending.pop()
        return line

    def _at(self, *keywords: str) -> bool:
        return bool(self.pending) and self.pending[-1][1].partition(" ")[0] in keywords

    def _take(self, keyword: str) -> Any:
        found, _, data = self._next().partition(" ")
        if found != keyword:
            raise Error(f"expected a line that starts with {keyword!r}, not {found[:40]!r}")
        return json.loads(data)

    def program(self) -> tuple[Code, Hardware, str]:
        magic, _, version = self._next().rpartition(" ")
        if magic != MAGIC:
            raise Error(f"this is no listing; its first line must be '{MAGIC} {VERSION}'")
        if version not in map(str, range(1, VERSION + 1)):
            raise Error(
                f"this release reads versions 1 to {VERSION}, not {version}; upgrade eqsat-fusion"
            )
        self.hardware = Hardware.from_dict(self._take("hardware"))
        schedule, code = self._take("schedule"), self._code()
        if self.pending:
            raise Error(f"{self._next()[:40]!r} follows the program's outputs; remove it")
        return code, self.hardware, str(schedule)

    def _code(self) -> Code:
        types: dict[str, TensorType] = {}
        addresses, extensions = {}, {}
        constants: dict[str, dict[str, Constant]] = {"default": {}, "constant": {}}
        while self._at("tensor"):
            data = self._take("tensor")
            name = data["name"]
            types[name] = read_type(data["type"])
            if "address" in data:
                _require_static(name, types)
                addresses[name] = natural(data["address"])
            if "head_of" in data:
                extensions[_require_static(name, types)] = data["head_of"]
            for key in constants.keys() & data.keys():
                constants[key][name] = read_constant(data[key], self.path)
                if key == "constant" and constants[key][name].type != types[name]:
                    raise Error(f"the data of {name!r} is not {types[name]}")
        for head, extension in extensions.items():
            storage = types[_require_static(extension, types)]
            if not _is_head(types[head].sizes, storage) or types[head].dtype != storage.dtype:
                raise Error(f"{head!r} is {types[head]}, which is no head of {storage}")
        inputs = _names(self._take("inputs"), types)
        steps: list[Kernel] = []
        while self._at("alias", "launch", "host"):
            if self._at("alias"):
                source, target = (_require_static(name, types) for name in self._take("alias"))
                steps.append(Kernel((), (), (source,), (target,), Cost(), Role.ALIAS))
            else:
                is_launch = self._at("launch")
                steps.append(self._launch(types, extensions) if is_launch else self._host(types))
        outputs = tuple((str(name), _names([at], types)[0]) for name, at in self._take("outputs"))
        defaults, fixed = constants.values()
        return Code(
            types, inputs, defaults, fixed, tuple(steps), outputs, addresses, extensions=extensions
        )

    def _host(self, types: dict[str, TensorType]) -> Kernel:
        data = self._take("host")
        node, (ops, origins, cost) = read_node(data["node"]), _described(data)
        inputs, outputs = _names(data["inputs"], types), _names(data["outputs"], types)
        if (len(inputs), len(outputs)) != (len(node.inputs), len(node.outputs)):
            raise Error("the tensors of this call do not match its node")
        bodies = tuple(self._code() for _ in range(data["bodies"]))
        trips = node.foreign.trips() if node.foreign and bodies else ()
        if len(list(map(natural, trips))) != len(bodies):
            raise Error(f"the bodies of {node.name!r} do not match its node")
        return Kernel(ops, origins, inputs, outputs, cost, Role.HOST, node=node).with_bodies(bodies)

    def _launch(self, types: dict[str, TensorType], extensions: dict[str, str]) -> Launch:
        data = self._take("launch")
        (ops, origins, cost), tensors = _described(data), _names(data["tensors"], types)
        ports = tuple(types[_require_static(extensions.get(name, name), types)] for name in tensors)
        first, stop = map(natural, data["outputs"])
        resident = {natural(port): natural(at) for port, at in data.get("resident", [])}
        if not first < stop <= len(ports) or any(port >= len(ports) for port in resident):
            raise Error("its outputs and resident ports must be among its tensors")
        heads = {natural(port): tuple(map(natural, sizes)) for port, sizes in data.get("heads", [])}
        if not all(port < len(ports) and _is_head(heads[port], ports[port]) for port in heads):
            raise Error("each of its heads must be the start of one of its tensors")
        outputs, reserved = range(first, stop), natural(data.get("reserved", 0))
        tiling = {name: natural(size) for name, size in data.get("tiling", {}).items()}
        texts, forms, starts = [], [], []
        while self._at("form"):
            texts.append(self.pending[-1][1])
            forms.append(read_form(self._take("form"), ports, self.hardware))
            starts.append(line_start(forms[-1], tensors))
        numbers, ends = [], []
        while self._at("LOAD", "EXEC", "VECTOR", "STORE"):
            line = self._next()
            start = starts[natural(int(line.rpartition(" ; ")[2].partition(" ")[0]))]
            if not line.startswith(start):
                raise Error(f"a uOp of this form starts with {start!r}")
            numbers.append(self.number)
            ends.append(line[len(start) :])
        key = (ports, outputs, reserved, *resident.items(), *heads.items(), *texts, *ends)
        if key not in self.routines:
            uops = []
            for self.number, end in zip(numbers, ends, strict=True):
                uops.append(_uop(end, forms))
            self.routines[key] = Routine(
                UopTable.of(uops), ports, outputs, resident, reserved, heads
            )
        read, written = tensors[:first] + tensors[stop:], tensors[first:stop]
        return Launch(
            ops, origins, read, written, cost, Role.TILED, routine=self.routines[key], tiling=tiling
        )


def _names(names: Any, types: dict[str, TensorType]) -> tuple[str, ...]:
    for name in names:
        if name not in types:
            raise Error(f"no 'tensor' line declares {name!r}")
    return tuple(names)


def _require_static(name: str, types: dict[str, TensorType]) -> str:
    tensor_type = types[_names([name], types)[0]]
    if not tensor_type.is_static or tensor_type.known_dtype is None:
        raise Error(f"{name!r} is {tensor_type}, and needs a known size here")
    return name


def _is_head(sizes: tuple[int, ...], storage: TensorType) -> bool:
    return len(sizes) == storage.rank and all(map(operator.le, sizes, storage.sizes))


def _described(data: Any) -> tuple[tuple[str, ...], tuple[str, ...], Cost]:
    cost = Cost(**{key: natural(value) for key, value in data["cost"].items()})
    return tuple(map(str, data["ops"])), tuple(map(str, data["origins"])), cost


def _numbers(text: str) -> tuple[int, ...]:
    return tuple(natural(int(digits)) for digits in re.findall(r"\d+", text))


@functools.lru_cache(1 << 12)
def _box(text: str) -> Box:
    if not re.fullmatch(r"\[(\d+:\d+(,\d+:\d+)*)?\]", text):
        raise ValueError(f"{text!r} is no box")
    ends = _numbers(text)
    return tuple(zip(ends[::2], ends[1::2], strict=True))


def _uop(end: str, forms: list[Uop]) -> Uop:
    head, _, details = end.rpartition(" ; ")
    number, *words = details.split()
    form = forms[int(number)]
    position = _numbers(head.partition(")")[0])
    addresses = [natural(int(word, 16)) for word in _ADDRESS.findall(head)]

    def placed(operand: Any) -> Any:
        if not isinstance(operand, Tile):
            return operand
        box, _, held = words.pop(0).partition("of")
        return operand._replace(address=addresses.pop(0), held=_box(held or box), box=_box(box))

    sources, target = tuple(map(placed, form.sources)), placed(form.target)
    remote = form.remote and form.remote._replace(box=_box(words.pop(0)))
    chunk = Chunk()
    if words:
        index, of, share = re.split("[/@]", words.pop())
        chunk = Chunk(natural(int(index)), natural(int(of)), float(share))
    uop = Uop(form.engine, position, target, sources, remote, form.operation, chunk, form.product)
    spelled = _ADDRESS.sub(lambda found: f"{int(found[0], 16):#06x}", head)
    if words or spelled.split() != line_end(uop, True).split():
        raise ValueError("its operands do not match its form")
    return uop
