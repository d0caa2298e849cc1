"""Reads a model, and saturates it."""

from __future__ import annotations

import logging
import time
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

from eqsat_fusion.api.arguments import checked_count
from eqsat_fusion.api.collector import no_full_collections
from eqsat_fusion.egraph import Limits, saturate_graph
from eqsat_fusion.egraph.snapshot import Snapshot
from eqsat_fusion.frontends.onnx.convert.fused import holds_fused
from eqsat_fusion.frontends.onnx.file.model import Dims, Shapes, Source, read_model
from eqsat_fusion.frontends.onnx.load import load_for_export, load_for_native, load_graph, load_near
from eqsat_fusion.ir.dims import Symbolic, symbols
from eqsat_fusion.ir.graph import Graph
from eqsat_fusion.ir.quantisation import holds_quantised

log = logging.getLogger("eqsat_fusion")


@dataclass(frozen=True)
class Settings:
    math: str
    rules: tuple[str, ...]
    without: tuple[str, ...]
    time_limit: float
    node_limit: int | None
    iteration_limit: int | None

    def saturate(self, graph: Graph, fusion: bool = True, is_question: bool = False) -> Snapshot:
        limits = Limits(seconds=self.time_limit)
        if self.node_limit is not None:
            limits = replace(limits, nodes=checked_count("node_limit", self.node_limit))
        if self.iteration_limit is not None:
            iterations = checked_count("iteration_limit", self.iteration_limit)
            limits = replace(limits, iterations=iterations)
        return saturate_graph(
            graph,
            math=self.math,
            rules=self.rules,
            without=self.without,
            limits=limits,
            fusion=fusion,
            is_question=is_question,
        )


def _axis_sizes(symbolic: Graph, sized: Graph) -> dict[str, int]:
    """The size that each symbolic axis of an input has in the sized graph."""
    return {
        dim.name: size
        for one, other in zip(symbolic.inputs, sized.inputs, strict=True)
        for dim, size in zip(one.type.known_shape or (), other.type.known_shape or (), strict=True)
        if isinstance(dim, Symbolic) and dim.name is not None and isinstance(size, int)
    }


def _has_symbolic_ops(graph: Graph) -> bool:
    return any(
        any(map(_has_symbolic_ops, node.bodies))
        if node.foreign is not None
        else bool(symbols(node.shapes))
        for node in graph.live_nodes()
    )


class Saturation:
    @no_full_collections()
    def __init__(self, source: Source, dims: Dims, shapes: Shapes, settings: Settings) -> None:
        log.info("reading the model")
        started = time.perf_counter()
        model = read_model(source)
        if isinstance(source, Graph):  # the user may go on building it
            model = read_model(load_graph(model))
        self.model, self.settings = model, settings
        rule_files = {Path(path).absolute(): "a rule file" for path in settings.rules}
        self._sources = {**rule_files, **model.sources}
        wanted = model.unbound(dims, shapes)
        self.dims, self.shapes = dict(dims or {}), dict(shapes or {})
        self.graph, self.nominal_sizes = load_near(model, dims, shapes, wanted)
        imported = time.perf_counter()
        log.info("saturating %s ops", f"{len(self.graph.nodes):,}")
        self.snapshot = settings.saturate(self.graph)
        self.seconds = {"import": imported - started, "saturate": time.perf_counter() - imported}

    @property
    def stop_reason(self) -> str:
        """One of "saturated", "node_limit", "iteration_limit" and "time_limit"."""
        return self.snapshot.stop_reason

    @property
    def node_count(self) -> int:
        """Inputs and constants count as one e-node each."""
        return sum(max(1, len(eclass.nodes)) for eclass in self.snapshot.classes)

    @property
    def rule_matches(self) -> dict[str, int]:
        """How often each rule fired, most first."""
        return dict(
            sum((Counter(i.matches) for i in self.snapshot.iterations), Counter()).most_common()
        )

    @property
    def rule_drops(self) -> dict[str, dict[str, int]]:
        """For each rule that had matches dropped: the reasons, and how often each held."""
        return {rule: dict(why.most_common()) for rule, why in self.snapshot.drops.items()}

    @property
    def rule_times(self) -> dict[str, float]:
        """The seconds that each rule took, most first."""
        return dict(
            sum((Counter(i.seconds) for i in self.snapshot.iterations), Counter()).most_common()
        )

    @cached_property
    def symbolic_snapshot(self) -> Snapshot:
        """The e-graph to export: unbound sizes stay symbolic, and quantised and fused ops whole."""
        if not self.nominal_sizes and not (holds_quantised(self.graph) or holds_fused(self.model)):
            return self.snapshot
        log.info("saturating with symbolic sizes")
        graph = load_for_export(self.model, self.dims, self.shapes)
        graph.set_nominal_sizes(self.nominal_sizes | _axis_sizes(graph, self.graph))
        # The halves of a norm and the integer products serve only kernels: no export holds them.
        settings = replace(
            self.settings, without=(*self.settings.without, "split-norm", "quantised")
        )
        return settings.saturate(graph, fusion=False)

    @property
    def has_symbolic_ops(self) -> bool:
        """Whether a dimension is unbound, or an op of the table has a size that data decides."""
        return bool(self.nominal_sizes) or _has_symbolic_ops(self.graph)

    @cached_property
    def native_snapshot(self) -> Snapshot:
        """The e-graph of kernels that take their sizes when they run."""
        log.info("saturating with symbolic sizes")
        graph = load_for_native(self.model, self.dims, self.shapes)
        graph.set_nominal_sizes(dict(self.nominal_sizes))
        return self.settings.saturate(graph)

    def resized(self, dims: dict[str, int]) -> Self:
        """The same model with unbound dimensions at other sizes."""
        return type(self)(self.model, self.dims | dims, self.shapes, self.settings)
