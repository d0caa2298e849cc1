"""Chooses each stage's register tile and the order of its loops."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from eqsat_fusion.ir.dims import Dim, call, ceil_div
from eqsat_fusion.ir.graph import Node
from eqsat_fusion.ir.ops import Kind
from eqsat_fusion.targets.cpu.hints import hint, is_fixed, when_large
from eqsat_fusion.targets.cpu.rewrite.blocking import BLOCK_ROWS
from eqsat_fusion.targets.cpu.rewrite.forms import (
    column_axis,
    held,
    is_concat,
    is_mix,
    mixed_axes,
)
from eqsat_fusion.targets.cpu.rewrite.views import base_of
from eqsat_fusion.targets.cpu.schedule.factors import Factors, Unpacking, choose_factors
from eqsat_fusion.targets.cpu.schedule.layouts import Layouts
from eqsat_fusion.targets.cpu.schedule.registers import (
    INDEPENDENT_SUMS,
    has_large_weights,
    kept_outside,
    register_tile,
)
from eqsat_fusion.targets.cpu.schedule.splits import AxisSplit
from eqsat_fusion.targets.cpu.schedule.stages import Stage
from eqsat_fusion.targets.host import Core

# Loops other than these two are named by an axis of the result.
PANELS, TILES = -1, -2
TRANSPOSED_ROWS = 8
INTERLEAVED_VECTORS = 4
MOST_OVERLAP = 1 / 16  # the share of a row that a wider last vector may compute twice
# Shorter reductions of neighbouring elements do not pay for adding up a vector's lanes.
SHORTEST_ACROSS_LANES = 8
# In vector operations: less work than this takes about as long as handing it to a thread.
SMALLEST_PARALLEL = 8_000
# An innermost axis of up to so many elements is interleaved from vectors along another.
MOST_INTERLEAVED = 4
FEWEST_WEIGHTS_FOR_A_ROW = 1 << 14  # that are worth a version of their own
VECTORS_OF_A_ROW = 8, 4  # of plain weights, and of levels, which have two sums each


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
            columns, rows = register_tile(anchor, layouts, order, columns, core, factors)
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
    is_streamed = anchor is not None and has_large_weights(anchor, layouts, core)
    if anchor is not None and (factors.goes_by_panels or is_streamed):
        # A panel of the weights then stays in the cache while all rows pass it.
        batch = kept_outside(anchor)
        loops.sort(key=lambda loop: (loop not in batch, loop != PANELS))
    fewest = math.ceil(SMALLEST_PARALLEL * lanes / _work(stage))
    parallel, is_worth = None, call("min", stage.result.type.size // fewest, 1)
    if is_worth != 0:
        parallel = _best_shared(loops, extents, threads)
        # A thread's share of the panels or tiles keeps its place in a fast algorithm's loops.
        if not (_is_of_fast_algorithm(stage) and parallel in (PANELS, TILES)):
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


def for_few_rows(
    stage: Stage, tile: RegisterTile, layouts: Layouts, core: Core, is_exact: bool
) -> tuple[RegisterTile, Dim] | None:
    """A tile of one row on the same packed weights, and what must not be negative for it to pay.

    The usual tile would compute a lone row several times over.
    """
    product, sizes, columns = stage.anchor, stage.result.type.sizes, tile.columns
    if product is None or columns.axis is None or column_axis(product) != columns.axis:
        return None
    rows, weights = tile.rows.size(sizes), product.inputs[1]
    is_packed = layouts.is_constant(weights) or layouts.is_unpacked(weights)
    is_one_matrix = kept_outside(product) <= {None, columns.axis}
    if is_fixed(rows) or tile.rows.runs == 1 or not (is_packed and is_one_matrix):
        return None
    if not weights.type.is_static or weights.type.size < FEWEST_WEIGHTS_FOR_A_ROW:
        return None
    factors = choose_factors(stage, layouts, core, is_exact, has_few_rows=True)
    if factors.unpacking not in (Unpacking.INLINED, Unpacking.LEVELS):
        return None
    most = VECTORS_OF_A_ROW[factors.unpacking is Unpacking.LEVELS] // columns.runs
    panel = columns.runs * columns.width
    group = max(
        (n for n in range(1, most + 1) if sizes[columns.axis] % (n * panel) == 0), default=1
    )
    narrow = replace(
        tile,
        columns=columns._replace(runs=group * columns.runs, grouped=group),
        rows=tile.rows._replace(runs=1),
        prefetches=False,
        factors=factors,
        block=0,
    )
    return narrow, (tile.rows.runs if tile.factors.goes_by_panels else tile.rows.runs // 3) - rows


def _is_of_fast_algorithm(stage: Stage) -> bool:
    tensors = (x for node in stage.inlined for x in (*node.inputs, node.output))
    return any(is_mix(base_of(x).producer) for x in tensors)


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
