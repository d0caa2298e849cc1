"""Functions that add ops to a graph. Op names are ONNX's; arguments follow numpy and PyTorch."""

import itertools
from collections.abc import Callable, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np

from eqsat_fusion.errors import Error, unknown
from eqsat_fusion.ir.constants import Constant
from eqsat_fusion.ir.dims import Symbolic
from eqsat_fusion.ir.ops.quantised import LEVELS, SCALES
from eqsat_fusion.ir.quantisation import along_axis, check_scale, in_blocks
from eqsat_fusion.ir.tensor import Tensor, copied, promoted, whole_numbers
from eqsat_fusion.ir.types import FLOAT32, FLOATS, broadcast_shapes

Axes = int | Sequence[int] | None
PerAxis = int | Sequence[int]


def _tensor(x: Any, beside: Any = None) -> Tensor:
    """`x` itself, or an array as a constant of its own dtype in the graph of `beside`."""
    if isinstance(beside, Tensor) and isinstance(x, int | list | np.ndarray | np.integer):
        return beside.graph.add_constant(None, copied(x))
    return promoted(x)[0]


def _real(what: str, value: Any) -> float:
    if not isinstance(value, Real):
        raise Error(f"{what} is {value!r}; give a number")
    return float(value)


def _function(op: str) -> Callable[..., Tensor]:
    def function(*operands: Any, **attrs: Any) -> Tensor:
        first, *rest = promoted(*operands)
        numbers = {key: _real(key, attrs[key]) for key in attrs.keys() & {"alpha", "beta"}}
        return first.apply(op, *rest, **attrs | numbers)

    function.__doc__ = f"ONNX's {op}."
    return function


abs = _function("Abs")
add = _function("Add")
ceil = _function("Ceil")
cos = _function("Cos")
div = _function("Div")  # truncates on integers, unlike `/`
elu = _function("Elu")
equal = _function("Equal")
erf = _function("Erf")
exp = _function("Exp")
floor = _function("Floor")
gemm = _function("Gemm")
global_average_pool = _function("GlobalAveragePool")
hard_sigmoid = _function("HardSigmoid")
hard_swish = _function("HardSwish")
is_nan = _function("IsNaN")
leaky_relu = _function("LeakyRelu")
log = _function("Log")
matmul = _function("MatMul")
maximum = _function("Max")
minimum = _function("Min")
mish = _function("Mish")
mul = _function("Mul")
neg = _function("Neg")
pow = _function("Pow")
reciprocal = _function("Reciprocal")
relu = _function("Relu")
round = _function("Round")
sigmoid = _function("Sigmoid")
sign = _function("Sign")
sin = _function("Sin")
softplus = _function("Softplus")
sqrt = _function("Sqrt")
sub = _function("Sub")
swish = silu = _function("Swish")
tanh = _function("Tanh")


def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    if approximate not in ("none", "tanh"):
        raise unknown("approximation", approximate, ("none", "tanh"))
    return _tensor(x).apply("Gelu", approximate=approximate)


def _number(x: Tensor, value: float | None) -> float | None:
    """`value` as x's dtype holds it."""
    if value is None:
        return None
    constant = x.lift(value).constant
    if constant is None or constant.type.size != 1:
        raise Error(f"{value!r} must be one number; for tensors use minimum and maximum")
    held = constant.value().item()
    if x.dtype not in FLOATS and held != value:
        raise Error(f"{x!r} cannot hold {value!r}; convert it with astype first")
    return held


def clip(x: Tensor, min: float | None = None, max: float | None = None) -> Tensor:
    return _tensor(x).apply("Clip", min=_number(x, min), max=_number(x, max))


def where(condition: Tensor, x: Any, y: Any) -> Tensor:
    """x where the condition holds, else y. Two plain numbers give float32."""
    condition = _tensor(condition, x if isinstance(x, Tensor) else y)
    if not isinstance(x, Tensor) and not isinstance(y, Tensor):
        x = condition.graph.add_constant(None, Constant.of(np.array(x, np.float32)))
    return condition.apply("Where", *promoted(x, y))


def dropout(x: Tensor, mask: Tensor, ratio: float = 0.5) -> Tensor:
    """x / (1 − ratio) where the given mask is true, else zero."""
    if not 0 <= _real("the dropout ratio", ratio) < 1:
        raise Error(f"the dropout ratio is {ratio}; it must be at least 0 and below 1")
    return _tensor(x).apply("Dropout", _tensor(mask, x).astype("bool"), ratio=float(ratio))


def cast(x: Tensor, dtype: Any) -> Tensor:
    return _tensor(x).astype(dtype)


def reshape(x: Tensor, shape: Sequence[int]) -> Tensor:
    return _tensor(x).reshape(shape)


def transpose(x: Tensor, perm: Sequence[int] = ()) -> Tensor:
    return _tensor(x).transpose(perm)


def expand(x: Tensor, shape: Sequence[int]) -> Tensor:
    """Broadcast to `shape`, in which -1 keeps an axis's size."""
    sizes = list(whole_numbers("the shape", shape))
    for axis in range(-min(len(sizes), _tensor(x).ndim), 0):
        sizes[axis] = x.shape[axis] if sizes[axis] == -1 else sizes[axis]
    if any(isinstance(size, int) and size < 0 for size in sizes):
        raise Error(f"{x!r} cannot expand to {shape}; only an axis that it has may be -1")
    return x.apply("Expand", shape=tuple(sizes))


def concat(parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    first, *rest = promoted(*parts)
    return first.apply("Concat", *rest, axis=first.axis(axis))


def split(x: Tensor, parts: PerAxis, axis: int = 0) -> list[Tensor]:
    """That many equal parts, or parts of those sizes."""
    axis = _tensor(x).axis(axis)
    size = x.shape[axis]
    if isinstance(size, Symbolic):
        raise Error(f"axis {axis} of {x!r} has a symbolic size, and cannot be split")
    sizes = whole_numbers("parts", parts)
    if isinstance(parts, Integral):
        sizes = tuple(size // sizes[0] for _ in range(sizes[0]))
    if sum(sizes) != size or min(sizes, default=0) < 0:
        raise Error(f"axis {axis} of {x!r} does not split into {parts} parts")
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [x[(*[slice(None)] * axis, slice(low, high))] for low, high in bounds]


def gather(data: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    data = _tensor(data, indices)
    return data.apply("Gather", _tensor(indices, data), axis=data.axis(axis))


def pad(x: Tensor, widths: Any, mode: str = "constant", value: float = 0) -> Tensor:
    """`widths` is (before, after) for each of the last axes, or one width or pair for all axes.

    Modes: constant, edge, reflect.
    """
    rank = _tensor(x).ndim
    if not np.iterable(widths) or not any(map(np.iterable, widths)):
        widths = [widths] * rank
    pairs = [whole_numbers("a width", pair) for pair in widths]
    pairs = [(0, 0)] * (rank - len(pairs)) + [
        pair * 2 if len(pair) == 1 else pair for pair in pairs
    ]
    if any(len(pair) != 2 for pair in pairs):
        raise Error(f"the widths are {widths[0]!r}, …; give (before, after) for each axis")
    before, after = (tuple(pair[side] for pair in pairs) for side in (0, 1))
    return x.apply("Pad", before=before, after=after, mode=mode, value=_number(x, value))


def resize(x: Tensor, scale: int, mode: str = "nearest") -> Tensor:
    """Enlarge the spatial axes (from axis 2 on) by a whole factor. Modes: nearest, linear."""
    factors = (1, 1, *_per_axis(x, scale))
    if len(factors) != x.ndim or min(factors) < 1:
        raise Error(f"the scale is {scale!r}; give a whole number, 1 or more")
    sizes = tuple(size * factor for size, factor in zip(x.shape, factors, strict=True))
    return x.apply("Resize", sizes=sizes, scales=tuple(map(float, factors)), mode=mode)


# On integers and booleans these take numpy's result type, so that a count does not wrap.
_WIDENED: dict[str, Callable[..., Any]] = {"ReduceSum": np.sum, "ReduceMean": np.mean}


def _reduction(op: str) -> Callable[..., Tensor]:
    def function(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
        if _tensor(x).dtype not in FLOATS and op in _WIDENED:
            x = x.astype(_WIDENED[op](np.zeros(1, x.dtype)).dtype)
        return x.apply(op, axes=x.axes(axis), keepdims=bool(keepdims))

    function.__doc__ = f"ONNX's {op}, over all axes unless some are given."
    return function


reduce_max = _reduction("ReduceMax")
reduce_mean = _reduction("ReduceMean")
reduce_min = _reduction("ReduceMin")
reduce_sum = _reduction("ReduceSum")


def softmax(x: Tensor, axis: Axes = -1) -> Tensor:
    return _tensor(x).apply("Softmax", axes=x.axes(axis))


def log_softmax(x: Tensor, axis: Axes = -1) -> Tensor:
    return _tensor(x).apply("LogSoftmax", axes=x.axes(axis))


def _given(*operands: Any) -> list[Any]:
    present = [operand for operand in operands if operand is not None]
    if any(operand is None for operand in operands[: len(present)]):
        raise Error("an optional operand is given without the one before it; give both")
    return present


def _groups(groups: Any) -> int:
    if not isinstance(groups, Integral) or int(groups) < 1:
        raise Error(f"groups is {groups!r}; give a whole number, 1 or more")
    return int(groups)


def _norm(op: str, x: Tensor, parameters: Sequence[Any], epsilon: float, **attrs: Any) -> Tensor:
    return x.apply(op, *_given(*parameters), epsilon=_real("epsilon", epsilon), **attrs)


def layer_norm(
    x: Tensor, scale: Any = None, bias: Any = None, axis: Axes = -1, epsilon: float = 1e-5
) -> Tensor:
    return _norm("LayerNormalization", _tensor(x), (scale, bias), epsilon, axes=x.axes(axis))


def rms_norm(x: Tensor, scale: Any = None, axis: Axes = -1, epsilon: float = 1e-5) -> Tensor:
    return _norm("RMSNormalization", _tensor(x), (scale,), epsilon, axes=x.axes(axis))


def group_norm(
    x: Tensor, groups: int, scale: Any = None, bias: Any = None, epsilon: float = 1e-5
) -> Tensor:
    return _norm("GroupNormalization", _tensor(x), (scale, bias), epsilon, groups=_groups(groups))


def batch_norm(
    x: Tensor, scale: Any, bias: Any, mean: Any = None, variance: Any = None, epsilon: float = 1e-5
) -> Tensor:
    """With the stored mean and variance if they are given, else with the batch's own."""
    if (mean is None) != (variance is None):
        raise Error("batch_norm takes both the mean and the variance, or neither")
    return _norm("BatchNormalization", _tensor(x), (scale, bias, mean, variance), epsilon)


def _per_axis(x: Tensor, value: PerAxis) -> tuple[int, ...]:
    values = whole_numbers("a size for each spatial axis", value)
    return values * (_tensor(x).ndim - 2) if isinstance(value, Integral) else values


def _geometry(x: Tensor, stride: PerAxis, padding: PerAxis, dilation: PerAxis) -> dict[str, Any]:
    given = {"strides": stride, "dilations": dilation, "before": padding, "after": padding}
    return {key: _per_axis(x, value) for key, value in given.items()}


def _convolution(op: str) -> Callable[..., Tensor]:
    def function(
        x: Tensor,
        weight: Any,
        bias: Any = None,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
    ) -> Tensor:
        geometry = _geometry(x, stride, padding, dilation)
        return x.apply(op, *_given(weight, bias), groups=_groups(groups), **geometry)

    function.__doc__ = f"ONNX's {op}, channels first."
    return function


def _pool(op: str) -> Callable[..., Tensor]:
    def function(
        x: Tensor, kernel: PerAxis, stride: PerAxis | None = None, padding: PerAxis = 0
    ) -> Tensor:
        geometry = _geometry(x, kernel if stride is None else stride, padding, 1)
        return x.apply(op, kernel=_per_axis(x, kernel), **geometry)

    function.__doc__ = f"ONNX's {op}. The stride is the kernel's size unless it is given."
    return function


conv = _convolution("Conv")
conv_transpose = _convolution("ConvTranspose")
max_pool = _pool("MaxPool")
average_pool = _pool("AveragePool")


def _quantisation(
    op: str, x: Tensor, given: Sequence[Tensor], axis: int | None, block_size: int, **attrs: Any
) -> Tensor:
    def add(op: str, first: Tensor, *others: Tensor, **attrs: Any) -> Tensor:
        return first.apply(op, *others, **attrs)

    axis = min(1, x.ndim - 1) if axis is None else x.axis(axis)
    try:
        check_scale(given[0], is_divisor=op == "QuantizeLinear")
        if whole_numbers("block_size", block_size) != (0,):
            return in_blocks(add, op, x, list(given), axis, int(block_size), **attrs)
        laid_out = [each if each.ndim > 1 else along_axis(add, each, x, axis) for each in given]
        if broadcast_shapes(x.shape, *(each.shape for each in laid_out)) != x.shape:
            raise Error(f"its scale and zero point do not broadcast to {x.type}")
    except Error as error:
        raise Error(f"{op}({x.name}): {error}") from None
    return x.apply(op, *laid_out, **attrs)


def _parameter(what: str, value: Any, beside: Tensor, dtype: Any, kept: Sequence[Any]) -> Tensor:
    """A scale or a zero point. It takes `dtype`, unless it has one of those that are `kept`."""
    if isinstance(value, Tensor):
        return value
    given = copied(value).value()
    with np.errstate(all="ignore"):
        array = given if given.dtype in kept else given.astype(dtype)
    if dtype not in FLOATS and not np.array_equal(array.astype("f8"), given.astype("f8")):
        raise Error(f"the {what} {value!r} is no {dtype}; give one in range, or of another dtype")
    return beside.graph.add_constant(None, Constant.of(array))


def quantize(
    x: Tensor, scale: Any, zero_point: Any = 0, axis: int | None = None, block_size: int = 0
) -> Tensor:
    """ONNX's QuantizeLinear. The result has the zero point's dtype: uint8 for a plain number.

    A vector has a value for each index of `axis`, by default 1. Other shapes broadcast as in numpy,
    or with a `block_size` have a value for so many elements along that axis.
    """
    x = _tensor(x)
    scale = _parameter("scale", scale, x, x.dtype if x.dtype in SCALES else FLOAT32, ())
    zero = _parameter("zero point", zero_point, x, np.dtype("uint8"), LEVELS)
    return _quantisation("QuantizeLinear", x, (scale, zero), axis, block_size, to=zero.dtype.name)


def dequantize(
    q: Tensor, scale: Any, zero_point: Any = 0, axis: int | None = None, block_size: int = 0
) -> Tensor:
    """ONNX's DequantizeLinear: (q − zero_point) · scale. The arguments are those of `quantize`."""
    q = _tensor(q)
    scale = _parameter("scale", scale, q, FLOAT32, SCALES)
    zero = _parameter("zero point", zero_point, q, q.dtype, ())
    if zero.dtype != q.dtype:
        raise Error(f"the zero point {zero!r} must have the dtype of {q!r}")
    return _quantisation("DequantizeLinear", q, (scale, zero), axis, block_size)
