"""Runs a candidate on the trials, and passes it, fails it, or declines to judge."""

import logging
import math
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import onnx

from eqsat_fusion.check.comparison import (
    TOLERANCES,
    Comparison,
    Key,
    Tolerance,
    coarsest_float,
    differences,
    is_blank,
    is_empty,
    tensors,
    title,
)
from eqsat_fusion.check.culprit import first_difference
from eqsat_fusion.check.noise import Noise
from eqsat_fusion.check.pins import Pins
from eqsat_fusion.check.rounding import Rerounded
from eqsat_fusion.check.subject import Subject, draws
from eqsat_fusion.check.trials import Trial, Trials
from eqsat_fusion.errors import Error
from eqsat_fusion.files import PathLike
from eqsat_fusion.frontends.onnx.file.model import Dims, Model, Shapes, Source, read_model
from eqsat_fusion.frontends.onnx.load import load_graph
from eqsat_fusion.frontends.onnx.runtimes import RUNTIMES, Runner
from eqsat_fusion.ir.graph import Graph
from eqsat_fusion.ir.types import FLOAT32, FLOAT64, FLOATS

log = logging.getLogger("eqsat_fusion")

_FLOOR_SHARE = 0.01  # of an output's largest value; a higher floor would let tiny outputs be any


def check_export(
    model: Source,
    exported: PathLike | onnx.ModelProto,
    dims: Dims = None,
    shapes: Shapes = None,
    inputs: Mapping[str, Any] | None = None,
    tolerance: float | None = None,
) -> Comparison:
    """Run both models on `inputs`, or on samples: at three sizes, if a dimension is unbound."""
    model = read_model(model)
    with _folder() as folder:
        seeds = _seeds(model)
        original = Subject(model, folder, seeds)
        trials = Trials(original)
        if inputs is None:
            graph = trials.add_sizes(model, dims, shapes)
        else:
            trials.add_given(inputs)
            graph = load_graph(model, dims, shapes)
        original.close()  # two whole models are never in memory together
        # What ONNX Runtime could run before, it must still run.
        runtimes = tuple(RUNTIMES)[: list(RUNTIMES).index(original.runtime) + 1][::-1]
        source = exported if isinstance(exported, onnx.ModelProto) else Path(exported)
        candidate = Subject(source, folder, seeds, runtimes)
        return _Judge(original, graph, trials, tolerance, candidate).verdict(candidate.run)


def check_runner(
    model: Model,
    graph: Graph,
    run: Runner,
    inputs: Mapping[str, Any] | None = None,
    tolerance: float | None = None,
) -> Comparison:
    """As `check_export`, for a program that takes only the sizes of `graph`."""
    if absence := graph.absence():
        raise Error(absence)
    with _folder() as folder:
        original = Subject(model, folder)
        trials = Trials(original)
        if inputs is None:
            trials.add_ordinary(graph, {})
            trials.settle()
            trials.add_edges(graph, {})
        else:
            trials.add_given(inputs)
        original.close()
        return _Judge(original, graph, trials, tolerance).verdict(run)


@contextmanager
def _folder() -> Iterator[Path]:
    try:
        with tempfile.TemporaryDirectory(prefix="eqsat-fusion-") as folder:
            yield Path(folder)
    except OSError as error:
        raise Error(
            f"the check cannot write its copies of the model ({error.strerror}); "
            "set TMPDIR to a folder with room for them"
        ) from None


def _seeds(model: Model) -> dict[str, int] | None:
    nodes = draws(model.content) if isinstance(model.content, onnx.ModelProto) else []
    return {node.name: seed for seed, node in enumerate(nodes, 1) if node.name} if nodes else None


class _Judge:
    def __init__(
        self,
        original: Subject,
        graph: Graph,
        trials: list[Trial],
        tolerance: float | None,
        exported: Subject | None = None,
    ) -> None:
        self._original, self._exported, self._graph = original, exported, graph
        self._trials, self._given_tolerance = trials, tolerance
        self._precision = coarsest_float(graph)
        self._worst = 0.0
        self._measured: list[dict[Key, Noise]] = []  # by sample
        self._partly_judged: list[Trial] = []

    def verdict(self, run: Runner) -> Comparison:
        ordinary = sum(trial.is_ordinary for trial in self._trials)  # these come first
        for number, trial in enumerate(self._trials, 1):
            log.info("checking sample %s of %s", number, len(self._trials))
            try:
                noises = self._differing(self._outputs(run, trial), trial.expected)
                if noises and self._given_tolerance is None:
                    log.info("measuring the sensitivity to rounding on sample %s", number)
                    noises = self._with_noise(trial, noises)
                    self._measured.append(noises)
                    if any(noise.wild_share or noise.is_chaotic for noise in noises.values()):
                        self._partly_judged.append(trial)
            except Error as error:
                return Comparison(False, math.inf, f"{error}{trial.where}")
            for key, noise in noises.items():
                if not noise.is_settled:
                    return Comparison(False, self._worst, self._failure(trial, key, noise))
            if number == ordinary and (doubt := self._doubt()):
                return Comparison(False, self._worst, doubt, is_judged=False)
        return Comparison(True, self._worst, self._success())

    def _outputs(self, run: Runner, trial: Trial) -> dict[str, Any]:
        try:
            return run(trial.inputs)
        except Error:
            if not trial.is_uneven:
                raise
        # Whether ONNX Runtime takes such a sample hangs on which buffers it happens to share,
        # going by the names of sizes. The values are the export's own, so they are still judged.
        return self._unnamed.run(trial.inputs)

    @cached_property
    def _unnamed(self) -> Subject:
        assert self._exported is not None
        return self._exported.edited()

    def _differing(self, actual: Any, expected: Any, is_pinned: bool = False) -> dict[Key, Noise]:
        found = dict(differences(actual, expected, self._tolerance))
        if not is_pinned:
            self._worst = max([self._worst, *(difference.error for difference in found.values())])
        return {key: Noise(difference) for key, difference in found.items() if difference.fault}

    def _tolerance(self, key: Key, dtype: np.dtype) -> Tolerance:
        if self._given_tolerance is not None:
            return Tolerance(self._given_tolerance, 0, self._given_tolerance)
        # Half precision gets only its last place for free; the rest has to be measured.
        is_double = self._precision == dtype == FLOAT64
        own, usual, floor = TOLERANCES[FLOAT64 if is_double else FLOAT32]
        scale = self._scales.get(key) or 1.0
        own = max(own, float(ml_dtypes.finfo(dtype).eps))
        return Tolerance(own, usual, min(floor, _FLOOR_SHARE * scale))

    @cached_property
    def _scales(self) -> dict[Key, float]:
        scales: dict[Key, float] = {}
        for key, value in (each for trial in self._trials for each in tensors(trial.expected)):
            if value.dtype in FLOATS:
                largest = float(np.abs(value).max(initial=0, where=np.isfinite(value)))
                scales[key] = max(scales.get(key, 0.0), largest)
        return scales

    @cached_property
    def _pins(self) -> Pins | None:
        return None if self._exported is None else Pins(self._original, self._exported, self._graph)

    @cached_property
    def _rerounded(self) -> Rerounded:
        edits = [self._pins.pin] if self._pins else []
        # An export keeps its quantised ops as they were. A plan rounds inside them in its own way.
        return Rerounded(self._original, self._graph, *edits, nudges=self._exported is None)

    def _with_noise(self, trial: Trial, noises: dict[Key, Noise]) -> dict[Key, Noise]:
        inputs = trial.inputs
        if self._pins:
            inputs, expected = self._pins.answer(inputs)
            actual = self._pins.pinned_export.run(inputs)
            noises = self._differing(actual, expected, is_pinned=True)
            # A quantiser's input says more about where a fault lies than an output does.
            titles = self._pins.titles
            noises = dict(
                sorted(noises.items(), key=lambda item: titles.keys().isdisjoint(item[0]))
            )
        for outputs in self._rerounded.runs(inputs) if noises else ():
            values = dict(tensors(outputs))
            for key, noise in noises.items():
                noise.add(values.get(key))
            if all(noise.is_settled for noise in noises.values()):
                break
        return noises

    def _title(self, key: Key) -> str:
        titles = self._pins.titles if self._measured and self._pins else {}
        return titles[key[0]] if key and key[0] in titles else title(key)

    def _failure(self, trial: Trial, key: Key, noise: Noise) -> str:
        message = f"{self._title(key)} {noise.fault}{trial.where}"
        if noise.largest and math.isfinite(noise.error):
            message += f", and rounding alone moves it by up to {noise.largest:.2g}"
        elif self._measured and not noise.runs:
            message += ", and the effect of rounding could not be measured (see --tolerance)"
        if self._exported is None:
            return f"against {trial.runtime}, {message}"
        self._exported.close()
        if self._title(key) != title(key):
            return message
        both = self._original, self._exported
        return message + first_difference(*both, trial.inputs, self._precision)

    def _doubt(self) -> str:
        """Why the trials prove nothing about some output, if so."""
        ordinary = [trial for trial in self._trials if trial.is_ordinary]
        for name in ordinary[0].expected:
            if all(is_blank(trial.expected[name]) for trial in self._trials):
                return (
                    f"the input model gives only NaNs for {title((name,))}, so there is nothing "
                    "to compare; give it real inputs with --inputs FILE.npz"
                )
            is_static = dict(self._graph.outputs)[name].type.is_static
            if not is_static and all(is_empty(trial.expected[name]) for trial in self._trials):
                return (
                    f"{title((name,))} of the input model is empty on every sample, so there is "
                    "nothing to compare; give it real inputs with --inputs FILE.npz"
                )
        chaotic: dict[Key, list[Noise]] = {}
        for noises in self._measured:
            for key in (key for key in noises if noises[key].is_chaotic):
                chaotic.setdefault(key, []).append(noises[key])
        for key, found in chaotic.items():
            if 2 * len(found) >= len(ordinary):
                largest = max(noise.largest for noise in found)
                extent = f"by up to {largest:.2g}" if math.isfinite(largest) else "in shape or NaNs"
                return (
                    f"the model is too chaotic to judge: rounding alone changes "
                    f"{self._title(key)} of the input model {extent}, which would hide a fault; "
                    "try real inputs with --inputs, set a --tolerance, or leave out --check"
                )
        return ""

    def _success(self) -> str:
        first, count = self._trials[0], len({tuple(t.sizes.values()) for t in self._trials})
        where = f" at {count} sizes" if count > 1 else first.where
        message = f"the largest difference is {self._worst:.2g} under {first.runtime}{where}"
        if self._measured and self._pins:
            message += f"; with its {len(self._pins)} quantisers fed alike, only rounding is left"
        elif self._measured:
            largest = max(n.largest for noises in self._measured for n in noises.values())
            message += f"; rounding alone moves the input model by up to {largest:.2g}"
        if self._partly_judged:
            first, count = self._partly_judged[0], len(self._partly_judged)
            samples = f"{count} of {len(self._trials)} samples{first.where}"
            message += f"; some values are mere noise, and not judged, in {samples}"
        return message
