"""Orders the cuts of a class before any is priced, so that few need to be."""

from collections import defaultdict
from dataclasses import dataclass

from eqsat_fusion.fusion.cuts import Cut
from eqsat_fusion.fusion.forms import Forms, is_reduction, is_statistics
from eqsat_fusion.fusion.pricing import Candidate, Pricer


@dataclass(eq=False, slots=True)
class Ranked:
    """A cut with estimates, in the unit of the objective."""

    cut: Cut
    work: float  # beyond the launch and the traffic
    traffic: float  # one pass over its leaves and its root
    flow: float  # both, with its share of the cost of everything below it
    spilled: float  # the traffic of the leaves that other kernels must store


class Flows:
    """What a cut's leaves cost to have, so that cuts of different depths compare.

    This is a logic mapper's area flow, but a shared class passes on only the cost since the shared
    classes before it. Otherwise recomputing one Add of a residual stream would seem to cost half
    of the network.
    """

    def __init__(self, forms: Forms, pricer: Pricer) -> None:
        self._forms = forms
        target, measure = pricer.target, pricer.objective.measure
        self._launch = measure(target.launch)
        by_size = {size: measure(target.transfer(size)) for size in set(pricer.bytes)}
        self.transfer = [by_size[size] for size in pricer.bytes]
        # A kernel that ends in an extension neither loads its head nor stores it.
        self._stores = list(self.transfer)
        for head, node in pricer.extensions.items():
            self._stores[node.eclass] -= 2 * self.transfer[head]
        self._share = [0.0] * len(pricer.bytes)  # what one reader of a class pays
        self._unshared = [0.0] * len(pricer.bytes)  # of that, what no other reader helps to pay

    def ranked(self, cut: Cut, work: float) -> Ranked:
        traffic, below, spilled = self._stores[cut.root.eclass], 0.0, 0.0
        for leaf in cut.leaves:
            traffic += self.transfer[leaf]
            if self._share[leaf]:
                below += self._share[leaf]
                spilled += self.transfer[leaf]
        return Ranked(cut, work, traffic, traffic + work + below, spilled)

    def learn(self, ranked: Ranked, candidate: Candidate) -> float:
        """Replace a cut's estimated work by what its price shows."""
        ranked.work = candidate.measure - self._launch - ranked.traffic
        return ranked.work

    def of(self, eclass: int) -> tuple[float, float]:
        """What a class passes on, rounded, since the order of a sum's terms varies."""
        return round(self._share[eclass], 6), round(self._unshared[eclass], 6)

    def settle(self, eclass: int, candidates: list[Candidate]) -> None:
        """Fix a class's flow by the best of its candidates."""
        if not candidates:
            return
        if is_statistics(candidates[0].cut.root):  # its reader also pays for its operand
            self._share[eclass] = self._unshared[eclass] = candidates[0].measure
            return
        best = min(candidates, key=lambda candidate: _with_leaves(candidate, self._share))
        unshared, uses = _with_leaves(best, self._unshared), self._forms.uses.get(eclass, 1)
        self._share[eclass] = unshared / uses if uses > 1 else _with_leaves(best, self._share)
        self._unshared[eclass] = 0 if uses > 1 else unshared


def _with_leaves(candidate: Candidate, flows: list[float]) -> float:
    return candidate.measure + sum(flows[leaf] for leaf in candidate.cut.leaves)


def best_first(forms: Forms, cuts: list[Ranked], runners_up: int) -> list[Ranked]:
    """The cuts worth keeping, unlike ones first.

    Flow alone would keep eight variants of one kernel. So first comes the best cut for each set of
    anchors; then, for each set, the one that spills least; then the best for each choice of shared
    values to recompute; and only then a few runners-up.
    """
    distinct = {frozenset(ranked.cut.nodes.values()): ranked for ranked in cuts}.values()
    groups: dict[tuple[tuple[int, bool], ...], list[Ranked]] = defaultdict(list)
    for ranked in sorted(distinct, key=_flow):
        # Forms of one anchor, such as a Gemm and a MatMul, read the same storage.
        anchors = ((forms.storage(a.children[0]), is_reduction(a)) for a in ranked.cut.anchors)
        groups[tuple(sorted(anchors))].append(ranked)
    lightest: list[Ranked] = []
    unlike: list[Ranked] = []
    rest: list[Ranked] = []
    for group in groups.values():
        least = min(group, key=lambda ranked: ranked.spilled)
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
