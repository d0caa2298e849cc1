"""Times one routine: four in-order queues, SRAM hazards, and one DRAM channel."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass

import numpy as np

from eqsat_fusion.accelerator.durations import Duration, durations
from eqsat_fusion.accelerator.hazards import dependencies
from eqsat_fusion.accelerator.uops import Routine
from eqsat_fusion.fusion.nest import Engine
from eqsat_fusion.hardware import Hardware

ENGINES = list(Engine)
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
    totals: Duration
    peak_sram_bytes: int


def time_routine(routine: Routine, hardware: Hardware) -> Timeline:
    uops = routine.uops
    engines = [ENGINES.index(uop.engine) for uop in uops]
    work = list(durations(routine, hardware))
    waits_for = dependencies(uops, hardware)
    starts, done = _schedule(engines, work, waits_for, hardware)
    cycles = max(done, default=hardware.launch_cycles)
    busy = Counter[str]()
    for uop, duration in zip(uops, work, strict=True):
        busy[uop.engine.value] += duration.cycles
    top = max((uop.target.end(hardware) for uop in uops if uop.target), default=0)
    return Timeline(
        np.array(engines),
        np.array(starts),
        np.add(starts, [duration.cycles for duration in work]),
        cycles,
        dict(busy),
        _stalls(engines, work, waits_for, starts, done, hardware.launch_cycles),
        Duration(*map(sum, zip(*work, strict=True))),
        max(top, routine.reserved),
    )


def _schedule(
    engines: list[int], work: list[Duration], waits_for: list[list[int]], hardware: Hardware
) -> tuple[list[int], list[int]]:
    """When each uOp starts and completes. On a tie for the channel, the load goes first."""
    queues: list[list[int]] = [[] for _ in ENGINES]
    for index in reversed(range(len(engines))):
        queues[engines[index]].append(index)
    free = [hardware.launch_cycles] * len(ENGINES)
    finished = [0] * len(ENGINES)
    channel, latency = 0, hardware.dram.latency_cycles
    starts = [0] * len(engines)
    done: list[float] = [math.inf] * len(engines)
    for _ in engines:
        start, engine = math.inf, -1
        for candidate, queue in enumerate(queues):
            if queue:
                ready = max([free[candidate], *(done[other] for other in waits_for[queue[-1]])])
                if work[queue[-1]].dram_bytes and ready < channel:
                    ready = channel
                if ready < start:
                    start, engine = ready, candidate
        index = queues[engine].pop()
        starts[index] = int(start)
        end = free[engine] = starts[index] + work[index].cycles
        if work[index].dram_bytes:
            channel, end = end, end + latency
        done[index] = finished[engine] = max(end, finished[engine])
    return starts, [int(cycle) for cycle in done]


def _stalls(
    engines: list[int],
    work: list[Duration],
    waits_for: list[list[int]],
    starts: list[int],
    done: list[int],
    launch: int,
) -> dict[str, int]:
    """Blames each gap of the array (or else the vector unit, or the stores) on what it awaited."""
    main = next(engine for engine in (MATRIX, VECTOR, STORE) if engine in engines)
    stalls, free = Counter({"launch": launch}), launch
    for index, engine in enumerate(engines):
        if engine == main:
            awaited = max(waits_for[index], key=done.__getitem__, default=None)
            cause = LOAD if awaited is None else engines[awaited]
            stalls[ENGINES[cause].value] += starts[index] - free
            free = starts[index] + work[index].cycles
    stalls["drain"] = max(done) - free
    return dict(+stalls)
