"""The state of the search in one independent part: the best choice and the best bound so far."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import replace

from eqsat_fusion.extract.frontier import Breadth, sweep
from eqsat_fusion.extract.graph import Picks
from eqsat_fusion.extract.greedy import greedy
from eqsat_fusion.extract.knots import affordable, knots, nodes_around, with_free
from eqsat_fusion.extract.landmarks import Ascent
from eqsat_fusion.extract.problem import relative_gap
from eqsat_fusion.extract.simplify import Reduced, reachable, undominated, usable, without_roots

# Sums that differ by less than this share are equal but for rounding.
ROUNDING = 1e-12
MAX_PASSES = 10
CORE_WIDTH = 32
# The share of the cost that a sweep may leave unproven, to stay narrow.
ALLOWANCE = 0.002
# Shrinking rebuilds the graph, which is not worth it if more than this share of the nodes stays.
MOST_KEPT = 0.8


class Search:
    def __init__(self, part: Reduced, deadline: float) -> None:
        self.part, self.graph, self.deadline = part, part.graph, deadline
        # An acyclic pick for every class, which includes the best choice.
        self.picks = greedy(self.graph)
        self.cost = self.graph.total(self.picks)
        self.bound = 0.0
        # The gap at which this part needs no more work.
        self.target = 0.0
        self.ascent: Ascent | None = None
        # The widest beam tried, and whether another could differ.
        self.width = 0
        self.can_widen = True
        # Whether the last sweep left out no state and no node.
        self.is_swept = False
        self.used_ilp = self.timed_out = False

    @property
    def solved(self) -> bool:
        return self.bound >= self.cost

    @property
    def gap(self) -> float:
        return relative_gap(self.cost, self.bound)

    def is_open(self, reserve: float = 0.0) -> bool:
        """Whether the gap is above the target, with more than `reserve` seconds left."""
        if self.gap <= self.target:
            return False
        if time.monotonic() + reserve >= self.deadline:
            self.timed_out = True
            return False
        return True

    def chosen(self) -> list[int]:
        """The best choice, as indices of the problem's nodes."""
        return [self.part.origin[node] for node in self.graph.reached(self.picks).values()]

    def offer(self, picks: Picks) -> bool:
        """Adopt an acyclic choice if it is cheaper, and say whether it was."""
        cost = self.graph.total(picks)
        if cost >= self.cost:
            return False
        self.picks.update(self.graph.reached(picks))
        self.cost = cost
        self.prove(self.bound)
        return True

    def prove(self, bound: float) -> None:
        is_met = bound >= self.cost - ROUNDING * abs(self.cost)
        self.bound = self.cost if is_met else max(self.bound, bound)

    def sweep(self, width: int, fallback: int | None = None) -> bool:
        """Run the frontier with at most `width` states, and say whether it found better."""
        scope = Breadth(width, fallback, ALLOWANCE * self.cost)
        swept = sweep(self.graph, self.picks, scope, self.deadline)
        if swept is None:
            self.timed_out = True
            return False
        improved = self.offer(swept.picks)
        self.width = swept.width
        self.is_swept = swept.bound > 0
        self.can_widen = swept.was_cut or (improved and not self.is_swept)
        self.prove(swept.bound)
        if self.is_swept and not self.solved:
            self._without_assumptions()
        return improved

    def sweep_without_knots(self, width: int, fallback: int) -> None:
        """Sweep as if no node needed the classes that tie large cycles, which gives a bound.

        Of those, a root is still paid for. Any other must be cheap, and the classes around it are
        then chosen again, to pay for it after all.
        """
        graph, allowance = self.graph, ALLOWANCE * self.cost
        tying = knots(graph)
        cheap = affordable(graph, tying, self.picks, allowance)
        if not (free := {*cheap, *set(graph.roots).intersection(tying)}):
            return
        scope = Breadth(width, fallback, allowance)
        swept = sweep(with_free(graph, free), self.picks, scope, self.deadline)
        if swept is None:
            self.timed_out = True
            return
        nodes = [*swept.picks.values(), *nodes_around(graph, cheap)]
        self.offer(self._core_picks(nodes, (), graph.cost))
        self.width, self.is_swept = swept.width, swept.bound > 0
        self.prove(swept.bound)
        if not self.solved:
            self._without_assumptions()

    def _without_assumptions(self) -> None:
        """An assumed class seemed free, so see whether the others in use can do without it."""
        graph, used = self.graph, set(self.graph.reached(self.picks))
        used |= {bundle for bundle in graph.bundles if used.issuperset(graph.below[bundle])}
        nodes = [n for c in used for n in graph.members[c] if used.issuperset(graph.children[n])]
        self.offer(self._core_picks(nodes, (), graph.cost))

    def sweep_core(self, nodes: Iterable[int], assumed: Iterable[int], hints: list[float]) -> None:
        """Sweep only `nodes` and the best choice, as if the `assumed` classes were needed anyway.

        The guide is the greedy choice when the nodes cost `hints`.
        """
        found = self.graph.reached(self._core_picks(nodes, assumed, hints))
        # Either choice may be the better one in each stretch of a long network, so cross them.
        crossed = self._core_picks(found.values(), (), hints)
        self.offer(found)
        self.offer(crossed)

    def _core_picks(
        self, nodes: Iterable[int], assumed: Iterable[int], hints: list[float]
    ) -> Picks:
        core = self._with_best(nodes)
        roots = [eclass for eclass in assumed if core.graph.members[eclass]]
        core = undominated(without_roots(core, [*core.graph.roots, *roots]))
        guide = greedy(replace(core.graph, cost=[hints[node] for node in core.origin]))
        swept = sweep(core.graph, guide, Breadth(CORE_WIDTH), self.deadline)
        self.timed_out |= swept is None
        picks = swept.picks if swept else guide
        return {eclass: core.origin[node] for eclass, node in picks.items()}

    def ascend(self) -> Ascent:
        """Raise the bound by dual ascent."""
        if self.ascent is None:
            self.ascent = Ascent(self.graph, list(self.graph.cost))
        while self.ascent.passes < MAX_PASSES and self.is_open() and self.ascent.climb():
            self.prove(self.ascent.bound)
        return self.ascent

    def shrink(self, bound: float, slacks: Sequence[float]) -> None:
        """Drop the nodes that no cheaper choice includes. A choice that includes a node costs at
        least `bound` plus that node's slack."""
        best = set(self.graph.reached(self.picks).values())
        limit = self.cost - bound + self.cost * ROUNDING
        kept = [node for node, slack in enumerate(slacks) if slack <= limit]
        if len(kept) > MOST_KEPT * len(slacks):
            return
        smaller = self._with_best(kept)
        self.graph = smaller.graph
        self.part = Reduced(self.graph, [self.part.origin[node] for node in smaller.origin], [])
        self.picks = greedy(self.graph)
        for node, old in enumerate(smaller.origin):
            if old in best:
                self.picks[self.graph.owner[node]] = node
        self.ascent, self.can_widen = None, True

    def _with_best(self, nodes: Iterable[int]) -> Reduced:
        kept = sorted({*nodes, *self.graph.reached(self.picks).values()})
        return reachable(usable(Reduced.whole(self.graph).keeping(kept)))
