"""The tilings that are tried for a nest.

Loops are tied to three knobs, so that the search is a small grid whatever the kernel: the size of
a block of rows or pixels, the columns of the last product, and the depth of a chunk.
"""

from __future__ import annotations

import enum
import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from eqsat_fusion.ir.dims import ceil_div
from eqsat_fusion.targets.npu.hardware import Hardware
from eqsat_fusion.targets.npu.hardware.rates import holds_outputs
from eqsat_fusion.targets.npu.tiling.intervals import NO_LOOP, Interval, Split
from eqsat_fusion.targets.npu.tiling.nest import LoopKind, Nest, TileLoop

ROWS, COLUMNS, DEPTH = range(3)
UNLIMITED = 1 << 60
STRIPS = 8
SHORT_AXIS = 16
DEPTH_ALIGNMENT = 16  # keeps the chunks of a row a whole number of bursts


class Effort(enum.Enum):
    COARSE = "coarse"  # blocks of columns and chunks are no smaller than the array
    FINE = "fine"
    NAIVE = "naive"  # nothing is larger than the array


class Knob(NamedTuple):
    axis: int
    splits: tuple[Split, ...]

    def on_its_axis(self, values: np.ndarray) -> np.ndarray:
        """One value for each of its settings, shaped to broadcast over the grid."""
        return values.reshape([-1 if axis == self.axis else 1 for axis in range(3)])


@dataclass(frozen=True)
class Choices:
    knobs: list[Knob]  # by loop
    orders: list[tuple[int, ...]]  # of the grid loops, outermost first


def choices_for(nest: Nest, hardware: Hardware, effort: Effort) -> Choices:
    column = _column_loop(nest)
    alignments = alignments_of(nest, hardware)
    chunked = _chunked_loops(nest, column)
    knobs = _depth_knobs(nest, hardware, effort, chunked, alignments)
    knobs |= _row_knobs(nest, hardware, effort, {column, *chunked}, alignments)
    knobs |= _column_knobs(nest, hardware, effort, column, alignments)
    for index, loop in enumerate(nest.loops):
        if index not in knobs and loop.kind is LoopKind.MICRO_PANEL:
            # Its columns are a later product's rows or a reduction's chunks, and small enough.
            axis, outer = knobs[loop.refines]
            knobs[index] = Knob(axis, tuple(Split(1, loop.interval.high, split) for split in outer))
        elif loop.kind is LoopKind.STRIP:
            axis, outer = knobs[loop.refines]
            knobs[index] = Knob(axis, tuple(_strips(loop, split) for split in outer))
    orders = _orders(nest, effort, column)
    if nest.banking:
        knobs[nest.banking.strips], orders = knobs[nest.banking.micro_panels], orders[:1]
    return Choices([knobs[loop] for loop in range(len(nest.loops))], orders)


def _strips(loop: TileLoop, outer: Split) -> Split:
    return loop.parts_of(ceil_div(loop.longest_tile(outer), STRIPS), outer)


def _column_loop(nest: Nest) -> int:
    for step in reversed(nest.steps):
        if step.product and step.product.columns is not None:
            loop = step.access[step.product.columns].loop
            if loop != NO_LOOP and nest.loops[loop].kind in (LoopKind.GRID, LoopKind.REDUCTION):
                return loop
    return NO_LOOP


def _chunked_loops(nest: Nest, column: int) -> list[int]:
    """The loops over depths, and over the columns of an earlier product that are being reduced."""
    columns = {
        step.access[step.product.columns].loop
        for step in nest.steps
        if step.product and step.product.columns is not None
    }
    return [
        index
        for index, loop in enumerate(nest.loops)
        if loop.kind is LoopKind.DEPTH
        or (loop.kind is LoopKind.REDUCTION and index in columns and index != column)
    ]


def _orders(nest: Nest, effort: Effort, column: int) -> list[tuple[int, ...]]:
    """Columns innermost, which holds the left operand; or before the rows, to hold the right."""
    if column not in nest.grid:
        return [tuple(nest.grid)]
    rows = {
        step.access[axis].loop for step in nest.steps if step.product for axis in step.product.rows
    }
    strips = [loop for loop in nest.grid if nest.loops[loop].kind is LoopKind.STRIP]
    others = [loop for loop in nest.grid if loop not in (column, *strips)]
    batch = [loop for loop in others if loop not in rows]
    inner = [loop for loop in others if loop in rows]
    orders = [(*batch, *inner, column, *strips), (*batch, column, *inner, *strips)]
    return orders[: 2 if inner and effort is not Effort.NAIVE else 1]


def alignments_of(nest: Nest, hardware: Hardware) -> list[int]:
    """For each loop, the multiple in which its tiles waste nothing of the array or of a group."""
    alignments = [1] * len(nest.loops)

    def align(interval: Interval, unit: int) -> None:
        if interval.loop != NO_LOOP:
            if interval.slope >= 1:
                unit //= math.gcd(unit, int(interval.slope))
            else:
                unit = round(unit / interval.slope)
            alignments[interval.loop] = max(alignments[interval.loop], unit)

    for step in nest.steps:
        for interval in step.access:
            if (
                interval.region is not None
                and interval.region.width == interval.region.scale > interval.slope == 1
            ):
                align(interval, interval.region.scale)
        if step.product is None:
            continue
        if step.product.columns is not None:
            align(step.access[step.product.columns], hardware.array.cols)
        rows = [step.access[axis] for axis in step.product.rows if step.access[axis].high > 1]
        if len(rows) == 1 or (rows and hardware.array.conv_rows == "row"):
            holds_inputs = hardware.array.dataflow == "input_stationary"
            align(rows[-1], hardware.array.cols if holds_inputs else hardware.array.rows)
        for loop in {*step.own_loops, step.depth} - {NO_LOOP}:
            if nest.loops[loop].kind is LoopKind.DEPTH:
                unit = DEPTH_ALIGNMENT if holds_outputs(hardware) else hardware.array.rows
                align(nest.loops[loop].interval, unit)
    return alignments


def even_split(extent: int, alignment: int, tile: int) -> Split:
    """The fewest pieces of at most `tile`."""
    if tile >= extent:
        return Split()
    if tile < alignment:
        alignment = 1
    return Split(ceil_div(ceil_div(extent, alignment), tile // alignment), alignment)


def _tile_sizes(extent: int, alignment: int, smallest: int, ratio: float) -> list[int]:
    """From the whole extent downward: the first few equal shares, then a geometric series."""
    units = ceil_div(extent, alignment)
    sizes = [ceil_div(units, pieces) * alignment for pieces in range(1, 9)]
    while sizes[-1] > alignment:
        sizes.append(max(1, int(sizes[-1] // alignment / ratio)) * alignment)
    while sizes[-1] > 1:
        sizes.append(sizes[-1] // 2)
    return [size for size in dict.fromkeys(sizes) if size >= min(smallest, extent)]


def _smallest_tile(extent: int, hardware: Hardware) -> int:
    """Tiles far below the SRAM's size only slow the search of a huge axis."""
    return max(1, min(extent // 4096, hardware.sram.bytes // 1024))


def _row_knobs(
    nest: Nest, hardware: Hardware, effort: Effort, taken: set[int], alignments: list[int]
) -> dict[int, Knob]:
    loops = [
        index
        for index, loop in enumerate(nest.loops)
        if loop.kind in (LoopKind.GRID, LoopKind.REDUCTION) and index not in taken
    ]
    families = dict.fromkeys(
        tuple(loops.index(interval.loop) for interval in step.access if interval.loop in loops)
        for step in nest.steps
    )
    has_product = any(step.product for step in nest.steps)
    largest = UNLIMITED
    if effort is Effort.NAIVE:
        largest = hardware.array.rows * (1 if has_product else hardware.array.cols)
    extents = tuple(nest.loops[loop].interval.high for loop in loops)
    by_loop = _row_splits(
        extents,
        tuple(alignments[loop] for loop in loops),
        tuple(sorted(families)),
        _smallest_tile(max(extents, default=1), hardware),
        largest,
        _wants_square_tiles(nest, loops) and not (has_product and effort is Effort.COARSE),
        has_product and hardware.array.equal_blocks and effort is not Effort.NAIVE,
    )
    return {loop: Knob(ROWS, splits) for loop, splits in zip(loops, by_loop, strict=True)}


def _wants_square_tiles(nest: Nest, loops: list[int]) -> bool:
    """Long thin tiles waste a halo, and the bursts of a transposed transfer."""
    for step in nest.steps:
        moving = [axis for axis, interval in enumerate(step.access) if interval.loop in loops]
        if len(moving) > 1:
            if step.access[moving[-2]].sources:
                return True
            if step.view is not None and step.node is None:
                strides = [abs(step.view.strides[axis]) or UNLIMITED for axis in moving]
                if min(strides) < strides[-1] < UNLIMITED:
                    return True
    return False


@functools.lru_cache(1 << 12)
def _row_splits(
    extents: tuple[int, ...],
    alignments: tuple[int, ...],
    families: tuple[tuple[int, ...], ...],
    smallest: int,
    largest: int,
    square: bool,
    tall: bool,
) -> list[tuple[Split, ...]]:
    """Each choice is a budget of elements, which every tile fills from its innermost axis."""
    widest = max(families, key=lambda family: math.prod(extents[loop] for loop in family))
    total = math.prod(extents[loop] for loop in widest)
    alignment = alignments[widest[-1]] if widest else 1
    budgets = _tile_sizes(total, alignment, min(smallest, largest), 1.3)
    # Whole numbers of the inner axes, which the series may step over.
    budgets += [math.prod(extents[loop] for loop in widest[first:]) for first in range(len(widest))]
    # An image's few channels may be innermost at the other end of a transposed transfer.
    short_first = tuple(
        tuple(sorted(family, key=lambda loop: 1 < extents[loop] <= SHORT_AXIS))
        for family in families
    )
    found: dict[tuple[Split, ...], None] = {}
    for budget in sorted({min(budget, largest) for budget in budgets}, reverse=True):
        for innermost in (UNLIMITED, 1 << math.isqrt(budget).bit_length())[: 1 + square]:
            found[_filled(extents, alignments, families, budget, innermost)] = None
        # A row that does not divide into equal blocks does once it is cut at multiples of them.
        for blocks in (1, 2, 4) if tall else ():
            found[_filled(extents, alignments, families, budget, blocks * alignment)] = None
        if square and short_first != families:
            found[_filled(extents, alignments, short_first, budget, UNLIMITED)] = None
        if any(alignments[loop] > 1 for loop in widest[:-1]) and budget < largest:
            # Whole groups of an outer axis, lest each of a group's tiles compute what they share.
            splits = _filled(extents, alignments, families, budget, UNLIMITED)
            whole_groups = map(_whole_groups, extents, alignments, splits)
            found[tuple(whole_groups)] = None
    return list(zip(*found, strict=True))


def _filled(
    extents: tuple[int, ...],
    alignments: tuple[int, ...],
    families: tuple[tuple[int, ...], ...],
    budget: int,
    innermost: int,
) -> tuple[Split, ...]:
    tiles = list(extents)
    for family in families:
        left = budget
        for loop in reversed(family):
            limit = innermost if loop == family[-1] and len(family) > 1 else UNLIMITED
            tile = min(left, extents[loop], limit)
            tiles[loop] = min(tiles[loop], tile)
            left //= tile
    return tuple(map(even_split, extents, alignments, tiles))


def _whole_groups(extent: int, alignment: int, split: Split) -> Split:
    return (
        even_split(extent, alignment, alignment)
        if split.pieces > 1 and split.alignment < alignment
        else split
    )


def _column_knobs(
    nest: Nest, hardware: Hardware, effort: Effort, column: int, alignments: list[int]
) -> dict[int, Knob]:
    cols = hardware.array.cols
    micro_panels = {
        index: loop
        for index, loop in enumerate(nest.loops)
        if loop.kind is LoopKind.MICRO_PANEL and loop.refines in (column, NO_LOOP)
    }
    extent, alignment = (
        (1, 1) if column == NO_LOOP else (nest.loops[column].interval.high, alignments[column])
    )
    smallest = alignment if effort is Effort.COARSE else _smallest_tile(extent, hardware)
    tiles = _tile_sizes(extent, alignment, smallest, 1.3)
    if effort is Effort.NAIVE:
        tiles = [min(tile, alignment) for tile in tiles]
    has_wide_product = any(loop.refines == NO_LOOP for loop in micro_panels.values())
    settings: dict[tuple[Split, int], None] = {}
    for tile in tiles:
        widths = (
            [UNLIMITED, cols] if micro_panels and 3 * cols <= tile <= 64 * cols else [UNLIMITED]
        )
        if has_wide_product:
            widths = [UNLIMITED, 4 * cols, cols]
            if effort is not Effort.COARSE:
                widths += [ceil_div(cols, 4), 1]
        for width in widths:
            limit = cols if effort is Effort.NAIVE else UNLIMITED
            settings[even_split(extent, alignment, tile), min(width, limit)] = None
    knobs = {column: Knob(COLUMNS, tuple(split for split, _ in settings))}
    for index, loop in micro_panels.items():
        splits = (
            loop.parts_of(width, split if loop.refines == column else Split())
            for split, width in settings
        )
        knobs[index] = Knob(COLUMNS, tuple(splits))
    return knobs


def _depth_knobs(
    nest: Nest, hardware: Hardware, effort: Effort, loops: list[int], alignments: list[int]
) -> dict[int, Knob]:
    if not loops:
        return {}
    extents = [nest.loops[loop].interval.high for loop in loops]
    longest, alignment = max(extents), alignments[loops[0]]
    smallest = alignment if effort is Effort.COARSE else _smallest_tile(longest, hardware)
    chunks = _tile_sizes(longest, alignment, smallest, 1.2 if len(loops) == 1 else 1.5)
    if nest.online:  # it needs keys, values and scores at once, which may just miss the next size
        chunks += [c * 3 // 4 for c in chunks if max(smallest, 2) < c * 3 // 4 < alignment]
    # (the last product's chunk, the others'): one may be held whole while the other streams.
    settings = [(chunk, chunk) for chunk in chunks]
    if effort is Effort.NAIVE:
        settings = [(min(chunk, hardware.array.rows),) * 2 for chunk in chunks]
    elif len(loops) > 1:
        settings += [pair for chunk in chunks for pair in ((chunk, UNLIMITED), (UNLIMITED, chunk))]
    like_last = {loops[0], *(loop for loop in loops if nest.loops[loop].kind is not LoopKind.DEPTH)}
    if nest.online:  # with one chunk it is the plain nest; other passes over the keys move alike
        keys = nest.loops[nest.online.keys].interval.high
        settings = [pair for pair in settings if pair[0] < keys] or settings
        like_last |= {loop for loop, extent in zip(loops, extents, strict=True) if extent == keys}
    found = dict.fromkeys(
        tuple(
            even_split(extent, alignments[loop], last if loop in like_last else others)
            for loop, extent in zip(loops, extents, strict=True)
        )
        for last, others in settings
    )
    return {loop: Knob(DEPTH, s) for loop, s in zip(loops, zip(*found, strict=True), strict=True)}
