"""Element-wise ops. A new one is one line here: its arity, its cycles and its body."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from eqsat_fusion.errors import Error
from eqsat_fusion.ir.ops.spec import REQUIRED, Kind, aligned, define
from eqsat_fusion.ir.types import (
    BOOL,
    FLOATS,
    NARROW,
    Attrs,
    TensorType,
    broadcast_shapes,
    common_dtype,
)
from eqsat_fusion.kernel.description import Description


def _same(_: Attrs, *types: TensorType) -> np.dtype:
    return common_dtype(*types)


def _first(_: Attrs, *types: TensorType) -> np.dtype:
    return types[0].dtype


def _real(_: Attrs, x: TensorType, *others: TensorType) -> np.dtype:
    if x.dtype not in FLOATS:
        raise Error(f"it takes floating-point values, not {x.dtype}; add a Cast")
    return x.dtype


def _truth(_: Attrs, *types: TensorType) -> np.dtype:
    common_dtype(*types)
    return BOOL


def _chosen(_: Attrs, condition: TensorType, *branches: TensorType) -> np.dtype:
    if condition.dtype != BOOL:
        raise Error(f"the condition is {condition.dtype}, and must be bool; add a Cast")
    return common_dtype(*branches)


def _converted(attrs: Attrs, _: TensorType) -> np.dtype:
    if np.dtype(attrs["to"]) in NARROW:
        raise Error(f"a Cast to {attrs['to']} has no rule for what does not fit; use quantize")
    return np.dtype(attrs["to"])


def define_elementwise(
    name: str,
    arity: int | tuple[int, int],
    cycles: float,
    body: Callable[..., Any],
    dtype: Callable[..., np.dtype] = _same,
    defaults: Mapping[str, Any] | None = None,
    **fields: Any,
) -> None:
    define(
        name,
        Kind.ELEMENTWISE,
        arity,
        infer=lambda attrs, *types: TensorType(
            broadcast_shapes(*(operand.shape for operand in types)), dtype(attrs, *types)
        ),
        defaults=defaults or {},
        description=lambda attrs, output, *inputs: Description(
            [aligned(output, shape) for shape in inputs], lambda m, *x: body(m, attrs, *x)
        ),
        cycles=cycles,
        **fields,
    )


def _op(
    name: str,
    arity: int,
    cycles: float,
    body: Callable[..., Any],
    dtype: Callable[..., np.dtype] = _same,
    on_store: bool = False,
    **defaults: Any,
) -> None:
    define_elementwise(name, arity, cycles, body, dtype, defaults, on_store=on_store)


def _sigmoid(m: Any, x: Any) -> Any:
    return 1 / (1 + m.exp(-x))


def _softplus(m: Any, x: Any) -> Any:
    return m.maximum(x, 0) + m.log1p(m.exp(-m.absolute(x)))


def _clip(m: Any, x: Any, low: float | None, high: float | None) -> Any:
    x = x if low is None else m.maximum(x, low)
    return x if high is None else m.minimum(x, high)


def _gelu(m: Any, attrs: Attrs, x: Any) -> Any:
    if attrs["approximate"] == "tanh":
        return 0.5 * x * (1 + m.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return 0.5 * x * (1 + m.erf(x * math.sqrt(0.5)))


def _dropout(m: Any, attrs: Attrs, x: Any, mask: Any) -> Any:
    return m.where(mask, x * (1 / (1 - attrs["ratio"])), x * 0)


def _shift(_: Any, attrs: Attrs, x: Any, y: Any) -> Any:
    return x << y if attrs["direction"] == "LEFT" else x >> y


# In a body, `m` holds the primitives of numpy_math.py and `a` the attributes.
_op("Add", 2, 1, lambda m, a, x, y: x + y)
_op("Sub", 2, 1, lambda m, a, x, y: x - y)
_op("Mul", 2, 1, lambda m, a, x, y: x * y)
_op("Div", 2, 4, lambda m, a, x, y: m.divide(x, y))
_op("Mod", 2, 4, lambda m, a, x, y: m.fmod(x, y) if a["fmod"] else m.mod(x, y), fmod=0)
_op("Pow", 2, 8, lambda m, a, x, y: m.power(x, y), _first)
_op("Min", 2, 1, lambda m, a, x, y: m.minimum(x, y))
_op("Max", 2, 1, lambda m, a, x, y: m.maximum(x, y))
_op("Neg", 1, 1, lambda m, a, x: -x)
_op("Abs", 1, 1, lambda m, a, x: m.absolute(x))
_op("Sign", 1, 1, lambda m, a, x: m.sign(x))
_op("Floor", 1, 1, lambda m, a, x: m.floor(x), _real)
_op("Ceil", 1, 1, lambda m, a, x: m.ceil(x), _real)
_op("Round", 1, 1, lambda m, a, x: m.rint(x), _real)
_op("Reciprocal", 1, 4, lambda m, a, x: 1 / x, _real)
_op("Sqrt", 1, 4, lambda m, a, x: m.sqrt(x), _real)
_op("Exp", 1, 4, lambda m, a, x: m.exp(x), _real)
_op("Log", 1, 4, lambda m, a, x: m.log(x), _real)
_op("Log1p", 1, 4, lambda m, a, x: m.log1p(x), _real)
_op("Sin", 1, 4, lambda m, a, x: m.sin(x), _real)
_op("Cos", 1, 4, lambda m, a, x: m.cos(x), _real)
_op("Erf", 1, 4, lambda m, a, x: m.erf(x), _real)
_op("Tanh", 1, 4, lambda m, a, x: m.tanh(x), _real)

_op("Relu", 1, 1, lambda m, a, x: m.maximum(x, 0), on_store=True)
_op(
    "Clip", 1, 2, lambda m, a, x: _clip(m, x, a["min"], a["max"]), on_store=True, min=None, max=None
)
_op("LeakyRelu", 1, 2, lambda m, a, x: m.where(x < 0, x * a["alpha"], x), _real, alpha=0.01)
_op("PRelu", 2, 2, lambda m, a, x, slope: m.where(x < 0, x * slope, x))
_op("Elu", 1, 6, lambda m, a, x: m.where(x < 0, a["alpha"] * (m.exp(x) - 1), x), _real, alpha=1.0)
_op("Sigmoid", 1, 4, lambda m, a, x: _sigmoid(m, x), _real)
_op("Softplus", 1, 6, lambda m, a, x: _softplus(m, x), _real)
_op("Swish", 1, 4, lambda m, a, x: x * _sigmoid(m, x * a["alpha"]), _real, alpha=1.0)
_op("Mish", 1, 8, lambda m, a, x: x * m.tanh(_softplus(m, x)), _real)
_op("Gelu", 1, 6, _gelu, _real, approximate="none")
_op("HardSwish", 1, 3, lambda m, a, x: x * _clip(m, x * (1 / 6) + 0.5, 0, 1), _real)
_op(
    "HardSigmoid",
    1,
    3,
    lambda m, a, x: _clip(m, x * a["alpha"] + a["beta"], 0, 1),
    _real,
    alpha=0.2,
    beta=0.5,
)
# Dropout under a given mask. ONNX's own form draws the mask, and is the identity at inference.
_op("Dropout", 2, 2, _dropout, _real, ratio=0.5)

_op("Equal", 2, 1, lambda m, a, x, y: x == y, _truth)
_op("Less", 2, 1, lambda m, a, x, y: x < y, _truth)
_op("LessOrEqual", 2, 1, lambda m, a, x, y: x <= y, _truth)
_op("Greater", 2, 1, lambda m, a, x, y: x > y, _truth)
_op("GreaterOrEqual", 2, 1, lambda m, a, x, y: x >= y, _truth)
_op("IsNaN", 1, 1, lambda m, a, x: m.isnan(x), _truth)
_op("And", 2, 1, lambda m, a, x, y: x & y)
_op("Or", 2, 1, lambda m, a, x, y: x | y)
_op("Xor", 2, 1, lambda m, a, x, y: x ^ y)
_op("Not", 1, 1, lambda m, a, x: m.logical_not(x))
_op("Where", 3, 1, lambda m, a, condition, x, y: m.where(condition, x, y), _chosen)

_op("BitwiseAnd", 2, 1, lambda m, a, x, y: x & y)
_op("BitwiseOr", 2, 1, lambda m, a, x, y: x | y)
_op("BitwiseXor", 2, 1, lambda m, a, x, y: x ^ y)
_op("BitwiseNot", 1, 1, lambda m, a, x: ~x)
_op("BitShift", 2, 1, _shift, direction=REQUIRED)
_op("Cast", 1, 1, lambda m, a, x: m.cast(x, a["to"]), _converted, to=REQUIRED)
