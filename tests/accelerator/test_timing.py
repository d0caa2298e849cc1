"""Cycles, against figures worked out from the manual's formulas."""

import functools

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
        ("input_stationary", 16, 64, 33, 65, 129, 9 * 1 * (32 + 64 + 65 - 2) - 1),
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
        ({"result_bytes": 8}, 988 + 128),
        ({"dram.command_cycles": 7}, 988 + 2 * 7),
        ({"dram.bursts_in_flight": 1, "dram.longest_burst_bytes": 1024}, 988 + 2 * 300),
        ({"dram.bursts_in_flight": 4, "dram.longest_burst_bytes": 64}, 500 + 2 * (1632 + 75) + 32),
    ],
)
def test_each_key_has_its_effect(values, cycles):
    assert total(ops.exp, [(32, 32)], values, "naive").cycles == cycles


@pytest.mark.parametrize(
    ("values", "cycles"),
    [
        ({}, 5 * (14 + 27)),  # 4 × 10 pixels by 3 × 3 × 3 by 6 filters, on 8 × 8
        ({"conv_rows": "row"}, 8 * (14 + 27)),
        ({"overlaps_blocks": True, "start_cycles": 9}, 5 * 27 + 14 + 9),
        ({"block_cycles": 2}, 5 * (14 + 29)),
        ({"least_block_cycles": 20, "column_cycles": 2}, 5 * (14 + 32)),
        ({"feeder_rate": 3}, 5 * (14 + 2 * 27)),  # two of the columns are idle
        ({"feeder_rate": 1}, 5 * (14 + 9 * (3 + 2 * 2))),
        ({"equal_blocks": True, "rows": 7, "cols": 4}, 8 * 2 * (9 + 27)),
        ({"dataflow": "weight_stationary"}, 4 * (22 + 40)),
        ({"dataflow": "weight_stationary", "conv_depth": "channels"}, 9 * (22 + 40)),
        ({"dataflow": "weight_stationary", "overlaps_blocks": True}, 4 * 40 + 22),
    ],
)
def test_the_structure_of_the_array(values, cycles):
    array = {f"array.{key}": value for key, value in ({"rows": 8, "cols": 8} | values).items()}
    graph = kernel_graph(ops.conv, (1, 3, 6, 12), (6, 3, 3, 3))
    report = one_kernel(graph, NPU.with_values(array), tiles={}).simulate().total
    assert report.busy["matrix"] == cycles - 1
    assert report.predicted.cycles == pytest.approx(report.cycles, abs=5)


def test_energy_follows_widths_and_the_size_of_sram():
    def energy(values):
        report = total(ops.matmul, [(32, 32)] * 2, {"energy.dram_byte_pj": 0} | values, "naive")
        assert report.predicted.energy_pj == pytest.approx(report.energy_pj, abs=1)
        return report.energy_pj

    macs, touched = 32**3, 6 * 1024
    assert energy({}) == pytest.approx(macs * 4.6 + touched * 4 * 12.5)
    small = {"element_bytes": 1, "sram.bytes": 1 << 18}
    assert energy(small) == pytest.approx(macs * 0.3 + touched * 12.5 / 2)
    assert energy(small | {"energy.scales": False}) == pytest.approx(macs * 4.6 + touched * 12.5)


@pytest.mark.parametrize(
    ("build", "shapes", "bound"),
    [
        (ops.conv, [(1, 64, 34, 34), (64, 64, 3, 3)], "array"),
        (
            lambda x: functools.reduce(lambda y, _: ops.gelu(y), range(7), x),
            [(256, 256)],
            "vector",
        ),
        (ops.relu, [(256, 256)], "bandwidth"),
        (lambda x: x[:, ::2], [(256, 256)], "transfers"),
        (ops.relu, [(4, 4)], "launch"),
    ],
)
def test_what_bounds_a_kernel(build, shapes, bound):
    assert total(build, shapes).bound == bound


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
