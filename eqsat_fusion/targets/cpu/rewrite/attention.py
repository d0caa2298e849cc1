"""Finds attention in a kernel, and restates it for a block of queries and a range of keys.

Grouped heads reshape the scores between the products. The restated kernel has axes fine enough for
all those shapes, and so no Reshape.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from eqsat_fusion.ir.dims import Dim, Shape, conflict, exact_quotient, product
from eqsat_fusion.ir.graph import Graph, Node
from eqsat_fusion.ir.ops import Kind
from eqsat_fusion.ir.ops.online_softmax import ONLINE_SOFTMAX
from eqsat_fusion.ir.passes.copying import repeated
from eqsat_fusion.ir.tensor import Tensor
from eqsat_fusion.ir.types import FLOATS, HALVES, INT32, TensorType, widened
from eqsat_fusion.targets.cpu.hints import when_large
from eqsat_fusion.targets.cpu.rewrite.forms import is_conversion, is_matmul

# A key whose mask lies this far below its row's highest has the weight 0, for any scores that are
# less than half as large.
REMOVING = 2.0**126
# By name: a body does not show that it takes ordinary scores to ordinary ones.
MILD = ("Mul", "Div", "Add", "Sub", "Neg", "Tanh", "Cast")
LARGEST_NUMBER = 2.0**32  # in an op on the scores, which then cannot be a mask


@dataclass(frozen=True, eq=False)
class Attention:
    """`chain` leads from the product that gives the scores to the one that sums the values."""

    chain: tuple[Node, ...]
    axes: Shape  # those of the scores before the keys', with the queries' last
    keys: Dim
    # Queries, transposed keys, values, and then masks and biases, each with its shape along `axes`.
    operands: tuple[tuple[Tensor, Shape], ...]
    sides: dict[tuple[Node, Tensor], int]  # the place of each mask or bias among those

    @property
    def result(self) -> Tensor:
        return self.chain[-1].output

    def restated(self, shapes: Sequence[Shape], is_exact: bool) -> Graph:
        """For operands of these shapes. With one query, the keys are read as they lie."""
        graph, (queries, keys, values, *_) = self._inputs(shapes)
        dtype, is_step = queries.dtype, queries.shape[-2] == 1
        if is_step:
            terms = queries.astype(widened(dtype)) * _swapped(keys).astype(widened(dtype))
            x = _swapped(_by_row("ReduceSum", terms))
            x = x.astype(dtype)
        else:
            x = queries @ keys
        known = {self.chain[0].output: x}
        last = next(node for node in self.chain[-2::-1] if not node.spec.keeps_order)
        divides_last = _is_softmax(last) and not is_exact and last.output.dtype not in HALVES
        for node in self.chain[1:-1]:
            operands = [known[x] if x in known else self._side(graph, node, x) for x in node.inputs]
            if node.spec.keeps_order:
                x = operands[0]
            elif _is_softmax(node) and divides_last:
                x = (operands[0] - _by_row("ReduceMax", operands[0])).apply("Exp")
            elif _is_softmax(node):
                x = operands[0].apply(node.op, axes=(x.ndim - 1,))
            else:
                x = repeated(node, *operands)
            known[node.output] = x
        x = known[self.chain[-1].inputs[0]]
        if is_step and x.ndim > 2 and values.shape[-3] == 1:  # a group's heads share the values
            y = (x[..., 0, :] @ values[..., 0, :, :])[..., None, :]
        else:
            y = x @ values
        if divides_last:  # the sum is at least 1, unless there are no keys
            y = y * (1 / _by_row("ReduceSum", x).apply("Max", 1))
        graph.output("y", y)
        return graph

    def live_keys(self, shapes: Sequence[Shape]) -> Graph | None:
        """From the masks and biases: for each query, minus its first key that counts, and its end.

        A row that is masked throughout keeps all its keys. None if no mask tells queries apart.
        """
        graph, _ = self._inputs(shapes)
        softmax = next(filter(_is_softmax, self.chain))
        masks: dict[Tensor, Tensor | None] = {self.chain[0].output: None}
        for node in self.chain[1 : self.chain.index(softmax)]:
            parts = [masks[x] if x in masks else self._side(graph, node, x) for x in node.inputs]
            on_path = [part for x, part in zip(node.inputs, parts, strict=True) if x in masks]
            if all(part is None for part in on_path) and _keeps_scores_small(node, masks):
                masks[node.output] = None
            elif len(on_path) == 1 and (mask := _masked(node, parts)) is not None:
                masks[node.output] = mask
            else:
                return None
        mask = masks[softmax.inputs[0]]
        if mask is None or mask.ndim < 2 or 1 in mask.shape[-2:]:
            return None
        mask, last = mask.astype(widened(mask.dtype)), mask.ndim - 1
        is_removed = mask < _by_row("ReduceMax", mask) - REMOVING
        one = graph.constant("one", INT32.type(1))
        places = (
            (-self.keys, (-one).apply("Iota", size=self.keys)),
            (0, one.apply("Iota", start=1, size=self.keys)),
        )
        for number, (neutral, place) in enumerate(places):
            ends = is_removed.apply("Where", one.apply("Iota", start=neutral, size=1), place)
            ends = ends.apply("ReduceMax", axes=(last,), keepdims=False)
            graph.output(f"ends {number}", ends)
        del graph.inputs[:3]
        return graph

    def _inputs(self, shapes: Sequence[Shape]) -> tuple[Graph, list[Tensor]]:
        graph, pairs = Graph(), zip(self.operands, shapes, strict=True)
        return graph, [graph.add_input("x", TensorType(shape, x.dtype)) for (x, _), shape in pairs]

    def _side(self, graph: Graph, node: Node, operand: Tensor) -> Tensor:
        if (node, operand) in self.sides:
            return graph.inputs[self.sides[node, operand]]
        assert operand.constant is not None
        return graph.add_constant(None, operand.constant).reshape(())


def _swapped(x: Tensor) -> Tensor:
    return x.transpose(*range(x.ndim - 2), x.ndim - 1, x.ndim - 2)


def _by_row(reduction: str, x: Tensor) -> Tensor:
    return x.apply(reduction, axes=(x.ndim - 1,), keepdims=True)


def _is_softmax(node: Node) -> bool:
    # By name: its description is that of its parts, which do not show that they sum to one.
    return node.op in ("Softmax", ONLINE_SOFTMAX) and node.attrs["axes"] == (node.output.ndim - 1,)


def _is_number(x: Tensor) -> bool:
    return x.constant is not None and x.type.size == 1


def _keeps_scores_small(node: Node, path: Collection[Tensor]) -> bool:
    """As a scale or a soft cap does."""
    x, *others = node.inputs if node.inputs[0] in path or node.op == "Div" else node.inputs[::-1]
    if x not in path or not all(map(_is_number, others)) or node.output.dtype not in FLOATS:
        return False
    numbers = [abs(x.constant.value().item()) for x in others if x.constant]
    is_modest = all(1 / LARGEST_NUMBER < number < LARGEST_NUMBER for number in numbers)
    return is_modest and (node.spec.keeps_order or node.op in MILD)


def _masked(node: Node, parts: Sequence[Tensor | None]) -> Tensor | None:
    """What the op gives if the scores, for which None stands, are 0.

    By name: only these ops are known to keep a removed key so far below the others.
    """
    given = [part for part in parts if part is not None]
    if not given or (node.op == "Where" and parts[0] is None):
        return None
    if node.spec.keeps_order:
        return parts[0]
    if node.op == "Add" and len(given) == 1:
        return given[0]
    # A narrower type, or a floor under the sum, could leave every key of a row equally low.
    is_widening = is_conversion(node) and np.can_cast(node.inputs[0].dtype, node.output.dtype)
    if node.op in ("Add", "Where", "Max") or is_widening:
        zero = given[-1].lift(0).astype(node.output.dtype)
        if node.op != "Max" or (len(given) == len(parts) and any(map(_is_lowest, node.inputs))):
            return repeated(node, *(zero if part is None else part for part in parts))
    return None


def _is_lowest(x: Tensor) -> bool:
    return _is_number(x) and x.constant is not None and x.constant.value().item() < -REMOVING


@functools.lru_cache(1 << 8)
def find_attention(kernel: Graph) -> Attention | None:
    nodes = kernel.live_nodes()
    for softmax in filter(_is_softmax, nodes):
        for first in filter(_is_plain_product, nodes[: nodes.index(softmax)][::-1]):
            chain = _chain(kernel, nodes, first, softmax)
            if chain and (found := _in_common_axes(chain, softmax.output.shape[-1])):
                return found
    return None


def _is_plain_product(node: Node) -> bool:
    is_real = node.output.dtype in FLOATS and all(x.dtype == node.output.dtype for x in node.inputs)
    is_plain = node.op == "MatMul" and is_matmul(node)  # by name: Gemm and others do more
    return is_plain and is_real and all(x.ndim >= 2 and not x.constant for x in node.inputs)


def _chain(kernel: Graph, nodes: Sequence[Node], first: Node, softmax: Node) -> list[Node] | None:
    """All that reads the scores, up to the second product, if each goes key by key."""
    chain, path = [first], {first.output}
    for node in nodes[nodes.index(first) + 1 :]:
        if path.isdisjoint(node.inputs):
            continue
        chain.append(node)
        if _is_plain_product(node) and softmax in chain and node.inputs[1] not in path:
            later = (x for each in nodes[nodes.index(node) + 1 :] for x in each.inputs)
            is_private = path.isdisjoint([*later, *(x for _, x in kernel.outputs)])
            after = chain[chain.index(softmax) + 1 : -1]
            is_weighted = _keeps_zeros(after, softmax.output, node.inputs[0])
            return chain if is_private and is_weighted else None
        source = next(x for x in node.inputs if x in path)
        if node.spec.keeps_order:
            is_by_key = node.output.ndim > 1 and node.output.shape[-1] == source.shape[-1]
        else:
            is_by_key = node is softmax or node.spec.kind is Kind.ELEMENTWISE
            is_by_key &= not node.spec.internal and not node.spec.is_quantised
            is_by_key &= all(_may_equal(x.shape, node.output.shape) for x in path & {*node.inputs})
        if not is_by_key:
            return None
        path.add(node.output)
    return None


def _keeps_zeros(ops: Sequence[Node], weights: Tensor, result: Tensor) -> bool:
    """Whether the ops, which make `result` of a Softmax's `weights`, leave a weight of 0 as it is.

    By name: they may be casts, views, and the guard that turns NaN into 0.
    """
    kept = {weights}
    for node in ops:
        is_guard = node.op == "Where" and _is_number(zero := node.inputs[1])
        if is_guard and zero.constant and not zero.constant.value().any():
            kept |= {node.output} if node.inputs[2] in kept else set()
        elif (node.spec.keeps_order or is_conversion(node)) and node.inputs[0] in kept:
            kept.add(node.output)
    return result in kept


def _may_equal(shape: Shape, other: Shape) -> bool:
    """The keys' axis may have two symbols, such as the mask's and the cache's."""
    is_other_keys = conflict(shape[-1], other[-1]) or (shape[-1] == 1) != (other[-1] == 1)
    return shape[:-1] == other[:-1] and not is_other_keys


def _in_common_axes(chain: Sequence[Node], keys: Dim) -> Attention | None:
    first, last = chain[0], chain[-1]
    shapes = {node.output.shape[:-1] for node in chain}
    if last.output.shape[:-1] != last.inputs[0].shape[:-1] or len({*map(product, shapes)}) > 1:
        return None
    inner = {product(shape[at:]) for shape in shapes for at in range(len(shape))}
    steps = sorted(inner - {1}, key=when_large)
    sizes = [exact_quotient(outer, size) for size, outer in itertools.pairwise([1, *steps])]
    if None in sizes or 0 in inner or keys in (0, 1):
        return None
    axes = [size for size in sizes if size is not None][::-1] + [1] * (1 in inner)

    def along(shape: Shape, whole: Shape) -> Shape | None:
        """A shape that broadcasts to `whole`, with each axis split as that one is."""
        left, found = list(axes), list[Dim]()
        for size, full in itertools.zip_longest(shape[::-1], whole[::-1], fillvalue=1):
            if size not in (1, full):
                return None
            while full != 1:
                full = exact_quotient(full, part := left.pop()) or 1
                found.append(1 if size == 1 else part)
        return (*[1] * len(left), *found[::-1])

    (queries, transposed), values = first.inputs, last.inputs[1]
    wanted = [
        (queries, along(queries.shape[:-1], first.output.shape[:-1]), queries.shape[-1:]),
        (transposed, along((*transposed.shape[:-2], 1), first.output.shape[:-1]), None),
        (values, along((*values.shape[:-2], 1), last.output.shape[:-1]), None),
    ]
    path, sides = {node.output for node in chain}, {}
    for node in chain[1:-1]:
        for x in (x for x in dict.fromkeys(node.inputs) if x not in path and not _is_number(x)):
            sides[node, x] = len(wanted)
            while (source := x.producer) and source.op == "Expand":  # the op broadcasts it anyway
                x = source.inputs[0]
            wanted.append((x, along(x.shape[:-1], node.output.shape[:-1]), x.shape[-1:] or (1,)))
    operands = []
    for x, leading, tail in wanted:
        if leading is None or x.constant:
            return None
        operands.append((x, (*leading, *tail) if tail else (*leading[:-1], *x.shape[-2:])))
    return Attention(tuple(chain), tuple(axes), keys, tuple(operands), sides)
