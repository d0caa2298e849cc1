"""Checks on what comes from outside: a problem, and the answer of a user's extractor."""

from collections import Counter
from collections.abc import Mapping, Sequence
from numbers import Integral, Real

from eqsat_fusion.errors import Error
from eqsat_fusion.extract.graph import Cycle, IndexedProblem, Picks
from eqsat_fusion.extract.problem import Infeasible, Problem

# Above this, a sum of costs could overflow.
MAX_COST = 1e290
# Tables are indexed by class id, so ids may not lie far beyond the number of mentions.
SPARE_IDS = 1_000_000


def is_cost(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and abs(value) <= MAX_COST  # type: ignore[operator]


def indexed(problem: Problem) -> IndexedProblem:
    """The problem as a graph with the same class ids and node positions."""
    nodes = problem.nodes
    owner = [node.eclass for node in nodes]
    children = [tuple(dict.fromkeys(node.children)) for node in nodes]
    ids = set(owner).union(problem.roots, *children)
    limit = SPARE_IDS + 2 * len(ids)
    for eclass in ids:
        if not isinstance(eclass, int | Integral) or not 0 <= eclass < limit:
            raise Error(f"{eclass!r} is no class id; number the classes 0, 1, 2 and so on")
    class_count = max(ids, default=-1) + 1
    _check_names("class_names", problem.class_names, class_count)
    _check_names("node_names", problem.node_names, len(nodes))
    for index, node in enumerate(nodes):
        is_plain = type(node.cost) in (float, int) and abs(node.cost) <= MAX_COST
        if not is_plain and not is_cost(node.cost):
            raise Error(
                f"node {problem.node_name(index)} ({node.op or 'no op'}) costs {node.cost!r}; "
                f"a cost is a number from {-MAX_COST:g} to {MAX_COST:g}"
            )
    cost = [float(node.cost) for node in nodes]
    roots = tuple(dict.fromkeys(problem.roots))
    return IndexedProblem(class_count, owner, cost, children, roots)


def _check_names(field: str, names: Sequence[str] | None, count: int) -> None:
    if names is None:
        return
    if len(names) < count:
        raise Error(f"{field} has {len(names)} names; give one for each of the {count} ids")
    if len(set(names)) < len(names):
        repeated = Counter(names).most_common(1)[0][0]
        raise Error(f"{field} has {repeated!r} twice; make the names distinct")


def require_roots(problem: Problem, graph: IndexedProblem, picks: Picks) -> None:
    """Raise Infeasible unless `picks`, which holds every obtainable class, holds the roots."""
    for root in graph.roots:
        if root in picks:
            continue
        eclass, seen = root, set()
        while graph.members[eclass] and eclass not in seen:
            seen.add(eclass)
            children = graph.children[graph.members[eclass][0]]
            eclass = next(child for child in children if child not in picks)
        name = problem.class_name(eclass)
        cause = "needs itself" if eclass in seen else "has no node"
        raise Infeasible(
            root,
            f"root class {problem.class_name(root)} has no acyclic choice: class {name} {cause}; "
            f"give class {name} a node that can be built from leaves",
        )


def accepted(problem: Problem, graph: IndexedProblem, answer: object) -> Picks:
    """The answer of a user's extractor, if it is a complete choice with no cycle."""
    if not isinstance(answer, Mapping):
        raise Error(
            f"the extractor returned a {type(answer).__name__}; "
            "it must return a mapping from class id to an index in problem.nodes"
        )
    picks = {}
    for eclass, node in answer.items():
        if not isinstance(node, Integral) or not 0 <= int(node) < len(graph.owner):
            raise Error(
                f"the extractor chose {node!r} for class {eclass!r}; "
                f"expected an index in problem.nodes, below {len(graph.owner)}"
            )
        if graph.owner[node] != eclass:
            raise Error(
                f"the extractor chose node {node} for class {eclass!r}, but that node belongs "
                f"to class {graph.owner[node]}"
            )
        picks[graph.owner[node]] = int(node)
    try:
        return graph.reached(picks)
    except KeyError as error:
        raise Error(
            f"the extractor chose no node for class {problem.class_name(error.args[0])}, "
            "which the roots need"
        ) from None
    except Cycle as cycle:
        names = ", ".join(problem.class_name(eclass) for eclass in cycle.classes[:8])
        raise Error(f"the extractor chose a cycle, through the classes {names}") from None
