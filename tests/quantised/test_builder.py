"""`quantize` and `dequantize`, against ONNX Runtime on the exported model and against numpy."""

import ml_dtypes
import numpy as np
import pytest

import eqsat_fusion as ef
from eqsat_fusion.ops import dequantize, quantize
from tests import runtimes
from tests.checks import kernel_ops

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((4, 6, 8), "float32")


def scales(*shape):
    return RANDOM.uniform(0.1, 0.2, shape).astype("float32")


@pytest.mark.parametrize(
    ("scale", "zero", "options", "spread"),
    [
        (0.1, 128, {}, lambda s: s),
        (scales(6), np.int8(-3), {}, lambda s: s[:, None]),
        (scales(8), np.int16(3), {"axis": -1}, lambda s: s),
        (scales(4, 6, 1), np.uint8(100), {}, lambda s: s),
        (scales(6, 8), np.int8(0), {}, lambda s: s),
        (scales(4, 6, 2), np.int8(1), {"axis": 2, "block_size": 4}, lambda s: s.repeat(4, 2)),
        (0.25, np.array(1, ml_dtypes.int4), {}, lambda s: s),
    ],
)
def test_a_round_trip(scale, zero, options, spread):
    graph = ef.Graph()
    q = quantize(graph.input("x", X.shape), scale, zero, **options)
    graph.output("y", dequantize(q, scale, zero, **options))
    step, limits = spread(np.float32(scale)), ml_dtypes.iinfo(q.dtype)
    wanted = (np.clip(np.rint(X / step) + int(zero), limits.min, limits.max) - int(zero)) * step
    result = ef.optimize(graph)
    assert np.array_equal(result.run({"x": X})["y"], wanted)
    assert np.array_equal(runtimes.onnxruntime(result.to_onnx())({"x": X})[0], wanted)


def test_a_built_layer_runs_on_integers_and_is_exported_whole():
    graph = ef.Graph()
    x = dequantize(quantize(graph.input("x", ("rows", 8)), 0.03, 128), 0.03, 128)
    w = graph.constant("w", RANDOM.integers(-60, 60, (8, 5), "int8"))
    graph.output("y", quantize(x @ dequantize(w, scales(5)), 0.5, 128))
    result = ef.optimize(graph)
    assert kernel_ops(result) == [("QuantizeLinear", "MatMulInteger", "Add", "Requantize")]
    model = result.to_onnx()
    assert [node.op_type for node in model.graph.node].count("DequantizeLinear") == 2
    feed = {"x": X[0]}
    assert np.array_equal(result.run(feed)["y"], runtimes.onnxruntime(model)(feed)[0])


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda x: quantize(x, 0.0), r"QuantizeLinear\(x\).*not zero"),
        (lambda x: quantize(x, 0.1, -1), "zero point -1 is no uint8"),
        (lambda x: quantize(x, 0.1, 0.5), "zero point 0.5 is no uint8"),
        (lambda x: quantize(x, scales(5)), "expected one value, or 6"),
        (lambda x: quantize(x, scales(2, 4, 6, 8)), "do not broadcast"),
        (lambda x: quantize(x, scales(4, 2, 8), block_size=2), r"the shape \[4, 3, 8\]"),
        (lambda x: dequantize(x, 0.1), "the input is float32"),
        (lambda x: -quantize(x, 1, np.zeros((), ml_dtypes.int4)), "int4 has no arithmetic"),
        (lambda x: x.astype(ml_dtypes.int4), "use quantize"),
    ],
)
def test_mistakes_are_named(build, cause):
    with pytest.raises(ef.Error, match=cause):
        build(ef.Graph().input("x", X.shape))
