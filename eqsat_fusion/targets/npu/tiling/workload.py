"""What each step of a nest holds, moves and computes, for a whole grid of tilings at once.

Every quantity is a number, or an array with one axis for each knob. Bytes are exact.
"""

from __future__ import annotations

import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from eqsat_fusion.ir.dims import ceil_div
from eqsat_fusion.targets.npu.hardware import Hardware, rates, systolic
from eqsat_fusion.targets.npu.tiling.choices import Knob
from eqsat_fusion.targets.npu.tiling.extents import extents_of
from eqsat_fusion.targets.npu.tiling.intervals import NO_LOOP, Access, fixed
from eqsat_fusion.targets.npu.tiling.nest import Banking, Engine, Nest, Step
from eqsat_fusion.targets.npu.tiling.visits import Visits


class Work(NamedTuple):
    """One run of a step, on average."""

    cycles: Any
    dram_bytes: Any = 0


class Workload:
    def __init__(
        self, nest: Nest, knobs: list[Knob], hardware: Hardware, on_chip: frozenset[int]
    ) -> None:
        self.nest = nest
        self.knobs = knobs
        self.hardware = hardware
        self.on_chip = on_chip
        self.has_plain_array = systolic.is_plain(hardware.array)
        self.extents = extents_of(tuple(knobs), hardware)
        self.shape, self.trips = self.extents.shape, self.extents.trips
        self.visits = Visits(nest, knobs, self.trips) if nest.online else None

    def tile_bytes(self, step: Step) -> Any:
        size = self.extents.largest(step.access) * step.itemsize
        return np.ceil(size) if step.itemsize % 1 else size

    def work(self, step: Step) -> list[tuple[frozenset[int], Work]]:
        """Its parts, each done once whenever one of some loops moves. Own loops are summed up."""
        parts = self._work(step)
        if self.visits is None:
            return parts
        scale = self.visits.scale(step)
        return [(loops, Work(cycles * scale, moved * scale)) for loops, (cycles, moved) in parts]

    def energy_pj(self, step: Step) -> Any:
        """What one run of a step takes on chip, apart from its DRAM traffic."""
        energy = self._energy_pj(step)
        return energy if self.visits is None else energy * self.visits.scale(step)

    def _work(self, step: Step) -> list[tuple[frozenset[int], Work]]:
        if step.view is not None:
            return [(step.loops, self._transfer(step))]
        if step.engine is Engine.MATRIX:
            if self.has_plain_array and step is not self.nest.spilled:
                return self._array_work(step)
            return [(step.loops, Work(self._exec_cycles(step)))]
        node = step.node
        assert node is not None
        cycles = rates.vector_cycles(
            self.hardware, node.op, self.extents.mean(step.access) * node.taps
        )
        return [(step.loops, Work(cycles))]

    def _energy_pj(self, step: Step) -> Any:
        hardware, node, mean = self.hardware, step.node, self.extents.mean
        if step.view is not None:
            is_copied = step.port in self.on_chip and not step.is_in_place
            size = 2 * step.itemsize
            return (
                rates.energy_pj(hardware, sram_bytes=mean(step.access) * size) if is_copied else 0
            )
        assert node is not None
        touched = mean(step.written) * step.itemsize
        for operand in step.operands:
            if operand.step is not None:
                touched = touched + mean(operand.access) * operand.step.itemsize
        for loop in {*step.own_loops, step.depth} - {NO_LOOP} if self.visits else step.own_loops:
            touched = touched * self.trips[loop]
        work = mean(step.access) * node.taps
        operands = [operand.step for operand in step.operands if operand.step]
        macs, vector_ops = (work, 0) if step.product else (0, work)
        return rates.energy_pj(hardware, macs, vector_ops, touched, 0, operands)

    def share_spared(self, banking: Banking) -> Any:
        """Of the left operand's loads, those that are spared when the chunks turn back."""
        interval, blocks = self.nest.loops[banking.depth].interval, self.trips[banking.columns]
        first, last = self.extents.outer_pairs(interval)
        return (blocks // 2 * last + (blocks - 1) // 2 * first) / (blocks * interval.high)

    def _transfer(self, step: Step) -> Work:
        assert step.view is not None
        if step.is_in_place:
            return Work(0)
        if step.port in self.on_chip:
            return Work(rates.on_chip_cycles(self.hardware, self.extents.mean(step.access)))
        size: Any = step.itemsize
        if (spilled := self.nest.spilled) and step is self.nest.steps[-1]:
            # All but the last of a tile's stores are of partial sums.
            cycles, amount = self.extents.copy(step.access, step.view.strides, size, step.layout)
            early = self.extents.copy(step.access, step.view.strides, spilled.itemsize, step.layout)
            last = 1 / self.trips[spilled.depth]
            return Work(
                early[0] + (cycles - early[0]) * last, early[1] + (amount - early[1]) * last
            )
        if step.engine is Engine.STORE or step.node is None:
            return Work(*self.extents.copy(step.access, step.view.strides, size, step.layout))
        # A gather fetches a run for each index, along the axes that it does not index.
        axes = zip(step.operands[0].access, step.node.regions[0], strict=True)
        run = tuple(fixed(0, 1) if region.axis is None else interval for interval, region in axes)
        amount = self.extents.mean(step.access) * size
        return Work(
            self.extents.channel_cycles(amount, run, step.view.strides, size, step.layout), amount
        )

    def _exec_cycles(self, step: Step) -> Any:
        """Of one run of a product: the simulator's cycles, over the usual sizes of its EXECs."""
        product, node, extents = step.product, step.node, self.extents
        assert product is not None and node is not None
        window, one = systolic.window_of(node.description, product), fixed(0, 1)
        *lines, width = [step.access[axis] for axis in product.rows] or [one]
        count = extents.mean(step.batch)
        columns = one if product.columns is None else step.written[product.columns]
        if product.group:
            count, columns = (
                count * extents.mean((columns,)) / product.group,
                fixed(0, product.group),
            )
        channels, is_split = fixed(0, product.depth // (window.taps if window else 1)), False
        if step.depth != NO_LOOP:
            channels, is_split = self.nest.loops[step.depth].interval, self.trips[step.depth] > 1
        rate, height = (
            rates.macs_per_cell(self.hardware, step.operand_dtypes),
            extents.mean(tuple(lines)),
        )
        cycles: Any = 0
        for mixed in itertools.product(*map(extents.mixture, (width, channels, columns))):
            sizes, shares = zip(*mixed, strict=True)
            piece = systolic.Piece._make((count, height, *sizes, window, is_split))
            cycles = cycles + systolic.exec_cycles(self.hardware.array, piece, rate) * math.prod(
                shares
            )
        return cycles * math.prod(self.trips[loop] for loop in step.own_loops)

    def _array_work(self, step: Step) -> list[tuple[frozenset[int], Work]]:
        """For a plain array, whose cycles follow from mean sizes. That is several times faster."""
        product = step.product
        assert product is not None
        rows = tuple(step.access[axis] for axis in product.rows)
        folds = self.extents.mean(step.batch) * self._column_folds(step)
        chunks = self.trips[step.own_loops[0]] if step.own_loops else 1
        fill = systolic.fill_cycles(self.hardware.array)
        rate = rates.macs_per_cell(self.hardware, step.operand_dtypes)
        # A tile that has the array to itself stays in it from one uOp to the next.
        is_alone = not any(source.product or source.rescales for source in _upstream(step))
        if rates.holds_outputs(self.hardware):
            folds = folds * self._row_folds(rows)
            if is_alone:
                chunks = np.where(folds <= 1, 1, chunks)
            depth = product.depth if rate == 1 else self._depth_folds(step, rate)
            return [(step.loops, Work(folds * (fill * chunks + depth)))]
        folds = folds * self._depth_folds(step, self.hardware.array.rows * rate)
        weights = step.operands[1].step
        if weights is None or sum(bool(other.product) for other in self.nest.steps) > 1:
            return [(step.loops, Work(folds * (fill + self.extents.mean(rows))))]
        stays = folds <= math.prod(self.trips[loop] for loop in step.own_loops)
        streaming = Work(folds * (fill * (1 - stays) + self.extents.mean(rows)))
        return [(step.loops, streaming), (weights.loops, Work(fill * stays))]

    def _column_folds(self, step: Step) -> Any:
        assert step.product is not None
        if step.product.columns is None:
            return 1
        interval, group = step.written[step.product.columns], step.product.group
        if group:
            return (
                self.extents.mean((interval,)) / group * ceil_div(group, self.hardware.array.cols)
            )
        micro_panels = self.trips[interval.loop] if interval.loop in step.own_loops else 1
        return self.extents.mean((interval,), self.hardware.array.cols) * micro_panels

    def _row_folds(self, rows: Access) -> Any:
        height = self.hardware.array.rows
        moving = [interval for interval in rows if interval.high - interval.low > 1]
        if len(moving) < 2:
            return self.extents.mean(tuple(moving), height)
        # Several axes flatten into the rows. Take each to have the two lengths around its mean.
        options = []
        for interval in moving:
            mean = self.extents.mean((interval,))
            options.append([(mean // 1, 1 - mean % 1), (mean // 1 + 1, mean % 1)])
        return sum(
            ceil_div(math.prod(length for length, _ in lengths), height)
            * math.prod(share for _, share in lengths)
            for lengths in itertools.product(*options)
        )

    def _depth_folds(self, step: Step, height: float) -> Any:
        """Over all chunks, if `height` terms of the sum are taken at a time."""
        assert step.product is not None
        if not step.own_loops:
            return ceil_div(step.product.depth, height)
        interval = self.nest.loops[step.own_loops[0]].interval
        taps = step.product.depth // interval.high
        if taps == 1 and height % 1 == 0:
            return self.extents.lengths(interval, int(height)).total
        return (
            ceil_div(self.extents.mean((interval,)) * taps, height)
            * self.extents.lengths(interval).pieces
        )


def _upstream(step: Step) -> set[Step]:
    """The steps that run inside its own loops."""
    found: set[Step] = set()
    pending = list(step.sources)
    while pending:
        source = pending.pop()
        if source not in found and not source.loops.isdisjoint(step.own_loops):
            found.add(source)
            pending += source.sources
    return found
