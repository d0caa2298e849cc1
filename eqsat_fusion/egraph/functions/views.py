"""Composing Reshapes and Transposes, and moving them towards the inputs.

The two views are known by name, being the ops that these identities are about.
"""

from __future__ import annotations

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from eqsat_fusion.egraph.dialect.schema import TENSOR
from eqsat_fusion.egraph.functions.registry import function
from eqsat_fusion.egraph.store.terms import Refused, Term, Terms, require
from eqsat_fusion.ir.dims import Shape, product
from eqsat_fusion.ir.ops import OPS, Kind
from eqsat_fusion.ir.types import BOOL, FLOATS, INTEGERS, Attrs

MAX_MOVED = 24  # ops that one view may cross to meet another
MAX_COMPOSED = 16
# By name, as they have no description: they keep the shape, and their other operands broadcast.
ROW_OPS = ("Softmax", "LogSoftmax", "LayerNormalization", "RMSNormalization")
# By name, as a description does not say which attributes hold one entry for each axis.
BY_AXIS = {
    "Pad": ("before", "after"),
    "Slice": ("starts", "sizes", "steps"),
    "Resize": ("sizes", "scales"),
    "Concat": (),
}


def is_elementwise(node: Term) -> bool:
    """Whether each element comes from the operands' at its own place, after broadcasting."""
    return node.kind is Kind.ELEMENTWISE and not OPS[node.op or ""].internal


def _keeps_shape(node: Term) -> bool:
    return is_elementwise(node) or node.op in ROW_OPS


def _is_reduction(terms: Terms, node: Term) -> bool:
    """Whether it reduces one operand over some axes, whatever the order of the elements."""
    if node.kind is not Kind.REDUCTION or "keepdims" not in node.attrs or len(node.children) > 1:
        return False
    spec, shapes = OPS[node.op or ""], (node.type.shape, terms.shape(node.children[0]))
    if spec.description is None:  # by name, for lack of one
        return node.op == "ReduceLogSumExp"
    return not spec.describe(node.attrs, *shapes).is_indexed


@function(TENSOR, "Ints")
def reshaped(terms: Terms, x: int, shape: Shape) -> int:
    """One Reshape, of the tensor that x was reshaped from."""
    for _ in range(MAX_COMPOSED):
        if terms.shape(x) == shape or (inner := terms.oldest(x, "Reshape")) is None:
            break
        x = inner.children[0]
    return x if terms.shape(x) == shape else terms.apply("Reshape", x, shape=shape)


@function(TENSOR, "Ints")
def transposed(terms: Terms, x: int, perm: tuple[int, ...]) -> int:
    """One Transpose, of the tensor that x was transposed from; a Reshape if no data moves."""
    require(sorted(perm) == list(range(len(terms.shape(x)))), "this is no order of the axes")
    for _ in range(MAX_COMPOSED):
        if list(perm) == sorted(perm) or not (inner := terms.oldest(x, "Transpose")):
            break
        x, perm = inner.children[0], composed(terms, inner.attrs["perm"], perm)
    shape = terms.shape(x)
    moved = [axis for axis in perm if shape[axis] != 1]
    if moved == sorted(moved):
        return terms.apply("Reshape", x, shape=tuple(shape[axis] for axis in perm))
    return terms.apply("Transpose", x, perm=perm)


@function(TENSOR, "i64")
def at_rank(terms: Terms, x: int, rank: int) -> int:
    """x with the leading axes of size 1 that broadcasting to this rank gives it."""
    return reshaped(terms, x, (*[1] * (rank - len(terms.shape(x))), *terms.shape(x)))


class ViewStep(NamedTuple):
    op: str
    argument: tuple  # the shape or the permutation

    def of(self, terms: Terms, x: int) -> int:
        if self.op == "Reshape":
            return reshaped(terms, x, self.argument)
        return transposed(terms, at_rank(terms, x, len(self.argument)), self.argument)


@function(TENSOR, "Ints")
def swap_last(terms: Terms, x: int, perm: tuple[int, ...]) -> int:
    """x with its last two axes swapped, if that is all that the permutation does."""
    own, other = ((*range(n - 2), n - 1, n - 2) for n in (len(terms.shape(x)), len(perm)))
    require(perm == other, "other axes move")
    return transposed(terms, x, own)


@function(TENSOR, TENSOR, "Ints")
def transposed_product(terms: Terms, a: int, b: int, perm: tuple[int, ...]) -> int:
    """(a @ b)ᵀ as bᵀ @ aᵀ. No shipped rule calls this, but users' rule files may."""
    return terms.apply("MatMul", swap_last(terms, b, perm), swap_last(terms, a, perm))


def _groups(old: Shape, new: Shape) -> list[tuple[range, range]]:
    """Runs of axes that hold the same elements before and after a Reshape."""
    cuts = [(0, 0)]
    for i in range(1, len(old)):
        j = next((j for j in range(len(new) + 1) if product(new[:j]) == product(old[:i])), None)
        cuts += [] if j is None else [(i, j)]
    cuts.append((len(old), len(new)))
    return [(range(a, c), range(b, d)) for (a, b), (c, d) in pairwise(cuts)]


def _kept_axes(old: Shape, new: Shape, axes: set[int]) -> tuple[int, ...]:
    """The axes after a Reshape that hold just what these axes held."""
    kept: list[int] = []
    for before, after in _groups(old, new):
        inside = {axis in axes for axis in before if old[axis] != 1}
        require(len(inside) <= 1, "the Reshape merges these axes with others")
        kept += after if True in inside else ()
    return tuple(kept)


def _for_operand(view: ViewStep, result: Shape, operand: Shape) -> ViewStep | None:
    """The view that a broadcast operand needs, for the result to come out in `view`."""
    if result and not operand:
        return None
    if view.op == "Transpose" or operand == result:
        return view
    first = len(result) - len(operand)
    varying = {axis for axis, dim in enumerate(operand, first) if dim != 1}
    require(all(operand[a - first] == result[a] for a in varying), "a size may be 1 when it runs")
    kept = _kept_axes(result, view.argument, varying)
    shape = [dim if axis in kept else 1 for axis, dim in enumerate(view.argument)]
    return ViewStep("Reshape", tuple(shape[min(kept, default=len(shape)) :]))


def _across(terms: Terms, view: ViewStep, node: Term) -> tuple[Attrs, list[ViewStep | None]]:
    """The attributes, and the views of the operands, that give the node's result in `view`."""
    result, attrs = node.type.shape, node.attrs
    require(0 not in result, "the tensor is empty")
    # The Transpose of a broadcast may have more axes than the node, and numbers them otherwise.
    is_wider = view.op == "Transpose" and len(view.argument) != len(result)
    require(is_elementwise(node) or not is_wider, "the op has fewer axes than the view")
    if _is_reduction(terms, node):
        return _across_reduction(view, attrs, terms.shape(node.children[0]))
    if node.op in BY_AXIS:
        return _permuted(node, view.argument), [view] * len(node.children)
    if node.op in ROW_OPS:
        if view.op == "Transpose":
            axes = tuple(sorted(map(view.argument.index, attrs["axes"])))
        else:
            axes = _kept_axes(result, view.argument, set(attrs["axes"]))
        require(axes, "no axis is left")
        attrs = attrs.replace(axes=axes)
    return attrs, [_for_operand(view, result, terms.shape(child)) for child in node.children]


def _permuted(node: Term, perm: tuple[int, ...]) -> Attrs:
    if node.op == "Concat":
        return node.attrs.replace(axis=perm.index(node.attrs["axis"]))
    if node.op == "Resize" and node.attrs["mode"] != "nearest":
        scaled = [axis for axis in perm if node.attrs["scales"][axis] != 1]
        is_usual = scaled == sorted(scaled) and set(scaled) <= set(perm[2:])
        require(is_usual, "runtimes interpolate only the spatial axes, in their order")
    keys = BY_AXIS[node.op or ""]
    return node.attrs.replace(**{key: tuple(node.attrs[key][a] for a in perm) for key in keys})


def _across_reduction(
    view: ViewStep, attrs: Attrs, x: Shape
) -> tuple[Attrs, list[ViewStep | None]]:
    axes, new = attrs["axes"], view.argument
    if view.op == "Transpose":
        require(attrs["keepdims"], "the axes are gone")
        return attrs.replace(axes=tuple(sorted(map(new.index, axes)))), [view]
    if new == tuple(1 if axis in axes else dim for axis, dim in enumerate(x)):
        return attrs.replace(keepdims=True), [None]
    is_last = bool(axes) and axes == tuple(range(axes[0], len(x)))
    require(is_last and new[-1:] == (1,), "only the last axes can be reshaped around")
    rows = ViewStep("Reshape", (*new[:-1], product(x[axes[0] :])))
    return attrs.replace(axes=(len(new) - 1,), keepdims=True), [rows]


@function("String", TENSOR, "Ints")
def view_of_operands(terms: Terms, op: str, y: int, argument: tuple) -> int:
    """A Reshape or Transpose of y, as y's first op on views of its operands."""
    for node in terms.nodes_where(y, lambda node: _keeps_shape(node) or _is_reduction(terms, node)):
        attrs, views = _across(terms, ViewStep(op, argument), node)
        pairs = zip(views, node.children, strict=True)
        return terms.add(node.op or "", attrs, [v.of(terms, x) if v else x for v, x in pairs])
    raise Refused("no view can cross this op")


@function("String", TENSOR, "Ints")
def view_cancelled(terms: Terms, op: str, y: int, argument: tuple) -> int:
    """The same through many ops, if on every path the view then meets one of its own kind.

    A Transpose also crosses reductions and the ops of `BY_AXIS`, but only to meet its inverse:
    runtimes know a rotary embedding by the axis of its Slices.
    """
    budget = [MAX_MOVED]
    size = product(terms.shape(y))

    def is_crossed(node: Term) -> bool:
        is_further = op == "Transpose" and (node.op in BY_AXIS or _is_reduction(terms, node))
        return is_further or _keeps_shape(node)

    def meets(view: ViewStep, x: int, must_vanish: bool) -> bool:
        others = terms.nodes(x, view.op)
        if must_vanish:
            return any(node.attrs["perm"] == inverse(terms, view.argument) for node in others)
        return any(others)

    def moved(view: ViewStep | None, x: int, must_vanish: bool, is_top: bool = False) -> int:
        if view is None:
            return x
        if not is_top and (terms.is_constant(x) or meets(view, x, must_vanish)):
            return view.of(terms, x)
        if not is_top and op == "Reshape" and product(terms.shape(x)) != size:
            return view.of(terms, x)
        # The newest first: a recognised function is one op where its formula was many.
        for node in list(terms.nodes_where(x, is_crossed))[::-1]:
            budget[0] -= 1
            require(budget[0] >= 0, "the next view is too far")
            try:
                with terms.attempt():
                    attrs, views = _across(terms, view, node)
                    is_strict = must_vanish or not _keeps_shape(node)
                    pairs = zip(views, node.children, strict=True)
                    operands = [moved(each, child, is_strict) for each, child in pairs]
                    return terms.add(node.op or "", attrs, operands)
            except Refused:
                continue
        raise Refused("the view meets no other")

    return moved(ViewStep(op, argument), y, must_vanish=False, is_top=True)


@function("Ints", "Ints")
def composed(_: Terms, first: tuple[int, ...], second: tuple[int, ...]) -> tuple[int, ...]:
    """The permutation that does the one and then the other."""
    require(sorted(first) == sorted(second) == list(range(len(first))), "these are no permutations")
    return tuple(first[axis] for axis in second)


@function("Ints")
def inverse(_: Terms, perm: tuple[int, ...]) -> tuple[int, ...]:
    """The permutation that undoes this one."""
    return tuple(sorted(range(len(perm)), key=perm.__getitem__))


@function("Ints", "Ints")
def both_axes(_: Terms, a: tuple[int, ...], b: tuple[int, ...]) -> tuple[int, ...]:
    """The axes that are in either."""
    return tuple(sorted({*a, *b}))


@function(TENSOR, TENSOR, TENSOR)
def with_operand(terms: Terms, y: int, old: int, new: int) -> int:
    """y's element-wise op, with one operand in the place of another."""
    for node in terms.nodes_where(y, is_elementwise):
        children = [terms.find(child) for child in node.children]
        if terms.find(old) in children:
            operands = [new if child == terms.find(old) else child for child in children]
            return terms.add(node.op or "", node.attrs, operands)
    raise Refused("no element-wise op has this operand")


@function(TENSOR, "String", "String")
def cast_through(terms: Terms, x: int, middle: str, to: str) -> int:
    """One Cast for two, if the dtype between them holds every value of x."""
    own, wide = terms[x].type.dtype, np.dtype(middle)
    alike = any(own in kind and wide in kind for kind in (FLOATS, INTEGERS))
    is_wider = alike and wide.itemsize > own.itemsize and (own.kind, wide.kind) != ("i", "u")
    require(own == BOOL or is_wider, "the first Cast may lose information")
    return x if own.name == to else terms.apply("Cast", x, to=to)


@function(TENSOR, "Ints")
def unless_moved(_: Terms, x: int, offsets: tuple) -> int:
    """x, if all the offsets are zero."""
    require(all(offset == 0 for offset in offsets), "the elements move")
    return x
