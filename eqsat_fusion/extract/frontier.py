"""A sweep from the roots to the leaves over the sets of classes still owed.

A class holds its bits only from its first mention until it is swept, so states stay short however
long the graph is.
"""

import heapq
import time
from dataclasses import dataclass

from eqsat_fusion.extract.beam import Beam
from eqsat_fusion.extract.graph import IndexedProblem, Picks
from eqsat_fusion.extract.route import Route
from eqsat_fusion.extract.states import States, merged, undominated

# One step makes no more states than this, whatever the width.
MAX_STATES = 200_000
# Among more than CROWDED states, a class is worth assuming if it is over LASTING steps away.
CROWDED = 256
LASTING = 150
# A sweep that may give up does so when it has handled more states than this, in all and per node.
EFFORT = 30_000
EFFORT_PER_NODE = 120
# In a cycle, this many comparisons count as one state.
COMPARISONS_PER_STATE = 8

# A node to take: the mask of what it needs and grants, its cost and its index.
Option = tuple[int, float, int]


@dataclass(frozen=True)
class Breadth:
    """How hard a sweep looks."""

    width: int
    # If given, the width from the first cut on or past the effort, when a proof is out of reach.
    fallback: int | None = None
    # What the sweep may spend on cheap classes that many steps share, such as an attention mask.
    # Each of those can double the states for the whole way, unless all states are made to owe it.
    allowance: float = 0.0


@dataclass(frozen=True)
class Swept:
    picks: Picks
    # The most states held at once, or the width that they were cut to.
    width: int
    was_cut: bool
    # No choice costs less. It is 0 if a state was cut off, or a node left out to break a cycle.
    bound: float


def sweep(graph: IndexedProblem, guide: Picks, scope: Breadth, deadline: float) -> Swept | None:
    """The best choice within `scope`, or None at the deadline.

    `guide` is an acyclic pick for every class. It prices what a state owes when the beam must cut.
    """
    try:
        return _Sweep(Route(graph, guide), scope, deadline).run()
    except TimeoutError:
        return None


class _Sweep:
    def __init__(self, route: Route, scope: Breadth, deadline: float) -> None:
        self.route, self.graph, self.scope, self.deadline = route, route.graph, scope, deadline
        self.height = len(route.blocks)
        self.width, self.widest = scope.width, 1
        self.effort_left = EFFORT
        self.swept: set[int] = set()
        self.bits: dict[int, int] = {}
        self.spare_bits: list[int] = []
        # The classes that some state may have been granted, and the mask of those grants.
        self.granted: set[int] = set()
        self.grants = 0
        self.assumed: dict[int, float] = {}
        self.beam: Beam | None = None
        self.dropped_nodes = False
        self.was_cut = False

    def run(self) -> Swept:
        states: States = {0: (0.0, -1, None)}
        roots = set(self.graph.roots)
        for block in reversed(self.route.blocks):
            self.height -= 1
            # Roots are owed from their own turn on, so many roots do not lengthen the masks.
            if not roots.isdisjoint(block):
                states = self.owing(states, [eclass for eclass in block if eclass in roots])
            if len(block) == 1:
                changed = self.expand(states, block[0])
            else:
                states, changed = self.expand_cycle(states, block), True
            if self.granted:
                states = self.without_spent_grants(states)
            for eclass in block:
                self.retire(eclass)
            if changed and len(states) > 1:
                states = self.pruned(states)
        picks: Picks = {}
        total, node, earlier = states[0]
        while earlier:
            # A class taken twice in a cycle keeps its later node, which cannot need the earlier.
            picks.setdefault(self.graph.owner[node], node)
            _, node, earlier = earlier
        assumed = self.graph.reached(self.route.guide, self.assumed).values()
        bound = total - sum(self.graph.cost[node] for node in assumed)
        if self.was_cut or self.dropped_nodes:
            bound = 0.0
        picks = self.graph.reached(self.route.completed(picks))
        return Swept(picks, self.width if self.was_cut else self.widest, self.was_cut, bound)

    def mind_the_clock(self) -> None:
        if time.monotonic() > self.deadline:
            raise TimeoutError

    def spend(self, effort: int) -> None:
        self.effort_left -= effort
        if self.scope.fallback and (self.effort_left < 0 or self.was_cut):
            self.width = self.scope.fallback

    def bit(self, eclass: int) -> int:
        bits = self.bits
        if eclass not in bits:
            bits[eclass] = self.spare_bits.pop() if self.spare_bits else 1 << 2 * len(bits)
        return bits[eclass]

    def retire(self, eclass: int) -> None:
        self.swept.add(eclass)
        if eclass in self.bits:
            self.spare_bits.append(self.bits.pop(eclass))
        if self.beam:
            self.beam.pop()

    def owing(self, states: States, classes: list[int]) -> States:
        due = sum(map(self.bit, classes))
        return merged((state | due & ~(state >> 1), trail) for state, trail in states.items())

    def without_spent_grants(self, states: States) -> States:
        last_use = self.route.last_use
        spent = [eclass for eclass in self.granted if last_use[eclass] >= self.height]
        if not spent:
            return states
        self.granted.difference_update(spent)
        kept = ~sum([self.bits[eclass] << 1 for eclass in spent])
        self.grants &= kept
        return merged([(state & kept, trail) for state, trail in states.items()])

    def options(self, eclass: int) -> list[Option]:
        graph, sources, bits, options = self.graph, self.route.sources, self.bits, []
        for node in graph.members[eclass]:
            source = sources.get(node, node)
            if not self.swept.isdisjoint(graph.children[source]):
                self.dropped_nodes = True
                continue
            mask = 0
            for child in graph.children[source]:
                mask |= bits.get(child) or self.bit(child)
            for result in self.route.results[graph.owner[source]] if source != node else ():
                if result != eclass and result not in self.swept:
                    mask |= (grant := self.bit(result) << 1)
                    self.granted.add(result)
                    self.grants |= grant
            options.append((mask, graph.cost[source], node))
        if not self.dropped_nodes:
            self.effort_left += EFFORT_PER_NODE * len(options)
        return options

    def expand(self, states: States, eclass: int) -> bool:
        bit = self.bits.get(eclass, 0)
        owing = bit and [state for state in states if state & bit]
        if not owing:
            return False
        self.mind_the_clock()
        options, grants = self.options(eclass), self.grants
        for state in owing:
            trail = states.pop(state)
            if len(states) > MAX_STATES:
                self.was_cut = True
                continue
            rest, paid = state ^ bit, trail[0]
            for mask, cost, node in options:
                after = rest | mask
                if after & grants:
                    after &= ~((after & grants) >> 1)
                rival = states.get(after)
                if rival is None or paid + cost < rival[0]:
                    states[after] = (paid + cost, node, trail)
        return True

    def expand_cycle(self, states: States, block: list[int]) -> States:
        """Shortest paths to the states that owe nothing in `block`."""
        inside = sum(map(self.bit, block))
        options = [(self.bits[eclass], self.options(eclass)) for eclass in block]
        heap = [(trail[0], state) for state, trail in states.items()]
        heapq.heapify(heap)
        expanded: list[int] = []
        while heap:
            paid, state = heapq.heappop(heap)
            burden = state ^ self.grants
            if not state & inside or any(other & burden == other for other in expanded):
                continue
            self.spend(1 + len(expanded) // COMPARISONS_PER_STATE)
            if len(expanded) >= self.width * 4:
                self.was_cut = True
                for eclass in reversed(block):
                    self.expand(states, eclass)
                    self.swept.add(eclass)
                break
            self.mind_the_clock()
            expanded.append(burden)
            trail = states[state]
            for bit, choices in options:
                for mask, cost, node in choices if state & bit else ():
                    after = state ^ bit | mask
                    after &= ~((after & self.grants) >> 1)
                    if after not in states or paid + cost < states[after][0]:
                        states[after] = (paid + cost, node, trail)
                        heapq.heappush(heap, (paid + cost, after))
        return {state: trail for state, trail in states.items() if not state & inside}

    def pruned(self, states: States) -> States:
        """Drop the dominated states, then cut the rest to the width."""
        if len(states) > CROWDED and self.scope.allowance:
            states = self.assuming(states)
        self.spend(len(states))
        ranked = sorted(states, key=lambda state: states[state][0])
        kept = undominated(ranked, self.grants, self.width + 1, self.mind_the_clock)
        if len(kept) > self.width:
            self.was_cut, self.width = True, self.scope.fallback or self.width
            if self.beam is None:
                self.beam = Beam(self.graph, self.route.guide, self.route.blocks[: self.height])
            ranked = self.beam.ranked(states, self.bits, self.mind_the_clock)
            kept = undominated(ranked, self.grants, self.width, self.mind_the_clock)
        self.widest = max(self.widest, len(kept))
        return {state: states[state] for state in kept}

    def assuming(self, states: States) -> States:
        route, distant = self.route, self.height - LASTING
        for eclass in [c for c in self.bits if route.height[c] < distant and c not in self.assumed]:
            if route.prices[eclass] + sum(self.assumed.values()) <= self.scope.allowance:
                self.assumed[eclass] = route.prices[eclass]
                states = self.owing(states, [eclass])
        return states
