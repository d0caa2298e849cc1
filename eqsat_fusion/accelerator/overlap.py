"""Cuts large transfers into pieces that share the DRAM channel with an inner loop's stream.

The queues are in order, so a whole panel would otherwise stall the loop while it moves.
"""

import bisect
from collections import defaultdict

from eqsat_fusion.accelerator.uops import Tile, Uop
from eqsat_fusion.fusion.nest import Engine
from eqsat_fusion.ir.strided import Box, volume

SMALLEST_PIECE = 256  # elements
MOST_PIECES = 32


def spread_transfers(uops: list[Uop], held: set[int]) -> list[Uop]:
    """`held` are the values that are transferred outside an innermost loop."""
    streamed = [
        index
        for index, uop in enumerate(uops)
        if uop.engine is Engine.MATRIX or (uop.engine is Engine.VECTOR and _value(uop) not in held)
    ]
    if len(streamed) < 2:
        return uops
    replaced: dict[int, list[Uop]] = {}
    hoisted: dict[int, list[Uop]] = defaultdict(list)
    last_use: dict[int, int] = {}
    for index, uop in enumerate(uops):
        if uop.engine is Engine.STORE and _value(uop) in held:
            replaced[index] = pieces(uop, MOST_PIECES)
        elif uop.engine is Engine.LOAD and uop.target and not uop.operation and _value(uop) in held:
            # Two steps after its buffer's last use the queue need not wait for that any more.
            first = bisect.bisect(streamed, last_use.get(uop.target.address, -1)) + 1
            places = streamed[first : bisect.bisect(streamed, index)]
            if places:
                replaced[index] = []
                parts = pieces(uop, min(len(places), MOST_PIECES))
                for number, part in enumerate(parts):
                    hoisted[places[number * len(places) // len(parts)]].append(part)
        for tile in uop.tiles:
            last_use[tile.address] = index
    return [
        part
        for index, uop in enumerate(uops)
        for part in (*hoisted.get(index, ()), *replaced.get(index, (uop,)))
    ]


def _value(uop: Uop) -> int:
    tile = uop.target or uop.sources[0]
    return tile.value if isinstance(tile, Tile) else -1


def pieces(transfer: Uop, most: int) -> list[Uop]:
    """The transfer cut along its outermost axis in storage, which keeps its runs long."""
    remote = transfer.remote
    assert remote is not None
    box, strides = remote.box, remote.view.strides
    axes = [axis for axis, (low, high) in enumerate(box) if high - low > 1 and strides[axis]]
    if not axes:
        return [transfer]
    axis = max(axes, key=lambda axis: abs(strides[axis]))
    low, high = box[axis]
    count = max(1, min(most, high - low, volume(box) // SMALLEST_PIECE))
    cuts = [low + (high - low) * number // count for number in range(count + 1)]
    parts = [(*box[:axis], (cuts[i], cuts[i + 1]), *box[axis + 1 :]) for i in range(count)]
    return [_restricted(transfer, part) for part in parts]


def _restricted(transfer: Uop, box: Box) -> Uop:
    assert transfer.remote is not None
    return transfer._replace(
        target=transfer.target and transfer.target._replace(box=box),
        sources=tuple(tile._replace(box=box) for tile in transfer.tiles),
        remote=transfer.remote._replace(box=box),
    )
