"""Which chunks of the keys each tile of rows takes, under a mask that keeps a band of diagonals."""

import functools
from typing import Any, NamedTuple

import numpy as np

from eqsat_fusion.targets.npu.tiling.intervals import Interval, Split, ranges

# Intervals on one loop. With each, whether its length counts, or only that it is not empty.
Factors = tuple[tuple[Interval, bool], ...]


class Band(NamedTuple):
    """Row i keeps the keys j with low ≤ j − i ≤ high."""

    rows: Interval
    keys: Interval
    low: int
    high: int


def kept_keys(rows: tuple[Any, Any], low: int, high: int, keys: int) -> tuple[Any, Any]:
    """The range of keys that a range of rows keeps."""
    return np.clip(rows[0] + low, 0, keys), np.clip(rows[1] + high, 0, keys)


@functools.lru_cache(1 << 10)
def kept_chunks(band: Band, rows: Split, keys: Split) -> tuple[np.ndarray, np.ndarray]:
    """By tile of rows, its first chunk and how many it takes. Rows that keep nothing take one."""
    low, high = kept_keys(ranges(band.rows, rows), band.low, band.high, band.keys.high)
    starts, ends = ranges(band.keys, keys)
    first = np.minimum(ends.searchsorted(low, "right"), len(ends) - 1)
    return first, np.maximum(starts.searchsorted(high) - first, 1)


@functools.lru_cache(1 << 14)
def kept_share(
    band: Band, rows: Split, keys: Split, by_row: Factors = (), by_key: Factors = ()
) -> float:
    """Of some work on every block, which is in proportion to the factors, the share that stays."""
    first, count = kept_chunks(band, rows, keys)
    heights = _sizes(by_row, rows, len(first))
    widths = np.concatenate([[0], _sizes(by_key, keys, keys.pieces).cumsum()])
    whole = heights.sum() * widths[-1]
    return float(heights @ (widths[first + count] - widths[first]) / whole) if whole else 1


def _sizes(factors: Factors, split: Split, pieces: int) -> np.ndarray:
    sizes = np.ones(pieces)
    for interval, counts in factors:
        low, high = ranges(interval, split)
        sizes *= high - low if counts else high > low
    return sizes
