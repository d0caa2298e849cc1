"""The CPU's own prices, and what is left of the accelerator for a plan that they chose."""

import numpy as np
import pytest

import eqsat_fusion as ef
from eqsat_fusion import ops
from tests.accelerator.plans import inputs_for, kernel_graph

# The same on every host.
CPU = ef.Hardware.load("cpu").with_values(
    {"array.cols": 8, "vector.lanes": 24, "sram.bytes": 2 << 20}
)


def cost(build, *shapes, **options):
    return ef.optimize(kernel_graph(build, *shapes), CPU, **options).cost


def test_no_tiling_is_searched(monkeypatch):
    monkeypatch.delattr("eqsat_fusion.targets.npu.target.search_tilings")
    assert ef.optimize(ef.examples.load("encoder"), "cpu").changed


def test_a_product_costs_its_multiply_adds():
    assert cost(ops.matmul, (512, 512), (512, 512)).cycles == pytest.approx(512**3 / 16, 0.05)


def test_a_tensor_beyond_the_cache_costs_more_a_byte():
    small, large = (cost(ops.relu, (size,)).cycles / size for size in (1 << 16, 1 << 24))
    assert large > 2 * small


def test_a_slice_reads_only_its_part():
    assert cost(lambda x: ops.relu(x[:4]), (4096, 64)).dram_bytes == 2 * 4 * 64 * 4


@pytest.mark.parametrize(("steps", "times"), [(1, 2), (12, 1)])
def test_recomputing_is_paid_for(steps, times):
    def two_readers(x):
        for _ in range(steps):
            x = ops.tanh(x)
        return ops.reduce_sum(x, 0), ops.reduce_max(x, 1)

    graph = kernel_graph(two_readers, (2048, 2048))
    kernels = ef.optimize(graph, CPU).kernels
    assert sum("Tanh" in kernel.ops for kernel in kernels) == times


def test_long_attention_is_one_kernel():
    def attention(q, k, v):
        return ops.softmax(q @ k) @ v

    shapes = (8, 2048, 64), (8, 64, 2048), (8, 2048, 64)
    result = ef.optimize(kernel_graph(attention, *shapes), CPU)
    assert result.cost.dram_bytes == 4 * 8 * 2048 * 64 * 4


def test_the_plan_can_be_simulated():
    result = ef.optimize(ef.examples.load("mlp"), "cpu")
    inputs = inputs_for(result.lower())
    simulation = result.simulate(inputs)
    assert [kernel.ops for kernel in simulation.kernels] == [k.ops for k in result.kernels]
    assert simulation.dram_bytes == simulation.total.predicted.dram_bytes
    np.testing.assert_allclose(simulation.outputs["y"], result.run(inputs)["y"], atol=1e-3)


def test_kernels_that_no_scratchpad_holds_are_chosen_again_to_be_simulated():
    graph = kernel_graph(lambda a, b, c, d: (a * b + c * d) * (a + c) * (b + d), *[(16,)] * 4)
    result = ef.optimize(graph, CPU.with_values({"sram.bytes": 16}))
    inputs = inputs_for(result.lower())
    simulation = result.simulate(inputs)
    assert simulation.launches > result.cost.launches
    np.testing.assert_allclose(simulation.outputs["y0"], result.run(inputs)["y0"], atol=1e-5)


def test_quantised_weights_cost_their_stored_bytes_and_join_their_product():
    def product(x):
        levels = x.graph.constant("q", np.ones((1024, 1024), "int4"))
        return x @ levels.apply("DequantizeLinear", x.graph.constant("scale", np.float32(2)))

    found = cost(product, (1, 1024))
    assert found.launches == 1 and found.dram_bytes == pytest.approx(1024**2 / 2, 0.02)


def test_scores_of_open_sizes_are_dear_to_store():
    """At the nominal sizes the cache would hold them, and a cut would look nearly free."""
    graph = ef.Graph()
    q, k = graph.input("q", (1, "n", 64)), graph.input("k", (1, "m", 64))
    graph.output("y", ops.softmax((q @ k.transpose(0, 2, 1)).named("scores")) @ k)
    whole, cut = (ef.optimize(graph, CPU, keep=keep).native_plan for keep in ([], ["scores"]))
    assert len([*whole.kernels()]) == 1
    assert cut.cost.dram_bytes - whole.cost.dram_bytes > 8 * 128 * 128 * 4
