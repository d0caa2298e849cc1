"""Enumerates the best few kernels for each e-class, as a logic mapper does priority cuts."""

from __future__ import annotations

import math
import time
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from eqsat_fusion.egraph.snapshot import ENode
from eqsat_fusion.fusion.cuts import Cut, joined
from eqsat_fusion.fusion.forms import Forms, kind_of
from eqsat_fusion.fusion.nest import Unschedulable
from eqsat_fusion.fusion.plan import Role
from eqsat_fusion.fusion.pricing import Candidate, Pricer
from eqsat_fusion.ir.ops import Kind

DEFAULT_CUTS = 8
LATE_CUTS = 1  # kept for each class once the time limit has passed
MAX_OPS = 96  # in one kernel


@dataclass(eq=False, slots=True)
class Ranked:
    """A cut, with what ranks it before it is tiled. All three are in cycles."""

    cut: Cut
    work: float  # beyond the launch and one pass over its leaves and its root
    traffic: float = 0.0
    flow: float = 0.0  # with its share of the cost of everything below it


class Enumeration:
    """`candidates` has the ways to store each class. `failures` says why one op alone has none."""

    def __init__(
        self,
        forms: Forms,
        pricer: Pricer,
        keep: Collection[int] = (),
        inline: Collection[int] = (),
        cuts: int = DEFAULT_CUTS,
        deadline: float = math.inf,
    ) -> None:
        self.forms, self.pricer = forms, pricer
        self.keep, self.inline = frozenset(keep), frozenset(inline)
        self.candidates: dict[int, list[Candidate]] = {}
        self.failures: dict[ENode, Unschedulable] = {}
        self.is_complete = True
        self._transfer = [size / pricer.hardware.dram.bytes_per_cycle for size in pricer.bytes]
        self._share = [0.0] * len(pricer.bytes)  # of a class's flow, that one reader pays
        self._work: dict[ENode, float] = {}
        self._offered: dict[int, list[Ranked]] = {}  # the cuts that a reader may grow
        self._roots = frozenset(forms.roots)
        for eclass in forms.nodes:
            self.is_complete = self.is_complete and time.monotonic() < deadline
            self._visit(eclass, cuts if self.is_complete else min(cuts, LATE_CUTS))

    def _visit(self, eclass: int, limit: int) -> None:
        candidates, offered, grown = [], [], []
        for node in self.forms.nodes[eclass]:
            try:
                alone = self.pricer.alone(node)
            except Unschedulable as failure:
                self.failures[node] = failure
                continue
            if self.inline.isdisjoint(node.children):
                candidates.append(alone)
            if alone.role is Role.HOST:
                continue
            single = self._ranked(alone.cut, 0)
            self._work[node] = self._learn(single, alone) if alone.role is Role.TILED else 0
            # Reading through a Reshape alone is the same as reading its free alias.
            if candidates[-1:] == [alone] and (alone.role is Role.TILED or eclass in self.inline):
                offered.append(single)
            grown += self._grown(single, limit)
        priced = 1 if self._is_passage(eclass) else len(grown)
        for ranked in self._best_first(grown, limit):
            is_forced = self._is_forced(ranked.cut)
            if limit <= 0 and not is_forced:
                continue
            if is_forced or (priced > 0 and self._needs_launch(ranked.cut)):
                try:
                    candidates.append(self.pricer.tiled(ranked.cut))
                except Unschedulable:
                    continue
                self._learn(ranked, candidates[-1])
                candidates += self._with_more_outputs(ranked.cut)
                priced -= 1
            offered.append(ranked)
            limit -= not is_forced
        self._offered[eclass] = [] if eclass in self.keep else offered
        self.candidates[eclass] = [] if eclass in self.inline else candidates
        flows = (
            c.cost.cycles + sum(self._share[leaf] for leaf in c.cut.leaves) for c in candidates
        )
        self._share[eclass] = min(flows, default=0) / self.forms.uses.get(eclass, 1)

    def _grown(self, single: Ranked, limit: int) -> list[Ranked]:
        """The cuts of several ops that end in one node."""
        snapshot, position = self.forms.snapshot, self.forms.position
        node, partial = single.cut.root, [single]
        for child in dict.fromkeys(node.children):
            options = [
                option
                for option in self._offered.get(child, ())
                if (option.cut.root, node) in snapshot.fusible
            ]
            for base in partial[:]:
                for option in options if child in base.cut.leaves else ():
                    cut = joined(snapshot, position, base.cut, option.cut)
                    if isinstance(cut, Cut) and len(cut.nodes) <= MAX_OPS:
                        twice = base.cut.nodes.keys() & option.cut.nodes.keys()
                        work = (
                            base.work + option.work - sum(self._work[cut.nodes[c]] for c in twice)
                        )
                        partial.append(self._ranked(cut, work))
            if child in self.inline:
                partial = [ranked for ranked in partial if child not in ranked.cut.leaves]
            if len(node.children) > 2 and len(partial) > 4 * limit + 1:
                partial = [partial[0], *self._best_first(partial[1:], limit)[: 4 * limit]]
        return [ranked for ranked in partial if ranked is not single]

    def _ranked(self, cut: Cut, work: float) -> Ranked:
        traffic, below = self._transfer[cut.root.eclass], 0.0
        for leaf in cut.leaves:
            traffic += self._transfer[leaf]
            below += self._share[leaf]
        return Ranked(cut, work, traffic, traffic + work + below)

    def _learn(self, ranked: Ranked, candidate: Candidate) -> float:
        """Replace a cut's estimated work by what its tiling shows."""
        ranked.work = candidate.cost.cycles - self.pricer.hardware.launch_cycles - ranked.traffic
        return ranked.work

    def _best_first(self, cuts: list[Ranked], limit: int) -> list[Ranked]:
        """The cuts worth keeping, unlike ones first.

        Flow alone would keep eight variants of one kernel. So first comes the best cut for each
        set of anchors; then, for each, the one that moves least and the best for each set of shared
        values that it recomputes; and only then a few runners-up.
        """
        distinct = {frozenset(ranked.cut.nodes.values()): ranked for ranked in cuts}.values()
        groups: dict[Any, list[Ranked]] = defaultdict(list)
        forced = []
        for ranked in sorted(distinct, key=lambda ranked: ranked.flow):
            if self.inline and self._is_forced(ranked.cut):
                forced.append(ranked)
            else:
                anchors = (
                    (a.children[0], kind_of(a) is Kind.REDUCTION) for a in ranked.cut.anchors
                )
                groups[tuple(sorted(anchors))].append(ranked)
        best, unlike, rest = [], [], []
        uses = self.forms.uses
        for first, *others in groups.values():
            best.append(first)
            lightest = min([first, *others], key=lambda ranked: ranked.traffic)
            seen = {frozenset(c for c in first.cut.nodes if uses.get(c, 1) > 1)}
            for ranked in others:
                shared = frozenset(c for c in ranked.cut.nodes if uses.get(c, 1) > 1)
                if ranked is lightest:
                    best.append(ranked)
                else:
                    (rest if shared in seen else unlike).append(ranked)
                seen.add(shared)
        firsts = {id(group[0]) for group in groups.values()}
        best.sort(key=lambda ranked: id(ranked) not in firsts)
        unlike.sort(key=lambda ranked: ranked.flow)
        rest.sort(key=lambda ranked: ranked.flow)
        return [*forced[: 4 * limit + 4], *best, *unlike, *rest[: limit // 4]]

    def _is_forced(self, cut: Cut) -> bool:
        """Whether all that it holds beside its root may not be stored."""
        return cut.nodes.keys() - {cut.root.eclass} <= self.inline

    def _needs_launch(self, cut: Cut) -> bool:
        """A kernel that ends in a Reshape is that kernel without it, and a free alias."""
        is_alias = cut.root.op == "Reshape" and cut.root.children[0] not in self.inline
        return not is_alias and cut.root.eclass not in self.inline

    def _is_passage(self, eclass: int) -> bool:
        """Whether its one reader is a post-op of it alone, so that few kernels end here."""
        readers, classes = self.forms.readers[eclass], self.forms.snapshot.classes
        if len(readers) != 1 or eclass in self._roots:
            return False
        sources, (reader,) = self.forms.nodes[eclass], readers
        return self.pricer.bytes[reader] <= self.pricer.bytes[eclass] and any(
            kind_of(node) is Kind.ELEMENTWISE
            and all(child == eclass or classes[child].constant for child in node.children)
            and all((source, node) in self.forms.snapshot.fusible for source in sources)
            for node in self.forms.nodes[reader]
        )

    def _with_more_outputs(self, cut: Cut) -> Iterator[Candidate]:
        """The kernel again, also storing inner values that others read."""
        forms = self.forms
        wanted = [
            eclass
            for eclass in cut.nodes
            if eclass != cut.root.eclass
            and forms.is_needed(eclass)
            and (eclass in self._roots or not forms.readers[eclass] <= cut.nodes.keys())
            and eclass not in self.inline
            and not any(forms.depends_on(leaf, eclass) for leaf in cut.leaves)
        ]
        # A rewritten form bypasses its operands' usual readers, which then only seem to need them.
        if not wanted or not (forms.is_needed(cut.root.eclass) or cut.root.op == "Moments"):
            return
        for stored in [wanted, *([eclass] for eclass in wanted if 1 < len(wanted) <= 3)]:
            try:
                yield self.pricer.tiled(cut, stored)
            except Unschedulable:
                continue
