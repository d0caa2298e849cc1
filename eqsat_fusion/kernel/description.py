"""The one statement of what an op computes: axes, access maps, a scalar body and a reducer.

The parallel axes are the output's. A size may be symbolic wherever it is typed `Any`. In a body
or a reducer, `m` holds the primitives of numpy_math.py: numpy's, or a code generator's.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

State: TypeAlias = tuple[Any, ...]


class AccessMap(NamedTuple):
    """One coordinate of an operand, from index i of the output's `axis` and r of a `reduced` axis.

    It is (i // group · scale + r · dilation + start) / divisor. Where that is not a whole number
    there is no element, and outside the operand `border` decides.

    With a `width` it is only a bound: the op reads from (i · scale + start) // divisor to
    (i · scale + start + width − 1) // divisor. With no axis of either kind, it may read anywhere.
    """

    axis: int | None = None
    scale: Any = 1
    start: Any = 0
    width: Any = 1
    divisor: Any = 1
    reduced: int | None = None
    dilation: int = 1
    group: Any = 1
    modulo: Any = 0  # if not 0, the coordinate is i % modulo
    border: str = "constant"  # the description's `fill`; or "edge" or "reflect"

    @property
    def is_window(self) -> bool:
        return self.axis is not None and self.reduced is not None

    def index(self, i: Any, r: Any = 0) -> Any:  # type: ignore[override]
        if self.modulo:
            return i % self.modulo
        # Neutral steps are left out, since a code generator knows an element by its index's text.
        at = i if self.group == 1 else i // self.group
        at = at if self.scale == 1 else at * self.scale
        at = at if self.reduced is None else at + r * self.dilation
        at = at if self.start == 0 else at + self.start
        return at if self.divisor == 1 else at // self.divisor


WHOLE = AccessMap()
Maps: TypeAlias = Sequence[Sequence[AccessMap]]  # by operand, then by its axis


def typed(number: Any, dtype: np.dtype) -> Any:
    """`number`, but the extreme of an integer or boolean type in place of an infinity."""
    if dtype.kind not in "biu" or number not in (math.inf, -math.inf):
        return number
    if dtype.kind == "b":
        return number > 0
    return np.iinfo(dtype).max if number > 0 else np.iinfo(dtype).min


class Reducer(NamedTuple):
    """Folds terms into a state, which is a tuple. Targets combine in any order and grouping."""

    start: State  # the numbers that `combine` leaves any state unchanged by
    combine: Callable[..., State]  # (m, state, state)
    # (m, state, number of terms); by default the state's one value. A tuple is stacked on axis 0.
    finish: Callable[..., Any] | None = None
    # The state's dtypes from the operands'; by default each is the first operand's.
    accumulator: Callable[..., tuple[np.dtype, ...]] | None = None
    selects: bool = False  # it only picks among its terms, so a wider accumulator gains nothing
    # The first value counts the terms, and matters only in ratios. No target needs to store it.
    is_weighted: bool = False

    def dtypes(self, *operands: np.dtype, in_float64: bool = False) -> tuple[np.dtype, ...]:
        """Of the accumulator; with `in_float64`, that takes the place of float32."""
        found = self.accumulator(*operands) if self.accumulator else operands[:1] * len(self.start)
        return tuple(np.dtype("f8") if in_float64 and dtype == "f4" else dtype for dtype in found)

    def result(self, m: Any, state: State, count: Any) -> Any:
        return state[0] if self.finish is None else self.finish(m, state, count)


SUM = Reducer((0,), lambda m, a, b: (a[0] + b[0],))
# Its terms are computed in the accumulator's type too, so that no product of bytes wraps.
INTEGER_SUM = SUM._replace(accumulator=lambda *_: (np.dtype("int32"),))
MEAN = SUM._replace(finish=lambda m, state, count: state[0] / count)
MAXIMUM = Reducer((-math.inf,), lambda m, a, b: (m.maximum(a[0], b[0]),), selects=True)
MINIMUM = Reducer((math.inf,), lambda m, a, b: (m.minimum(a[0], b[0]),), selects=True)


def identity(m: Any, x: Any) -> Any:
    return x


def multiply(m: Any, a: Any, b: Any) -> Any:
    return a * b


def as_state(term: Any) -> State:
    return term if isinstance(term, tuple) else (term,)


class Product(NamedTuple):
    """An op as matrix products. Output axes not named here are separate products."""

    rows: tuple[int, ...]
    columns: int | None
    depth: Any  # the products summed into one output element
    group: Any = 0  # if only so many columns share their left operand


class Description(NamedTuple):
    """output[i] = finish(combine over r of body(operand[map(i, r)], …)), or the body alone."""

    maps: Maps
    body: Callable[..., Any] = identity  # (m, *elements): a value, or a reducer's state
    extents: tuple[Any, ...] = ()  # of the reduced axes, outermost first
    reducer: Reducer | None = None
    fill: Any = 0  # the element outside an operand
    counts_fill: bool = True  # among the terms that `finish` is told of
    is_indexed: bool = False  # the body also takes the term's number, row-major, as an int64
    alignment: tuple[Any, ...] | None = None  # the maps bound only tiles that align to these
    blended: int = 1  # elements for each result, of an op whose maps are only bounds

    @property
    def windows(self) -> list[AccessMap]:
        return [access for operand in self.maps for access in operand if access.is_window]

    @property
    def is_sum_of_products(self) -> bool:
        return self.body is multiply and (self.reducer is SUM or self.reducer is INTEGER_SUM)

    @property
    def taps(self) -> Any:
        """The terms of one output element, at most."""
        divisors = {access.reduced: access.divisor for access in self.windows}
        counts = (-(-extent // divisors.get(r, 1)) for r, extent in enumerate(self.extents))
        return math.prod(counts, start=self.blended)

    def permutation(self, output: Sequence[Any], operand: Sequence[Any]) -> list[int] | None:
        """The output's axis for each of the operand's, if the op only reorders them."""
        order = [a.axis for a in self.maps[0] if a.axis is not None and a == AccessMap(a.axis)]
        is_whole = len(order) == len(output) and [output[axis] for axis in order] == [*operand]
        return order if is_whole else None

    def product(self, rank: int) -> Product | None:
        """None unless it is a sum of products in which several outputs can share a factor."""
        if not self.is_sum_of_products:
            return None
        left, right = ({a.axis: a for a in maps if a.axis is not None} for maps in self.maps)
        rows = tuple(axis for axis in range(rank) if axis not in right)
        for axis, access in left.items():
            if axis in right and access.reduced is not None:
                is_depthwise = access.group == 1 and self.extents[access.reduced] == 1
                return None if is_depthwise else Product(rows, axis, self.taps, access.group)
        return Product(rows, max(right.keys() - left.keys(), default=None), self.taps)
