"""A stage as a scheduled Halide Func.

The tile's loops are a reduction domain, not splits of the Func's variables. That lets the last
tile overlap its neighbour while it still knows its number, by which it finds its packed weights.
"""

from dataclasses import replace
from typing import Any

import halide as hl

from eqsat_fusion.ir.dims import ceil_div
from eqsat_fusion.ir.strided import Strided
from eqsat_fusion.ir.tensor import Tensor
from eqsat_fusion.targets.cpu.codegen.elements import (
    Elements,
    Sources,
    TilePosition,
    clamped,
    confined,
)
from eqsat_fusion.targets.cpu.codegen.products import Product
from eqsat_fusion.targets.cpu.codegen.sums import Accumulator, Level, schedule_tile
from eqsat_fusion.targets.cpu.codegen.values import halide_type, stored_dtype
from eqsat_fusion.targets.cpu.hints import elements
from eqsat_fusion.targets.cpu.rewrite.forms import is_concat, is_mix
from eqsat_fusion.targets.cpu.schedule.splits import AxisSplit
from eqsat_fusion.targets.cpu.schedule.stages import Stage
from eqsat_fusion.targets.cpu.schedule.tiles import PANELS, TILES, RegisterTile

# A smaller share of a Concat, such as its padding, is written by one thread.
SMALLEST_SHARED_PART = 1 / 8


class StageFunc:
    def __init__(
        self, stage: Stage, tile: RegisterTile, sources: Sources, is_root: bool, slides: bool
    ) -> None:
        self.stage, self.tile, self.sources, self.is_root = stage, tile, sources, is_root
        self.slides = slides
        result, anchor = stage.result, stage.anchor
        self.axes = {axis: hl.Var() for axis in reversed(sources.layouts.order(result))}
        self.func = hl.Func()
        pure = list(self.axes.values()) or [hl.Var()]
        self.func[pure] = hl.undef(halide_type(stored_dtype(result.dtype)))
        self.view = Strided.dense([1])
        if order := sources.layouts.order(result):
            self.view = sources.layouts.view(result).transpose(order)
        if order[1:] and self.view.strides[-2] != self.view.shape[-1]:
            self.func.bound_storage(pure[0], sources.sizes(self.view.strides[-2]))
        self._task: Any = None  # the loop over threads
        self._updates = 0
        if anchor is not None and is_concat(anchor):
            start = 0
            for part in anchor.inputs:
                self._add_update(part, start)
                start += part.type.sizes[anchor.attrs["axis"]]
        else:
            self._add_update(result, 0)

    def loop(self, depth: int) -> Any:
        """The innermost of the first `depth` loops; for none, all that one thread does."""
        if depth:
            return self.axes[self.tile.outer[depth - 1]]
        return hl.Var.outermost() if self._task is None else self._task

    def allocate_once(self, member: Any) -> None:
        """For each thread, instead of in the loop where `member` is computed."""
        if self._task is None:
            member.hoist_storage_root()
        else:
            member.hoist_storage(self.func, self._task)

    def _fitted(self, cut: AxisSplit, part: Tensor) -> AxisSplit:
        size = cut.size(part.type.sizes)
        width = self.sources.sizes.lanes(size, cut.width, cut.widening)
        return cut.within(size) if width == cut.width else cut._replace(width=width, runs=1)

    def _add_update(self, part: Tensor, start: int) -> None:
        """Write the elements of `part`: the whole result, or from `start` on a Concat's axis."""
        result, anchor, number = self.stage.result, self.stage.anchor, self.sources.sizes
        columns, rows = (self._fitted(cut, part) for cut in (self.tile.columns, self.tile.rows))
        if number.clamps and any(map(is_mix, self.stage.inlined)):
            rows = rows._replace(runs=1)  # this code is for empty operands, and slow to compile
        tile = replace(self.tile, columns=columns, rows=rows)
        sizes = [*map(number, part.shape)]
        width, height = (number(cut.size(part.type.sizes)) for cut in (columns, rows))
        panels, tiles = columns.pieces(width), rows.pieces(height)
        outer = {loop: self.axes[loop] for loop in tile.axes}

        def indices(point: TilePosition) -> tuple[list[Any], list[Any]]:
            """In the part, and in the result."""
            along = dict(zip(outer, point.outer, strict=True))
            index = [along.get(axis, 0) for axis in range(result.ndim)]
            if columns.axis is not None:
                first = columns.start(width, point.panel, point.vector, hl.min)
                index[columns.axis] = first + point.lane
            row = rows.start(height, point.tile, point.row, hl.min)
            for axis in reversed(rows.axes):
                index[axis] = row if axis == rows.axes[0] else row % sizes[axis]
                row = row / sizes[axis]
            shifted = list(index)
            if start and anchor is not None:
                shifted[anchor.attrs["axis"]] += number(start)
            return index, shifted

        point = TilePosition(
            hl.Var(), hl.Var(), hl.Var(), hl.Var(), hl.Var(), tuple(outer.values())
        )
        values, accumulators = Elements(self.sources, point.variables), {}
        # Halide may start a strided window before the first row, and must not read there.
        safe = tuple(clamped(variable, sizes[axis]) for axis, variable in outer.items())
        inside, index = indices(point._replace(outer=safe) if self.slides else point)
        if anchor is not None and part is not result:
            values.assume(anchor.output, index, values.at(part, inside))
        elif anchor is not None:
            kind = Product if anchor.description.is_sum_of_products else Accumulator
            total = kind(anchor, tile, self.sources, point, index)
            values.assume(anchor.output, index, total.value)
            accumulators = total.funcs
        body = hl.Func()
        body[point.variables] = values.at(result, index).stored(result.dtype)

        inside_out = list(tile.loops)[::-1]
        is_large = elements(part) >= SMALLEST_SHARED_PART * elements(result)
        shared = tile.parallel if self.is_root and is_large else None
        extents = {PANELS: panels, TILES: tiles} | {axis: sizes[axis] for axis in outer}
        # Halide may not reorder a domain's loops, so those that are split are declared as two.
        pieces = {TILES: tile.block} if tile.block and shared != TILES else {}
        if shared is not None:
            tasks = hl.max(number(tile.is_worth_sharing) * hl.Expr(self.sources.threads), 1)
            pieces[shared] = hl.max(ceil_div(extents[shared], tasks), 1)
        tiled, split = [loop for loop in inside_out if loop < 0], [at for at in pieces if at < 0]
        counts = [columns.width, columns.runs, rows.runs]
        counts += [pieces.get(loop, extents[loop]) for loop in tiled]
        counts += [ceil_div(extents[loop], pieces[loop]) for loop in split]
        domain = hl.RDom([(0, count) for count in counts])
        loops = outer | {loop: domain[position] for position, loop in enumerate(tiled, 3)}
        above = {loop: domain[position] for position, loop in enumerate(split, 5)}
        counters = {loop: loops[loop] for loop in tiled}
        for loop, piece in above.items():
            counter = piece * pieces[loop] + loops[loop]
            domain.where(counter < extents[loop])
            counters[loop] = hl.min(counter, extents[loop] - 1)
        step = TilePosition(
            domain[0], domain[1], domain[2], counters[TILES], counters[PANELS], point.outer
        )
        written = indices(step)[1]
        for axis in (*columns.axes, *rows.axes) if number.clamps and self.is_root else ():
            written[axis] = confined(written[axis], number(result.shape[axis]))
        target = self.sources.arguments_of(result, written)
        self.func[[hl.i32(at) for at in target]] = body[[hl.i32(v) for v in step.variables]]

        update = self.func.update(self._updates).allow_race_conditions()
        self._updates += 1
        nest = [loops[loop] for loop in inside_out]
        nest[2:2] = [piece for loop, piece in above.items() if loop != shared]
        if shared is not None:
            self._task = above[shared] if shared < 0 else hl.Var()
            if shared >= 0:
                guarded = hl.TailStrategy.GuardWithIf
                update.split(loops[shared], self._task, loops[shared], pieces[shared], guarded)
            nest.append(self._task)
            update.parallel(self._task)
        update.reorder(*step[:3], *nest)
        schedule_tile(update, columns.width, *step[:3])
        update.never_partition_all()
        for func, level in accumulators.items():
            if level is Level.ROOT:
                func.compute_root()
            elif level is Level.TILE:
                func.compute_at(self.func, loops[inside_out[0]])
            else:
                self.allocate_once(func.compute_at(self.func, loops[PANELS]))
