"""`eqsat-fusion optimize`: fuse a model, and write it back as ONNX."""

import argparse
import logging
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from eqsat_fusion import api, onnx_io
from eqsat_fusion.cli.options import (
    add_model_arguments,
    check_data,
    check_line,
    optimized,
    print_result,
)
from eqsat_fusion.cli.progress import showing_progress
from eqsat_fusion.errors import Error


class _Differs(Exception):
    """Keeps a model that failed its check from being written."""


def register(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "rewrite and fuse a model, and write it back as ONNX"
    parser = subparsers.add_parser("optimize", help=summary, description=summary)
    add_model_arguments(parser)
    add = parser.add_argument
    add("-o", "--output", metavar="OUT.onnx", help="write the optimized model")
    add("--check", action="store_true", help="compare its values with the input model's")
    add("--opset", type=int, help="of the output; default: the lowest that holds its ops")
    add("--dialect", choices=("standard", "onnxruntime"), default="standard", help="of the output")
    add("--egraph", metavar="OUT.json", help="write the candidates in extraction-gym's format")
    add("--report", metavar="OUT.html", help="write the table, views and plots as one file")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    is_exported = arguments.output or arguments.check
    if not is_exported and (arguments.opset is not None or arguments.dialect != "standard"):
        raise Error("--opset and --dialect are for the output model; add -o OUT.onnx or --check")
    with showing_progress():
        result, reasons = optimized(arguments, "output", "egraph", "report")
        comparison = _export(arguments, result) if is_exported else None
        if arguments.egraph:
            result.save_egraph(arguments.egraph)
        if arguments.report:
            result.save_report(arguments.report)
    has_passed = comparison is None or comparison.ok
    data: dict[str, Any] = {"output": arguments.output if has_passed else None}
    lines = []
    if comparison is not None:
        data["check"] = check_data(comparison)
        lines.append(check_line(comparison))
    if arguments.output:
        lines.append(f"{'wrote' if has_passed else 'did not write'} {arguments.output}")
    lines += [f"wrote {path}" for path in (arguments.egraph, arguments.report) if path]
    print_result(arguments, result, reasons, data, "\n".join(lines))
    return 0 if has_passed else 1


def _export(arguments: argparse.Namespace, result: api.Result) -> onnx_io.Comparison | None:
    saturated, comparisons = result.saturated, []

    def verify(draft: Path) -> None:
        logging.getLogger("eqsat_fusion").info("checking the values")
        comparison = onnx_io.check_export(saturated.model, draft, saturated.dims, saturated.shapes)
        comparisons.append(comparison)
        if not comparison.ok:
            raise _Differs

    with tempfile.TemporaryDirectory() as scratch, suppress(_Differs):
        path = arguments.output or Path(scratch, "model.onnx")
        result.save_onnx(
            path, arguments.opset, arguments.dialect, verify if arguments.check else None
        )
    return comparisons[0] if comparisons else None
