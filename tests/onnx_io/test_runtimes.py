"""Right models that a runtime gets wrong, and that an export must therefore not become."""

import numpy as np
import onnx
import pytest

from tests import runtimes
from tests.differential import exported_alone

NORM_OVER_AXIS_1 = """
    mean = ReduceMean <axes = [1]> (x)  centred = Sub (x, mean)  squares = Mul (centred, centred)
    variance = ReduceMean <axes = [1]> (squares)  guarded = Add (variance, epsilon)
    spread = Sqrt (guarded)  normal = Div (centred, spread)"""
MODELS = {
    "a transposed norm times a vector": f"""
        (float[3, 4, 3] x, float[3] v) => (float[3, 4] y) <float epsilon = {{0.5}}> {{
            {NORM_OVER_AXIS_1}  y = MatMul (normal, v)
        }}""",
    "one element that adds an axis": f"""
        (float[3, 2, 1] x) => (float[1, 3, 2, 1] y)
        <float epsilon = {{0.5}}, float[1] a = {{0.2}}, float[1] b = {{-0.5}},
         float[1, 1, 1, 1] c = {{0.8}}> {{
            {NORM_OVER_AXIS_1}  scaled = Mul (normal, a)  moved = Add (scaled, b)
            y = Div (moved, c)
        }}""",
    "branches that read an output": """
        (float x, bool c) => (float same, float y) {
            t = Tanh (x)  same = Identity (t)
            y = If (c) <
                then_branch = a () => (float p) { d = Sub (same, t)  p = Tanh (d) },
                else_branch = b () => (float q) { q = Add (same, x) }>
        }""",
    "an empty tensor expanded": """
        (float[0, 7, n] x) => (float[0, 7, 13] y) <int64[1] shape = {13}> {
            y = Expand (x, shape)
        }""",
}


@pytest.mark.parametrize("runtime", [runtimes.onnxruntime_optimizing, runtimes.openvino])
@pytest.mark.parametrize("name", MODELS)
def test_the_export_is_as_right_as_the_input(name, runtime):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 11]> g {MODELS[name]}')
    random, feed = np.random.default_rng(0), {}
    for value in model.graph.input:
        declared = value.type.tensor_type
        shape = [13 if dim.dim_param else dim.dim_value for dim in declared.shape.dim]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(declared.elem_type)
        feed[value.name] = np.array(random.normal(size=shape), dtype)
    expected = runtimes.onnxruntime(model)(feed)
    for found, wanted in zip(runtime(exported_alone(model))(feed), expected, strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-5, strict=True)


def test_a_view_that_changes_nothing_stays_in_a_quantised_group():
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 13]>
        g (float[3, 2] x) => (float[3, 2] y)
        <float s = {0.1}, uint8 z = {128}, int8[2, 2] w = {1, 2, 3, 4}, float[2] b = {1, 2}> {
            q = QuantizeLinear (x, s, z)  d = DequantizeLinear (q, s, z)  flat = Flatten (d)
            real = DequantizeLinear (w, s)  product = MatMul (flat, real)  y = Add (product, b)
        }""")
    written = [node.op_type for node in exported_alone(model).graph.node]
    assert sorted(written) == sorted(node.op_type for node in model.graph.node)
