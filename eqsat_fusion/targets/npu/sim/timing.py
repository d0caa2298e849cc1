"""Times one routine: four in-order queues, SRAM hazards, and one DRAM channel."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

import numpy as np

from eqsat_fusion.targets.npu.hardware import Hardware, rates
from eqsat_fusion.targets.npu.isa.hazards import ENGINES, Hazards, engine_numbers, hazards, in_order
from eqsat_fusion.targets.npu.isa.table import Routine
from eqsat_fusion.targets.npu.sim.durations import UopWork, durations
from eqsat_fusion.targets.npu.sim.issue import CHANNEL, issue

LOAD, MATRIX, VECTOR, STORE = range(4)


@dataclass(frozen=True, eq=False)
class Timeline:
    """Cycles count from the kernel's launch."""

    engines: np.ndarray  # by uOp, its place in ENGINES
    starts: np.ndarray
    ends: np.ndarray  # when its engine is free again; a transfer completes a latency later
    cycles: int
    busy: dict[str, int]  # by engine
    stalls: dict[str, int]  # the cycles in which the main engine was idle, by cause
    totals: UopWork
    peak_sram_bytes: int


def time_routine(routine: Routine, hardware: Hardware) -> Timeline:
    uops, latency = routine.uops, rates.trailing_latency(hardware)
    engines = engine_numbers(uops)
    cycles, resources, totals = durations(routine, hardware)
    waits = hazards(uops)
    issued = issue(
        resources, cycles, waits.joined(in_order(engines)), latency, np.arange(len(uops))
    )
    starts = issued.starts + hardware.launch_cycles
    ends = starts + cycles
    done = ends + latency * (resources == CHANNEL)
    targets = filter(None, (form.columns.target for form in uops.forms))
    return Timeline(
        engines,
        starts,
        ends,
        int(done.max()),
        {ENGINES[n].value: int(cycles[engines == n].sum()) for n in np.unique(engines)},
        _stalls(engines, waits, starts, ends, done, hardware.launch_cycles),
        totals,
        max([routine.reserved, *(int(np.max(tile.end)) for tile in targets)]),
    )


def _stalls(
    engines: np.ndarray,
    waits: Hazards,
    starts: np.ndarray,
    ends: np.ndarray,
    done: np.ndarray,
    launch: int,
) -> dict[str, int]:
    """Blames each gap of the array (or else the vector unit, or the stores) on what it awaited."""
    main = next(engine for engine in (MATRIX, VECTOR, STORE) if engine in engines)
    own = np.flatnonzero(engines == main)
    gaps = starts[own] - np.concatenate([[launch], ends[own[:-1]]])
    awaited = np.arange(len(engines))  # a store that awaits no other uOp waits for the channel
    is_last = done[waits.before] == starts[waits.after]
    awaited[waits.after[is_last]] = waits.before[is_last]
    awaited = awaited[own]
    causes = np.where(awaited == own, LOAD, engines[awaited])
    stalls = Counter({e.value: int(gaps[causes == n].sum()) for n, e in enumerate(ENGINES)})
    # While the awaited transfer queued for the channel, those of the other kind were the cause.
    for queued, ahead in ((LOAD, STORE), (STORE, LOAD)):
        first, last = starts[own] - gaps, starts[awaited]
        chosen = (causes == queued) & (first < last) & (awaited != own)
        on_channel = starts[engines == ahead], ends[engines == ahead]
        cycles = _busy_until(last[chosen], *on_channel) - _busy_until(first[chosen], *on_channel)
        stalls.update({ENGINES[queued].value: -cycles, ENGINES[ahead].value: cycles})
    stalls.update(launch=launch, drain=int(done.max() - ends[own[-1]]))
    return dict(+stalls)


def _busy_until(moments: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> int:
    """An engine's busy cycles before each of the moments, summed."""
    begun = starts.searchsorted(moments)
    unfinished = np.maximum(np.r_[0, ends][begun] - moments, 0)
    return int((np.r_[0, (ends - starts).cumsum()][begun] - unfinished).sum())
