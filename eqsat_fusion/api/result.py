"""A fused program, and all that can be done with it."""

from __future__ import annotations

import logging
import time
from collections import Counter
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx

from eqsat_fusion import explore
from eqsat_fusion.api import summary
from eqsat_fusion.api.collector import no_full_collections
from eqsat_fusion.display import Drawable
from eqsat_fusion.egraph.snapshot import ENode
from eqsat_fusion.errors import Error
from eqsat_fusion.extract import write_gym
from eqsat_fusion.extract.extractors import OUT_OF_TIME
from eqsat_fusion.files import PathLike, Sources, require_unread
from eqsat_fusion.fusion.baseline import baseline_plan, unrewritten
from eqsat_fusion.fusion.explain import explain
from eqsat_fusion.fusion.plan import Cost, Kernel, Plan
from eqsat_fusion.fusion.planner import Planner, Request
from eqsat_fusion.fusion.pricing import Tilings
from eqsat_fusion.fusion.run import run_plan
from eqsat_fusion.ir.evaluate import bind_sizes, ordered_inputs
from eqsat_fusion.ir.graph import Graph
from eqsat_fusion.ir.tensor import Tensor
from eqsat_fusion.targets.npu.program import Program
from eqsat_fusion.targets.npu.schedule.schedules import lower
from eqsat_fusion.targets.npu.sim.simulation import Simulation
from eqsat_fusion.targets.onnx.write.model import to_model
from eqsat_fusion.targets.onnx.write.opsets import Opset
from eqsat_fusion.targets.onnx.write.saving import save_model

if TYPE_CHECKING:
    from eqsat_fusion.api.saturated import Saturated

log = logging.getLogger("eqsat_fusion")


class Result(Drawable):
    """Made by `ef.optimize` and by `Saturated.extract`."""

    @no_full_collections()
    def __init__(
        self, saturated: Saturated, request: Request, tilings: Tilings, sources: Sources
    ) -> None:
        self._sources = sources
        self.saturated, self.hardware, self._request = saturated, request.hardware, request
        planner = Planner(saturated.snapshot, request, tilings)
        started = time.perf_counter()
        plain = unrewritten(saturated.graph)
        self.baseline_plan = baseline_plan(plain, request.hardware, tilings)
        self.seconds = saturated.seconds | {"baseline": time.perf_counter() - started}
        self._searched = self._selection = planner.select(saturated.snapshot)
        self.seconds |= self._searched.seconds
        if request.is_free and _is_worse(self.cost, self.baseline):
            self._selection = Planner(plain, request, tilings).select(plain)
        self._other_size: tuple[dict[str, int], Result] | None = None

    @property
    def plan(self) -> Plan:
        return self._selection.plan

    @property
    def kernels(self) -> list[Kernel]:
        """In launch order. The kernels of a body follow the node that runs it."""
        return list(self.plan.kernels())

    @property
    def cost(self) -> Cost:
        return self.plan.cost

    @property
    def baseline(self) -> Cost:
        return self.baseline_plan.cost

    @cached_property
    def changed(self) -> bool:
        """Whether anything was rewritten or fused."""
        steps = [step for scope in self._selection.with_inner() for step, _ in scope.steps]
        return summary.op_count(self.plan) != summary.op_count(self.baseline_plan) or any(
            len(step.nodes) > 1 or (step.cost.launches and step.nodes[0].source is None)
            for step in steps
        )

    @property
    def gap(self) -> float | None:
        """The share of the cost that another choice among the candidates could still save."""
        cost, bound = self._selection.objective, self._searched.lower_bound
        if bound is None or (cost and not bound):  # a bound of zero proves nothing
            return None
        return max(0.0, (cost - bound) / cost) if cost else 0.0

    @property
    def method(self) -> str:
        """The extractor, and whether its search was exact, a beam, or cut short."""
        notes = [self._searched.extraction.method]
        if not all(scope.enumeration.is_complete for scope in self._searched.with_inner()):
            notes.append("fewer candidates, for lack of time")
        if self._selection is not self._searched:
            notes.append("no better than the baseline, which is used")
        return "; ".join(notes)

    @property
    def is_out_of_time(self) -> bool:
        """Whether the time limit cut the choice of kernels short, in any body."""
        return any(
            not scope.enumeration.is_complete or OUT_OF_TIME in scope.extraction.method
            for scope in self._searched.with_inner()
        )

    @property
    def chosen(self) -> set[ENode]:
        return {node for scope in self._selection.with_inner() for node in scope.chosen.values()}

    @cached_property
    def rules(self) -> dict[str, str]:
        """The rules that the plan relies on, each with its label."""
        used = {rule for scope in self._selection.with_inner() for rule in scope.rules()}
        labels = self.saturated.snapshot.labels
        return {rule: labels[rule] for rule in sorted(used) if rule in labels}

    @cached_property
    def recognised(self) -> dict[str, int]:
        """How many of each activation and norm were found spelled out."""
        counts = (scope.enumeration.forms.recognised() for scope in self._selection.with_inner())
        return dict(sum(counts, Counter()))

    def explain(self, name: str | Tensor) -> str:
        """Why this node or tensor was fused or stored."""
        text = name.name if isinstance(name, Tensor) else name
        try:
            return explain(self._selection, text)
        except Error:
            if not (text and self.saturated.model.has_name(text)):
                raise
            return f"{text} is gone: it was folded into a constant, or no output depends on it."

    def run(self, inputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """The fused program, in numpy."""
        return run_plan(self._sized_for(inputs).plan, inputs)

    def lower(self, schedule: str = "best") -> Program:
        """The uOps. `schedule` is "best", "naive" or "resident"."""
        log.info("lowering %s launches", f"{self.cost.launches:,}")
        program = lower(self.plan, self.hardware, schedule)
        program.sources = self._sources
        return program

    def simulate(
        self, inputs: Mapping[str, Any] | None = None, schedule: str = "best"
    ) -> Simulation:
        """Time the uOps and, given inputs, execute them."""
        program = (self if inputs is None else self._sized_for(inputs)).lower(schedule)
        log.info("simulating")
        return program.simulate(inputs)

    def to_onnx(self, opset: Opset = None, dialect: str = "standard") -> onnx.ModelProto:
        """The model with the fewest nodes that launch work, right at every unbound size."""
        return to_model(self._runtime_graph(opset, dialect), opset, dialect)

    def save_onnx(
        self,
        path: PathLike,
        opset: Opset = None,
        dialect: str = "standard",
        verify: Callable[[Path], None] | None = None,
    ) -> None:
        """`to_onnx` as a file, of any size. If `verify(draft)` raises, nothing is written."""
        graph = self._runtime_graph(opset, dialect)
        log.info("writing %s", path)
        save_model(graph, path, opset, dialect, verify, self._sources)

    def save_egraph(self, path: PathLike) -> None:
        """The candidate kernels and their costs, in extraction-gym's JSON format."""
        require_unread(path, self._sources)
        write_gym(self._searched.problem, path)

    def show(self, around: str | None = None, size: int | None = None) -> explore.View:
        """The table, and the `size` kernels nearest to the tensor or node `around`."""
        return explore.plan_view(self.plan, self.saturated.graph, around, size, str(self))

    def show_egraph(self, around: str | None = None, size: int | None = None) -> explore.View:
        """The e-graph near `around`, with this result's choice highlighted."""
        snapshot = self.saturated.snapshot
        return explore.egraph_view(snapshot, self.chosen, self.hardware.name, around, size)

    def save_report(self, path: PathLike, around: str | None = None) -> None:
        """One self-contained HTML file with the table, the views and the plots."""
        require_unread(path, self._sources)
        log.info("writing %s", path)
        explore.write_report(self, path, around)

    def compile(self, threads: int | None = None) -> Callable[[Mapping[str, Any]], dict[str, Any]]:
        """The same plan as native code."""
        from eqsat_fusion.targets.cpu import compile_plan

        return compile_plan(self.plan, threads)

    @no_full_collections()
    def _runtime_graph(self, opset: Opset, dialect: str) -> Graph:
        from eqsat_fusion.targets.onnx.export import runtime_graph

        snapshot = self.saturated.symbolic_snapshot
        return runtime_graph(snapshot, opset, dialect, self._request.time_limit)

    def _sized_for(self, inputs: Mapping[str, Any]) -> Result:
        """Kernels have sizes built in, so inputs of other sizes get a plan of their own."""
        saturated = self.saturated
        if not saturated.nominal_sizes:
            return self
        model = saturated.model
        types = model.bound_types(model.sizes(saturated.dims, saturated.shapes), saturated.shapes)
        sizes: dict[str, int] = {}
        given = ordered_inputs(types, model.defaults, inputs)
        for declared, value in zip(types.values(), given, strict=True):
            bind_sizes(declared, value, sizes)
        if sizes.items() <= saturated.nominal_sizes.items():
            return self
        last = self._other_size
        if last is None or last[0] != sizes:
            resized = Result(saturated.resized(sizes), self._request, {}, self._sources)
            last = self._other_size = sizes, resized
        return last[1]

    def __str__(self) -> str:
        return summary.as_text(self)

    __repr__ = __str__


def _is_worse(cost: Cost, baseline: Cost) -> bool:
    does_more = cost.launches > baseline.launches and cost.dram_bytes > baseline.dram_bytes
    return does_more or cost.cycles > baseline.cycles
