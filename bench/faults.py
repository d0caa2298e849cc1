"""Checks each model's export, and then the same export with a fault put into it."""

import tempfile
import time
from pathlib import Path
from typing import Any

import onnx

import eqsat_fusion as ef
from bench.common import model_paths, parser, publish, table
from eqsat_fusion.check import check_export
from eqsat_fusion.check.comparison import Comparison
from eqsat_fusion.cli.checking import check_data
from tests.onnx_io.faults import FAULTS, SCALE

METHOD = f"""## The check, on right and on damaged exports

`--check` should pass the default export and the one at `--opset 24`. Then the default export gets
one fault, at the middle one of the places that can take it: a bias set to zero, a product
multiplied by {SCALE}, or a Softmax or a Conv's window on the wrong axis. Each cell has the
verdict and the largest difference at an output, up to the first sample that fails; a dash marks a
model with no such place. The seconds are those of the default export's check. A fault may
be harmless, as a scale is that a norm takes out again: the difference then shows it."""


def cell(comparison: Comparison) -> str:
    print(" ", comparison.message, flush=True)
    return f"{check_data(comparison)['verdict']}, {comparison.max_error:.0e}"


def damage(source: Path, fault: Any, target: Path) -> bool:
    model = onnx.load(source)
    if places := fault(model):
        places[len(places) // 2]()
        onnx.save(model, target)
    return bool(places)


def row(path: Path, target: Path) -> list[str]:
    result = ef.optimize(path)
    model = result.saturated.model
    result.save_onnx(target, opset=24)
    raised = cell(check_export(model, target))
    result.save_onnx(target)
    started = time.perf_counter()
    cells = [cell(check_export(model, target)), raised]
    seconds = time.perf_counter() - started
    damaged = target.with_name("damaged.onnx")
    for fault in FAULTS:
        is_damaged = damage(target, fault, damaged)
        cells.append(cell(check_export(model, damaged)) if is_damaged else "–")
    return [*cells, f"{seconds:.0f}"]


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--also", type=Path, nargs="+", default=[], metavar="MODEL.onnx")
    options, rows = arguments.parse_args(), []
    for name, path in (model_paths(options) | {path.stem: path for path in options.also}).items():
        with tempfile.TemporaryDirectory() as folder:
            rows.append([name, *row(path, Path(folder, "model.onnx"))])
        print(*rows[-1], sep=" | ", flush=True)
    kinds = (fault.__name__.replace("_", " ") for fault in FAULTS)
    header = ("model", "default", "opset 24", *kinds, "seconds")
    publish("faults", f"{METHOD}\n\n{table(header, rows)}")


if __name__ == "__main__":
    main()
