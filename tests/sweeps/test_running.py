import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import eqsat_fusion as ef
from eqsat_fusion.sweeps.transport import pack, unpack
from tests.sweeps.helpers import FATAL_CLOCK, fatal_hardware, without_times

TRAPS = Path(__file__).parent.parent / "traps"
GRID = {
    "models": "matmul_relu",
    "extractors": ["tree", "greedy", "frontier", "auto"],
    "rule_sets": {"all": {}, "unfused": {"without": ["post-op"]}},
    "vary": {
        "sram.bytes": [1 << power for power in range(15, 20)],
        "dram.bytes_per_cycle": [4, 8, 16, 32, 64],
    },
    "progress": False,
}


@pytest.fixture(scope="module")
def table():
    return ef.sweep(**GRID, workers=2)


def test_each_row_is_what_optimize_gives_from_one_saturation_a_rule_set(table):
    assert (len(table), table.failed, table.saturations) == (200, [], 2)
    for row in table.rows[::37]:
        values = {key: row[key] for key in GRID["vary"]}
        result = ef.optimize(
            ef.examples.load("matmul_relu"),
            ef.Hardware.load("npu").with_values(values),
            extractor=row["extractor"],
            without=row["without"],
        )
        assert (row["cycles"], row["dram_bytes"]) == (result.cost.cycles, result.cost.dram_bytes)
        assert row["launches"] == {"all": 1, "unfused": 2}[row["rule_set"]]


def test_a_dask_cluster_gives_the_same_table_and_outlives_a_fatal_point(table):
    import dask
    from distributed import LocalCluster

    with (
        dask.config.set({"distributed.scheduler.allowed-failures": 0}),
        LocalCluster(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
        ) as cluster,
        cluster.get_client() as client,
    ):
        address = cluster.scheduler_address
        assert without_times(ef.sweep(**GRID, scheduler=address)) == without_times(table)
        executed = client.run(lambda dask_worker: dask_worker.state.executed_count)
        assert len(executed) == 2 and min(executed.values()) > 0 and sum(executed.values()) == 200
        vary = {"clock_mhz": [FATAL_CLOCK]}
        (row,) = ef.sweep("mlp", hardware=fatal_hardware(), vary=vary, scheduler=address)
        assert "was killed" in row["error"]


def test_failed_and_killed_points_are_rows_and_run_again_only_on_request(tmp_path):
    (tmp_path / "broken.onnx").write_bytes(b"\xff not a model")
    arguments = {
        "models": ["mlp", tmp_path / "broken.onnx"],
        "vary": {"clock_mhz": [1, FATAL_CLOCK, 20, 30]},
        "out": tmp_path / "out",
        "workers": 2,
    }
    table = ef.sweep(**arguments, hardware=fatal_hardware())
    assert [row["status"] for row in table] == ["ok", "failed", "ok", "ok", *["failed"] * 4]
    assert "was killed" in table.rows[1]["error"] and table.rows[1]["cycles"] is None
    assert "broken.onnx" in table.rows[-1]["error"]
    assert ef.sweep(**arguments).rows == table.rows
    retried = ef.sweep(**arguments, retry_failed=True)
    assert (retried.computed, len(retried.failed)) == (5, 4)
    assert retried.rows[0] == table.rows[0]


def test_a_killed_saturation_gets_a_second_try(tmp_path):
    class FatalOnce(ef.Graph):
        def __setstate__(self, state):
            if not (tmp_path / "killed").exists():
                (tmp_path / "killed").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            vars(self).update(state)

    graph = FatalOnce()
    graph.output("y", -graph.input("x", (4, 4)))
    table = ef.sweep(graph, workers=1)
    assert (tmp_path / "killed").exists() and (len(table), table.failed) == (1, [])


def test_only_points_whose_content_changed_run_again(tmp_path):
    def model(width):
        graph = ef.Graph("m")
        graph.output("y", ef.ops.relu(graph.input("x", (64, width)) + 1))
        return graph

    def run(width, sizes):
        vary = {"sram.bytes": sizes}
        return ef.sweep(model(width), vary=vary, out=tmp_path, workers=1, simulate=True)

    first = run(64, [4096, 8192])
    assert first.rows[0]["simulated_cycles"] == pytest.approx(first.rows[0]["cycles"], rel=0.3)
    with (tmp_path / "points.jsonl").open("a") as journal:
        journal.write('\n{"format": 1, "key": "cut short by a cra')
    wider = run(64, [2048, 8192])
    assert (wider.computed, wider.rows[1]) == (1, first.rows[1])
    assert run(64, [2048]).computed == 0
    assert run(128, [8192]).rows[0]["dram_bytes"] == 2 * first.rows[1]["dram_bytes"]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_sweep_resumes_with_nothing_lost_or_redone(stop, tmp_path, cache):
    (tmp_path / "sweep.toml").write_text(
        f'models = "mlp"\n[vary]\ndram.latency_cycles = {list(range(30))}\n'
    )
    arguments = ["sweep", str(tmp_path / "sweep.toml"), "-o", str(tmp_path), "--workers", "2"]
    journal = tmp_path / "points.jsonl"
    # A shell's background jobs ignore Ctrl-C, and pass that on to their children.
    code = (
        "import signal, sys, eqsat_fusion.cli; "
        "signal.signal(signal.SIGINT, signal.default_int_handler); "
        "sys.exit(eqsat_fusion.cli.main())"
    )
    command = [sys.executable, "-c", code, *arguments]
    with subprocess.Popen(command, stderr=subprocess.PIPE, start_new_session=True) as process:
        while not journal.exists() or journal.read_text().count("\n") < 3:
            assert process.poll() is None
            time.sleep(0.01)
        workers = psutil.Process(process.pid).children()
        # A terminal sends Ctrl-C to the whole group.
        (os.killpg if stop == signal.SIGINT else os.kill)(process.pid, stop)
        # The pipe closes only when every worker has gone too.
        _, errors = process.communicate(timeout=60)
    assert len(workers) >= 2
    before = journal.read_text()
    done = before.count("\n")
    assert 3 <= done < 30
    if stop == signal.SIGINT:
        assert process.returncode == 130 and b"Traceback" not in errors
        assert len(ef.SweepTable.load(tmp_path)) == done

    # Not in this process: the ops that other tests have defined are part of a point's key.
    resumed = json.loads(subprocess.check_output([*command, "--json"]))
    assert (resumed["points"], resumed["failed"]) == (30, 0)
    assert (resumed["computed"], resumed["saturations"]) == (30 - done, 0)
    assert journal.read_text().startswith(before) and journal.read_text().count("\n") == 30
    assert list(cache.iterdir()) == []
    assert {"results.csv", "extraction.png", "hardware.png"} <= set(os.listdir(tmp_path))


@pytest.mark.parametrize("path", sorted(TRAPS.glob("*.onnxtxt"))[::4], ids=lambda path: path.stem)
def test_a_worker_extracts_the_same_plan(path):
    saturated = ef.saturate(path)
    there, here = unpack(pack(saturated)).extract(), saturated.extract()
    assert [(k.ops, k.cost) for k in there.kernels] == [(k.ops, k.cost) for k in here.kernels]


def test_weights_are_not_sent():
    assert len(pack(ef.saturate(ef.examples.load("expensive_producer")))) < 20_000
