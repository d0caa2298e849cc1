"""Ops added from outside the package, against the same functions in ONNX's own ops."""

import itertools
import subprocess
import sys

import numpy as np
import onnx
import pytest

import eqsat_fusion as ef
from eqsat_fusion import ops
from eqsat_fusion.ir import custom
from eqsat_fusion.ir.ops import OPS
from tests.accelerator.plans import kernel_graph
from tests.ops.ways import SMALL, assert_every_way, is_chunked, kernel_ops, onnx_runtime

NUMBERS = itertools.count()


@pytest.fixture
def define(monkeypatch):
    """`ef.define_op` under a fresh name, which other tests' sweeps will not be sent."""
    monkeypatch.setattr(custom, "_definitions", [])
    before = set(OPS)
    yield lambda *body, **parts: ef.define_op(f"Mine{next(NUMBERS)}", *body, **parts)
    for name in OPS.keys() - before:
        del OPS[name]


def graph_of(build, *arrays):
    graph = ef.Graph()
    inputs = {f"x{place}": array for place, array in enumerate(arrays)}
    graph.output("y", build(*(graph.input(name, x.shape, x.dtype) for name, x in inputs.items())))
    return graph, inputs


def assert_equals(own, standard, *arrays, **options):
    plain, inputs = graph_of(standard, *arrays)
    expected = onnx_runtime(ef.optimize(plain, math="exact").to_onnx(), inputs)
    graph, _ = graph_of(own, *arrays)
    assert_every_way(graph, inputs, expected, **options)
    return graph


def normal(*shape, dtype="float32"):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def snake(x, alpha=1.0):
    return x + ops.sin(alpha * x) ** 2 / alpha


def online(a, b):
    top = ops.maximum(a[0], b[0])
    return top, a[1] * ops.exp(a[0] - top) + b[1] * ops.exp(b[0] - top)


LOG_MEAN_EXP = {
    "start": (-np.inf, 0),
    "combine": online,
    "finish": lambda state, count: state[0] + ops.log(state[1] / count),
}
SUM = {"start": 0, "combine": lambda a, b: a + b}


def test_an_elementwise_op_fuses_and_runs(define):
    own = define(snake)
    graph = assert_equals(
        lambda x, w: own(x @ w, alpha=2), lambda x, w: snake(x @ w, 2), normal(9, 8), normal(8, 20)
    )
    assert kernel_ops(graph) == [("MatMul", graph.nodes[-1].op)]


def test_operands_broadcast_and_keep_their_types(define):
    def gated(mask, x, y):
        return ops.where(mask > 0, x, y * 3) > 0.25

    mask = np.arange(-2, 3, dtype="int32").reshape(5, 1)
    assert_equals(define(gated), gated, mask, normal(5, 20), normal(20))


def test_an_operand_that_the_body_ignores_still_broadcasts(define):
    own = define(lambda x, _: -x)
    assert_equals(own, lambda x, y: ops.expand(-x, y.shape), normal(20), normal(3, 20))


def test_a_reduction_of_truth_values(define):
    anywhere = define(lambda x: x > 3.2, start=False, combine=lambda a, b: a | b)
    assert_equals(
        lambda x: anywhere(x, axis=1), lambda x: ops.reduce_max(x, 1) > 3.2, normal(9, 1500)
    )


def test_half_precision_rounds_once(define):
    own = define(lambda x: (x + 2048) - 2048)
    assert_equals(own, lambda x: x + 0, np.arange(40, dtype="float16") / 8, rtol=0)


def test_an_op_can_use_another(define):
    inner = define(snake)
    assert_equals(define(lambda x: -inner(x, alpha=3.0)), lambda x: -snake(x, 3), normal(33))


@pytest.mark.parametrize(
    ("shape", "axis"), [((5, 3001), -1), ((1501, 20), 0), ((30, 4, 70), (0, 2)), ((3, 1), 1)]
)
def test_a_reduction_with_a_tuple(define, shape, axis):
    own = define(lambda x: (x, 1), **LOG_MEAN_EXP)
    graph = assert_equals(
        lambda x: own(x * 3, axis=axis),
        lambda x: ops.log(ops.reduce_mean(ops.exp(x * 3), axis)),
        normal(*shape),
    )
    assert kernel_ops(graph) == [("Mul", graph.nodes[-1].op)]
    assert is_chunked(graph) == (shape != (3, 1))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("shapes", [((6, 2500), (2500,)), ((6, 1), (6, 2500))])
def test_a_reduction_of_two_operands_with_an_attribute(define, dtype, shapes):
    own = define(
        lambda x, y, p=2.0: abs(x - y) ** p, **SUM, finish=lambda s, _, p=2.0: s ** (1 / p)
    )

    def standard(x, y):
        gaps = abs(x.astype("float32") - y.astype("float32"))
        return (ops.reduce_sum(gaps**6, 1, keepdims=True) ** (1 / 6)).astype(dtype)

    arrays = [normal(*shape, dtype=dtype) for shape in shapes]
    assert_equals(lambda x, y: own(x, y, axis=1, keepdims=True, p=6), standard, *arrays, rtol=2e-3)


def test_a_reduction_to_another_type_after_a_product(define):
    own = define(lambda x: (x > 0).astype("int32"), **SUM)
    graph = assert_equals(
        lambda x, w: own(x @ w, axis=1, keepdims=True),
        lambda x, w: ops.reduce_sum(x @ w > 0, 1, keepdims=True).astype("int32"),
        normal(512, 8),
        normal(8, 40),
        hardware="npu",
    )
    assert kernel_ops(graph) == [("MatMul", graph.nodes[-1].op)]


def test_the_export_of_a_symbolic_axis(define):
    mean = define(lambda x: x, **SUM, finish=lambda total, count: total / count)
    graph, x = ef.Graph(), normal(3, 7)
    graph.output("y", mean(graph.input("x", (3, "n")), axis=1))
    exported = ef.optimize(graph).to_onnx()
    np.testing.assert_allclose(onnx_runtime(exported, {"x": x}), x.mean(1), 1e-5)
    graph.output("z", define(lambda x: (x, 1), **LOG_MEAN_EXP)(graph.inputs[0], axis=1))
    with pytest.raises(ef.Error, match="axes of fixed sizes"):
        ef.optimize(graph).to_onnx()


def test_a_rule_names_it(define, tmp_path):
    ef.define_op("Wave", lambda x, gain=1.0: ops.sin(x) * gain, cycles=1)
    rule = '(rewrite (Neg (Sin x)) (Wave x -1.0) :name "wave" :ruleset exact)'
    (tmp_path / "wave.egg").write_text(rule)
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 13]> g (float[4096] x) => (float[4096] y)'
        "{ s = Sin(x) y = Neg(s) }"
    )
    hardware = SMALL.with_values({"vector.lanes": 1})
    result = ef.optimize(model, hardware=hardware, rules=[tmp_path / "wave.egg"])
    inputs = {"x": normal(4096)}
    assert [kernel.ops for kernel in result.kernels] == [("Wave",)]
    for found in (result.simulate(inputs).outputs["y"], onnx_runtime(result.to_onnx(), inputs)):
        np.testing.assert_allclose(found, onnx_runtime(model, inputs), atol=1e-6)


def test_a_listing_needs_the_same_definition(define, tmp_path):
    graph = kernel_graph(ef.define_op("Twice", lambda x: x * 2), (8,))
    ef.optimize(graph).lower().save(tmp_path / "a.uops")
    script = """
import numpy as np, sys, eqsat_fusion as ef
from eqsat_fusion.ir.ops import OPS
for factor in (None, 3, 2):
    OPS.pop("Twice", None)
    factor and ef.define_op("Twice", lambda x: x * factor)
    try:
        print(ef.Program.load(sys.argv[1]).simulate({"x0": np.ones(8, "f")}).outputs["y0"].sum())
    except ef.Error as error:
        print(error)
"""
    command = [sys.executable, "-c", script, tmp_path / "a.uops"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert "Twice is not defined here" in lines[0]
    assert "Twice has another definition here" in lines[1]
    assert lines[2] == "16.0"


def test_a_sweeps_workers_get_it(define):
    graph = kernel_graph(define(lambda x: ops.exp(x) - 1, cycles=50), (64, 64))
    (row,) = ef.sweep([graph], simulate=True, workers=1).to_dataframe().to_dict("records")
    assert row["simulated_cycles"] == ef.optimize(graph).simulate().cycles


def test_a_name_keeps_its_meaning(define):
    ef.define_op("Thrice", lambda x: x * 3)
    ef.define_op("Thrice", lambda y: y * 3)
    with pytest.raises(ef.Error, match="already has another definition"):
        ef.define_op("Thrice", lambda x: x * 4)


@pytest.mark.parametrize("name", ["Tan", "Moments", "Tensor", "snake", "My op", None])
def test_bad_names(name):
    with pytest.raises(ef.Error, match="name"):
        ef.define_op(name, lambda x: x)


@pytest.mark.parametrize(
    ("body", "parts", "cause"),
    [
        (3, {}, "give a Python function"),
        (lambda: 1, {}, "takes no operand"),
        (lambda x: x if x > 0 else 0, {}, "use ef.ops.where"),
        (lambda x: np.exp(x), {}, "body fails on float64 values: TypeError"),
        (lambda x: None, {}, "None cannot be an operand"),
        (lambda x: ops.reduce_sum(x), {}, "body uses ReduceSum"),
        (lambda x: x * [1, 2], {}, "body uses an array"),
        (lambda x: ef.Graph().input("z", ()), {}, "another graph"),
        (lambda x: (x, x), {}, "body gives 2 values, and must give 1"),
        (lambda x, min=0.0: x, {}, "min has a fixed meaning"),
        (lambda x, gains=(1, 2): x, {}, "the default of gains"),
        (lambda x: x, {"cycles": 0}, "positive number"),
        (lambda x: x, {"start": 0}, "both start and combine"),
        (lambda x: x, {**SUM, "start": "0"}, "give a number"),
        (lambda x: (x, x), {"start": (0, 0), "combine": online}, "give finish"),
        (lambda x: x, {**SUM, "combine": lambda a: a}, "combine fails"),
        (lambda x: x, {**SUM, "combine": lambda a, b: a > b}, r"combine gives \(bool\)"),
        (lambda x: x, {**SUM, "finish": lambda s, n: (s, n)}, "finish must give one value"),
        (lambda x, p=1: x, {**SUM, "finish": lambda s, n, p=2: s}, "two defaults"),
        (lambda x: x, {"start": 0, "combine": lambda a, b: ops.maximum(a, b)}, "must be a,"),
        (lambda x: x, {**SUM, "combine": lambda a, b: b - a}, "commutative"),
        (lambda x: x, {**SUM, "combine": lambda a, b: a + b + (a * b) ** 2}, "associative"),
    ],
)
def test_bad_definitions(define, body, parts, cause):
    before = set(OPS)
    with pytest.raises(ef.Error, match=cause):
        define(body, **parts)
    assert set(OPS) == before


def test_bad_uses(define):
    own, x = define(snake), ef.Graph().input("x", (4,))
    for call, cause in [
        (lambda: own(x, x), "takes 1"),
        (lambda: own(1.0), "needs a tensor"),
        (lambda: own(x, beta=1), "no attribute beta"),
        (lambda: own(x, alpha="big"), "of the type float"),
        (lambda: define(lambda x: ops.sin(x))(x.astype("int32")), "fails on int32"),
        (lambda: define(lambda x: x, **SUM)(x, axis=1), "has no axis 1"),
    ]:
        with pytest.raises(ef.Error, match=cause):
            call()
