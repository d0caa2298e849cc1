"""Improving a search's choice and bound with HiGHS."""

import random
import time
from collections.abc import Sequence
from dataclasses import replace

from eqsat_fusion.extract.covers import covering_landmarks
from eqsat_fusion.extract.graph import IndexedProblem
from eqsat_fusion.extract.landmarks import Ascent, unmet
from eqsat_fusion.extract.program import IntegerProgram
from eqsat_fusion.extract.search import Search
from eqsat_fusion.extract.simplify import Reduced

# Adding rows ends when this many rounds leave more than this share of the gap.
PATIENCE = 15
STALLED = 0.85
SEPARATING_PASSES = 6
# Rounding considers an unused node if its slack is below this share of its cost.
NEAR = 0.05
RESERVE_PER_NODE = 3e-5
USED = 1e-6


def relax(search: Search) -> None:
    """Bound by the linear relaxation, round it to choices, and drop the nodes it rules out."""
    program = _program(search)
    graph, noise = search.graph, random.Random(0)
    gaps: list[float] = []
    proof = None
    while program and is_open(search):
        solution = program.relax(_seconds(search))
        search.timed_out |= program.timed_out
        if solution is None:
            break
        search.prove(solution.bound)
        proof = solution.bound, program.slacks()
        # The first rounding is cheap beside the relaxation, so it is worth doing below the target.
        if is_open(search) or not (gaps or search.solved):
            _round(search, solution.values, proof[1])
        gaps.append(search.cost - search.bound)
        has_stalled = len(gaps) > PATIENCE and gaps[-1] > STALLED * gaps[-1 - PATIENCE]
        if has_stalled or not is_open(search):
            break
        program.forbid(_cycles(graph, solution.values), solution.values)
        # An ascent finds unmet landmarks soonest when the nodes in use are the cheap ones.
        ascent = Ascent(
            graph, [cost * noise.uniform(0.3, 1) for cost in _unpaid(graph, solution.values)]
        )
        for _ in range(SEPARATING_PASSES):
            if is_open(search):
                ascent.climb()
        program.require(unmet(ascent.chains, solution.values))
    if proof and is_open(search):
        search.shrink(*proof)


def branch(search: Search, branches: int | None = None) -> None:
    if program := _program(search):
        solve(search, program, branches)


def solve(search: Search, program: IntegerProgram, branches: int | None) -> None:
    """Branch and bound until the gap is within the target, forbidding each cycle that is met."""
    while is_open(search):
        solution = program.branch(search.picks, search.target, branches, _seconds(search))
        search.timed_out |= program.timed_out
        if solution is None:
            return
        search.prove(solution.bound)
        graph = search.graph
        values = [float(value > 0.5) for value in solution.values]
        if program.is_signed:  # a cycle that no root reaches could pay for itself
            graph = replace(graph, roots=tuple(range(graph.class_count)))
        if cycles := _cycles(graph, values):
            program.forbid(cycles, values)
            if not program.is_signed:
                _round(search, values)
        else:
            search.offer({graph.owner[node]: node for node, value in enumerate(values) if value})
            if solution.optimal and not search.target:
                search.prove(search.cost)
        if not cycles or not solution.optimal:
            return


def _reserve(search: Search) -> float:
    """HiGHS reads its clock seldom on a large model, so it is told to stop this much early."""
    return RESERVE_PER_NODE * len(search.graph.owner)


def _seconds(search: Search) -> float:
    return max(0.0, 0.95 * (search.deadline - time.monotonic() - _reserve(search)))


def is_open(search: Search) -> bool:
    return search.is_open(_reserve(search))


def _program(search: Search) -> IntegerProgram | None:
    ascent = search.ascend()
    if not is_open(search):
        return None
    search.used_ilp = True
    program = IntegerProgram(search.graph, ascent.chains, search.cost)
    program.require(covering_landmarks(search.graph))
    return program


def _unpaid(graph: IndexedProblem, values: Sequence[float]) -> list[float]:
    return [cost * max(0.0, 1 - value) for cost, value in zip(graph.cost, values, strict=True)]


def _round(search: Search, values: Sequence[float], slacks: Sequence[float] = ()) -> None:
    """Look for a choice among the nodes in use, and those that the relaxation almost took."""
    graph = search.graph
    nodes = [node for node, value in enumerate(values) if value > USED]
    usage = [0.0] * graph.class_count
    for node in nodes:
        usage[graph.owner[node]] += values[node]
    nodes += [node for node, slack in enumerate(slacks) if slack <= NEAR * graph.cost[node]]
    assumed = [eclass for eclass, used in enumerate(usage) if used > 0.99]
    search.sweep_core(nodes, assumed, _unpaid(graph, values))


def _cycles(graph: IndexedProblem, values: Sequence[float]) -> list[list[int]]:
    """The sets of classes that need each other through the nodes in use."""
    used = Reduced.whole(graph).keeping(node for node, value in enumerate(values) if value > USED)
    return [component for component in used.graph.components if len(component) > 1]
