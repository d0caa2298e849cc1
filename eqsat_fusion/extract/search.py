"""The state of the search in one independent part: the best choice and the best bound so far."""

import time
from collections.abc import Sequence
from dataclasses import replace

from eqsat_fusion.extract.frontier import sweep
from eqsat_fusion.extract.graph import Picks
from eqsat_fusion.extract.greedy import greedy
from eqsat_fusion.extract.landmarks import Ascent
from eqsat_fusion.extract.simplify import Reduced, reachable, usable

# Sums that differ by less than this share are equal but for rounding.
ROUNDING = 1e-12
MAX_PASSES = 64
# The ascent ends with a pass that closes less than this share of the gap.
LEAST_GAIN = 0.002


class Search:
    def __init__(self, part: Reduced, deadline: float) -> None:
        self.part, self.graph, self.deadline = part, part.graph, deadline
        # An acyclic pick for every class, which includes the best choice.
        self.picks = greedy(self.graph)
        self.cost = self.graph.total(self.picks)
        self.bound = 0.0
        self.ascent: Ascent | None = None
        # The widest beam tried, whether a wider one could differ, and the last sweep's effort.
        self.width = 0
        self.can_widen = True
        self.sweep_work = 0
        self.used_ilp = False

    @property
    def solved(self) -> bool:
        return self.bound >= self.cost

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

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
        self.bound = self.cost if bound >= self.cost * (1 - ROUNDING) else max(self.bound, bound)

    def sweep(self, width: int) -> bool:
        """Run the frontier with at most `width` states, and say whether it found better."""
        swept = sweep(self.graph, self.picks, width, self.deadline)
        if swept is None:
            return False
        improved = self.offer(swept.picks)
        self.width, self.sweep_work = width, swept.work
        self.can_widen = swept.was_cut or improved
        if swept.exact:
            self.prove(self.cost)
        return improved

    def follow(self, costs: list[float], nodes: Sequence[int], width: int) -> bool:
        """Sweep only `nodes` and the best choice, guided by the greedy choice under `costs`."""
        kept = sorted({*nodes, *self.graph.reached(self.picks).values()})
        core = reachable(usable(Reduced.whole(self.graph).keeping(kept)))
        guide = greedy(replace(core.graph, cost=[costs[node] for node in core.origin]))
        swept = sweep(core.graph, guide, width, self.deadline)
        picks = swept.picks if swept else guide
        return self.offer({eclass: core.origin[node] for eclass, node in picks.items()})

    def ascend(self, allowance: float = 0.0) -> Ascent:
        """Raise the bound by dual ascent, until it is within `allowance` of the cost or stalls."""
        if self.ascent is None:
            self.ascent = Ascent(self.graph, list(self.graph.cost))
        for _ in range(MAX_PASSES):
            gap = self.cost - self.ascent.bound
            if self.solved or gap <= allowance or self.seconds_left <= 0:
                break
            gain = self.ascent.climb()
            self.prove(self.ascent.bound)
            if gain <= gap * LEAST_GAIN:
                break
        return self.ascent

    def shrink(self, bound: float, slacks: Sequence[float]) -> None:
        """Drop the nodes that no cheaper choice includes. A choice that includes a node costs at
        least `bound` plus that node's slack."""
        best = set(self.graph.reached(self.picks).values())
        limit = self.cost - bound + self.cost * ROUNDING
        kept = [node for node, slack in enumerate(slacks) if slack <= limit or node in best]
        if len(kept) == len(slacks):
            return
        smaller = reachable(usable(Reduced.whole(self.graph).keeping(kept)))
        self.graph = smaller.graph
        self.part = Reduced(self.graph, [self.part.origin[node] for node in smaller.origin], [])
        self.picks = greedy(self.graph)
        for node, old in enumerate(smaller.origin):
            if old in best:
                self.picks[self.graph.owner[node]] = node
        self.ascent, self.can_widen = None, True
