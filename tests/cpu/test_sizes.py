"""One compiled program at many sizes. bench/cpu_fuzz.py runs many more seeds."""

import numpy as np
import pytest

import eqsat_fusion as ef
from eqsat_fusion import ops
from eqsat_fusion.check import reference_outputs
from eqsat_fusion.ir.ops import OPS
from eqsat_fusion.targets.cpu import compile_plan
from eqsat_fusion.targets.host import Core
from tests.checks import parsed
from tests.cpu.open_sizes import assert_right_at_many_sizes, random_open_kernel
from tests.cpu.plans import one_kernel, weights
from tests.differential import Case, native_faults


@pytest.mark.parametrize("seed", [*range(8), 39, 41])
def test_random_kernel(seed):
    graph = random_open_kernel(seed)
    program = compile_plan(one_kernel(graph), 1 + seed % 3)
    assert assert_right_at_many_sizes(program, graph, seed, count=4)


@pytest.mark.parametrize("seed", range(4))
def test_random_model(seed):
    assert native_faults(Case(seed), runner=compile_plan) == {}


@pytest.fixture(scope="module")
def attention():
    graph = ef.Graph()
    x, mask = graph.input("x", ("batch", "n", 32)), graph.input("mask", ("batch", 1, 1, "n"))
    q, k, v = (
        (x @ weights(32, 32, seed=n)).reshape(*x.shape[:2], 2, 16).transpose(0, 2, 1, 3)
        for n in range(3)
    )
    mixed = ops.softmax(q @ k.transpose(0, 1, 3, 2) + mask) @ v
    graph.output("y", ops.layer_norm(x + mixed.transpose(0, 2, 1, 3).reshape(x.shape)))
    return graph, ef.optimize(graph).compile(2)


def test_attention_takes_any_batch_and_length_without_compiling(attention, monkeypatch):
    graph, program = attention
    monkeypatch.delattr("halide.Func")
    assert program.fallbacks == ()
    assert assert_right_at_many_sizes(program, graph, 0, count=20) == 25


def test_a_program_describes_itself(attention):
    _, program = attention
    assert program.inputs["mask"] == (("batch", 1, 1, "n"), np.float32)
    assert program.outputs == {"y": (("batch", "n", 32), np.float32)}
    assert "x: float32[batch, n, 32]" in repr(program)


def test_the_profile_counts_the_work_of_this_call(attention):
    profile = attention[1].profile({"x": weights(2, 5, 32), "mask": weights(2, 1, 1, 5)}, calls=1)
    assert sum(kernel.macs for kernel in profile) == 2 * 5 * 32 * (3 * 32 + 2 * 5)


def test_axes_of_one_name_must_agree(attention):
    with pytest.raises(ef.Error, match=r"'mask' is float32\[2, 1, 1, 4\]; give it as .*5\]"):
        attention[1]({"x": weights(2, 5, 32), "mask": weights(2, 1, 1, 4)})


@pytest.mark.parametrize(
    ("body", "right", "wrong"),
    [
        ("y = MatMul(a, b)", (4, 4), (4, 5)),
        ("t = Transpose(b) y = Add(a, t)", (1, 9), (8, 9)),
        ("s = Constant<value_ints = [-1, 4]>() t = Reshape(a, s) y = Relu(t)", (8, 0), (7, 0)),
        ("t = Transpose(b) y = Concat<axis = 0>(a, t)", (9, 9), (9, 10)),
        ("i = Constant<value_ints = [0, 5]>() y = Gather<axis = 1>(a, i)", (6, 0), (5, 0)),
        ("t = ArgMax<axis = 1>(a) y = Cast<to = 1>(t)", (2, 0), (0, 0)),
        (
            """q = Cast<to = 2>(a) s = Constant<value_floats = [1.0, 2.0]>()
            y = DequantizeLinear(q, s)""",
            (2, 0),
            (1, 0),
        ),
    ],
)
def test_a_wrong_size_is_an_error(body, right, wrong):
    result = ef.optimize(parsed(f"g (float[3,m] a, float[n,3] b) => (float[?,?] y) {{ {body} }}"))
    program, (right, wrong) = (
        result.compile(),
        ({"a": weights(3, m), "b": weights(n, 3)} for m, n in (right, wrong)),
    )
    with pytest.raises(ef.Error, match=f"among the nodes.*m={wrong['a'].shape[1]}"):
        program(wrong)
    np.testing.assert_allclose(program(right)["y"], result.run(right)["y"], atol=1e-6)


def test_a_tensor_past_the_limit_is_refused_before_it_is_made():
    graph = ef.Graph()
    x = graph.input("x", ("n", 1))
    graph.output("y", x * x.T)
    with pytest.raises(ef.Error, match=r"\[50000, 50000\] has over 2,147,483,647 elements"):
        ef.optimize(graph).compile()({"x": weights(50_000, 1)})


def test_kernels_follow_a_size_that_the_data_decides():
    model = parsed("""g (float[6] x) => (float[?] y) {
        zero = Constant<value_float = 0.0>() keep = Greater(x, zero)
        kept = Compress(x, keep) y = Softmax(kept) }""")
    program = ef.optimize(model).compile()
    assert program.fallbacks == ("Compress",)
    for x in (np.float32([1, -1, 2, 0, 0, 3]), np.zeros(6, "f")):
        powers = np.exp(x[x > 0])
        np.testing.assert_allclose(program({"x": x})["y"], powers / powers.sum(), 1e-6)


def test_a_long_open_sum_keeps_its_digits():
    graph = ef.Graph()
    graph.output("y", ops.reduce_mean(graph.input("x", ("n", 8)), 0))
    y = ef.optimize(graph).compile()({"x": np.full((1 << 20, 8), 0.1, "f")})["y"]
    np.testing.assert_allclose(y, 0.1, 1e-6)


def test_arithmetic_on_sizes_has_64_bits():
    model = parsed("""g (float[n] x) => (int64 y) {
        s = Size(x) k = Constant<value_int = 1000000007>() y = Mul(s, k) }""")
    assert ef.optimize(model).compile()({"x": weights(99)})["y"] == 99 * 1000000007


def test_a_conv_may_have_open_filters():
    model = parsed("g (float[1,2,9] x, float[o,2,3] w) => (float[1,o,7] y) { y = Conv(x, w) }")
    program = ef.optimize(model).compile()
    for inputs in ({"x": weights(1, 2, 9), "w": weights(o, 2, 3)} for o in (1, 19)):
        expected = reference_outputs(model, inputs)["y"]
        np.testing.assert_allclose(program(inputs)["y"], expected, atol=1e-6)


def test_open_rows_pass_large_weights_in_blocks(monkeypatch):
    core = Core(32, 16, 512, True)
    monkeypatch.setattr("eqsat_fusion.targets.cpu.codegen.kernels.host_core", lambda: core)
    graph, w = ef.Graph(), weights(48, 70)
    graph.output("y", graph.input("x", ("n", 48)) @ w)
    program = compile_plan(one_kernel(graph), 3)
    for x in (weights(n, 48) for n in (1, 131, 132, 133, 700)):
        np.testing.assert_allclose(program({"x": x})["y"], x @ w, atol=1e-6)


def test_an_open_rank_is_warned_of(caplog):
    model = parsed("g (float[n,3] x) => (float y) { s = Squeeze(x) y = Softmax(s) }")
    model.graph.output[0].type.tensor_type.ClearField("shape")
    assert ef.optimize(model).compile()({"x": weights(1, 3)})["y"].shape == (3,)
    assert "Squeeze, Softmax will run in Python" in caplog.text and "some of n" in caplog.text


def test_your_own_reduction_is_told_an_open_count(request):
    mean = ef.define_op(
        "OpenMean", lambda x: x, start=0, combine=lambda a, b: a + b, finish=lambda s, n: s / n
    )
    request.addfinalizer(lambda: OPS.pop("OpenMean"))
    graph = ef.Graph()
    graph.output("y", mean(graph.input("x", (3, "n")), axis=1))
    y = ef.optimize(graph).compile()({"x": (x := weights(3, 11))})["y"]
    np.testing.assert_allclose(y.ravel(), x.mean(1), atol=1e-6)


def test_a_conv_compiles_whose_lanes_lie_apart_in_an_open_row():
    graph = ef.Graph()
    x = ops.exp(graph.input("x", (1, "n", 11)).transpose(0, 2, 1))
    graph.output("y", ops.conv_transpose(x, weights(11, 1, 20), stride=5))
    assert assert_right_at_many_sizes(compile_plan(one_kernel(graph), 1), graph, 0, count=3)
