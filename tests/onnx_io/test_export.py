"""Import and export, with no rule in between."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import eqsat_fusion as ef
from eqsat_fusion.check import check_export, reference_outputs
from eqsat_fusion.check.comparison import compare
from eqsat_fusion.check.samples import sample_inputs
from eqsat_fusion.frontends.onnx.load import load_graph
from eqsat_fusion.ir.evaluate import evaluate
from eqsat_fusion.ir.ops.reductions import SUMS_OF_FUNCTIONS
from eqsat_fusion.ir.passes.primitives import primitives
from eqsat_fusion.targets.onnx.write.model import to_model
from tests.checks import assert_right, parsed
from tests.onnx_io.support import assert_same, ops_of, opset_of, optimized


def round_trip(model, opset=None, **sizes):
    exported = to_model(load_graph(model, **sizes), opset)
    assert_same(model, exported, **sizes)
    return exported


def unary(body, opset, constants="", shape="2,4,6", result="?,?,?"):
    return parsed(f"g (float[{shape}] x) => (float[{result}] y) {constants} {{ {body} }}", opset)


OLD_SPELLINGS = [
    (7, "a = Softmax (x)  y = Clip <min = 0.02> (a)"),
    (7, "y = Pad <pads = [0, 1, 0, 0, 0, 2], value = 1.5> (x)"),
    (9, "y = Slice <starts = [1], ends = [-1], axes = [2]> (x)"),
    (9, "y, i = TopK <k = 2> (x)"),
    (11, "a = ReduceL2 <axes = [1], keepdims = 0> (x)  y = Unsqueeze <axes = [0]> (a)"),
    (11, "a, y = Split <axis = 1, split = [1, 3]> (x)"),
    (12, "a = ReduceSum <axes = [-1]> (x)  y = LogSoftmax <axis = 0> (a)"),
]


@pytest.mark.parametrize("target", [None, 13, 18, 24])
@pytest.mark.parametrize(("opset", "body"), OLD_SPELLINGS)
def test_old_opsets_keep_their_meaning_in_new_ones(opset, body, target):
    assert opset_of(round_trip(unary(body, opset), target)) == (target or opset)


NEW_SPELLINGS = [
    "y = Gelu (x)",
    'y = Gelu <approximate = "tanh"> (x)',
    "y = Swish <alpha = 1.5> (x)",
    "a = Mish (x)  y = HardSwish (a)",
    "y = Softmax <axis = 0> (x)",
    "y = LayerNormalization (x, six, six)",
    "y = RMSNormalization <epsilon = 0.5> (x, six)",
    "y = GroupNormalization <num_groups = 2> (x, four, four)",
    "y, m, v = BatchNormalization <training_mode = 1> (x, four, four, mean, var)",
    "y = ReduceL1 (x, axes)",
    "c = LessOrEqual (x, six)  y = Where (c, x, six)",
]


@pytest.mark.parametrize("target", [11, 17, 24])
@pytest.mark.parametrize("body", NEW_SPELLINGS)
def test_new_ops_are_spelled_out_for_old_opsets(body, target):
    constants = """<float[6] six = {1,-2,3,4,0,6}, float[4] four = {1,1,1,1}, int64[1] axes = {1},
        float[4] mean = {1,1,1,1}, float[4] var = {1,1,1,1}>"""
    assert opset_of(round_trip(unary(body, 24, constants), target)) == target


@pytest.mark.parametrize("keepdims", [0, 1])
@pytest.mark.parametrize("op", SUMS_OF_FUNCTIONS)
def test_a_sum_of_a_function_runs_on_the_accelerator_and_stays_one_node(op, keepdims):
    model = unary(f"y = {op} <axes = [0, 2], keepdims = {keepdims}> (x)", 13)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    x = np.random.default_rng(0).uniform(0, 200, (2, 4, 6)).astype("float32")
    x[:, 0], x[0, 1, 0] = -np.inf, np.inf
    result = ef.optimize(model)
    assert not any(kernel.on_host for kernel in assert_right(result, model, {"x": x}).kernels)
    assert ops_of(result.to_onnx(18)) == {op: 1}


def test_a_node_whose_meaning_would_change_holds_the_opset():
    model = unary("y = Hardmax (x)", 11)
    with pytest.raises(ef.Error, match=r"Hardmax.*opset 13.*--opset"):
        to_model(load_graph(model), 13)
    with pytest.raises(ef.Error, match=r"Trilu.*opset 13"):
        to_model(load_graph(unary("y = Trilu (x)", 14)), 13)


DYNAMIC = {
    "merge": "s = Shape (x)  b = Gather (s, zero)  t = Gather (s, one)  n = Mul (b, t)"
    "  f = Concat <axis = 0> (n, last)  r = Reshape (x, f)  e = Exp (r)  y = Reshape (e, s)",
    "swap": "s = Shape (x)  f = Gather (s, order)  y = Reshape (x, f)",
    "fill": "s = Shape (x)  c = ConstantOfShape <value = float[1] {2}> (s)"
    "  y = Concat <axis = 1> (x, c)",
    "tail": "a = Slice (x, one, end, one)  y = Concat <axis = 1> (a, x)",
    "range": "s = Shape (x)  t = Gather (s, unit)  r = Range (unit, t, unit)"
    "  y = Gather <axis = 1> (x, r)",
    "pool": "t = Transpose <perm = [0, 2, 1]> (x)  s = Shape (t)"
    "  p = MaxPool <kernel_shape = [3], strides = [2], pads = [1, 1]> (t)  q = Shape (p)"
    "  c = ConstantOfShape (q)  y = Concat <axis = 2> (c, t)",
    "data": "p = Relu (x)  i = NonZero (p)  f = Cast <to = 1> (i)  y = Unsqueeze (f, zero)",
}


@pytest.mark.parametrize("opset", [13, 18])
@pytest.mark.parametrize("name", DYNAMIC)
def test_symbolic_sizes_stay_right_at_every_size(name, opset):
    constants = """<int64[1] zero = {0}, int64[1] one = {1}, int64[1] last = {-1}, int64 unit = {1},
        int64[1] end = {9223372036854775807}, int64[3] order = {1, 0, 2}>"""
    model = unary(DYNAMIC[name], opset, constants, shape="b,s,6")
    exported = round_trip(model)
    assert exported.graph.input == model.graph.input
    assert "3 sizes" in check_export(model, exported).message
    assert_same(model, exported, dims={"b": 1, "s": 1})


def test_bound_sizes_are_declared_and_their_arithmetic_folds():
    model = unary(
        "s = Shape (x)  e = Exp (x)  y = Reshape (e, s)", 17, shape="b,s,6", result="b,s,6"
    )
    exported = round_trip(model, dims={"b": 2})
    dims = exported.graph.output[0].type.tensor_type.shape.dim
    assert [dim.dim_value or dim.dim_param for dim in dims] == [2, "s", 6]
    assert ops_of(exported) == {"Exp": 1}


CONTROL = {
    "loop": """t, y = Loop (n, "", x) <body = b (int64 i, bool c, float[2,4] v)
        => (bool d, float[2,4] w, float[2,4] o) { d = Identity (c)
        w = Add (v, x)  o = Neg (v) }>""",
    "scan": """t, s = Scan (x, x) <num_scan_inputs = 1, scan_input_directions = [1],
        body = b (float[2,4] v, float[4] r) => (float[2,4] w, float[2,4] o) {
        w = Add (v, r)  o = Mul (w, x) }>  y = Tanh (s)""",
    "nested": """m = ReduceSum <keepdims = 0> (x)  z = Sub (m, m)  c = Greater (m, z)  t = If (c) <
        then_branch = a () => (float[2,4] p) { p = If (c) <
            then_branch = aa () => (float[2,4] r) { r = Exp (x) },
            else_branch = ab () => (float[2,4] r) { r = Identity (x) } > },
        else_branch = b () => (float[2,4] p) { p = Mul (x, m) } >  y = Unsqueeze (t, axes)""",
    "sequence": """e = Exp (x)  k = Identity (e)  s = SequenceConstruct (x, x)
        t = SequenceMap (s) <
        body = b (float[2,4] v) => (float[2,4] w) { w = Add (v, k) } >
        y = ConcatFromSequence <axis = 0, new_axis = 1> (t)""",
}


@pytest.mark.parametrize("name", CONTROL)
def test_bodies_keep_what_they_capture(name):
    model = unary(CONTROL[name], 17, "<int64 n = {3}, int64[1] axes = {0}>", shape="2,4")
    round_trip(model, 21)
    inputs = sample_inputs(model)
    actual = ef.optimize(model).simulate(inputs).outputs
    assert compare(actual, reference_outputs(model, inputs)).ok


def with_weights(model, **shapes):
    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        values = random.uniform(-0.5, 0.5, shape).astype("float32")
        model.graph.initializer.append(numpy_helper.from_array(values, name))
    return model


def test_an_lstm_runs_as_its_cell_and_is_written_as_an_lstm():
    body = 'y, "", c = LSTM <hidden_size = 3, direction = "bidirectional"> (x, w, r, b)'
    model = unary(body, 14, shape="5,2,4", result="5,2,2,3")
    result = ef.optimize(with_weights(model, w=(2, 12, 4), r=(2, 12, 3), b=(2, 24)))
    inputs = sample_inputs(model)
    assert compare(result.run(inputs), reference_outputs(model, inputs)).ok
    assert len(result.saturated.graph.nodes[0].bodies) == 2
    assert_same(model, result.to_onnx())
    assert ops_of(result.to_onnx()) == {"LSTM": 1}


def test_local_functions_are_inlined():
    text = """<ir_version: 10, opset_import: ["" : 17, "local" : 1]>
        g (float[4] x) => (float[4] y) { a = local.f <k = 0.5> (x)  y = local.f <k = 2.0> (a) }
        <domain: "local", opset_import: ["" : 17]>
        f <k> (v) => (w) { w = LeakyRelu <alpha : float = @k> (v) }"""
    assert ops_of(round_trip(onnx.parser.parse_model(text))) == {"LeakyRelu": 2}


def test_a_functions_attribute_that_is_left_out_takes_its_default():
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 17, "l" : 1]>
        g (float[1] x) => (float[1] a, float[1] b, float[1] c, float[1] d) {
            a = l.Leak (x)  b = l.Leak <slope = 0.25> (x)
            c = l.Outer (x)  d = l.Outer <given = 0.125> (x) }
        <domain: "l", opset_import: ["" : 17]>
        Leak <slope: float = 0.5> (v) => (w) { w = LeakyRelu <alpha: float = @slope> (v) }
        <domain: "l", opset_import: ["" : 17, "l" : 1]>
        Outer <given> (v) => (w) { t = l.Leak <slope: float = @given> (v)  w = l.Leak (t) }""")
    outputs = evaluate(load_graph(model), {"x": np.float32([-16])})
    assert [value.item() for value in outputs.values()] == [-8, -4, -4, -1]
    assert not model.graph.node[0].attribute


@pytest.mark.parametrize(
    "node",
    [
        "com.microsoft.FastGelu (x)",
        "com.microsoft.SkipLayerNormalization (x, x, v)",
        "com.microsoft.DynamicQuantizeMatMul (x, q, s)",
        "com.microsoft.MatMulNBits <K = 16, N = 2, bits = 4, block_size = 16> (x, n, two)",
    ],
)
def test_what_follows_an_op_of_onnx_runtime_is_optimized(node):
    model = unary(f"h = {node}  a = Sigmoid (h)  y = Mul (h, a)", 17, shape="b,3,16")
    model.opset_import.add(domain="com.microsoft", version=1)
    constants = {"v": np.ones(16, "f"), "s": np.float32(0.1), "two": np.float32([0.1, 0.2])}
    constants |= {"q": np.eye(16, 2, dtype="int8"), "n": np.full((2, 1, 8), 39, "uint8")}
    model.graph.initializer.extend(numpy_helper.from_array(a, k) for k, a in constants.items())
    assert ops_of(optimized(model, opset=24))["Swish"] == 1


@pytest.mark.parametrize("target", [None, 7, 9, 10])
def test_an_upsample_needs_no_newer_opset(target):
    body = 'y = Upsample <mode = "linear", scales = [1.0, 1.0, 1.5, 2.0]> (x)'
    model = unary(body, 8, shape="1,2,3,4", result="?,?,?,?")
    assert opset_of(round_trip(model, target)) == (target or 8)


@pytest.mark.parametrize(
    ("split", "index"),
    [
        ("n = Constant <value_int = 2> ()  s = SplitToSequence <axis = -1> (x, n)", 2),
        ("n = Constant <value_ints = [1, 4]> ()  s = SplitToSequence <axis = 1> (x, n)", 1),
        ("s = SplitToSequence <axis = 1, keepdims = 0> (x)", 3),
    ],
)
def test_a_piece_of_a_split_needs_no_sequence(split, index):
    body = f"{split}  i = Constant <value_int = {index}> ()  p = SequenceAt (s, i)  y = Neg (p)"
    rank = "?" if "keepdims" in split else "?,?"
    assert "SequenceAt" not in ops_of(optimized(unary(body, 17, shape="b,5", result=rank)))


def test_custom_ops_and_rare_types_pass_through():
    model = parsed("""g (float[2,4] x, string[2] s) => (float[2,4] y, string[4] t) {
        a = com.microsoft.QuickGelu <alpha = 1.5> (x)  d = DequantizeLinear (q, scale)
        y = Add (a, d)  t = Concat <axis = 0> (s, words) }""")
    model.opset_import.add(domain="com.microsoft", version=1)
    model.graph.initializer.extend(
        [
            helper.make_tensor("q", onnx.TensorProto.INT4, [4], [1, -2, 3, -8]),
            helper.make_tensor("scale", onnx.TensorProto.FLOAT, [], [0.5]),
            helper.make_tensor("words", onnx.TensorProto.STRING, [2], [b"a", b"b"]),
        ]
    )
    assert ops_of(round_trip(model)) == ops_of(model)


def test_metadata_and_names_are_kept():
    model = unary("a = Relu (x)  y = Tanh (a)", 17)
    model.doc_string, model.producer_name, model.model_version = "about", "maker", 7
    helper.set_model_props(model, {"license": "MIT"})
    for node in model.graph.node:
        node.name, node.doc_string = f"my {node.op_type}", "why"
        node.metadata_props.add(key="line", value="12")
        node.ClearField("domain")
    exported = ef.optimize(model).to_onnx()
    assert exported.graph.node == model.graph.node
    for field in ("doc_string", "producer_name", "model_version", "metadata_props"):
        assert getattr(exported, field) == getattr(model, field)


@pytest.mark.parametrize(
    "body",
    [
        "t = Transpose (w)  a = MatMul (x, w)  y = MatMul (a, t)",
        "d = Cast <to = 11> (w)  e = Cast <to = 11> (x)  p = MatMul (e, d)  y = Cast <to = 1> (p)",
        "c = Concat <axis = 1> (w, w, w)  y = MatMul (x, c)",
    ],
)
def test_folding_never_stores_a_weight_twice_or_wider(body):
    model = with_weights(unary(body, 17, shape="1,2,256"), w=(256, 200))
    assert round_trip(model).ByteSize() < 1.01 * model.ByteSize()


def test_equal_weights_are_stored_once():
    model = with_weights(unary("a = Mul (x, v)  y = Add (a, w)", 17, shape="1,1,999"), v=(999,))
    assert len(round_trip(with_weights(model, w=(999,))).graph.initializer) == 1


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_a_builders_graph_and_its_primitives_export(dtype):
    graph = ef.Graph()
    x = graph.input("x", (3, 4, 5), dtype)
    scale = graph.constant("scale", np.linspace(1, 2, 5).astype(dtype))
    y = x.apply("LayerNormalization", scale, axes=(1,)).apply("Softmax", axes=(0, 2))
    graph.output("y", y[::-1, 1:, None].apply("RMSNormalization", axes=(1, 3)))
    inputs = sample_inputs(graph)
    for form in (graph, primitives(graph)):
        onnx.checker.check_model(to_model(form), full_check=True)
        comparison = compare(evaluate(graph, inputs), reference_outputs(form, inputs))
        assert comparison.ok, comparison.message


@pytest.mark.parametrize(("height", "width"), [(5, 6), (6, 5), (6, 6)])
def test_a_ceil_mode_pool_runs_at_the_size_that_runtimes_give_it(height, width):
    model = parsed(
        f"""g (float[1,2,{height},{width}] x) => (float[1,2,h,w] y) {{
        p = AveragePool <kernel_shape = [3,3], strides = [3,3], pads = [1,1,1,1], ceil_mode = 1,
                         count_include_pad = 1> (x)
        y = Tanh (p) }}""",
        18,
    )
    result = ef.optimize(model)
    assert_right(result, model)
    assert_same(model, result.to_onnx())


@pytest.mark.parametrize(("dtype", "opset"), [("float16", 11), ("float", 20)])
def test_a_half_precision_softmax_keeps_its_opset(dtype, opset):
    code = {"float16": 10, "float": 1}[dtype]
    model = parsed(
        f"""g ({dtype}[8,64] x) => ({dtype}[8,64] y) <float root = {{1.4142135}}, float one = {{1}},
            float half = {{0.5}}> {{
            r = Cast <to = {code}> (root)  o = Cast <to = {code}> (one)
            h = Cast <to = {code}> (half)
            d = Div (x, r)  e = Erf (d)  s = Add (e, o)  p = Mul (x, s)  g = Mul (p, h)
            y = Softmax (g)
        }}""",
        11,
    )
    result = ef.optimize(model)
    assert result.recognised == {"Gelu": 1}
    assert result.to_onnx().opset_import[0].version == opset
