"""A cut is a set of e-nodes that may share a kernel: its leaves are loaded, its root is stored."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from eqsat_fusion.egraph.snapshot import ENode, Snapshot
from eqsat_fusion.fusion.forms import kind_of
from eqsat_fusion.ir.ops import Kind

ANCHORS = (Kind.REDUCTION, Kind.CONTRACTION, Kind.WINDOW)


@dataclass(eq=False, slots=True)
class Cut:
    root: ENode
    nodes: dict[int, ENode]  # by class
    leaves: set[int]
    anchors: tuple[ENode, ...]

    @classmethod
    def of(cls, node: ENode) -> Cut:
        anchors = (node,) if kind_of(node) in ANCHORS else ()
        return cls(node, {node.eclass: node}, set(node.children), anchors)

    def in_order(self) -> list[ENode]:
        """Operands first, by a walk that depends only on the cut's shape."""
        done: dict[int, ENode] = {}
        stack = [self.root.eclass]
        while stack:
            eclass = stack.pop()
            if eclass < 0:
                done[~eclass] = self.nodes[~eclass]
            elif eclass in self.nodes and eclass not in done:
                stack.append(~eclass)
                stack += reversed(self.nodes[eclass].children)
        return list(done.values())


class Obstacle(NamedTuple):
    """Two e-nodes that no rule lets share a kernel."""

    first: ENode
    second: ENode


def pairing(snapshot: Snapshot, one: ENode, other: ENode) -> str | None:
    return snapshot.paired.get((one, other)) or snapshot.paired.get((other, one))


def joined(
    snapshot: Snapshot, position: Mapping[int, int], consumer: Cut, producer: Cut
) -> Cut | Obstacle:
    """Both cuts as one, with the consumer's root. Edges must run up `position`: no cycle forms."""
    anchors = consumer.anchors
    for anchor in producer.anchors:
        if anchor not in consumer.anchors:
            for other in consumer.anchors:
                if other not in producer.anchors and not pairing(snapshot, anchor, other):
                    return Obstacle(anchor, other)
            anchors += (anchor,)
    for eclass in consumer.nodes.keys() & producer.nodes.keys():
        if consumer.nodes[eclass] is not producer.nodes[eclass]:
            return Obstacle(producer.nodes[eclass], consumer.nodes[eclass])
    leaves = consumer.leaves | producer.leaves
    for reading, giving in ((consumer, producer), (producer, consumer)):
        for eclass in reading.leaves & giving.nodes.keys():
            leaves.remove(eclass)
            source = giving.nodes[eclass]
            for node in reading.nodes.values():
                if eclass in node.children and (
                    (source, node) not in snapshot.fusible
                    or position[eclass] >= position[node.eclass]
                ):
                    return Obstacle(source, node)
    return Cut(consumer.root, producer.nodes | consumer.nodes, leaves, anchors)


def joins(snapshot: Snapshot, cut: Cut) -> list[tuple[ENode, ENode, str]]:
    """Each edge and each pair of anchors in a kernel, with the rule that allows it."""
    nodes = cut.in_order()
    edges = [(cut.nodes[c], node) for node in nodes for c in node.children if c in cut.nodes]
    found = [(*edge, snapshot.fusible[edge]) for edge in edges]
    anchors = [node for node in nodes if node in cut.anchors]
    for index, later in enumerate(anchors):
        found += [(one, later, pairing(snapshot, one, later) or "") for one in anchors[:index]]
    return list(dict.fromkeys(found))
