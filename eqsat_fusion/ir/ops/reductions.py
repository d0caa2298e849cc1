"""Reductions over some axes. A new one is one call of `_reduction`."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from eqsat_fusion.errors import Error
from eqsat_fusion.ir.dims import Shape, product
from eqsat_fusion.ir.ops.spec import REQUIRED, Kind, check_axes, define
from eqsat_fusion.ir.types import FLOATS, HALVES, INT64, Attrs, TensorType, widened
from eqsat_fusion.kernel.description import (
    MAXIMUM,
    MEAN,
    MINIMUM,
    SUM,
    AccessMap,
    Description,
    Reducer,
    State,
    typed,
)

OVER_AXES = {"axes": REQUIRED, "keepdims": True}  # axes are sorted and not negative


def reduced_type(attrs: Attrs, x: TensorType) -> TensorType:
    axes = attrs["axes"]
    check_axes(axes, x.rank)
    if attrs.get("keepdims", True):
        return TensorType(tuple(1 if a in axes else d for a, d in enumerate(x.shape)), x.dtype)
    return TensorType(tuple(d for a, d in enumerate(x.shape) if a not in axes), x.dtype)


def pair_type(attrs: Attrs, x: TensorType) -> TensorType:
    """Of two statistics of x, stacked on a new first axis."""
    return TensorType((2, *reduced_type(attrs, x).shape), widened(x.dtype))


def over_axes(attrs: Attrs, x: Shape, first: int = 0, **parts: Any) -> Description:
    """Reduces x over the attributes' axes. Its other axes are the output's from `first` on."""
    axes, maps, position = attrs["axes"], [], first
    for axis in range(len(x)):
        maps.append(AccessMap(reduced=axes.index(axis)) if axis in axes else AccessMap(position))
        position += axis not in axes or bool(attrs.get("keepdims", True))
    return Description([maps], extents=tuple(x[axis] for axis in axes), **parts)


def _reduction(
    name: str, parts: Callable[[Attrs], Mapping[str, Any]] | Reducer, **fields: Any
) -> None:
    """`parts` is the reducer, or gives those fields of the description from the attributes."""
    usual = {
        "defaults": OVER_AXES,
        "infer": reduced_type,
        "description": lambda attrs, _, x: over_axes(
            attrs, x, **parts(attrs) if callable(parts) else {"reducer": parts}
        ),
    }
    define(name, Kind.REDUCTION, 1, **usual | fields)


def _in_float32(name: str, attrs: Attrs, x: Any) -> Any:
    """Partial results of half-precision values would be rounded at every chunk."""
    if x.dtype not in HALVES:
        return None
    return x.astype("float32").apply(name, **attrs).astype(x.dtype)


def _expand_mean(attrs: Attrs, x: Any) -> Any:
    if x.dtype in FLOATS:
        return _in_float32("ReduceMean", attrs, x)
    total = x.astype("int64").apply("ReduceSum", **attrs)
    return total.apply("Div", product(x.shape[axis] for axis in attrs["axes"])).astype(x.dtype)


_reduction("ReduceSum", SUM, expand=functools.partial(_in_float32, "ReduceSum"))
_reduction("ReduceMean", MEAN, expand=_expand_mean)
_reduction("ReduceMax", MAXIMUM)
_reduction("ReduceMin", MINIMUM)
_reduction(
    "ReduceProd",
    Reducer((1,), lambda m, a, b: (a[0] * b[0],)),
    expand=functools.partial(_in_float32, "ReduceProd"),
)


def _best_position(is_largest: bool, attrs: Attrs) -> dict[str, Any]:
    """The state is a value and its rank, and the higher rank wins a tie.

    As in ONNX Runtime, a NaN in first place beats every value, and a later one loses to all.
    """
    best, top = math.inf if is_largest else -math.inf, typed(math.inf, INT64)

    def body(m: Any, x: Any, position: Any) -> State:
        def unless_nan(value: Any, if_first: float) -> Any:
            first, later = (typed(number, value.dtype) for number in (if_first, -if_first))
            stand_in = m.where(position == 0, m.constant(first, value.dtype), later)
            return m.where(m.isnan(x), stand_in, value)

        rank = position if attrs["select_last_index"] else -position
        return unless_nan(x, best), unless_nan(rank, math.inf)

    def combine(m: Any, a: State, b: State) -> State:
        wins = (b[0] > a[0] if is_largest else b[0] < a[0]) | (b[0] == a[0]) & (b[1] > a[1])
        return m.where(wins, b[0], a[0]), m.where(wins, b[1], a[1])

    def finish(m: Any, state: State, _: Any) -> Any:
        return m.where(state[1] < top, m.absolute(state[1]), 0)

    reducer = Reducer((-best, -math.inf), combine, finish, lambda x: (x, INT64), selects=True)
    return {"body": body, "reducer": reducer, "is_indexed": True}


def _position_type(attrs: Attrs, x: TensorType) -> TensorType:
    shape = reduced_type(attrs, x).shape
    if len(attrs["axes"]) != 1:
        raise Error(f"it takes one axis, not {list(attrs['axes'])}")
    return TensorType(shape, INT64)


for _name, _is_largest in (("ArgMax", True), ("ArgMin", False)):
    _reduction(
        _name,
        functools.partial(_best_position, _is_largest),
        defaults={**OVER_AXES, "select_last_index": False},
        infer=_position_type,
        cycles=2,
    )


def _sum(attrs: Attrs, x: Any) -> Any:
    return x.apply("ReduceSum", **attrs)


def _log_sum_exp(attrs: Attrs, x: Any) -> Any:
    limit = float(np.finfo(x.dtype).max)  # an infinite maximum would make the differences NaN
    top = x.apply("ReduceMax", axes=attrs["axes"]).apply("Clip", min=-limit, max=limit)
    total = (x - top).apply("Exp").apply("ReduceSum", axes=attrs["axes"]).apply("Log") + top
    return total if attrs["keepdims"] else total.reshape(reduced_type(attrs, x.type).shape)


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
    _expand = functools.partial(_expand_sum, _name)
    define(_name, Kind.REDUCTION, 1, defaults=OVER_AXES, infer=reduced_type, expand=_expand)


def _spatial(x: Any) -> Attrs:
    return Attrs(axes=tuple(range(2, len(x.shape))))


for _name, _reduce in (("GlobalAveragePool", "ReduceMean"), ("GlobalMaxPool", "ReduceMax")):
    define(
        _name,
        Kind.REDUCTION,
        1,
        infer=lambda _, x: reduced_type(_spatial(x), x),
        expand=lambda _, x, reduce=_reduce: x.apply(reduce, **_spatial(x)),
    )


def define_statistics(
    name: str,
    cycles: float,
    body: Callable[..., State],
    reducer: Reducer,
    in_two_passes: Callable[..., tuple[Any, Any]],
    **defaults: Any,
) -> None:
    """A reduction to two values, stacked on a new first axis, in at least float32."""

    def description(attrs: Attrs, _: Shape, x: Shape) -> Description:
        term, pair = lambda m, x: body(attrs, x), (2, *[1] * len(x))
        return over_axes(attrs, x, 1, body=term, reducer=reducer, alignment=pair)

    def decompose(attrs: Attrs, x: Any) -> Any:
        first, second = in_two_passes(attrs, x.astype(widened(x.dtype)))
        return first[None].apply("Concat", second[None], axis=0)

    define(
        name,
        Kind.REDUCTION,
        1,
        defaults={"axes": REQUIRED, **defaults},
        infer=pair_type,
        description=description,
        decompose=decompose,
        cycles=cycles / 2,
        internal=True,
    )


def unstacked(pair: Any) -> list[Any]:
    """The two statistics. Where `decompose` has just stacked them, they are taken from there."""
    if pair.producer and pair.producer.op == "Concat" and len(pair.producer.inputs) == 2:
        views = [half.producer for half in pair.producer.inputs]
        if all(v and v.op == "Reshape" and v.inputs[0].shape == pair.shape[1:] for v in views):
            return [view.inputs[0] for view in views]
    return [pair[0], pair[1]]


def _combine_moments(m: Any, a: State, b: State) -> State:
    """Chan's update of (count, mean, variance), which is accurate where E[x²] − E[x]² cancels."""
    share, step = b[0] / (a[0] + b[0]), b[1] - a[1]
    variance = a[2] * (1 - share) + b[2] * share + step * step * (share * (1 - share))
    return a[0] + b[0], a[1] + step * share, variance


def _moments(attrs: Attrs, x: Any) -> tuple[Any, Any]:
    mean = x.apply("ReduceMean", axes=attrs["axes"]) if attrs["centred"] else None
    x = x if mean is None else x - mean
    square = (x * x).apply("ReduceMean", axes=attrs["axes"])
    return x.lift(0).apply("Expand", shape=square.shape) if mean is None else mean, square


# The mean and the variance; if not `centred`, zero and the mean square.
define_statistics(
    "Moments",
    3,
    lambda attrs, x: (1, x, 0) if attrs["centred"] else (1, 0, x * x),
    Reducer((0, 0, 0), _combine_moments, lambda m, state, _: state[1:], is_weighted=True),
    _moments,
    centred=True,
)


def _combine_softmax(m: Any, a: State, b: State) -> State:
    top = m.maximum(a[0], b[0])
    shift = m.where(top > -math.inf, top, 0)  # terms that are all -inf must add 0, not NaN
    return top, a[1] * m.exp(a[0] - shift) + b[1] * m.exp(b[0] - shift)


def _softmax_statistics(attrs: Attrs, x: Any) -> tuple[Any, Any]:
    top = x.apply("ReduceMax", axes=attrs["axes"])
    return top, (x - top).apply("Exp").apply("ReduceSum", axes=attrs["axes"])


# The maximum, and the sum of exp(x − maximum). That sum means nothing if the maximum is -inf.
define_statistics(
    "SoftmaxStatistics",
    5,
    lambda _, x: (x, 1),
    Reducer((-math.inf, 0), _combine_softmax, lambda m, state, _: state),
    _softmax_statistics,
)
