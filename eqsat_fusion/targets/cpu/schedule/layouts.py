"""Chooses the order of each computed tensor's axes in memory. Code vectorises the innermost."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from eqsat_fusion.ir.graph import Graph, Node
from eqsat_fusion.ir.ops import Kind
from eqsat_fusion.ir.passes.copying import copy_graph, repeated
from eqsat_fusion.ir.strided import Strided, reshape_groups
from eqsat_fusion.ir.tensor import Tensor
from eqsat_fusion.targets.cpu.hints import is_fixed, when_large
from eqsat_fusion.targets.cpu.rewrite.forms import (
    channel_axis,
    depth_axis,
    group_size,
    is_concat,
    is_convolution,
    is_integer_product,
    is_matmul,
    is_mix,
    mixed_axes,
    permutation,
)
from eqsat_fusion.targets.cpu.rewrite.views import base_of, is_computed, is_view

Order: TypeAlias = tuple[int, ...]  # the axes longer than 1, outermost first
# A Conv with fewer channels in a group vectorises as its input lies.
CHANNELS_LAST_FROM = 4
# A column of rows with a multiple of this length falls in few sets of the cache, but for a gap.
COLLIDING_ROW, ROW_GAP = 128, 16


class Port(NamedTuple):
    """How an input of a kernel lies in its storage."""

    view: Strided
    is_constant: bool


def order_of(view: Strided) -> Order:
    axes = [axis for axis, size in enumerate(view.shape) if size != 1 and view.strides[axis]]
    return tuple(sorted(axes, key=lambda axis: -abs(when_large(view.strides[axis]))))


def row_major(tensor: Tensor) -> Order:
    return order_of(Strided.dense(tensor.type.sizes))


def _dense(sizes: tuple[int, ...], order: Order, gap: int = 0) -> Strided:
    """With `gap` unused elements after each row."""
    lengths = [sizes[axis] + gap * (axis == order[-1]) for axis in order]
    strides = dict(zip(order, Strided.dense(lengths).strides, strict=True))
    return Strided(sizes, tuple(strides.get(axis, 0) for axis in range(len(sizes))))


def row_gap(row: int) -> int:
    if is_fixed(row):
        return 0 if row % COLLIDING_ROW else ROW_GAP
    return _to_odd_multiple(row)


def _to_odd_multiple(size: int) -> int:
    return (size + ROW_GAP - 1) // (2 * ROW_GAP) * 2 * ROW_GAP + ROW_GAP - size


def _in_planes(sizes: tuple[int, ...], axes: Sequence[int]) -> Strided:
    """A Mix passes through all planes side by side, so they must start in different cache sets."""
    inside = tuple(axis for axis, size in enumerate(sizes) if axis not in axes and size != 1)
    plane = _dense(sizes, inside, row_gap(sizes[-1]) if inside[1:] else 0)
    strides, step = (
        list(plane.strides),
        plane.strides[inside[0]] * sizes[inside[0]] if inside else 1,
    )
    step += _to_odd_multiple(step)
    for axis in reversed(axes):
        strides[axis], step = step, step * sizes[axis]
    return Strided(sizes, tuple(strides))


class Layouts:
    """`graph` is the kernel with a copy wherever strides alone will not do.

    A port beyond those of the inputs says how the output must lie.
    """

    def __init__(self, graph: Graph, ports: Sequence[Port]) -> None:
        self.graph = Graph()
        self._ports = ports
        self._views: dict[Tensor, Strided] = {}
        self._unpacked: dict[Tensor, bool] = {}
        self._wanted = _wanted_orders(graph)
        self._points = _points(graph)
        copy_graph(graph, self.graph, self._visit)
        for (_, output), port in zip(self.graph.outputs, ports[len(graph.inputs) :], strict=False):
            self._views[output] = port.view

    def view(self, tensor: Tensor) -> Strided:
        """Where the tensor lies in the storage of its base."""
        if tensor.constant is not None:
            return Strided.dense(tensor.type.sizes)
        if tensor.producer is None:
            return self._ports[self.graph.inputs.index(tensor)].view
        return self._views[tensor]

    def order(self, tensor: Tensor) -> Order:
        return order_of(self.view(tensor))

    def is_constant(self, tensor: Tensor) -> bool:
        base = base_of(tensor)
        if base.producer is None and base.constant is None:
            return self._ports[self.graph.inputs.index(base)].is_constant
        return base.constant is not None

    def is_unpacked(self, tensor: Tensor) -> bool:
        """Whether it is computed from constants element by element, as dequantised weights are."""
        node = base_of(tensor).producer
        if node is None or not (node.spec.kind is Kind.ELEMENTWISE or is_concat(node)):
            return False
        if not tensor.type.is_static or not node.output.type.is_static:
            return False
        if node.output not in self._unpacked:
            sources = (self.is_constant(x) or self.is_unpacked(x) for x in node.inputs)
            self._unpacked[node.output] = all(sources)
        return self._unpacked[node.output]

    def _copy(self, tensor: Tensor, order: Order, gap: int = 0) -> Tensor:
        result = tensor.apply("Cast", to=tensor.dtype.name)
        self._views[result] = _dense(tensor.type.sizes, order, gap)
        return result

    def _visit(self, node: Node, *given: Tensor) -> Tensor:
        operands = list(given)
        if restride := node.spec.restride:
            if (view := restride(node.attrs, self.view(operands[0]))) is None:
                operands[0] = self._copy(operands[0], row_major(operands[0]))
                view = restride(node.attrs, self.view(operands[0]))
            assert view is not None
        else:
            order = self._natural_order(node, operands)
            wanted = self._wanted.get(node.output, order)
            view = _dense(node.output.type.sizes, wanted if wanted[-1:] == order[-1:] else order)
            if node.output in self._points:
                view = _in_planes(node.output.type.sizes, self._points[node.output])
            if is_integer_product(node):
                operands[0] = self._with_depth_innermost(node, operands[0])
            elif node.spec.kind is Kind.CONTRACTION and order:
                operands[1] = self._with_columns_innermost(node, operands[1], order[-1])
        result = repeated(node, *operands)
        self._views[result] = view
        return result

    def _with_depth_innermost(self, node: Node, left: Tensor) -> Tensor:
        """A dot product loads neighbouring terms as one word."""
        depth = depth_axis(node, 0)
        if left.type.sizes[depth] == 1 or self.view(left).strides[depth] == 1:
            return left
        return self._copy(left, (*(axis for axis in row_major(left) if axis != depth), depth))

    def _with_columns_innermost(self, node: Node, weights: Tensor, lanes: int) -> Tensor:
        """Constant weights are packed instead."""
        columns = [axis for axis, region in enumerate(node.regions[1]) if region.axis == lanes]
        is_packed = weights.type.is_static and (
            self.is_constant(weights) or self.is_unpacked(weights)
        )
        if not columns or is_packed or self.view(weights).strides[columns[0]] == 1:
            return weights
        order = (*(axis for axis in row_major(weights) if axis not in columns), *columns)
        return self._copy(weights, order, row_gap(weights.type.sizes[columns[0]]))

    def _natural_order(self, node: Node, operands: Sequence[Tensor]) -> Order:
        plain = row_major(node.output)
        if is_matmul(node) or is_mix(node):
            return plain
        if is_convolution(node):
            if when_large(group_size(node)) >= CHANNELS_LAST_FROM:
                channels = channel_axis(node)
                return (*(axis for axis in plain if axis != channels), channels)
            operands = operands[:1]

        def weight(position: int) -> tuple[int, bool]:
            return len(self.order(operands[position])), is_computed(operands[position])

        position = max(range(len(operands)), key=weight)
        regions = node.regions[position]
        followed = [regions[axis].axis for axis in self.order(operands[position])]
        known = [axis for axis in followed if axis is not None and axis in plain]
        if known == sorted(known):
            return plain
        return (*(axis for axis in plain if axis not in known), *known)


def _points(graph: Graph) -> dict[Tensor, Sequence[int]]:
    """For the operands and results of a fast algorithm's products, the axes that count those."""
    found: dict[Tensor, Sequence[int]] = {}
    for node in graph.live_nodes():
        left = base_of(node.inputs[0])
        if is_matmul(node) and is_mix(mix := left.producer):
            inner = (x.producer for x in mix.inputs if is_mix(x.producer))
            found[left] = sorted({axis for each in (mix, *inner) for axis in mixed_axes(each)})
            found[node.output] = (0,)
    return found


def _wanted_orders(graph: Graph) -> dict[Tensor, Order]:
    """The orders that would spare a copy before a Reshape, or after the kernel."""
    wanted = {tensor: row_major(tensor) for _, tensor in graph.outputs if is_view(tensor)}
    for node in reversed(graph.live_nodes()):
        source = node.inputs[0]
        if node.output in wanted and (order := permutation(node)):
            wanted[source] = tuple(map(order.index, wanted[node.output]))
        elif node.spec.keeps_order and is_view(source):
            groups = reshape_groups(source.type.sizes, node.output.type.sizes)
            if any(len(merged) > 1 for merged, _ in groups):
                wanted[source] = row_major(source)
    return wanted
