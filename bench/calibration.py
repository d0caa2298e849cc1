"""Fits the export's estimate of time to single ops under ONNX Runtime and OpenVINO."""

import time
from collections.abc import Callable, Iterator, Sequence
from importlib.metadata import version
from typing import Any, NamedTuple

import numpy as np
import onnx

import eqsat_fusion as ef
from bench.common import publish, table
from eqsat_fusion import ops
from eqsat_fusion.ir.dims import Shape, substitute, symbol
from eqsat_fusion.ir.ops import Kind
from eqsat_fusion.targets.onnx.export.work import NANOSECONDS, total, work_of
from eqsat_fusion.targets.onnx.write.model import to_model
from tests import runtimes

COPIES, TINY_COPIES, ROUNDS, PASSES = 4, 200, 8, 3
SIZES = {"n": 1}
METHOD = """## The export's estimate of time

The export takes a node's time to be a sum of seven counts, each times a constant. They are fitted
here to {count} cases of single float32 ops, by least squares on the logarithm of the time, under
ONNX Runtime {ort} and OpenVINO {ov} on one thread. A case runs several copies of its op, in a
chain where the shapes allow, and takes the least CPU time of {runs} runs. "Both" is the fit to the
geometric mean of the two times; the constants in use are rounded from
such a fit."""
ERRORS = """The factor by which the estimate in use is off, in either direction: the median case,
then the worst. The last column is how far the two runtimes are from each other, which no
single estimate can follow."""
UNITS = (
    "a call",
    "a Reshape",
    "a multiply-add",
    "a byte of an operand or a result",
    "an element that a batched product reads again",
    "a cycle of element-wise work",
    "an element that is moved by itself",
)


class Case(NamedTuple):
    family: str
    function: Callable[..., ef.Tensor]
    inputs: list[Shape]
    weights: Sequence[Shape] = ()
    copies: int = COPIES


def _products() -> Iterator[Case]:
    for rows in (1, 4, 16, 128, 512):
        for depth, columns in ((128, 128), (384, 384), (384, 1536), (1536, 384), (768, 16)):
            yield Case("MatMul by weights", _matmul, [(rows, depth)], [(depth, columns)])
    for left, right in (
        ((12, 128, 64), (12, 64, 128)), ((12, 128, 128), (12, 128, 64)),
        ((12, 16, 32), (12, 32, 16)), ((8, 512, 32), (8, 32, 512)),
        ((8, 32, 1024), (8, 1024, 32)), ((8, 1024, 32), (8, 32, 1)),
        ((32, 1, 64), (32, 64, 1024)), ((32, 1, 1024), (32, 1024, 64)),
        ((8, 4, 64), (8, 64, 1024)), ((8, 4, 1024), (8, 1024, 64)),
        ((8, 4, 1, 64), (8, 1, 64, 1024)), ((8, 4, 1, 1024), (8, 1, 1024, 64)),
        ((3, 3, 1, 64), (3, 1, 64, 2048)), ((2, 16, 1, 256), (2, 1, 256, 1024)),
        ((4, 8, 16, 64), (4, 1, 64, 512)), ((16, 1, 256), (256, 1024)),
    ):  # fmt: skip
        yield Case("batched MatMul", _matmul, [left, right])


def _matmul(a: ef.Tensor, b: ef.Tensor) -> ef.Tensor:
    return a @ b


def _convolutions() -> Iterator[Case]:
    for channels, size in ((32, 112), (64, 56), (256, 14), (512, 7)):
        x = [(1, channels, size, size)]
        for k, groups in ((1, 1), (3, 1), (3, 2), (3, channels), (7, channels)):
            yield Case(
                "depthwise Conv" if groups == channels else "Conv",
                lambda x, w, k=k, groups=groups: ops.conv(x, w, padding=k // 2, groups=groups),
                x,
                [(channels, channels // groups, k, k)],
            )
    for channels, size in ((32, 56), (128, 28), (256, 14)):
        for k in (2, 4):
            yield Case(
                "ConvTranspose",
                lambda x, w, k=k: ops.conv_transpose(x, w, stride=2, padding=k // 2 - 1),
                [(1, channels, size, size)],
                [(channels, channels // 2, k, k)],
            )


def _passes() -> Iterator[Case]:
    for shape in ((1, 32, 16, 32), (1, 12, 128, 64), (1, 128, 56, 56)):
        one, row = [shape], [shape[-1:]]
        for function in (ops.relu, ops.sigmoid, ops.tanh, ops.gelu):
            yield Case("element-wise", function, one)
        yield Case("element-wise", lambda a, b: a + b, one * 2)
        yield Case("element-wise", lambda a, b: a / b, one * 2)
        yield Case("element-wise", lambda a, b: a * b, one, row)
        yield Case("reductions and norms", ops.softmax, one)
        yield Case("reductions and norms", ops.layer_norm, one, row * 2)
        yield Case("reductions and norms", lambda x: ops.reduce_mean(x, -1), one)
        yield Case("reductions and norms", lambda x: ops.reduce_sum(x, 1), one)
        yield Case("pools", lambda x: ops.average_pool(x, 2, 2), one)
        yield Case("pools", lambda x: ops.max_pool(x, 3, 2, 1), one)
        yield Case("copies", lambda x: x.transpose(0, 2, 1, 3), one)
        yield Case("copies", lambda x: x.transpose(0, 2, 3, 1), one)
        yield Case("copies", lambda x: x[..., : x.shape[-1] // 2], one)
        yield Case("copies", lambda a, b: ops.concat([a, b], 1), one * 2)
        yield Case("copies", lambda x: ops.expand(x, (4, *x.shape[1:])), one)
        yield Case("Resize", lambda x: ops.resize(x, 2), one)
        yield Case("Resize", lambda x: ops.resize(x, 2, "linear"), one)


def _calls() -> Iterator[Case]:
    """OpenVINO drops Reshapes of fixed sizes, and pays for those of symbolic ones."""
    for function, weights in (
        (ops.softmax, []),
        (lambda x, w: ops.softmax(x @ w), [(8, 8)]),
        (lambda x: ops.softmax(ops.softmax(x).transpose(0, 2, 1)), []),
        (lambda x: ops.softmax(ops.softmax(x).reshape(-1, 4, 16)).reshape(-1, 8, 8), []),
        (lambda x, w: ops.softmax((x.reshape(-1, 16) @ w).reshape(-1, 8, 8)), [(16, 16)]),
    ):
        for batch in (1, symbol("n")):
            yield Case("tiny tensors", function, [(batch, 8, 8)], weights, TINY_COPIES)


def _graph(case: Case) -> ef.Graph:
    graph, random, y = ef.Graph(), np.random.default_rng(0), None
    for copy in range(case.copies):
        # Runtimes would merge a chain of element-wise ops or of Transposes.
        is_chained = (
            y is not None
            and [y.shape] == case.inputs
            and (y.producer.spec.kind in (Kind.CONTRACTION, Kind.REDUCTION) or case.copies > COPIES)
        )
        if y is not None and not is_chained:
            graph.output(f"y{copy}", y)
        shapes = enumerate(case.inputs)
        inputs = [y] if is_chained else [graph.input(f"x{copy}_{at}", s) for at, s in shapes]
        for at, shape in enumerate(case.weights):
            depth = np.prod(shape[1:]) if len(shape) > 2 else shape[0] ** (len(shape) - 1)
            values = random.normal(0, depth**-0.5, shape)
            inputs.append(graph.constant(f"w{copy}_{at}", values.astype(np.float32)))
        y = case.function(*inputs)
    graph.output("y", y)
    return graph


def _onnxruntime(model: onnx.ModelProto, feed: dict[str, np.ndarray]) -> Callable[[], Any]:
    """Here and below the inputs and outputs are bound once, so that no run copies them."""
    session = runtimes.session(model, "ORT_ENABLE_ALL")
    binding, results = session.io_binding(), session.run(None, feed)
    for name, value in feed.items():
        binding.bind_cpu_input(name, value)
    for output, y in zip(session.get_outputs(), results, strict=True):
        binding.bind_output(output.name, "cpu", 0, y.dtype, y.shape, y.ctypes.data)
    return lambda: (session.run_with_iobinding(binding), results)


def _openvino(model: onnx.ModelProto, feed: dict[str, np.ndarray]) -> Callable[[], Any]:
    request = runtimes.compiled(model).create_infer_request()
    request.infer(feed)
    return lambda: request.infer(share_outputs=True)


def _nanoseconds(graph: ef.Graph) -> list[float]:
    model, random = to_model(graph, 20), np.random.default_rng(1)
    feed = {
        x.name: random.standard_normal(substitute(x.shape, SIZES), np.float32) for x in graph.inputs
    }
    least = []
    for runtime in (_onnxruntime, _openvino):
        run, times = runtime(model, feed), []
        for _ in range(ROUNDS):
            started = time.process_time_ns()
            run()
            times.append(time.process_time_ns() - started)
        least.append(min(times))
    return least


def _fitted(counts: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Gauss-Newton on the logarithms, which keeps each constant positive."""
    constants = np.array(NANOSECONDS)
    for _ in range(500):
        shares = counts * constants / (counts @ constants)[:, None]
        step = np.linalg.lstsq(shares, np.log(times / (counts @ constants)), rcond=None)[0]
        constants *= np.exp(step.clip(-1, 1) / 10)
    return constants


def _factors(ratios: np.ndarray) -> str:
    factors = np.maximum(ratios, 1 / ratios)
    return f"{np.median(factors):.2f}, {factors.max():.2f}"


def main() -> None:
    cases = [*_products(), *_convolutions(), *_passes(), *_calls()]
    empty = Case("", ops.relu, [(1,)], copies=1)
    counts = np.array([total(work_of(node, SIZES) for node in _graph(c).nodes) for c in cases])
    passes = [[_nanoseconds(_graph(case)) for case in (empty, *cases)] for _ in range(PASSES)]
    least = np.min(passes, 0)
    times = np.maximum(least[1:] - least[0], least[1:] / 10)  # less what any run costs
    both, estimates = np.sqrt(times.prod(1)), counts @ NANOSECONDS
    for case, estimate, row in zip(cases, estimates, times, strict=True):
        each = (f"{value / case.copies / 1e3:.1f}" for value in (estimate, *row))
        print(case.family, case.inputs, case.weights, "µs, estimated and measured:", *each)
    fits = [_fitted(counts, measured) for measured in (*times.T, both)]
    constants = [
        [unit, *(f"{value:.3g}" if value < 100 else f"{value:,.0f}" for value in values)]
        for unit, *values in zip(UNITS, *fits, NANOSECONDS, strict=True)
    ]
    families, errors = np.array([case.family for case in cases]), []
    ratios = (*(estimates / measured for measured in (*times.T, both)), times[:, 0] / times[:, 1])
    for family in (*dict.fromkeys(families), "all"):
        picked = (families == family) | (family == "all")
        errors.append([family, picked.sum(), *(_factors(ratio[picked]) for ratio in ratios)])
    runs, columns = ROUNDS * PASSES, ("ONNX Runtime", "OpenVINO", "both")
    parts = [
        METHOD.format(
            count=len(cases), runs=runs, ort=version("onnxruntime"), ov=version("openvino")
        ),
        table(("nanoseconds for", *columns, "in use"), constants),
        ERRORS,
        table(("ops", "cases", *columns, "between them"), errors),
    ]
    publish("calibration", "\n\n".join(parts))


if __name__ == "__main__":
    main()
