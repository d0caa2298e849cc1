"""The time and memory of `optimize`: by stage, beside onnxslim, and as models grow."""

import resource
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from bench.common import arguments, in_new_process, model_paths, publish, table

STAGES = ("import", "saturate", "baseline", "candidates", "extract")
OPS_A_LAYER = 51
METHOD = """## Optimizer time

`ef.optimize(path)` and `onnxslim.slim(path)`, both at their defaults, each in a new process. The
clock starts after the package is imported and neither writes a file. The gap is the proven distance
from the best choice among the candidates. Memory is the whole process's peak."""
GROWTH = """An encoder of BERT's layers (the example `encoder`), made deeper, with no time limit.
Each size is run three times and the fastest is shown."""


def _measured(run: Callable[[], Any]) -> tuple[Any, float, float]:
    started = time.perf_counter()
    value = run()
    seconds = time.perf_counter() - started
    return value, seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def _ours(source: Path | int) -> dict[str, Any]:
    import eqsat_fusion as ef
    from eqsat_fusion.examples.builder import Builder
    from eqsat_fusion.examples.transformers import encoder

    if isinstance(source, int):
        graph = Builder("deep")
        encoder(graph, layers=round(source / OPS_A_LAYER))
        result, seconds, peak = _measured(lambda: ef.optimize(graph, time_limit=1e6))
    else:
        result, seconds, peak = _measured(lambda: ef.optimize(source))
    ops = len(result.saturated.graph.live_nodes())
    return {"total": seconds, "peak": peak, "gap": result.gap, "ops": ops, **result.seconds}


def _onnxslim(path: Path) -> float:
    import onnxslim

    return _measured(lambda: onnxslim.slim(str(path)))[1]


def _cells(run: dict[str, Any]) -> list[str]:
    times = (f"{run[stage]:.2f}" for stage in (*STAGES, "total"))
    gap = "–" if run["gap"] is None else f"{run['gap']:.2%}"
    return [f"{run['ops']:,}", gap, f"{run['peak']:.0f}", *times]


def main() -> None:
    rows, ours, theirs = [], 0.0, 0.0
    for name, path in model_paths(arguments(__doc__)).items():
        run, peer = in_new_process(_ours, path), in_new_process(_onnxslim, path)
        ours, theirs = ours + run["total"], theirs + peer
        rows.append([name, *_cells(run), f"{peer:.2f}", f"{run['total'] / peer:.2f}"])
        print(*rows[-1], flush=True)
    small, large = (
        min((in_new_process(_ours, ops) for _ in range(3)), key=lambda run: run["total"])
        for ops in (1000, 10_000)
    )
    header = ("ops", "gap", "MB", *STAGES, "total s")
    parts = [
        METHOD,
        table(("model", *header, "onnxslim s", "ours / onnxslim"), rows),
        f"In all, {ours:.1f} s against {theirs:.1f} s: a ratio of {ours / theirs:.2f}.",
        GROWTH,
        table(header, map(_cells, (small, large))),
        f"Ten times the ops take {large['total'] / small['total']:.1f} times the time.",
    ]
    publish("speed", "\n\n".join(parts))


if __name__ == "__main__":
    main()
