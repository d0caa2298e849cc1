"""Scores the algebra on cheap programs that were disguised by applying its laws backward."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

import eqsat_fusion as ef
from bench.common import publish, table
from tests import runtimes
from tests.disguises import LAWS, MAX_DEPTH, disguise
from tests.terms import listing

FOUND = 1.05
TARGET = 0.9
NAMES = {
    1: "maps on different axes commute",
    2: "maps on the same axes compose",
    3: "maps distribute",
    4: "selections and repeats commute",
    5: "a factor leaves a sum",
    6: "a batch axis is more rows",
}
METHOD = """## Disguised programs

`tests/disguises.py` builds a random cheap program on tokens or images, and applies one to four of
the laws backward, each at a random place where it adds work. A program comes back if, optimized,
it takes at most 5% more simulated cycles on `npu` than the optimized cheap one. The simulator and
the ONNX export must give the values of ONNX Runtime with its optimisations off; where the batch or
the sequence is symbolic, the export must at a second size too. A program counts under each law
that it uses. `--show SEED` prints both programs."""


@dataclass
class Score:
    steps: list[tuple[int, str]]
    ratio: float = float("inf")
    ratio_without: float = float("inf")
    fault: str = ""


def _differs(got: np.ndarray, want: np.ndarray) -> bool:
    tolerance = 1e-3 * np.abs(want).mean()
    return got.shape != want.shape or not np.allclose(got, want, rtol=1e-3, atol=tolerance)


def score(seed: int) -> Score:
    pair = disguise(seed)
    (cheap, disguised), feeds, result = pair.models(), pair.feeds(), Score(pair.steps)
    wanted = [runtimes.onnxruntime(disguised)(feed)[0] for feed in feeds]
    try:
        ours, goal = ef.optimize(disguised), ef.optimize(cheap).simulate().cycles
        simulation, exported = ours.simulate(feeds[0]), runtimes.onnxruntime(ours.to_onnx())
        result.ratio = simulation.cycles / goal
        result.ratio_without = ef.optimize(disguised, without=["laws"]).simulate().cycles / goal
        if _differs(simulation.outputs["y"], wanted[0]):
            result.fault = "the simulator's values are wrong"
        elif any(_differs(exported(f)[0], want) for f, want in zip(feeds, wanted, strict=True)):
            result.fault = "the export's values are wrong"
    except Exception as error:  # a crash counts against the optimizer, and the other seeds go on
        result.fault = f"{type(error).__name__}: {error}"[:300]
    return result


def _row(label: str, scores: Sequence[Score]) -> list[object]:
    def share(ratios: list[float]) -> str:
        return f"{np.mean(np.array(ratios) <= FOUND):.0%}"

    without = share([s.ratio_without for s in scores])
    faults = sum(bool(s.fault) for s in scores)
    return [label, len(scores), share([s.ratio for s in scores]), without, faults]


def summary(scores: Sequence[Score]) -> str:
    groups = {"all": list(scores)}
    for law in LAWS:
        groups[f"law {law}: {NAMES[law]}"] = [s for s in scores if law in dict(s.steps)]
    for depth in range(1, MAX_DEPTH + 1):
        groups[f"depth {depth}"] = [s for s in scores if len(s.steps) == depth]
    header = ["programs", "count", "come back", 'with `without=["laws"]`', "wrong or crashed"]
    return table(header, [_row(label, group) for label, group in groups.items() if group])


def _described(steps: list[tuple[int, str]]) -> str:
    return ", ".join(f"{name} ({law})" for law, name in steps)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=240, help="how many programs")
    parser.add_argument("--no-publish", action="store_true", help="only print the results")
    parser.add_argument("--show", type=int, metavar="SEED", help="print a seed's two programs")
    options = parser.parse_args()
    if options.show is not None:
        pair = disguise(options.show)
        print(f"cheap:\n{listing(pair.cheap)}\n\nafter {_described(pair.steps)}:")
        print(listing(pair.disguised))
        return 0
    if options.first < 0 or options.count < 1:
        parser.error("--first must be at least 0, and --count at least 1")
    scores = []
    seeds = range(options.first, options.first + options.count)
    for seed in seeds:
        scores.append(found := score(seed))
        if found.fault or found.ratio > FOUND:
            line = f"seed {seed}: {found.ratio:.2f} after {_described(found.steps)}  {found.fault}"
            print(line.rstrip(), flush=True)
    results = f"Seeds {seeds[0]} to {seeds[-1]}:\n\n{summary(scores)}"
    if options.no_publish:
        print(results)
    else:
        publish("laws", f"{METHOD}\n\n{results}")
    came_back = sum(s.ratio <= FOUND for s in scores)
    return int(came_back < TARGET * len(scores) or any(s.fault for s in scores))


if __name__ == "__main__":
    raise SystemExit(main())
