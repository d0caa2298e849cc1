"""Where a change of rounding would not stay small."""

from collections.abc import Callable, Iterator

from eqsat_fusion.egraph.dialect.schema import TENSOR
from eqsat_fusion.egraph.functions.registry import function
from eqsat_fusion.egraph.store.guards import is_epsilon, is_offset, tiny_elements
from eqsat_fusion.egraph.store.polynomial import SHIFTING
from eqsat_fusion.egraph.store.terms import ABSENT, Term, Terms, require
from eqsat_fusion.ir.constants import Constant
from eqsat_fusion.ir.ops import Kind
from eqsat_fusion.ir.types import FLOATS, HALVES

# By name: a description does not say where a function jumps, has a pole or stays positive.
STEPS = ("Floor", "Ceil", "Round", "Mod", "Sign")
SINGULAR = ("Log", "Log1p", "Sqrt", "Reciprocal", "ReduceLogSum", "Acos", "Acosh", "Asin", "Atanh")
POSITIVE = ("Exp", "Sigmoid", "Softplus", "Softmax")  # no last bit takes these to zero
CENTRES = ("Neg", "ReduceMax", "ReduceMin", "ReduceMean", "ReduceSum", "GlobalAveragePool")
CARRIERS = (Kind.ELEMENTWISE, Kind.VIEW, Kind.MOVE, Kind.GATHER)
MAX_VISITED, MAX_CHAIN = 32, 16


def _uses(terms: Terms, y: int, carries: Callable[[Term], bool]) -> Iterator[tuple[int, Term]]:
    """Each class that y soon reaches through nodes that carry it, with each of its users."""
    reached = [terms.find(y)] if terms[y].type.dtype in FLOATS else []
    for eclass in reached:
        users = terms.users(eclass)[:MAX_VISITED]
        # A part of a split op has only users that a rule made.
        for user in [user for user in users if terms[user].source] or users:
            node = terms[user]
            yield eclass, node
            if carries(node) and len(reached) < MAX_VISITED and terms.find(user) not in reached:
                reached.append(terms.find(user))


def _chain(terms: Terms, y: int, length: int) -> Iterator[Term]:
    """y's oldest node and those before it, for as long as each has one variable operand."""
    for _ in range(length):
        yield (node := terms[terms.find(y)])
        variables = [child for child in node.children if not terms.is_constant(child)]
        if len(variables) != 1:
            return
        y = variables[0]


def _is_singular(terms: Terms, x: int, node: Term) -> bool:
    """Whether the node gives NaN or infinity next to values of x at which it is finite."""
    if node.op == "Div":
        return terms.find(node.children[1]) == x
    if node.op == "Pow" and terms.find(node.children[0]) == x:
        exponent = terms[terms.find(node.children[1])].value
        return exponent is None or exponent < 0 or exponent % 1 != 0
    return node.op in SINGULAR or bool(node.source and node.source.bodies)


def added_constants(terms: Terms, node: Term) -> list[Constant]:
    operands = node.children if node.op in SHIFTING else ()
    return [constant for x in operands if (constant := terms[terms.find(x)].constant)]


@function(TENSOR)
def regular(terms: Terms, y: int) -> int:
    """y, unless it soon meets a Log, a root or a division, or enters a body that may hold one.
    The model may keep y in their domain by its very order of operations.
    """
    require(not singular_uses(terms, y), "the result goes to a Log, a root or a divisor")
    return y


def singular_uses(terms: Terms, y: int) -> list[tuple[int, Term]]:
    """Those ops, each with the operand that comes from y.

    If some element of a term of y could be an epsilon, y is also followed through reductions and
    products, up to the next epsilon or positive Clip: a norm's root is guarded by its own.
    """

    def carries(node: Term) -> bool:
        return node.kind in CARRIERS and node.op not in POSITIVE

    def carries_epsilon(node: Term) -> bool:
        is_guarded = node.op in POSITIVE or any(map(is_epsilon, added_constants(terms, node)))
        is_floored = node.op == "Clip" and (node.attrs.get("min") or 0) > 0
        return node.kind is not None and not (is_guarded or is_floored)

    added = (term for node in _chain(terms, y, MAX_CHAIN) for term in added_constants(terms, node))
    uses = list(_uses(terms, y, carries))
    if any(tiny_elements(term).any() for term in added):
        uses += _uses(terms, y, carries_epsilon)
    return [use for use in uses if _is_singular(terms, *use)]


@function(TENSOR)
def smooth(terms: Terms, y: int) -> int:
    """The same, and unless y soon meets a Floor, a comparison or a Cast to integers: one last bit
    of x / 3 · 6 then decides an index."""
    for _, node in _uses(terms, y, lambda node: node.kind in CARRIERS):
        is_step = node.kind and (node.op in STEPS or node.type.dtype not in FLOATS)
        require(not is_step, "the result is rounded or compared")
    return regular(terms, y)


@function(TENSOR)
def full_precision(terms: Terms, y: int) -> int:
    """y, unless it is in half precision, where a new intermediate value could overflow."""
    require(terms[y].type.dtype not in HALVES, "another order could overflow half precision")
    return y


@function(TENSOR)
def moderate(terms: Terms, term: int) -> int:
    """An absent or constant term of a sum, unless it is large enough to centre the rest."""
    constant = terms[terms.find(term)].constant
    is_small = term == ABSENT or (constant is not None and not is_offset(constant))
    require(is_small, "the offset is so large that the sum would lose its digits")
    return term


@function(TENSOR)
def movable(terms: Terms, term: int) -> int:
    """A term of a sum, unless it is an epsilon, a centring offset, or a negated statistic."""
    constant = terms[terms.find(term)].constant
    if constant is not None:
        require(not is_epsilon(constant), "an epsilon must be added last")
        return moderate(terms, term)
    require(not centres(terms, term), "a subtracted maximum or mean must come off first")
    return term


def centres(terms: Terms, term: int) -> bool:
    """Whether a variable term is a negation, or a few ops on one maximum, minimum or mean."""
    ends = (n for n in _chain(terms, term, 5) if n.op in CENTRES or n.kind not in CARRIERS)
    return next((node.op in CENTRES for node in ends), False)
