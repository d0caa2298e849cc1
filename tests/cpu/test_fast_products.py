"""Winograd's and Strassen's algorithms: their values, and when a plan takes them."""

from dataclasses import replace

import numpy as np
import pytest

import eqsat_fusion as ef
from eqsat_fusion.ir.evaluate import evaluate
from eqsat_fusion.targets.cpu import compile_plan
from eqsat_fusion.targets.cpu.rewrite.strassen import Strassen
from eqsat_fusion.targets.cpu.rewrite.winograd import Winograd
from eqsat_fusion.targets.host import Core
from tests.cpu.plans import one_kernel, weights


def convolution(shape, filters, then=ef.ops.relu, before=(1, 1), after=(1, 1), stride=1):
    graph = ef.Graph()
    geometry = {"strides": (stride, stride), "dilations": (1, 1), "before": before, "after": after}
    constants = weights(filters, shape[1], 3, 3), weights(filters)
    graph.output("y", then(graph.input("x", shape).apply("Conv", *constants, **geometry)))
    return graph


def product(shape, w):
    graph = ef.Graph()
    graph.output("y", graph.input("x", shape) @ w)
    return graph


def compiled(graph, method):
    plan = one_kernel(graph)
    return compile_plan(replace(plan, steps=(replace(plan.steps[0], shortcuts=((0, method),)),)), 2)


def assert_close(program, graph, x):
    """Within a share of each item's and channel's largest value."""
    found, expected = program({"x": x})["y"], evaluate(graph, {"x": x})["y"]
    largest = np.abs(expected).max((2, 3) if x.ndim == 4 else 1, keepdims=True, initial=0)
    assert found.shape == expected.shape and (np.abs(found - expected) <= 2e-5 * largest).all()


@pytest.fixture
def small_cache(monkeypatch):
    """Small weights then count as large, and are prefetched."""
    core = Core(32, 16, 4096, True)
    monkeypatch.setattr("eqsat_fusion.targets.cpu.codegen.kernels.host_core", lambda: core)


def test_winograd_with_partial_tiles_and_uneven_pads(small_cache):
    graph = convolution((2, 17, 9, 11), 27, lambda y: y, before=(2, 0), after=(0, 1))
    assert_close(compiled(graph, Winograd(4, 2)), graph, weights(2, 17, 9, 11, seed=1))


def test_winograd_at_open_sizes():
    graph = convolution(("n", 16, "h", "w"), 16, lambda y: y)
    program = compiled(graph, Winograd(2, 2))
    for n, h, w in [(1, 2, 3), (3, 4, 7), (0, 5, 5), (2, 13, 12)]:
        assert_close(program, graph, weights(n, 16, h, w, seed=1))


def test_strassen_keeps_apart_the_items_of_a_batch_and_the_sizes_of_columns(small_cache):
    features = np.logspace(-6, 6, 36, dtype="float32")
    w = weights(36, 100) * np.logspace(-8, 8, 100, dtype="float32") / features[:, None]
    w[3], w[:, 5] = 0, 0
    graph = product(("n", 41, 36), w)
    program = compiled(graph, Strassen())
    x = weights(3, 41, 36, seed=1) * features
    x[1] *= 1e9
    x[..., 3] = 1e15
    assert_close(program, graph, x)
    x[1, -1] = np.nan
    assert np.isfinite(program({"x": x})["y"][::2]).all()


def takes_winograd(graph, hardware="cpu", **options):
    result = ef.optimize(graph, hardware=hardware, **options)
    is_taken = any(kernel.shortcuts for kernel in result.kernels)
    assert is_taken == ("winograd" in result.rules)
    return is_taken


def test_the_rule_allows_it_and_the_cost_decides():
    shape = (1, 64, 28, 28)
    graph = convolution(shape, 64)
    assert takes_winograd(graph)
    assert not takes_winograd(graph, without=["winograd"])
    assert not takes_winograd(graph, math="exact")
    assert not takes_winograd(graph, hardware="npu")
    assert not takes_winograd(graph, objective="dram_bytes")
    assert not takes_winograd(convolution(shape, 64, stride=2))
    assert not takes_winograd(convolution((1, 64, 1, 1), 64))
    assert not takes_winograd(convolution(shape, 64, ef.ops.sqrt))
    exported = ef.optimize(graph, hardware="cpu").to_onnx()
    assert [node.op_type for node in exported.graph.node] == ["Conv", "Relu"]


def test_strassen_is_left_out_where_rows_may_be_few():
    w = weights(1024, 1024)
    for shape, is_taken in [
        (("n", 512, 1024), True),
        ((1, "n", 1024), False),
        ((1, 4, 1024), False),
    ]:
        plan = ef.optimize(product(shape, w), hardware="cpu").native_plan
        assert any(kernel.shortcuts for kernel in plan.kernels()) == is_taken
