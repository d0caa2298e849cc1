"""Runs seeded random models through `to_onnx`, `run` and the simulator, against ONNX Runtime."""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

from bench.common import publish, table
from tests.differential import Case, faults

BLOCK = 100  # seeds to a process
METHOD = """## Differential fuzzing

Random graphs (`tests/fuzzer.py`) at opsets 7 to 23 have broadcasts, shared values, odd and empty
shapes, mixed dtypes, half precision, quantised groups, guarded Logs and roots, and bodies that
share weights. Each goes through `run`, the simulator and the default export, and a second export
with symbolic sizes or with other options. The oracle is ONNX Runtime with its optimisations off.
A default export must also be right under OpenVINO, and under ONNX Runtime with its optimisations
on, wherever the input is; it may not grow, nor move a product from integers to floating point.
The test suite takes the first 100."""


def _is_clean(seed: int, may_crash: bool) -> bool:
    try:
        found = faults(Case(seed, may_crash))
    except Exception as error:
        found = {"optimize": f"{type(error).__name__}: {error}"}
    for stage, fault in found.items():
        print(f"seed {seed}, {stage}: {fault[:300]}", flush=True)
    return not found


def _clean_ones(seeds: list[int]) -> list[int]:
    """After a crash, the runtimes run apart, to tell a crash on the input from one on an export."""
    clean, remaining, may_crash = [], list(seeds), False
    while remaining:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            try:
                while remaining:
                    if pool.submit(_is_clean, remaining[0], may_crash).result():
                        clean.append(remaining[0])
                    remaining, may_crash = remaining[1:], False
            except BrokenProcessPool:
                if may_crash:
                    print(f"seed {remaining.pop(0)}: the process crashed", flush=True)
                may_crash = not may_crash
    return clean


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=10_000, help="how many graphs")
    parser.add_argument("--journal", type=Path, help="lists the seeds that passed, to skip them")
    parser.add_argument("--no-publish", action="store_true", help="only print the faults")
    options = parser.parse_args()
    seeds, journal = range(options.first, options.first + options.count), options.journal
    passed = set(map(int, journal.read_text().split())) if journal and journal.exists() else set()
    owed = [seed for seed in seeds if seed not in passed]
    for start in range(0, len(owed), BLOCK):
        clean = _clean_ones(owed[start : start + BLOCK])
        passed.update(clean)
        if journal:
            with journal.open("a") as file:
                print(*clean, file=file)
    failed = len(set(seeds) - passed)
    if not options.no_publish:
        row = [f"{seeds[0]:,} to {seeds[-1]:,}", f"{len(seeds):,}", failed]
        publish("fuzz", f"{METHOD}\n\n{table(['seeds', 'graphs', 'failed'], [row])}")
    raise SystemExit(1 if failed else 0)


if __name__ == "__main__":
    main()
