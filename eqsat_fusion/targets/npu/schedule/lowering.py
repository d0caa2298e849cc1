"""Unrolls a tiled loop nest into addressed uOps."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from eqsat_fusion.errors import Error
from eqsat_fusion.fusion.extensions import extending, storage_sizes
from eqsat_fusion.ir.dims import ceil_div
from eqsat_fusion.ir.graph import Graph
from eqsat_fusion.ir.strided import Box, volume
from eqsat_fusion.ir.types import TensorType
from eqsat_fusion.targets.npu.hardware import Hardware, rates
from eqsat_fusion.targets.npu.hardware.regions import regions
from eqsat_fusion.targets.npu.isa.table import Form, Routine, UopTable
from eqsat_fusion.targets.npu.isa.uops import Chunk, Operation, Remote, Tile, Uop
from eqsat_fusion.targets.npu.schedule.overlap import in_parts, overlapped
from eqsat_fusion.targets.npu.schedule.sequence import sequence
from eqsat_fusion.targets.npu.tiling.bands import kept_chunks
from eqsat_fusion.targets.npu.tiling.buffers import Buffering, assign_buffers, needed_early
from eqsat_fusion.targets.npu.tiling.intervals import (
    NO_LOOP,
    Access,
    Interval,
    Split,
    ranges,
)
from eqsat_fusion.targets.npu.tiling.loops import LoopTree
from eqsat_fusion.targets.npu.tiling.nest import Banking, Engine, LoopKind, Operand, Step
from eqsat_fusion.targets.npu.tiling.search import Tiling

MAX_UOPS = 12_000_000  # of one kernel; about 4 GB


def validate_tiling(tiling: Tiling) -> None:
    """Each loop runs once in the order, and its pieces cover its range with none left empty."""
    nest = tiling.nest
    if sorted(tiling.order) != nest.grid or len(tiling.splits) != len(nest.loops):
        raise Error("bad tiling: it must order each loop of the grid once, and split every loop")
    for index, (loop, split) in enumerate(zip(nest.loops, tiling.splits, strict=True)):
        if split.pieces < 1 or split.alignment < 1:
            raise Error(f"bad tiling: loop {index} has {split.pieces} pieces of {split.alignment}")
        if loop.cuts_tiles:
            outer = Split() if loop.refines == NO_LOOP else tiling.splits[loop.refines]
            complete = (split.outer or Split()) == outer
            complete &= split.pieces * split.alignment >= loop.longest_tile(outer)
        else:
            complete = split.pieces <= ceil_div(loop.interval.high, split.alignment)
        if not complete:
            raise Error(f"bad tiling: {split} does not cover loop {index} of {loop.interval.high}")


def lower_kernel(
    graph: Graph,
    tiling: Tiling,
    hardware: Hardware,
    reserved: int = 0,
    on_chip: Mapping[int, int] | None = None,
) -> Routine:
    """`on_chip` gives the SRAM address of each port that the tiling takes to be there."""
    validate_tiling(tiling)
    steps = tiling.nest.steps
    trips = [split.pieces for split in tiling.splits]
    tree = LoopTree(tiling.nest, tiling.order, trips, tiling.kept)
    count = round(sum(tree.count(step.loops.union(step.own_loops)) for step in steps))
    if count > MAX_UOPS:
        raise Error(
            f"it takes {count:,} uOps, and at most {MAX_UOPS:,} are lowered for one kernel; "
            "use a smaller input, a larger SRAM, or the predicted cost"
        )
    rows = sequence(tiling)
    banking = tiling.nest.banking
    turns = (
        banking
        if banking and tree.turns_back(banking, Buffering.OPERANDS in tiling.buffering)
        else None
    )
    numbers = rows[:, -1].astype(np.min_scalar_type(len(steps)))  # narrow ones sort in one pass
    ends = np.bincount(numbers, minlength=len(steps)).cumsum()
    places = np.split(np.argsort(numbers, kind="stable"), ends[:-1])
    runs = [_Runs(tiling, step, rows, own, turns) for step, own in zip(steps, places, strict=True)]
    buffers = _allocate(tiling, tree, runs, hardware, reserved)
    on_chip = on_chip or {}
    for step in steps:
        if step.is_in_place:
            buffers[step] = _Buffer(step.port, on_chip[step.port], 0, 1, rows[:0, 0])
        elif step.rescales:
            buffers[step] = buffers[step.rescales]
    forms = []
    may_cut = not (tiling.is_naive or rates.pays_for_runs(hardware) or any(s.sums for s in steps))
    early, busiest = needed_early(tiling.nest), round(max(tree.runs.values()))
    for entry in runs:
        if not entry.step.is_in_place:
            form = entry.form(buffers)
            if may_cut and _moves_beside_a_stream(entry.step, tree, buffers, early):
                form = in_parts(form, busiest // len(entry.places))
            if tiling.nest.spilled and entry.step is steps[-1]:
                forms += entry.spilling(form, tiling.nest.spilled)
            else:
                forms.append(form)
    ports, heads = _ports(graph)
    outputs = range(len(graph.inputs), len(ports))
    routine = Routine(UopTable(forms), ports, outputs, on_chip, reserved, heads)
    return routine if tiling.is_naive else overlapped(routine, hardware)


def _ports(graph: Graph) -> tuple[tuple[TensorType, ...], dict[int, tuple[int, ...]]]:
    """A routine's `ports` and `heads`."""
    ports = [TensorType(storage_sizes(x), x.dtype) for x in graph.inputs]
    heads = {port: x.type.sizes for port, x in enumerate(graph.inputs) if x.type != ports[port]}
    for index, (_, tensor) in enumerate(graph.outputs):
        if concat := extending(graph, index):
            heads[len(ports)] = concat.inputs[0].type.sizes
        ports.append(tensor.type)
    return tuple(ports), heads


def _moves_beside_a_stream(
    step: Step, tree: LoopTree, buffers: dict[Step, _Buffer], early: set[Step]
) -> bool:
    """Whether it is a transfer outside the innermost loops that need not hold them up."""
    if step.view is None or tree.is_streamed(step.loops):
        return False
    if step.engine is Engine.STORE:
        return any(buffers[source].copies > 1 for source in step.sources)
    is_chained = any(other.engine is Engine.MATRIX for other in early)
    return not step.operands and (buffers[step].copies > 1 or step not in early or is_chained)


class _Buffer(NamedTuple):
    """Where a step's tiles go. With two copies, each new tile of the buffer takes the other."""

    value: int
    address: int
    size: int
    copies: int
    refills: np.ndarray  # the places at which a new tile begins

    def addresses(self, places: np.ndarray) -> Any:
        if self.copies == 1:
            return self.address
        return self.address + (self.refills.searchsorted(places, "right") - 1) % 2 * self.size


def _allocate(
    tiling: Tiling, tree: LoopTree, runs: list[_Runs], hardware: Hardware, reserved: int
) -> dict[Step, _Buffer]:
    region_of = regions(hardware.sram, reserved)
    tops = {region: region.start for region in region_of.values()}
    buffers: dict[Step, _Buffer] = {}
    numbers = {entry.step: number for number, entry in enumerate(runs)}
    for buffer in assign_buffers(tiling.nest):
        first = buffer.steps[0]
        ends = (ranges(interval, tiling.split(interval)) for interval in first.access)
        longest = (int((high - low).max()) for low, high in ends)
        size = rates.whole_bytes(math.prod(longest) * first.itemsize)
        level = Buffering.STREAMS if tree.is_streamed(first.loops) else buffer.level
        doubled = bool(level & tiling.buffering) and buffer.gains_from_a_copy
        refills = runs[numbers[first]].refills()
        copies = 2 if doubled and len(refills) > 1 else 1
        region = region_of[buffer.side]
        for step in buffer.steps:
            buffers[step] = _Buffer(numbers[step], tops[region], size, copies, refills)
            if step.sums is not None:  # what it loads is the product's own tile
                buffers[step.sums] = buffers[step]
        tops[region] += size * copies
    for (name, start, end), top in tops.items():
        if top > end:
            taken = f"{top - start:,} bytes of {name}, of {end - start:,}"
            raise Error(f"bad tiling: its buffers take {taken}")
    return buffers


class _Runs:
    """All the runs of one step. Its numbers are columns, with an entry for each."""

    def __init__(
        self,
        tiling: Tiling,
        step: Step,
        rows: np.ndarray,
        places: np.ndarray,
        turns: Banking | None,
    ) -> None:
        self.tiling = tiling
        self.turns = turns  # a banking whose chunks turn back
        self.step = step
        self.places = places
        self.iterations = rows[self.places]
        self._trips: list[Any] = [split.pieces for split in tiling.splits]
        self._pieces: dict[int, Any] = {NO_LOOP: 0}
        self._ranges: dict[Interval, tuple[Any, Any]] = {}
        if band := tiling.nest.band:
            first, counts = kept_chunks(band, tiling.split(band.rows), tiling.split(band.keys))
            tile, keys = self._piece(band.rows.loop), band.keys.loop
            self._pieces[keys] = first[tile] + self._iteration(keys)
            self._trips[keys] = counts[tile] if np.ndim(tile) else int(counts[0])

    def refills(self) -> np.ndarray:
        """The places at which a tile begins that is neither empty nor the same as the last."""
        is_new = ~self.iterations[:, self.step.own_loops].any(axis=1)
        if self.turns and self.step is self.turns.held:
            is_new &= ~self._is_after_a_turn(1)
        return self.places[is_new & (volume(self._box(self.step.access)) > 0)]

    def _is_after_a_turn(self, chunks: int) -> np.ndarray:
        assert self.turns is not None
        block, chunk = self.iterations[:, [self.turns.columns, self.turns.depth]].T
        return (block > 0) & (chunk < chunks)

    def form(self, buffers: dict[Step, _Buffer]) -> Form:
        step, operands = self.step, self.step.operands
        written = step.access if step.engine is Engine.STORE else step.written
        box, remote, target, chunk = self._box(written), None, None, self._chunk()
        if step.engine is not Engine.STORE:
            target = self._tile(step, written, buffers)
        if step.view is not None:
            remote = Remote(step.port, step.view, step.itemsize, step.layout, box)
            if step.engine is Engine.LOAD and operands:  # a gather
                remote, operands = remote._replace(box=self._box(operands[0].access)), operands[1:]
        position = tuple(self._piece(interval.loop) for interval in written)
        if step.engine is Engine.MATRIX:
            position += (chunk.number,)
        sources = tuple(self._read(operand, buffers) for operand in operands)
        operation = _operation(step)
        uop = Uop(step.engine, position, target, sources, remote, operation, chunk, step.product)
        form = Form(uop, self.places)
        sizes = form.column(volume(box))
        if self.turns and step is self.turns.held:
            sizes = sizes * ~self._is_after_a_turn(2)
        if step.rescales:
            sizes = sizes * (self._iteration(step.rescales.depth) > 0)
        return form if sizes.all() else form.select(np.flatnonzero(sizes))

    def spilling(self, store: Form, product: Step) -> list[Form]:
        """The output's stores: those of partial sums, and the last of each tile."""
        uop, chunks = store.columns, self.tiling.splits[product.depth].pieces
        assert uop.remote is not None
        number = self._iteration(product.depth)
        remote = uop.remote._replace(itemsize=product.itemsize)
        partial = Form(
            uop._replace(remote=remote, operation=None, chunk=Chunk(number, chunks)), store.places
        )
        is_last = number == chunks - 1
        return [partial.select(np.flatnonzero(~is_last)), store.select(np.flatnonzero(is_last))]

    def _iteration(self, loop: int) -> Any:
        is_split = self.tiling.splits[loop].pieces > 1
        return self.iterations[:, loop].astype(np.int64) if is_split else 0

    def _piece(self, loop: int) -> Any:
        """A micro-panel loop numbers its pieces on through those of the loop that it refines."""
        if loop not in self._pieces:
            trips, outer = self.tiling.splits[loop].pieces, self.tiling.nest.loops[loop].refines
            own = self._iteration(loop)
            if self.turns and loop == self.turns.depth:
                own = np.where(self._iteration(self.turns.columns) % 2, trips - 1 - own, own)
            self._pieces[loop] = self._piece(outer) * trips + own
        return self._pieces[loop]

    def _box(self, access: Access) -> Box:
        for interval in access:
            if interval not in self._ranges:
                low, high = ranges(interval, self.tiling.split(interval))
                piece = self._piece(interval.loop)
                ends = low[piece], high[piece]
                self._ranges[interval] = ends if np.ndim(piece) else (int(ends[0]), int(ends[1]))
        return tuple(self._ranges[interval] for interval in access)

    def _tile(self, step: Step, access: Access, buffers: dict[Step, _Buffer]) -> Tile:
        value, address = buffers[step].value, buffers[step].addresses(self.places)
        held, box = self._box(step.access), self._box(access)
        if (banking := self.tiling.nest.banking) and step is banking.step:
            # Each micro-panel is a tile of its own, which lies after the micro-panels before it.
            before = [
                (low, part[0] if interval != whole else high)
                for (low, high), part, interval, whole in zip(
                    held, box, access, step.access, strict=True
                )
            ]
            address, held = address + volume(tuple(before)) * int(step.itemsize), box
        return Tile(value, step.dtype, step.itemsize, address, held, box)

    def _read(self, operand: Operand, buffers: dict[Step, _Buffer]) -> Tile | np.ndarray:
        if operand.step is not None:
            return self._tile(operand.step, operand.access, buffers)
        assert operand.tensor.constant is not None
        return operand.tensor.constant.value()

    def _chunk(self) -> Chunk:
        number, of, seen, size = 0, 1, 0, 1
        outer = {self.step.depth} - {NO_LOOP, *self.step.own_loops}
        for index in (*outer, *self.step.own_loops):
            loop, trips = self.tiling.nest.loops[index], self._trips[index]
            if loop.kind is not LoopKind.MICRO_PANEL:
                ((low, high),) = self._box((loop.interval,))
                number, of = number * trips + self._iteration(index), of * trips
                seen, size = seen * loop.interval.high + size * low, size * (high - low)
        return Chunk(number, of, size / (seen + size))


def _operation(step: Step) -> Operation | None:
    if step.node is None:
        return None
    shapes = tuple(tensor.type.sizes for tensor in (step.node.output, *step.node.inputs))
    return Operation(step.node.op, step.node.attrs, shapes)
