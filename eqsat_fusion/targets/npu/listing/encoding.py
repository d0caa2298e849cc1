"""The parts of a program as JSON data, and back."""

from __future__ import annotations

import base64
from collections.abc import Sequence
from typing import Any

import numpy as np

from eqsat_fusion.ir.ops import OPS, Kind
from eqsat_fusion.ir.strided import Strided
from eqsat_fusion.ir.types import TensorType
from eqsat_fusion.targets.npu.hardware import Hardware, rates
from eqsat_fusion.targets.npu.hardware.sections import ONE_BIT
from eqsat_fusion.targets.npu.isa.uops import Operation, Remote, Tile, Uop
from eqsat_fusion.targets.npu.tiling.accumulators import fields, record
from eqsat_fusion.targets.npu.tiling.nest import Engine
from eqsat_fusion.targets.saved_nodes import dump_op, read_attrs
from eqsat_fusion.targets.saved_types import (
    LARGEST,
    dump_type,
    natural,
    plain,
    read_dtype,
    read_type,
)


def read_static_type(data: Any) -> TensorType:
    tensor_type = read_type(data)
    if not tensor_type.is_static or tensor_type.known_dtype is None:
        raise ValueError("data needs a known shape and dtype")
    return tensor_type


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
        data |= {**dump_op(op, attrs), "shapes": plain(shapes)}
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
        dtypes = [*map(read_dtype, names)]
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
    operation = Operation(data["op"], read_attrs(data), shapes)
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
