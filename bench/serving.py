"""One compiled MiniLM as a service runs it: mixed sizes, memory, start-up and several callers."""

import functools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

import eqsat_fusion as ef
from bench.common import ROOT, arguments, publish, table
from eqsat_fusion.check import reference_outputs
from eqsat_fusion.check.comparison import compare
from eqsat_fusion.check.peer import optimized_onnxruntime
from eqsat_fusion.check.timing import latencies
from tests import runtimes

REQUESTS, PASSES, STARTS = 24, 5, 7
METHOD = """## Serving MiniLM

One program, compiled with its batch and length left open, saved, and loaded again. The mix is
{count} seeded requests of 1 to 8 sentences, padded to 5 to 256 tokens (log-uniform, with both
ends). Each answer is checked against ONNX Runtime with optimisations off. The runners take turns
on each request; a time is the sum of the requests' medians over {passes} passes. ONNX Runtime
{ort} and OpenVINO {ov} (float32) have all their optimisations on, and the same open sizes.
Ratios are the other's time over ours. *Fixed* is our own program for batch 1 and 128 tokens, at
that size."""
PROCESSES = """\
A new process imports the package, loads the model on one thread, and answers one request of 128
tokens: the least of {starts} starts, with files and bytecode cached. Then it serves the mix.
Memory is how far its peak has risen since just before the load, after that one request / after the
mix, whose largest requests take more scratch; the weights are {weights:.0f} MB.
*Two callers* is the throughput of two Python threads on one such model, over that of one."""
# `load` and `requests` are filled in. The peak is read from /proc, since a child inherits rusage's.
SCRIPT = """
import sys, time, numpy as np, {module}
peak = lambda: int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024 / 1e6
before, path = peak(), sys.argv[1]
{load}
for shape in {shapes}:
    run(dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), np.ones(shape, "i8")))
print(peak() - before)
"""
LOADS = {
    "ours": ("eqsat_fusion as ef", "run = ef.load(path, threads=1)"),
    "ONNX Runtime": (
        "onnxruntime as ort",
        "options = ort.SessionOptions(); options.intra_op_num_threads = 1\n"
        "session = ort.InferenceSession(path, options); run = lambda x: session.run(None, x)",
    ),
}
Runner = Callable[[Mapping[str, Any]], Any]


def request(sentences: int, tokens: int) -> dict[str, np.ndarray]:
    numbers = np.random.default_rng([sentences, tokens])
    lengths = np.append(tokens, numbers.integers(3, tokens + 1, sentences - 1))
    mask = (np.arange(tokens) < lengths[:, None]).astype("int64")
    words = numbers.integers(1000, 30000, mask.shape) * mask
    return {"input_ids": words, "attention_mask": mask, "token_type_ids": 0 * mask}


def mix() -> list[dict[str, np.ndarray]]:
    sentences = np.random.default_rng(0).permutation(np.arange(REQUESTS) % 8 + 1)
    return [*map(request, sentences, np.geomspace(5, 256, REQUESTS).round().astype(int))]


def _seconds(action: Callable[[], Any]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def _mix_seconds(runners: Mapping[str, Runner], requests: Sequence[Any]) -> np.ndarray:
    """By request and runner. The first pass, in which peers prepare for each size, is left out."""
    times = [
        [[_seconds(functools.partial(run, x)) for run in runners.values()] for x in requests]
        for _ in range(PASSES + 1)
    ]
    return np.median(times[1:], axis=0)


def _in_new_process(name: str, path: Path, shapes: Sequence[Any], folder: str) -> float:
    module, load = LOADS[name]
    environment = os.environ | {"PYTHONPYCACHEPREFIX": folder, "PYTHONDONTWRITEBYTECODE": ""}
    command = [sys.executable, "-c", SCRIPT.format(module=module, load=load, shapes=shapes), path]
    return float(subprocess.check_output(command, env=environment, cwd=ROOT))


def _two_callers(run: Runner, requests: Sequence[Any]) -> float:
    def least(callers: int) -> float:
        with ThreadPoolExecutor(callers) as pool:
            return min(_seconds(lambda: [*pool.map(run, requests)]) for _ in range(PASSES))

    return least(1) / least(2)


def main() -> None:
    model, requests, usual = arguments(__doc__).models / "minilm.onnx", mix(), request(1, 128)
    speeds, processes = [], []
    with tempfile.TemporaryDirectory() as folder:
        saved = Path(folder, "minilm.eqsat")
        ef.optimize(model, hardware="cpu").compile().save(saved)
        fixed = ef.optimize(model, hardware="cpu", shapes=dict.fromkeys(usual, (1, 128)))
        for threads in (2, 1):
            runners = {
                "ours": ef.load(saved, threads),
                "ONNX Runtime": optimized_onnxruntime(model, {}, threads),
                "OpenVINO": runtimes.compiled(model, threads),
            }
            for inputs in requests if threads == 2 else ():
                check = compare(runners["ours"](inputs), reference_outputs(model, inputs))
                if not check.ok:
                    raise SystemExit(check.message)
            times = _mix_seconds(runners, requests)
            ours, *peers = times.sum(axis=0)
            worst = min(times[:, 1:].min(axis=1) / times[:, 0])
            pair = latencies({"open": runners["ours"], "fixed": fixed.compile(threads)}, usual, 4)
            ratios = *(peer / ours for peer in peers), worst, pair["fixed"] / pair["open"]
            speeds.insert(0, [threads, f"{ours * 1e3:,.0f}", *(f"{each:.2f}" for each in ratios)])
        for name, path in (("ours", saved), ("ONNX Runtime", model)):
            start = functools.partial(_in_new_process, name, path, [(1, 128)], folder)
            memory = _in_new_process(name, path, [x["input_ids"].shape for x in requests], folder)
            seconds = min(_seconds(start) for _ in range(STARTS))
            gain = _two_callers(runners[name], requests[::-1])
            processes.append(
                [name, f"{seconds:.2f}", f"{start():.0f} / {memory:.0f}", f"{gain:.2f}"]
            )
    versions = {"ort": version("onnxruntime"), "ov": version("openvino")}
    header = "threads", "the mix, ms", "ONNX Runtime", "OpenVINO", "our worst request", "fixed"
    parts = [
        METHOD.format(count=REQUESTS, passes=PASSES, **versions),
        table(header, speeds),
        PROCESSES.format(starts=STARTS, weights=model.stat().st_size / 1e6),
        table(("runtime", "first answer, s", "memory, MB", "two callers"), processes),
    ]
    publish("serving", "\n\n".join(parts))


if __name__ == "__main__":
    main()
