"""The separate buffers of an SRAM, which lie one after another in its addresses."""

import enum
import functools
from typing import NamedTuple

from eqsat_fusion.targets.npu.hardware.sections import Sram


class Side(enum.Enum):
    """What a tile is to the array. One that the array does not touch counts as an input."""

    INPUT = "input"
    WEIGHT = "weight"
    ACCUMULATOR = "accumulator"

    __hash__ = object.__hash__


class Region(NamedTuple):
    name: str
    start: int
    end: int


@functools.lru_cache(64)
def regions(sram: Sram, reserved: int = 0) -> dict[Side, Region]:
    """Sides without a buffer of their own share the input's, which loses the `reserved` bytes."""
    shares = {Side.ACCUMULATOR: sram.accumulator_share, Side.WEIGHT: sram.weight_share}
    found, top = {}, sram.bytes
    for side, share in shares.items():
        if share:
            start = max(0, top - round(share * sram.bytes))
            found[side], top = Region(f"the {side.value} buffer", start, top), start
    name = "the input buffer" if sram.weight_share else "the input and weight buffer"
    shared = Region(name if found else "SRAM", reserved, top)
    return {side: found.get(side, shared) for side in Side}
