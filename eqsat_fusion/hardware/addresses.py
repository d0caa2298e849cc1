"""Ranges of a memory, and where the next one fits."""

from collections.abc import Iterable
from typing import NamedTuple

from eqsat_fusion.hardware.rates import ceil_div

ALIGNMENT = 64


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
