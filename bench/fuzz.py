"""Runs seeded random models through `to_onnx`, `run` and the simulator, against ONNX Runtime."""

import argparse
import gc
from pathlib import Path

from bench.common import publish, table
from tests.differential import faults

BLOCK = 100
KERNELS_EVERY = 7  # shares no factor with the periods at which `faults` varies its options
METHOD = f"""## Differential fuzzing

Random models (`tests/fuzzer.py`) with broadcasts, shared values, odd and empty shapes, mixed dtypes
and control flow are optimized and exported, and a third of them again with symbolic sizes. One in
{KERNELS_EVERY} also goes through `run` and the simulator, as do all 200 of the test suite. The
oracle is ONNX Runtime with its optimisations off."""


def _fails(seed: int) -> bool:
    try:
        found = faults(seed, kernels=seed % KERNELS_EVERY == 0)
    except Exception as error:
        found = {"optimize": f"{type(error).__name__}: {error}"}
    for stage, fault in found.items():
        print(f"seed {seed}, {stage}: {fault[:300]}", flush=True)
    return bool(found)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=20_000, help="how many models")
    parser.add_argument("--journal", type=Path, help="lists the seeds that passed, to skip them")
    parser.add_argument("--no-publish", action="store_true", help="only print the faults")
    options = parser.parse_args()
    seeds, journal = range(options.first, options.first + options.count), options.journal
    passed = set(map(int, journal.read_text().split())) if journal and journal.exists() else set()
    waiting = [seed for seed in seeds if seed not in passed]
    gc.freeze()  # or each collection walks all that was imported
    for start in range(0, len(waiting), BLOCK):
        clean = [seed for seed in waiting[start : start + BLOCK] if not _fails(seed)]
        passed.update(clean)
        if journal:
            with journal.open("a") as file:
                print(*clean, file=file)
    failed = len(set(seeds) - passed)
    if not options.no_publish:
        row = [f"{seeds[0]:,} to {seeds[-1]:,}", f"{len(seeds):,}", failed]
        publish("fuzz", f"{METHOD}\n\n{table(['seeds', 'models', 'failed'], [row])}")
    raise SystemExit(1 if failed else 0)


if __name__ == "__main__":
    main()
