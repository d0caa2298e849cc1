"""Guards, the growth of weights, symbolic sizes and users' ops."""

import numpy as np
import onnx
import pytest

import eqsat_fusion as ef
from eqsat_fusion import ops
from tests import runtimes
from tests.egraph.test_recognition import graph_of
from tests.laws.linear_programs import feed
from tests.laws.test_programs import graphs, multiplications, weights

W, A, B = weights(64, 256), weights(64, 32), weights(32, 256)


def laws_applied(graph, **options):
    saturated = ef.saturate(graph, **options)
    return saturated.rule_matches.keys() & saturated.snapshot.terms.law_rules


def mean(y):
    return ops.reduce_mean(y, 0)


@pytest.mark.parametrize(
    "function",
    [lambda x: ops.log(mean(x @ W)), lambda x: 1 / (x @ W + x @ A @ B)],
    ids=["log", "divisor"],
)
def test_what_may_cancel_is_not_regrouped_before_a_pole(function):
    assert not laws_applied(graph_of(function, (128, 64)))


@pytest.mark.parametrize(
    "centre", [lambda x: x - 1e4, lambda x: x - ops.reduce_mean(x, 1, keepdims=True)]
)
def test_a_centred_value_keeps_its_digits(centre):
    graph = graph_of(lambda x: mean(centre(x) @ W), (128, 64))
    x = feed(graph)["x"] + np.float32(1e4)
    centred = ef.optimize(graph_of(centre, (128, 64)), math="exact").run({"x": x})["y"]
    result = ef.optimize(graph, "tile32")
    assert "commute-maps" in result.rules
    np.testing.assert_allclose(result.run({"x": x})["y"], (centred @ W).mean(0), atol=1e-5)


@pytest.mark.parametrize(
    "difference", [lambda x: x - x[:, -1:], lambda x: x[1:] - x[:-1], lambda x: -x[:1] + x]
)
def test_a_difference_within_one_tensor_keeps_its_digits(difference):
    graph = graph_of(lambda x: mean(difference(x) @ W), (128, 64))
    x = feed(graph)["x"] + np.float32(1e4)
    (got,) = runtimes.onnxruntime(ef.optimize(graph).to_onnx())({"x": x})
    np.testing.assert_allclose(got, (difference(x) @ W).mean(0), atol=1e-5)


def test_a_masked_mean_is_regrouped_though_its_mask_has_symbols_of_its_own():
    model = onnx.parser.parse_model(
        """<ir_version: 8, opset_import: ["" : 17]>
        g (float[batch, length, 64] x, int64[batch, length, 1] mask) => (float[batch, 256] y) {
            one = Constant<value_ints = [1]>() least = Constant<value_float = 1e-9>()
            p = MatMul(x, w) h = Add(p, b) size = Shape(h)
            wide = Expand(mask, size) m = Cast<to = 1>(wide) kept = Mul(h, m)
            total = ReduceSum<keepdims = 0>(kept, one) n = ReduceSum<keepdims = 0>(m, one)
            count = Clip(n, least) y = Div(total, count) }"""
    )
    for name, value in (("w", W), ("b", W[0])):
        model.graph.initializer.append(onnx.numpy_helper.from_array(value, name))
    exported, random = ef.optimize(model).to_onnx(), np.random.default_rng(0)
    assert multiplications(exported) < 2 * W.size
    for length, mask in ((5, 5), (5, 1), (1, 5), (0, 0)):
        given = {"x": random.standard_normal((2, length, 64), "float32")}
        given["mask"] = random.integers(2, size=(2, mask, 1))
        got, wanted = (runtimes.onnxruntime(each)(given)[0] for each in (exported, model))
        np.testing.assert_allclose(got, wanted, atol=1e-5)


def test_a_gate_does_not_become_the_weights_of_a_pool():
    graph = ef.Graph()
    x, gate = graph.input("x", ("n", 64, 28, 28)), graph.input("gate", ("n", 64, 1, 1))
    graph.output("y", ops.average_pool(x * gate, 2))
    exported, given = ef.optimize(graph).to_onnx(), feed(graph, batch=2)
    assert "Conv" not in {node.op_type for node in exported.graph.node}
    wanted = (given["x"] * given["gate"]).reshape(2, 64, 14, 2, 14, 2).mean((3, 5))
    np.testing.assert_allclose(runtimes.onnxruntime(exported)(given)[0], wanted, atol=1e-5)


def test_a_sum_that_cannot_cancel_is_regrouped_before_a_divisor():
    def normaliser(feature):
        return graph_of(
            lambda x: 1 / ops.reduce_sum(feature(x) @ feature(-x).T, 1), shape=(256, 16)
        )

    assert laws_applied(normaliser(ops.exp))
    assert not laws_applied(normaliser(ops.tanh))


def test_half_precision_and_exact_math_get_the_exact_laws_alone():
    def function(x):
        w = W.astype(x.dtype)
        return mean(x @ w) + ops.tanh(ops.relu(x + x) @ w)[0]

    assert laws_applied(graph_of(function, (128, 64))) > {"select-before"}
    assert laws_applied(graph_of(function, (128, 64), "float16")) == {"select-before"}
    assert laws_applied(graph_of(function, (128, 64)), math="exact") == {"select-before"}


def test_each_law_can_be_left_out():
    plain, _ = graphs("mean_of_projection")
    assert "commute-maps" in laws_applied(plain)
    assert "commute-maps" not in laws_applied(plain, without=["commute-maps"])


def stored_bytes(model):
    return sum(onnx.numpy_helper.to_array(each).nbytes for each in model.graph.initializer)


def test_weights_grow_only_by_leave_and_the_summary_says_so():
    plain, _ = graphs("upsampled_conv")
    result, kept = ef.optimize(plain), ef.optimize(plain, without=["allow-larger-weights"])
    before, after = 4 * (64 * 64 * 9 + 64), 4 * (64 * 64 * 16 + 64)
    assert f"weights: {before:,} bytes become {after:,}" in str(result)
    assert stored_bytes(result.to_onnx()) == after
    assert "weights:" not in str(kept) and stored_bytes(kept.to_onnx()) < before + 100


def test_weights_never_more_than_double():
    def chain(rank):
        return graph_of(lambda x: x @ weights(512, rank) @ weights(rank, 512), (4096, 512))

    assert "compose-maps" in laws_applied(chain(256))
    image = graph_of(lambda x: ops.conv(ops.resize(x, 4), weights(64, 64, 3, 3)), (1, 64, 8, 8))
    assert stored_bytes(ef.optimize(image).to_onnx()) < 2 * 4 * 64 * 64 * 9


def test_weights_that_another_layer_reads_are_not_copied():
    graph = graph_of(lambda x: x, (128, 64))
    w, x = graph.constant("w", W), graph.inputs[0]
    graph.output("a", x @ w + x @ A[:, :16] @ B[:16])
    graph.output("b", ops.relu(x) @ w)
    assert stored_bytes(ef.optimize(graph).to_onnx()) <= W.nbytes + (A.nbytes + B.nbytes) / 2


def test_the_nominal_size_decides_and_the_summary_says_so():
    def attention(length):
        graph = ef.Graph()
        q, k, v = (graph.input(name, (4, length, 32)) for name in "qkv")
        graph.output("y", ops.sigmoid(q) @ ops.sigmoid(k).transpose(0, 2, 1) @ v)
        return graph

    assert not laws_applied(attention(8))
    result = ef.optimize(attention("length"), "tile32")
    assert "sizes decide: the forms of compose-maps suit the nominal sizes" in str(result)
    assert "sizes decide" not in str(ef.optimize(attention(128), "tile32"))


@pytest.mark.parametrize(
    "select",
    [
        "y = Gather<axis = 1>(h, first)",
        "y = Gather<axis = 1>(h, last)",
        "y = Slice(h, minus, far, one)",
        "y = Slice(h, zero, one, one)",
    ],
)
def test_a_selection_reaches_past_a_mask_of_another_symbol(select):
    """A runtime lets the mask's length be 1, and broadcasts it."""
    model = onnx.parser.parse_model(
        f"""<ir_version: 8, opset_import: ["" : 17]>
        g (float[batch, length, 64] x, float[batch, length, 1] mask) => (float y) {{
            first = Constant<value_int = 0>() last = Constant<value_int = -1>()
            zero = Constant<value_ints = [0]>() one = Constant<value_ints = [1]>()
            minus = Constant<value_ints = [-1]>() far = Constant<value_ints = [2147483647]>()
            p = MatMul(x, w) m = Mul(p, mask) h = Tanh(m) {select} }}"""
    )
    model.graph.output[0].type.tensor_type.ClearField("shape")
    model.graph.initializer.append(onnx.numpy_helper.from_array(W, "w"))
    exported = ef.optimize(model).to_onnx()
    assert multiplications(exported) == W.size
    random = np.random.default_rng(0)
    for length, mask in ((5, 5), (5, 1), (1, 5), (1, 1), *[(0, 0)] * ("Slice" in select)):
        shapes = {"x": (2, length, 64), "mask": (2, mask, 1)}
        given = {name: random.standard_normal(shape, "float32") for name, shape in shapes.items()}
        got, wanted = (runtimes.onnxruntime(each)(given)[0] for each in (exported, model))
        np.testing.assert_allclose(got, wanted, atol=1e-5)


def test_a_quantised_group_stays_whole_in_the_export():
    model = onnx.parser.parse_model(
        """<ir_version: 8, opset_import: ["" : 17]> g (uint8[1, 128, 64] x) => (float[1, 256] y) {
            s = Constant<value_float = 0.01>() first = Constant<value_int = 0>()
            a = DequantizeLinear(x, s) b = DequantizeLinear(w, s) p = MatMul(a, b)
            y = Gather<axis = 1>(p, first) }"""
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array((W * 100).astype("int8"), "w"))
    nodes = ef.optimize(model).to_onnx().graph.node
    made_by = {node.output[0]: node.op_type for node in nodes}
    (product,) = (node for node in nodes if node.op_type in ("MatMul", "Gemm"))
    assert [made_by[name] for name in product.input] == ["DequantizeLinear"] * 2


def test_the_laws_hold_for_a_users_ops():
    halved_sum = ef.define_op("HalvedSum", lambda x: x / 2, start=0, combine=lambda a, b: a + b)
    sum_of_cubes = ef.define_op("SumOfCubes", lambda x: x**3, start=0, combine=lambda a, b: a + b)
    snake = ef.define_op("LawSnake", lambda x: x + ops.sin(x) ** 2)
    cases = {
        "commute-maps": (lambda x: halved_sum(x @ W, axis=0), lambda y: y.sum(0) / 2),
        "select-before": (lambda x: snake(x @ W)[3], lambda y: (y + np.sin(y) ** 2)[3]),
        None: (lambda x: sum_of_cubes(x @ W, axis=0), lambda y: (y**3).sum(0)),
    }
    for law, (function, reference) in cases.items():
        graph = graph_of(function, (128, 64))
        result, given = ef.optimize(graph, "tile32"), feed(graph)
        assert law in result.rules if law else not laws_applied(graph)
        got = result.simulate(given).outputs["y"]
        np.testing.assert_allclose(got, reference(given["x"] @ W), rtol=1e-3, atol=1e-3)
