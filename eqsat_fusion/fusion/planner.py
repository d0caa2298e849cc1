"""From a saturated e-graph to the cheapest plan: enumerate kernels, extract, assemble."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

from eqsat_fusion.egraph import origins, rules_used
from eqsat_fusion.egraph.snapshot import ENode, Snapshot
from eqsat_fusion.errors import Error
from eqsat_fusion.extract import Extraction, Infeasible, Problem, extract
from eqsat_fusion.fusion.assembly import Steps, assemble
from eqsat_fusion.fusion.candidates import DEFAULT_CUTS
from eqsat_fusion.fusion.covering import Covering, covering, revealing
from eqsat_fusion.fusion.cuts import joins
from eqsat_fusion.fusion.names import places
from eqsat_fusion.fusion.objective import SPEED, Objective
from eqsat_fusion.fusion.passes import Pool
from eqsat_fusion.fusion.plan import Plan
from eqsat_fusion.fusion.pricing import Pricer
from eqsat_fusion.fusion.target import Target

Extractor = str | Callable[[Problem], Mapping[int, int]]
ENUMERATION_SHARE = 0.7  # of the time limit; after it, fewer cuts are kept
WHOLE_SHARE = 0.7  # of the time then left, for the search among all layers' candidates


@dataclass(frozen=True)
class Request:
    target: Target
    objective: Objective = SPEED
    extractor: Extractor = "auto"
    keep: tuple[str, ...] = ()
    inline: tuple[str, ...] = ()
    cuts: int = DEFAULT_CUTS
    time_limit: float = math.inf

    @property
    def is_free(self) -> bool:
        """Whether the user leaves the choice to us, so that the baseline would do as an answer."""
        return not self.inline and self.objective.function is None and not callable(self.extractor)


@dataclass(eq=False)
class Selection:
    """The plan for one graph, with how it came about."""

    plan: Plan
    enumeration: Pool
    problem: Problem
    extraction: Extraction
    steps: Steps
    bodies: list[tuple[Selection, int]]  # each with how often it is taken to run
    seconds: dict[str, float]  # by stage

    @property
    def snapshot(self) -> Snapshot:
        return self.enumeration.forms.snapshot

    @property
    def chosen(self) -> dict[int, ENode]:
        return _chosen(self.steps)

    @property
    def objective(self) -> float:
        return self.extraction.cost + sum(body.objective * trips for body, trips in self.bodies)

    @property
    def lower_bound(self) -> float | None:
        total = self.extraction.lower_bound
        for body, trips in self.bodies:
            bound = body.lower_bound
            total = None if total is None or bound is None else total + bound * trips
        return total

    def with_inner(self) -> Iterator[Selection]:
        """This selection and those of its bodies, at any depth."""
        yield self
        for body, _ in self.bodies:
            yield from body.with_inner()

    def rules(self) -> set[str]:
        """The rules that the plan relies on, outside its bodies."""
        used = set(rules_used(self.snapshot, self.chosen))
        for candidate, _ in self.steps:
            used |= {rule for _, _, rule in joins(self.snapshot, candidate.cut)}
            used |= {rule for node in candidate.nodes for rule in node.rules}
            used |= self.enumeration.pricer.algorithm_rules(candidate)
        return used


def _chosen(steps: Steps) -> dict[int, ENode]:
    return {node.eclass: node for candidate, _ in steps for node in candidate.nodes}


class Planner:
    def __init__(self, snapshot: Snapshot, request: Request) -> None:
        self.outermost, self.request = snapshot, request
        now = time.monotonic()
        self.deadline = now + request.time_limit
        self.enumeration_deadline = now + ENUMERATION_SHARE * request.time_limit
        self.kept = {place: name for name in request.keep for place in places(snapshot, name)}
        self.inlined = {place: name for name in request.inline for place in places(snapshot, name)}
        for (scope, eclass), name in self.inlined.items():
            outputs = {scope.class_of[tensor] for _, tensor in scope.graph.outputs}
            for is_stored, reason in (
                ((scope, eclass) in self.kept, "it is also in keep"),
                (eclass in outputs, "it is, or equals, an output of its graph"),
                (not scope.classes[eclass].nodes, "it is, or equals, an input or a constant"),
            ):
                if is_stored:
                    raise Error(f"{name!r} cannot be inlined: {reason}; take it out of inline")

    def enumerate(self, snapshot: Snapshot, also: tuple[int, ...] = ()) -> Pool:
        keep = [eclass for scope, eclass in self.kept if scope is snapshot]
        inline = [eclass for scope, eclass in self.inlined if scope is snapshot]
        outputs = [snapshot.class_of[tensor] for _, tensor in snapshot.graph.outputs]
        request, is_body = self.request, snapshot is not self.outermost
        pricer = Pricer(snapshot, request.target, request.objective, request.keep, is_body)
        roots = [*outputs, *keep, *also, *revealing(pricer).values()]
        return Pool(pricer, roots, keep, inline, request.cuts, self.enumeration_deadline)

    def select(self, snapshot: Snapshot) -> Selection:
        started = time.perf_counter()
        enumeration = self.enumerate(snapshot)
        cover = covering(enumeration)
        seconds = {"candidates": time.perf_counter() - started}
        inner = {
            node: [self.select(body) for body in node.bodies]
            for nodes in enumeration.forms.nodes.values()
            for node in nodes
            if node.bodies
        }
        started = time.perf_counter()
        try:
            extraction = self._extract(cover)
        except Infeasible as failure:
            raise self._impossible(enumeration, enumeration.pricer.names[failure.eclass]) from None
        steps = cover.chosen(extraction.choices)
        chosen = _chosen(steps)
        covered = {node.eclass: found for node, found in origins(snapshot, chosen).items()}
        plans = {node: [body.plan for body in bodies] for node, bodies in inner.items()}
        plan = assemble(enumeration.pricer, steps, covered, plans)
        seconds["extract"] = time.perf_counter() - started
        bodies = [
            pair
            for node in chosen.values()
            if node.bodies and node.source and node.source.foreign
            for pair in zip(inner[node], node.source.foreign.trips(), strict=True)
        ]
        for body, _ in bodies:
            seconds = {stage: seconds[stage] + body.seconds[stage] for stage in seconds}
        return Selection(plan, enumeration, cover.problem, extraction, steps, bodies, seconds)

    def _extract(self, cover: Covering) -> Extraction:
        """A search that stops short of the optimum may do better among fewer candidates."""
        problem, extractor = cover.problem, self.request.extractor
        ends = cover.layer_ends if extractor == "auto" else []
        best = extract(problem, extractor, self._time_left() * (WHOLE_SHARE if ends else 1))
        for end in reversed(ends):
            if best.gap == 0:
                break
            with suppress(Infeasible):
                part = replace(problem, nodes=problem.nodes[:end])
                other = extract(part, extractor, self._time_left())
                if other.cost < best.cost:
                    best = replace(best, choices=other.choices, cost=other.cost)
        return best

    def _time_left(self) -> float:
        return max(0.0, self.deadline - time.monotonic())

    def _impossible(self, enumeration: Pool, root: str) -> Error:
        snapshot = enumeration.forms.snapshot
        inlined = [name for (scope, _), name in self.inlined.items() if scope is snapshot]
        if inlined:
            return Error(
                f"no plan for {root!r} keeps {', '.join(map(repr, inlined))} on chip: no rule "
                "joins it to every reader, or that kernel does not fit; take it out of "
                "inline, and ask explain why it is stored"
            )
        for node, failure in enumeration.failures.items():
            return failure.error(node.op)
        return Error(f"the cost function forbids every way to compute {root!r}; allow one")
