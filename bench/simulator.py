"""The simulator's own speed and memory on whole models, and what each schedule gains."""

import resource
import time
from pathlib import Path

import eqsat_fusion as ef
from bench.common import arguments, in_new_process, model_paths, publish, table
from eqsat_fusion.check import reference_outputs
from eqsat_fusion.check.comparison import compare
from eqsat_fusion.check.samples import sample_inputs
from eqsat_fusion.targets.npu.hardware.machine import PRESETS
from eqsat_fusion.targets.npu.schedule.schedules import SCHEDULES, lower
from eqsat_fusion.targets.npu.target import Accelerator

LARGE = ("bert", "resnet50")
SMALL = ("minilm", "resnet18")


def speed(path: Path) -> tuple[object, ...]:
    """Runs in a process of its own, so that the peak memory is this model's."""
    result, inputs = ef.optimize(path), sample_inputs(path)
    started = time.process_time()
    program = result.lower()
    program.simulate()
    timed = time.process_time()
    outputs = program.simulate(inputs).outputs
    executed = time.process_time()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    error = compare(outputs, reference_outputs(path, inputs)).max_error
    seconds = f"{timed - started:.1f}", f"{executed - timed:.1f}"
    megabytes = f"{peak / 1e6:,.0f}", f"{path.stat().st_size / 1e6:,.0f}"
    return path.stem, f"{len(program):,}", *seconds, *megabytes, f"{error:.1e}"


def schedules(saturated: ef.Saturated, preset: str) -> list[str]:
    result = saturated.extract(preset)
    hardware, plan = result.hardware, result.plan
    runs = [result.simulate(schedule=schedule) for schedule in SCHEDULES]
    # Of a table that is only gathered from, such as an embedding, just some rows are needed.
    read = {
        name for kernel in result.kernels if "Gather" not in kernel.ops for name in kernel.inputs
    }
    names = {*plan.inputs, *(name for _, name in plan.outputs), *(read & plan.constants.keys())}
    types = [plan.types[name] for name in names]
    unavoidable = sum(t.size * (hardware.element_bytes or t.dtype.itemsize) for t in types)
    unfused = lower(result.baseline_plan, Accelerator(hardware))  # with nothing recomputed
    macs = unfused.simulate().total.macs
    floor = max(
        macs / (hardware.array.rows * hardware.array.cols),
        unavoidable / hardware.dram.bytes_per_cycle,
    )
    error = result.cost.cycles / runs[0].cycles - 1
    return [f"{floor:,.0f}", *(f"{run.cycles / floor:.2f}" for run in runs), f"{error:+.1%}"]


def main() -> None:
    paths, speeds, gains = model_paths(arguments(__doc__)), [], []
    for name in filter(paths.__contains__, LARGE):
        speeds.append(in_new_process(speed, paths[name]))
    for name in filter(paths.__contains__, SMALL):
        saturated = ef.saturate(paths[name])
        for preset in sorted(path.stem for path in PRESETS.glob("*.toml")):
            gains.append((name, f"`{preset}`", *schedules(saturated, preset)))
    times = "model", "uOps", "lower and time, s", "execute, s", "peak MB", "file MB", "error"
    cycles = "model", "hardware", "floor", *SCHEDULES, "prediction of best"
    publish(
        "simulator",
        "## The simulator's speed\n\nCPU time on `npu`, at batch 1 and sequence 128. The peak is "
        "the whole process's, with the optimizer and the weights. The error is the largest "
        f"difference from ONNX Runtime.\n\n{table(times, speeds)}\n\n"
        "## Schedules and presets\n\nSimulated cycles as a multiple of the floor: the larger of "
        "the MACs at the array's peak and the weights, inputs and outputs at the DRAM's.\n\n"
        + table(cycles, gains),
    )


if __name__ == "__main__":
    main()
