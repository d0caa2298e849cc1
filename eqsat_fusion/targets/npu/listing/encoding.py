"""The parts of a program as JSON data, and back."""

from __future__ import annotations

import base64
from collections.abc import Sequence
from typing import Any

import numpy as np

from eqsat_fusion.errors import Error, unknown
from eqsat_fusion.frontends.onnx.foreign import dump_foreign, restore_foreign
from eqsat_fusion.ir.dims import Call, Symbolic
from eqsat_fusion.ir.graph import Graph, Node
from eqsat_fusion.ir.ops import OPS, Kind
from eqsat_fusion.ir.strided import Strided
from eqsat_fusion.ir.types import Attrs, TensorType
from eqsat_fusion.targets.npu.hardware import Hardware, rates
from eqsat_fusion.targets.npu.hardware.sections import LARGEST, ONE_BIT
from eqsat_fusion.targets.npu.isa.uops import Operation, Remote, Tile, Uop
from eqsat_fusion.targets.npu.tiling.accumulators import fields, record
from eqsat_fusion.targets.npu.tiling.nest import Engine


def plain(value: Any) -> Any:
    """An attribute or a shape."""
    if isinstance(value, Symbolic):
        return {"terms": plain(value.terms)}
    if isinstance(value, Call):
        return {"call": plain((value.function, value.left, value.right))}
    if isinstance(value, tuple):
        return list(map(plain, value))
    return value.item() if isinstance(value, np.generic) else value


def frozen(data: Any) -> Any:
    if isinstance(data, dict):
        return Symbolic(frozen(data["terms"])) if "terms" in data else Call(*frozen(data["call"]))
    return tuple(map(frozen, data)) if isinstance(data, list) else data


def dump_type(tensor_type: TensorType) -> list[Any]:
    dtype = tensor_type.known_dtype
    return [None if dtype is None else str(dtype), plain(tensor_type.known_shape)]


def read_type(data: Any) -> TensorType:
    dtype, shape = data
    if shape is not None:
        shape = tuple(dim if isinstance(dim, Symbolic) else natural(dim) for dim in frozen(shape))
    return TensorType(shape, None if dtype is None else _read_dtype(dtype))


def _read_dtype(name: Any) -> np.dtype:
    if not isinstance(name, str):
        raise ValueError(f"{name!r} is no dtype")
    return np.dtype(name)


def read_static_type(data: Any) -> TensorType:
    tensor_type = read_type(data)
    if not tensor_type.is_static or tensor_type.known_dtype is None:
        raise ValueError("data needs a known shape and dtype")
    return tensor_type


def natural(value: Any) -> int:
    if type(value) is not int or not 0 <= value <= LARGEST:
        raise ValueError(f"{value!r} is no whole number up to 2^50")
    return value


def dump_array(array: np.ndarray) -> dict[str, Any]:
    described = {"type": dump_type(TensorType(array.shape, array.dtype))}
    if array.dtype.hasobject:
        strings = [s.decode() if isinstance(s, bytes) else s for s in array.ravel().tolist()]
        return described | {"strings": strings}
    return described | {"bytes": base64.b64encode(array.tobytes()).decode()}


def read_array(data: Any) -> np.ndarray:
    tensor_type = read_static_type(data["type"])
    if "strings" in data:
        return np.array(data["strings"], object).reshape(tensor_type.sizes)
    content = base64.b64decode(data["bytes"], validate=True)
    return np.frombuffer(content, tensor_type.dtype).reshape(tensor_type.sizes)


def _dump_op(op: str, attrs: Attrs) -> dict[str, Any]:
    data = {"op": op, "attrs": {key: plain(value) for key, value in attrs.items()}}
    return data | {"definition": OPS[op].digest} if OPS[op].digest else data


def _read_attrs(data: Any) -> Attrs:
    op, digest = data["op"], data.get("definition", "")
    if op not in OPS and not digest:
        raise unknown("op", op, OPS)
    if op not in OPS or OPS[op].digest != digest:
        state = "has another definition here" if op in OPS else "is not defined here"
        raise Error(f"the op {op} {state}; call ef.define_op as the program that saved it did")
    return OPS[op].attrs({key: frozen(value) for key, value in data["attrs"].items()})


def dump_node(node: Node) -> dict[str, Any]:
    tensors = [[dump_type(t.type) for t in side] for side in (node.inputs, node.outputs)]
    data = {"name": node.name, "op": node.op, "types": tensors}
    if node.foreign is None:
        return data | _dump_op(node.op, node.attrs)
    return data | {"foreign": dump_foreign(node.foreign)}


def read_node(data: Any) -> Node:
    scratch = Graph()
    inputs, outputs = (
        tuple(scratch.add_input("tensor", read_type(entry)) for entry in side)
        for side in data["types"]
    )
    name, op = str(data["name"]), str(data["op"])
    if "foreign" not in data:
        return Node(name, op, inputs, _read_attrs(data), outputs)
    return Node(name, op, inputs, Attrs(), outputs, foreign=restore_foreign(data["foreign"]))


def dump_form(uop: Uop, hardware: Hardware) -> dict[str, Any]:
    """What a uOp shares with the others of its step: all but its addresses, boxes and chunk."""

    def operand(source: Tile | np.ndarray) -> Any:
        if not isinstance(source, Tile):
            return dump_array(source)
        entry = [source.value, *map(str, fields(source.dtype))]
        is_usual = source.itemsize == rates.itemsize(hardware, source.dtype)
        return entry if is_usual else [*entry, source.itemsize]

    data: dict[str, Any] = {"engine": uop.engine.value, "sources": list(map(operand, uop.sources))}
    if uop.target is not None:
        data["target"] = operand(uop.target)
    if uop.remote is not None:
        data |= {
            "port": uop.remote.port,
            "view": plain(uop.remote.view),
            "itemsize": uop.remote.itemsize,
        }
        if uop.remote.layout is not rates.Layout.STRIDED:
            data["layout"] = uop.remote.layout.value
    if uop.operation is not None:
        op, attrs, shapes = uop.operation
        data |= {**_dump_op(op, attrs), "shapes": plain(shapes)}
    return data


def _read_view(shape: Any, strides: Any, offset: Any) -> Strided:
    if len(strides) != len(shape) or any(type(stride) is not int for stride in strides):
        raise ValueError("a view needs an integer stride for each axis")
    return Strided(tuple(map(natural, shape)), tuple(strides), natural(offset))


def _read_itemsize(value: Any) -> float:
    if type(value) not in (int, float) or not ONE_BIT <= value <= LARGEST:
        raise ValueError(f"{value!r} is no size of an element")
    return value


def read_form(data: Any, ports: Sequence[TensorType], hardware: Hardware) -> Uop:
    """An element whose size is not given has that of an activation."""

    def operand(entry: Any) -> Any:
        if isinstance(entry, dict):
            return read_array(entry)
        value, *names = entry
        size = None if isinstance(names[-1], str) else _read_itemsize(names.pop())
        dtypes = [*map(_read_dtype, names)]
        dtype = record(dtypes) if dtypes[1:] else dtypes[0]
        return Tile(natural(value), dtype, size or rates.itemsize(hardware, dtype), 0, (), ())

    engine = Engine(data["engine"])
    uop = Uop(engine, (), None, tuple(map(operand, data["sources"])))
    if engine is not Engine.STORE:
        uop = uop._replace(target=operand(list(data["target"])))
    if engine in (Engine.LOAD, Engine.STORE):
        port = natural(data["port"])
        size = _read_itemsize(data.get("itemsize", rates.itemsize(hardware, ports[port].dtype)))
        view, layout = _read_view(*data["view"]), rates.Layout(data.get("layout", "strided"))
        if layout is rates.Layout.PIXELS and len(view.shape) < 3:
            raise ValueError("only an image has pixels")
        uop = uop._replace(remote=Remote(port, view, size, layout, ()))
    operands = len(uop.sources) + (engine is Engine.LOAD)
    if "op" not in data and uop.remote is not None and operands == 1:
        return uop
    shapes = tuple(tuple(map(natural, shape)) for shape in data["shapes"])
    operation = Operation(data["op"], _read_attrs(data), shapes)
    spec = OPS[operation.op]
    if spec.description is None or operands != len(shapes) - 1:
        raise ValueError(f"{spec.name} is no primitive op of {operands} operands")
    try:
        axes = {region.axis for maps in spec.regions(operation.attrs, *shapes) for region in maps}
    except (IndexError, ValueError):
        axes = {-1}
    if not axes <= {None, *range(len(shapes[0]))}:
        raise ValueError(f"the attributes of {spec.name} do not suit its shapes")
    product = spec.product(operation.attrs, *shapes)
    runs_on = Engine.LOAD if spec.kind is Kind.GATHER else Engine.VECTOR
    is_activation = engine is Engine.STORE and spec.on_store
    if engine is not (Engine.MATRIX if product else runs_on) and not is_activation:
        raise ValueError(f"{spec.name} does not run on the {engine.value} engine")
    return uop._replace(operation=operation, product=product)
