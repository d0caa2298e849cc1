"""Improving a search's choice and bound with HiGHS."""

from collections.abc import Sequence

from eqsat_fusion.extract.graph import Graph
from eqsat_fusion.extract.program import Program
from eqsat_fusion.extract.search import Search
from eqsat_fusion.extract.simplify import Reduced

CUT_ROUNDS = 8
# The beam that turns HiGHS's values into an acyclic choice.
ROUNDING_WIDTH = 32
USED = 1e-6


def relax(search: Search, allowance: float) -> None:
    """Bound by the linear relaxation, round it to choices, and drop the nodes it rules out."""
    program = _program(search)
    proof = None
    for _ in range(CUT_ROUNDS):
        if program is None or not _is_open(search, allowance):
            break
        solution = program.relax(_seconds(search))
        if solution is None:
            break
        search.prove(solution.bound)
        proof = solution.bound, program.slacks()
        _round(search, solution.values)
        if not program.forbid(_cycles(search.graph, solution.values), solution.values):
            break
    if proof and _is_open(search, allowance):
        search.shrink(*proof)


def branch(search: Search, allowance: float, branches: int | None = None) -> None:
    """Branch and bound until the gap is within `allowance`, forbidding each cycle that is met."""
    program = _program(search)
    while program and _is_open(search, allowance):
        solution = program.branch(search.picks, allowance, branches, _seconds(search))
        if solution is None:
            return
        search.prove(solution.bound)
        graph = search.graph
        values = [float(value > 0.5) for value in solution.values]
        if cycles := _cycles(graph, values):
            program.forbid(cycles, values)
            _round(search, values)
        else:
            search.offer({graph.owner[node]: node for node, value in enumerate(values) if value})
            if solution.optimal and not allowance:
                search.prove(search.cost)
        if not cycles or not solution.optimal:
            return


def _seconds(search: Search) -> float:
    """HiGHS reads its clock seldom on large models, so it is told to stop early."""
    return max(0.0, 0.92 * search.seconds_left - 3e-5 * len(search.graph.owner))


def _is_open(search: Search, allowance: float) -> bool:
    return search.cost - search.bound > allowance and _seconds(search) > 0


def _program(search: Search) -> Program | None:
    ascent = search.ascend()
    if not _is_open(search, 0.0):
        return None
    search.used_ilp = True
    return Program(search.graph, ascent.chains, search.cost)


def _round(search: Search, values: Sequence[float]) -> None:
    graph = search.graph
    costs = [cost * max(0.0, 1 - value) for cost, value in zip(graph.cost, values, strict=True)]
    used = [node for node, value in enumerate(values) if value > USED]
    search.follow(costs, used, ROUNDING_WIDTH)


def _cycles(graph: Graph, values: Sequence[float]) -> list[list[int]]:
    """The sets of classes that need each other through the nodes in use."""
    used = Reduced.whole(graph).keeping(node for node, value in enumerate(values) if value > USED)
    return [component for component in used.graph.components if len(component) > 1]
