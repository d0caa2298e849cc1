"""If, Loop and Scan: bodies are optimized in place, and nothing fuses across their border."""

import numpy as np
import pytest

import eqsat_fusion as ef
from tests.checks import assert_right, kernel_ops, parsed, stored

NESTED = """
nested (float[8,16] x, float[16,16] w, bool flag) => (float[8,16] y) {
    trips = Constant<value = int64 {3}>()
    start = Neg(x)
    looped = Loop(trips, , start) <body = step (int64 i, bool going, float[8,16] h)
                                            => (bool still, float[8,16] next) {
        still = Identity(going)
        next = If(flag) <
            then_branch = yes () => (float[8,16] a) {
                p = MatMul(h, w) s = Sigmoid(p) a = Mul(p, s) },
            else_branch = no () => (float[8,16] b) { q = Abs(h) b = Tanh(q) }>
    }>
    y = Relu(looped)
}"""
SCAN = """
scanned (float[16] state, float[5,16] xs) => (float[16] last, float[5,16] ys) {
    last, ys = Scan(state, xs) <num_scan_inputs = 1, body = step (float[16] h, float[16] x)
                                                        => (float[16] next, float[16] y) {
        total = Add(h, x)
        next = Tanh(total)
        y = Neg(next)
    }>
}"""


@pytest.mark.parametrize("flag", [True, False])
def test_bodies_fuse_at_any_depth_and_run(flag):
    model = parsed(NESTED)
    result = ef.optimize(model)
    assert kernel_ops(result) == [
        *(("Neg",), ("Loop",), ("If",), ("MatMul", "Swish"), ("Abs", "Tanh"), ("Relu",))
    ]
    random = np.random.default_rng(0)
    x, w = random.standard_normal((8, 16), "f"), random.standard_normal((16, 16), "f") / 4
    assert_right(result, model, {"x": x, "w": w, "flag": np.array(flag)})


def test_a_body_costs_once_for_each_trip():
    model = parsed(SCAN)
    result = ef.optimize(model)
    scan, body = result.kernels
    assert body.ops == ("Add", "Tanh", "Neg")
    assert result.cost.launches == scan.cost.launches == 1 + 5
    assert result.cost.cycles == result.hardware.launch_cycles + 5 * body.cost.cycles
    assert result.changed
    assert_right(result, model)


def test_names_reach_into_bodies():
    result = ef.optimize(parsed(NESTED), keep=["q"])
    assert "q" in stored(result)
    assert "in keep" in result.explain("q")
    assert "post-op" in result.explain("p")
    assert "border of a body" in result.explain("start")


def test_a_name_stands_for_its_tensor_in_each_branch():
    result = ef.optimize(parsed(NESTED.replace("q", "p")), keep=["p"])
    assert {("MatMul",), ("Abs",)} <= set(kernel_ops(result))
    assert result.explain("p").count("It is in keep") == 2
