"""Compiles seeded random models and random single kernels, and checks them with ONNX Runtime."""

import argparse

import eqsat_fusion as ef
from bench.common import publish, table
from tests.cpu.plans import assert_native, one_kernel
from tests.cpu.random_kernels import random_kernel
from tests.fuzzer import random_model

KINDS = {
    "models": (random_model, lambda model: ef.optimize(model, hardware="cpu").plan),
    "kernels": (random_kernel, one_kernel),
}
METHOD = """## Fuzzing native code

The models of `tests/fuzzer.py` are optimized and compiled. The graphs of
`tests/cpu/random_kernels.py` are compiled whole as one kernel, whether or not a rule would fuse
them. Both run on one to three threads. The oracle is ONNX Runtime with its optimisations off."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=250, help="how many of each kind")
    parser.add_argument("--no-publish", action="store_true", help="only print the faults")
    options = parser.parse_args()
    seeds, failed = range(options.first, options.first + options.count), dict.fromkeys(KINDS, 0)
    for seed in seeds:
        for kind, (make, plan) in KINDS.items():
            source = make(seed)
            try:
                assert_native(plan(source), source, threads=1 + seed % 3)
            except Exception as error:
                failed[kind] += 1
                print(f"{kind}, seed {seed}: {type(error).__name__}: {error}"[:300], flush=True)
    if not options.no_publish:
        rows = [[kind, f"{seeds[0]:,} to {seeds[-1]:,}", count] for kind, count in failed.items()]
        publish("cpu_fuzz", f"{METHOD}\n\n{table(['kind', 'seeds', 'failed'], rows)}")
    raise SystemExit(1 if any(failed.values()) else 0)


if __name__ == "__main__":
    main()
