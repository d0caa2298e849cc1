"""Orders the cuts of a class before any is tiled, so that few need to be."""

from collections import defaultdict
from dataclasses import dataclass

from eqsat_fusion.fusion.cuts import Cut
from eqsat_fusion.fusion.forms import Forms, is_reduction


@dataclass(eq=False, slots=True)
class Ranked:
    """A cut with estimates, in cycles."""

    cut: Cut
    work: float  # beyond the launch and the traffic
    traffic: float  # one pass over its leaves and its root
    flow: float  # both, with its share of the cost of everything below it


def best_first(forms: Forms, cuts: list[Ranked], runners_up: int) -> list[Ranked]:
    """The cuts worth keeping, unlike ones first.

    Flow alone would keep eight variants of one kernel. So first comes the best cut for each set of
    anchors; then, for each set, the one that moves least; then the best for each choice of shared
    values to recompute; and only then a few runners-up.
    """
    distinct = {frozenset(ranked.cut.nodes.values()): ranked for ranked in cuts}.values()
    groups: dict[tuple[tuple[int, bool], ...], list[Ranked]] = defaultdict(list)
    for ranked in sorted(distinct, key=_flow):
        # Forms of one anchor, such as a Gemm and a MatMul, read the same storage.
        anchors = ((forms.storage(a.children[0]), is_reduction(a)) for a in ranked.cut.anchors)
        groups[tuple(sorted(anchors))].append(ranked)
    lightest, unlike, rest = [], [], []
    for group in groups.values():
        least = min(group, key=lambda ranked: ranked.traffic)
        seen = {forms.shared.intersection(group[0].cut.nodes)}
        for ranked in group[1:]:
            shared = forms.shared.intersection(ranked.cut.nodes)
            if ranked is least:
                lightest.append(ranked)
            else:
                (rest if shared in seen else unlike).append(ranked)
            seen.add(shared)
    firsts = [group[0] for group in groups.values()]
    return [*firsts, *lightest, *sorted(unlike, key=_flow), *sorted(rest, key=_flow)[:runners_up]]


def _flow(ranked: Ranked) -> float:
    return ranked.flow
