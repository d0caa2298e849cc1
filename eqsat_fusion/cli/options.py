"""What the commands that take a model share: their arguments, and running the optimizer."""

import argparse
import json
import os
from typing import Any, NamedTuple

from eqsat_fusion import api, examples
from eqsat_fusion.api import summary
from eqsat_fusion.check import read_inputs
from eqsat_fusion.cli.outputs import check_outputs
from eqsat_fusion.errors import Error
from eqsat_fusion.extract import EXTRACTORS
from eqsat_fusion.frontends.onnx.file.model import Source, read_model
from eqsat_fusion.fusion.candidates import DEFAULT_CUTS
from eqsat_fusion.fusion.objective import OBJECTIVES
from eqsat_fusion.targets.npu.hardware.machine import preset_names


def add_hardware_argument(parser: argparse.ArgumentParser, default: str = "npu") -> None:
    parser.add_argument(
        "--hardware",
        default=default,
        help=f"a TOML file, or a preset: {', '.join(preset_names())}; default: {default}",
    )


def add_model_arguments(parser: argparse.ArgumentParser, hardware: str = "npu") -> None:
    add = parser.add_argument
    add(
        "model",
        metavar="MODEL",
        help=f"a .onnx or .onnxtxt file, or an example: {', '.join(examples.NAMES)}",
    )
    add_hardware_argument(parser, hardware)
    add(
        "--math",
        choices=("exact", "reassociate", "approximate"),
        default="reassociate",
        help="the rules that may be used; default: reassociate",
    )
    add(
        "--objective",
        choices=OBJECTIVES,
        default="cycles",
        help="what to minimise; default: cycles",
    )
    add("--extractor", choices=EXTRACTORS, default="auto", help="default: auto")
    for flag, metavar, text in (
        ("--dim", "NAME=N", "bind a symbolic dimension"),
        ("--shape", "NAME=1,3,224,224", "bind a whole input"),
        ("--rules", "FILE", "load an .egg file, or a shipped one that is off by default"),
        ("--without", "NAME", "leave out a rule or a rule file"),
        ("--keep", "TENSOR", "store this tensor, whatever it costs"),
        ("--inline", "TENSOR", "never store this tensor"),
        ("--explain", "NAME", "say why this node or tensor was fused or stored"),
    ):
        add(flag, action="append", default=[], metavar=metavar, help=f"{text}; may be repeated")
    add(
        "--time-limit", type=float, default=10.0, metavar="S", help="seconds of search; default: 10"
    )
    add(
        "--cuts",
        type=int,
        metavar="N",
        help=f"fused kernels tried for each tensor; default: {DEFAULT_CUTS}",
    )
    add("--json", action="store_true", help="print one JSON object")


def model_source(model: str) -> Source:
    """A file, or else the example of that name."""
    if model in examples.NAMES and not os.path.isfile(model):
        return examples.load(model)
    if not os.path.exists(model):
        listed = "" if "." in model else f"; the examples are {', '.join(examples.NAMES)}"
        raise Error(f"{model}: no such file; check the path{listed}")
    return model


def _sizes(flag: str, example: str, given: list[str]) -> dict[str, tuple[int, ...]]:
    sizes = {}
    for text in given:
        name, _, listed = text.rpartition("=")
        try:
            sizes[name] = tuple(map(int, listed.split(","))) if listed else ()
        except ValueError:
            name = ""
        if not name or (flag == "--dim" and len(sizes[name]) != 1):
            raise Error(f"{flag} {text}: expected a name and whole numbers, as in {flag} {example}")
    return sizes


class Job(NamedTuple):
    """`result.saturated` has the `model`, `dims` and `shapes` that a check needs."""

    result: api.Result
    reasons: dict[str, str]  # the answers to --explain
    inputs: dict[str, Any] | None  # from --inputs


def optimized(arguments: argparse.Namespace, *outputs: str, is_sized: bool = False) -> Job:
    """Does all that can refuse an argument, so that a mistake stops a command early.

    `outputs` are the flags that name files to write. A program that `is_sized` takes one size of
    each input, so --inputs binds them.
    """
    model = read_model(model_source(arguments.model))
    check_outputs(arguments, model.sources, *outputs)
    dims = {name: size for name, (size,) in _sizes("--dim", "batch=1", arguments.dim).items()}
    shapes, inputs = _sizes("--shape", "pixels=1,3,224,224", arguments.shape), None
    if arguments.inputs is not None:
        inputs = read_inputs(arguments.inputs, model, dims, shapes)
        unranked = [name for name in inputs if model.input_types[name].known_shape is None]
        shapes |= {name: inputs[name].shape for name in (inputs if is_sized else unranked)}
    result = api.optimize(
        model,
        arguments.hardware,
        dims,
        shapes,
        arguments.math,
        arguments.extractor,
        arguments.rules,
        arguments.without,
        arguments.keep,
        arguments.inline,
        arguments.time_limit,
        cuts=arguments.cuts,
        objective=arguments.objective,
    )
    return Job(result, {name: result.explain(name) for name in arguments.explain}, inputs)


def print_result(
    arguments: argparse.Namespace,
    job: Job,
    data: dict[str, Any],
    *paragraphs: str,
    export: str = "",
) -> None:
    """The `export`, the plan and a command's `paragraphs`; with --json, one object with `data`."""
    result, reasons, _ = job
    if arguments.json:
        explained = {"explain": reasons} if reasons else {}
        print(json.dumps(summary.as_data(result, bool(export)) | explained | data))
    else:
        plan = summary.as_text(result, bool(export))
        print("\n\n".join(filter(None, [export, plan, *reasons.values(), *paragraphs])))
