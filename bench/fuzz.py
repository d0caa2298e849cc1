"""Runs seeded random models through `to_onnx`, `run` and the simulator, against ONNX Runtime."""

import argparse
import gc
from pathlib import Path

from bench.common import publish, table
from tests.differential import Case, faults

BLOCK = 250  # seeds, among which those of one opset make a batch
KERNELS_EVERY = 23  # shares no factor with the periods at which `faults` varies its options
METHOD = f"""## Differential fuzzing

Random graphs (`tests/fuzzer.py`) with broadcasts, shared values, odd and empty shapes, mixed dtypes
and control flow are optimized and exported, about thirty side by side in one model. A third have
symbolic sizes, and one in {KERNELS_EVERY} also goes through `run` and the simulator. The test suite
takes 200 through all of these, one at a time. The oracle is ONNX Runtime with its optimisations
off; the tolerances are those of `--check`, but at least 1e-5."""


def _passes(batch: list[Case]) -> bool:
    try:
        found = faults(*batch, kernels=batch[0].seed % KERNELS_EVERY == 0)
    except Exception as error:
        found = {"optimize": f"{type(error).__name__}: {error}"}
    for stage, fault in found.items():
        print(f"seeds {[case.seed for case in batch]}, {stage}: {fault[:300]}", flush=True)
    return not found


def _passing(seeds: range) -> list[int]:
    batches: dict[int, list[Case]] = {}
    for case in map(Case, seeds):
        batches.setdefault(case.opset, []).append(case)
    return [case.seed for batch in batches.values() if _passes(batch) for case in batch]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=20_000, help="how many graphs")
    parser.add_argument("--journal", type=Path, help="lists the seeds that passed, to skip them")
    parser.add_argument("--no-publish", action="store_true", help="only print the faults")
    options = parser.parse_args()
    seeds, journal = range(options.first, options.first + options.count), options.journal
    passed = set(map(int, journal.read_text().split())) if journal and journal.exists() else set()
    gc.freeze()  # or each collection walks all that was imported
    for block in (seeds[start : start + BLOCK] for start in range(0, len(seeds), BLOCK)):
        if passed.issuperset(block):
            continue
        clean = _passing(block)
        passed.update(clean)
        if journal:
            with journal.open("a") as file:
                print(*clean, file=file)
    failed = len(set(seeds) - passed)
    if not options.no_publish:
        row = [f"{seeds[0]:,} to {seeds[-1]:,}", f"{len(seeds):,}", failed]
        publish(
            "fuzz", f"{METHOD}\n\n{table(['seeds', 'graphs', 'in a batch that failed'], [row])}"
        )
    raise SystemExit(1 if failed else 0)


if __name__ == "__main__":
    main()
