"""Reports, the trace, and the `simulate` command that prints and writes them."""

import itertools
import json

import pytest

import eqsat_fusion as ef
from eqsat_fusion.cli import main
from eqsat_fusion.targets.npu.schedule.schedules import lower
from eqsat_fusion.targets.npu.sim import machine
from eqsat_fusion.targets.npu.target import Accelerator
from tests.accelerator.plans import TILE32, mlp_plan
from tests.accelerator.test_listing import WITH_HOST_OPS
from tests.checks import parsed


@pytest.fixture(scope="module")
def program():
    return lower(mlp_plan(), Accelerator(TILE32))


def test_kernels_add_up(program):
    simulation = program.simulate()
    kernels, total = simulation.kernels, simulation.total
    assert [kernel.name for kernel in kernels] == ["h1", "h2", "y"]
    ends = list(itertools.accumulate(kernel.cycles for kernel in kernels))
    assert [kernel.start for kernel in kernels] + [simulation.cycles] == [0, *ends]
    assert (total.macs, total.uops, total.launches) == (3 * 128**3, len(program), 3)
    assert simulation.utilization == total.macs / 1024 / simulation.cycles
    assert simulation.seconds == simulation.cycles / 1e9
    assert simulation.outputs is None


def test_every_cycle_is_busy_or_has_a_cause(program):
    simulation = program.simulate()
    for report in (*simulation.kernels, simulation.total):
        assert report.busy["matrix"] + sum(report.stalls.values()) == report.cycles
        assert report.roofline_cycles == report.dram_bytes / 32 < report.cycles


def test_occupancy_stays_within_the_peak(program):
    simulation = program.simulate()
    cycles, live = simulation.sram_occupancy()
    assert (cycles[-1], live[-1]) == (simulation.cycles, 0)
    assert simulation.peak_sram_bytes / 2 < live.max() <= simulation.peak_sram_bytes


def test_host_ops_are_listed_apart():
    result = ef.optimize(parsed(WITH_HOST_OPS))
    simulation = result.simulate()
    hosted = {kernel.ops: kernel for kernel in simulation.kernels if kernel.on_host}
    assert hosted.keys() == {("CumSum",), ("If",)}
    assert hosted["CumSum",].stalls == {"host": 500 + 100 + -(-(2 * 128 + 8) // 32)}
    assert simulation.dram_bytes == result.cost.dram_bytes
    assert simulation.launches == result.cost.launches
    text = str(simulation)
    assert text.index("Exp") < text.index("on the host") < text.index("CumSum")


def test_the_trace(program, tmp_path):
    simulation = program.simulate()
    simulation.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    names = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    tracks = {name: [] for name in names.values()}
    for event in events:
        if event["ph"] == "X":
            start = round(event["ts"] * 1000)
            tracks[names[event["tid"]]].append((start, start + round(event["dur"] * 1000)))
    assert list(tracks) == ["kernels", "load", "matrix", "vector", "store", "host"]
    assert sum(map(len, tracks.values())) == 3 + len(program)
    busy = {name: sum(end - start for start, end in spans) for name, spans in tracks.items()}
    assert busy == {"kernels": simulation.cycles, "vector": 0, "host": 0} | simulation.total.busy
    for spans in tracks.values():
        assert all(first[1] <= second[0] for first, second in itertools.pairwise(spans))


def test_the_command(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = "simulate mlp --hardware gemmini --schedule resident --check --uops u --trace t"
    assert main([*command.split(), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["check"]["ok"] and report["simulation"]["schedule"] == "resident"
    assert {path.name for path in tmp_path.iterdir()} == {"u", "u.weights", "t"}
    assert main(["simulate", "u"]) == 0
    out = capsys.readouterr().out
    assert "on gemmini, resident schedule" in out and f"{report['simulation']['cycles']:,}" in out


def test_wrong_values_fail_the_check(capsys, monkeypatch):
    execute = machine.execute
    monkeypatch.setattr(machine, "execute", lambda uops, *rest: execute(list(uops)[1:], *rest))
    assert main(["simulate", "mlp", "--check"]) == 1
    assert "check failed" in capsys.readouterr().out.lower()


def test_a_trace_that_cannot_be_written(capsys, tmp_path):
    assert main(["simulate", "mlp", "--trace", str(tmp_path / "absent" / "t.json")]) == 2
    assert "absent" in capsys.readouterr().err
