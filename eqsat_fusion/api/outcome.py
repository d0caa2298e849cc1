"""What the choice of kernels came to: the plan, its costs, and how it came about."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property

from eqsat_fusion.api.collector import no_full_collections
from eqsat_fusion.api.saturation import Saturation
from eqsat_fusion.egraph.snapshot import ENode, Snapshot
from eqsat_fusion.errors import Error
from eqsat_fusion.extract.extractors import OUT_OF_TIME
from eqsat_fusion.files import Sources
from eqsat_fusion.fusion.baseline import baseline_plan, unrewritten
from eqsat_fusion.fusion.explain import explain
from eqsat_fusion.fusion.objective import Objective
from eqsat_fusion.fusion.plan import Cost, Kernel, Plan
from eqsat_fusion.fusion.planner import Planner, Request
from eqsat_fusion.fusion.symbolic import symbolic_plan
from eqsat_fusion.ir.tensor import Tensor
from eqsat_fusion.ir.types import packed_bytes
from eqsat_fusion.targets.cpu.prices import Processor
from eqsat_fusion.targets.npu.hardware import Hardware


class Outcome:
    _is_export_late = False

    @no_full_collections()
    def __init__(
        self, saturated: Saturation, hardware: Hardware, request: Request, sources: Sources
    ) -> None:
        self._sources, self.objective = sources, request.objective.name
        self.saturated, self.hardware, self._request = saturated, hardware, request
        planner = Planner(saturated.snapshot, request)
        started = time.perf_counter()
        plain = unrewritten(saturated.graph)
        self.baseline_plan = baseline_plan(plain, request.target, request.objective)
        self.seconds = saturated.seconds | {"baseline": time.perf_counter() - started}
        self._searched = self._selection = planner.select(saturated.snapshot)
        self.seconds |= self._searched.seconds
        if request.is_free and _is_worse(self.cost, self.baseline, request.objective):
            self._selection = Planner(plain, request).select(plain)

    @property
    def plan(self) -> Plan:
        return self._selection.plan

    @cached_property
    @no_full_collections()
    def native_plan(self) -> Plan:
        """The plan to compile. Unbound sizes, and those that data decides, stay symbolic in it."""
        if not self.saturated.has_symbolic_ops:
            return self.plan
        snapshot = self.saturated.native_snapshot
        hardware = self.hardware if self.hardware.target == "cpu" else Hardware.load("cpu")
        target = Processor(hardware, snapshot.graph.nominal_sizes)
        return symbolic_plan(snapshot, replace(self._request, target=target))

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
        return op_count(self.plan) != op_count(self.baseline_plan) or any(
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
            notes.append("fewer cuts, and so fewer candidates, for lack of time")
        if self._selection is not self._searched:
            notes.append("no better than the baseline, which is used")
        return "; ".join(notes)

    @property
    def is_out_of_time(self) -> bool:
        """Whether the time limit cut the choice of kernels, or of an export's forms, short."""
        return self._is_export_late or any(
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
    def weight_bytes(self) -> tuple[int, int]:
        """Of the constants that the input's ops read, and of those that the plan reads."""
        before = after = 0
        for scope in self._selection.with_inner():
            snapshot = scope.snapshot
            before += _constant_bytes(snapshot, (node for node in snapshot.nodes if node.source))
            after += _constant_bytes(snapshot, scope.chosen.values())
        return before, after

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


def op_count(plan: Plan) -> int:
    return sum(len(step.ops) + sum(map(op_count, step.bodies)) for step in plan.steps)


def _constant_bytes(snapshot: Snapshot, nodes: Iterable[ENode]) -> int:
    constants = {snapshot.classes[child].constant for node in nodes for child in node.children}
    types = (each.type for each in constants if each and each.type.is_regular)
    return sum(packed_bytes(each.size, each.dtype) for each in types)


def _is_worse(cost: Cost, baseline: Cost, objective: Objective) -> bool:
    does_more = cost.launches > baseline.launches and cost.dram_bytes > baseline.dram_bytes
    is_dearer = objective.measure(cost) > objective.measure(baseline)
    return is_dearer or (does_more and objective.is_speed)
