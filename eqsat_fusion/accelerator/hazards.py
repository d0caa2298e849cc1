"""Which earlier uOps each uOp must wait for, from its SRAM addresses alone."""

import bisect
from collections.abc import Sequence

from eqsat_fusion.accelerator.uops import Tile, Uop
from eqsat_fusion.fusion.nest import Engine
from eqsat_fusion.hardware import Hardware
from eqsat_fusion.ir.strided import Box


def dependencies(uops: Sequence[Uop], hardware: Hardware) -> list[list[int]]:
    """By uOp, the uOps of other engines whose reads or writes of its buffers come first.

    Each engine starts and finishes its own uOps in order, so its latest one stands for all.
    """
    extents: dict[tuple[int, Box, int], tuple[int, int]] = {}

    def extent(tile: Tile) -> tuple[int, int]:
        key = (tile.address, tile.held, tile.value)
        if key not in extents:
            extents[key] = (tile.address, tile.end(hardware))
        return extents[key]

    touched = [
        ([extent(tile) for tile in uop.tiles], uop.target and extent(uop.target)) for uop in uops
    ]
    distinct = set(extents.values())
    # Two buffers overlap only if one holds the other's first byte, so those bytes stand for all.
    starts = sorted({start for start, _ in distinct})
    cells = {pair: range(*(bisect.bisect_left(starts, end) for end in pair)) for pair in distinct}
    writers: list[tuple[Engine, int] | None] = [None] * len(starts)
    readers: list[dict[Engine, int]] = [{} for _ in starts]
    result = []
    for index, (uop, (reads, write)) in enumerate(zip(uops, touched, strict=True)):
        earlier = []
        for pair in reads:
            for cell in cells[pair]:
                earlier.append(writers[cell])
                readers[cell][uop.engine] = index
        for cell in cells[write] if write else ():
            earlier += [writers[cell], *readers[cell].items()]
            writers[cell], readers[cell] = (uop.engine, index), {}
        result.append([entry[1] for entry in earlier if entry and entry[0] is not uop.engine])
    return result
