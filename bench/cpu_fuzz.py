"""Compiles seeded random models and random single kernels, and checks them with ONNX Runtime."""

import argparse

import eqsat_fusion as ef
from bench.common import publish, table
from eqsat_fusion.targets.cpu import compile_plan
from tests.cpu.open_sizes import assert_right_at_many_sizes, random_open_kernel
from tests.cpu.plans import assert_native, one_kernel
from tests.cpu.random_kernels import random_kernel
from tests.differential import Case, native_faults
from tests.fuzzer import random_model


def _open_kernel(seed: int, threads: int) -> None:
    graph = random_open_kernel(seed)
    assert_right_at_many_sizes(compile_plan(one_kernel(graph), threads), graph, seed)


def _fixed_kernel(seed: int, threads: int) -> None:
    graph = random_kernel(seed)
    assert_native(one_kernel(graph), graph, threads)


def _fixed_model(seed: int, threads: int) -> None:
    model = random_model(seed)
    assert_native(ef.optimize(model, hardware="cpu").plan, model, threads)


def _open_model(seed: int, threads: int) -> None:
    faults = native_faults(Case(seed), runner=lambda plan: compile_plan(plan, threads))
    assert not faults, faults


KINDS = {
    "models": _fixed_model,
    "models with symbolic sizes": _open_model,
    "kernels": _fixed_kernel,
    "kernels with symbolic sizes": _open_kernel,
}
METHOD = """## Fuzzing native code

The models of `tests/fuzzer.py` are optimized and compiled, also with symbolic sizes. The graphs
of `tests/cpu/random_kernels.py`, and those of `tests/cpu/open_sizes.py` with symbolic sizes, are
compiled whole as one kernel, whether or not a rule would fuse them. All run on one to three
threads. A kernel with symbolic sizes runs with each at 0, at 1, and at random sizes on and
beside those of the tiles. Its inputs border on unreadable pages. It must give the right values,
or an error where the graph has none. The oracle is ONNX Runtime with its optimisations off, and
numpy for empty tensors."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=250, help="how many of each kind")
    parser.add_argument("--no-publish", action="store_true", help="only print the faults")
    options = parser.parse_args()
    seeds, failed = range(options.first, options.first + options.count), dict.fromkeys(KINDS, 0)
    for seed in seeds:
        for kind, check in KINDS.items():
            try:
                check(seed, 1 + seed % 3)
            except Exception as error:
                failed[kind] += 1
                print(f"{kind}, seed {seed}: {type(error).__name__}: {error}"[:300], flush=True)
    if not options.no_publish:
        rows = [[kind, f"{seeds[0]:,} to {seeds[-1]:,}", count] for kind, count in failed.items()]
        publish("cpu_fuzz", f"{METHOD}\n\n{table(['kind', 'seeds', 'failed'], rows)}")
    raise SystemExit(1 if any(failed.values()) else 0)


if __name__ == "__main__":
    main()
