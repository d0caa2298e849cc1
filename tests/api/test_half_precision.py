"""One half-precision op rounds once, however many parts it is split into."""

import importlib.util

import numpy as np
import pytest
from onnx import helper, numpy_helper

import eqsat_fusion as ef
from tests import runtimes
from tests.checks import parsed
from tests.onnx_io.support import ops_of, optimized

IMAGE, ROWS, CHANNELS = (2, 4, 5, 6), (6, 40), (4,)
# The op, its opset, the shapes of its input and its weights, and its attributes.
CASES = [
    ("Gemm", 17, [ROWS, (40, 9), (9,)], {}),
    ("Gemm", 17, [ROWS, (9, 40), (9,)], {"alpha": 0.3, "beta": 1.7, "transB": 1}),
    ("Conv", 17, [IMAGE, (3, 4, 3, 3), (3,)], {}),
    ("Conv", 17, [IMAGE, (4, 1, 3, 3), CHANNELS], {"group": 4}),
    ("ConvTranspose", 17, [IMAGE, (4, 3, 2, 2), (3,)], {}),
    ("BatchNormalization", 17, [IMAGE, *[CHANNELS] * 4], {}),
    ("InstanceNormalization", 17, [IMAGE, CHANNELS, CHANNELS], {}),
    ("GroupNormalization", 21, [IMAGE, CHANNELS, CHANNELS], {"num_groups": 2}),
    ("LayerNormalization", 17, [ROWS, (40,), (40,)], {}),
    ("RMSNormalization", 23, [ROWS, (40,)], {}),
    ("Sum", 17, [ROWS] * 4, {}),
    ("AveragePool", 17, [IMAGE], {"kernel_shape": [3, 3]}),
    *[(op, 20, [ROWS], {}) for op in ("Gelu", "HardSwish", "Mish", "Softmax", "LogSoftmax")],
    *[(op, 17, [ROWS], {"axes": [1]}) for op in ("ReduceL2", "ReduceLogSumExp", "ReduceMean")],
]


def one_node(op, opset, attrs, x, weights):
    names, code = [f"w{at}" for at in range(len(weights))], helper.np_dtype_to_tensor_dtype(x.dtype)
    graph = helper.make_graph(
        [helper.make_node(op, ["x", *names], ["y"], **attrs)],
        "g",
        [helper.make_tensor_value_info("x", code, x.shape)],
        [helper.make_tensor_value_info("y", code, [None] * x.ndim)],
        list(map(numpy_helper.from_array, weights, names)),
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)


@pytest.mark.parametrize(("op", "opset", "shapes", "attrs"), CASES)
def test_the_result_is_that_of_float32_rounded(op, opset, shapes, attrs):
    random = np.random.default_rng(0)
    x, *weights = (random.standard_normal(shape).astype(np.float16) for shape in shapes)
    weights[3:] = map(abs, weights[3:])  # a variance
    wide = [array.astype(np.float32) for array in (x, *weights)]
    (exact,) = runtimes.onnxruntime(one_node(op, opset, attrs, wide[0], wide[1:]))({"x": wide[0]})
    result, feed = ef.optimize(one_node(op, opset, attrs, x, weights)), {"x": x}
    found = {
        "run": result.run(feed)["y"],
        "simulate": result.simulate(feed).outputs["y"],
        "spelled out": ef.optimize(result.to_onnx(13), math="exact").run(feed)["y"],
    }
    if importlib.util.find_spec("halide"):
        found["compile"] = result.compile(1)(feed)["y"]
    half_a_step = np.spacing(abs(exact).astype(np.float16)).astype(np.float32) / 2
    assert [way for way, y in found.items() if (abs(y - exact) > half_a_step + 4e-6).any()] == []


def test_a_batch_norm_still_folds_into_its_conv():
    model = parsed("""g (float16[2,4,5,6] x) => (float16[2,4,5,6] y) {
        c = Conv (x, w)  y = BatchNormalization (c, scale, bias, mean, variance) }""")
    random = np.random.default_rng(0)
    for name in ("w", "scale", "bias", "mean", "variance"):
        values = random.uniform(0.3, 1, (4, 4, 1, 1) if name == "w" else CHANNELS)
        model.graph.initializer.append(numpy_helper.from_array(values.astype(np.float16), name))
    assert ops_of(optimized(model)) == {"Conv": 1}
