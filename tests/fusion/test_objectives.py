"""An objective, or a cost function, decides both the kernels and their tilings."""

import json
import math

import pytest

import eqsat_fusion as ef
from eqsat_fusion.cli import main
from tests.accelerator.plans import NPU, TILE32, kernel_graph

FIELDS = {"cycles": "cycles", "dram_bytes": "dram_bytes", "energy": "energy_pj"}


@pytest.fixture(scope="module")
def product():
    """Too large for the SRAM, so that its fastest tiling re-reads more than it must."""
    return ef.saturate(kernel_graph(lambda a, b: a @ b, (1024, 1024), (1024, 1024)))


def test_each_objective_wins_in_its_own_terms(product):
    results = {name: product.extract(objective=name) for name in FIELDS}
    for name, field in FIELDS.items():
        least = min(getattr(result.cost, field) for result in results.values())
        assert getattr(results[name].cost, field) == least
        assert results[name].baseline == results[name].cost  # one op, under the same scheduler
    fastest, lightest = (results[name].simulate() for name in ("cycles", "dram_bytes"))
    assert lightest.dram_bytes < 0.9 * fastest.dram_bytes
    assert lightest.cycles > fastest.cycles
    assert results["energy"].simulate().total.energy_pj < fastest.total.energy_pj


def test_bytes_are_saved_by_recomputing():
    saturated = ef.saturate(ef.examples.load("expensive_producer"))
    fastest, lightest = (saturated.extract(objective=name) for name in ("cycles", "dram_bytes"))
    assert lightest.cost.dram_bytes < fastest.cost.dram_bytes
    assert [k.ops for k in lightest.kernels] != [k.ops for k in fastest.kernels]


@pytest.mark.parametrize("schedule", ["best", "naive", "resident"])
@pytest.mark.parametrize("objective", FIELDS)
@pytest.mark.parametrize("example", ["mlp", "conv_pointwise", "attention"])
def test_predictions_hold(example, objective, schedule):
    result = ef.optimize(ef.examples.load(example), TILE32, objective=objective)
    program = result.lower(schedule)
    program.verify()
    total = program.simulate().total
    assert total.predicted.dram_bytes == total.dram_bytes
    assert total.predicted.energy_pj == pytest.approx(total.energy_pj, 0.02)
    assert schedule != "best" or total.predicted == result.cost
    if schedule == "resident":
        field = FIELDS[objective]
        assert getattr(total, field) <= getattr(result.simulate().total, field)


def test_a_cost_function_chooses_among_tilings(product):
    fastest, lightest = (product.extract(objective=o).cost for o in ("cycles", "dram_bytes"))
    assert product.extract(cost=lambda kernel: kernel.cost.dram_bytes).cost == lightest
    budget = (fastest.dram_bytes + lightest.dram_bytes) / 2
    result = product.extract(
        cost=lambda k: k.cost.cycles if k.cost.dram_bytes <= budget else math.inf
    )
    assert lightest.dram_bytes < result.simulate().dram_bytes == result.cost.dram_bytes <= budget
    assert fastest.cycles < result.cost.cycles < lightest.cycles


def test_equal_kernels_may_get_unlike_tilings():
    graph = kernel_graph(lambda a, b, c: (a @ b, a @ c), *[(1024, 1024)] * 3)
    result = ef.optimize(
        graph, cost=lambda k: k.cost.dram_bytes if "x1" in k.inputs else k.cost.cycles
    )
    predicted = [kernel.cost.dram_bytes for kernel in result.kernels]
    assert len(set(predicted)) == 2
    assert [kernel.dram_bytes for kernel in result.simulate().kernels] == predicted


def test_a_cost_function_sees_shapes_macs_and_energy():
    graph = kernel_graph(lambda x, w: ef.ops.relu(ef.ops.conv(x, w)), (1, 8, 10, 10), (4, 8, 3, 3))
    seen = {}
    ef.optimize(graph, cost=lambda kernel: len(seen.setdefault(kernel.ops, kernel).ops))
    fused, macs = seen["Conv", "Relu"], 4 * 8 * 8 * 8 * 9
    assert fused.input_shapes == ((1, 8, 10, 10), (4, 8, 3, 3))
    assert fused.output_shapes == ((1, 4, 8, 8),)
    assert (fused.macs, seen["Relu",].macs) == (macs, 0)
    assert fused.cost.energy_pj > 4.6 * macs + 160 * fused.cost.dram_bytes


def test_thrift_loads_and_does_nothing(product):
    costs = {product.extract(NPU.with_values({"dram.thrift": x})).cost for x in (0, 0.5, 100)}
    assert costs == {product.extract().cost}


def test_the_flag(capsys):
    assert main(["optimize", "mlp", "--objective", "energy", "--json"]) == 0
    data = json.loads(capsys.readouterr().out)
    assert data["objective"] == "energy"
    assert data["cost"]["energy_pj"] < data["baseline"]["energy_pj"]


@pytest.mark.parametrize("objective", ["bytes", None, ["cycles"]])
def test_an_unknown_objective(objective):
    with pytest.raises(ef.Error, match=r"objective.*dram_bytes"):
        ef.optimize(ef.examples.load("mlp"), objective=objective)
