"""Evaluates a description in numpy, on a tile or on whole tensors.

Each operand becomes a view with one axis for each loop: the reduced ones, then the output's.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from eqsat_fusion.kernel import numpy_math
from eqsat_fusion.kernel.description import (
    INTEGER_SUM,
    SUM,
    AccessMap,
    Description,
    State,
    as_state,
    typed,
)

Ranges = Sequence[tuple[int, int]]


class Frame(NamedTuple):
    """Where the tiles lie in their tensors."""

    output: Ranges
    inputs: Sequence[Ranges]
    shapes: Sequence[tuple[int, ...]]  # of the whole output, then of the whole inputs

    @classmethod
    def whole(cls, *shapes: tuple[int, ...]) -> "Frame":
        output, *inputs = ([(0, size) for size in shape] for shape in shapes)
        return cls(output, inputs, shapes)

    @property
    def output_shape(self) -> tuple[int, ...]:
        return tuple(high - low for low, high in self.output)


def evaluate(description: Description, frame: Frame, arrays: Sequence[np.ndarray]) -> np.ndarray:
    if 0 in frame.output_shape:
        return np.empty(frame.output_shape)
    if description.reducer is not None:
        return finished(description, frame, accumulated(description, frame, arrays))
    loops = [range(*pair) for pair in frame.output]
    result = description.body(numpy_math, *_operands(description, frame, arrays, loops))
    return spread(result, frame.output_shape)


def accumulated(description: Description, frame: Frame, arrays: Sequence[np.ndarray]) -> State:
    """The reducer's state for the output tile, over the terms that the operands' tiles hold."""
    reducer, depth = description.reducer, len(description.extents)
    assert reducer is not None
    is_wide = not reducer.selects and not description.is_sum_of_products
    if is_wide:
        arrays = [x.astype("f8") if x.dtype == "f4" else x for x in arrays]
    if reducer is INTEGER_SUM:  # exact in float64, for which numpy has a fast product
        arrays = [x.astype("f8") for x in arrays]
    dtypes = reducer.dtypes(*(x.dtype for x in arrays), in_float64=is_wide)
    loops = [*map(range, description.extents), *(range(*pair) for pair in frame.output)]
    for maps, box in zip(description.maps, frame.inputs, strict=True):
        for access, pair in zip(maps, box, strict=True):
            if access.axis is None and access.reduced is not None:
                loops[access.reduced] = range(*pair)

    def over(loops: list[range]) -> State:
        if not all(loops):
            return tuple(map(np.array, map(typed, reducer.start, dtypes), dtypes))
        operands = _operands(description, frame, arrays, loops)
        if description.is_sum_of_products:
            total = _matmul(*operands, depth=depth)
            return (total.astype("i8").astype("i4") if reducer is INTEGER_SUM else total,)
        if description.is_indexed:
            numbers = np.ravel_multi_index(np.ix_(*loops[:depth]), description.extents)
            operands.append(np.reshape(numbers, np.shape(numbers) + (1,) * len(frame.output)))
        shape = (*map(len, loops[:depth]), *np.broadcast(*operands).shape[depth:])
        term = map(np.asarray, as_state(description.body(numpy_math, *operands)), dtypes)
        state = tuple(spread(value, shape) for value in term)
        for _ in range(depth):
            state = folded(functools.partial(reducer.combine, numpy_math), state)
        return state

    parts = list(_affine_parts(description, loops))
    if parts == [loops]:
        return over(loops)
    whole = tuple(np.empty(frame.output_shape, dtype) for dtype in dtypes)
    for part in parts:
        ends = zip(part[depth:], frame.output, strict=True)
        place = tuple(slice(r.start - low, r.stop - low, r.step) for r, (low, _) in ends)
        for target, value in zip(whole, over(part), strict=True):
            target[place] = value
    return whole


def finished(description: Description, frame: Frame, state: State) -> np.ndarray:
    assert description.reducer is not None
    count = math.prod(description.extents)
    if not description.counts_fill:
        ones = np.ones([high - low for low, high in frame.inputs[0]], np.float32)
        (count,) = accumulated(description._replace(reducer=SUM), frame, [ones])
    result, shape = description.reducer.result(numpy_math, state, count), frame.output_shape
    if isinstance(result, tuple):
        return np.concatenate([spread(value, (1, *shape[1:])) for value in result])
    return spread(result, shape)


def folded(combine: Callable[..., State], state: State) -> State:
    """Combines along the first axis by halves. The values may be arrays or a graph's tensors."""

    def part(index: Any) -> State:
        return tuple(value[index] for value in state)

    odd = []
    while (size := len(state[0])) > 1:
        if size % 2:
            odd.append(part(size - 1))
        state = combine(part(slice(size // 2)), part(slice(size // 2, size // 2 * 2)))
    return functools.reduce(combine, odd, part(0))


def spread(value: Any, shape: tuple[int, ...]) -> np.ndarray:
    return value if np.shape(value) == shape else np.broadcast_to(value, shape)


def _affine_parts(description: Description, loops: list[range]) -> Iterator[list[range]]:
    """The loops by group, and by phase of a divisor. In each part all maps are affine."""
    choices: dict[int, list[dict[int, range]]] = {}
    for access in description.windows:
        assert access.axis is not None and access.reduced is not None
        axis, size = len(description.extents) + access.axis, access.divisor
        own, taps = loops[axis], loops[access.reduced]
        if access.group > 1:
            starts = range(-(own.start % access.group), len(own), access.group)
            choices[axis] = [{axis: own[max(at, 0) : at + access.group]} for at in starts]
        elif size > 1:
            undivided, step = access._replace(divisor=1), size // math.gcd(size, access.dilation)
            choices[axis] = []
            for phase, i in enumerate(own[:size]):
                first = next((r for r in taps if undivided.index(i, r) % size == 0), len(taps))
                choices[axis].append({axis: own[phase::size], access.reduced: taps[first::step]})
    for chosen in itertools.product(*choices.values()):
        changed = {loop: part for choice in chosen for loop, part in choice.items()}
        yield [changed.get(loop, whole) for loop, whole in enumerate(loops)]


def _operands(
    description: Description, frame: Frame, arrays: Sequence[np.ndarray], loops: list[range]
) -> list[np.ndarray]:
    views, depth = [], len(description.extents)
    for x, maps, box, sizes in zip(
        arrays, description.maps, frame.inputs, frame.shapes[1:], strict=True
    ):
        moves = []  # each is a loop, an axis of x, and the step along that axis
        origin: list[Any] = []
        for axis, (access, (held, _)) in enumerate(zip(maps, box, strict=True)):
            first, steps = _affine(access, loops, depth)
            spans = [step * (len(loops[loop]) - 1) for loop, step in steps]
            low = first + sum(span for span in spans if span < 0)
            high = first + sum(span for span in spans if span > 0) + 1
            if low < held or high > held + x.shape[axis]:
                wanted = np.arange(low, high)
                x = _bordered(x, axis, wanted, held, sizes[axis], access.border, description.fill)
                held = low
            origin.append(slice(first - held, None))
            moves += [(loop, axis, step) for loop, step in steps]
        shape, strides = [1] * len(loops), [0] * len(loops)
        for loop, axis, step in moves:
            shape[loop] = len(loops[loop])
            strides[loop] += step * x.strides[axis]
        # numpy's array interface, which this goes through, has no name for a float of one byte.
        plain = x.view("u1") if x.itemsize == 1 else x
        views.append(as_strided(plain[(*origin, ...)], shape, strides).view(x.dtype))
    return views


def _affine(access: AccessMap, loops: list[range], depth: int) -> tuple[int, list[tuple[int, int]]]:
    """The first coordinate, and the step for each loop that moves it."""
    along = (None if access.axis is None else depth + access.axis, access.reduced)
    i, r = (range(1) if loop is None else loops[loop] for loop in along)
    first = access.index(i[0], r[0])
    seconds = access.index(i[len(i) > 1], r[0]), access.index(i[0], r[len(r) > 1])
    steps = zip(along, seconds, strict=True)
    return first, [(loop, at - first) for loop, at in steps if loop is not None and at != first]


def _bordered(
    x: np.ndarray, axis: int, wanted: np.ndarray, held: int, size: int, border: str, fill: Any
) -> np.ndarray:
    """The coordinates `wanted` of an axis of `size`, which x holds from `held` on."""
    if border == "reflect" and size > 1:
        wanted = size - 1 - np.abs(wanted % (2 * size - 2) - (size - 1))
    if border != "constant":
        return x.take(wanted.clip(0, size - 1) - held, axis)
    shape = (*x.shape[:axis], len(wanted), *x.shape[axis + 1 :])
    result, skipped = np.full(shape, typed(fill, x.dtype), x.dtype), int(wanted[0]) - held
    inside = x.swapaxes(0, axis)[max(skipped, 0) : max(skipped + len(wanted), 0)]
    result.swapaxes(0, axis)[max(-skipped, 0) :][: len(inside)] = inside
    return result


def _matmul(a: np.ndarray, b: np.ndarray, *, depth: int) -> np.ndarray:
    """The sum of a · b over the first `depth` axes."""
    summed, shape = range(depth), [*map(max, a.shape, b.shape)]
    batch, rows, columns = (
        [axis for axis in range(depth, a.ndim) if compare(a.shape[axis], b.shape[axis])]
        for compare in (operator.eq, operator.gt, operator.lt)
    )
    sizes = [math.prod(shape[axis] for axis in axes) for axes in (batch, summed)]
    left = a.transpose(*batch, *summed, *rows, *columns).reshape(*sizes, -1)
    right = b.transpose(*batch, *summed, *columns, *rows).reshape(*sizes, -1)
    order = batch + rows + columns
    result = (left.swapaxes(1, 2) @ right).reshape([shape[axis] for axis in order])
    return result.transpose(sorted(range(len(order)), key=order.__getitem__))
