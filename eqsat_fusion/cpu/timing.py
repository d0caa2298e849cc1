"""Latencies that can be compared: taken in turns, beside ONNX Runtime at its best."""

import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from eqsat_fusion.errors import Error, import_extra
from eqsat_fusion.onnx_io import Model
from eqsat_fusion.onnx_io.checking import runnable
from eqsat_fusion.onnx_io.protos import first_line
from eqsat_fusion.onnx_io.runtimes import Runner

FEWEST_TURNS = 5
TURN_SECONDS = 0.02


def optimized_onnxruntime(model: Model, sizes: Mapping[str, int], threads: int) -> Runner:
    """With all its optimisations, and told the size of each symbolic dimension."""
    ort = import_extra("onnxruntime", "check")
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    # Its threads spin between ops. After a run they would take the cores from whoever is next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    for name, size in sizes.items():
        options.add_free_dimension_override_by_name(name, size)
    source = runnable(model)
    content = str(source) if isinstance(source, Path) else source.SerializeToString()
    try:
        session = ort.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # it has no base class for its errors
        raise Error(f"ONNX Runtime cannot load it: {first_line(error)}") from None
    names = list(dict.fromkeys(output.name for output in session.get_outputs()))

    def run(inputs: Mapping[str, Any]) -> dict[str, Any]:
        try:
            return dict(zip(names, session.run(names, inputs), strict=True))
        except Exception as error:
            raise Error(f"ONNX Runtime cannot run it: {first_line(error)}") from None

    return run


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
