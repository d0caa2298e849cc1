"""States the choice of kernels as a plain e-graph, and reads an extractor's answer back."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from eqsat_fusion.extract import Choice, Problem
from eqsat_fusion.fusion.passes import Pool
from eqsat_fusion.fusion.pricing import Candidate, Pricer
from eqsat_fusion.ir.dims import symbols

# Between plans of equal cost, take fewer ops, and then the input's own. Both are exact in binary.
OP_COST = 2**-6
REWRITE_COST = 2**-10


@dataclass(frozen=True)
class Covering:
    """A kernel with several outputs is a node of a class of its own, with a free node for each."""

    problem: Problem
    candidates: list[Candidate | None]  # by node; None for such a free one
    layer_ends: list[int]  # how many of the nodes each layer of rules but the last has

    def chosen(self, choices: Mapping[int, int]) -> list[tuple[Candidate, set[int]]]:
        """The kernels in launch order, each with the classes that others take from it."""
        steps: dict[int, tuple[Candidate, set[int]]] = {}
        for eclass, index in choices.items():
            if candidate := self.candidates[index]:
                steps[eclass] = candidate, {eclass} & set(candidate.outputs)
            else:
                steps[self.problem.nodes[index].children[0]][1].add(eclass)
        return list(steps.values())


def _cost(candidate: Candidate, pricer: Pricer) -> float:
    if pricer.objective.function is None:
        rewritten = sum(node.source is None for node in candidate.nodes)
        return candidate.measure + OP_COST * len(candidate.nodes) + REWRITE_COST * rewritten
    if not candidate.cost.launches:
        return 0.0
    return pricer.objective.of(pricer.kernel(candidate), candidate.cost)


def revealing(pricer: Pricer) -> dict[str, int]:
    """For each size that data decides and that an op's attributes name, the class that has it."""
    snapshot = pricer.snapshot
    revealers = snapshot.graph.revealers() if pricer.target.takes_symbols else {}
    named = {name for n in snapshot.graph.live_nodes() for name in n.symbols} if revealers else ()
    return {name: snapshot.class_of[x] for name, x in revealers.items() if name in named}


def covering(pool: Pool) -> Covering:
    forms, names = pool.forms, list(pool.pricer.names)
    nodes: list[Choice] = []
    candidates: list[Candidate | None] = []
    layer_ends = []
    revealers = revealing(pool.pricer)
    for index, candidate in enumerate(pool.found):
        if index in pool.layer_ends:
            layer_ends.append(len(nodes))
        if (cost := _cost(candidate, pool.pricer)) == math.inf:
            continue
        eclass = candidate.cut.root.eclass
        needed = list(candidate.inputs)
        if revealers:  # a kernel waits for its sizes as it does for its operands
            named = symbols(tuple(v for node in candidate.nodes for v in node.attrs.values()))
            needed += [revealers[name] for name in sorted(named & revealers.keys())]
        children = tuple(dict.fromkeys(c for c in needed if c in forms.nodes))
        owner = eclass if len(candidate.outputs) == 1 else len(names)
        nodes.append(Choice(owner, cost, children, "+".join(n.op for n in candidate.nodes)))
        candidates.append(candidate)
        if owner != eclass:
            names.append(f"{names[eclass]}:kernel.{owner}")
            nodes += [Choice(output, 0.0, (owner,), "output") for output in candidate.outputs]
            candidates += [None] * len(candidate.outputs)
    return Covering(Problem(nodes, forms.roots, names), candidates, layer_ends)
