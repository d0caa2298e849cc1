"""Chooses the samples of a check, and has the input model answer them."""

import logging
from collections.abc import Iterator, Mapping
from itertools import starmap
from typing import Any, NamedTuple

import numpy as np

from eqsat_fusion.check.comparison import is_blank
from eqsat_fusion.check.samples import Style, inputs_for
from eqsat_fusion.check.subject import Subject, runnable
from eqsat_fusion.errors import Error
from eqsat_fusion.frontends.onnx.file.model import Dims, Model, Shapes, Source, read_model
from eqsat_fusion.frontends.onnx.foreign import If
from eqsat_fusion.frontends.onnx.load import load_near
from eqsat_fusion.frontends.onnx.runtimes import RUNTIMES, Session
from eqsat_fusion.ir.dims import Symbolic
from eqsat_fusion.ir.graph import Graph

log = logging.getLogger("eqsat_fusion")

_SIZES = 3
_SHARERS = 3  # of the axes that share a name, so many are shortened, each in its turn


class Outputs(dict[str, Any]):
    """Outputs by name. `runtime` is "ONNX Runtime" or "the reference evaluator"."""

    runtime = ""


def reference_outputs(model: Source, inputs: Mapping[str, Any]) -> Outputs:
    """What the model gives as it stands, with no optimisation."""
    session = Session(runnable(read_model(model)))
    outputs = Outputs(session.run(inputs))
    outputs.runtime = session.runtime
    return outputs


class Trial(NamedTuple):
    inputs: Mapping[str, Any]
    expected: dict[str, Any]
    runtime: str
    sizes: dict[str, int]
    label: str
    is_ordinary: bool  # rather than an edge, at which a model may well be ill-conditioned
    is_uneven: bool = False  # whether axes of one name have different sizes

    @property
    def where(self) -> str:
        return _where(self.sizes, self.label)


def _where(sizes: Mapping[str, int], label: str = "") -> str:
    parts = filter(None, [*(f"{name}={size}" for name, size in sizes.items()), label])
    listed = ", ".join(parts)
    return listed and f" ({listed})"


class Trials(list[Trial]):
    """The samples that the input model accepts. It need not accept all that are tried."""

    def __init__(self, original: Subject) -> None:
        self._original, self._refusals = original, list[str]()

    def add_given(self, inputs: Mapping[str, Any]) -> None:
        if not self._add(inputs, {}, "on the given inputs"):
            raise Error(f"the input model fails: {self._refusals[0]}; give other --inputs")
        self.settle()

    def add_sizes(self, model: Model, dims: Dims, shapes: Shapes) -> Graph:
        """Samples at up to three sizes. Returns the graph at one of them."""
        tried, passed = list[dict[str, int]](), list[tuple[Graph, dict[str, int]]]()
        nominal = model.unbound(dims, shapes)
        first = load_near(model, dims, shapes, nominal)
        # Where values decide how long the output is, as in speech, random ones can make it huge.
        is_data_sized = not all(tensor.type.is_static for _, tensor in first[0].outputs)
        for proposed in _other_sizes(nominal, is_data_sized):
            wanted = model.unbound(dims, shapes, proposed)
            if wanted in tried or len(passed) == _SIZES:
                continue
            tried.append(wanted)
            try:
                graph, sizes = (
                    first if wanted == nominal else load_near(model, dims, shapes, wanted)
                )
                if all(sizes != other for _, other in passed) and self.add_ordinary(graph, sizes):
                    passed.append((graph, sizes))
            except Error as error:
                self._refusals.append(str(error))
        self.settle()
        passed = [each for each in passed if any(trial.sizes == each[1] for trial in self)]
        # The second sizes are small, and have a batch in which one row can differ from the rest.
        graph, sizes = passed[:2][-1]
        self.add_edges(graph, sizes)
        self._add_unequal(model, next(t for t in self if t.sizes == sizes))
        return graph

    def add_ordinary(self, graph: Graph, sizes: dict[str, int]) -> bool:
        first, has_branches = len(self), any(isinstance(n.foreign, If) for n in graph.nodes)
        for seed in range(first, first + 1 + has_branches):
            self._add(inputs_for(graph, seed), sizes)
            if self[first:] and any(map(is_blank, self[-1].expected.values())):
                self._add(inputs_for(graph, seed, Style.POSITIVE), sizes, Style.POSITIVE.value)
        return len(self) > first

    def add_edges(self, graph: Graph, sizes: dict[str, int]) -> None:
        seen = [inputs_for(graph, 0)]
        for style in (Style.ZEROS, Style.BOUNDS, Style.SIGNED, Style.MASKED):
            inputs = inputs_for(graph, 0, style)
            if not any(_are_equal(inputs, other) for other in seen):
                seen.append(inputs)
                self._add(inputs, sizes, style.value, is_ordinary=False)

    def settle(self) -> None:
        """Keep to the best runtime that has run a sample so far."""
        if not self:
            raise Error(
                f"the input model cannot be checked: {self._refusals[0]}; "
                "give it inputs that it takes with --inputs FILE.npz"
            )
        best = min((trial.runtime for trial in self), key=list(RUNTIMES).index)
        self[:] = [trial for trial in self if trial.runtime == best]
        self._original.keep_to(best)

    def _add_unequal(self, model: Model, trial: Trial) -> None:
        """Runtimes do not hold axes of one name to one size, and exporters reuse names freely."""
        axes: dict[Symbolic, list[tuple[str, int]]] = {}
        for name, declared in model.input_types.items():
            for axis, dim in enumerate(declared.known_shape or ()):
                if isinstance(dim, Symbolic) and dim.name in trial.sizes:
                    axes.setdefault(dim, []).append((name, axis))
        shared = (place for places in axes.values() if places[1:] for place in places[:_SHARERS])
        for name, axis in shared:
            value = trial.inputs[name]
            for size in sorted({1, value.shape[axis] - 1} & set(range(1, value.shape[axis]))):
                inputs = {**trial.inputs, name: value.take(range(size), axis)}
                label = f"but {size} on axis {axis} of {name!r}"
                if self._add(inputs, trial.sizes, label, is_ordinary=False):
                    self[-1] = self[-1]._replace(is_uneven=True)

    def _add(
        self,
        inputs: Mapping[str, Any],
        sizes: dict[str, int],
        label: str = "",
        is_ordinary: bool = True,
    ) -> bool:
        log.info("running the input model on sample %s", len(self) + 1)
        try:
            expected = self._original.run(inputs)
        except Error as error:
            self._refusals.append(f"{error}{_where(sizes)}")
            return False
        self.append(Trial(inputs, expected, self._original.runtime, sizes, label, is_ordinary))
        return True


def _are_equal(one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    return all(np.array_equal(value, other[name]) for name, value in one.items())


def _other_sizes(nominal: Mapping[str, int], small_first: bool) -> Iterator[dict[str, int]]:
    """The nominal sizes, then sizes that all differ, then ever more cautious ones."""

    def sized(leading: int, inner: int, step: int) -> dict[str, int]:
        return {
            name: (leading if size == 1 else inner) + step * place
            for place, (name, size) in enumerate(nominal.items())
        }

    if small_first:
        yield from starmap(sized, ((1, 24, 0), (2, 7, 1), (3, 16, 0)))
    yield dict(nominal)
    yield from starmap(sized, ((2, 37, 1), (3, 64, 0), (2, 32, 0), (1, 224, 0), (1, 16, 0)))
    for leading, inner in ((2, 0), (3, 0), (1, 1), (2, 2), (3, 3), (4, 4)):
        yield {name: leading if size == 1 else inner or size for name, size in nominal.items()}
