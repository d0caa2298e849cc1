"""Cycles, against figures worked out from the manual's formulas."""

import numpy as np
import pytest

from eqsat_fusion import ops
from tests.accelerator.plans import NPU, kernel_graph, one_kernel

UNCONSTRAINED = {"sram.bytes": 1 << 30, "dram.bytes_per_cycle": 1 << 30, "dram.latency_cycles": 0}


def total(build, shapes, values=None, schedule="best"):
    hardware = NPU.with_values(values or {})
    return one_kernel(kernel_graph(build, *shapes), hardware, schedule).simulate().total


@pytest.mark.parametrize(
    ("dataflow", "rows", "cols", "m", "n", "k", "cycles"),
    [
        ("output_stationary", 32, 32, 256, 128, 256, 10_175),
        ("weight_stationary", 32, 32, 256, 128, 256, 11_199),
        ("output_stationary", 16, 64, 33, 65, 129, 3 * 2 * (16 + 64 + 129 - 2) - 1),
        ("weight_stationary", 48, 24, 33, 65, 129, 3 * 3 * (96 + 24 + 33 - 2) - 1),
    ],
)
def test_the_array_follows_scale_sim(dataflow, rows, cols, m, n, k, cycles):
    array = {"array.rows": rows, "array.cols": cols, "array.dataflow": dataflow}
    report = total(ops.matmul, [(m, k), (k, n)], UNCONSTRAINED | array)
    assert (report.busy["matrix"], report.macs) == (cycles, m * n * k)


def test_a_conv_is_an_implicit_matmul():
    report = total(ops.conv, [(1, 32, 16, 16), (64, 32, 3, 3)], UNCONSTRAINED)
    assert report.busy["matrix"] == 7 * 2 * (62 + 288) - 1


def test_a_depthwise_conv_runs_on_the_vector_unit():
    report = total(lambda x, w: ops.conv(x, w, groups=8), [(1, 8, 18, 18), (8, 1, 3, 3)])
    assert (report.macs, report.busy["vector"]) == (0, 8 * 16 * 16 * 9 // 128)


def test_a_tile_that_stays_in_the_array_fills_it_once():
    shapes = [(32, 128), (128, 32)]
    assert total(ops.matmul, shapes, schedule="naive").busy["matrix"] == 62 + 128 - 1
    assert total(ops.matmul, shapes, {"array.fill_and_drain": False}).busy["matrix"] == 128


def test_one_tile_passes_through_each_stage_in_turn():
    report = total(ops.exp, [(32, 32)], schedule="naive")
    assert report.busy == {"load": 128, "vector": 32, "store": 128}
    assert report.cycles == 500 + (128 + 100) + 32 + (128 + 100)
    assert report.stalls == {"launch": 500, "load": 228, "drain": 228}
    assert report.energy_pj == pytest.approx(1024 * 3.7 + 4 * 4096 * 12.5 + 2 * 4096 * 160)
    assert (report.roofline_cycles, report.roofline_distance) == (256, 988 / 256)


@pytest.mark.parametrize(
    ("values", "cycles"),
    [
        ({"launch_cycles": 0}, 988 - 500),
        ({"dram.latency_cycles": 150}, 988 + 2 * 50),
        ({"dram.bytes_per_cycle": 0.5}, 988 + 2 * (8192 - 128)),
        ({"dram.burst_bytes": 8192}, 988 + 2 * 128),
        ({"vector.lanes": 16}, 988 + 7 * 32),
        ({"vector.op_cycles.Exp": 10}, 988 + 48),
        ({"element_bytes": 1}, 988 - 2 * 96),
    ],
)
def test_each_key_has_its_effect(values, cycles):
    assert total(ops.exp, [(32, 32)], values, "naive").cycles == cycles


def test_a_strided_transfer_wastes_its_bursts():
    report = total(lambda x: x[:, ::2], [(32, 64)])
    assert (report.busy["load"], report.busy["store"]) == (1024 * 64 // 32, 1024 * 4 // 32)
    assert report.dram_bytes == 2 * 4096


def test_a_transpose_in_small_tiles_costs_more_than_a_copy():
    small = {"sram.bytes": 256, "dram.latency_cycles": 0}
    copy, transposed = (total(f, [(128, 128)], small) for f in (ops.relu, lambda x: x.T))
    assert transposed.dram_bytes == copy.dram_bytes
    assert transposed.cycles > 1.2 * copy.cycles


def test_an_image_goes_to_channels_first_near_the_roofline():
    assert total(lambda x: x.transpose(2, 0, 1) / 255, [(512, 512, 3)]).roofline_distance < 1.2


def test_a_pre_op_does_not_make_a_product_faster():
    shapes = [(384, 2048), (2048, 1024)]
    assert total(ops.matmul, shapes).cycles <= total(lambda a, b: ops.relu(a) @ b, shapes).cycles


def test_a_small_store_behind_long_loads_is_not_blamed_for_them():
    report = total(lambda x: x.apply("Moments", axes=(1,)), [(128, 4096)])
    assert report.stalls["load"] > 10 * report.stalls.get("store", 0)
    assert report.busy["vector"] + sum(report.stalls.values()) == report.cycles


def test_loads_and_stores_take_turns_on_the_channel():
    intervals = one_kernel(kernel_graph(ops.tanh, (1024, 1024)), NPU).simulate().engine_intervals()
    transfers = np.array(sorted(map(tuple, [*intervals["load"], *intervals["store"]])))
    assert (transfers[1:, 0] >= transfers[:-1, 1]).all()
    assert np.diff(transfers).sum() == 2 * 4 * 1024 * 1024 // 32
