"""A compiled program in a file.

It starts with a line that names the format and its version, a checksum of all that follows, and
the length of a JSON header. Then come the header and, from the next page on, the arrays and the
object code that the header points into.
"""

import json
import mmap
import os
import platform
import re
import struct
from typing import Any

import numpy as np

from eqsat_fusion.errors import Error, import_extra
from eqsat_fusion.files import PathLike, replacing
from eqsat_fusion.ir.dims import Symbolic, ceil_div
from eqsat_fusion.ir.tensor_type import TensorType
from eqsat_fusion.targets.cpu.runtime import image as records
from eqsat_fusion.targets.cpu.runtime.image import Image
from eqsat_fusion.targets.cpu.runtime.machine import machine
from eqsat_fusion.targets.saved_types import dump_type, frozen, plain, read_type

MAGIC, VERSION = b"eqsat-fusion native program", 2
_START = struct.Struct("<32s16sQ")  # the line, the checksum, the header's length
_CHECKED_FROM, _PAGE, _ALIGNMENT = 48, 4096, 64
_RECORDS = {
    kind.__name__: kind
    for kind in (
        Image,
        records.Routine,
        records.Place,
        records.HostStep,
        records.Extension,
        records.Failure,
        records.Launch,
        records.Stored,
    )
}
# In LLVM's names, the instructions beyond an architecture's base that Halide may use.
_OPTIONAL = re.compile(r"sse4\.|avx|amx|fma$|f16c|bmi|sve|dotprod|fullfp16|bf16|i8mm")


def _processor() -> dict[str, Any]:
    features = machine().llvm.get_host_cpu_features()
    return {
        "system": f"{platform.system()} on {platform.machine()}",
        "features": sorted(name for name, has in features.items() if has and _OPTIONAL.match(name)),
    }


def write_image(image: Image, path: PathLike) -> None:
    sections: list[Any] = []

    def section(data: Any) -> list[int]:
        start = sum(map(len, sections))
        sections.extend([data, bytes(-len(data) % _ALIGNMENT)])
        return [start, len(data)]

    def encoded(value: Any) -> Any:
        if isinstance(value, TensorType):
            return {"type": dump_type(value)}
        if isinstance(value, Symbolic):
            return {"size": plain(value)}
        if isinstance(value, bytes):
            return {"bytes": section(value)}
        if isinstance(value, np.ndarray):
            return {
                "array": [value.dtype.name, value.shape, section(value.reshape(-1).view(np.uint8))]
            }
        if isinstance(value, dict):
            return {"items": encoded(tuple(value.items()))}
        if hasattr(value, "_asdict"):
            return {
                type(value).__name__: {key: encoded(item) for key, item in value._asdict().items()}
            }
        return [*map(encoded, value)] if isinstance(value, tuple) else value

    header = json.dumps({**_processor(), "image": encoded(image)}).encode()
    parts = [
        struct.pack("<Q", len(header)),
        header,
        bytes(-(_START.size + len(header)) % _PAGE),
        *sections,
    ]
    checksum = import_extra("xxhash", "load").xxh3_128()
    for part in parts:
        checksum.update(part)
    with replacing(path) as draft, draft.open("wb") as file:
        file.writelines([(MAGIC + b" %d" % VERSION).ljust(31) + b"\n", checksum.digest(), *parts])


def read_image(path: PathLike) -> Image:
    content = _mapped(path)
    _, checksum, length = _START.unpack_from(content.data)
    if import_extra("xxhash", "load").xxh3_128_digest(content[_CHECKED_FROM:]) != checksum:
        raise Error(
            f"{path}: it is damaged or cut short; copy it again, or compile the model again"
        )
    header = json.loads(content[_START.size : _START.size + length].tobytes())
    _require_processor(path, header)
    data = content[ceil_div(_START.size + length, _PAGE) * _PAGE :]

    def decoded(value: Any) -> Any:
        if isinstance(value, list):
            return tuple(map(decoded, value))
        if not isinstance(value, dict):
            return value
        match next(iter(value.items())):
            case "type", entry:
                return read_type(entry)
            case "size", entry:
                return frozen(entry)
            case "bytes", (start, size):
                return data[start : start + size].tobytes()
            case "array", (dtype, shape, (start, size)):
                return data[start : start + size].view(dtype).reshape(shape)
            case "items", entry:
                return dict(decoded(entry))
            case name, fields:
                return _RECORDS[name](**{key: decoded(item) for key, item in fields.items()})

    return decoded(header["image"])


def _mapped(path: PathLike) -> np.ndarray:
    try:
        with open(os.fspath(path), "rb") as file:
            start = file.read(_START.size)
            if not (found := re.match(re.escape(MAGIC) + rb" (\d+)", start)):
                raise Error(
                    f"{path}: this is no compiled program; make one with `eqsat-fusion compile`"
                )
            if int(found[1]) > VERSION:
                raise Error(
                    f"{path}: it has version {int(found[1])} of the format, and this release "
                    f"reads up to {VERSION}; upgrade eqsat-fusion"
                )
            if len(start) < _START.size:
                raise Error(f"{path}: it is cut short; copy it again, or compile the model again")
            return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
    except OSError as error:
        raise Error(f"{path}: cannot read it ({error.strerror}); check the path") from None
    except TypeError:
        raise Error(f"{path!r} is no path; give that of a compiled program") from None


def _require_processor(path: PathLike, header: dict[str, Any]) -> None:
    here, advice = _processor(), "compile the model on this kind of machine"
    if header["system"] != here["system"]:
        raise Error(f"{path}: it is for {header['system']}, and this is {here['system']}; {advice}")
    if missing := [name for name in header["features"] if name not in here["features"]]:
        raise Error(
            f"{path}: it needs instructions that this CPU lacks ({', '.join(missing)}); {advice}"
        )
