"""Picks one bracketing of a long sum, product or matrix chain, whose op the rule names."""

import math
from functools import cache, reduce

from eqsat_fusion.egraph.dialect.schema import TENSOR
from eqsat_fusion.egraph.functions.registry import function
from eqsat_fusion.egraph.functions.rounding import full_precision, movable, regular, smooth
from eqsat_fusion.egraph.store.terms import Terms, require
from eqsat_fusion.ir.dims import Shape
from eqsat_fusion.ir.types import broadcast_shapes

MAX_OPERANDS = 64
MAX_MATRICES = 16
SOME_SIZE = 1024  # stands for a symbolic size; the cost model has the last word


def _operands(terms: Terms, y: int, op: str, most: int) -> list[int]:
    """The leaves, in order, of the tree of `op` that the input graph has at y."""

    def written(term: int) -> tuple[int, ...]:
        return next((node.children for node in terms.nodes(term, op) if node.source), ())

    regular(terms, full_precision(terms, y))
    is_inner = any(terms[user].op == op and terms[user].source for user in terms.users(y))
    require(not is_inner or terms.is_shared(y), "the tree goes on above")
    leaves: list[int] = []
    stack = list(written(y))[::-1]
    for _ in range(2 * most):
        if not stack or len(leaves) + len(stack) >= most:
            break
        term = stack.pop()
        inner = () if terms.is_shared(term) else written(term)
        stack += inner[::-1]
        leaves += [] if inner else [term]
    return leaves + stack[::-1]


def _spread(shape: Shape) -> int:
    return sum(dim != 1 for dim in shape)


@function("String", TENSOR, TENSOR)
def combine(terms: Terms, op: str, a: int, b: int) -> int:
    """Add or Mul, by name."""
    require(op in ("Add", "Mul"), "only Add and Mul can be named")
    return terms.apply(op, a, b)


@function("String", TENSOR, TENSOR, TENSOR)
def regrouped(terms: Terms, op: str, a: int, b: int, c: int) -> int:
    """(a + b) + c or (a · b) · c, for operands that the model took in another order."""
    for operand in (a, b, c):
        full_precision(terms, movable(terms, operand) if op == "Add" else operand)
    return combine(terms, op, combine(terms, op, a, b), c)


@function("String", TENSOR)
def small_first(terms: Terms, op: str, y: int) -> int:
    """The sum or product y, with broadcast operands combined while they stay smaller than y."""
    full = _spread(terms.shape(y))
    large: list[int] = []
    groups: list[list[int]] = []
    operands = _operands(terms, y, op, MAX_OPERANDS)
    for operand in sorted(
        operands, key=lambda t: (_spread(terms.shape(t)), not terms.is_constant(t))
    ):
        for group in groups:
            if _spread(broadcast_shapes(*map(terms.shape, (*group, operand)))) < full:
                group.append(operand)
                break
        else:
            if _spread(terms.shape(operand)) < full:
                groups.append([operand])
            else:
                large.append(operand)
    require(any(len(group) > 1 for group in groups), "no two operands are small together")
    smooth(terms, y)
    for operand in operands if op == "Add" else ():
        movable(terms, operand)

    def joined(parts: list[int]) -> int:
        return reduce(lambda a, b: combine(terms, op, a, b), parts)

    return joined([*large, *map(joined, groups)])


@function(TENSOR)
def cheapest_chain(terms: Terms, y: int) -> int:
    """The chain of matrix products y in the order of fewest multiplications."""
    chain = _operands(terms, y, "MatMul", MAX_MATRICES)
    shapes = [[d if isinstance(d, int) else SOME_SIZE for d in terms.shape(m)] for m in chain]
    require(len(chain) > 2 and min(map(len, shapes)) >= 2, "this is no chain of matrices")

    @cache
    def best(first: int, last: int) -> tuple[int, int]:
        """The cost of a stretch, and the matrix after which it splits."""
        if first == last:
            return 0, first
        batch = max(math.prod(shape[:-2]) for shape in shapes[first : last + 1])
        outer = batch * shapes[first][-2] * shapes[last][-1]
        if all(map(terms.is_constant, chain[first : last + 1])):
            is_foldable = outer <= sum(map(math.prod, shapes[first : last + 1]))
            outer = 0 if is_foldable else outer << 40
        return min(
            (best(first, cut)[0] + best(cut + 1, last)[0] + outer * shapes[cut][-1], cut)
            for cut in range(first, last)
        )

    def built(first: int, last: int) -> int:
        if first == last:
            return chain[first]
        cut = best(first, last)[1]
        return terms.apply("MatMul", built(first, cut), built(cut + 1, last))

    return built(0, len(chain) - 1)
