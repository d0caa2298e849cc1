"""Chooses each stage's register tile and the order of its loops."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from eqsat_fusion.ir.dims import Dim, call, ceil_div
from eqsat_fusion.ir.graph import Node
from eqsat_fusion.ir.ops import Kind
from eqsat_fusion.targets.cpu.hints import hint, is_fixed, when_large
from eqsat_fusion.targets.cpu.rewrite.blocking import BLOCK_ROWS, TALL
from eqsat_fusion.targets.cpu.rewrite.forms import (
    channel_axis,
    column_axis,
    group_size,
    held,
    is_concat,
    is_convolution,
    is_matmul,
    is_mix,
    mixed_axes,
)
from eqsat_fusion.targets.cpu.rewrite.views import base_of
from eqsat_fusion.targets.cpu.schedule.factors import Factors, choose_factors
from eqsat_fusion.targets.cpu.schedule.layouts import Layouts
from eqsat_fusion.targets.cpu.schedule.stages import Stage
from eqsat_fusion.targets.host import Core

# Loops other than these two are named by an axis of the result.
PANELS, TILES = -1, -2
# Two FMA units with a latency of four cycles are busy from this many sums on.
INDEPENDENT_SUMS = 8
SUMS_OF_SLOWER_TERMS = 6  # where each term takes several instructions
MOST_ROWS = 14
# Where the number of rows is open, each needs a register for its address, and a few are expected.
MOST_OPEN_ROWS, FEWEST_OPEN_ROWS = 8, 4
# Tiles that run on from one line of an image to the next waste no rows, but leave no loop in which
# another stage could run.
WORTH_OF_FUSION = 1.06
TRANSPOSED_ROWS = 8
INTERLEAVED_VECTORS = 4
MOST_OVERLAP = 1 / 16  # the share of a row that a wider last vector may compute twice
# Rows that lie a multiple of this apart compete for the few ways of one set of the first cache.
CACHE_WAY_BYTES, CACHE_WAYS = 4096, 8
# Shorter reductions of neighbouring elements do not pay for adding up a vector's lanes.
SHORTEST_ACROSS_LANES = 8
# In vector operations: less work than this takes about as long as handing it to a thread.
SMALLEST_PARALLEL = 8_000
# An innermost axis of up to so many elements is interleaved from vectors along another.
MOST_INTERLEAVED = 4


class AxisSplit(NamedTuple):
    """An axis in pieces of some `runs`, each `width` long. The last ones overlap, so all fit."""

    axis: int | None = None
    width: int = 1
    runs: int = 1
    merged: tuple[int, ...] = ()  # outer axes that count as one with `axis`
    widening: int = 1  # of the runs, where an open size turns out long

    @property
    def axes(self) -> tuple[int, ...]:
        return () if self.axis is None else (*self.merged, self.axis)

    def size(self, sizes: Sequence[int]) -> int:
        return math.prod(sizes[axis] for axis in self.axes)

    def pieces(self, size: int) -> int:
        return ceil_div(size, self.width * self.runs)

    def likely_pieces(self, size: int) -> float:
        """Of an open size, the last piece is half full on average."""
        step = self.width * self.runs
        return self.pieces(size) if is_fixed(size) else (hint(size) + (step - 1) / 2) / step

    def start(self, size: Any, piece: Any, run: Any, minimum: Any) -> Any:
        """A size that is an expression must hold one run."""
        step = self.width * self.runs
        if not isinstance(size, int):
            return minimum(piece * step + run * self.width, size - self.width)
        if size < step:
            return minimum(run * self.width, size - self.width)
        first = minimum(piece * step, size - step) if size % step else piece * step
        return first + run * self.width

    def within(self, size: int) -> "AxisSplit":
        if not is_fixed(size):
            return self
        width = min(self.width, 1 << size.bit_length() - 1)
        return self._replace(width=width, runs=min(self.runs, ceil_div(size, width)))


@dataclass(frozen=True)
class RegisterTile:
    columns: AxisSplit  # into panels of vectors
    rows: AxisSplit  # into tiles of unrolled rows
    loops: Mapping[int, int]  # their likely extents, outermost first
    parallel: int | None  # the loop that threads share
    is_worth_sharing: Dim  # 1 or 0
    summed_lanes: int  # not 0 where the vectors lie along a reduced axis
    prefetches: bool  # the next panel of the weights
    factors: Factors
    block: int = 0  # if not 0, only so many tiles pass all the panels, and then the next

    @property
    def axes(self) -> tuple[int, ...]:
        """The loops that step along one axis."""
        return tuple(loop for loop in self.loops if loop >= 0)

    @property
    def outer(self) -> tuple[int, ...]:
        """Those of them that come first: other stages can run in step with them."""
        if self.parallel not in (None, next(iter(self.loops))):
            return ()
        return tuple(itertools.takewhile(lambda loop: loop >= 0, self.loops))


def inside_panels(loops: Mapping[int, int]) -> dict[int, int]:
    """The loops that pass over one panel of the weights."""
    return dict(list(loops.items())[list(loops).index(PANELS) + 1 :])


def choose_tile(
    stage: Stage, layouts: Layouts, core: Core, threads: int, is_exact: bool
) -> RegisterTile:
    anchor, sizes = stage.anchor, stage.result.type.sizes
    order, lanes = layouts.order(stage.result), _lanes(stage, core)
    across_lanes = anchor is not None and _sums_across_lanes(anchor, layouts)
    columns = rows = AxisSplit()
    factors = Factors()
    if order and not across_lanes:
        columns = AxisSplit(order[-1], lanes).within(sizes[order[-1]])
        if anchor is not None and is_concat(anchor):
            rows = AxisSplit(anchor.attrs["axis"] if anchor.attrs["axis"] in order[:-1] else None)
        elif anchor is not None:
            if column_axis(anchor) == columns.axis:
                factors = choose_factors(stage, layouts, core, is_exact)
            columns, rows = _register_tile(anchor, layouts, order, columns, core, factors)
        elif axes := sorted({axis for n in stage.inlined if is_mix(n) for axis in mixed_axes(n)}):
            rows = AxisSplit(axes[-1], 1, math.prod(sizes[at] for at in axes), tuple(axes[:-1]))
            if rows.runs < INDEPENDENT_SUMS:
                columns = _widened(columns, stage, core)
        elif (axis := _transposed_axis(stage, layouts)) is not None:
            rows = AxisSplit(axis, 1, min(hint(sizes[axis]), TRANSPOSED_ROWS))
            if when_large(sizes[order[-1]]) <= MOST_INTERLEAVED < hint(sizes[axis]):
                columns = AxisSplit(axis, lanes).within(sizes[axis])
                rows = AxisSplit(order[-1], 1, hint(sizes[order[-1]]))
        else:
            columns = _widened(columns, stage, core)
    extents = {axis: hint(sizes[axis]) for axis in order if axis not in (*columns.axes, *rows.axes)}
    for loop, cut in ((TILES, rows), (PANELS, columns)):
        extents[loop] = cut.pieces(hint(cut.size(sizes)))
    loops = list(extents)
    is_streamed = anchor is not None and _has_large_weights(anchor, layouts, core)
    if anchor is not None and (factors.goes_by_panels or is_streamed):
        # A panel of the weights then stays in the cache while all rows pass it.
        batch = _kept_outside(anchor)
        loops.sort(key=lambda loop: (loop not in batch, loop != PANELS))
    is_fast = any(
        is_mix(base_of(x).producer) for node in stage.inlined for x in (*node.inputs, node.output)
    )
    fewest = math.ceil(SMALLEST_PARALLEL * lanes / _work(stage))
    parallel, is_worth = None, call("min", stage.result.type.size // fewest, 1)
    if is_worth != 0:
        parallel = _best_shared(loops, extents, threads)
        # A thread's share of the panels or tiles keeps its place in a fast algorithm's loops.
        if not (is_fast and parallel in (PANELS, TILES)):
            loops.sort(key=lambda loop: loop != parallel)
    ordered = {loop: extents[loop] for loop in loops}
    prefetches = core.keeps_prefetches and math.prod(inside_panels(ordered).values()) > 1
    prefetches &= is_streamed
    summed = lanes * across_lanes
    tile = RegisterTile(columns, rows, ordered, parallel, is_worth, summed, prefetches, factors)
    # Open rows may be too many for the cache. Fixed ones have an axis for their blocks.
    is_open = not is_fixed(rows.size(sizes)) and loops[-2:] == [PANELS, TILES]
    is_blocked = is_open and is_streamed and not factors.goes_by_panels
    return replace(tile, block=ceil_div(BLOCK_ROWS[-1], rows.runs)) if is_blocked else tile


def _lanes(stage: Stage, core: Core) -> int:
    narrowest = min(held(node.output.dtype).itemsize for node in stage.inlined)
    if stage.anchor is not None and not is_concat(stage.anchor):
        is_product = stage.anchor.spec.kind is Kind.CONTRACTION
        narrowest = held(
            (stage.anchor.output if is_product else stage.anchor.inputs[0]).dtype
        ).itemsize
    return core.vector_bytes // narrowest


def _widened(columns: AxisSplit, stage: Stage, core: Core) -> AxisSplit:
    """Several vectors as one: their chains of dependent instructions are then interleaved."""
    size = columns.size(stage.result.type.sizes)
    widest = max(held(node.output.dtype).itemsize for node in stage.inlined)
    if not is_fixed(size):
        room = INTERLEAVED_VECTORS * core.vector_bytes // (columns.width * widest)
        return columns._replace(widening=max(room, 1))
    while columns.width * widest < INTERLEAVED_VECTORS * core.vector_bytes:
        wider = columns._replace(width=2 * columns.width)
        if wider.width > size or wider.pieces(size) * wider.width > (1 + MOST_OVERLAP) * size:
            break
        columns = wider
    return columns


def _sums_across_lanes(anchor: Node, layouts: Layouts) -> bool:
    order = layouts.order(anchor.inputs[0])
    if (
        anchor.spec.kind is not Kind.REDUCTION
        or not order
        or anchor.regions[0][order[-1]].reduced is None
    ):
        return False
    return when_large(anchor.inputs[0].type.sizes[order[-1]]) >= SHORTEST_ACROSS_LANES


def _transposed_axis(stage: Stage, layouts: Layouts) -> int | None:
    """An operand's innermost axis, if not the result's. A tile along it uses whole cache lines."""
    order = layouts.order(stage.result)
    for operand in (x for node in stage.inlined for x in node.inputs):
        own = layouts.order(operand)
        if operand.shape == stage.result.shape and order[-1] in own[:-1]:
            return own[-1]
    return None


def _register_tile(
    anchor: Node,
    layouts: Layouts,
    order: tuple[int, ...],
    columns: AxisSplit,
    core: Core,
    factors: Factors,
) -> tuple[AxisSplit, AxisSplit]:
    """The vectors and rows that take the fewest cycles."""
    sizes, shared = anchor.output.type.sizes, _kept_outside(anchor)
    is_product = is_matmul(anchor)
    is_by_channels = is_convolution(anchor) and columns.axis == channel_axis(anchor)
    if is_by_channels and (group := group_size(anchor)) != 1:
        is_product = group == sizes[channel_axis(anchor)]
        if not is_product:  # a vector must not straddle two groups
            columns = AxisSplit(columns.axis, math.gcd(columns.width, group))
    free = sorted(axis for axis in order[:-1] if axis not in shared)
    length = sizes[order[-1]]
    vectors = columns.pieces(hint(length))
    if is_convolution(anchor) and not is_by_channels and vectors >= INDEPENDENT_SUMS:
        free = []  # a stencil goes line by line, so that others can run in step with it
    axis = free[-1] if free else None
    mergers = {(), tuple(free[:-1])} if is_product else {()}

    spare = factors.spare_registers(core)
    busy = SUMS_OF_SLOWER_TERMS if spare else INDEPENDENT_SUMS + 1

    def height(rows: AxisSplit) -> int:
        size = rows.size(sizes)
        return size if is_fixed(size) else max(hint(size), FEWEST_OPEN_ROWS)

    def tiles(rows: AxisSplit) -> float:
        size = rows.size(sizes)
        return rows.likely_pieces(size) if hint(size) == height(rows) else rows.pieces(height(rows))

    def tallest(rows: AxisSplit) -> int:
        most = MOST_ROWS if is_fixed(rows.size(sizes)) else MOST_OPEN_ROWS
        return min(height(rows), CACHE_WAYS if _rows_collide(anchor, layouts, axis) else most)

    def fits(across: int, down: int, height: int) -> bool:
        if is_product:
            return across * (down + 1) + spare < core.registers
        return across * down <= INDEPENDENT_SUMS and (across == 1 or height < 4)

    def cost(option: tuple[AxisSplit, AxisSplit]) -> float:
        across, down = option
        steps = across.likely_pieces(length) * tiles(down) / height(down)
        loads = across.runs + down.runs
        cycles = steps * (max(across.runs * down.runs, busy) + loads / 3)
        keeps_fusion = not down.merged or _has_large_weights(anchor, layouts, core)
        return cycles if keeps_fusion else cycles * WORTH_OF_FUSION

    options = [
        (columns._replace(runs=across), rows._replace(runs=down))
        for rows in (AxisSplit(axis, merged=merged) for merged in sorted(mergers))
        for across in range(1, min(vectors, INDEPENDENT_SUMS) + 1)
        for down in range(1, tallest(rows) + 1)
        if fits(across, down, height(rows))
    ]
    across, down = min(options, key=cost)
    is_long = is_fixed(length) and 2 * across.width <= length
    if is_product and factors.dot > 1 and across.runs % 2 == 0 and is_long:
        # Two vectors as one: requantising is a long chain, and two halves narrow in one step.
        across = across._replace(width=2 * across.width, runs=across.runs // 2)
    return across, down


def _kept_outside(anchor: Node) -> set[int | None]:
    """The axes that one panel of the weights does not span: its own, and blocks of many rows."""
    if anchor.spec.kind is not Kind.CONTRACTION:
        return set()
    axes, sizes = {region.axis for region in anchor.regions[1]}, anchor.output.type.sizes
    is_tall = is_matmul(anchor) and is_fixed(sizes[-2]) and hint(math.prod(sizes[:-1])) >= TALL
    if is_tall and sizes[-2] >= BLOCK_ROWS.start:
        axes.update(range(len(sizes) - 2))
    return axes


def _rows_collide(anchor: Node, layouts: Layouts, axis: int | None) -> bool:
    x = anchor.inputs[0]
    steps = zip(anchor.regions[0], layouts.view(x).strides, strict=True)
    apart = [step * each.scale * x.dtype.itemsize for each, step in steps if each.axis == axis]
    return any(is_fixed(distance) and distance % CACHE_WAY_BYTES == 0 for distance in apart)


def _has_large_weights(anchor: Node, layouts: Layouts, core: Core) -> bool:
    if anchor.spec.kind is not Kind.CONTRACTION:
        return False
    weights = anchor.inputs[1]
    is_batch = is_matmul(anchor) and not layouts.is_constant(weights)
    shared = weights.type.sizes[-2:] if is_batch else weights.type.sizes
    return hint(math.prod(shared)) * weights.dtype.itemsize > core.cache_bytes // 4


def _work(stage: Stage) -> float:
    """For each element."""
    work = sum(node.spec.cycles for node in stage.inlined)
    if (anchor := stage.anchor) is not None:
        is_product = anchor.spec.product(anchor.attrs, *anchor.shapes) is not None
        work += hint(anchor.description.taps) / (2 if is_product else 1)
    return max(work, 1)


def _best_shared(loops: list[int], extents: dict[int, int], threads: int) -> int | None:
    """The outermost loop that divides among the threads about as evenly as any."""
    speed = {loop: extent / ceil_div(extent, threads) for loop, extent in extents.items()}
    best = max(speed.values())
    return next(loop for loop in loops if speed[loop] >= 0.93 * best) if best > 1 else None
