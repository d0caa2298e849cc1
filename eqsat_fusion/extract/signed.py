"""The search where some costs are negative.

Then a choice can gain by needing more classes, so the reductions, the sweep and the landmarks,
which all take needing less to be no worse, do not apply.
"""

import math
import time

from eqsat_fusion.extract import ilp, strategies
from eqsat_fusion.extract.annealing import annealed
from eqsat_fusion.extract.graph import Picks
from eqsat_fusion.extract.program import IntegerProgram
from eqsat_fusion.extract.search import Search
from eqsat_fusion.extract.simplify import Reduced


class SignedSearch(Search):
    """`part` holds only usable nodes that the roots can reach, and `start` picks among them."""

    def __init__(self, part: Reduced, start: Picks, deadline: float) -> None:
        super().__init__(part, deadline)
        graph, roots = self.graph, set(self.graph.roots)
        cheapest = {c: min(graph.cost[n] for n in graph.members[c]) for c in start}
        self._floor = math.fsum(cost for cost in cheapest.values() if cost < 0)
        self.bound = math.fsum(cost for c, cost in cheapest.items() if cost < 0 or c in roots)
        self.picks, self.cost = start, self.graph.total(start)

    def run(self, name: str) -> None:
        size = len(self.graph.owner)
        is_brief = name == "auto" and size > strategies.SMALL
        self.target = strategies.TARGET_GAP if is_brief else 0.0
        if self.is_open():
            now = time.monotonic()
            deadline = self.deadline if name == "frontier" else (now + self.deadline) / 2
            picks, self.timed_out = annealed(self.graph, self.picks, deadline)
            self.offer(picks)
        if name != "frontier" and ilp.is_open(self):
            self.used_ilp = True
            program = IntegerProgram(self.graph, [], self.cost, self._floor)
            ilp.solve(self, program, 1 + strategies.BRANCH_WORK // size if is_brief else None)
