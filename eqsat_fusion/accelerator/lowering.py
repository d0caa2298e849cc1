"""Unrolls a tiled loop nest into addressed uOps."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from eqsat_fusion.accelerator.overlap import spread_transfers
from eqsat_fusion.accelerator.uops import Chunk, Operation, Remote, Routine, Tile, Uop
from eqsat_fusion.errors import Error
from eqsat_fusion.fusion.nest import Engine, LoopKind, Operand, Step
from eqsat_fusion.fusion.pipeline import Buffering, LoopTree, feeds_a_product, held_level
from eqsat_fusion.fusion.slots import assign_slots
from eqsat_fusion.fusion.spans import NO_LOOP, Access, Span, Split, measure, ranges
from eqsat_fusion.fusion.tiling import Tiling
from eqsat_fusion.hardware import Hardware, rates
from eqsat_fusion.ir.graph import Graph
from eqsat_fusion.ir.strided import Box, box_shape, volume

MAX_ITERATIONS = 5_000_000


def validate_tiling(tiling: Tiling) -> None:
    """Each loop runs once in the order, and its pieces cover its range with none left empty."""
    nest = tiling.nest
    if sorted(tiling.order) != nest.grid or len(tiling.splits) != len(nest.loops):
        raise Error("bad tiling: it must order each loop of the grid once, and split every loop")
    for index, (loop, split) in enumerate(zip(nest.loops, tiling.splits, strict=True)):
        if split.pieces < 1 or split.grain < 1:
            raise Error(f"bad tiling: loop {index} has {split.pieces} pieces of {split.grain}")
        low, high = ranges(loop.span, split)
        if loop.kind is LoopKind.SLIVER:
            outer = Split() if loop.refines == NO_LOOP else tiling.splits[loop.refines]
            complete = (split.outer or Split()) == outer
            complete &= (high - low).sum() == measure(loop.span.sources[0], outer)[0]
        else:
            complete = bool((low < high).all())
        if not complete:
            raise Error(f"bad tiling: {split} does not cover loop {index} of {loop.span.high}")


def lower_kernel(
    graph: Graph,
    tiling: Tiling,
    hardware: Hardware,
    reserved: int = 0,
    on_chip: frozenset[int] = frozenset(),
) -> Routine:
    validate_tiling(tiling)
    unroller = _Unroller(tiling, hardware, reserved)
    uops = unroller.unroll()
    if tiling.buffering is not Buffering.SINGLE:
        uops = spread_transfers(uops, unroller.held)
    ports = tuple(tensor.type for tensor in (*graph.inputs, *(t for _, t in graph.outputs)))
    return Routine(uops, ports, range(len(graph.inputs), len(ports)), on_chip, reserved)


class _Unroller:
    def __init__(self, tiling: Tiling, hardware: Hardware, reserved: int) -> None:
        self.tiling = tiling
        self.nest = nest = tiling.nest
        self.trips = [split.pieces for split in tiling.splits]
        self.tree = LoopTree(nest, tiling.order, self.trips)
        if (iterations := max(self.tree.runs.values())) > MAX_ITERATIONS:
            raise Error(
                f"a kernel takes {iterations:,} tiles, and at most {MAX_ITERATIONS:,} are lowered; "
                "use a smaller input, a larger SRAM, or the predicted cost"
            )
        self.values = {step: index for index, step in enumerate(nest.steps)}
        self.operations = {step: _operation(step) for step in nest.steps}
        self.moving = {s: [loop for loop in s.loops if self.trips[loop] > 1] for s in nest.steps}
        # Values that are transferred outside an innermost loop, and may overlap with one.
        self.held = {i for s, i in self.values.items() if not self.tree.is_streamed(s.loops)}
        self.addresses: dict[Step, Iterator[int]] = {}
        self.first_in_slot: dict[Step, Step] = {}
        self._allocate(hardware, reserved)
        self.piece = [0] * len(nest.loops)
        self.moved_at = [0] * len(nest.loops)
        self.clock = itertools.count(1)
        self.tiles: dict[Step, Tile] = {}
        self.computed_at: dict[Step, int] = {}
        self.uops: list[Uop] = []
        self._ranges: dict[int, list[tuple[int, int]]] = {}

    def _allocate(self, hardware: Hardware, reserved: int) -> None:
        early, top = feeds_a_product(self.nest), reserved
        for slot in assign_slots(self.nest):
            first = slot.steps[0]
            longest = (measure(span, self._split(span))[1] for span in first.access)
            size = math.prod(longest) * rates.itemsize(hardware, first.dtype)
            streamed = self.tree.is_streamed(first.loops)
            level = Buffering.STREAMS if streamed else held_level(slot, early)
            doubled = level is not None and level <= self.tiling.buffering
            copies = 2 if doubled and slot.is_shared_by_engines and self.moving[first] else 1
            self.addresses[first] = itertools.cycle([top + size * i for i in range(copies)])
            self.first_in_slot |= dict.fromkeys(slot.steps[1:], first)
            top += size * copies
        if top > (capacity := hardware.sram.bytes):
            raise Error(f"bad tiling: its buffers take {top:,} bytes of SRAM, of {capacity:,}")

    def _split(self, span: Span) -> Split:
        return Split() if span.loop == NO_LOOP else self.tiling.splits[span.loop]

    def unroll(self) -> list[Uop]:
        for _ in self._iterate(self.tiling.order):
            store = self.nest.steps[-1]
            for source in store.sources:
                self._demand(source)
            self._store(store)
        return self.uops

    def _iterate(self, loops: Sequence[int]) -> Iterator[None]:
        if not loops:
            yield
            return
        loop, refines = loops[0], self.nest.loops[loops[0]].refines
        first = 0 if refines == NO_LOOP else self.piece[refines] * self.trips[loop]
        for piece in range(first, first + self.trips[loop]):
            self.piece[loop] = piece
            self.moved_at[loop] = next(self.clock)
            yield from self._iterate(loops[1:])

    def _box(self, access: Access) -> Box:
        box = []
        for span in access:
            if id(span) not in self._ranges:
                low, high = ranges(span, self._split(span))
                self._ranges[id(span)] = list(zip(low.tolist(), high.tolist(), strict=True))
            box.append(self._ranges[id(span)][0 if span.loop == NO_LOOP else self.piece[span.loop]])
        return tuple(box)

    def _position(self, access: Access) -> tuple[int, ...]:
        return tuple([0 if span.loop == NO_LOOP else self.piece[span.loop] for span in access])

    def _read(self, operand: Operand) -> Tile | np.ndarray:
        box = self._box(operand.access)
        if operand.step is not None:
            return Tile(*self.tiles[operand.step][:-1], box)
        assert operand.tensor.constant is not None
        return np.broadcast_to(operand.tensor.constant.value(), box_shape(box))

    def _demand(self, step: Step) -> None:
        """Bring the step's tile up to date, unless it is still resident."""
        now = max([self.moved_at[loop] for loop in self.moving[step]], default=0)
        if self.computed_at.get(step) == now:
            return
        self.computed_at[step] = now
        held = self._box(step.access)
        tile = None
        for _ in self._iterate(step.own_loops):
            for source in step.sources:
                self._demand(source)
            if tile is None:
                first = self.first_in_slot.get(step)
                address = self.tiles[first].address if first else next(self.addresses[step])
                tile = self.tiles[step] = Tile(self.values[step], step.dtype, address, held, held)
            self._produce(step, tile)
        if step.store is not None:
            self._store(step.store)

    def _produce(self, step: Step, tile: Tile) -> None:
        if step.written is not step.access:
            tile = Tile(*tile[:-1], self._box(step.written))
        if not volume(tile.box):
            return
        position, operands, remote = self._position(step.written), step.operands, None
        if step.view is not None:
            far = self._box(operands[0].access) if operands else tile.box
            operands, remote = operands[1:], Remote(step.port, step.view, far)
        chunk = self._chunk(step)
        if step.engine is Engine.MATRIX:
            position += (chunk.number,)
        sources = tuple(map(self._read, operands))
        operation = self.operations[step]
        self.uops.append(
            Uop(step.engine, position, tile, sources, remote, operation, chunk, step.product)
        )

    def _chunk(self, step: Step) -> Chunk:
        number, of, seen, size = 0, 1, 0, 1
        for loop in step.own_loops:
            if self.nest.loops[loop].kind is not LoopKind.SLIVER:
                span = self.nest.loops[loop].span
                ((low, high),) = self._box((span,))
                number, of = number * self.trips[loop] + self.piece[loop], of * self.trips[loop]
                seen, size = seen * span.high + size * low, size * (high - low)
        return Chunk(number, of, size / (seen + size))

    def _store(self, step: Step) -> None:
        assert step.view is not None
        box = self._box(step.access)
        if volume(box):
            source, remote = self._read(step.operands[0]), Remote(step.port, step.view, box)
            position, activation = self._position(step.access), self.operations[step]
            self.uops.append(Uop(Engine.STORE, position, None, (source,), remote, activation))


def _operation(step: Step) -> Operation | None:
    if step.node is None:
        return None
    shapes = tuple(tensor.type.sizes for tensor in (step.node.output, *step.node.inputs))
    return Operation(step.node.op, step.node.attrs, shapes)
