"""A 200-point sweep of a real model: in local processes, killed and resumed, and on Dask."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from distributed import LocalCluster

import eqsat_fusion as ef
from bench.common import parser, publish, table

WORKERS = 2
SPEC = """
models = [{model}]
extractors = ["tree", "greedy", "frontier", "auto"]
time_limit = 60
rule_sets = {{ default = {{}}, exact = {{ math = "exact" }} }}
vary.sram.bytes = [65536, 131072, 262144, 524288, 1048576]
vary.dram.bytes_per_cycle = [8, 16, 32, 64, 128]
"""
COMMAND = [sys.executable, "-c", "import sys, eqsat_fusion.cli as c; sys.exit(c.main())", "sweep"]


def start(spec: Path, name: str, *options: str) -> subprocess.Popen[str]:
    command = [*COMMAND, spec, "-o", spec.parent / name, "--json", f"--workers={WORKERS}", *options]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True)


def finish(process: subprocess.Popen[str]) -> dict:
    return json.loads(process.communicate()[0])


def await_points(process: subprocess.Popen[str], journal: Path, count: int) -> None:
    while not journal.exists() or journal.read_text().count("\n") < count:
        if process.poll() is not None:
            raise SystemExit("the sweep ended before it could be disturbed")
        time.sleep(0.02)


def disturbed(spec: Path) -> tuple[int, dict]:
    """Kill a worker, press Ctrl-C, and resume: the rows that the first run left, and the second."""
    process, journal = start(spec, "disturbed"), spec.parent / "disturbed" / "points.jsonl"
    await_points(process, journal, 40)
    max(psutil.Process(process.pid).children(), key=lambda child: child.cpu_times().user).kill()
    await_points(process, journal, 120)
    os.killpg(process.pid, signal.SIGINT)
    process.communicate()
    return len(ef.SweepTable.load(journal.parent)), finish(start(spec, "disturbed"))


def same_rows(one: dict, other: dict) -> int:
    return sum(
        all(value == b[column] for column, value in a.items() if not column.endswith("_seconds"))
        for a, b in zip(one["rows"], other["rows"], strict=True)
    )


def main() -> None:
    options = parser(__doc__).parse_args()
    name = (options.only or ["minilm"])[0]
    with tempfile.TemporaryDirectory() as scratch:
        spec = Path(scratch, "sweep.toml")
        model = options.models.absolute() / f"{name}.onnx"
        spec.write_text(SPEC.format(model=json.dumps(str(model))))
        before = os.times()
        local = finish(start(spec, "local"))
        after = os.times()
        kept, resumed = disturbed(spec)
        with LocalCluster(
            n_workers=WORKERS, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
        ) as cluster:
            started = time.perf_counter()
            dask = finish(start(spec, "dask", "--scheduler", cluster.scheduler_address))
            dask_seconds = time.perf_counter() - started
    seconds = after.elapsed - before.elapsed
    cpu = sum(after[2:4]) - sum(before[2:4])
    rows = [
        (label, run["computed"], run["saturations"], run["failed"], same, timing)
        for label, run, same, timing in (
            ("two local processes", local, "", f"{seconds:.0f} s, {cpu / seconds:.2f} cores busy"),
            (f"resumed after {kept} points", resumed, same_rows(local, resumed), ""),
            ("Dask, two workers", dask, same_rows(local, dask), f"{dask_seconds:.0f} s"),
        )
    ]
    header = "run", "points run", "saturations", "failed rows", "rows equal to the first's", "time"
    publish(
        "sweep",
        f"## Sweeps\n\n{name} under 2 rule sets × 5 SRAM sizes × 5 bandwidths × 4 extractors. "
        "The second run had one worker killed and was then stopped by Ctrl-C; the killed point "
        "stays a failed row. Rows are compared on every column but the seconds.\n\n"
        + table(header, rows),
    )


if __name__ == "__main__":
    main()
