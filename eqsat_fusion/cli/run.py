"""`eqsat-fusion run`: compile a model for this CPU, check its values and time it."""

import argparse
import logging
import time
from collections.abc import Mapping, Sequence
from typing import Any

from eqsat_fusion.check import check_runner
from eqsat_fusion.check.peer import optimized_onnxruntime
from eqsat_fusion.check.samples import inputs_for
from eqsat_fusion.check.timing import latencies
from eqsat_fusion.cli.checking import add_check_arguments, check_data, check_line, require_check
from eqsat_fusion.cli.options import add_model_arguments, optimized, print_result
from eqsat_fusion.cli.progress import showing_progress
from eqsat_fusion.errors import Error, import_extra
from eqsat_fusion.frontends.onnx.runtimes import Runner
from eqsat_fusion.targets.cpu import checked_threads, compile_plan
from eqsat_fusion.targets.cpu.runtime.profile import KernelTime

log = logging.getLogger("eqsat_fusion")
TIMING_SECONDS = 1.0
LABELS = {"fused": "fused", "unfused": "unfused", "onnxruntime": "ONNX Runtime"}


def register(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "compile a model for this CPU, check its values and time it"
    parser = subparsers.add_parser("run", help=summary, description=summary)
    add_model_arguments(parser, hardware="cpu")
    parser.add_argument("--threads", type=int, metavar="N", help="default: one for each core")
    parser.add_argument(
        "--profile", action="store_true", help="give each kernel's time, GFLOP/s and layers"
    )
    add_check_arguments(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    threads = checked_threads(arguments.threads)
    require_check(arguments)
    import_extra("halide", "cpu")
    with showing_progress():
        result, _, given = job = optimized(arguments, is_sized=True)
        saturated, model = result.saturated, result.saturated.model
        log.info("compiling the fused plan")
        started = time.perf_counter()
        fused = result.compile(threads)
        compile_seconds = time.perf_counter() - started
        graph = saturated.graph
        comparison = check_runner(model, graph, fused, given, arguments.tolerance)
        inputs = inputs_for(graph, seed=0) if given is None else given
        log.info("compiling the unfused plan")
        runners: dict[str, Runner] = {
            "fused": fused,
            "unfused": compile_plan(result.baseline_plan, threads, saturated.settings.math),
        }
        notes = [f"compiled in {compile_seconds:.1f} s"]
        if saturated.nominal_sizes:
            notes.append("only the fused program takes any size; bind them with --dim to compare")
        try:
            sizes = model.sizes(saturated.dims, saturated.shapes) | saturated.nominal_sizes
            peer = optimized_onnxruntime(model, sizes, threads)
            peer(inputs)
            runners["onnxruntime"] = peer
        except Error as error:
            notes.append(f"ONNX Runtime is not timed: {error}")
        log.info("timing")
        timed = latencies(runners, inputs, TIMING_SECONDS)
        profile = fused.profile(inputs) if arguments.profile else None
    if fused.fallbacks:
        notes.append(f"left to the reference: {', '.join(dict.fromkeys(fused.fallbacks))}")
    data: dict[str, Any] = {
        "check": check_data(comparison),
        "threads": threads,
        "compile_seconds": compile_seconds,
        "latency_seconds": dict.fromkeys(LABELS) | timed,
        "fallbacks": fused.fallbacks,
    }
    notes.append(check_line(comparison))
    if profile is not None:
        data["profile"] = [each._asdict() | {"gflops": each.gflops} for each in profile]
    tables = _profile_table(profile) if profile else "", _table(timed, threads)
    print_result(arguments, job, data, *tables, "\n".join(notes))
    return 0 if comparison.ok else 1


def _table(timed: Mapping[str, float], threads: int) -> str:
    title = f"on {threads} thread{'s' * (threads > 1)}"
    rows = (
        f"{LABELS[name]:<14}{seconds * 1e3:>12.3f}{seconds / timed['fused']:>10.2f}"
        for name, seconds in timed.items()
    )
    return "\n".join([f"{title:<14}{'median ms':>12}{'/ fused':>10}", *rows])


def _profile_table(profile: Sequence[KernelTime]) -> str:
    total = sum(each.seconds for each in profile) or 1
    lines = [f"{'kernel':>6}{'ms':>10}{'share':>8}{'GFLOP/s':>9}  ops; layers"]
    for number, each in enumerate(profile):
        rate = f"{each.gflops:.1f}" if each.macs else ""
        layers = [*each.origins[:1], *["…"] * (len(each.origins) > 2), *each.origins[1:][-1:]]
        figures = f"{number:>6}{each.seconds * 1e3:>10.3f}{each.seconds / total:>8.1%}{rate:>9}"
        lines.append(f"{figures}  {' '.join(each.ops)}; {' '.join(layers)}")
    return "\n".join(lines)
