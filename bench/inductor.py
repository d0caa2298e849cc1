"""`torch.compile` by our back end and by Inductor. Needs torch, transformers and a C++ compiler."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from importlib.metadata import version
from typing import Any

import torch
import transformers as hf

from bench.common import ROOT, report, table
from bench.make_models import MODELS, make_realistic, wrap
from eqsat_fusion.check.timing import latencies

CASES = {name: MODELS[name] for name in ("bert", "gpt2", "mobilenetv2")} | {
    "segformer_b0": lambda: wrap(
        hf.SegformerForSemanticSegmentation(hf.SegformerConfig(num_labels=19)),
        pixel_values=torch.randn(1, 3, 512, 512),
    )
}
BACKENDS = ("eqsat_fusion", "inductor")
SECONDS, TOLERANCE = 6.0, 1e-3
METHOD = """## Against Inductor

`torch.compile` of models from `transformers` {hf}, in PyTorch {torch}, at batch 1 and
sequence 128, 224 pixels for MobileNetV2 and 512 for SegFormer. Inductor has freezing on. Compile
time is that of the first call, with Dynamo's tracing, in a new process with empty caches. The
runners then take turns in one process on the same number of threads; times are medians. Each ratio
is the other's time over ours. The error is the largest difference from eager PyTorch, over the
largest value."""
HEADER = (
    "model", "threads", "ours, ms", "Inductor", "eager", "compile, s", "Inductor's, s", "error",
)  # fmt: skip


@torch.no_grad()
def measured(name: str, threads: int, backends: list[str]) -> dict[str, Any]:
    """The first call's seconds under the first back end. With both, also the latencies."""
    torch.manual_seed(0)
    torch.set_num_threads(threads)
    warnings.filterwarnings("error", "eqsat_fusion")
    model, inputs = CASES[name]()
    make_realistic(model, inputs)
    expected, found = model(*inputs.values()), {}
    runners = {"eager": lambda given: model(*given.values())}
    for backend in backends:
        started = time.perf_counter()
        fast = torch.compile(model, backend=backend)
        y = fast(*inputs.values())
        found.setdefault("compile", time.perf_counter() - started)
        error = float((y - expected).abs().max() / expected.abs().max())
        if not error < TOLERANCE:
            raise SystemExit(f"{name}, {backend}: the error is {error:.1e}")
        found.setdefault("error", error)
        runners[backend] = lambda given, fast=fast: fast(*given.values())
    return found | (latencies(runners, inputs, SECONDS) if len(backends) > 1 else {})


def apart(name: str, threads: int, backends: tuple[str, ...], caches: str) -> dict[str, Any]:
    settings = {
        "TORCHINDUCTOR_FREEZING": "1",
        "TORCHINDUCTOR_CACHE_DIR": f"{caches}/inductor",
        "EQSAT_FUSION_CACHE": f"{caches}/ours",
        "TMPDIR": caches,  # Inductor keeps its precompiled headers there
    }
    command = [sys.executable, "-m", "bench.inductor", "--only", name, "--threads", str(threads)]
    printed = subprocess.check_output(
        [*command, "--backends", *backends], cwd=ROOT, env=os.environ | settings, text=True
    )
    return json.loads(printed.splitlines()[-1])


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--only", nargs="+", choices=CASES, help="just these models")
    arguments.add_argument("--threads", type=int, nargs="+", default=[1, 2], metavar="N")
    arguments.add_argument("--backends", nargs="+", help=argparse.SUPPRESS)
    options = arguments.parse_args()
    if options.backends:
        print(json.dumps(measured(options.only[0], options.threads[0], options.backends)))
        return
    rows, means = [], []
    for threads in options.threads:
        leads, compiles = [], []
        for name in options.only or CASES:
            with tempfile.TemporaryDirectory() as caches:
                theirs = apart(name, threads, BACKENDS[1:], caches)["compile"]
                ours = apart(name, threads, BACKENDS, caches)
            own = ours["eqsat_fusion"]
            leads.append(ours["inductor"] / own)
            compiles.append(theirs / ours["compile"])
            ratios = f"{leads[-1]:.2f}", f"{ours['eager'] / own:.2f}"
            last = f"{ours['compile']:.1f}", f"{theirs:.1f}", f"{ours['error']:.0e}"
            rows.append([name, threads, f"{own * 1e3:.3g}", *ratios, *last])
            print(*rows[-1], sep=" | ", flush=True)
        means.append([threads, *(f"{statistics.geometric_mean(x):.2f}" for x in (leads, compiles))])
    parts = [
        METHOD.format(hf=version("transformers"), torch=version("torch")),
        table(HEADER, rows),
        "Geometric means of Inductor's time over ours:",
        table(("threads", "a call", "compiling"), means),
    ]
    report("inductor", parts, options)


if __name__ == "__main__":
    main()
