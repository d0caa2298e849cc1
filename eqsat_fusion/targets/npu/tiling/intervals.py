"""Intervals: which range of a tensor's axis each iteration of a loop needs."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from eqsat_fusion.ir.dims import ceil_div
from eqsat_fusion.kernel.bounds import needed_range, needed_ranges
from eqsat_fusion.kernel.description import AccessMap

NO_LOOP = -1
# The halos of a loop with more pieces than this are estimated from a sample of them.
MOST_MEASURED = 1 << 17
SAMPLES = 256


class Split(NamedTuple):
    """A loop's range in `pieces` nearly equal parts, each a multiple of `alignment` but the last.

    A micro-panel loop instead cuts each part of `outer` into `pieces` parts of `alignment`.
    """

    pieces: int = 1
    alignment: int = 1
    outer: Split | None = None

    @property
    def all_pieces(self) -> int:
        return self.pieces * (self.outer.all_pieces if self.outer else 1)


class Interval(NamedTuple):
    """A fixed range, a loop's own range, or a range derived from `sources`.

    With a `region` it is what an op needs for its source. Without one, it is the hull of several
    sources, or the micro-panels of one.
    """

    loop: int
    low: int  # over all iterations
    high: int
    slope: float = 1  # how far it moves when the loop's range moves by one
    sources: tuple[Interval, ...] = ()
    region: AccessMap | None = None
    size: int = 0  # of the axis that a region is cut to


class _HullParts(tuple[Interval, ...]):
    """Hashed once. A stencil's taps share their source, and a chain of them would take tapsⁿ."""

    @functools.cached_property
    def _hash(self) -> int:
        return super().__hash__()

    def __hash__(self) -> int:
        return self._hash


Access: TypeAlias = tuple[Interval, ...]


def fixed(low: int, high: int) -> Interval:
    return Interval(NO_LOOP, low, high)


@functools.lru_cache(1 << 14)
def through(interval: Interval, region: AccessMap, size: int) -> Interval:
    """What `region` needs of an axis of `size`, when its output axis has `interval`."""
    region = region._replace(axis=0)
    if region == AccessMap(0, border=region.border) and interval.high <= size:
        return interval
    low, high = needed_range((interval.low, interval.high), region, size)
    if interval.loop == NO_LOOP:
        return fixed(low, high)
    slope = interval.slope * region.scale / region.divisor
    return Interval(interval.loop, low, high, slope, (interval,), region, size)


def widened(interval: Interval, alignment: int, size: int) -> Interval:
    """`interval` rounded outward to multiples of `alignment`."""
    if alignment >= size:
        return fixed(0, size)
    if alignment == 1:
        return interval
    blocks = through(interval, AccessMap(divisor=alignment), ceil_div(size, alignment))
    return through(blocks, AccessMap(scale=alignment, width=alignment), size)


def micro_panels(interval: Interval, loop: int) -> Interval:
    return Interval(loop, interval.low, interval.high, 1, (interval,))


def is_micro_panel(interval: Interval) -> bool:
    return len(interval.sources) == 1 and interval.region is None


def unsliced(interval: Interval, loop: int) -> Interval | None:
    """The interval for all the micro-panels of `loop` together. A hull of micro-panels has none."""
    if interval.loop != loop:
        return interval
    if interval.region is None:
        return interval.sources[0] if is_micro_panel(interval) else None
    source = unsliced(interval.sources[0], loop)
    return source and through(source, interval.region, interval.size)


def contains(outer: Access, inner: Access) -> bool:
    """Whether a tile of `outer` always holds the tile of `inner`."""
    return all(
        a == b
        or (a.loop == NO_LOOP and a.low <= b.low and b.high <= a.high)
        or (is_micro_panel(b) and b.sources[0] == a)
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
            result.append(Interval(a.loop, low, high, a.slope, _HullParts(parts)))
    return tuple(result)


def _hull_parts(interval: Interval) -> tuple[Interval, ...]:
    return interval.sources if len(interval.sources) > 1 else (interval,)


def cut(extent: int, split: Split, number: int) -> int:
    """Where the piece of this number starts, in a loop's own range."""
    return min(extent, _cut(extent, split, number))


def _cut(extent: int, split: Split, number: Any) -> Any:
    return ceil_div(number * ceil_div(extent, split.alignment), split.pieces) * split.alignment


def _numbers(pieces: int, is_sample: bool) -> np.ndarray:
    if is_sample and pieces > SAMPLES:  # in Python's integers, which cannot overflow
        return np.arange(SAMPLES).astype(object) * (pieces - 1) // (SAMPLES - 1)
    return np.arange(pieces)


@functools.lru_cache(1 << 12)
def ranges(
    interval: Interval, split: Split, is_sample: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Both ends in each iteration of the interval's loop, or in some evenly spaced ones."""
    if interval.loop == NO_LOOP:
        return np.array([interval.low]), np.array([interval.high])
    if interval.region is not None:
        return needed_ranges(
            *ranges(interval.sources[0], split, is_sample), interval.region, interval.size
        )
    if len(interval.sources) > 1:
        lows, highs = zip(
            *(ranges(part, split, is_sample) for part in interval.sources), strict=True
        )
        return np.min(lows, axis=0), np.max(highs, axis=0)
    numbers = _numbers(split.pieces, is_sample)
    if interval.sources:
        low, high = ranges(interval.sources[0], split.outer or Split(), is_sample)
        starts = low[:, None] + numbers.astype(np.int64) * split.alignment
        ends = np.minimum([starts, starts + split.alignment], high[:, None])
        return ends[0].ravel(), ends[1].ravel()
    ends = np.minimum(_cut(interval.high, split, np.array([numbers, numbers + 1])), interval.high)
    ends = ends.astype(np.int64)
    return ends[0], ends[1]


@functools.lru_cache(1 << 16)
def measure(interval: Interval, split: Split, unit: int = 1) -> tuple[int, int, int]:
    """The lengths of its ranges, in whole `unit`s: their sum, the longest, and how many."""
    count = 1 if interval.loop == NO_LOOP else split.all_pieces
    if not interval.sources and unit == 1 and interval.loop != NO_LOOP:
        return interval.high, cut(interval.high, split, 1), count
    some = _ranges_of_a_part(interval, split) if count > SAMPLES else None
    low, high = some or ranges(interval, split, count > MOST_MEASURED)
    lengths = high - low if unit == 1 else ceil_div(high - low, unit)
    total = int(lengths.sum()) if some else int(lengths.sum()) * count // len(lengths)
    return total, int(lengths.max(initial=0)), count


@functools.lru_cache(1 << 14)
def usual_lengths(interval: Interval, split: Split) -> tuple[tuple[int, float], ...]:
    """The two commonest lengths of its ranges and the mean of the rest, each with its share."""
    low, high = ranges(interval, split, split.all_pieces > MOST_MEASURED)
    lengths, counts = np.unique((high - low)[high > low], return_counts=True)
    order = np.argsort(-counts, kind="stable")
    found = [(int(lengths[n]), counts[n] / len(low)) for n in order[:2]]
    if len(rest := order[2:]):
        mean = np.average(lengths[rest], weights=counts[rest])
        found.append((round(mean), counts[rest].sum() / len(low)))
    return (*found, *[(1, 0.0)] * (3 - len(found)))


def _ranges_of_a_part(interval: Interval, split: Split) -> tuple[np.ndarray, np.ndarray] | None:
    """`ranges` without the empty ones, if it comes from one part of a Concat along the loop.

    Else each of a wide Concat's parts would be measured over the pieces of all the others.
    """
    if interval.region is None:
        return None
    source, start = interval.sources[0], interval.region.start
    if source.sources:
        inner = _ranges_of_a_part(source, split)
        return inner and needed_ranges(*inner, interval.region, interval.size)
    if interval.region != AccessMap(0, start=start) or split.outer is not None:
        return None
    alignments = ceil_div(source.high, split.alignment)
    first, last = (
        max(0, min(end // split.alignment * split.pieces // alignments + beyond, split.pieces))
        for end, beyond in ((-start, 0), (interval.size - start, 1))
    )
    if last - first > SAMPLES or alignments * split.pieces >= 1 << 62:
        return None
    ends = np.minimum(_cut(source.high, split, np.arange(first, last + 1)), source.high)
    return needed_ranges(ends[:-1], ends[1:], interval.region, interval.size)


def covers(interval: Interval, size: int) -> bool:
    """Whether its ranges cover an axis of `size` without a gap, however the loop is split."""
    return (interval.low, interval.high) == (0, size) and _is_gapless(interval)


@functools.lru_cache(1 << 12)
def _is_gapless(interval: Interval) -> bool:
    if interval.region is not None and interval.region.width < interval.region.scale:
        return False
    return all(map(_is_gapless, interval.sources))
