"""Accumulators: the sums of windows, reductions and products, held in registers for one tile."""

import enum
import math
from collections.abc import Callable, Sequence
from typing import Any

import halide as hl

from eqsat_fusion.ir.dims import ceil_div
from eqsat_fusion.ir.graph import Node
from eqsat_fusion.ir.ops import Kind
from eqsat_fusion.ir.strided import Strided
from eqsat_fusion.ir.types import INT64
from eqsat_fusion.kernel.description import State, as_state, typed
from eqsat_fusion.targets.cpu.codegen.elements import (
    Elements,
    Index,
    Sources,
    TilePosition,
)
from eqsat_fusion.targets.cpu.codegen.functions import Math
from eqsat_fusion.targets.cpu.codegen.values import Value
from eqsat_fusion.targets.cpu.hints import is_fixed
from eqsat_fusion.targets.cpu.rewrite.forms import held
from eqsat_fusion.targets.cpu.schedule.registers import INDEPENDENT_SUMS
from eqsat_fusion.targets.cpu.schedule.tiles import RegisterTile

# Of all a tile's sums together. With more, their shared operands spill out of the registers.
MOST_UNROLLED_TERMS = 128
UNROLLED_STEPS = (1, 2, 3, 4)  # of a longer sum, to spare the loop's own instructions
# A reduction that adds more terms to one float32 accumulator takes a float64 one.
LONGEST_FLOAT32_SUM = 2048
LONGEST_FLOAT32_PRODUCT = 1 << 15  # far past real layers, since float64 halves the speed


class Level(enum.Enum):
    """How often a Func is computed: for each tile, each panel of the weights, or once."""

    TILE = enum.auto()
    PANEL = enum.auto()
    ROOT = enum.auto()


class Accumulator:
    """An anchor's element at `index`, as `value`. The stage's loops must compute `funcs`."""

    def __init__(
        self, node: Node, tile: RegisterTile, sources: Sources, point: TilePosition, index: Index
    ) -> None:
        self.node, self.tile, self.sources = node, tile, sources
        self.point, self.index = point, index
        self.math = Math(point.variables, sources.zero)
        self.funcs: dict[Any, Level] = {}
        self.description = description = node.description
        assert description.reducer is not None
        self.reducer, self.axes = description.reducer, self._loop_order()
        extents = [description.extents[axis] for axis in self.axes] or [1]
        operands = [held(x.dtype) for x in node.inputs]
        self.dtypes = self.reducer.dtypes(*operands, in_float64=self._is_too_long(extents))
        state = self._across_lanes(extents) if tile.summed_lanes else self._in_tile(extents)
        state = tuple(
            map(self.math.cast, map(self.math.opaque, state), self.reducer.dtypes(*operands))
        )
        count: Any = math.prod(extents)
        if not is_fixed(count):
            count = sources.sizes.as_number(count)
        result = self.reducer.result(self.math, state, count)
        self.value = self.math.bind(self.math.rounded(result, node.output.dtype))

    def _loop_order(self) -> list[int]:
        """The reduced axes, innermost first: as a reduction's operand lies, or as stated."""
        extents, maps = self.description.extents, self.description.maps[0]
        if self.node.spec.kind is not Kind.REDUCTION:
            return list(range(len(extents)))[::-1]
        order = [maps[axis].reduced for axis in self.sources.layouts.order(self.node.inputs[0])]
        axes = [axis for axis, extent in enumerate(extents) if extent != 1]
        return sorted(axes, key=lambda axis: -order.index(axis) if axis in order else 1)

    def _is_too_long(self, extents: Sequence[int]) -> bool:
        """For a float32 accumulator. Each lane has its own, and takes its share of the terms."""
        is_plain = self.node.spec.kind is Kind.REDUCTION
        if not is_fixed(*extents):
            return is_plain and not self.reducer.selects
        terms = ceil_div(extents[0], self._width(extents[0])) * math.prod(extents[1:])
        longest = LONGEST_FLOAT32_SUM if is_plain else LONGEST_FLOAT32_PRODUCT
        return terms > longest and not self.reducer.selects

    def _width(self, length: int) -> int:
        if not is_fixed(length):
            return self.sources.sizes.lanes(length, self.tile.summed_lanes, INDEPENDENT_SUMS // 2)
        lanes = self.tile.summed_lanes * INDEPENDENT_SUMS // 2
        return min(lanes, 1 << length.bit_length() - 1) or 1

    def _in_tile(self, extents: Sequence[int]) -> State:
        point = self.point
        func, steps = self._accumulate(point.variables, extents, self._term)
        self._schedule_sums(func, [], steps)
        self._schedule_steps(func.update(), steps, extents)
        return self._state(func[point.variables])

    def _schedule_sums(self, func: Any, inside: Sequence[Any], steps: Sequence[Any]) -> None:
        """The tile is unrolled within the `steps`."""
        lane, vector, row = self.point[:3]
        func.update().reorder(*inside, lane, vector, row, *steps)
        for stage in (func, func.update()):
            schedule_tile(stage, self.tile.columns.width, lane, vector, row)

    def _schedule_steps(self, update: Any, steps: Sequence[Any], extents: Sequence[int]) -> None:
        tile_size = self.tile.columns.runs * self.tile.rows.runs
        for count, step in enumerate(steps, 1):
            if not is_fixed(extents[count - 1]) or self._gathers_open_row():
                break
            if math.prod(extents[:count]) * tile_size <= MOST_UNROLLED_TERMS:
                update.unroll(step)
            elif count == 1:
                update.unroll(step, self._steps_at_once(extents[0]))

    def _gathers_open_row(self) -> bool:
        """Whether each lane has a load of its own. LLVM takes minutes over such unrolled steps."""
        axis, x = self.tile.columns.axis, self.node.inputs[0]
        if axis is None or is_fixed(self.node.output.shape[axis]):
            return False
        steps = zip(self.description.maps[0], self.sources.layouts.view(x).strides, strict=True)
        return any(each.axis == axis and step * each.scale not in (0, 1) for each, step in steps)

    def _steps_at_once(self, extent: int) -> int:
        """In one trip of the innermost loop, where that is not unrolled whole."""
        tile_size = self.tile.columns.runs * self.tile.rows.runs
        if not is_fixed(extent) or extent * tile_size <= MOST_UNROLLED_TERMS:
            return 1
        return max(n for n in UNROLLED_STEPS if extent % n == 0)

    def _across_lanes(self, extents: Sequence[int]) -> State:
        """Each lane takes its share of a row. Then the vector is folded in half, down to one."""
        length, *others = extents
        width, lane, rest = self._width(length), hl.Var(), self.point.variables

        def term(elements: Elements, steps: Sequence[Any]) -> State:
            first = steps[0] * width
            if width == 1 or (is_fixed(length) and length % width == 0):
                return self._term(elements, [first + lane, *steps[1:]])
            at = hl.min(first, self.sources.sizes(length) - width) + lane
            pairs = zip(self._start(), self._term(elements, [at, *steps[1:]]), strict=True)
            return tuple(Value(hl.select(at < first, a.expr, b.expr), a.dtype) for a, b in pairs)

        vectors = (length + width - 1) // width
        func, steps = self._accumulate([lane, *rest], [vectors, *others], term)
        func.bound(lane, 0, width).update().reorder(lane, *steps)
        if width > 1:
            func.vectorize(lane).update().vectorize(lane)
        while width := width // 2:
            halves = [func[[at, *rest]] for at in (lane, lane + width)]
            func = hl.Func()
            func[[lane, *rest]] = self._combined(*halves)
            if width > 1:
                self.funcs[func.bound(lane, 0, width).vectorize(lane)] = Level.TILE
        return self._state(func[[hl.i32(0), *rest]])

    def _accumulate(
        self, variables: list[Any], extents: Sequence[int], term: Callable[..., State]
    ) -> tuple[Any, list[Any]]:
        """The accumulator and its loops. `extents` are innermost first."""
        free = [hl.Var() for _ in extents]
        terms, func = hl.Func(), hl.Func()
        state = term(Elements(self.sources, [*variables, *free]), free)
        terms[[*variables, *free]] = _definition([value.expr for value in state])
        domain = hl.RDom([(0, self.sources.sizes(extent)) for extent in extents])
        steps = [domain[number] for number in range(len(extents))]
        func[variables] = _definition([value.expr for value in self._start()])
        func[variables] = self._combined(func[variables], terms[[*variables, *steps]])
        self.funcs[func] = Level.TILE
        return func, steps

    def _start(self) -> State:
        return tuple(map(Value.of, map(typed, self.reducer.start, self.dtypes), self.dtypes))

    def _state(self, call: Any) -> State:
        if len(self.dtypes) == 1:
            return (Value(call, self.dtypes[0]),)
        return tuple(Value(call[place], dtype) for place, dtype in enumerate(self.dtypes))

    def _combined(self, first: Any, second: Any) -> Any:
        m = Math(None, self.sources.zero)
        state = map(
            m.cast, self.reducer.combine(m, self._state(first), self._state(second)), self.dtypes
        )
        # Only a product may be fused with its addition.
        is_strict = not self.description.is_sum_of_products
        return _definition([hl.strict_float(x.expr) if is_strict else x.expr for x in state])

    def _term(self, elements: Elements, steps: Sequence[Any]) -> State:
        """The body at `steps`, which are in the order of the loops."""
        node, description, m = self.node, self.description, elements.math
        along = dict(zip(self.axes, steps, strict=False))
        steps = [along.get(axis, 0) for axis in range(len(description.extents))]
        indices = self.sources.operand_indices(node, self.index, steps)
        operands = [*map(elements.at, node.inputs, indices)]
        if description.is_indexed:
            number = self.sources.sizes.position(Strided.dense(description.extents), steps)
            operands.append(Value(number, INT64))
        term = zip(as_state(description.body(m, *operands)), self.dtypes, strict=True)
        return tuple(
            m.bind(m.cast(x, dtype) if isinstance(x, Value) else Value.of(x, dtype))
            for x, dtype in term
        )


def _definition(values: list[Any]) -> Any:
    return hl.Tuple(values) if values[1:] else values[0]


def schedule_tile(stage: Any, width: int, lane: Any, vector: Any, row: Any) -> None:
    stage.unroll(vector).unroll(row)
    if width > 1:
        stage.vectorize(lane)
