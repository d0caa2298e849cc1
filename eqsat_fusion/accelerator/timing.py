"""Times one routine: four in-order queues, SRAM hazards, and one DRAM channel."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from eqsat_fusion.accelerator.durations import Work, durations
from eqsat_fusion.accelerator.hazards import ENGINES, dependencies, engine_numbers
from eqsat_fusion.accelerator.table import Routine
from eqsat_fusion.hardware import Hardware

LOAD, MATRIX, VECTOR, STORE = range(4)
NEVER = 1 << 120


@dataclass(frozen=True, eq=False)
class Timeline:
    """Cycles count from the kernel's launch."""

    engines: np.ndarray  # by uOp, its place in ENGINES
    starts: np.ndarray
    ends: np.ndarray  # when its engine is free again; a transfer completes a latency later
    cycles: int
    busy: dict[str, int]  # by engine
    stalls: dict[str, int]  # the cycles in which the main engine was idle, by cause
    totals: Work
    peak_sram_bytes: int


def time_routine(routine: Routine, hardware: Hardware) -> Timeline:
    engines = engine_numbers(routine.uops)
    cycles, on_channel, totals = durations(routine, hardware)
    waits = dependencies(routine.uops, hardware)
    starts, done = _schedule(engines, cycles, on_channel, waits, hardware)
    ends = starts + cycles
    targets = filter(None, (form.columns.target for form in routine.uops.forms))
    return Timeline(
        engines,
        starts,
        ends,
        int(done.max()),
        {ENGINES[n].value: int(cycles[engines == n].sum()) for n in np.unique(engines)},
        _stalls(engines, waits, starts, ends, done, hardware.launch_cycles),
        totals,
        max([routine.reserved, *(int(np.max(tile.end(hardware))) for tile in targets)]),
    )


def _schedule(
    engines: np.ndarray,
    cycles: np.ndarray,
    on_channel: np.ndarray,
    waits: np.ndarray,
    hardware: Hardware,
) -> tuple[np.ndarray, np.ndarray]:
    """When each uOp starts and completes. One more completion, at index -1, is the launch's."""
    count = len(engines)
    starts, done = [0] * count, [NEVER] * count + [hardware.launch_cycles]
    queues: list[Any] = []
    for engine in range(len(ENGINES)):
        own = np.flatnonzero(engines == engine)
        columns = (own, cycles[own], on_channel[own], *(row[own] for row in waits))
        queues.append(zip(*(column.data for column in columns), strict=True))
    heads: list[Any] = [next(queue, None) for queue in queues]
    free, finished = [0] * len(ENGINES), [0] * len(ENGINES)
    channel, latency = 0, hardware.dram.latency_cycles
    while count:
        # These two contend for nothing, so they may run ahead as far as their operands allow.
        released = False
        for engine in (MATRIX, VECTOR):
            while head := heads[engine]:
                index, busy, _, a, b, c, d = head
                start = max(free[engine], done[a], done[b], done[c], done[d])
                if start == NEVER:
                    break
                starts[index] = start
                done[index] = free[engine] = start + busy
                heads[engine] = next(queues[engine], None)
                count -= 1
                released = engine == VECTOR
        if released:
            continue  # the array may have been waiting for the vector unit
        # The transfer that is ready first takes the channel; on a tie, the load.
        start, engine = NEVER, LOAD
        for candidate in (LOAD, STORE):
            if head := heads[candidate]:
                _, _, shared, a, b, c, d = head
                ready = max(free[candidate], channel * shared, done[a], done[b], done[c], done[d])
                if ready < start:
                    start, engine = ready, candidate
        if start < NEVER:
            index, busy, shared = heads[engine][:3]
            starts[index] = start
            end = free[engine] = start + busy
            if shared:
                channel, end = end, end + latency
            done[index] = finished[engine] = max(end, finished[engine])
            heads[engine] = next(queues[engine], None)
            count -= 1
    return np.array(starts, np.int64), np.array(done, np.int64)


def _stalls(
    engines: np.ndarray,
    waits: np.ndarray,
    starts: np.ndarray,
    ends: np.ndarray,
    done: np.ndarray,
    launch: int,
) -> dict[str, int]:
    """Blames each gap of the array (or else the vector unit, or the stores) on what it awaited."""
    main = next(engine for engine in (MATRIX, VECTOR, STORE) if engine in engines)
    own = np.flatnonzero(engines == main)
    gaps = starts[own] - np.concatenate([[launch], ends[own[:-1]]])
    causes = done[waits[:, own]].argmax(axis=0)
    stalls = Counter({e.value: int(gaps[causes == n].sum()) for n, e in enumerate(ENGINES)})
    stalls.update(launch=launch, drain=int(done.max() - ends[own[-1]]))
    return dict(+stalls)
