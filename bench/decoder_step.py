"""A decoder's step on the accelerator, by the length of its cache: bytes, cycles, planning time."""

import time
from pathlib import Path

import eqsat_fusion as ef
from bench.classic import classic_plan
from bench.common import arguments, deployed_path, in_new_process, publish, table
from bench.deployed import STEP
from eqsat_fusion.fusion.plan import Plan
from eqsat_fusion.fusion.planner import Planner, Request
from eqsat_fusion.ir.types import packed_bytes
from eqsat_fusion.targets.npu.target import Accelerator

MODELS = ("smollm2_kv", "smollm2_kv_q4")
CONTEXTS = (0, 127, 2047, 8191)
METHOD = """## A decoder's step on the accelerator

One new token on `npu`, planned by `ef.optimize` at its defaults in a new process; the seconds are
that call's processor time. Bytes and cycles are simulated. *Least* is one read of the cache and of
the weights that the input's products take. The last three columns are predicted bytes over the
least: of the plan that is best if each step copies its cache, of the
[classic fuser](../bench/classic.py), and of one kernel an op. Those two also extend the cache in
place."""


def least_bytes(unfused: Plan) -> int:
    """Of a table that is only looked up, a step reads next to nothing."""
    owners = {step.outputs[0]: step.inputs[0] for step in unfused.steps if not step.cost.launches}
    read = {owners.get(name, name) for step in unfused.steps if step.macs for name in step.inputs}
    cache = {name for name in unfused.inputs if name.startswith("past_key_values.")}
    types = (unfused.types[name] for name in cache | (read & unfused.constants.keys()))
    return sum(packed_bytes(each.size, each.dtype) for each in types)


def cells(path: Path, context: int) -> list[str]:
    dims = dict(zip(STEP, (1, context, context + 1), strict=True))
    optimize, started = ef.optimize, time.process_time()  # the first use imports the package
    result = optimize(path, dims=dims)
    seconds = time.process_time() - started
    simulation, least = result.simulate(), least_bytes(result.baseline_plan)
    if simulation.dram_bytes != result.cost.dram_bytes:
        raise SystemExit(f"{path.stem} moves other bytes than were predicted at {context} tokens")
    snapshot, copier = result.saturated.snapshot, Accelerator(result.hardware)
    copier.extends_in_place = False
    others = (
        Planner(snapshot, Request(copier, time_limit=60)).select(snapshot).plan,
        classic_plan(result.saturated.graph, Accelerator(result.hardware)),
        result.baseline_plan,
    )
    return [
        f"{seconds:.1f}",
        "–" if result.gap is None else f"{result.gap:.2%}",
        f"{simulation.launches}",
        f"{simulation.cycles / 1e6:.1f}",
        f"{simulation.dram_bytes / 1e6:.1f}",
        f"{simulation.dram_bytes / least:.3f}",
        *(f"{plan.cost.dram_bytes / least:.2f}" for plan in others),
    ]


def main() -> None:
    options, rows = arguments(__doc__), []
    for name in options.only or MODELS:
        path = deployed_path(options, name)
        for context in CONTEXTS:
            rows.append([name, f"{context:,}", *in_new_process(cells, path, context)])
            print(*rows[-1], sep=" | ", flush=True)
    header = (
        *("model", "cached tokens", "planning s", "gap", "launches", "M cycles", "DRAM MB"),
        *("over the least", "copying", "classic", "unfused"),
    )
    publish("decoder_step", f"{METHOD}\n\n{table(header, rows)}")


if __name__ == "__main__":
    main()
