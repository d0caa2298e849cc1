"""Spans: which range of a tensor's axis each iteration of a loop needs."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from eqsat_fusion.ir.ops.spec import Reach
from eqsat_fusion.targets.npu.hardware.rates import ceil_div

NO_LOOP = -1
# The halos of a loop with more pieces than this are estimated from a sample of them.
MOST_MEASURED = 1 << 17
SAMPLES = 256


class Split(NamedTuple):
    """A loop's range in `pieces` nearly equal parts, each a multiple of `grain` but the last.

    A sliver loop instead cuts each part of `outer` into `pieces` parts of `grain`.
    """

    pieces: int = 1
    grain: int = 1
    outer: Split | None = None

    @property
    def all_pieces(self) -> int:
        return self.pieces * (self.outer.all_pieces if self.outer else 1)


class Span(NamedTuple):
    """A fixed range, a loop's own range, or a range derived from `sources`.

    With a `reach` it is what an op needs for its source. Without one, it is the hull of several
    sources, or the slivers of one.
    """

    loop: int
    low: int  # over all iterations
    high: int
    slope: float = 1  # how far it moves when the loop's range moves by one
    sources: tuple[Span, ...] = ()
    reach: Reach | None = None
    size: int = 0  # of the axis that a reach is cut to


class _HullParts(tuple[Span, ...]):
    """Hashed once. A stencil's taps share their source, and a chain of them would take tapsⁿ."""

    @functools.cached_property
    def _hash(self) -> int:
        return super().__hash__()

    def __hash__(self) -> int:
        return self._hash


Access: TypeAlias = tuple[Span, ...]


def fixed(low: int, high: int) -> Span:
    return Span(NO_LOOP, low, high)


def _reached(low: Any, high: Any, reach: Reach, size: int) -> tuple[Any, Any]:
    first = (low * reach.scale + reach.start) // reach.divisor
    last = ((high - 1) * reach.scale + reach.start + reach.width - 1) // reach.divisor + 1
    first = np.minimum(np.maximum(first, 0), size - reach.clamp)
    last = np.minimum(np.maximum(last, first + reach.clamp), size)
    return first, first + (last - first) * (high > low)


@functools.lru_cache(1 << 14)
def needed_range(output: tuple[int, int], reach: Reach, size: int) -> tuple[int, int]:
    low, high = _reached(*output, reach, size)
    return int(low), int(high)


@functools.lru_cache(1 << 14)
def through(span: Span, reach: Reach, size: int) -> Span:
    """What `reach` needs of an axis of `size`, when its output axis has `span`."""
    reach = reach._replace(axis=0)
    if reach == Reach(0, clamp=reach.clamp) and span.high <= size:
        return span
    low, high = needed_range((span.low, span.high), reach, size)
    if span.loop == NO_LOOP:
        return fixed(low, high)
    slope = span.slope * reach.scale / reach.divisor
    return Span(span.loop, low, high, slope, (span,), reach, size)


def widened(span: Span, grain: int, size: int) -> Span:
    """`span` rounded outward to multiples of `grain`."""
    if grain >= size:
        return fixed(0, size)
    if grain == 1:
        return span
    blocks = through(span, Reach(divisor=grain), ceil_div(size, grain))
    return through(blocks, Reach(scale=grain, width=grain), size)


def slivers(span: Span, loop: int) -> Span:
    return Span(loop, span.low, span.high, 1, (span,))


def is_sliver(span: Span) -> bool:
    return len(span.sources) == 1 and span.reach is None


def unsliced(span: Span, loop: int) -> Span | None:
    """The span for all the slivers of `loop` together. A hull of slivers has none."""
    if span.loop != loop:
        return span
    if span.reach is None:
        return span.sources[0] if is_sliver(span) else None
    source = unsliced(span.sources[0], loop)
    return source and through(source, span.reach, span.size)


def contains(outer: Access, inner: Access) -> bool:
    """Whether a tile of `outer` always holds the tile of `inner`."""
    return all(
        a == b
        or (a.loop == NO_LOOP and a.low <= b.low and b.high <= a.high)
        or (is_sliver(b) and b.sources[0] == a)
        for a, b in zip(outer, inner, strict=True)
    )


def joined(first: Access, second: Access) -> Access | None:
    """One access for two that move together and mostly overlap, as a stencil's taps do."""
    result = []
    for a, b in zip(first, second, strict=True):
        low, high = min(a.low, b.low), max(a.high, b.high)
        apart = a.high - a.low + b.high - b.low
        if a == b:
            result.append(a)
        elif (a.loop, a.slope) != (b.loop, b.slope) or high - low > 0.8 * apart:
            return None
        elif a.loop == NO_LOOP:
            result.append(fixed(low, high))
        else:
            parts = dict.fromkeys([*_hull_parts(a), *_hull_parts(b)])
            result.append(Span(a.loop, low, high, a.slope, _HullParts(parts)))
    return tuple(result)


def _hull_parts(span: Span) -> tuple[Span, ...]:
    return span.sources if len(span.sources) > 1 else (span,)


def cut(extent: int, split: Split, number: int) -> int:
    """Where the piece of this number starts, in a loop's own range."""
    return min(extent, _cut(extent, split, number))


def _cut(extent: int, split: Split, number: Any) -> Any:
    return ceil_div(number * ceil_div(extent, split.grain), split.pieces) * split.grain


def _numbers(pieces: int, is_sample: bool) -> np.ndarray:
    if is_sample and pieces > SAMPLES:  # in Python's integers, which cannot overflow
        return np.arange(SAMPLES).astype(object) * (pieces - 1) // (SAMPLES - 1)
    return np.arange(pieces)


@functools.lru_cache(1 << 12)
def ranges(span: Span, split: Split, is_sample: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """The low and the high end in each iteration of the span's loop, or in some evenly spaced."""
    if span.loop == NO_LOOP:
        return np.array([span.low]), np.array([span.high])
    if span.reach is not None:
        return _reached(*ranges(span.sources[0], split, is_sample), span.reach, span.size)
    if len(span.sources) > 1:
        lows, highs = zip(*(ranges(part, split, is_sample) for part in span.sources), strict=True)
        return np.min(lows, axis=0), np.max(highs, axis=0)
    numbers = _numbers(split.pieces, is_sample)
    if span.sources:
        low, high = ranges(span.sources[0], split.outer or Split(), is_sample)
        starts = low[:, None] + numbers.astype(np.int64) * split.grain
        ends = np.minimum([starts, starts + split.grain], high[:, None])
        return ends[0].ravel(), ends[1].ravel()
    ends = np.minimum(_cut(span.high, split, np.array([numbers, numbers + 1])), span.high)
    ends = ends.astype(np.int64)
    return ends[0], ends[1]


@functools.lru_cache(1 << 16)
def measure(span: Span, split: Split, unit: int = 1) -> tuple[int, int, int]:
    """The lengths of its ranges, in whole `unit`s: their sum, the longest, and how many."""
    count = 1 if span.loop == NO_LOOP else split.all_pieces
    if not span.sources and unit == 1 and span.loop != NO_LOOP:
        return span.high, cut(span.high, split, 1), count
    some = _ranges_of_a_part(span, split) if count > SAMPLES else None
    low, high = some or ranges(span, split, count > MOST_MEASURED)
    lengths = high - low if unit == 1 else ceil_div(high - low, unit)
    total = int(lengths.sum()) if some else int(lengths.sum()) * count // len(lengths)
    return total, int(lengths.max(initial=0)), count


def _ranges_of_a_part(span: Span, split: Split) -> tuple[np.ndarray, np.ndarray] | None:
    """`ranges` without the empty ones, if it comes from one part of a Concat along the loop.

    Else each of a wide Concat's parts would be measured over the pieces of all the others.
    """
    if span.reach is None:
        return None
    source, start = span.sources[0], span.reach.start
    if source.sources:
        inner = _ranges_of_a_part(source, split)
        return inner and _reached(*inner, span.reach, span.size)
    if span.reach != Reach(0, start=start) or split.outer is not None:
        return None
    grains = ceil_div(source.high, split.grain)
    first, last = (
        max(0, min(end // split.grain * split.pieces // grains + beyond, split.pieces))
        for end, beyond in ((-start, 0), (span.size - start, 1))
    )
    if last - first > SAMPLES or grains * split.pieces >= 1 << 62:
        return None
    ends = np.minimum(_cut(source.high, split, np.arange(first, last + 1)), source.high)
    return _reached(ends[:-1], ends[1:], span.reach, span.size)


def covers(span: Span, size: int) -> bool:
    """Whether its ranges cover an axis of `size` without a gap, however the loop is split."""
    return (span.low, span.high) == (0, size) and _is_gapless(span)


@functools.lru_cache(1 << 12)
def _is_gapless(span: Span) -> bool:
    if span.reach is not None and span.reach.width < span.reach.scale:
        return False
    return all(map(_is_gapless, span.sources))
