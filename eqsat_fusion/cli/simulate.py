"""`eqsat-fusion simulate`: fuse a model, lower it to uOps, and time or execute them."""

import argparse
import json
import logging
import re
from collections.abc import Mapping
from typing import Any

from eqsat_fusion.check import check_runner
from eqsat_fusion.check.comparison import Comparison
from eqsat_fusion.cli.checking import add_check_arguments, check_data, check_line, require_check
from eqsat_fusion.cli.options import Job, add_model_arguments, optimized, print_result
from eqsat_fusion.cli.outputs import check_outputs
from eqsat_fusion.cli.progress import showing_progress
from eqsat_fusion.errors import Error
from eqsat_fusion.targets.npu.listing.reader import is_listing
from eqsat_fusion.targets.npu.program import Program
from eqsat_fusion.targets.npu.schedule.schedules import SCHEDULES
from eqsat_fusion.targets.npu.sim.reports import by_kernel
from eqsat_fusion.targets.npu.sim.simulation import Simulation

log = logging.getLogger("eqsat_fusion")


def register(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "fuse a model and simulate it on an accelerator, or time a saved listing"
    parser = subparsers.add_parser("simulate", help=summary, description=summary)
    add_model_arguments(parser)
    add = parser.add_argument
    add("--check", action="store_true", help="verify and execute it, and compare with the model")
    add_check_arguments(parser)
    add("--schedule", choices=SCHEDULES, default="best", help="default: best")
    add("--kernels", action="store_true", help="also list each kernel's tiling and layers")
    add(
        "--tiling",
        action="append",
        default=[],
        metavar="KERNEL:m=64,n=32",
        help="impose tile sizes on a kernel, outermost loop first; may be repeated",
    )
    add("--uops", metavar="FILE", help="write the listing, and large weights to FILE.weights")
    add("--trace", metavar="FILE", help="write a Chrome trace, which Perfetto opens")
    parser.set_defaults(run=run, default_of=parser.get_default)


def run(arguments: argparse.Namespace) -> int:
    if is_listing(arguments.model):
        return _run_listing(arguments)
    require_check(arguments)
    tilings = _tilings(arguments.tiling)
    with showing_progress():
        job = optimized(arguments, "uops", "trace", is_sized=True)
        program = job.result.lower(arguments.schedule, tilings)
        comparison = _check(job, program, arguments.tolerance) if arguments.check else None
        simulation = _simulate(arguments, program)
    data: dict[str, Any] = {"simulation": simulation.to_dict()}
    lines = _written(arguments)
    if comparison is not None:
        data["check"] = check_data(comparison)
        lines.append(check_line(comparison))
    print_result(arguments, job, data, _described(simulation, arguments.kernels), "\n".join(lines))
    return 0 if comparison is None or comparison.ok else 1


def _tilings(given: list[str]) -> dict[str, dict[str, int]]:
    tilings = {}
    for text in given:
        kernel, _, listed = text.rpartition(":")
        pairs = [
            re.fullmatch(r"\s*([\w.]+)\s*=\s*(\d{1,18})\s*", part) for part in listed.split(",")
        ]
        tiles = {pair[1]: int(pair[2]) for pair in pairs if pair}
        if not kernel or kernel in tilings or len(tiles) < len(pairs):
            raise Error(
                f"--tiling {text}: expected each kernel once, with a size for each of some loops, "
                "as in --tiling y:m=64,n=32; --kernels lists them"
            )
        tilings[kernel] = tiles
    return tilings


def _run_listing(arguments: argparse.Namespace) -> int:
    for option, value in vars(arguments).items():
        applies = option in ("model", "json", "kernels", "uops", "trace", "run", "default_of")
        if not applies and value != arguments.default_of(option):
            raise Error(
                f"{arguments.model} is a listing, which is already lowered for its hardware; "
                f"leave out --{option.replace('_', '-')}, or give the model"
            )
    with showing_progress():
        log.info("reading %s", arguments.model)
        program = Program.load(arguments.model)
        check_outputs(arguments, program.sources, "uops", "trace")
        simulation = _simulate(arguments, program)
    if arguments.json:
        print(json.dumps({"simulation": simulation.to_dict()}))
    else:
        print("\n".join([_described(simulation, arguments.kernels), *_written(arguments)]))
    return 0


def _check(job: Job, program: Program, tolerance: float | None) -> Comparison:
    saturated = job.result.saturated
    log.info("verifying %s uOps", f"{len(program):,}")
    try:
        program.verify()
    except Error as error:
        return Comparison(False, float("inf"), str(error))

    def execute(inputs: Mapping[str, Any]) -> dict[str, Any]:
        return program.simulate(inputs).outputs or {}

    return check_runner(saturated.model, saturated.graph, execute, job.inputs, tolerance)


def _simulate(arguments: argparse.Namespace, program: Program) -> Simulation:
    log.info("timing %s uOps", f"{len(program):,}")
    simulation = program.simulate()
    for path, save in ((arguments.uops, program.save), (arguments.trace, simulation.save_trace)):
        if path:
            log.info("writing %s", path)
            save(path)
    return simulation


def _described(simulation: Simulation, with_kernels: bool) -> str:
    hardware = simulation.hardware
    listed = f"\n\n{by_kernel(simulation.kernels)}" if with_kernels else ""
    return (
        f"simulated on {hardware.name}, {simulation.schedule} schedule: "
        f"{simulation.total.uops:,} uOps, {simulation.seconds * 1e3:,.3f} ms "
        f"at {hardware.clock_mhz:g} MHz\n{simulation}{listed}"
    )


def _written(arguments: argparse.Namespace) -> list[str]:
    return [f"wrote {path}" for path in (arguments.uops, arguments.trace) if path]
