"""A kernel's Softmax and the product that it feeds, written as the parts of the online softmax.

The keys that a mask removes may be skipped, but they count in a row that is masked throughout: all
of its scores at the lowest finite number weigh the same. Which removed keys have that score does
not depend on the row. So such a row takes their weight off each key that it visits, and at its end
adds their product and their sum over all keys, which are computed once for all rows.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from eqsat_fusion.fusion.masks import keeps_matrices
from eqsat_fusion.ir.graph import Graph, Node
from eqsat_fusion.ir.ops import Kind
from eqsat_fusion.ir.ops.online_softmax import (
    FINISH,
    IF_MASKED,
    ONLINE_SOFTMAX,
    RUNNING_MAXIMUM,
    RUNNING_SUM,
    WEIGHTS,
)
from eqsat_fusion.ir.passes.copying import copy_graph, repeated
from eqsat_fusion.ir.passes.primitives import primitives
from eqsat_fusion.ir.tensor import Tensor
from eqsat_fusion.ir.types import FLOATS, broadcast_shapes, widened


class _Path(NamedTuple):
    """From a Softmax to its product. Ops go by name, since no body says that it is linear."""

    softmax: Node
    views: list[Node]
    scalings: list[tuple[Node, int]]  # each with the place of the weights among its operands
    guarded: bool  # weights of NaN become 0
    product: Node
    is_right: bool  # the weights are the product's right operand

    @property
    def band(self) -> tuple[int, ...]:
        kept = (
            keeps_matrices(n.op, n.attrs, n.inputs[0].shape, n.output.shape) for n in self.views
        )
        if self.is_right or not all(kept):
            return ()
        is_plain = all(node.op == "Cast" for node, _ in self.scalings)
        if self.softmax.attrs["masks_rows"] and (not is_plain or self.rows == 1):
            return ()
        return tuple(self.softmax.attrs["band"])

    @property
    def rows(self) -> int:
        return self.softmax.output.type.sizes[-2]


def band_of(graph: Graph) -> tuple[int, ...] | None:
    """The diagonals that an online form of the kernel keeps: () for all, None if it has none."""
    path = _path_in(graph)
    return path and path.band


def online_forms(graph: Graph) -> Iterator[Graph]:
    """In primitives. Where skipping keys takes work of its own, one that skips none follows."""
    if path := _path_in(graph):
        yield _rewritten(graph, path, path.band)
        if path.band and path.softmax.attrs["masks_rows"]:
            yield _rewritten(graph, path, ())


def _path_in(graph: Graph) -> _Path | None:
    softmaxes = [n for n in graph.nodes if n.op == ONLINE_SOFTMAX and len(n.attrs["axes"]) == 1]
    readers: dict[Tensor, list[Node]] = defaultdict(list)
    for node in graph.nodes if softmaxes else ():
        for tensor in node.inputs:
            readers[tensor].append(node)
    for _, tensor in graph.outputs:
        readers[tensor] = []  # what is stored must be finished
    return next(filter(None, (_path_from(node, readers) for node in reversed(softmaxes))), None)


def _path_from(softmax: Node, readers: dict[Tensor, list[Node]]) -> _Path | None:
    weights, (axis,), guarded = softmax.output, softmax.attrs["axes"], False
    views: list[Node] = []
    scalings: list[tuple[Node, int]] = []
    while axis is not None and weights.shape[axis] != 1:
        is_plain = all(node.op == "Cast" for node, _ in scalings)
        if is_plain and (guard := _guard(weights, readers)):
            weights, guarded = guard.output, True
            continue
        if len(readers[weights]) != 1:
            break
        (node,) = readers[weights]
        place = node.inputs.index(weights)
        if node.op == "MatMul":
            if axis != max(weights.ndim - 1 - place, 0) or (place and not is_plain):
                break
            return _Path(softmax, views, scalings, guarded, node, bool(place))
        if node.op in ("Reshape", "Transpose") and is_plain:
            views.append(node)
            axis = _moved(axis, node)
        elif _scales(node, place):
            scalings.append((node, place))
        else:
            break
        weights = node.output
    return None


def _guard(weights: Tensor, readers: dict[Tensor, list[Node]]) -> Node | None:
    """where(isnan(weights), 0, weights), if nothing else reads them."""
    if [node.op for node in readers[weights]] != ["IsNaN", "Where"]:
        return None
    test, guard = readers[weights]
    condition, zero, _ = guard.inputs
    is_zero = zero.constant is not None and not zero.constant.value().any()
    is_own = condition is test.output and readers[condition] == [guard]
    return guard if is_zero and is_own and guard.output.shape == weights.shape else None


def _scales(node: Node, place: int) -> bool:
    if node.op == "Cast":
        return node.output.dtype in FLOATS
    is_linear = node.op == "Mul" or (node.op == "Dropout" and not place)
    return is_linear and node.output.shape == node.inputs[place].shape


def _moved(axis: int, view: Node) -> int | None:
    if view.op == "Transpose":
        return int(view.attrs["perm"].index(axis))
    before, after = view.inputs[0].type.sizes, view.output.type.sizes
    places = {(math.prod(after[:place]), size): place for place, size in enumerate(after)}
    return places.get((math.prod(before[:axis]), before[axis]))


def _rewritten(graph: Graph, path: _Path, band: tuple[int, ...]) -> Graph:
    copies: dict[Tensor, Tensor] = {}

    def turned(x: Tensor) -> Tensor:
        """Weights on the right go to the left: v @ p = (pᵀ @ vᵀ)ᵀ."""
        return x.transpose(*range(x.ndim - 2), -1, -2) if path.is_right else x

    def visit(node: Node, *operands: Tensor) -> Tensor:
        if node is not path.product:
            return repeated(node, *operands)
        scores, values = copies[path.softmax.inputs[0]], operands[not path.is_right]
        for view in path.views:
            scores = repeated(view, scores)
        scores = turned(scores) if scores.ndim > 1 else scores[None]
        values = turned(values) if values.ndim > 1 else values[:, None]
        return turned(_online(path, scores, values, band, copies)).reshape(node.output.shape)

    return primitives(copy_graph(graph, Graph(graph.name), visit, copies))


def _online(
    path: _Path, scores: Tensor, values: Tensor, band: tuple[int, ...], copies: dict[Tensor, Tensor]
) -> Tensor:
    axes, lowest = (scores.ndim - 1,), None
    if band and path.softmax.attrs["masks_rows"]:
        lowest = _lowest_keys(scores, *band)
        all_values = lowest.astype(values.dtype) @ values
        all_weights = lowest.apply("ReduceSum", axes=(lowest.ndim - 1,))
    top = scores.apply(RUNNING_MAXIMUM, axes=axes, band=band)
    weights = scores.apply(WEIGHTS, top)
    if lowest is not None:
        weights = lowest.apply(IF_MASKED, weights, top, sign=-1)
    total = weights.apply(RUNNING_SUM, axes=axes)
    for node, place in path.scalings:
        operands = (weights if at == place else copies[x] for at, x in enumerate(node.inputs))
        weights = repeated(node, *operands)
    product = weights @ values
    if lowest is not None:  # it is not yet divided, and could overflow half precision
        product = all_values.apply(IF_MASKED, product.astype(widened(product.dtype)), top)
        total = all_weights.apply(IF_MASKED, total, top)
    return product.apply(FINISH, total, guarded=path.guarded).astype(values.dtype)


def _lowest_keys(scores: Tensor, low: int, high: int) -> Tensor:
    """1 for each key whose score is the lowest finite number where it is removed, and else 0."""
    rows, keys = scores.type.sizes[-2:]

    def row(index: int) -> Tensor:
        found = _row(scores, index, {})
        shape = broadcast_shapes(found.shape, (1, keys))
        return found if found.shape == shape else found.apply("Expand", shape=shape)

    # The first row loses the keys after `high`. If any row loses another, then the last does.
    if low == 1 - rows or high < 0:
        removed = row(0)
    elif high == keys - 1:
        removed = row(rows - 1)
    else:
        early, late = row(rows - 1)[..., : high + 1], row(0)[..., high + 1 :]
        removed = early.apply("Concat", late, axis=early.ndim - 1)
    return removed.apply("Equal", np.finfo(scores.dtype).min).astype(scores.dtype)


def _row(x: Tensor, index: int, known: dict[Tensor, Tensor]) -> Tensor:
    """One row of x, with zero in place of a product, which the mask absorbs."""
    node = x.producer
    if x in known or x.ndim < 2 or x.shape[-2] == 1:
        return known.get(x, x)
    if node and node.spec.kind is Kind.CONTRACTION:
        found = x.lift(0)
    elif node and node.spec.kind is Kind.ELEMENTWISE and not node.spec.is_quantised:
        found = repeated(node, *(_row(operand, index, known) for operand in node.inputs))
    elif node and node.spec.keeps_order and node.inputs[0].shape[-2:] == x.shape[-2:]:
        found, (*batch, _, keys) = _row(node.inputs[0], index, known), node.inputs[0].shape
        if found.ndim:
            found = found.apply("Expand", shape=(*batch, 1, keys)).reshape(*x.shape[:-2], 1, keys)
    else:
        found = x[..., index : index + 1, :]
    known[x] = found
    return found
