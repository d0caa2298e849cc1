"""The forms that are chosen for a runtime."""

import numpy as np
import onnx
import pytest

import eqsat_fusion as ef
from eqsat_fusion.check import reference_outputs
from eqsat_fusion.check.comparison import compare
from eqsat_fusion.check.samples import sample_inputs
from eqsat_fusion.frontends.onnx.file.model import read_model
from tests.checks import parsed
from tests.differential import exported_alone
from tests.onnx_io.support import assert_same, ops_of, opset_of, optimized
from tests.onnx_io.test_export import unary, with_weights

GELU = "u = Div (x, root)  e = Erf (u)  a = Add (e, one)  m = Mul (x, a)  g = Mul (m, half)"
NUMBERS = "<float root = {1.4142135}, float one = {1}, float half = {0.5}>"


def test_the_opset_rises_only_as_far_as_the_new_ops_need():
    model = unary(f"{GELU}  y = Relu (g)", 11, NUMBERS)
    exported = optimized(model)
    assert opset_of(exported) == 20 and ops_of(exported) == {"Gelu": 1, "Relu": 1}
    assert ops_of(optimized(model, opset=17)) == ops_of(model)
    held = optimized(unary(f"{GELU}  y = Hardmax (g)", 11, NUMBERS))
    assert opset_of(held) == 11


def test_a_new_node_records_its_origins():
    model = unary(f"{GELU}  y = Relu (g)", 17, NUMBERS)
    for node in model.graph.node:
        node.name = f"n_{node.output[0]}"
    gelu, relu = optimized(model).graph.node
    assert [entry.value for entry in gelu.metadata_props] == ["n_u, n_e, n_a, n_m, n_g"]
    assert (relu.name, list(relu.input), list(relu.metadata_props)) == ("n_y", ["g"], [])


@pytest.mark.parametrize("shape", ["5,16", "2,500,16", "b,s,16"])
def test_a_product_and_its_bias_are_one_gemm(shape):
    model = unary("p = MatMul (x, w)  y = Add (c, p)", 17, shape=shape, result=shape[:-2] + "8")
    model = with_weights(model, w=(16, 8), c=(8,))
    found = ops_of(optimized(model))
    assert (found["Gemm"], found["Add"]) == (1, 0)
    assert ops_of(optimized(model, math="exact")) == ops_of(model)


@pytest.mark.parametrize("shape", [(0, 3, 6), (2, 0, 6), (0, 0, 6)])
def test_a_gemm_between_reshapes_takes_empty_inputs_in_an_old_model(shape):
    model = with_weights(
        unary("p = MatMul (x, w)  y = Add (p, c)", 11, shape="b,s,6"), w=(6, 2), c=(2,)
    )
    outputs = reference_outputs(optimized(model), {"x": np.zeros(shape, "float32")})
    assert outputs["y"].shape == (*shape[:2], 2)


def test_a_group_norm_is_one_node_only_at_an_opset_that_is_asked_for():
    constants = """<int64[3] rows = {0,2,-1}, int64[3] back = {2,4,6}, float[2] one = {1,1},
        float[2] zero = {0,0}>"""
    body = """r = Reshape (x, rows)  n = InstanceNormalization (r, one, zero)  b = Reshape (n, back)
        m = Mul (b, scale)  y = Add (m, bias)"""
    model = with_weights(unary(body, 17, constants), scale=(4, 1), bias=(1, 4, 1))
    assert ops_of(optimized(model)) == ops_of(model)
    assert ops_of(optimized(model, opset=21)) == {"GroupNormalization": 1}


def test_a_norm_over_a_symbolic_length_is_an_instance_norm():
    body = """m = ReduceMean <axes = [2]> (x)  d = Sub (x, m)  q = Mul (d, d)
        v = ReduceMean <axes = [2]> (q)  e = Add (v, half)  r = Sqrt (e)  y = Div (d, r)"""
    assert ops_of(optimized(unary(body, 17, NUMBERS, "b,3,s"))) == {"InstanceNormalization": 1}


def test_a_product_is_not_computed_twice_to_save_a_launch():
    body = "p = MatMul (x, w)  a = Add (p, c)  b = Add (p, d)  y = Max (a, b)"
    found = ops_of(optimized(with_weights(unary(body, 17), w=(6, 8), c=(8,), d=(8,))))
    assert found["MatMul"] + found["Gemm"] == 1


def test_a_shared_weight_is_not_copied_to_fold_a_scale():
    body = "a = MatMul (x, w)  b = Mul (a, k)  c = Tanh (b)  y = MatMul (c, w)"
    model = with_weights(unary(body, 17, shape="1,2,128"), w=(128, 128), k=(128,))
    assert optimized(model).ByteSize() < 1.05 * model.ByteSize()


def test_a_tied_weight_is_read_transposed():
    body = "a = MatMul (x, w)  b = Tanh (a)  t = Transpose (w)  y = MatMul (b, t)"
    model = with_weights(unary(body, 17, shape="1,2,256"), w=(256, 100))
    exported = optimized(model)
    assert exported.ByteSize() < 1.05 * model.ByteSize() and ops_of(exported).total() == 3


@pytest.mark.parametrize(
    "body",
    [
        "a, b, c = Split <axis = 2> (x)  m = Max (a, b)  y = Min (m, c)",
        "e = Exp (x)  t = Tanh (x)  y = Sum (x, e, t)",
    ],
)
def test_an_op_of_many_operands_or_results_stays_one_node(body):
    model = unary(body, 13)
    assert ops_of(optimized(model)) == ops_of(model)


def test_quantised_products_stay_as_runtimes_match_them():
    constants = "<float s = {0.1}, int8[6,2] q = {1,2,3,4,5,6,7,8,9,1,2,3}, float[2] c = {1, 2}>"
    body = """a = QuantizeLinear (x, s)  b = DequantizeLinear (a, s)  w = DequantizeLinear (q, s)
        p = MatMul (b, w)  y = Add (p, c)"""
    model = unary(body, 17, constants)
    assert ops_of(optimized(model)) == ops_of(model)


def attention(fill, guard="p = Identity (soft)", mask="b,1,1,s", bias="Identity (chosen)"):
    return parsed(f"""g (float[b,s,8] x, bool[{mask}] keep) => (float[b,s,8] y)
        <int64[4] split = {{0,0,2,4}}, int64[3] join = {{0,0,8}}, float zero = {{0}},
         float two = {{2}}, float fill = {{{fill}}}> {{
        heads = Reshape (x, split)  other = Sin (heads)  q = Transpose <perm = [0,2,1,3]> (heads)
        k = Transpose <perm = [0,2,3,1]> (other)  raw = MatMul (q, k)  scaled = Div (raw, two)
        chosen = Where (keep, zero, fill)  bias = {bias}
        scores = Add (scaled, bias)  soft = Softmax (scores)
        {guard}  o = MatMul (p, q)  t = Transpose <perm = [0,2,1,3]> (o)
        y = Reshape (t, join) }}""")


THROUGH_RANK_3 = (
    "f = Reshape (e, rows)  t = Transpose <perm = [0,2,1]> (f)  k = Reshape (t, turned)"
)
GUARD = "bad = IsNaN (soft)  p = Where (bad, zero, soft)"


@pytest.mark.parametrize(
    ("model", "is_fused"),
    [
        (attention("-inf", GUARD), True),
        (attention("-3.4028235e38", GUARD), True),
        (attention("-3.4028235e38"), True),
        (attention("-10000", mask="b,1,s,s"), True),
        (attention("-10000", mask="b,1,1,total"), True),
        (attention("-inf"), False),
        (attention("3.4028235e38", bias="Sub (zero, chosen)"), True),
        (attention("inf", bias="Sub (zero, chosen)"), False),
        (attention("-3.4028235e38", bias="Add (chosen, chosen)"), False),
    ],
)
def test_attention_keeps_what_a_fully_masked_row_gives(model, is_fused):
    exported = optimized(model, opset=23)
    found = ops_of(exported)
    assert (found["Attention"], found["Transpose"] == 0) == (is_fused, is_fused)
    inputs = sample_inputs(model, dict.fromkeys(read_model(model).unbound(), 5))
    inputs["keep"][0] = False
    outputs = (reference_outputs(each, inputs) for each in (exported, model))
    assert compare(*outputs).ok
    assert ops_of(optimized(model, opset=22))["Attention"] == 0


@pytest.mark.parametrize(("second", "is_fused"), [("angle", True), ("other", False)])
def test_a_rotary_embedding_needs_tables_whose_halves_are_equal(second, is_fused):
    model = parsed(f"""g (float[b,3,s,4] x, float[s,2] angle, float[s,2] other)
        => (float[b,3,s,4] y) {{
        both = Concat <axis = 1> (angle, {second})  cos = Cos (both)  sin = Sin (both)
        low, high = Split <axis = 3, num_outputs = 2> (x)  minus = Neg (high)
        turned = Concat <axis = 3> (minus, low)
        p = Mul (x, cos)  q = Mul (sin, turned)  y = Add (q, p) }}""")
    assert ops_of(optimized(model, opset=23))["RotaryEmbedding"] == is_fused


def rotary(table, perm="0,2,1,3"):
    return parsed(f"""g (float[2,5,3,4] u, float[{table},2] angle) => (float[2,a,b,4] y) {{
        x = Transpose <perm = [{perm}]> (u)
        both = Concat <axis = -1> (angle, angle)  cos = Cos (both)  sin = Sin (both)
        low, high = Split <axis = 3, num_outputs = 2> (x)  minus = Neg (high)
        turned = Concat <axis = 3> (minus, low)
        p = Mul (x, cos)  q = Mul (sin, turned)  y = Add (q, p) }}""")


@pytest.mark.parametrize(
    ("model", "is_fused"),
    [
        *((rotary(table), True) for table in ("5", "1,5", "2,1,5", "2,1,1", "1,3,1")),
        *((rotary(table, "0,1,2,3"), True) for table in ("5,1", "2,5,1", "3")),
        (rotary("3,5"), False),
    ],
)
def test_a_rotary_table_is_the_same_for_all_heads(model, is_fused):
    assert ops_of(optimized(model, opset=23))["RotaryEmbedding"] == is_fused


@pytest.mark.parametrize("mask", ["s", "s,s", "2,1,s", "b,2,s,s", "b,1,s,1"])
def test_a_guarded_attention_takes_a_mask_of_any_shape(mask):
    model = attention("-inf", GUARD, mask)
    exported = optimized(model, opset=23)
    assert ops_of(exported)["Attention"] == 1
    inputs = sample_inputs(model, dict.fromkeys(read_model(model).unbound(), 5))
    inputs["keep"][0] = False
    assert compare(*(reference_outputs(each, inputs) for each in (exported, model))).ok


DENSE = unary("p = MatMul (x, w)  y = Add (p, c)", 17, shape="2,500,6")
DENSE = with_weights(DENSE, w=(6, 8), c=(8,))


@pytest.mark.parametrize(
    ("model", "op", "rule"),
    [
        (attention("-10000"), "Attention", "onnx_attention"),
        (rotary("5"), "RotaryEmbedding", "onnx-rotary"),
        (DENSE, "Gemm", "onnx-gemm"),
    ],
)
def test_the_rules_of_an_export_can_be_left_out_and_are_in_no_plan(model, op, rule):
    result = ef.optimize(model)
    assert ops_of(result.to_onnx(23))[op] == 1
    assert op not in {node.op for node in result.saturated.snapshot.nodes}
    assert result.to_onnx(23) == ef.optimize(model).to_onnx(23)
    for options in ({"without": [rule]}, {"math": "exact"}):
        assert ops_of(ef.optimize(model, **options).to_onnx(23))[op] == 0


def test_attention_leaves_weights_that_are_needed_too():
    model = attention("-10000")
    model.graph.output.append(onnx.helper.make_tensor_value_info("soft", 1, ["b", 2, "s", "s"]))
    assert ops_of(optimized(model, opset=23))["Attention"] == 0


def test_attention_leaves_a_quantised_group_whole():
    model = parsed("""g (float[1,2,3,4] q, int8[1,2,3,4] x) => (float[1,2,3,4] y)
        <float step = {0.1}> {
        v = DequantizeLinear (x, step)  k = Transpose <perm = [0,1,3,2]> (v)
        s = MatMul (q, k)  p = Softmax (s)  y = MatMul (p, q) }""")
    assert ops_of(optimized(model, opset=23)) == ops_of(model)


def test_the_onnxruntime_dialect_uses_its_fused_ops():
    body = """c = Conv (x, k)  r = Relu (c)  p = MatMul (r, w)  a = Add (p, b)  t = Tanh (a)
        s = Sigmoid (t)  y = Mul (t, s)"""
    model = with_weights(unary(body, 17, shape="400,4,6"), k=(3, 4, 1), w=(6, 5), b=(5,))
    exported = optimized(model, dialect="onnxruntime")
    assert ops_of(exported) == {"FusedConv": 1, "FusedGemm": 1, "QuickGelu": 1}
    assert opset_of(exported) == 17
    assert {node.domain for node in optimized(model).graph.node} == {""}


def test_an_optimized_model_is_a_fixed_point():
    once = optimized(attention("-inf", GUARD), opset=23)
    assert ops_of(optimized(once)) == ops_of(once)


def test_the_same_input_gives_the_same_bytes():
    model = attention("-10000")
    first, second = (exported_alone(model).SerializeToString() for _ in range(2))
    assert first == second


@pytest.mark.parametrize("opset", [24, 25, 26])
def test_onnx_runtime_runs_the_new_nodes_at_late_opsets(opset):
    swish = unary(f"{GELU}  s = Sigmoid (g)  y = Mul (g, s)", 17, NUMBERS)
    if opset > 25:
        pytest.importorskip("onnxruntime", "1.25")
    for model in (swish, attention("-10000")):
        assert "ONNX Runtime" in assert_same(model, exported_alone(model, opset)).message
    assert ops_of(optimized(swish, opset=opset))["Swish"] == (opset == 24)


@pytest.mark.parametrize("opset", [None, "keep"])
def test_ops_that_some_runtime_lacks_are_written_only_on_request(opset):
    body = """q = Mul (x, x)  m = ReduceMean (q)  e = Add (m, half)  r = Sqrt (e)  n = Div (x, r)
        s = Sigmoid (n)  y = Mul (n, s)"""
    for model in (unary(body, 24, NUMBERS), attention("-10000")):
        model.opset_import[0].version = 24
        assert ops_of(optimized(model, opset=opset)).keys() <= ops_of(model).keys()


def test_keep_never_raises_the_opset():
    model = unary(f"{GELU}  y = Relu (g)", 13, NUMBERS)
    assert (opset_of(optimized(model, opset="keep")), opset_of(optimized(model))) == (13, 20)


def test_an_op_that_does_not_pay_raises_no_opset():
    model = unary("p = Softplus (x)  t = Tanh (p)  y = Mul (x, t)", 13)
    assert opset_of(optimized(model)) == 13
    assert ops_of(optimized(model, opset=18)) == {"Mish": 1}


@pytest.mark.parametrize("keys", ["k = Transpose <perm = [0,1,3,2]> (r)", THROUGH_RANK_3])
def test_attention_takes_in_repeated_key_heads(keys):
    model = parsed(f"""g (float[2,6,5,4] q, float[2,2,5,4] x) => (float[2,6,5,4] y)
        <int64[1] at = {{2}}, int64[5] wide = {{2,2,3,5,4}}, int64[4] heads = {{2,6,5,4}},
         int64[3] rows = {{12,5,4}}, int64[4] turned = {{2,6,4,5}}> {{
        u = Unsqueeze (x, at)  e = Expand (u, wide)  r = Reshape (e, heads)  {keys}
        s = MatMul (q, k)  p = Softmax (s)  y = MatMul (p, r) }}""")
    assert ops_of(optimized(model, opset=23)) == {"Attention": 1}


@pytest.mark.parametrize("name", ["?", "dynamic", "Unknown"])
def test_two_axes_with_one_placeholder_may_differ(name):
    model = with_weights(
        unary("p = MatMul (x, w)  y = Add (p, c)", 17, shape="b,s,6"), w=(6, 2), c=(2,)
    )
    for dim in model.graph.input[0].type.tensor_type.shape.dim[:2]:
        dim.dim_param = name
    outputs = reference_outputs(optimized(model), {"x": np.ones((2, 5, 6), "float32")})
    assert outputs["y"].shape == (2, 5, 2)


def test_an_epsilon_that_no_attribute_holds_stays_a_constant():
    model = parsed("""g (double[2,4] x) => (double[2,4] y) <double tiny = {1e-50}> {
        q = Mul (x, x)  m = ReduceMean (q)  e = Add (m, tiny)  r = Sqrt (e)  y = Div (x, r) }""")
    assert not reference_outputs(optimized(model), {"x": np.zeros((2, 4))})["y"].any()


def test_a_reshape_of_symbolic_sizes_keeps_its_constant():
    constants = "<int64[3] rows = {0,2,-1}, float[2] one = {1,1}, float[2] zero = {0,0}>"
    body = """r = Reshape (x, rows)  n = InstanceNormalization (r, one, zero)  back = Shape (x)
        b = Reshape (n, back)  m = Mul (b, scale)  y = Add (m, bias)"""
    model = with_weights(unary(body, 17, constants, "b,4,s"), scale=(4, 1), bias=(4, 1))
    assert ops_of(optimized(model)) == ops_of(model)


@pytest.mark.parametrize(
    "low",
    [
        "Softmax <axis = 0> (t)",
        "Softmax <axis = 1> (t)",
        "ReduceSum (t, first)",
        "Slice (t, first, one, first)",
        "Pad (t, pads)",
        "Concat <axis = 0> (t, t)",
    ],
)
@pytest.mark.parametrize("perm", ["0, 2, 1", "1, 0, 2", "2, 0, 1", "1, 2, 0"])
def test_a_transpose_keeps_the_axes_of_an_operand_of_lower_rank(low, perm):
    rows = 2 if "Concat" in low else 4
    inverse = np.argsort([int(axis) for axis in perm.split(",")]).tolist()
    text = f"""<ir_version: 8, opset_import: ["": 17]>
        g (float[4, 4, 4] x, float[4, {rows}] z) => (float[4, 4, 4] y)
        <int64[1] first = {{0}}, int64[1] one = {{1}}, int64[4] pads = {{1, 0, -1, 0}}> {{
            a = Transpose <perm = {inverse}> (x)  t = Transpose (z)  b = {low}
            sum = Add (a, b)  y = Transpose <perm = [{perm}]> (sum)
        }}"""
    optimized(onnx.parser.parse_model(text))
