"""Latencies that can be compared: taken in turns, in one process."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

from eqsat_fusion.frontends.onnx.runtimes import Runner

FEWEST_TURNS = 5
TURN_SECONDS = 0.02


def latencies(
    runners: Mapping[str, Runner],
    inputs: Mapping[str, Any],
    seconds: float,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[str, float]:
    """Each runner's median in seconds. A turn's first call refills the caches and is not timed."""
    samples: dict[str, list[float]] = {name: [] for name in runners}
    deadline, turns = time.perf_counter() + seconds, 0
    while turns < FEWEST_TURNS or time.perf_counter() < deadline:
        turns += 1
        for name, run in runners.items():
            run(inputs)
            spent = 0.0
            while spent < TURN_SECONDS:
                started = clock()
                run(inputs)
                samples[name].append(clock() - started)
                spent += samples[name][-1]
    return {name: statistics.median(taken) for name, taken in samples.items()}
