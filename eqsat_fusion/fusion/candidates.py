"""Enumerates the best few kernels for each e-class, as a logic mapper does priority cuts."""

from __future__ import annotations

import math
import time
from collections.abc import Collection, Hashable, Iterator

from eqsat_fusion.egraph.snapshot import ENode
from eqsat_fusion.fusion.cuts import ANCHORS, Cut, joined
from eqsat_fusion.fusion.forms import (
    FUNCTIONS,
    Forms,
    is_alias,
    is_reduction,
    is_statistics,
    kind_of,
)
from eqsat_fusion.fusion.plan import Role
from eqsat_fusion.fusion.pricing import Candidate, Pricer
from eqsat_fusion.fusion.ranking import Flows, Ranked, best_first
from eqsat_fusion.fusion.repeats import Found, Likeness, Outline, Surroundings, repeated
from eqsat_fusion.fusion.target import Unschedulable

DEFAULT_CUTS = 8
LATE_CUTS = 1  # kept for each class once the time limit has passed
MAX_OPS = 96  # in one kernel
# A kernel that costs this much more than its parts apart will not pay with more ops either, unless
# its own output's round trip makes up for that.
HOPELESS = 1.1
# Each value that all layers may either load or compute again doubles the states of a search.
WIDELY_READ, MOST_WIDELY_SHARED = 8, 4


def _too_widely_shared(forms: Forms) -> set[int]:
    """Masks, tables and indices that many ops read, if there are too many to leave the choice."""
    found = {
        eclass
        for eclass, nodes in forms.nodes.items()
        if nodes and len(forms.readers[eclass]) >= WIDELY_READ and not forms.is_parameter(eclass)
    }
    return found if len(found) > MOST_WIDELY_SHARED else set()


class Enumeration:
    """`candidates` has the ways to store each class. `failures` says why one op alone has none.

    A kernel is left out if smaller ones do the same for less, except under a user's cost function.
    Where `forms` is as it was for an `earlier` enumeration, that one's cuts are taken over. A class
    that repeats another, as in a later layer, takes over that one's (repeats.py).
    """

    def __init__(
        self,
        forms: Forms,
        pricer: Pricer,
        keep: Collection[int],
        inline: Collection[int],
        cuts: int,
        deadline: float,
        earlier: Enumeration | None = None,
    ) -> None:
        self.forms, self.pricer = forms, pricer
        self.inline = frozenset(inline)
        self.keep = frozenset(keep) | (_too_widely_shared(forms) - self.inline)
        self.candidates: dict[int, list[Candidate]] = {}
        self.failures: dict[ENode, Unschedulable] = {}
        self.is_complete = True
        self._flows = Flows(forms, pricer)
        self._work: dict[ENode, float] = dict(earlier._work) if earlier else {}
        self._offered: dict[int, list[Ranked]] = {}  # the cuts that a reader may grow
        self._roots = frozenset(forms.roots)
        self._likeness: Likeness = earlier._likeness if earlier else Likeness(pricer)
        self._outlines: dict[int, Outline] = {}
        self._visited: dict[Hashable, tuple[Found, Surroundings]] = {}
        for eclass in forms.nodes:  # in a cycle, a class is read before its turn
            self._likeness.note(eclass, None)
        changed = forms.unlike(earlier.forms) if earlier else set()
        unsettled: set[int] = set()  # their readers have other cuts to grow than they had earlier
        for eclass, nodes in forms.nodes.items():
            is_same = eclass not in changed and all(unsettled.isdisjoint(n.children) for n in nodes)
            if earlier and is_same and eclass not in self.inline:
                self._adopt(eclass, earlier._found(eclass))
                continue
            self.is_complete = self.is_complete and time.monotonic() < deadline
            self._enumerate(eclass, cuts if self.is_complete else min(cuts, LATE_CUTS))
            if earlier and (
                eclass in changed
                or self._offers(eclass) != earlier._offers(eclass)
                or not all(changed.isdisjoint(each.cut.nodes) for each in self._offered[eclass])
            ):
                unsettled.add(eclass)

    def _offers(self, eclass: int) -> set[frozenset[ENode]]:
        return {frozenset(each.cut.nodes.values()) for each in self._offered[eclass]}

    def _found(self, eclass: int) -> Found:
        return Found(self.candidates[eclass], self._offered[eclass], self._outlines[eclass])

    def _adopt(self, eclass: int, found: Found) -> None:
        self.candidates[eclass], self._offered[eclass], self._outlines[eclass] = found
        self._flows.settle(eclass, [each for each in found.candidates if len(each.outputs) == 1])
        self._note(eclass)

    def _note(self, eclass: int) -> None:
        prices = tuple([each.measure for each in self.candidates[eclass]])
        self._likeness.note(eclass, (self._standing(eclass), self._flows.of(eclass), prices))

    def _standing(self, eclass: int) -> Hashable:
        """How the rest of the program bears on the cuts that hold a class."""
        forms = self.forms
        sets = (self._roots, self.keep, self.inline)
        place = forms.uses.get(eclass), forms.is_needed(eclass), forms.storage(eclass) == eclass
        return *place, *[eclass in each for each in sets]

    def _enumerate(self, eclass: int, limit: int) -> None:
        nodes, outlines = self.forms.nodes[eclass], self._outlines
        operands = dict.fromkeys([child for node in nodes for child in node.children])
        offering = tuple([child in outlines for child in operands])
        here = self._likeness.surroundings(nodes, [outlines[c] for c in operands if c in outlines])
        key = here.key, offering, self._standing(eclass), self._is_passage(eclass), limit
        if key in self._visited:
            found, there = self._visited[key]
            for twin, node in zip(there.nodes, nodes, strict=True):
                self._work[node] = self._work.get(twin, 0)
            self._adopt(eclass, repeated(found, there, here))
            return
        self._visit(eclass, limit)
        outlines[eclass] = self._likeness.outline(self._offered[eclass])
        self._note(eclass)
        # A user's cost function sees names, which tell any two kernels apart.
        if self.pricer.objective.function is None and self.failures.keys().isdisjoint(nodes):
            self._visited[key] = self._found(eclass), here

    def _visit(self, eclass: int, limit: int) -> None:
        candidates = self.candidates[eclass] = []
        offered = self._offered[eclass] = []
        grown = [cut for node in self.forms.nodes[eclass] for cut in self._start(node, limit)]
        forced = [ranked for ranked in grown if self.inline and self._is_forced(ranked.cut)]
        for whole in filter(is_reduction, self.forms.nodes[eclass]):
            # A norm's parts are for use apart: in one kernel they are the norm again.
            grown = [ranked for ranked in grown if not self._respells(ranked.cut, whole)]
        offered += (ranked for ranked in forced[: 4 * limit + 4] if self._price(ranked))
        few = math.ceil(limit / 8)
        free = [each for each in grown if each not in forced and self._leaks(each.cut) <= few]
        free = best_first(self.forms, free, limit // 4)
        # Where few kernels will end, most cuts are only handed on to the reader.
        is_passage = self._is_passage(eclass)
        enough = len(candidates) + (few if is_passage else math.inf)
        room = len(offered) + limit
        for ranked in free[: limit + limit // 2]:
            if len(offered) < room and (len(candidates) >= enough or self._price(ranked)):
                offered.append(ranked)
        self._flows.settle(eclass, candidates)
        if not is_passage:
            candidates += [more for each in candidates for more in self._with_more_outputs(each)]
        if eclass in self.keep:
            offered.clear()
        if eclass in self.inline:
            candidates.clear()

    def _respells(self, cut: Cut, whole: ENode) -> bool:
        """Whether the cut does in parts what a reduction of its class does in one op."""
        # A norm may also stand on the other side of a Transpose, where only the size is the same.
        key = self.pricer.bytes.__getitem__ if whole.op in FUNCTIONS else self.forms.storage
        reduced = (key(anchor.children[0]) for anchor in cut.anchors if is_reduction(anchor))
        return not is_reduction(cut.root) and key(whole.children[0]) in reduced

    def _start(self, node: ENode, limit: int) -> list[Ranked]:
        """Enter the node alone, and give the larger cuts that end in it."""
        try:
            alone = self.pricer.alone(node)
        except Unschedulable as failure:
            self.failures[node] = failure
            return []
        is_legal = self.inline.isdisjoint(node.children)
        if is_legal:
            self.candidates[node.eclass].append(alone)
        if alone.role is Role.HOST:
            return []
        single = self._flows.ranked(alone.cut, 0)
        self._work[node] = self._flows.learn(single, alone) if alone.role is Role.TILED else 0
        # Reading through a Reshape alone is the same as reading its free alias.
        if is_legal and (alone.role is Role.TILED or node.eclass in self.inline):
            self._offered[node.eclass].append(single)
        return [ranked for ranked in self._grown(single, limit) if ranked is not single]

    def _grown(self, single: Ranked, limit: int) -> list[Ranked]:
        snapshot, position = self.forms.snapshot, self.forms.position
        node, partial = single.cut.root, [single]
        for child, options in self._options(node).items():
            for base in partial[:]:
                for option in options if child in base.cut.leaves else ():
                    cut = joined(snapshot, position, base.cut, option.cut)
                    if isinstance(cut, Cut) and len(cut.nodes) <= MAX_OPS:
                        twice = base.cut.nodes.keys() & option.cut.nodes.keys()
                        saved = sum(self._work[cut.nodes[eclass]] for eclass in twice)
                        partial.append(self._flows.ranked(cut, base.work + option.work - saved))
            if child in self.inline:
                partial = [ranked for ranked in partial if child not in ranked.cut.leaves]
            if len(node.children) > 2 and len(partial) > 2 * limit + 1:
                partial[1:] = best_first(self.forms, partial[1:], limit // 4)[: 2 * limit]
        return partial

    def _options(self, node: ENode) -> dict[int, list[Ranked]]:
        """For the operands that may join its kernel, the cuts with which they may."""
        fusible = self.forms.snapshot.fusible
        found = {
            child: [
                each for each in self._offered.get(child, ()) if (each.cut.root, node) in fusible
            ]
            for child in node.children
        }
        # Each try costs a pass over all the operands, and no kernel could hold more than these.
        possible = [child for child in found if found[child]]
        largest = set(sorted(possible, key=lambda child: -self.pricer.bytes[child])[:MAX_OPS])
        return {child: found[child] for child in found if child in largest or child in self.inline}

    def _price(self, ranked: Ranked) -> bool:
        """Enter the cut as a candidate if it is one, and say whether it is worth growing."""
        root = ranked.cut.root
        # A kernel that ends in a Reshape is that kernel without it, and a free alias.
        if (is_alias(root) and root.children[0] not in self.inline) or root.eclass in self.inline:
            return True
        may_gain = self.pricer.online.awaits_product(ranked.cut)
        try:
            candidate = self.pricer.tiled(ranked.cut)
        except Unschedulable:
            return may_gain
        self._flows.learn(ranked, candidate)
        apart = self._apart(candidate) if len(ranked.cut.anchors) > 1 else math.inf
        if candidate.measure <= apart:
            self.candidates[root.eclass].append(candidate)
        round_trip = 2 * self._flows.transfer[root.eclass]
        return may_gain or candidate.measure <= max(HOPELESS * apart, apart + round_trip)

    def _apart(self, whole: Candidate) -> float:
        """The cost at which the candidates so far give the same outputs from the same leaves."""
        if self.pricer.objective.function is not None:
            return math.inf
        costs = dict.fromkeys(whole.cut.leaves, 0.0)
        total = 0.0
        for node in whole.nodes:
            best = math.inf
            for part in self.candidates[node.eclass]:
                if part.measure < best and part.cut.leaves <= costs.keys():
                    best = min(best, part.measure + sum(map(costs.__getitem__, part.cut.leaves)))
            if node.eclass in whole.outputs:
                total, best = total + best, 0.0
            costs[node.eclass] = best
        return total

    def _leaks(self, cut: Cut) -> int:
        """How many inner values of a heavy kernel other kernels need too.

        Kernels that redo a whole residual stream would otherwise crowd out the useful ones.
        """
        if not cut.anchors:
            return 0
        forms, inside = self.forms, cut.nodes.keys()
        shared = forms.shared.intersection(inside) - {cut.root.eclass}
        leaked = (each for each in shared if forms.is_needed(each) and not forms.is_parameter(each))
        return sum(not forms.readers[each] <= inside for each in leaked)

    def _is_forced(self, cut: Cut) -> bool:
        """Whether all that it holds beside its root may not be stored."""
        return cut.nodes.keys() - {cut.root.eclass} <= self.inline

    def _is_passage(self, eclass: int) -> bool:
        """Whether it has one reader, no anchor, that can take it on chip and is no larger."""
        forms = self.forms
        if len(forms.readers[eclass]) != 1 or eclass in self._roots:
            return False
        (reader,) = forms.readers[eclass]
        for node in forms.nodes[reader]:
            if eclass in node.children:
                sources = forms.nodes[eclass]
                if kind_of(node) in ANCHORS or forms.position[reader] < forms.position[eclass]:
                    return False
                if not all((source, node) in forms.snapshot.fusible for source in sources):
                    return False
                if is_alias(node) and not self._is_passage(reader):
                    return False
        return self.pricer.bytes[reader] <= self.pricer.bytes[eclass]

    def _with_more_outputs(self, candidate: Candidate) -> Iterator[Candidate]:
        """The kernel again, also storing inner values that others read."""
        forms, cut, root = self.forms, candidate.cut, candidate.cut.root
        inner = {
            eclass for eclass in forms.shared.intersection(cut.nodes) if forms.is_needed(eclass)
        }
        if is_statistics(root):  # the norm's second half reads the same operand
            operand = (forms.storage(root.children[0]), root.children[0])
            inner.update([eclass for eclass in operand if eclass in cut.nodes][:1])
        elif not forms.is_needed(root.eclass):
            return
        wanted = [
            eclass
            for eclass in sorted(inner - self.inline - {root.eclass})
            if (eclass in self._roots or not forms.readers[eclass] <= cut.nodes.keys())
            and not any(forms.depends_on(leaf, eclass) for leaf in cut.leaves)
        ]
        subsets = [wanted, *([eclass] for eclass in wanted if 1 < len(wanted) <= 3)]
        for stored in subsets if wanted else ():
            try:
                more = self.pricer.tiled(cut, stored)
            except Unschedulable:
                continue
            if more.measure < self._apart(more):
                yield more
