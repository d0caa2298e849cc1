"""Ranges of a memory, and where the next one fits."""

from bisect import bisect_left
from collections.abc import Iterable
from heapq import heappop, heappush
from typing import NamedTuple

from eqsat_fusion.ir.dims import ceil_div

ALIGNMENT = 64
_TOP = 1 << 4096  # beyond any address, even of tensors that no machine could hold


class Extent(NamedTuple):
    start: int
    end: int


def first_fit(size: int, taken: Iterable[Extent]) -> Extent:
    address = 0
    for start, end in sorted(taken):
        if address + size <= start:
            break
        address = max(address, ceil_div(end, ALIGNMENT) * ALIGNMENT)
    return Extent(address, address + size)


class Arena:
    """`first_fit` for values that come in the order of their first steps.

    It searches the gaps and not the live values, of which a wide op has thousands.
    """

    def __init__(self) -> None:
        self._gaps = [Extent(0, _TOP)]
        self._live: list[tuple[int, Extent]] = []  # a heap, by last step

    def place(self, size: int, first: int, last: int) -> Extent:
        while self._live and self._live[0][0] < first:
            self._release(heappop(self._live)[1])
        if not size:
            return Extent(0, 0)
        at = next(at for at, (start, end) in enumerate(self._gaps) if start + size <= end)
        start, end = self._gaps[at]
        top = ceil_div(start + size, ALIGNMENT) * ALIGNMENT
        self._gaps[at : at + 1] = [Extent(top, end)] if top < end else []
        heappush(self._live, (last, Extent(start, top)))
        return Extent(start, start + size)

    def _release(self, extent: Extent) -> None:
        (start, end), gaps = extent, self._gaps
        low = high = bisect_left(gaps, extent)
        if gaps[high].start == end:
            end, high = gaps[high].end, high + 1
        if low and gaps[low - 1].end == start:
            start, low = gaps[low - 1].start, low - 1
        gaps[low:high] = [Extent(start, end)]
