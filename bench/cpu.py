"""Native code against ONNX Runtime, OpenVINO, numpy, and the unfused plan."""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from importlib.metadata import version
from typing import Any, NamedTuple

import numpy as np

import eqsat_fusion as ef
from bench.common import parser, report, table
from eqsat_fusion.check import reference_outputs
from eqsat_fusion.check.comparison import compare
from eqsat_fusion.check.peer import optimized_onnxruntime
from eqsat_fusion.check.samples import sample_inputs
from eqsat_fusion.check.timing import latencies
from eqsat_fusion.frontends.onnx.file.model import read_model
from eqsat_fusion.targets.cpu import compile_plan
from eqsat_fusion.targets.host import host_core
from tests import runtimes

AVERAGED = ("minilm", "bert", "vit", "convnext", "mobilenetv2", "resnet50")
MODELS = (*AVERAGED, "gpt2", "lstm")
MODEL_SECONDS, EXAMPLE_SECONDS = 3.0, 0.4
METHOD = """## Native code

Each plan is extracted with `hardware="cpu"`, at batch 1 and sequence 128, and its values are
checked against ONNX Runtime with optimisations off. The runners then take turns in one process on
the same number of threads; times are medians. Each ratio is the other's time over the fused plan's,
so above 1 the fused plan is faster. ONNX Runtime {ort} has all its optimisations on, and OpenVINO
{ov} computes in float32, in latency mode; both are told the sizes. *Unfused* is one kernel an op
from the same code generator, with preallocated buffers and no fast algorithms: that ratio is the
rules' own share, and *predicted* is the cost model's figure for it. numpy is the plain expression,
with its temporaries. Halide {halide}, {bits}-bit vectors."""
HEADER = ("threads", "fused, ms", "ONNX Runtime", "unfused", "predicted")
MODEL_HEADER = ("model", *HEADER[:3], "OpenVINO", "faster peer", *HEADER[3:])


def _blur_threshold(image: np.ndarray) -> np.ndarray:
    padded = np.pad(image, 1, "edge").astype("uint16")
    across = padded[:, :-2] + 2 * padded[:, 1:-1] + padded[:, 2:]
    total = across[:-2] + 2 * across[1:-1] + across[2:]
    return ((total + 8) >> 4 > 127).astype("uint8") * 255


def _gelu(x: np.ndarray) -> np.ndarray:
    """numpy has no erf. This is Abramowitz and Stegun's 7.1.26."""
    size = np.abs(x)
    t = 1 / (1 + 0.3275911 * 0.5**0.5 * size)
    series = 1.061405429 * t
    for coefficient in (-1.453152027, 1.421413741, -0.284496736, 0.254829592):
        series += coefficient
        series *= t
    return 0.5 * (x + size * (1 - series * np.exp(-0.5 * x * x)))


# They take the inputs and then the weights.
NUMPY: dict[str, Callable[..., np.ndarray]] = {
    "scale_offset_clamp": lambda image: np.clip(image * 1.2 + 0.1, 0, 1),
    "blur_threshold": _blur_threshold,
    "gelu": _gelu,
    "rms_norm": lambda x, scale: x / np.sqrt(np.mean(x * x, -1, keepdims=True) + 1e-6) * scale,
}


class Run(NamedTuple):
    cells: list[str]  # under HEADER
    ratios: dict[str, float]
    compile_seconds: float
    error: float

    @property
    def lead(self) -> float:
        """Over the faster peer."""
        return min(self.ratios["peer"], self.ratios["openvino"])


def runs(name: str, source: Any, threads: Sequence[int], seconds: float) -> Iterator[Run]:
    model = read_model(source)
    sizes = model.unbound()
    result = ef.optimize(source, hardware="cpu", dims=sizes)
    inputs = sample_inputs(source)
    expected = reference_outputs(source, inputs)
    for count in threads:
        started = time.perf_counter()
        runners = {"fused": result.compile(count)}
        compile_seconds = time.perf_counter() - started
        runners["unfused"] = compile_plan(result.baseline_plan, count)
        if name in NUMPY:
            weights = [c.value() for c in result.plan.constants.values() if c.type.size > 1]
            runners["numpy"] = lambda given, w=weights: {"y": NUMPY[name](*given.values(), *w)}
        checks = {key: compare(run(inputs), expected) for key, run in runners.items()}
        for key, check in checks.items():
            if not check.ok:
                raise SystemExit(f"{name}, {key}: {check.message}")
        runners["peer"] = optimized_onnxruntime(model, sizes, count)
        if name not in ef.examples.NAMES:
            shapes = {key: list(x.shape) for key, x in inputs.items()}
            runners["openvino"] = runtimes.compiled(source, count, shapes)
        timed = latencies(runners, inputs, seconds)
        ratios = {key: taken / timed["fused"] for key, taken in timed.items()}
        shown = ratios["peer"], ratios["unfused"], result.baseline.cycles / result.cost.cycles
        cells = [str(count), f"{timed['fused'] * 1e3:.3g}", *(f"{ratio:.2f}" for ratio in shown)]
        print(name, *cells, sep=" | ", flush=True)
        yield Run(cells, ratios, compile_seconds, checks["fused"].max_error)


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--threads", type=int, nargs="+", default=[1, 2], metavar="N")
    options = arguments.parse_args()
    models, memory_bound, others = [], [], []
    leads: dict[str, list[float]] = {}
    for name in options.only or (*ef.examples.NAMES, *MODELS):
        if name in NUMPY:
            for run in runs(name, ef.examples.load(name), options.threads, EXAMPLE_SECONDS):
                memory_bound.append([name, *run.cells, f"{run.ratios['numpy']:.1f}"])
        elif name in ef.examples.NAMES:
            for run in runs(name, ef.examples.load(name), options.threads[:1], EXAMPLE_SECONDS):
                others.append([name, *run.cells])
        else:
            for run in runs(name, options.models / f"{name}.onnx", options.threads, MODEL_SECONDS):
                peers = f"{run.ratios['openvino']:.2f}", f"{run.lead:.2f}"
                last = f"{run.compile_seconds:.1f}", f"{run.error:.0e}"
                models.append([name, *run.cells[:3], *peers, *run.cells[3:], *last])
                if name in AVERAGED:
                    leads.setdefault(run.cells[0], []).append(run.lead)
    means = [
        [threads, f"{statistics.geometric_mean(each):.2f}", f"{min(each):.2f}"]
        for threads, each in leads.items()
    ]
    averaged = ", ".join(name for name in options.only or MODELS if name in AVERAGED)
    bits = 8 * host_core().vector_bytes
    parts = [
        METHOD.format(
            ort=version("onnxruntime"), ov=version("openvino"), halide=version("halide"), bits=bits
        ),
        table((*MODEL_HEADER, "compile, s", "largest error"), models),
        f"Over the faster peer, on {averaged}:",
        table(("threads", "geometric mean", "lowest"), means),
        table(("memory-bound example", *HEADER, "numpy"), memory_bound),
        table(("other example", *HEADER), others),
    ]
    report("cpu", parts, options)


if __name__ == "__main__":
    main()
