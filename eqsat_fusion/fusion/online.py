"""The Softmaxes that the rules let a target compute online, as ops of a kernel's graph."""

import functools
from collections.abc import Iterator, Sequence

from eqsat_fusion.egraph.snapshot import ENode, Snapshot
from eqsat_fusion.fusion.cuts import Cut, pairing
from eqsat_fusion.fusion.masks import Band, Masks
from eqsat_fusion.fusion.target import MASKED_BLOCKS, ONLINE, Target, Unschedulable
from eqsat_fusion.ir.ops.online_softmax import ONLINE_SOFTMAX
from eqsat_fusion.ir.types import Attrs


class OnlineForms:
    def __init__(self, snapshot: Snapshot, target: Target) -> None:
        self.snapshot, self.target = snapshot, target
        self._allowed = {
            node: allowed
            for node, allowed in snapshot.algorithms.items()
            if ONLINE in allowed and node.op == "Softmax"
        }
        self._masks = functools.cache(functools.partial(Masks, snapshot))

    def form(self, node: ENode) -> tuple[str, Attrs]:
        """The op and the attributes that stand for the node in a kernel."""
        if node not in self._allowed or not self.target.has_online_softmax:
            return node.op, node.attrs
        (scores,), axes, band = node.children, node.attrs["axes"], Band()
        sizes = self.snapshot.classes[scores].type.sizes
        if MASKED_BLOCKS in self._allowed[node] and len(sizes) > 1 and axes == (len(sizes) - 1,):
            band = self._masks(*sizes[-2:]).band(scores)
        return ONLINE_SOFTMAX, Attrs(axes=axes, band=band.diagonals, masks_rows=band.masks_rows)

    def awaits_product(self, cut: Cut) -> bool:
        """Whether its last anchor holds whole rows only because its product has yet to join."""
        is_allowed = bool(cut.anchors) and cut.anchors[0] in self._allowed
        return is_allowed and self.target.has_online_softmax

    def check(self, cut: Cut) -> None:
        """Ops that are paired only for the algorithm's sake stay apart on a target without it."""
        for node in () if self.target.has_online_softmax else cut.anchors:
            rule = self._allowed.get(node, {}).get(ONLINE)
            if rule and any(pairing(self.snapshot, node, other) == rule for other in cut.anchors):
                raise Unschedulable("this target has no online softmax")

    def rules(self, nodes: Sequence[ENode], taken: Sequence[str]) -> Iterator[str]:
        """Those that allow the algorithms which a kernel's schedule has taken."""
        for allowed in filter(None, map(self._allowed.get, nodes)):
            yield from (allowed[algorithm] for algorithm in taken if algorithm in allowed)
