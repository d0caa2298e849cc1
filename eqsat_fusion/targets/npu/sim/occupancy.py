"""How much of SRAM is live over a kernel's time: a tile, from its first write to its last read."""

import numpy as np

from eqsat_fusion.targets.npu.isa.table import Routine
from eqsat_fusion.targets.npu.sim.timing import Timeline


def sram_occupancy(routine: Routine, timeline: Timeline) -> tuple[np.ndarray, np.ndarray]:
    lives: list[list[int]] = []  # first cycle, last cycle, bytes
    held: dict[int, list[int]] = {}
    unread: set[int] = set()
    times = zip(timeline.starts.tolist(), timeline.ends.tolist(), strict=True)
    for uop, (start, end) in zip(routine.uops, times, strict=True):
        for tile in uop.tiles:
            if tile.address in held:
                life = held[tile.address]
                life[1] = max(life[1], end)
                unread.discard(tile.address)
        target = uop.target
        if target is None or target.address < routine.reserved or target.address in unread:
            continue
        unread.add(target.address)
        if target.address in held and any(tile.address == target.address for tile in uop.tiles):
            continue  # in place
        lives.append([start, end, target.end - target.address])
        held[target.address] = lives[-1]
    first, last, sizes = np.array([*lives, [0, timeline.cycles, routine.reserved]]).T
    cycles, index = np.unique(np.concatenate([first, last]), return_inverse=True)
    changes = np.zeros(len(cycles), np.int64)
    np.add.at(changes, index, np.concatenate([sizes, -sizes]))
    return cycles, changes.cumsum()
