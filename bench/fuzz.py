"""Runs seeded random models through `to_onnx`, `run` and the simulator, against ONNX Runtime."""

import argparse

from bench.common import publish, table
from tests.differential import faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=20_000, help="how many models")
    parser.add_argument("--no-publish", action="store_true", help="only print the faults")
    options = parser.parse_args()
    failed = 0
    for seed in range(options.first, options.first + options.count):
        try:
            found = faults(seed)
        except Exception as error:
            found = {"optimize": f"{type(error).__name__}: {error}"}
        failed += bool(found)
        for stage, fault in found.items():
            print(f"seed {seed}, {stage}: {fault[:300]}", flush=True)
        if (seed + 1) % 1000 == 0:
            print(f"up to seed {seed}: {failed} failed", flush=True)
    if not options.no_publish:
        row = [f"{options.first:,} to {seed:,}", f"{options.count:,}", failed]
        publish(
            "fuzz",
            f"""## Differential fuzzing

Random models (`tests/fuzzer.py`) with broadcasts, shared values, odd and empty shapes, mixed dtypes
and control flow go through `to_onnx`, `run` and the simulator. A third are also exported with
symbolic sizes. The oracle is ONNX Runtime with its optimisations off.

{table(["seeds", "models", "failed"], [row])}""",
        )
    raise SystemExit(1 if failed else 0)


if __name__ == "__main__":
    main()
