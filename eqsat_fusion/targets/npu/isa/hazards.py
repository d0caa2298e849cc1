"""Which uOps must wait for which, from their addresses alone."""

from bisect import bisect_left
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from eqsat_fusion.targets.npu.isa.table import UopTable
from eqsat_fusion.targets.npu.tiling.nest import Engine

ENGINES = list(Engine)


class Hazards(NamedTuple):
    """Pairs of uOps: `after` starts only once `before` has left its engine."""

    before: np.ndarray
    after: np.ndarray
    completes: np.ndarray  # whether it also waits out the latency of `before`

    def joined(self, *others: "Hazards") -> "Hazards":
        return Hazards(*map(np.concatenate, zip(self, *others, strict=True)))


def engine_numbers(uops: UopTable) -> np.ndarray:
    numbers = [ENGINES.index(form.columns.engine) for form in uops.forms]
    return np.array(numbers, np.int8)[uops.form_numbers]


def in_order(queues: np.ndarray) -> Hazards:
    """Each uOp after the one before it in its queue."""
    order = np.argsort(queues, kind="stable").astype(np.int32)
    same = np.diff(queues[order]) == 0
    return Hazards(order[:-1][same], order[1:][same], np.zeros(same.sum(), bool))


def hazards(uops: UopTable) -> Hazards:
    """A read or write follows the buffer's last write, and a write follows the reads since."""
    accesses = [
        (form.places, form.column(tile.address), form.column(tile.end), writes)
        for form in uops.forms
        for tiles, writes in ((form.columns.tiles, False), ([form.columns.target], True))
        for tile in filter(None, tiles)
    ]
    # Two buffers overlap only if one holds the other's first byte, so those bytes stand for all.
    cells = sorted({cell for _, starts, _, _ in accesses for cell in np.unique(starts).tolist()})
    near: list[list[int]] = [[] for _ in cells]  # the accesses that may touch each cell
    for number, (_, starts, ends, _) in enumerate(accesses):
        for place in range(bisect_left(cells, starts.min()), bisect_left(cells, ends.max())):
            near[place].append(number)
    engines, found = engine_numbers(uops), []
    for cell, numbers in zip(cells, near, strict=True):
        touching = [
            places[(starts <= cell) & (cell < ends)] * 2 + writes
            for places, starts, ends, writes in map(accesses.__getitem__, numbers)
        ]
        keys = np.concatenate([np.empty(0, np.int64), *touching]).astype(np.int32)
        reads, writes = (np.sort(keys[keys % 2 == kind]) // 2 for kind in (0, 1))
        last = writes.searchsorted(reads) - 1
        before, after = writes[last[last >= 0]], reads[last >= 0]
        found.append(Hazards(before, after, np.ones(len(before), bool)))
        is_overwritten = last + 1 < len(writes)
        before = np.concatenate([writes[:-1], reads[is_overwritten]])
        after = np.concatenate([writes[1:], writes[last[is_overwritten] + 1]])
        before, after = before[before != after], after[before != after]
        # One engine's accesses arrive in order, so its writes need not wait for each other.
        found.append(Hazards(before, after, engines[before] != engines[after]))
    return in_order(engines[:0]).joined(*found, *_through_dram(uops))


def _through_dram(uops: UopTable) -> Iterator[Hazards]:
    """Loads and stores of one box of an output, which holds partial sums, keep their order."""
    transfers = [(form, remote) for form in uops.forms if (remote := form.columns.remote)]
    loaded = {remote.port for form, remote in transfers if form.columns.target}
    stored = {remote.port for form, remote in transfers if not form.columns.target}
    for port in sorted(loaded & stored):
        own = [(form, remote) for form, remote in transfers if remote.port == port]
        places = np.concatenate([form.places for form, _ in own]).astype(np.int32)
        firsts = np.concatenate(
            [form.column(remote.view.crop(remote.box).offset) for form, remote in own]
        )
        order = np.lexsort((places, firsts))
        same = np.diff(firsts[order]) == 0
        yield Hazards(places[order[:-1][same]], places[order[1:][same]], np.ones(same.sum(), bool))
