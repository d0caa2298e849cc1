"""Whole models on the accelerator: unfused, under a classic fuser, and ours."""

from statistics import geometric_mean

import eqsat_fusion as ef
from bench.classic import classic_plan
from bench.common import TRANSFORMERS, model_paths, parser, publish, table
from eqsat_fusion.check import reference_outputs
from eqsat_fusion.check.comparison import compare
from eqsat_fusion.check.samples import sample_inputs
from eqsat_fusion.targets.npu.schedule.schedules import lower
from eqsat_fusion.targets.npu.target import Accelerator

METHOD = """## Whole models

Simulated on `npu` with the `best` schedule, at batch 1 and sequence 128. Unfused is one kernel an
op. Classic has no rewriting. It fuses chains of element-wise ops, views (Transposes among them),
Concats and Pads, whether alone, after an op or before a reduction, and it folds views into the
operands of products. It gets our cost model, extractor and scheduler. The error is the largest
difference between the simulator's outputs and ONNX Runtime's."""


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--no-values", action="store_true", help="time the uOps only")
    options = arguments.parse_args()
    rows, gains = [], {}
    for name, path in model_paths(options).items():
        result = ef.optimize(path, time_limit=60)
        inputs = None if options.no_values else sample_inputs(path)
        ours, error = result.simulate(inputs), ""
        if inputs is not None:
            comparison = compare(ours.outputs, reference_outputs(path, inputs))
            error = f"{comparison.max_error:.0e}" if comparison.ok else "FAILED"
        target = Accelerator(result.hardware)
        plans = result.baseline_plan, classic_plan(result.saturated.graph, target)
        unfused, classic = (lower(plan, target).simulate() for plan in plans)
        gains[name] = classic.cycles / ours.cycles
        rows.append(
            [
                name,
                " / ".join(f"{run.launches:,}" for run in (unfused, classic, ours)),
                " / ".join(f"{run.dram_bytes / 1e6:,.0f}" for run in (unfused, classic, ours)),
                f"{ours.cycles / 1e6:.2f}",
                f"{unfused.cycles / ours.cycles:.2f}×",
                f"{gains[name]:.2f}×",
                error,
            ]
        )
        print(*rows[-1], flush=True)
    header = (
        *("model", "launches: unfused / classic / ours", "DRAM MB: unfused / classic / ours"),
        *("our Mcycles", "faster than unfused", "faster than classic", "error"),
    )
    summary = f"Against classic, the least gain is {min(gains.values()):.2f}×"
    if transformers := [gain for name, gain in gains.items() if name in TRANSFORMERS]:
        mean = geometric_mean(transformers)
        summary += f", and the geometric mean over the {len(transformers)} transformers {mean:.2f}×"
    publish("models", f"{METHOD}\n\n{table(header, rows)}\n\n{summary}.")


if __name__ == "__main__":
    main()
