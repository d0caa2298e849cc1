"""A sweep from the roots to the leaves over the sets of classes still owed.

A state is a mask of owed classes, with the cheapest way found to reach it. A class holds a bit only
from its first mention until it is swept, so masks stay short however long the graph is.
"""

import heapq
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from eqsat_fusion.extract.cones import WINDOW_MASK, Cones
from eqsat_fusion.extract.graph import Graph, Picks
from eqsat_fusion.extract.order import sweep_order

# A cycle of up to this many classes is searched in every order; a larger one in a single order.
SMALL_CYCLE = 10
# One step makes no more states than this, whatever the width.
MAX_STATES = 200_000

# What has been paid, and the nodes taken as a linked list: (paid, latest node, earlier trail).
Trail = tuple[float, int, Any]
# A node to take: the mask of its children, its cost and its index.
Option = tuple[int, float, int]


@dataclass(frozen=True)
class Swept:
    picks: Picks
    # Whether the beam cut a state off, and whether a node was left out to break a cycle.
    was_cut: bool
    dropped_nodes: bool

    @property
    def exact(self) -> bool:
        return not self.was_cut and not self.dropped_nodes


def sweep(
    graph: Graph, guide: Picks, width: int, deadline: float, cut_width: int | None = None
) -> Swept | None:
    """Search with at most `width` states, or return None at the deadline.

    `guide` is an acyclic pick for every class. It prices what a state owes when the beam must cut.
    From the first cut on, when a proof is out of reach, `cut_width` applies if it is given.
    """
    try:
        return _Sweep(graph, guide, width, cut_width or width, deadline).run()
    except TimeoutError:
        return None


class _Sweep:
    def __init__(
        self, graph: Graph, guide: Picks, width: int, cut_width: int, deadline: float
    ) -> None:
        self.graph, self.guide, self.deadline = graph, guide, deadline
        self.width, self.cut_width = width, cut_width
        self.blocks = sweep_order(graph, guide, SMALL_CYCLE)
        self.swept = [False] * graph.class_count
        self.bits: dict[int, int] = {}
        self.spare_bits: list[int] = []
        self.cones: Cones | None = None
        # For each height of `cones`, the mask of what the roots up to there need.
        self.certain = [0]
        self.was_cut = self.dropped_nodes = False

    def run(self) -> Swept:
        states: dict[int, Trail] = {0: (0.0, -1, None)}
        roots = set(self.graph.roots)
        while self.blocks:
            self.mind_the_clock()
            block = self.blocks.pop()
            # Roots are owed from their own turn on, so many roots do not lengthen the masks.
            if due := self.mask([eclass for eclass in block if eclass in roots]):
                states = _cheapest([(owed | due, trail) for owed, trail in states.items()])
            if len(block) == 1:
                changed = self.expand(states, block[0])
            else:
                states, changed = self.expand_cycle(states, block), True
            for eclass in block:
                self.retire(eclass)
            if changed and len(states) > 1:
                states = self.pruned(states)
        picks: Picks = {}
        _, node, earlier = states[0]
        while earlier:
            # A class taken twice in a cycle keeps its later node, which cannot need the earlier.
            picks.setdefault(self.graph.owner[node], node)
            _, node, earlier = earlier
        return Swept(self.graph.reached(picks), self.was_cut, self.dropped_nodes)

    def mind_the_clock(self) -> None:
        if time.monotonic() > self.deadline:
            raise TimeoutError

    def mask(self, classes: Iterable[int]) -> int:
        bits, mask = self.bits, 0
        for eclass in classes:
            if eclass not in bits:
                bits[eclass] = self.spare_bits.pop() if self.spare_bits else 1 << len(bits)
            mask |= bits[eclass]
        return mask

    def retire(self, eclass: int) -> None:
        self.swept[eclass] = True
        if eclass in self.bits:
            self.spare_bits.append(self.bits.pop(eclass))
        if self.cones:
            self.cones.pop()
            self.certain.pop()

    def options(self, eclass: int) -> list[Option]:
        graph, options = self.graph, []
        for node in graph.members[eclass]:
            if any(map(self.swept.__getitem__, graph.children[node])):
                self.dropped_nodes = True
            else:
                options.append((self.mask(graph.children[node]), graph.cost[node], node))
        return options

    def expand(self, states: dict[int, Trail], eclass: int) -> bool:
        bit = self.bits.get(eclass, 0)
        owing = [owed for owed in states if owed & bit]
        if not owing:
            return False
        options = self.options(eclass)
        for owed in owing:
            trail = states.pop(owed)
            if len(states) > MAX_STATES:
                self.was_cut = True
                continue
            rest, paid = owed ^ bit, trail[0]
            for mask, cost, node in options:
                rival = states.get(rest | mask)
                if rival is None or paid + cost < rival[0]:
                    states[rest | mask] = (paid + cost, node, trail)
        return True

    def expand_cycle(self, states: dict[int, Trail], block: list[int]) -> dict[int, Trail]:
        """Shortest paths to the states that owe nothing in `block`."""
        inside = self.mask(block)
        options = [(self.bits[eclass], self.options(eclass)) for eclass in block]
        heap = [(trail[0], owed) for owed, trail in states.items()]
        heapq.heapify(heap)
        expanded: list[int] = []
        while heap:
            paid, owed = heapq.heappop(heap)
            if not owed & inside or any(other & owed == other for other in expanded):
                continue
            if len(expanded) == self.width * 4:
                self.was_cut = True
                for eclass in reversed(block):
                    self.expand(states, eclass)
                    self.swept[eclass] = True
                break
            self.mind_the_clock()
            expanded.append(owed)
            trail = states[owed]
            for bit, choices in options:
                if owed & bit:
                    for mask, cost, node in choices:
                        after = owed ^ bit | mask
                        if after not in states or paid + cost < states[after][0]:
                            states[after] = (paid + cost, node, trail)
                            heapq.heappush(heap, (paid + cost, after))
        return {owed: trail for owed, trail in states.items() if not owed & inside}

    def pruned(self, states: dict[int, Trail]) -> dict[int, Trail]:
        """Drop each state that owes a superset at no less cost, then cut the rest to the width."""
        ranked = sorted([(trail[0], owed) for owed, trail in states.items()])
        kept = self.undominated(ranked, self.width + 1)
        if len(kept) > self.width:
            self.was_cut, self.width = True, self.cut_width
            kept = self.undominated(self.estimated(ranked), self.width)
        return {owed: states[owed] for owed in kept}

    def undominated(self, ranked: list[tuple[float, int]], limit: int) -> list[int]:
        kept: list[int] = []
        for _, owed in ranked:
            if len(kept) > 256:
                self.mind_the_clock()
            for other in kept:
                if other & owed == other:
                    break
            else:
                kept.append(owed)
                if len(kept) == limit:
                    break
        return kept

    def estimated(self, ranked: list[tuple[float, int]]) -> list[tuple[float, int]]:
        """The same states, ranked by what is paid plus the guide's price of what is owed."""
        cones = self.cones or self.stack_cones()
        common = varying = ranked[0][1]
        for _, owed in ranked:
            common &= owed
            varying |= owed
        certain = self.certain[-1] | cones.union(c for c, bit in self.bits.items() if bit & common)
        cone_of = {
            bit: cones.union((eclass,)) & ~certain
            for eclass, bit in self.bits.items()
            if bit & varying
        }
        result = []
        base = None
        for paid, owed in ranked:
            self.mind_the_clock()
            cone, rest = 0, owed ^ common
            while rest:
                bit = rest & -rest
                cone |= cone_of[bit]
                rest ^= bit
            if base is None:
                base = cone
            estimate = paid + cones.weight(cone & ~base) - cones.weight(base & ~cone)
            result.append((estimate, paid, owed))
        result.sort()
        return [(paid, owed) for _, paid, owed in result]

    def stack_cones(self) -> Cones:
        self.cones, roots = Cones(self.graph), set(self.graph.roots)
        for block in self.blocks:
            for eclass in block:
                self.cones.push(self.guide[eclass])
                needed = self.cones.union((eclass,)) if eclass in roots else 0
                self.certain.append((self.certain[-1] << 1 | needed) & WINDOW_MASK)
        return self.cones


def _cheapest(states: list[tuple[int, Trail]]) -> dict[int, Trail]:
    return dict(sorted(states, key=lambda state: -state[1][0]))
