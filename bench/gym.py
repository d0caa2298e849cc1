"""Run every extractor on a folder of e-graphs in extraction-gym's JSON format."""

import argparse
from pathlib import Path

from bench.common import publish, table
from eqsat_fusion.extract import Extraction, extract, read_gym

EXTRACTORS = ("tree", "greedy", "frontier", "ilp", "auto")
METHOD = """\
The e-graphs come from the data folder of extraction-gym, and were made by the authors of Tensat,
ROVER, Diospyros and FlexC. Each cell gives the cost, the proven gap if there is one, and the
seconds of one run with a limit of {limit:g} s; reading the file is not timed. A gap of 0 proves the
cost optimal."""


def cell(result: Extraction) -> str:
    gap = "" if result.gap is None else f", gap {result.gap:.2%}" if result.gap else ", gap 0"
    return f"{result.cost:.7g}{gap}, {result.seconds:.2f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gym", type=Path, required=True, metavar="FOLDER")
    parser.add_argument("--time-limit", type=float, default=10.0, metavar="S")
    options = parser.parse_args()
    paths = sorted(options.gym.rglob("*.json"))
    if not paths:
        raise SystemExit(f"no .json files in {options.gym}")
    rows = []
    for path in paths:
        problem = read_gym(path)
        cells = [cell(extract(problem, name, options.time_limit)) for name in EXTRACTORS]
        rows.append([path.stem, f"{len(problem.nodes):,}", *cells])
    results = table(["e-graph", "nodes", *EXTRACTORS], rows)
    method = METHOD.format(limit=options.time_limit)
    publish("gym", f"## Extraction on other e-graphs\n\n{method}\n\n{results}")


if __name__ == "__main__":
    main()
