"""Chooses how many vectors and rows of a product or a window are summed at once."""

import math

from eqsat_fusion.ir.graph import Node
from eqsat_fusion.ir.ops import Kind
from eqsat_fusion.targets.cpu.hints import hint, is_fixed
from eqsat_fusion.targets.cpu.rewrite.blocking import BLOCK_ROWS, TALL
from eqsat_fusion.targets.cpu.rewrite.forms import (
    channel_axis,
    group_size,
    is_convolution,
    is_matmul,
)
from eqsat_fusion.targets.cpu.schedule.factors import Factors
from eqsat_fusion.targets.cpu.schedule.layouts import Layouts
from eqsat_fusion.targets.cpu.schedule.splits import AxisSplit
from eqsat_fusion.targets.host import Core

# Two FMA units with a latency of four cycles are busy from this many sums on.
INDEPENDENT_SUMS = 8
SUMS_OF_SLOWER_TERMS = 6  # where each term takes several instructions
MOST_ROWS = 14
LARGEST_PANEL = 3 / 4  # of the cache, through which the rows pass too
# Where the number of rows is open, each needs a register for its address, and a few are expected.
MOST_OPEN_ROWS, FEWEST_OPEN_ROWS = 8, 4
# Tiles that run on from one line of an image to the next waste no rows, but leave no loop in which
# another stage could run.
WORTH_OF_FUSION = 1.06
# Rows that lie a multiple of this apart compete for the few ways of one set of the first cache.
CACHE_WAY_BYTES, CACHE_WAYS = 4096, 8


def register_tile(
    anchor: Node,
    layouts: Layouts,
    order: tuple[int, ...],
    columns: AxisSplit,
    core: Core,
    factors: Factors,
) -> tuple[AxisSplit, AxisSplit]:
    """The vectors and rows that take the fewest cycles."""
    sizes, shared = anchor.output.type.sizes, kept_outside(anchor)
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
    if (
        is_product
        and free
        and not is_fixed(sizes[free[-1]])
        and has_large_weights(anchor, layouts, core)
    ):
        mergers = {
            tuple(free[:-1])
        }  # or each short sentence of a batch would end in a partial tile

    column_bytes = hint(anchor.taps) * anchor.inputs[-1].dtype.itemsize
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
        if (
            is_product
            and across.runs * across.width * column_bytes >= LARGEST_PANEL * core.cache_bytes
        ):
            loads += across.runs  # each tile fetches the panel from beyond the cache
        cycles = steps * (max(across.runs * down.runs, busy) + loads / 3)
        keeps_fusion = not down.merged or has_large_weights(anchor, layouts, core)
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


def kept_outside(anchor: Node) -> set[int | None]:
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


def has_large_weights(anchor: Node, layouts: Layouts, core: Core) -> bool:
    if anchor.spec.kind is not Kind.CONTRACTION:
        return False
    weights = anchor.inputs[1]
    is_batch = is_matmul(anchor) and not layouts.is_constant(weights)
    shared = weights.type.sizes[-2:] if is_batch else weights.type.sizes
    return hint(math.prod(shared)) * weights.dtype.itemsize > core.cache_bytes // 4
