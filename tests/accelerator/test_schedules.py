"""Lowering under each schedule, against numpy and the cost model."""

import dataclasses
from random import Random

import numpy as np
import pytest

import eqsat_fusion as ef
from eqsat_fusion import ops
from eqsat_fusion.fusion.target import Unschedulable
from eqsat_fusion.ir.evaluate import evaluate
from eqsat_fusion.targets.npu.schedule import lowering
from eqsat_fusion.targets.npu.schedule.schedules import SCHEDULES, lower
from eqsat_fusion.targets.npu.target import Accelerator
from eqsat_fusion.targets.npu.tiling.intervals import Split
from eqsat_fusion.targets.npu.tiling.nest import LoopKind
from eqsat_fusion.targets.npu.tiling.search import choose_tiling
from tests.accelerator.plans import (
    NPU,
    TILE32,
    inputs_for,
    kernel_graph,
    mlp_plan,
    mlp_values,
    one_kernel,
    plan_of,
)
from tests.accelerator.random_kernels import random_kernel, random_machine


def matmul(m, k, n):
    return kernel_graph(lambda a, b: a @ b, (m, k), (k, n))


def test_the_naive_schedule_is_the_plain_unrolling():
    program = lower(mlp_plan(), Accelerator(TILE32), "naive")
    assert [uop.kind for uop in program] == 3 * 16 * (4 * ["LOAD", "LOAD", "EXEC"] + ["STORE"])
    assert str(list(program)[12]) == "STORE h1(0, 0) Relu"
    assert program.simulate().dram_bytes == 3 * 16 * 9 * 4096


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("preset", ["npu", "tile32", "gemmini", "sauria", "vta", "tpuv1"])
def test_edge_tiles_on_every_preset(preset, schedule):
    hardware = ef.Hardware.load(preset)
    program = lower(mlp_plan(70), Accelerator(hardware), schedule)
    program.verify()
    inputs = inputs_for(program)
    simulation = program.simulate(inputs)
    np.testing.assert_allclose(simulation.outputs["y"], mlp_values(**inputs), atol=5e-3)
    assert simulation.dram_bytes == simulation.total.predicted.dram_bytes
    assert simulation.peak_sram_bytes <= hardware.sram.bytes


@pytest.mark.parametrize("first_seed", range(0, 300, 30))
def test_random_kernels_on_random_machines(first_seed):
    lowered = 0
    for seed in range(first_seed, first_seed + 30):
        random = Random(seed)
        graph, hardware = random_kernel(random), random_machine(random)
        try:
            program = one_kernel(graph, hardware, random.choice(["best", "best", "naive"]))
        except Unschedulable:
            continue
        program.verify()
        inputs = inputs_for(program)
        simulation, lowered = program.simulate(inputs), lowered + 1
        assert simulation.dram_bytes == simulation.total.predicted.dram_bytes, seed
        for name, expected in evaluate(graph, inputs).items():
            np.testing.assert_allclose(simulation.outputs[name], expected, 1e-3, 1e-4, True, seed)
    assert lowered >= 20


def test_what_fits_is_moved_once():
    assert one_kernel(matmul(256, 256, 256), NPU).simulate().dram_bytes == 3 * 256 * 256 * 4


def test_the_engines_overlap():
    simulation = one_kernel(matmul(1024, 1024, 1024), NPU).simulate()
    assert simulation.utilization >= 0.8
    assert simulation.total.predicted.cycles == pytest.approx(simulation.cycles, 0.04)


@pytest.mark.parametrize("shape", [(512, 512, 512), (512, 2048, 768), (1000, 300, 700)])
@pytest.mark.parametrize(("hardware", "aim"), [(NPU, 1.5), (TILE32, 2)], ids=["npu", "tile32"])
def test_for_fewest_bytes_matmuls_stay_near_the_io_bound(hardware, aim, shape):
    m, k, n = shape
    bound = max(m * k + k * n + m * n, 2 * m * n * k / (hardware.sram.bytes / 4) ** 0.5 + m * n)
    result = ef.optimize(matmul(*shape), hardware, objective="dram_bytes")
    assert result.simulate().dram_bytes == result.cost.dram_bytes <= aim * 4 * bound


@pytest.mark.parametrize(
    ("build", "shapes", "values"),
    [
        (lambda x, a, b: ops.gelu(x @ a) @ b, [(49, 768), (768, 3072), (3072, 768)], {}),
        (
            lambda x, y, w: ops.conv(ops.concat([x, y], 1), w, padding=1),
            [(1, 32, 28, 112), (1, 32, 28, 112), (32, 64, 3, 3)],
            {"sram.bytes": 32768},
        ),
        (
            lambda x, a, d, b: ops.conv(ops.conv(ops.conv(x, a), d, padding=1, groups=384), b),
            [(1, 64, 14, 14), (384, 64, 1, 1), (384, 1, 3, 3), (64, 384, 1, 1)],
            {},
        ),
        (ops.matmul, [(128, 256), (256, 256)], ef.Hardware.load("tpuv1").to_dict()),
    ],
    ids=["chained products", "a staged operand", "an inverted bottleneck", "held weights"],
)
def test_predicted_cycles(build, shapes, values):
    simulation = one_kernel(kernel_graph(build, *shapes), NPU.with_values(values)).simulate()
    assert simulation.total.predicted.cycles == pytest.approx(simulation.cycles, 0.06)


def test_more_sram_does_not_slow_a_banked_product():
    machines = [
        NPU.with_values({"array.dataflow": "weight_stationary", "sram.bytes": kibibytes << 10})
        for kibibytes in (1024, 1536, 2048)
    ]
    cycles = [one_kernel(matmul(512, 512, 512), each).simulate().cycles for each in machines]
    assert max(cycles) <= 1.01 * cycles[0]


def attention(q, k, v, mask):
    return ops.softmax(q @ k.T * 0.125 + mask) @ v


@pytest.mark.parametrize(("keys", "products"), [(128, 2), (400, 3)], ids=["filled", "streamed"])
def test_long_rows_of_scores_do_not_crowd_out_the_queries(keys, products):
    small = NPU.with_values({"array.rows": 8, "array.cols": 8, "sram.bytes": 16384})
    graph = kernel_graph(attention, (96, 16), (keys, 16), (keys, 16), (96, keys))
    steps = choose_tiling(graph, small).nest.steps
    assert sum(bool(step.product) for step in steps) == products
    assert any(step.own_loops and not step.product for step in steps)
    program = one_kernel(graph, small)
    shown = program.simulate().kernels[0]
    assert one_kernel(graph, small, tiles=shown.tiling).simulate().cycles == shown.cycles
    program.verify()
    inputs = inputs_for(program)
    expected = evaluate(graph, inputs)["y0"]
    np.testing.assert_allclose(program.simulate(inputs).outputs["y0"], expected, atol=1e-5)


@pytest.mark.parametrize("length", [10**9, 10**14])
def test_a_huge_axis_is_priced_without_listing_its_tiles(length):
    cost = choose_tiling(matmul(length, 8, 8), TILE32).cost
    assert cost.dram_bytes == pytest.approx((2 * length * 8 + 64) * 4, 1e-12)
    cost = choose_tiling(kernel_graph(lambda x: (e := -x)[1:] - e[:-1], (length,)), NPU).cost
    assert cost.dram_bytes == pytest.approx(2 * length * 4, 1e-3)


def test_resident_tensors_never_reach_dram():
    best, resident = (lower(mlp_plan(), Accelerator(NPU), name) for name in ("best", "resident"))
    assert resident.simulate().dram_bytes == 5 * 128 * 128 * 4
    assert resident.simulate().cycles < best.simulate().cycles
    assert resident.code.addresses.keys() == {"x", "w1", "w2", "w3", "y"}


def test_weights_are_prefetched_while_the_channel_idles():
    busy = kernel_graph(lambda x: ops.tanh(ops.tanh(x)), (64, 64))
    slow = NPU.with_values({"vector.lanes": 8})
    plan = plan_of((busy, ["x"], ["h"]), (matmul(64, 64, 64), ["h", "w"], ["y"]))
    program = lower(plan, Accelerator(slow), "resident")
    program.verify()
    inputs = inputs_for(program)
    simulation = program.simulate(inputs)
    assert [kernel.dram_bytes for kernel in simulation.kernels] == [2 * 16384, 16384]
    expected = np.tanh(np.tanh(inputs["x"])) @ inputs["w"]
    np.testing.assert_allclose(simulation.outputs["y"], expected, atol=1e-4)


def test_dram_is_allocated_by_live_range():
    step = kernel_graph(ops.tanh, (64, 64))
    plan = plan_of(*[(step, [f"t{n}"], [f"t{n + 1}"]) for n in range(6)])
    assert lower(plan, Accelerator(NPU)).simulate().peak_dram_bytes == 2 * 64 * 64 * 4


def test_sram_is_allocated_by_live_range():
    def chain(x, length):
        return chain(ops.tanh(x) * x, length - 1) if length else x

    graphs = [kernel_graph(lambda x, n=n: chain(x, n), (32, 32)) for n in (3, 12)]
    short, long = (one_kernel(graph, NPU, "naive").simulate() for graph in graphs)
    assert short.peak_sram_bytes == long.peak_sram_bytes


def with_split(tiling, kind, split):
    loop = [loop.kind for loop in tiling.nest.loops].index(kind)
    return {"splits": (*tiling.splits[:loop], split, *tiling.splits[loop + 1 :])}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: {"order": t.order[:1]}, "order each loop"),
        (lambda t: {"order": t.order[:1] * 2}, "order each loop"),
        (lambda t: {"splits": t.splits[:-1]}, "split every loop"),
        (lambda t: with_split(t, LoopKind.GRID, Split(0, 32)), "0 pieces"),
        (lambda t: with_split(t, LoopKind.GRID, Split(5, 32)), "does not cover"),
        (lambda t: with_split(t, LoopKind.MICRO_PANEL, Split(1, 8, t.splits[1])), "does not cover"),
        (lambda t: with_split(t, LoopKind.DEPTH, Split()), "bytes of SRAM, of 32,768"),
    ],
)
def test_a_bad_tiling_is_rejected(change, message):
    graph = matmul(128, 128, 128)
    tiling = choose_tiling(graph, TILE32)
    with pytest.raises(ef.Error, match=f"bad tiling.*{message}"):
        lowering.lower_kernel(graph, dataclasses.replace(tiling, **change(tiling)), TILE32)


def test_a_huge_kernel_is_refused_before_it_is_unrolled():
    with pytest.raises(ef.Error, match=r"computes 'y0'.*at most 12,000,000"):
        one_kernel(matmul(65536, 65536, 65536), TILE32)


def test_an_unknown_schedule():
    with pytest.raises(ef.Error, match=r"fast.*resident"):
        lower(mlp_plan(), Accelerator(NPU), "fast")
