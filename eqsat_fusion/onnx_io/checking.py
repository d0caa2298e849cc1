"""Runs the input model as the oracle, and checks an exported model against it."""

import copy
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import onnx

from eqsat_fusion.errors import Error
from eqsat_fusion.files import PathLike
from eqsat_fusion.ir.graph import Graph
from eqsat_fusion.onnx_io.comparison import Comparison, coarsest_float, compare
from eqsat_fusion.onnx_io.export import to_model
from eqsat_fusion.onnx_io.load import load_near
from eqsat_fusion.onnx_io.model import TEXT_SUFFIXES, Dims, Model, Shapes, Source, read_model
from eqsat_fusion.onnx_io.opaque import RANDOM_OPS
from eqsat_fusion.onnx_io.protos import describe, nested_nodes
from eqsat_fusion.onnx_io.runtimes import RUNTIMES, Runnable, Session
from eqsat_fusion.onnx_io.samples import inputs_for

_SIZES = 3
_Sessions: TypeAlias = Callable[[tuple[str, ...]], Session]  # by the runtimes to try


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
    draws = _draws(model.content.graph) if isinstance(model.content, onnx.ModelProto) else []
    seeds = {node.name: seed for seed, node in enumerate(draws, 1) if node.name}
    sessions_of = functools.partial(_sessions, seeds=seeds, is_random=bool(draws))
    trials = _trials(model, sessions_of(runnable(model)), dims, shapes)
    if not isinstance(exported, onnx.ModelProto):
        is_text = Path(exported).suffix.lower() in TEXT_SUFFIXES
        exported = runnable(read_model(exported)) if is_text else Path(exported)
    sessions, worst = sessions_of(exported), 0.0
    for trial in trials:
        runtime = trial.expected.runtime
        # What ONNX Runtime could run before, it must still run.
        allowed = tuple(RUNTIMES)[: 1 if runtime == next(iter(RUNTIMES)) else None][::-1]
        try:
            actual = sessions(allowed).run(trial.inputs)
        except Error as error:
            return Comparison(False, math.inf, f"{error}{_at(trial.sizes)}")
        result = compare(actual, trial.expected, trial.precision)
        worst = max(worst, result.max_error)
        if not result.ok:
            del sessions
            first = _first_difference((runnable(model), exported), sessions_of, trial)
            return Comparison(False, worst, f"{result.message}{_at(trial.sizes)}{first}")
    count = len({tuple(trial.sizes.values()) for trial in trials})
    sizes = f" at {count} sizes" if count > 1 else _at(trials[0].sizes)
    return Comparison(True, worst, f"the largest difference is {worst:.2g} under {runtime}{sizes}")


def _draws(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    # Dropout draws only when it is given a training mode.
    nodes = (n for n in nested_nodes(graph.node) if n.op_type in RANDOM_OPS and not n.domain)
    return [node for node in nodes if node.op_type != "Dropout" or any(node.input[2:])]


def _editable(model: Runnable) -> onnx.ModelProto:
    return onnx.load(model) if isinstance(model, Path) else copy.deepcopy(model)


def _sessions(model: Runnable, seeds: Mapping[str, int], is_random: bool) -> _Sessions:
    """Random ops get seeds by name and start again at each run, so both models draw alike."""
    if not is_random:
        return functools.cache(functools.partial(Session, model))
    seeded = _editable(model)
    for node in _draws(seeded.graph):
        if all(attribute.name != "seed" for attribute in node.attribute):
            seed = (int if node.op_type == "Dropout" else float)(seeds.get(node.name, 0))
            node.attribute.append(onnx.helper.make_attribute("seed", seed))
    return functools.partial(Session, seeded)


class _Trial(NamedTuple):
    sizes: dict[str, int]
    inputs: dict[str, Any]
    expected: Outputs
    precision: np.dtype


def _first_difference(
    models: tuple[Runnable, Runnable], sessions_of: Callable[[Runnable], _Sessions], trial: _Trial
) -> str:
    """Where the two models part, found among the tensors whose names they share."""
    before, after = map(_editable, models)
    kept = {name for node in after.graph.node for name in node.output if name}
    shared = {name: node for node in before.graph.node for name in node.output if name in kept}
    values = []
    for proto in (before, after):
        del proto.graph.output[:]
        proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in shared)
        try:
            values.append(sessions_of(proto)((trial.expected.runtime,)).run(trial.inputs))
        except Error:  # too large for one message, say; the output has been named
            return ""
    for name, node in shared.items():
        if not compare({name: values[1][name]}, {name: values[0][name]}, trial.precision).ok:
            return f"; the first tensor that differs is {name!r}, from {describe(node)}"
    return ""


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


def _trials(model: Model, sessions: _Sessions, dims: Dims, shapes: Shapes) -> list[_Trial]:
    """The oracle's answers. Its session ends here, so two models are never in memory together."""
    trials, failures = list[_Trial](), list[str]()
    tried, passed = list[dict[str, int]](), list[dict[str, int]]()
    for proposed in _other_sizes(model.unbound(dims, shapes)):
        wanted = model.unbound(dims, shapes, proposed)
        if wanted in tried or len(passed) == _SIZES:
            continue
        tried.append(wanted)
        try:
            graph, sizes = load_near(model, dims, shapes, wanted)
            if sizes in passed:
                continue
            has_branches = any(node.op == "If" for node in graph.nodes)
            for seed in range(len(trials), len(trials) + 1 + has_branches):
                inputs = inputs_for(graph, seed)
                try:
                    expected = _run(sessions(tuple(RUNTIMES)), inputs)
                except Error as error:
                    failures.append(f"{error}{_at(sizes)}")
                    continue
                trials.append(_Trial(sizes, inputs, expected, coarsest_float(graph)))
                passed += [sizes] * (sizes not in passed)
        except Error as error:  # a model need not take every size
            failures.append(str(error))
    if not trials:
        raise Error(f"the input model cannot be checked: {failures[0]}; or leave out --check")
    return trials
