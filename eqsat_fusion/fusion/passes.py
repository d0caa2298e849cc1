"""Enumerates kernels over several parts of the e-graph, so that more forms crowd none out.

A class keeps only its best few cuts, and each new form competes for those places. So the forms come
in layers, each enumerated before the next is added, and the program that looks cheapest also gets
a pass without its rivals. The candidates of all passes are pooled.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Collection, Hashable, Sequence
from pathlib import Path

from eqsat_fusion.egraph.language.rulebook import read_book, rule_files
from eqsat_fusion.egraph.snapshot import ENode
from eqsat_fusion.fusion.candidates import Enumeration
from eqsat_fusion.fusion.cuts import ANCHORS
from eqsat_fusion.fusion.forms import Forms, greedy_program, is_reduction, kind_of
from eqsat_fusion.fusion.integers import without_superseded
from eqsat_fusion.fusion.pricing import Candidate, Pricer
from eqsat_fusion.fusion.target import Unschedulable

LAWS = "laws"  # the rule file
FUSED_SHARE = 0.25  # of its price alone, what an op that is no anchor is taken to add to a kernel


class Pool:
    """`found` has the candidates of all passes in order, and `forms` the nodes of them all.

    `layer_ends` counts the candidates at the end of each layer but the last.
    """

    def __init__(
        self,
        pricer: Pricer,
        roots: Sequence[int],
        keep: Collection[int],
        inline: Collection[int],
        cuts: int,
        deadline: float,
    ) -> None:
        self.pricer, self.keep = pricer, frozenset(keep)
        self.failures: dict[ENode, Unschedulable] = {}
        self.is_complete = True
        self.layer_ends: list[int] = []
        self._found: dict[Hashable, Candidate] = {}

        def run(forms: Forms, earlier: Enumeration | None = None, cuts: int = cuts) -> Enumeration:
            if earlier and forms.node_set == earlier.forms.node_set:
                return earlier
            enumeration = Enumeration(forms, pricer, keep, inline, cuts, deadline, earlier)
            self._add(enumeration)
            return enumeration

        def run_narrowed(forms: Forms, earlier: Enumeration) -> None:
            if self.is_complete and (narrow := _without_rivals(forms, plain, pricer)) is not forms:
                run(narrow, earlier)

        snapshot = pricer.snapshot
        layers = _layers(pricer)
        first, *further = (layer for layer, _ in itertools.groupby(layers))
        plain = Forms(snapshot, roots, first)
        latest = run(plain)
        run_narrowed(plain, latest)
        for layer in further:
            forms = Forms(snapshot, roots, layer, including=latest.forms)
            if forms.node_set != latest.forms.node_set:
                self.layer_ends.append(len(self._found))
                run_narrowed(forms, latest)
                # A law's forms are rival programs, of which the likeliest has just had a pass.
                latest = run(forms, latest, max(1, cuts // 4) if layer is layers[1] else cuts)
        self.forms = latest.forms

    @property
    def found(self) -> Collection[Candidate]:
        return self._found.values()

    @property
    def candidates(self) -> dict[int, list[Candidate]]:
        """The ways to store each class."""
        by_class: dict[int, list[Candidate]] = {eclass: [] for eclass in self.forms.nodes}
        for candidate in self.found:
            by_class[candidate.cut.root.eclass].append(candidate)
        return by_class

    def _add(self, enumeration: Enumeration) -> None:
        self.failures |= enumeration.failures
        self.is_complete &= enumeration.is_complete
        for options in enumeration.candidates.values():
            for each in options:
                self._found.setdefault((*each.nodes, each.outputs), each)


@functools.cache
def _default_rules() -> dict[str, str]:
    """Each with its file. A body's snapshot, and one sent to a sweep's worker, has no rulebook."""
    return {clause.name: Path(clause.path).stem for clause in read_book(rule_files()).clauses}


def _layers(pricer: Pricer) -> list[set[ENode]]:
    """The plain nodes; those and what the laws add; those and what `rules=` adds."""
    snapshot = pricer.snapshot
    added = snapshot.labels.keys() - _default_rules().keys()
    laws = {name for name, file in _default_rules().items() if file == LAWS}

    def is_added(node: ENode) -> bool:
        """By the last rule alone: a default rule may match an added form before the plain one."""
        rules = [rule for rule in node.rules if rule in snapshot.labels]
        return node.source is None and not added.isdisjoint(rules[-1:])

    # Any other form of an extension would write over its head.
    every = {node for node in snapshot.nodes if pricer.extending.get(node.eclass, node) is node}
    if pricer.target.takes_symbols:  # no rewrite is worth leaving native code for
        every = {n for n in every if n.source or kind_of(n) is None or pricer.has_kernel(n)}
    default = {node for node in every if not is_added(node)}
    plain = {node for node in default if node.source or laws.isdisjoint(node.rules)}
    return [without_superseded(snapshot, layer) for layer in (plain, default, every)]


def _without_rivals(forms: Forms, plain: Forms, pricer: Pricer) -> Forms:
    """The forms that the cheapest program would have, if it were the input.

    Of other anchors, only those stay that the plain rules offer beside the input's own.
    """

    def estimate(node: ENode) -> float:
        try:
            alone = pricer.alone(node)
        except Unschedulable:
            return math.inf
        return alone.measure * (1 if kind_of(node) in (None, *ANCHORS) else FUSED_SHARE)

    def work(node: ENode) -> Hashable:
        """Equal for the spellings of one anchor, such as a Gemm and a MatMul."""
        if kind_of(node) not in ANCHORS:
            return None
        # A norm and its statistics read the same operand, but differ in their results.
        sized = () if is_reduction(node) else (node.eclass, *node.children[1:2])
        return forms.storage(node.children[0]), *(pricer.bytes[eclass] for eclass in sized)

    cheapest = greedy_program(forms.snapshot, forms.nodes, forms.roots, estimate)
    given = {work(node) for node in plain.node_set if node.source}
    offered = set(map(work, plain.node_set)) - given
    wanted = {None, *offered, *map(work, cheapest.values())}
    nodes = {node for node in forms.node_set if work(node) in wanted}
    is_narrower = cheapest and nodes != forms.node_set
    return Forms(forms.snapshot, forms.roots, nodes) if is_narrower else forms
