"""Chains of constant scales, offsets and bounds. Each collapses to its first operand at once:
merging neighbours pair by pair would make an e-node for each stretch of a long chain.

These are the right-hand sides of identities about single ops, so they know those ops by name.
"""

import math

from eqsat_fusion.egraph.dialect.schema import TENSOR
from eqsat_fusion.egraph.functions.registry import function
from eqsat_fusion.egraph.functions.rounding import full_precision, moderate, regular, smooth
from eqsat_fusion.egraph.store.guards import is_epsilon
from eqsat_fusion.egraph.store.polynomial import SCALING, SHIFTING
from eqsat_fusion.egraph.store.terms import ABSENT, Refused, Term, Terms, require, tolerance
from eqsat_fusion.ir.types import FLOATS

# By name: these are the ops that rules/weights.egg and rules/norms.egg fold constants into.
NORMS = ("LayerNormalization", "RMSNormalization", "GroupNormalization")
FOLDED_INTO = ("Conv", "ConvTranspose", "MatMul", *NORMS)
MAX_STEPS = 16  # enough, because the chain below has collapsed already


def _operand(terms: Terms, node: Term) -> int | None:
    """The one operand that is not a constant, if the node scales or shifts it."""
    if node.op == "Neg":
        return terms.find(node.children[0])
    a, b = node.children
    if terms.is_constant(b):
        return None if terms.is_constant(a) else terms.find(a)
    return terms.find(b) if terms.is_constant(a) and node.op in ("Add", "Mul") else None


def _amount(terms: Terms, node: Term) -> int:
    """The constant that such a node multiplies by, or adds."""
    if node.op == "Neg":
        return terms.scalar(-1, node.type.dtype)
    constant = next(child for child in node.children if terms.is_constant(child))
    if node.op == "Div":
        return terms.apply("Div", terms.scalar(1, node.type.dtype), constant)
    return terms.apply("Neg", constant) if node.op == "Sub" else constant


def _step(terms: Terms, y: int, ops: tuple[str, ...]) -> tuple[Term, int] | None:
    """The newest node of these ops that makes y with a constant, and its other operand."""
    y = terms.find(y)
    for member in reversed(terms.members(y)) if terms[y].op else ():
        node = terms[member]
        x = _operand(terms, node) if node.op in ops else None
        # An input node that reads a later class closes a cycle, as in (x · 2) / 2 = x.
        if x is not None and x != y and (x < y or node.source is None):
            terms.rely_on(member)
            return node, x
    return None


def _amount_between(terms: Terms, y: int, x: int, ops: tuple[str, ...]) -> int:
    require(not terms.is_shared(x), "x has another use, so folding would compute it twice")
    require(not any(terms.nodes(y, *FOLDED_INTO)), "y has a folded form already")
    regular(terms, y)
    for node in terms.nodes(y, *ops):
        if _operand(terms, node) == terms.find(x):
            return _amount(terms, node)
    raise Refused("no constant leads from one to the other")


@function(TENSOR, TENSOR)
def factor(terms: Terms, y: int, x: int) -> int:
    """The constant c of y = x · c, where y is written with Mul, Div or Neg."""
    return _amount_between(terms, y, x, SCALING)


@function(TENSOR, TENSOR)
def offset(terms: Terms, y: int, x: int) -> int:
    """The constant c of y = x + c, where y is written with Add or Sub."""
    return _amount_between(terms, y, x, SHIFTING)


@function(TENSOR, TENSOR)
def times(terms: Terms, x: int, c: int) -> int:
    """x · c, merged with any numbers that x was multiplied by. An absent x stays absent."""
    if x == ABSENT:
        return x
    dtype = terms[x].type.dtype
    for _ in range(MAX_STEPS if dtype in FLOATS and terms.is_constant(c) else 0):
        step = _step(terms, x, SCALING)
        if step is None or terms[_amount(terms, step[0])].value is None:
            break
        x, c = step[1], terms.apply("Mul", _amount(terms, step[0]), c)
    value = terms[c].value
    if value is not None and abs(value - 1) <= tolerance(dtype) / 16 and not terms.shape(c):
        return x
    return terms.apply("Mul", x, c)


@function(TENSOR, TENSOR)
def plus(terms: Terms, x: int, c: int) -> int:
    """x + c, for the term x of a sum and a term c that was added after it. An absent x is zero."""
    later = terms[terms.find(c)].constant
    require(later is None or not is_epsilon(later), "an epsilon must be added last")
    return c if x == ABSENT else terms.apply("Add", moderate(terms, x), c)


@function(TENSOR, TENSOR)
def scaled_term(terms: Terms, x: int, c: int) -> int:
    """x · c, for the term x of a sum that c multiplies. An absent x stays absent."""
    return moderate(terms, times(terms, moderate(terms, x), c))


@function(TENSOR)
def one_scale_one_shift(terms: Terms, y: int) -> int:
    """y as x · s + b, if that is fewer ops, or if s can then join the weights that made x."""
    x = y
    steps: list[Term] = []
    while len(steps) < MAX_STEPS and (step := _step(terms, x, SCALING + SHIFTING)):
        if steps and terms.is_shared(x):
            break
        steps.append(step[0])
        x = step[1]
        if len(steps) > 1 and any(terms.nodes(x, "MatMul")):
            break
    kinds = {node.op in SCALING for node in steps}
    joins_weights = any(terms.is_constant(node.children[1]) for node in terms.nodes(x, "MatMul"))
    if len(kinds) == 2 and not joins_weights:
        full_precision(terms, y)  # x · s could overflow before b is added
    require(len(steps) > (1 if joins_weights else len(kinds)), "there is nothing to merge")
    smooth(terms, y)
    scale = shift = ABSENT
    for node in reversed(steps):
        amount = _amount(terms, node)
        if node.op in SHIFTING:
            shift = plus(terms, shift, amount) if shift else amount
        else:
            scale = amount if scale == ABSENT else terms.apply("Mul", scale, amount)
            shift = scaled_term(terms, shift, amount)
    x = x if scale == ABSENT else times(terms, x, scale)
    return x if shift == ABSENT else terms.apply("Add", x, shift)


@function(TENSOR, "f64")
def times_exactly(terms: Terms, x: int, k: float) -> int:
    """x · k, if that neither rounds nor overflows: k is 1, ½, ¼ and so on."""
    dtype = terms[x].type.dtype
    power = 2.0 ** round(math.log2(k)) if 0 < k < 2 else math.inf
    require(power <= 1 and abs(k - power) <= tolerance(dtype) * power, "the product would round")
    return x if power == 1 else terms.apply("Mul", x, terms.scalar(power, dtype))


@function(TENSOR, "f64", "f64")
def clipped(terms: Terms, x: int, low: float, high: float) -> int:
    """Clip(x, low, high), merged with the Clips and Relus that made x."""
    for _ in range(MAX_STEPS):
        if (node := terms.oldest(x, "Clip", "Relu")) is None:
            break
        lower, upper = node.attrs.get("min", 0), node.attrs.get("max")
        low = low if lower is None else max(low, lower)
        high = high if upper is None else min(high, upper)
        x = terms.find(node.children[0])
    require(low <= high, "the ranges do not meet")
    if (low, high) == (0, math.inf):
        return terms.apply("Relu", x)
    kind = float if terms[x].type.dtype in FLOATS else int
    return terms.apply(
        "Clip",
        x,
        min=None if low == -math.inf else kind(low),
        max=None if high == math.inf else kind(high),
    )
