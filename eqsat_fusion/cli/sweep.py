"""`eqsat-fusion sweep`: run the grid of a TOML file, or resume it."""

import argparse
import json
import sys
from collections import Counter
from pathlib import Path

from eqsat_fusion.errors import Error
from eqsat_fusion.sweeps.fronts import varied
from eqsat_fusion.sweeps.run import file_points, run_points, save_plot
from eqsat_fusion.sweeps.table import CSV_NAME

ERRORS_SHOWN = 3


def register(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "run a grid of models, rule sets, hardware values and extractors, or resume it"
    parser = subparsers.add_parser("sweep", help=summary, description=summary)
    add = parser.add_argument
    add("spec", metavar="SWEEP.toml")
    add("-o", "--output", required=True, type=Path, metavar="DIR", help="for the table and plots")
    add("--workers", type=int, metavar="N", help="local processes; default: one a core")
    add("--scheduler", metavar="ADDRESS", help="run the points on this Dask cluster")
    add("--retry-failed", action="store_true", help="run the points that failed before again")
    add("--pareto", nargs=2, metavar=("X", "Y"), help="print and plot the front of these columns")
    add("--json", action="store_true", help="print one JSON object, with the rows")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    points, folder = file_points(arguments.spec, {}), arguments.output
    try:
        table = run_points(
            points, folder, arguments.workers, arguments.scheduler, arguments.retry_failed, True
        )
    except KeyboardInterrupt:
        print(f"finished points are in {folder}; the same command resumes", file=sys.stderr)
        raise
    errors = Counter(row["error"] for row in table.failed).most_common(ERRORS_SHOWN)
    if len(table.failed) == len(table):
        raise Error(f"every point failed: {errors[0][0]} (after a fix, add --retry-failed)")
    front = table.pareto(*arguments.pareto) if arguments.pareto else None
    if front is not None:
        save_plot(table.plot(*arguments.pareto), folder / "pareto.png")
    if arguments.json:
        counts = {"points": len(table), "failed": len(table.failed), "computed": table.computed}
        work = {"saturations": table.saturations, "csv": str(folder / CSV_NAME)}
        print(json.dumps({**counts, **work, "rows": table.rows, "pareto": front}))
        return 0
    print(f"{table}; this run: {table.computed:,} points, {table.saturations:,} saturations")
    for message, count in errors:
        print(f"{count:,} failed: {message}")
    for row in front or ():
        names = dict.fromkeys(["model", *varied(table.rows), *arguments.pareto])
        print("on the front:", ", ".join(f"{name} {row[name]}" for name in names))
    files = f"{CSV_NAME}, {'pareto.png, ' if front is not None else ''}extraction.png"
    print(f"wrote {files} and hardware.png in {folder}")
    return 0
