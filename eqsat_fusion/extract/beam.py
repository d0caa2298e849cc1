"""Ranks a sweep's states when some must be cut off."""

from collections.abc import Callable

from eqsat_fusion.extract.cones import WINDOW_MASK, Cones
from eqsat_fusion.extract.graph import IndexedProblem, Picks
from eqsat_fusion.extract.states import States


class Beam:
    """Prices what a state owes by `guide`. It follows the sweep down `blocks`, by `pop`."""

    def __init__(self, graph: IndexedProblem, guide: Picks, blocks: list[list[int]]) -> None:
        self._cones, roots = Cones(graph), set(graph.roots)
        # For each height of the cones, the mask of what the roots up to there need.
        self._certain = [0]
        for block in blocks:
            for eclass in block:
                self._cones.push(guide[eclass])
                needed = self._cones.union((eclass,)) if eclass in roots else 0
                self._certain.append((self._certain[-1] << 1 | needed) & WINDOW_MASK)

    def pop(self) -> None:
        self._cones.pop()
        self._certain.pop()

    def ranked(self, states: States, bits: dict[int, int], tick: Callable[[], None]) -> list[int]:
        """The states, by what is paid plus the price of what is owed, each class counted once."""
        cones = self._cones
        common, varying = -1, 0
        for state in states:
            common &= state
            varying |= state
        certain = self._certain[-1] | cones.union(c for c, bit in bits.items() if bit & common)
        cone_of = {
            bit: cones.union((eclass,)) & ~certain
            for eclass, bit in bits.items()
            if bit & varying & ~common
        }
        priced = sum(cone_of)
        result = []
        base = None
        for state, trail in states.items():
            tick()
            cone, rest = 0, state & priced
            while rest:
                bit = rest & -rest
                cone |= cone_of[bit]
                rest ^= bit
            if base is None:
                base = cone
            estimate = trail[0] + cones.weight(cone & ~base) - cones.weight(base & ~cone)
            result.append((estimate, trail[0], state))
        result.sort()
        return [state for _, _, state in result]
