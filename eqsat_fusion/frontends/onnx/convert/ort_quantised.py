"""ONNX Runtime's quantised ops. Most are a float op between a dequantisation and a quantisation."""

from collections.abc import Callable, Sequence

import numpy as np

from eqsat_fusion.errors import Error
from eqsat_fusion.frontends.onnx.convert.quantised import (
    by_row_or_column,
    dynamically_quantised,
    integer_product,
    single,
    zero_point,
)
from eqsat_fusion.frontends.onnx.convert.registry import Converter, converts_quantised
from eqsat_fusion.frontends.onnx.convert.windows import pooled
from eqsat_fusion.frontends.onnx.importer.scope import AT_RUN_TIME, Inexpressible, Site
from eqsat_fusion.frontends.onnx.protos import ORT_DOMAIN
from eqsat_fusion.ir.constants import Constant
from eqsat_fusion.ir.dims import ceil_div, conflict
from eqsat_fusion.ir.ops.quantised import BYTES
from eqsat_fusion.ir.quantisation import along_axis, check_scale, in_blocks
from eqsat_fusion.ir.tensor import Tensor
from eqsat_fusion.ir.types import FLOAT32, NIBBLES, TensorType

_LEVELS = {4: NIBBLES[1], 8: BYTES[1]}
_SMALLEST_BLOCK = 16


def _converts(*ops: str) -> Callable[[Converter], Converter]:
    return converts_quantised(*(f"{ORT_DOMAIN}.{op}" for op in ops))


def _given(site: Site, index: int) -> Tensor:
    if (tensor := site.input(index)) is None:
        raise Error(f"its input number {index} is missing")
    return tensor


def _dequantised(site: Site, first: int) -> Tensor:
    """Of the value, the scale and the zero point that stand from input `first` on."""
    q, scale = _given(site, first), _given(site, first + 1)
    check_scale(scale)
    zero = zero_point(site, first + 2, q.dtype)
    return site.add("DequantizeLinear", q, single(site, scale), single(site, zero))


def _quantised(site: Site, y: Tensor, first: int, dtype: np.dtype) -> Tensor:
    scale, zero = _given(site, first), zero_point(site, first + 1, dtype)
    check_scale(scale, is_divisor=True)
    parameters = (single(site, each) for each in (scale, zero))
    return site.add("QuantizeLinear", y, *parameters, to=zero.dtype.name)


@_converts("QLinearAdd", "QLinearMul")
def _binary(site: Site) -> Tensor:
    y = site.add(site.op.removeprefix("QLinear"), _dequantised(site, 0), _dequantised(site, 3))
    return _quantised(site, y, 6, site.x.dtype)


@_converts("QLinearWhere")
def _where(site: Site) -> Tensor:
    y = site.add("Where", site.x, _dequantised(site, 1), _dequantised(site, 4))
    return _quantised(site, y, 7, _given(site, 1).dtype)


@_converts("QLinearConcat")
def _concat(site: Site) -> Tensor:
    parts = [_dequantised(site, first) for first in range(2, len(site.inputs), 3)]
    (axis,) = site.axes([_whole_number(site, "axis")], parts[0].ndim)
    return _quantised(site, site.add("Concat", *parts, axis=axis), 0, _given(site, 2).dtype)


def _softmax(site: Site, x: Tensor) -> Tensor:
    (axis,) = site.axes([site.attrs.get("axis", -1)])
    is_flattened = _whole_number(site, "opset") < 13
    return site.add("Softmax", x, axes=tuple(range(axis, x.ndim if is_flattened else axis + 1)))


_UNARY: dict[str, Callable[[Site, Tensor], Tensor]] = {
    "QLinearSigmoid": lambda site, x: site.add("Sigmoid", x),
    "QLinearLeakyRelu": lambda site, x: site.add(
        "LeakyRelu", x, alpha=site.attrs.get("alpha", 0.01)
    ),
    "QLinearGlobalAveragePool": lambda site, x: site.add("GlobalAveragePool", x),
    "QLinearAveragePool": lambda site, x: pooled(site, "AveragePool", x),
    "QLinearSoftmax": _softmax,
}


@_converts(*_UNARY)
def _unary(site: Site) -> Tensor:
    site.require(not site.attrs.get("channels_last"), "its channels come last")
    return _quantised(site, _UNARY[site.op](site, _dequantised(site, 0)), 3, site.x.dtype)


def _rescaled(site: Site, total: Tensor, scales: Sequence[Tensor], bias: Tensor | None) -> Tensor:
    for scale in scales:
        check_scale(scale)
    y = site.add("DequantizeLinear", total, site.add("Mul", *scales))
    return y if bias is None else site.add("Add", y, bias)


@_converts("QGemm")
def _gemm(site: Site) -> Tensor:
    a, b = (
        site.add("Transpose", _given(site, at), perm=(1, 0))
        if site.attrs.get(flag)
        else _given(site, at)
        for at, flag in ((0, "transA"), (3, "transB"))
    )
    total = integer_product(site, a, b, zero_point(site, 2, a.dtype), zero_point(site, 5, b.dtype))
    total = total if (bias := site.input(6)) is None else site.add("Add", total, bias)
    alpha = site.constant(np.array(site.attrs.get("alpha", 1), FLOAT32))
    a_scale = site.add("Mul", single(site, _given(site, 1)), alpha)
    y = _rescaled(site, total, (a_scale, along_axis(site.add, _given(site, 4), b, 1)), None)
    return y if site.input(7) is None else _quantised(site, y, 7, a.dtype)


@_converts("DynamicQuantizeMatMul")
def _dynamic_product(site: Site) -> Tensor:
    (a, a_scale, a_zero), b = dynamically_quantised(site, site.x), _given(site, 1)
    total = integer_product(site, a, b, a_zero, zero_point(site, 3, b.dtype))
    scales = (a_scale, by_row_or_column(site, _given(site, 2), b, -1))
    return _rescaled(site, total, scales, site.input(4))


@_converts("MatMulIntegerToFloat")
def _product_to_float(site: Site) -> Tensor:
    a, b, a_scale, b_scale = (_given(site, at) for at in range(4))
    site.require(a_scale.dtype == FLOAT32, "its scales are in half precision")
    total = integer_product(site, a, b, zero_point(site, 4, a.dtype), zero_point(site, 5, b.dtype))
    scales = (by_row_or_column(site, a_scale, a, -2), by_row_or_column(site, b_scale, b, -1))
    return _rescaled(site, total, scales, site.input(6))


def _whole_number(site: Site, name: str, default: int | None = None) -> int:
    if not isinstance(value := site.attrs.get(name, default), int):
        raise Error(f"its attribute {name} is missing, or no whole number")
    return value


def _by_depth(
    site: Site, given: Tensor, columns: int, shape: tuple[int, int], width: int = 0
) -> Tensor:
    """A tensor stored column by column, as [*shape, columns]. With a `width` it is packed."""
    if (stored := given.constant) is None:
        raise Inexpressible(AT_RUN_TIME)
    count = shape[0] * shape[1]
    length = ceil_div(count, 2) if width == 4 else count
    if given.type.size != columns * length or (width and given.dtype != BYTES[1]):
        wanted = f"{columns * length:,} {'bytes' if width else 'values'}"
        raise Error(
            f"{given.name!r} is {given.type}, but its K, N, bits and block_size need {wanted}"
        )
    result = TensorType((*shape, columns), _LEVELS[width] if width else given.dtype)

    def load() -> np.ndarray:
        rows = np.ascontiguousarray(stored.value().reshape(columns, length).T)
        if width == 4:
            rows = np.stack([rows & 15, rows >> 4], 1).reshape(-1, columns)[:count]
        return rows.view(result.dtype).reshape(result.sizes)

    return site.constant(Constant(result, load, absence=stored.absence))


@_converts("MatMulNBits")
def _blocked_product(site: Site) -> Tensor:
    depth, columns, size = (_whole_number(site, name) for name in ("K", "N", "block_size"))
    width, x = _whole_number(site, "bits", 4), site.x
    if size < _SMALLEST_BLOCK or size & (size - 1):
        raise Error(f"its block_size is {size}; expected a power of 2, from {_SMALLEST_BLOCK} up")
    if not x.ndim or conflict(x.shape[-1], depth) or min(depth, columns) < 1:
        raise Error(f"its K is {depth} and its N {columns}, which do not fit its input {x.type}")
    site.require(width in _LEVELS, f"its weights have {width} bits")
    site.require(site.input(4) is None, "its blocks are listed in g_idx")
    site.require(x.shape[-1] == depth, AT_RUN_TIME)
    blocks, zero = ceil_div(depth, size), site.input(3)
    check_scale(_given(site, 2))
    q = _by_depth(site, _given(site, 1), columns, (blocks, size), width)
    scale = _by_depth(site, _given(site, 2), columns, (blocks, 1))
    if zero is None:
        zero = site.constant(np.array(1 << (width - 1), _LEVELS[width]))
    else:
        zero = _by_depth(site, zero, columns, (blocks, 1), width if zero.dtype in BYTES else 0)
    y = site.add("MatMulNBits", x, q, scale, zero)
    return y if (bias := site.input(5)) is None else site.add("Add", y, bias)


def _nibbles(site: Site, packed: Tensor, length: int) -> Tensor:
    """Bytes that hold two elements each along the last axis, as uint4."""
    if (stored := packed.constant) is None:
        raise Inexpressible(AT_RUN_TIME)
    if packed.shape[-1] != ceil_div(length, 2):
        raise Error(f"{packed.name!r} is {packed.type}, which does not hold {length} values a row")
    result = TensorType((*packed.shape[:-1], length), _LEVELS[4])

    def load() -> np.ndarray:
        data = stored.value()
        pairs = np.stack([data & 15, data >> 4], -1).reshape(*data.shape[:-1], -1)
        return np.ascontiguousarray(pairs[..., :length]).view(result.dtype)

    return site.constant(Constant(result, load, absence=stored.absence))


@_converts("GatherBlockQuantized")
def _blocked_gather(site: Site) -> Tensor:
    q, indices, scale, zero = site.x, _given(site, 1), _given(site, 2), site.input(3)
    gathered, axis = site.axes(
        [site.attrs.get("gather_axis", 0), site.attrs.get("quantize_axis", 1)]
    )
    size, width = _whole_number(site, "block_size", 128), _whole_number(site, "bits", 4)
    site.require(gathered != axis, "it gathers along the axis of its blocks")
    site.require(width in _LEVELS, f"its weights have {width} bits")
    site.require(q.type.is_static and scale.type.is_static, AT_RUN_TIME)
    check_scale(scale)
    middle = 0
    if q.dtype == BYTES[1]:
        middle = 1 << (width - 1)
        if width == 4:
            q = _nibbles(site, q, 2 * q.type.sizes[-1])
            zero = None if zero is None else _nibbles(site, zero, scale.type.sizes[-1])
    given = (q, scale) if zero is None else (q, scale, zero)
    q, *parameters = (site.add("Gather", each, indices, axis=gathered) for each in given)
    if zero is None:
        parameters.append(site.constant(np.array(middle, q.dtype)))
    axis += indices.ndim - 1 if axis > gathered else 0
    return in_blocks(site.add, "DequantizeLinear", q, parameters, axis, size)
