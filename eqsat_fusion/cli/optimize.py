"""`eqsat-fusion optimize`: fuse a model, and write it back as ONNX."""

import argparse
import logging
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from eqsat_fusion.check import check_export
from eqsat_fusion.check.comparison import Comparison
from eqsat_fusion.check.samples import inputs_for
from eqsat_fusion.cli import written
from eqsat_fusion.cli.checking import add_check_arguments, check_data, check_line, require_check
from eqsat_fusion.cli.options import Job, add_model_arguments, optimized, print_result
from eqsat_fusion.cli.progress import showing_progress
from eqsat_fusion.errors import Error, import_extra
from eqsat_fusion.targets.onnx.write.opsets import DIALECTS

log = logging.getLogger("eqsat_fusion")


class _Refused(Exception):
    """Keeps a model that did not pass its check from being written."""


def register(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "rewrite and fuse a model, and write it back as ONNX"
    parser = subparsers.add_parser("optimize", help=summary, description=summary)
    add_model_arguments(parser)
    add = parser.add_argument
    add("-o", "--output", metavar="OUT.onnx", help="write the optimized model")
    add("--check", action="store_true", help="compare its values with the input model's")
    add_check_arguments(parser)
    add("--time", action="store_true", help="time both models under ONNX Runtime")
    add(
        "--opset",
        type=_opset,
        metavar="{N,keep}",
        help="of the output; keep never raises it; "
        "default: the input's, or a later one where a faster op needs it",
    )
    add(
        "--dialect",
        choices=DIALECTS,
        default="standard",
        help="of the output; onnxruntime adds ops that only ONNX Runtime has; default: standard",
    )
    add("--egraph", metavar="OUT.json", help="write the candidates in extraction-gym's format")
    add("--report", metavar="OUT.html", help="write the table, views and plots as one file")
    parser.set_defaults(run=run)


def _opset(text: str) -> int | str:
    try:
        return text if text == "keep" else int(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is no opset; give a number or keep") from None


def run(arguments: argparse.Namespace) -> int:
    is_exported = arguments.output or arguments.check or arguments.time
    if not is_exported and (arguments.opset is not None or arguments.dialect != "standard"):
        raise Error("--opset and --dialect are for the output model; add -o OUT.onnx or --check")
    require_check(arguments)
    if arguments.time:
        import_extra("onnxruntime", "check")
    with showing_progress():
        job = optimized(arguments, "output", "egraph", "report")
        export = _Export(arguments, job)
        if is_exported:
            export.write()
        if arguments.egraph:
            job.result.save_egraph(arguments.egraph)
        if arguments.report:
            job.result.save_report(arguments.report)
    lines = [check_line(export.comparison)] if export.comparison else []
    if arguments.output:
        lines.append(f"{'wrote' if export.has_passed else 'did not write'} {arguments.output}")
    lines += [f"wrote {path}" for path in (arguments.egraph, arguments.report) if path]
    print_result(arguments, job, export.as_data(), "\n".join(lines), export=export.as_text())
    return 0 if export.has_passed else 1


class _Export:
    """Looks at the draft before it takes its place, which may be the input's, or a pipe."""

    def __init__(self, arguments: argparse.Namespace, job: Job) -> None:
        self._arguments, self._job = arguments, job
        self.comparison: Comparison | None = None
        self._contents: tuple[written.Contents, written.Contents] | None = None
        self._timing: written.Timing | None = None

    @property
    def has_passed(self) -> bool:
        return self.comparison is None or self.comparison.ok

    def write(self) -> None:
        arguments = self._arguments
        with tempfile.TemporaryDirectory() as scratch, suppress(_Refused):
            path = arguments.output or Path(scratch, "model.onnx")
            self._job.result.save_onnx(path, arguments.opset, arguments.dialect, self._inspect)

    def _inspect(self, draft: Path) -> None:
        saturated, given = self._job.result.saturated, self._job.inputs
        model, dims, shapes = saturated.model, saturated.dims, saturated.shapes
        if self._arguments.check:
            tolerance = self._arguments.tolerance
            self.comparison = check_export(model, draft, dims, shapes, given, tolerance)
            if not self.comparison.ok:
                raise _Refused
        self._contents = written.Contents.of_input(model), written.Contents.of_output(draft)
        if self._arguments.time:
            log.info("timing both models")
            inputs = inputs_for(saturated.graph, seed=0) if given is None else given
            self._timing = written.Timing.of(model, draft, inputs, model.sizes(dims, shapes))

    def as_text(self) -> str:
        if self._contents is None:
            return ""
        title = self._arguments.output or "as ONNX"
        return written.as_text(title, *self._contents, self._timing)

    def as_data(self) -> dict[str, Any]:
        output = self._arguments.output if self.has_passed else None
        data: dict[str, Any] = {"output": output}
        if self._arguments.output:
            before, after = [each.as_data() for each in self._contents or ()] or (None, None)
            data["written"] = after and after | {"before": before}
        if self.comparison is not None:
            data["check"] = check_data(self.comparison)
        if self._timing is not None:
            data["threads"] = self._timing.threads
            data["latency_seconds"] = dict.fromkeys(("input", "written")) | self._timing.seconds
        return data
