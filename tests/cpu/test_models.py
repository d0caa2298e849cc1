"""Whole models, compiled, against ONNX Runtime. bench/cpu_fuzz.py runs many more seeds."""

import pytest

import eqsat_fusion as ef
from eqsat_fusion.targets.host import Core
from tests.cpu.plans import assert_native, one_kernel
from tests.cpu.random_kernels import random_kernel
from tests.fuzzer import random_model
from tests.onnx_io.test_traps import TRAPS

# With a tiny cache, small graphs take the schedules of large ones.
CORES = [Core(16, 32, 1 << 20, False), Core(32, 16, 512, True), Core(64, 32, 4096, True)]


@pytest.mark.parametrize("name", ef.examples.NAMES)
def test_example(name):
    graph = ef.examples.load(name)
    assert assert_native(ef.optimize(graph, hardware="cpu").plan, graph).fallbacks == ()


@pytest.mark.parametrize("name", TRAPS)
def test_trap(name):
    assert_native(ef.optimize(TRAPS[name], hardware="cpu").plan, TRAPS[name])


@pytest.mark.parametrize("name", ["attention", "pointwise_depthwise"])
def test_other_plans_compile_too(name):
    graph = ef.examples.load(name)
    result = ef.optimize(graph, hardware="tile32")
    assert_native(result.plan, graph, threads=1)
    assert_native(result.baseline_plan, graph, threads=3)


@pytest.mark.parametrize("seed", range(8))
def test_random_model(seed):
    model = random_model(seed)
    assert_native(ef.optimize(model, hardware="cpu").plan, model)


@pytest.mark.parametrize("seed", range(12))
def test_any_graph_can_be_one_kernel_for_any_core(seed, monkeypatch):
    monkeypatch.setattr(
        "eqsat_fusion.targets.cpu.codegen.kernels.host_core", lambda: CORES[seed // 2 % 3]
    )
    graph = random_kernel(seed)
    assert_native(one_kernel(graph), graph, threads=1 + seed % 3)
