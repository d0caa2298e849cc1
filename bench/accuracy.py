"""Compares the cost model's bytes, cycles and ranking of plans with the simulator's."""

import itertools

import eqsat_fusion as ef
from bench.common import arguments, model_paths, publish, table
from eqsat_fusion.targets.npu.schedule.schedules import lower
from eqsat_fusion.targets.npu.target import Accelerator

MACHINES = ("npu", "tile32")
MARGIN = 1.05


def compare(saturated: ef.Saturated, hardware: str) -> tuple[float, bool, int, int, float]:
    """The best plan's error, and of several plans: equal bytes, pairs ranked, kept, worst error."""
    best, greedy = (saturated.extract(hardware, extractor=name) for name in ("auto", "greedy"))
    plans = [best.plan, greedy.plan, best.baseline_plan]
    runs = [(plan.cost, lower(plan, Accelerator(best.hardware)).simulate()) for plan in plans]
    errors = [cost.cycles / simulation.cycles - 1 for cost, simulation in runs]
    kept = [
        one.cycles < other.cycles
        for (cheap, one), (dear, other) in itertools.permutations(runs, 2)
        if cheap.cycles * MARGIN < dear.cycles
    ]
    has_equal_bytes = all(cost.dram_bytes == simulation.dram_bytes for cost, simulation in runs)
    return errors[0], has_equal_bytes, len(kept), sum(kept), max(errors, key=abs)


def main() -> None:
    rows = []
    for name, path in model_paths(arguments(__doc__)).items():
        saturated = ef.saturate(path)
        found = [compare(saturated, hardware) for hardware in MACHINES]
        errors, equal_bytes, ranked, kept, worst = zip(*found, strict=True)
        rows.append(
            (
                name,
                *(f"{error:+.1%}" for error in (*errors, max(worst, key=abs))),
                "equal" if all(equal_bytes) else "DIFFER",
                f"{sum(kept)} of {sum(ranked)}",
            )
        )
        print(*rows[-1], flush=True)
    header = "model", *(f"`{name}`" for name in MACHINES), "worst plan", "bytes", "order kept"
    publish(
        "accuracy",
        "## The cost model against the simulator\n\nPredicted cycles over simulated cycles, less "
        "one, for the chosen plan at batch 1 and sequence 128. The last three columns cover three "
        "plans on each machine: the chosen one, the greedy one and the baseline. The order counts "
        "the pairs of plans that are predicted more than 5% apart.\n\n" + table(header, rows),
    )


if __name__ == "__main__":
    main()
