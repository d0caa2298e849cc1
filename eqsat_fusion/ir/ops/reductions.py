"""Reductions. Each can stream: `merge` joins the results of two chunks."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from eqsat_fusion.ir.ops.spec import (
    REQUIRED,
    Frame,
    Kind,
    Reach,
    Regions,
    Sizes,
    check_axes,
    define,
)
from eqsat_fusion.ir.types import BOOL, FLOATS, HALVES, Attrs, TensorType, widened


def _reduced_type(attrs: Attrs, x: TensorType) -> TensorType:
    axes = attrs["axes"]
    check_axes(axes, x.rank)
    if attrs.get("keepdims", True):
        return TensorType(tuple(1 if a in axes else d for a, d in enumerate(x.shape)), x.dtype)
    return TensorType(tuple(d for a, d in enumerate(x.shape) if a not in axes), x.dtype)


def _regions(attrs: Attrs, x: Sizes, first: int) -> Regions:
    reach, position = [], first
    for axis in range(len(x)):
        reduced = axis in attrs["axes"]
        reach.append(Reach(reduced=axis) if reduced else Reach(position))
        position += not reduced or bool(attrs.get("keepdims", True))
    return [reach]


def _count(attrs: Attrs, _: Sizes, x: Sizes) -> int:
    return math.prod(x[axis] for axis in attrs["axes"])


def _reduction(
    name: str, reduce: Callable[..., Any], merge: Callable[..., Any], **fields: Any
) -> None:
    define(
        name,
        Kind.REDUCTION,
        1,
        defaults={"axes": REQUIRED, "keepdims": True},  # axes are sorted and not negative
        infer=_reduced_type,
        regions=lambda attrs, _, x: _regions(attrs, x, 0),
        evaluate=lambda attrs, _, x: reduce(x, axis=attrs["axes"], keepdims=attrs["keepdims"]),
        merge=merge,
        taps=_count,
        **fields,
    )


def extreme(dtype: np.dtype, largest: bool) -> Any:
    if dtype == BOOL:
        return largest
    if dtype in FLOATS:
        return math.inf if largest else -math.inf
    return np.iinfo(dtype).max if largest else np.iinfo(dtype).min


def _in_float32(name: str, attrs: Attrs, x: Any) -> Any:
    """Partial sums of half-precision values would be rounded at every chunk."""
    if x.dtype not in HALVES:
        return None
    return x.astype("float32").apply(name, **attrs).astype(x.dtype)


def _expand_mean(attrs: Attrs, x: Any) -> Any:
    if x.dtype in FLOATS:
        return _in_float32("ReduceMean", attrs, x)
    total = x.astype("int64").apply("ReduceSum", **attrs)
    return total.apply("Div", _count(attrs, (), x.shape)).astype(x.dtype)


def _mean(x: np.ndarray, axis: Sizes, keepdims: bool) -> Any:
    return x.sum(axis, np.float64, keepdims=keepdims) / _count(Attrs(axes=axis), (), x.shape)


_reduction(
    "ReduceSum",
    lambda x, **how: x.sum(dtype=np.float64 if x.dtype.kind == "f" else x.dtype, **how),
    lambda _, a, b, share: a + b,
    expand=lambda attrs, x: _in_float32("ReduceSum", attrs, x),
)
_reduction(
    "ReduceMean", _mean, lambda _, a, b, share: a * (1 - share) + b * share, expand=_expand_mean
)
_reduction(
    "ReduceMax",
    lambda x, **how: x.max(initial=extreme(x.dtype, largest=False), **how),
    lambda _, a, b, share: np.maximum(a, b),
)
_reduction(
    "ReduceMin",
    lambda x, **how: x.min(initial=extreme(x.dtype, largest=True), **how),
    lambda _, a, b, share: np.minimum(a, b),
)


def _sum(attrs: Attrs, x: Any) -> Any:
    return x.apply("ReduceSum", **attrs)


def _log_sum_exp(attrs: Attrs, x: Any) -> Any:
    limit = float(np.finfo(x.dtype).max)  # an infinite maximum would make the differences NaN
    top = x.apply("ReduceMax", axes=attrs["axes"]).apply("Clip", min=-limit, max=limit)
    total = (x - top).apply("Exp").apply("ReduceSum", axes=attrs["axes"]).apply("Log") + top
    return total if attrs["keepdims"] else total.reshape(_reduced_type(attrs, x.type).shape)


# Of floating-point values only.
SUMS_OF_FUNCTIONS: dict[str, Callable[[Attrs, Any], Any]] = {
    "ReduceL1": lambda attrs, x: _sum(attrs, x.apply("Abs")),
    "ReduceL2": lambda attrs, x: _sum(attrs, x * x).apply("Sqrt"),
    "ReduceLogSum": lambda attrs, x: _sum(attrs, x).apply("Log"),
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceSumSquare": lambda attrs, x: _sum(attrs, x * x),
}


def _expand_sum(name: str, attrs: Attrs, x: Any) -> Any:
    wide = _in_float32(name, attrs, x)
    return SUMS_OF_FUNCTIONS[name](attrs, x) if wide is None else wide


for _name in SUMS_OF_FUNCTIONS:
    define(
        _name,
        Kind.REDUCTION,
        1,
        defaults={"axes": REQUIRED, "keepdims": True},
        infer=_reduced_type,
        expand=functools.partial(_expand_sum, _name),
    )


def _spatial(x: Any) -> Attrs:
    return Attrs(axes=tuple(range(2, len(x.shape))))


for _name, _reduce in (("GlobalAveragePool", "ReduceMean"), ("GlobalMaxPool", "ReduceMax")):
    define(
        _name,
        Kind.REDUCTION,
        1,
        infer=lambda _, x: _reduced_type(_spatial(x), x),
        expand=lambda _, x, reduce=_reduce: x.apply(reduce, **_spatial(x)),
    )


def _statistics(name: str, cycles: float, defaults: dict[str, Any], **fields: Any) -> None:
    """A reduction to two values, stacked on a new first axis, in at least float32."""
    define(
        name,
        Kind.REDUCTION,
        1,
        defaults={"axes": REQUIRED, **defaults},
        infer=lambda attrs, x: TensorType((2, *_reduced_type(attrs, x).shape), widened(x.dtype)),
        regions=lambda attrs, _, x: _regions(attrs, x, 1),
        alignment=lambda _, output, x: (2, *[1] * len(x)),
        taps=_count,
        cycles=cycles / 2,
        internal=True,
        **fields,
    )


def _moments(attrs: Attrs, _: Frame, x: np.ndarray) -> np.ndarray:
    mean = _mean(x, attrs["axes"], True)
    if not attrs["centred"]:
        mean = np.zeros_like(mean)
    return np.stack([mean, _mean(np.square(x - mean), attrs["axes"], True)])


def _merge_moments(_: Attrs, a: np.ndarray, b: np.ndarray, share: float) -> np.ndarray:
    """Chan's update, which stays accurate where E[x²] − E[x]² cancels."""
    step = b[0] - a[0]
    variance = a[1] * (1 - share) + b[1] * share + step * step * (share * (1 - share))
    return np.stack([a[0] + step * share, variance])


# The mean and the variance; if not `centred`, zero and the mean square.
_statistics("Moments", 3, {"centred": True}, evaluate=_moments, merge=_merge_moments)


def _shifted_exp(x: np.ndarray, top: np.ndarray) -> np.ndarray:
    # A chunk that is all -inf must add nothing to the sum, not NaN.
    return np.exp(x - np.where(top == -np.inf, 0, top))


def _softmax_statistics(attrs: Attrs, _: Frame, x: np.ndarray) -> np.ndarray:
    top = x.max(attrs["axes"], keepdims=True, initial=-np.inf)
    return np.stack([top, _shifted_exp(x, top).sum(attrs["axes"], keepdims=True)])


def _merge_softmax(_: Attrs, a: np.ndarray, b: np.ndarray, share: float) -> np.ndarray:
    top = np.maximum(a[0], b[0])
    return np.stack([top, a[1] * _shifted_exp(a[0], top) + b[1] * _shifted_exp(b[0], top)])


# The maximum, and the sum of exp(x − maximum).
_statistics("SoftmaxStatistics", 5, {}, evaluate=_softmax_statistics, merge=_merge_softmax)
