"""Accumulators: the products, windows and reductions, held in registers for one tile."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import halide as hl
import numpy as np

from eqsat_fusion.ir.graph import Node
from eqsat_fusion.ir.ops import Kind
from eqsat_fusion.ir.ops.reductions import extreme
from eqsat_fusion.ir.strided import Strided
from eqsat_fusion.ir.types import FLOAT32, FLOAT64, widened
from eqsat_fusion.targets.cpu.codegen.elements import (
    Argument,
    Elements,
    Index,
    Sources,
    aligned_indices,
)
from eqsat_fusion.targets.cpu.codegen.functions import Math
from eqsat_fusion.targets.cpu.codegen.prefetch import Prefetch
from eqsat_fusion.targets.cpu.codegen.values import Value
from eqsat_fusion.targets.cpu.rewrite.views import base_of
from eqsat_fusion.targets.cpu.schedule.layouts import group_size, regions_of
from eqsat_fusion.targets.cpu.schedule.packing import Packing
from eqsat_fusion.targets.cpu.schedule.tiles import INDEPENDENT_SUMS, RegisterTile, inside_panels
from eqsat_fusion.targets.npu.hardware.rates import ceil_div

# Of all a tile's sums together. With more, their shared operands spill out of the registers.
MOST_UNROLLED_TERMS = 128
UNROLLED_STEPS = (1, 2, 3, 4)  # of a longer sum, to spare the loop's own instructions
# A reduction that adds more terms to one float32 accumulator takes a float64 one.
LONGEST_FLOAT32_SUM = 2048
LONGEST_FLOAT32_PRODUCT = 1 << 15  # far past real layers, since float64 halves the speed
EXTREMES = {"ReduceMax": True, "MaxPool": True, "ReduceMin": False}  # whether it is the largest


class TilePosition(NamedTuple):
    """One element of a stage, by its place in the loops."""

    lane: Any
    vector: Any
    row: Any
    tile: Any
    panel: Any
    outer: tuple[Any, ...]

    @property
    def variables(self) -> list[Any]:
        return [*self[:-1], *self.outer]


class Sum:
    """An anchor's element at `index`, as `value`. `funcs` are to be computed for each tile."""

    def __init__(
        self, node: Node, tile: RegisterTile, sources: Sources, point: TilePosition, index: Index
    ) -> None:
        self.node, self.tile, self.sources = node, tile, sources
        self.point, self.index = point, index
        self.math = Math(point.variables, sources.zero)
        self.funcs: list[Any] = []
        self._prefetch: Prefetch | None = None
        self.dtype = widened(node.output.dtype)
        total = self._across_lanes(tile.summed_lanes) if tile.summed_lanes else self._in_tile()
        total = self.math.cast(self.math.opaque(total), node.output.dtype)
        if node.op == "AveragePool":
            total = total / math.prod(node.attrs["kernel"])
        self.value = self.math.bind(self.math.rounded(total, node.output.dtype))

    def _in_tile(self) -> Value:
        node, point = self.node, self.point
        if node.spec.kind is Kind.REDUCTION:
            extents, term = [node.inputs[0].type.sizes[a] for a in self._axes()], self._reduced
        elif node.op == "MatMul":
            extents, term = [node.inputs[0].type.sizes[-1]], self._product
        elif node.op == "Conv":
            _, depth, *window = node.inputs[1].type.sizes
            extents, term = [depth, *window[::-1]], self._convolved
        else:
            extents, term = node.attrs["kernel"][::-1], self._pooled
        func, steps = self._accumulate(point.variables, extents, term)
        func.update().reorder(point.lane, point.vector, point.row, *steps)
        for stage in (func, func.update()):
            schedule_tile(stage, self.tile.columns.width, point.lane, point.vector, point.row)
        if self._prefetch is not None:
            self._prefetch.schedule(func.update(), steps[0])
        tile_size = self.tile.columns.runs * self.tile.rows.runs
        for count, step in enumerate(steps, 1):
            if math.prod(extents[:count]) * tile_size <= MOST_UNROLLED_TERMS:
                func.update().unroll(step)
            elif count == 1:
                func.update().unroll(step, max(n for n in UNROLLED_STEPS if extents[0] % n == 0))
        return Value(func[point.variables], self.dtype)

    def _across_lanes(self, lanes: int) -> Value:
        """Each lane sums its share of a row. Then the vector is folded in half, down to one."""
        length, *others = (self.node.inputs[0].type.sizes[axis] for axis in self._axes())
        width = min(lanes * INDEPENDENT_SUMS // 2, 1 << length.bit_length() - 1)
        lane, rest = hl.Var(), self.point.variables

        def term(elements: Elements, steps: Sequence[Any]) -> Value:
            first = steps[0] * width
            if length % width == 0:
                return self._reduced(elements, [first + lane, *steps[1:]])
            at = hl.min(first, length - width) + lane
            value = self._reduced(elements, [at, *steps[1:]])
            return Value(hl.select(at < first, self._start().expr, value.expr), self.dtype)

        func, steps = self._accumulate([lane, *rest], [ceil_div(length, width), *others], term)
        func.bound(lane, 0, width).vectorize(lane)
        func.update().reorder(lane, *steps).vectorize(lane)
        while width := width // 2:
            halves = [Value(func[[at, *rest]], self.dtype) for at in (lane, lane + width)]
            func = hl.Func()
            func[[lane, *rest]] = self._combined(*halves)
            if width > 1:
                self.funcs.append(func.bound(lane, 0, width).vectorize(lane))
        return Value(func[[hl.i32(0), *rest]], self.dtype)

    def _accumulate(
        self, variables: list[Any], extents: Sequence[int], term: Callable[..., Value]
    ) -> tuple[Any, list[Any]]:
        """The accumulator and its loops. `extents` are innermost first."""
        longest = LONGEST_FLOAT32_SUM if self.node.op == "ReduceSum" else LONGEST_FLOAT32_PRODUCT
        if self.node.op not in EXTREMES and self.dtype == FLOAT32 and math.prod(extents) > longest:
            self.dtype = FLOAT64
        extents = list(extents) or [1]
        free = [hl.Var() for _ in extents]
        terms, func = hl.Func(), hl.Func()
        value = term(Elements(self.sources, [*variables, *free]), free)
        terms[[*variables, *free]] = hl.cast(self._start().expr.type(), value.expr)
        domain = hl.RDom([(0, extent) for extent in extents])
        steps = [domain[number] for number in range(len(extents))]
        func[variables] = self._start().expr
        operands = func[variables], terms[[*variables, *steps]]
        func[variables] = self._combined(*(Value(x, self.dtype) for x in operands))
        self.funcs.append(func)
        return func, steps

    def _start(self) -> Value:
        if self.node.op in EXTREMES:
            dtype = np.dtype(self.dtype)
            return Value.of(extreme(dtype, largest=not EXTREMES[self.node.op]), dtype)
        return Value.of(0, self.dtype)

    def _combined(self, so_far: Value, term: Value) -> Any:
        if self.node.op in EXTREMES:
            choose = self.math.maximum if EXTREMES[self.node.op] else self.math.minimum
            return hl.strict_float(choose(so_far, term).expr)
        total = (so_far + term).expr
        # Only a product may be fused with its addition.
        return total if self.node.spec.kind is Kind.CONTRACTION else hl.strict_float(total)

    def _axes(self) -> list[int]:
        """The reduced axes, innermost in memory first."""
        order = self.sources.layouts.order(self.node.inputs[0])
        axes = [a for a in self.node.attrs["axes"] if self.node.inputs[0].type.sizes[a] > 1]
        return sorted(axes, key=lambda axis: -order.index(axis) if axis in order else 1)

    def _reduced(self, elements: Elements, steps: Sequence[Any]) -> Value:
        (at,) = aligned_indices(self.node, self.index)
        for axis, step in zip(self._axes(), steps, strict=False):
            at[axis] = step
        return elements.math.bind(self.math.cast(elements.at(self.node.inputs[0], at), self.dtype))

    def _product(self, elements: Elements, steps: Sequence[Any]) -> Value:
        left, right = aligned_indices(self.node, self.index)
        left[-1] = right[-2] = steps[0]
        weight = self._weight(elements, right, range(len(right)))
        return elements.at(self.node.inputs[0], left) * weight

    def _window(self, taps: Sequence[Any]) -> list[Any]:
        attrs = self.node.attrs
        steps = zip(self.index[2:], attrs["strides"], taps, attrs["dilations"], strict=True)
        return [at * stride + tap * dilation for at, stride, tap, dilation in steps]

    def _pooled(self, elements: Elements, steps: Sequence[Any]) -> Value:
        return elements.at(self.node.inputs[0], [*self.index[:2], *self._window(steps[::-1])])

    def _convolved(self, elements: Elements, steps: Sequence[Any]) -> Value:
        (x, w), taps, group = self.node.inputs, steps[:0:-1], group_size(self.node)
        channel, source = self.index[1], steps[0]
        if self.node.attrs["groups"] > 1:
            # A vector lies within one group, so its first lane says which.
            first = (
                channel - self.point.lane if group > 1 and self.tile.columns.axis == 1 else channel
            )
            source = source + hl.i32(first) / group * w.type.sizes[1]
        weight = self._weight(elements, [channel, steps[0], *taps], [0, *range(2, w.ndim), 1])
        return elements.at(x, [self.index[0], source, *self._window(taps)]) * weight

    def _weight(self, elements: Elements, at: Index, order: Sequence[int]) -> Value:
        weights, columns, layouts = self.node.inputs[1], self.tile.columns, self.sources.layouts
        reaches = regions_of(self.node)[1]
        axis = next((a for a in order if reaches[a].axis == columns.axis), None)
        if columns.axis is None or axis is None or not layouts.is_constant(weights):
            return elements.at(weights, at)
        others = tuple(other for other in order if other != axis)
        packing = Packing(layouts.view(weights), columns._replace(axis=axis), others)
        index = packing.locate(at, self.point.panel, self.point.vector, self.point.lane)
        argument = Argument(base_of(weights), packing)
        weight = self.sources.load(argument, Strided.dense(packing.shape), index)
        if self.tile.prefetches:
            counters = dict(zip(self.tile.axes, self.point.outer, strict=True))
            done, passes = 0, 1
            for loop, extent in inside_panels(self.tile.loops).items():
                done, passes = done * extent + counters.get(loop, self.point.tile), passes * extent
            self._prefetch = Prefetch(self.sources, argument, index, done, passes)
            weight = self._prefetch.beside(weight)
        return weight


def schedule_tile(stage: Any, width: int, lane: Any, vector: Any, row: Any) -> None:
    stage.unroll(vector).unroll(row)
    if width > 1:
        stage.vectorize(lane)
