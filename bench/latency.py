"""Times our default ONNX output, and onnxslim's, against the input under two runtimes."""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import eqsat_fusion as ef
from bench.common import arguments, model_paths, publish, table
from eqsat_fusion.check.samples import sample_inputs
from eqsat_fusion.frontends.onnx.file.model import read_model
from tests import runtimes

RUNTIMES = {"ONNX Runtime": runtimes.onnxruntime_optimizing, "OpenVINO": runtimes.openvino}
LENGTHS, BATCHES = (8, 256), (1, 2)
SECONDS, FEWEST_ROUNDS = 2.5, 5
# Where a session's weights land in the caches moves its time, by a tenth for a small model.
SESSION_BYTES, MOST_SESSIONS = 100e6, 4
_SLIM = "import sys, onnx, onnxslim; onnx.save(onnxslim.slim(onnx.load(sys.argv[1])), sys.argv[2])"
METHOD = """## Speed of the ONNX output

The input's time over the output's, so above 1 is a gain. A cell is ours / onnxslim {slim} / the
noise: the input is loaded twice, its time is the mean of the two, and the noise is their ratio.
Both tools run at their defaults, with the sizes left symbolic. A model with a symbolic length runs
at two lengths, one with only a symbolic batch at two batches, and any other at its one size.

ONNX Runtime {ort} has all its optimisations on, and OpenVINO {ov} computes in float32,
both on one thread. The sessions take turns in a shuffled order, and each file has the least CPU
time of {rounds} runs or more. A small file gets up to {sessions} sessions, as these differ too."""


class Cell(NamedTuple):
    seconds: float
    ours: float
    slim: float
    again: float


def _sizes(path: Path) -> dict[str, dict[str, int]]:
    """The short and the long input, by their labels."""
    model = read_model(path)
    unbound = model.unbound()
    if lengths := [name for name, size in unbound.items() if size > 1]:
        return {f"{n} tokens": model.unbound(instead=dict.fromkeys(lengths, n)) for n in LENGTHS}
    if unbound:
        return {f"batch {n}": dict.fromkeys(unbound, n) for n in BATCHES}
    return {"fixed size": {}}


def least_seconds(runs: list[Callable[[Any], Any]], feed: dict[str, Any]) -> np.ndarray:
    least, random = np.full(len(runs), np.inf), np.random.default_rng(0)
    deadline, rounds = time.process_time() + SECONDS, 0
    while rounds < FEWEST_ROUNDS or time.process_time() < deadline:
        rounds += 1
        for at in random.permutation(len(runs)):
            started = time.process_time()
            runs[at](feed)
            least[at] = min(least[at], time.process_time() - started)
    return least


def slimmed(path: Path, output: Path) -> None:
    subprocess.run([sys.executable, "-c", _SLIM, path, output], check=True, capture_output=True)


def measured(path: Path, folder: Path) -> dict[str, dict[str, Cell]]:
    """By size, and then by runtime."""
    ours, slim = folder / "ours.onnx", folder / "slim.onnx"
    ef.optimize(path).save_onnx(ours)
    slimmed(path, slim)
    feeds = {label: sample_inputs(path, sizes) for label, sizes in _sizes(path).items()}
    count = int(np.clip(SESSION_BYTES / ours.stat().st_size, 1, MOST_SESSIONS))
    cells: dict[str, dict[str, Cell]] = {label: {} for label in feeds}
    for name, load in RUNTIMES.items():
        # Sessions that are loaded later tend to be faster, so the input comes first and last.
        runs = [load(file) for _ in range(count) for file in (path, ours, slim, path)]
        for label, feed in feeds.items():
            first, *outputs, last = least_seconds(runs, feed).reshape(count, -1).min(0)
            given = statistics.geometric_mean((first, last))
            cells[label][name] = Cell(given, *(given / each for each in outputs), first / last)
        del runs
    return cells


def _verdict(runtime: str, cells: dict[tuple[str, str], Cell]) -> str:
    noise = np.quantile([abs(cell.again - 1) for cell in cells.values()], 0.95)

    def listed(keys: list[tuple[str, str]]) -> str:
        return ", ".join(f"{n} ({size}) {cells[n, size].ours:.2f}" for n, size in keys) or "none"

    gains = [key for key, cell in cells.items() if cell.ours > 1 + noise]
    losses = [key for key, cell in cells.items() if cell.ours < 1 - noise]
    even = sorted({name for name, _ in cells} - {name for name, _ in gains + losses})
    _, ours, slim, _ = map(statistics.geometric_mean, zip(*cells.values(), strict=True))
    return (
        f"Under {runtime} the geometric mean is {ours:.2f} for ours and {slim:.2f} for onnxslim's. "
        f"The input is within {noise:.1%} of itself in 19 of 20 cells. Beyond that:\n\n"
        f"- Slower: {listed(losses)}.\n- Faster: {listed(gains)}.\n"
        f"- No gain at any size: {', '.join(even) or 'none'}."
    )


def main() -> None:
    rows, cells = [], {runtime: {} for runtime in RUNTIMES}
    for name, path in model_paths(arguments(__doc__)).items():
        with tempfile.TemporaryDirectory() as folder:
            found = measured(path, Path(folder))
        for label, by_runtime in found.items():
            rows.append([name, label])
            for runtime, cell in by_runtime.items():
                cells[runtime][name, label] = cell
                rows[-1] += [f"{cell.seconds * 1e3:.1f}", " / ".join(f"{x:.2f}" for x in cell[1:])]
            print(*rows[-1], sep=" | ", flush=True)
    method = METHOD.format(
        slim=version("onnxslim"),
        ort=version("onnxruntime"),
        ov=version("openvino"),
        rounds=FEWEST_ROUNDS,
        sessions=MOST_SESSIONS,
    )
    header = [
        "model",
        "input",
        *(each for name in RUNTIMES for each in (f"{name}, ms", "speed-up")),
    ]
    verdicts = (_verdict(runtime, found) for runtime, found in cells.items())
    publish("latency", "\n\n".join([method, table(header, rows), *verdicts]))


if __name__ == "__main__":
    main()
