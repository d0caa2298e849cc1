"""Runs the input model as the oracle, and checks an exported model against it."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx

from eqsat_fusion.errors import Error
from eqsat_fusion.files import PathLike
from eqsat_fusion.ir.graph import Graph
from eqsat_fusion.onnx_io.comparison import Comparison, coarsest_float, compare
from eqsat_fusion.onnx_io.export import to_model
from eqsat_fusion.onnx_io.load import load_graph
from eqsat_fusion.onnx_io.model import TEXT_SUFFIXES, Dims, Model, Shapes, Source, read_model
from eqsat_fusion.onnx_io.runtimes import RUNTIMES, Runnable, Session
from eqsat_fusion.onnx_io.samples import inputs_for

_SIZES = 3


class Outputs(dict[str, Any]):
    """Outputs by name. `runtime` is "ONNX Runtime" or "the reference evaluator"."""

    runtime = ""


def runnable(model: Model) -> Runnable:
    if isinstance(model.content, Graph):
        return to_model(model.content)
    return model.original or model.path or model.content


def _run(session: Session, inputs: Mapping[str, Any]) -> Outputs:
    outputs = Outputs(session.run(inputs))
    outputs.runtime = session.runtime
    return outputs


def reference_outputs(model: Source, inputs: Mapping[str, Any]) -> Outputs:
    """What the model gives as it stands, with no optimisation."""
    return _run(Session(runnable(read_model(model))), inputs)


def check_export(
    model: Source, exported: PathLike | onnx.ModelProto, dims: Dims = None, shapes: Shapes = None
) -> Comparison:
    """Run both models on the same samples: at three sizes, if any dimension is left unbound."""
    model = read_model(model)
    trials = _trials(model, dims, shapes)
    if not isinstance(exported, onnx.ModelProto):
        is_text = Path(exported).suffix.lower() in TEXT_SUFFIXES
        exported = runnable(read_model(exported)) if is_text else Path(exported)
    worst = 0.0
    sessions: dict[str, Session] = {}
    for trial in trials:
        runtime = trial.expected.runtime
        # What ONNX Runtime could run before, it must still run.
        allowed = tuple(RUNTIMES)[: 1 if runtime == next(iter(RUNTIMES)) else None][::-1]
        try:
            actual = sessions.setdefault(runtime, Session(exported, allowed)).run(trial.inputs)
        except Error as error:
            return Comparison(False, math.inf, f"{error}{_at(trial.sizes)}")
        result = compare(actual, trial.expected, trial.precision)
        worst = max(worst, result.max_error)
        if not result.ok:
            return Comparison(False, worst, f"{result.message}{_at(trial.sizes)}")
    count = len({tuple(trial.sizes.values()) for trial in trials})
    sizes = f" at {count} sizes" if count > 1 else _at(trials[0].sizes)
    return Comparison(True, worst, f"the largest difference is {worst:.2g} under {runtime}{sizes}")


class _Trial(NamedTuple):
    sizes: dict[str, int]
    inputs: dict[str, Any]
    expected: Outputs
    precision: np.dtype


def _at(sizes: Mapping[str, int]) -> str:
    return f" ({', '.join(f'{name}={size}' for name, size in sizes.items())})" if sizes else ""


def _other_sizes(nominal: Mapping[str, int]) -> Iterator[dict[str, int]]:
    """The nominal sizes, then sizes that all differ, then ever more cautious ones."""
    yield dict(nominal)
    for leading, inner, step in ((2, 37, 1), (3, 64, 0), (2, 32, 0), (1, 224, 0), (1, 16, 0)):
        yield {
            name: (leading if size == 1 else inner) + step * place
            for place, (name, size) in enumerate(nominal.items())
        }
    for leading, inner in ((2, 0), (3, 0), (1, 1), (2, 2), (3, 3), (4, 4)):
        yield {name: leading if size == 1 else inner or size for name, size in nominal.items()}


def _trials(model: Model, dims: Dims, shapes: Shapes) -> list[_Trial]:
    """The oracle's answers. Its session ends here, so two models are never in memory together."""
    session, trials = Session(runnable(model)), list[_Trial]()
    tried, failures = list[dict[str, int]](), list[str]()
    for sizes in _other_sizes(model.unbound(dims, shapes)):
        if sizes in tried or len(tried) - len(failures) == _SIZES:
            continue
        tried.append(sizes)
        try:
            graph = load_graph(model, {**(dims or {}), **sizes}, shapes)
            has_branches = any(node.op == "If" for node in graph.nodes)
            for seed in range(len(trials), len(trials) + 1 + has_branches):
                inputs = inputs_for(graph, seed)
                trials.append(_Trial(sizes, inputs, _run(session, inputs), coarsest_float(graph)))
        except Error as error:  # a model need not take every size
            failures.append(f"{error}{_at(sizes)}")
    if not trials:
        raise Error(f"the input model cannot be checked: {failures[0]}")
    return trials
