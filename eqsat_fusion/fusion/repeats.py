"""Finds the classes whose surroundings repeat those of an earlier class, and copies its cuts.

The cuts of a class are made of its own nodes and of the cuts that its operands offer. Those nodes
and their classes are its *parts*. If the parts of two classes are alike and are joined alike, the
one's cuts are the other's, part for part, at the same prices. A cut reaches back only so far, so
after the first few layers of a network every class is such a repeat.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from eqsat_fusion.egraph.snapshot import ENode
from eqsat_fusion.fusion.cuts import Cut
from eqsat_fusion.fusion.pricing import Candidate, Pricer
from eqsat_fusion.fusion.ranking import Ranked

Part = ENode | int


class Surroundings(NamedTuple):
    """If two have equal keys, their parts correspond in order."""

    key: Hashable
    nodes: Sequence[ENode]  # the class's own
    parts: list[Part]


class Outline(NamedTuple):
    """The cuts that a class offers: a number for how their parts are joined, and those parts."""

    number: int
    parts: list[Part]


class Found(NamedTuple):
    """What was enumerated for a class."""

    candidates: list[Candidate]
    offered: list[Ranked]
    outline: Outline


class Likeness:
    """Numbers the parts of one e-graph, so that those which kernels cannot tell apart are equal."""

    def __init__(self, pricer: Pricer) -> None:
        snapshot = pricer.snapshot
        self._numbers: dict[Hashable, int] = {}
        self._fixed = [self._number(pricer.class_traits(n)) for n in range(len(snapshot.classes))]
        self._of: dict[Part, int] = dict(enumerate(self._fixed))
        for eclass in snapshot.classes:
            for place, node in enumerate(eclass.nodes):
                # By these, and the place of a producer in its class, an edge is fusible or not.
                producers = (snapshot.classes[child].nodes for child in node.children)
                edges = [tuple([(n, node) in snapshot.fusible for n in ns]) for ns in producers]
                self._of[node] = self._number((pricer.node_traits(node), place, *edges))
        self._partners: dict[Part, dict[ENode, str]] = defaultdict(dict)
        for (one, other), rule in snapshot.paired.items():
            self._partners[other][one] = rule

    def note(self, eclass: int, traits: Hashable) -> None:
        """What else an enumeration reads of a class. It replaces what was noted before."""
        self._of[eclass] = self._number((self._fixed[eclass], traits))

    def outline(self, offered: Sequence[Ranked]) -> Outline:
        nodes = dict.fromkeys(node for each in offered for node in each.cut.nodes.values())
        parts, joints = _numbered(nodes)
        places = dict(zip(parts, itertools.count()))
        cuts = [(each.work, *map(places.get, each.cut.nodes.values())) for each in offered]
        return Outline(self._number((joints, *cuts)), parts)

    def surroundings(self, nodes: Sequence[ENode], operands: Sequence[Outline]) -> Surroundings:
        parts, joints = _numbered(nodes, operands)
        anchors = [part for part in parts if part in self._partners]
        places = dict(zip(parts, itertools.count())) if anchors else {}
        pairs = frozenset(
            (places[one], places[other], rule)
            for other in anchors
            for one, rule in self._partners[other].items()
            if one in places
        )
        alike = tuple(map(self._of.__getitem__, parts))
        key = joints, alike, pairs, *[each.number for each in operands]
        return Surroundings(key, nodes, parts)

    def _number(self, traits: Hashable) -> int:
        return self._numbers.setdefault(traits, len(self._numbers))


def _numbered(
    nodes: Iterable[ENode], outlines: Iterable[Outline] = ()
) -> tuple[list[Part], tuple[int, ...]]:
    """Their distinct parts in order, and for each mention of one its place among those."""
    mentions: list[Part] = []
    for node in nodes:
        mentions += (node, node.eclass, *node.children)
    for outline in outlines:
        mentions += outline.parts
    places = dict(zip(dict.fromkeys(mentions), itertools.count()))
    return list(places), tuple(map(places.__getitem__, mentions))


def repeated(found: Found, there: Surroundings, here: Surroundings) -> Found:
    """What was found `there`, in the parts that lie `here`."""
    twin: Any = dict(zip(there.parts, here.parts, strict=True)).__getitem__
    cuts: dict[Cut, Cut] = {}

    def moved(cut: Cut) -> Cut:
        if cut not in cuts:
            nodes = dict(zip(map(twin, cut.nodes), map(twin, cut.nodes.values()), strict=True))
            anchors = tuple(map(twin, cut.anchors))
            cuts[cut] = Cut(twin(cut.root), nodes, set(map(twin, cut.leaves)), anchors)
        return cuts[cut]

    candidates = [
        Candidate(
            moved(each.cut),
            list(map(twin, each.nodes)),
            tuple(map(twin, each.inputs)),
            tuple(map(twin, each.outputs)),
            each.role,
            each.cost,
            each.graph,
            each.measure,
            each.shortcuts,
        )
        for each in found.candidates
    ]
    offered = [Ranked(moved(r.cut), r.work, r.traffic, r.flow, r.spilled) for r in found.offered]
    outline = Outline(found.outline.number, list(map(twin, found.outline.parts)))
    return Found(candidates, offered, outline)
