"""From real numbers to quantised ones and back. Scales and zero points broadcast as in numpy."""

import functools
import math
from typing import Any

import ml_dtypes
import numpy as np

from eqsat_fusion.errors import Error
from eqsat_fusion.ir.ops import tensor_math
from eqsat_fusion.ir.ops.elementwise import define_elementwise
from eqsat_fusion.ir.ops.reductions import define_statistics
from eqsat_fusion.ir.ops.spec import REQUIRED
from eqsat_fusion.ir.types import FLOAT32, FLOATS, HALVES, INT32, NARROW, NIBBLES, Attrs, TensorType
from eqsat_fusion.kernel.description import Reducer, State

BYTES = (np.dtype("int8"), np.dtype("uint8"))
WHOLE_LEVELS = (*NIBBLES, *BYTES, np.dtype("int16"), np.dtype("uint16"))
LEVELS = tuple(dict.fromkeys((*WHOLE_LEVELS, *NARROW)))  # what a quantised value may be
SCALES = (FLOAT32, *HALVES)


@functools.cache
def level_range(dtype: np.dtype) -> tuple[float, float]:
    info = ml_dtypes.iinfo(dtype) if dtype in WHOLE_LEVELS else ml_dtypes.finfo(dtype)
    return float(info.min), float(info.max)


def require_dtype(what: str, given: TensorType, allowed: tuple[np.dtype, ...]) -> None:
    if given.dtype not in allowed:
        raise Error(f"the {what} is {given.dtype}; expected {' or '.join(map(str, allowed))}")


def _level(m: Any, attrs: Attrs, steps: Any, zero: Any) -> Any:
    """The level nearest to so many steps from the zero point. Ties go to even."""
    to = np.dtype(attrs["to"])
    low, high = level_range(to)
    level = (m.rint(steps) if to in WHOLE_LEVELS else steps) + m.cast(zero, "float32")
    return m.cast(m.minimum(m.maximum(level, low), high), attrs["to"])


def _quantised_type(
    values: tuple[np.dtype, ...], attrs: Attrs, x: TensorType, scale: TensorType, zero: TensorType
) -> np.dtype:
    require_dtype("input", x, values)
    require_dtype("scale", scale, FLOATS)
    require_dtype("zero point", zero, LEVELS)
    require_dtype("zero point", zero, (np.dtype(attrs["to"]),))
    return zero.dtype


def _dequantised_type(_: Attrs, q: TensorType, scale: TensorType, *zero: TensorType) -> np.dtype:
    require_dtype("input", q, (*LEVELS, INT32))
    require_dtype("scale", scale, FLOATS)
    for each in zero:  # some 4-bit formats have zero points between the levels
        require_dtype("zero point", each, (q.dtype, scale.dtype))
    return scale.dtype


def _dequantise(m: Any, _: Attrs, q: Any, scale: Any, zero: Any = None) -> Any:
    level = m.cast(q, "float32")
    return (level if zero is None else level - m.cast(zero, "float32")) * scale


# (x, scale, zero point)
define_elementwise(
    "QuantizeLinear",
    3,
    3,
    lambda m, a, x, scale, zero: _level(m, a, m.cast(x, "float32") / scale, zero),
    functools.partial(_quantised_type, (*FLOATS, INT32)),
    {"to": REQUIRED},
    is_quantised=True,
)
# (accumulator, multiplier, zero point): the multiplier is the ratio of the two scales.
define_elementwise(
    "Requantize",
    3,
    2,
    lambda m, a, total, multiplier, zero: _level(m, a, m.cast(total, "float32") * multiplier, zero),
    functools.partial(_quantised_type, (INT32,)),
    {"to": REQUIRED},
    is_quantised=True,
    internal=True,
    decompose=lambda a, total, multiplier, zero: (total.astype("float32") * multiplier).apply(
        "QuantizeLinear", 1, zero, **a
    ),
)
# (q, scale[, zero point])
define_elementwise(
    "DequantizeLinear", (2, 3), 1, _dequantise, _dequantised_type, is_quantised=True, unpacks=True
)


def _byte_grid(m: Any, low: Any, high: Any) -> State:
    """The scale and the zero point with which uint8 covers a range, and zero."""
    low, high = m.minimum(low, 0), m.maximum(high, 0)
    scale = m.where(high > low, (high - low) / 255, 1)
    return scale, m.rint(m.minimum(m.maximum(-low / scale, 0), 255))


# The first half of ONNX's DynamicQuantizeLinear, whose second is a QuantizeLinear.
define_statistics(
    "DynamicRange",
    2,
    lambda _, x: (x, x),
    Reducer(
        (math.inf, -math.inf),
        lambda m, a, b: (m.minimum(a[0], b[0]), m.maximum(a[1], b[1])),
        lambda m, state, _: _byte_grid(m, *state),
        selects=True,
    ),
    lambda attrs, x: _byte_grid(
        tensor_math, *(x.apply(op, axes=attrs["axes"]) for op in ("ReduceMin", "ReduceMax"))
    ),
)
