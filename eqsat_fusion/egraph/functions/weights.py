"""Folding into the weights of products, and merging products that share an operand.

These are the right-hand sides of identities about MatMul and its bias, so they know ops by name.
"""

import itertools
from typing import NamedTuple

import numpy as np

from eqsat_fusion.egraph.dialect.schema import TENSOR
from eqsat_fusion.egraph.functions.affine import scaled_term
from eqsat_fusion.egraph.functions.norms import along
from eqsat_fusion.egraph.functions.registry import function
from eqsat_fusion.egraph.functions.rounding import moderate
from eqsat_fusion.egraph.store.guards import is_offset
from eqsat_fusion.egraph.store.terms import ABSENT, Refused, Terms, require
from eqsat_fusion.ir.constants import Constant
from eqsat_fusion.ir.types import HALVES, TensorType

MAX_SCALED = 8  # ops between a scale and the weights that take it


def _vector(terms: Terms, c: int, y: int, axis: int) -> int:
    shape = terms.shape(y)
    require(0 <= axis < len(shape) and isinstance(shape[axis], int), "there is no such axis")
    along(terms, c, y, (axis,))
    if all(dim == 1 for dim in terms.shape(c)):
        return terms.apply("Expand", terms.apply("Reshape", c, shape=(1,)), shape=(shape[axis],))
    return terms.apply("Reshape", c, shape=(shape[axis],))


@function(TENSOR, TENSOR)
def by_channel(terms: Terms, c: int, y: int) -> int:
    """A vector with c's value for each channel of y, if c varies along no other axis."""
    return _vector(terms, c, y, 1)


@function(TENSOR, TENSOR)
def by_column(terms: Terms, c: int, y: int) -> int:
    """The same for y's last axis."""
    return _vector(terms, c, y, len(terms.shape(y)) - 1)


@function(TENSOR, "i64", TENSOR, "i64")
def scale_axis(terms: Terms, w: int, axis: int, vector: int, groups: int) -> int:
    """Weights times a vector along axis 0 or 1. On axis 1, each group of rows has its own part."""
    shape = terms.shape(w)
    ones = [1] * (len(shape) - 2)
    if axis == 0 or groups == 1:
        lead = (shape[0], 1) if axis == 0 else (shape[1],)
        return terms.apply("Mul", w, terms.apply("Reshape", vector, shape=(*lead, *ones)))
    grouped = terms.apply("Reshape", w, shape=(groups, shape[0] // groups, *shape[1:]))
    factors = terms.apply("Reshape", vector, shape=(groups, 1, shape[1], *ones))
    return terms.apply("Reshape", terms.apply("Mul", grouped, factors), shape=shape)


@function("Ints", "Ints")
def more_padding(_: Terms, own: tuple[int, ...], pads: tuple[int, ...]) -> tuple[int, ...]:
    """A window's pads plus those of a Pad, which may only add, and only to spatial axes."""
    adds = all(isinstance(pad, int) and pad >= 0 for pad in (*own, *pads))
    require(adds and not any(pads[:2]), "the Pad crops, or pads the batch or the channels")
    return tuple(a + b for a, b in zip(own, pads[2:], strict=True))


@function(TENSOR, TENSOR)
def projected(terms: Terms, t: int, w: int) -> int:
    """t @ w, for the term t of a sum that the weights w multiply."""
    vector, weights = (terms[terms.find(each)].constant for each in (moderate(terms, t), w))
    if vector is None or weights is None:
        raise Refused("an operand is not constant")
    result = terms.apply("MatMul", t, w)
    if vector.absence or weights.absence:
        return result
    # Its own terms may cancel, so it is their size that counts.
    with np.errstate(all="ignore"):
        sizes = np.asarray(np.abs(vector.value()) @ np.abs(weights.value()))
    require(not is_offset(Constant.of(sizes)), "the sum would lose its digits")
    return result


class _Sibling(NamedTuple):
    result: int
    weights: int
    bias: int


def _file_weights(constant: Constant) -> Constant:
    """The weights that a constant was scaled from."""
    while constant.recipe is not None and constant.recipe.op == "Mul":
        constant = constant.recipe.inputs[0]
    return constant


def _siblings(terms: Terms, x: int, by_laws: bool) -> list[_Sibling]:
    """The products of x with a matrix, with their biases. Of each, the form with most folded in.

    A law's product takes the place of the model's own, so the two kinds are not merged.
    """
    newest: dict[Constant, _Sibling] = {}
    for user in sorted(terms.users(x)):
        node = terms[user]
        weights = terms[node.children[-1]]
        is_product = node.op == "MatMul" and by_laws != terms.law_rules.isdisjoint(node.rules)
        if is_product and weights.constant is not None and weights.type.rank == 2:
            family = _file_weights(weights.constant) if node.source is None else weights.constant
            result, bias = _with_bias(terms, user)
            newest[family] = _Sibling(result, node.children[1], bias)
    return list(newest.values())


def _with_bias(terms: Terms, product: int) -> tuple[int, int]:
    columns = terms.shape(product)[-1:]
    for user in sorted(terms.users(product), reverse=True) if not terms.is_shared(product) else ():
        if terms[user].op == "Add":
            for bias in terms[user].children:
                if terms.is_constant(bias) and terms.shape(bias) == columns:
                    return user, bias
    return product, ABSENT


@function(TENSOR, TENSOR)
def part_of_merged(terms: Terms, y: int, x: int) -> int:
    """y = x @ w + b as a slice of x @ [w, w′, …] + [b, b′, …], over all of x's siblings."""
    if x not in terms.siblings:
        terms.siblings[x] = {}
        for group in (_siblings(terms, x, True), _siblings(terms, x, False)):
            ends = itertools.accumulate(terms.shape(each.weights)[1] for each in group)
            pairs = zip(group, ends, strict=True)
            terms.siblings[x] |= {terms.find(each.result): (group, end) for each, end in pairs}
    siblings, end = terms.siblings[x].get(y, ((), 0))
    require(len(siblings) > 1, "the product has no sibling")
    merged = terms.apply("MatMul", x, terms.apply("Concat", *(s.weights for s in siblings), axis=1))
    if any(each.bias != ABSENT for each in siblings):
        # Adding −0 changes no number, not even the sign of a zero.
        rows = [TensorType(terms.shape(s.weights)[1:], terms[y].type.dtype) for s in siblings]
        biases = [s.bias or terms.filled(-0.0, row) for s, row in zip(siblings, rows, strict=True)]
        merged = terms.apply("Add", merged, terms.apply("Concat", *biases, axis=0))
    shape = terms.shape(y)
    starts = (*[0] * (len(shape) - 1), end - shape[-1])
    return terms.apply("Slice", merged, starts=starts, sizes=shape, steps=(1,) * len(shape))


@function(TENSOR, "f64")
def scaled_at_source(terms: Terms, y: int, k: float) -> int:
    """y · k, with k in the weights and the bias of the product that y is a view of."""
    require(abs(k) <= 1 or terms[y].type.dtype not in HALVES, "an earlier scale could overflow")
    factor = terms.scalar(k, terms[y].type.dtype)

    def scaled(x: int, depth: int) -> int:
        require(depth and not terms.is_shared(x), "the unscaled value is needed too")
        for node in terms.nodes(x, "MatMul"):
            if terms.is_constant(node.children[1]):
                weights = terms.apply("Mul", node.children[1], factor)
                return terms.apply("MatMul", node.children[0], weights)
        for node in terms.nodes(x, "Add"):
            inner, bias = sorted(node.children, key=terms.is_constant)
            if terms.is_constant(bias):
                product = scaled(inner, depth - 1)
                return terms.apply("Add", product, scaled_term(terms, bias, factor))
        for node in terms.nodes(x, "Reshape", "Transpose"):
            return terms.add(node.op or "", node.attrs, [scaled(node.children[0], depth - 1)])
        raise Refused("no weights are in reach")

    return scaled(y, MAX_SCALED)
