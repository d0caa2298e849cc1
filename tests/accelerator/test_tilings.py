"""Seeing and imposing tilings, on machines with separate buffers and spilled sums too."""

import dataclasses
import itertools
import json
from random import Random

import numpy as np
import pytest

import eqsat_fusion as ef
from eqsat_fusion import ops
from eqsat_fusion.cli import main
from eqsat_fusion.fusion.target import Unschedulable
from eqsat_fusion.ir.evaluate import evaluate
from eqsat_fusion.targets.npu.schedule.schedules import SCHEDULES
from tests.accelerator.plans import NPU, TILE32, inputs_for, kernel_graph, one_kernel
from tests.accelerator.random_kernels import random_kernel, random_structured_machine

SAURIA = ef.Hardware.load("sauria")
MATMUL = kernel_graph(ops.matmul, (40, 70), (70, 50))
CONV = kernel_graph(lambda x, w: ops.relu(ops.conv(x, w)), (1, 6, 6, 10), (8, 6, 3, 3))


def checked(program, graph):
    program.verify()
    simulation = program.simulate(inputs := inputs_for(program))
    assert simulation.dram_bytes == simulation.total.predicted.dram_bytes
    for name, expected in evaluate(graph, inputs).items():
        np.testing.assert_allclose(simulation.outputs[name], expected, 1e-3, 1e-4, True)
    return simulation.kernels[0]


def check_random_case(seed):
    random = Random(seed)
    graph, hardware = random_kernel(random), random_structured_machine(random)
    try:
        chosen = checked(one_kernel(graph, hardware), graph)
    except Unschedulable:
        return 0
    assert one_kernel(graph, hardware, tiles=chosen.tiling).simulate().kernels[0] == chosen
    loops = random.sample(list(chosen.tiling), len(chosen.tiling))
    tiles = {
        loop: random.randint(-(-chosen.tiling[loop] // 2), chosen.tiling[loop]) for loop in loops
    }
    try:
        program = one_kernel(graph, hardware, tiles=tiles)
    except ef.Error as error:
        assert any(words in str(error) for words in ("cannot lie outside", "need", "with banks"))
    else:
        checked(program, graph)
    return 1


@pytest.mark.parametrize("first_seed", [0, 30, 60])
def test_random_kernels_on_structured_machines(first_seed):
    assert sum(map(check_random_case, range(first_seed, first_seed + 30))) >= 20


@pytest.mark.parametrize("hardware", [NPU, SAURIA], ids=["npu", "sauria"])
@pytest.mark.parametrize("order", [*itertools.permutations(["h", "c_out", "c_in"])], ids="/".join)
def test_every_loop_order_of_a_conv(order, hardware, tmp_path):
    tiles = {loop: {"h": 2, "c_out": 4, "c_in": 2}[loop] for loop in order}
    program = one_kernel(CONV, hardware, tiles=tiles)
    report = checked(program, CONV)
    assert [item for item in report.tiling.items() if item[0] in tiles] == list(tiles.items())
    stores = sum(uop.kind == "STORE" for uop in program)
    assert stores == (4 if order[-1] == "c_in" else 4 * 3)
    program.save(tmp_path / "saved.uops")
    assert checked(ef.Program.load(tmp_path / "saved.uops"), CONV) == report


def test_partial_sums_move_at_their_own_width():
    hardware = NPU.with_values({"element_bytes": 1, "accumulator_bytes": 4})
    report = checked(one_kernel(MATMUL, hardware, tiles={"k": 35, "m": 20}), MATMUL)
    assert report.dram_bytes == 40 * 70 + 70 * 50 + 40 * 50 * (4 + 4 + 4 + 1)


@pytest.mark.parametrize("kind", ["LOAD y0", "STORE y0"])
def test_the_verifier_misses_no_spill(kind, tmp_path):
    one_kernel(MATMUL, NPU, tiles={"k": 35, "m": 10}).save(path := tmp_path / "saved.uops")
    lines = path.read_text().split("\n")
    moves = [number for number, line in enumerate(lines) if line.startswith(kind)]
    del lines[moves[-1] if kind == "LOAD y0" else moves[0]]
    path.write_text("\n".join(lines))
    with pytest.raises(ef.Error, match="lacks the chunk before"):
        ef.Program.load(path).verify()


def test_the_array_writes_only_to_the_accumulator_buffer():
    program = one_kernel(MATMUL, SAURIA)
    program.hardware = dataclasses.replace(
        SAURIA, sram=dataclasses.replace(SAURIA.sram, accumulator_share=0.1)
    )
    with pytest.raises(ef.Error, match="outside"):
        program.verify()


@pytest.mark.parametrize(
    ("tiles", "buffer"),
    [({"n": 8, "m": 128}, "input"), ({"m": 8, "n": 256}, "weight"), ({"k": 8}, "accumulator")],
)
def test_a_tiling_that_does_not_fit_names_the_buffer(tiles, buffer):
    with pytest.raises(ef.Error, match=f"tiling of 'y0'.*each half of the {buffer} buffer"):
        one_kernel(kernel_graph(ops.matmul, (256, 256), (256, 256)), SAURIA, tiles=tiles)


@pytest.mark.parametrize(
    ("tilings", "message"),
    [
        ({"nowhere": {}}, "kernel.*nowhere"),
        ({"y": {"q": 4}}, "loop.*'q'"),
        ({"y": {"m": 0}}, "tile of m is 0"),
        ({"y": {"m": 2.5}}, "tile of m is 2.5"),
        ({"y": [4]}, "expected tile sizes by loop"),
        ("y", "give tile sizes by kernel"),
        ({"y": {"k": 8, "m": 8}}, "k cannot lie outside m: partial sums"),
    ],
)
def test_a_bad_tiling_is_explained(tilings, message):
    graph = ef.Graph()
    graph.output("y", ops.tanh(graph.input("a", (32, 32)) @ graph.input("b", (32, 32))).named("y"))
    with pytest.raises(ef.Error, match=message):
        ef.optimize(graph).lower(tilings=tilings)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_one_kernel_of_a_model_takes_a_tiling(schedule):
    result = ef.optimize(ef.examples.load("mlp"), TILE32, keep=["h1", "h2"])
    tiles = {"n": 16, "m": 32, "k": 32}
    first, second, _ = result.simulate(schedule=schedule, tilings={"h2": tiles}).kernels
    assert list(second.tiling.items())[:3] == list(tiles.items()) and first.tiling != second.tiling


def test_the_command_shows_and_takes_tilings(capsys):
    command = ["simulate", "mlp", "--keep", "h1", "--tiling", "h1:k=64, n=32"]
    assert main([*command, "--kernels", "--check"]) == 0
    assert "m=128,k=64,n=32" in capsys.readouterr().out
    assert main([*command, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["simulation"]["kernels"][0]["tiling"]["n"] == 32
    assert main(["simulate", "mlp", "--tiling", "h1:n"]) == 2
    assert "as in --tiling" in capsys.readouterr().err
