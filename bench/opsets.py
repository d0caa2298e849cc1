"""Times each function that a later opset has as one op, against its spelling in parts."""

import functools
import math
import time
from collections.abc import Callable

import numpy as np

import eqsat_fusion as ef
from bench.common import publish, table
from eqsat_fusion import ops
from eqsat_fusion.frontends.onnx.load import load_graph
from eqsat_fusion.targets.onnx.write.model import to_model
from tests import runtimes

ROUNDS = 40
WIDTH, HEADS = 384, 6
LENGTHS = (16, 512)
METHOD = f"""## Which ops pay for a later opset

Each function follows a MatMul of {WIDTH} columns, and is written in parts at opset 13 and as one op
at its own opset. A cell is the time of the parts over that of the op, so more than 1 is a gain, at
{LENGTHS[0]} and at {LENGTHS[1]} rows. One thread, the runtimes' optimisations on, the best of
{ROUNDS} alternating rounds. A runtime's own patterns may miss a "regrouped" spelling."""


def _weight(x: ef.Tensor, *shape: int) -> ef.Tensor:
    values = np.random.default_rng(len(x.graph.nodes)).normal(0, WIDTH**-0.5, shape)
    return x.graph.constant(f"w{len(x.graph.tensors)}", values.astype(np.float32))


def _mean(x: ef.Tensor) -> ef.Tensor:
    return ops.reduce_mean(x, -1, keepdims=True)


def _rms_norm(x: ef.Tensor) -> ef.Tensor:
    return x / ops.sqrt(_mean(x**2) + 1e-5) * _weight(x, WIDTH)


def _layer_norm_regrouped(x: ef.Tensor) -> ef.Tensor:
    x = x - _mean(x)
    return x * (_weight(x, WIDTH) / ops.sqrt(_mean(x * x) + 1e-5)) + _weight(x, WIDTH)


def _heads(x: ef.Tensor) -> ef.Tensor:
    return x.reshape(1, -1, HEADS, WIDTH // HEADS).transpose(0, 2, 1, 3)


def _attention(x: ef.Tensor) -> ef.Tensor:
    q, k, v = _heads(x), _heads(ops.relu(x)), _heads(-x)
    scores = q @ k.transpose(0, 1, 3, 2) * 0.125 + ops.where(x[:, :, 0] < 1, x.lift(0), -1e4)
    return (ops.softmax(scores, -1) @ v).transpose(0, 2, 1, 3)


def _rotary(x: ef.Tensor) -> ef.Tensor:
    x, half = _heads(x), WIDTH // HEADS // 2
    angles = np.tile(np.outer(np.arange(x.shape[2]), np.arange(half)), 2).astype(np.float32)
    return x * np.cos(angles) + ops.concat([-x[..., half:], x[..., :half]], 3) * np.sin(angles)


FUNCTIONS: dict[str, tuple[int, Callable[[ef.Tensor], ef.Tensor]]] = {
    "HardSwish": (14, lambda x: x * x.apply("HardSigmoid", alpha=1 / 6, beta=0.5)),
    "HardSwish, with Clip": (14, lambda x: x * ops.clip(x + 3, 0, 6) / 6),
    "LayerNormalization": (17, lambda x: _rms_norm(x - _mean(x)) + _weight(x, WIDTH)),
    "LayerNormalization, regrouped": (17, _layer_norm_regrouped),
    "Mish": (18, lambda x: x * ops.tanh(x.apply("Softplus"))),
    "Gelu": (20, lambda x: x * (ops.erf(x / math.sqrt(2)) + 1) * 0.5),
    "Gelu, regrouped": (20, lambda x: x * (ops.erf(x * 0.5**0.5) * 0.5 + 0.5)),
    "RMSNormalization": (23, _rms_norm),
    "RotaryEmbedding": (23, _rotary),
    "Attention": (23, _attention),
    "Swish": (24, lambda x: x * ops.sigmoid(x)),
}


def _seconds(run: Callable[[], object]) -> float:
    started = time.perf_counter()
    for _ in range(5):
        run()
    return time.perf_counter() - started


def _gains(name: str, length: int) -> list[float]:
    (opset, function), graph = FUNCTIONS[name], ef.Graph()
    x = graph.input("x", (1, length, WIDTH))
    graph.output("y", function(x @ _weight(x, WIDTH, WIDTH)))
    models = to_model(load_graph(graph), 13), ef.optimize(graph).to_onnx(opset)
    assert name.split(",")[0] in {node.op_type for node in models[1].graph.node}, name
    feed = {"x": np.random.default_rng(0).standard_normal(x.shape, np.float32)}
    gains = []
    for runtime in (runtimes.onnxruntime_optimizing, runtimes.openvino):
        try:
            runs = [functools.partial(runtime(model), feed) for model in models]
        except RuntimeError:  # an older OpenVINO lacks the op
            gains.append(math.nan)
            continue
        parts, whole = np.min([list(map(_seconds, runs)) for _ in range(ROUNDS)], 0)
        gains.append(parts / whole)
    return gains


def main() -> None:
    rows = []
    for name, (opset, _) in FUNCTIONS.items():
        by_runtime = zip(*(_gains(name, length) for length in LENGTHS), strict=True)
        rows.append([name, opset, *(", ".join(f"{g:.2f}" for g in each) for each in by_runtime)])
    header = ("function", "opset", "ONNX Runtime", "OpenVINO")
    publish("opsets", f"{METHOD}\n\n{table(header, rows)}")


if __name__ == "__main__":
    main()
