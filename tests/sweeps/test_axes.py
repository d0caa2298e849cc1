"""Schedules, objectives, sizes and a user's own functions as axes, and fronts over any columns."""

import json

import pytest

import eqsat_fusion as ef
from eqsat_fusion.cli import main

QUIET = {"workers": 1, "progress": False}


def sized():
    graph = ef.Graph("sized")
    graph.output("y", ef.ops.relu(graph.input("x", ("rows", 64)) @ graph.weight("w", (64, 64))))
    return graph


def test_each_row_is_what_optimize_gives(tmp_path):
    def by_launches(kernel):
        return kernel.cost.launches

    def cheapest(problem):
        return ef.extract.extract(problem, "greedy").choices

    graph = ef.examples.load("encoder")
    table = ef.sweep(
        [graph],
        extractors=[cheapest],
        cost=[None, by_launches],
        schedule=["best", "resident"],
        vary={"objective": ["dram_bytes"]},
        out=tmp_path,
        **QUIET,
    )
    assert ef.SweepTable.load(tmp_path).rows == table.rows
    assert [row["cost"] for row in table] == [None, "by_launches"] * 2
    saturated = ef.saturate(graph)
    for row in table:
        cost = row["cost"] and by_launches
        result = saturated.extract(extractor=cheapest, cost=cost, objective="dram_bytes")
        simulation = result.simulate(schedule=row["schedule"])
        assert (row["extractor"], row["simulated_cycles"]) == ("cheapest", simulation.cycles)
        assert row["latency_ms"] == pytest.approx(simulation.cycles / 1e6)
    assert table.rows[2]["simulated_dram_bytes"] < table.rows[0]["simulated_dram_bytes"]


def test_a_changed_function_is_run_again(tmp_path):
    def computed(weight):
        def cost(kernel):
            return kernel.cost.cycles + weight * kernel.cost.dram_bytes

        return ef.sweep([sized()], cost=cost, out=tmp_path, **QUIET).computed

    assert [computed(1), computed(1), computed(2)] == [1, 0, 1]


@pytest.fixture(scope="module")
def table():
    vary = {"dims": {"rows": [64, 512]}, "array.rows": [8, 32], "sram.bytes": [1 << 16, 1 << 22]}
    return ef.sweep([sized(), "gelu"], vary=vary, **QUIET)


def test_a_dimension_is_varied_where_a_model_has_it(table):
    assert [row["dims.rows"] for row in table] == [64] * 4 + [512] * 4 + [None] * 4
    assert (
        table.rows[4]["cycles"]
        == ef.optimize(
            sized(),
            ef.Hardware.load("npu").with_values({"array.rows": 8, "sram.bytes": 1 << 16}),
            {"rows": 512},
        ).cost.cycles
    )


def test_a_front_over_any_columns(table):
    def beats(one, other):
        pairs = [(one[name], other[name]) for name in ("area_mm2", "latency_ms")]
        is_rival = (one["model"], one["dims"]) == (other["model"], other["dims"])
        return is_rival and all(a <= b for a, b in pairs) and any(a < b for a, b in pairs)

    front = table.pareto("area_mm2", "latency_ms")
    assert sorted(map(id, front)) == sorted(
        id(r) for r in table if not any(beats(o, r) for o in table)
    )
    assert 3 < len(front) < len(table)
    assert {row["sram.bytes"] for row in table.pareto(maximize=["area_mm2"])} == {1 << 22}
    panels = table.plot("area_mm2", "latency_ms").axes
    assert [axes.get_title("left") for axes in panels] == [
        "sized, rows=64",
        "sized, rows=512",
        "gelu",
    ]
    assert panels[0].get_legend().get_texts()[0].get_text().startswith("1: 8, 64 KiB")


@pytest.mark.parametrize(
    ("column", "cause"),
    [("area", "unknown column 'area'"), ("energy_pj", "needs simulate"), ("model", "of numbers")],
)
def test_a_bad_column(table, column, cause):
    with pytest.raises(ef.Error, match=cause):
        table.pareto(column, "cycles")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"schedule": "fast"}, "unknown schedule"),
        ({"schedule": "resident", "simulate": False}, "only in a simulation"),
        ({"objective": ["area"]}, "unknown objective"),
        ({"objective": "energy", "vary": {"objective": ["cycles"]}}, "give it once"),
        ({"vary": {"dims.row": [1]}}, "unknown dimension 'row'"),
        ({"vary": {"dims.rows": [1.5]}}, "dims.rows"),
        ({"cost": [lambda k: 1, lambda k: 2]}, "one name"),
    ],
)
def test_a_bad_axis_stops_the_sweep_before_it_starts(arguments, cause):
    with pytest.raises(ef.Error, match=cause):
        ef.sweep([sized()], **arguments)


def test_the_command_prints_and_plots_a_front(tmp_path, capsys):
    spec = tmp_path / "sweep.toml"
    spec.write_text('models = ["gelu"]\nschedule = "resident"\n[vary]\nvector.lanes = [8, 64]\n')
    flags = ["-o", str(tmp_path), "--workers", "1", "--json", "--pareto", "area_mm2", "latency_ms"]
    assert main(["sweep", str(spec), *flags]) == 0
    assert [row["vector.lanes"] for row in json.loads(capsys.readouterr().out)["pareto"]] == [8, 64]
    assert (tmp_path / "pareto.png").stat().st_size
