"""Whole models, compiled, against ONNX Runtime. bench/cpu_fuzz.py runs many more seeds."""

import pytest

import eqsat_fusion as ef
from tests.cpu.plans import assert_native, one_kernel
from tests.cpu.random_kernels import random_kernel
from tests.fuzzer import random_model
from tests.onnx_io.test_traps import TRAPS


@pytest.mark.parametrize("name", ef.examples.NAMES)
def test_example(name):
    graph = ef.examples.load(name)
    assert assert_native(ef.optimize(graph, hardware="cpu").plan, graph).fallbacks == ()


@pytest.mark.parametrize("name", TRAPS)
def test_trap(name):
    assert_native(ef.optimize(TRAPS[name], hardware="cpu").plan, TRAPS[name])


@pytest.mark.parametrize("name", ["encoder", "pointwise_depthwise"])
def test_other_plans_compile_too(name):
    graph = ef.examples.load(name)
    result = ef.optimize(graph, hardware="tile32")
    assert_native(result.plan, graph, threads=1)
    assert_native(result.baseline_plan, graph, threads=3)


@pytest.mark.parametrize("seed", range(16))
def test_random_model(seed):
    model = random_model(seed)
    assert_native(ef.optimize(model, hardware="cpu").plan, model)


@pytest.mark.parametrize("seed", range(30))
def test_any_graph_can_be_one_kernel(seed):
    graph = random_kernel(seed)
    assert_native(one_kernel(graph), graph, threads=1 + seed % 3)
