"""Proves that a routine's uOps use memory soundly, without computing a value.

It follows which tile each buffer holds, and which chunks of a reduction each element has seen.
Engines keep this order wherever two uOps touch the same bytes, so it covers every execution.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from eqsat_fusion.ir.ops import OPS, Kind
from eqsat_fusion.ir.ops.online_softmax import RESCALE, RUNNING_MAXIMUM
from eqsat_fusion.ir.strided import Box, Strided, box_shape, slices, volume, whole
from eqsat_fusion.kernel.bounds import needed_range
from eqsat_fusion.targets.addresses import Extent
from eqsat_fusion.targets.npu.hardware import Hardware
from eqsat_fusion.targets.npu.hardware.regions import Side, regions
from eqsat_fusion.targets.npu.isa.faults import Fault
from eqsat_fusion.targets.npu.isa.running import RunningSoftmax
from eqsat_fusion.targets.npu.isa.table import Routine
from eqsat_fusion.targets.npu.isa.uops import Operation, Remote, Tile, Uop
from eqsat_fusion.targets.npu.tiling.nest import Engine

UNWRITTEN = -1
_Chunk = dict[int, tuple[tuple[int, int], int]]  # for each reduced axis, its range and its size


@dataclass(slots=True)
class _Buffer:
    tile: Tile
    end: int
    owed: Any = UNWRITTEN  # chunks still to come: one number, or an array with one an element
    reduced: dict[Box, list[Box]] = field(default_factory=dict)  # the chunks so far, by result

    def holds(self, tile: Tile) -> bool:
        return self.tile[:-1] == tile[:-1]

    def owes(self, box: Box, chunks: int) -> bool:
        if isinstance(self.owed, int):
            return self.owed == chunks
        return bool((self.owed[slices(box, self.tile.held)] == chunks).all())

    def note(self, box: Box, chunks: int) -> None:
        if box == self.tile.held:
            self.owed = chunks
            return
        if isinstance(self.owed, int):
            self.owed = np.full(box_shape(self.tile.held), self.owed, np.int32)
        self.owed[slices(box, self.tile.held)] = chunks


def verify_routine(routine: Routine, hardware: Hardware) -> dict[int, Extent]:
    """Raises a Fault, or gives the SRAM that it fills for the next kernel, by prefetched port."""
    checker = _Checker(routine, hardware)
    for index, uop in enumerate(routine.uops):
        try:
            checker.check(uop)
        except Fault as fault:
            fault.index = index
            raise
    for port, stored in checker.stored.items():
        if not stored.all():
            missing = f"{stored.size - np.count_nonzero(stored):,} of the {stored.size:,} elements"
            raise Fault(f"{missing} of output {port - routine.outputs.start} are never stored")
    return checker.prefetched()


class _Checker:
    def __init__(self, routine: Routine, hardware: Hardware) -> None:
        self.routine = routine
        self.hardware = hardware
        self.buffers: dict[int, _Buffer] = {}
        self.overwritten: dict[int, Tile] = {}  # the last tile lost at each address
        self.stored = {port: np.zeros(routine.ports[port].size, bool) for port in routine.outputs}
        self.heads = {port: _head_mask(routine, port) for port in routine.heads}
        for port in self.heads.keys() & self.stored.keys():
            self.stored[port] |= self.heads[port]
        self.fetched: dict[int, Tile] = {}
        self.regions = regions(hardware.sram, routine.reserved)
        # The partial sums that were stored, by number; and by port, which each element holds.
        self.spills: list[tuple[Remote, _Buffer]] = []
        self.spill_numbers: dict[int, np.ndarray] = {}
        ops = {uop.operation.op for uop, _ in routine.uops.forms if uop.operation}
        self.running = RunningSoftmax() if RUNNING_MAXIMUM in ops else None

    def check(self, uop: Uop) -> None:
        running = self.running
        for tile in uop.tiles:
            if uop.target is None:
                self._read(tile, uop.chunk.of - 1 - uop.chunk.number)
            else:
                self._read(tile, running.owed(uop, tile) if running else 0)
        if uop.remote is not None:
            self._transfer(uop)
        if uop.target is not None:
            if running and uop.operation and uop.operation.op == RESCALE:
                self._operands(uop, uop.operation, uop.target.box, in_chunks=False)
                running.rescale(uop)
                return
            is_online = running is not None and running.follow(uop, uop.target)
            in_chunks, box = is_online or uop.chunk.of > 1, uop.target.box
            chunk = self._operands(uop, uop.operation, box, in_chunks) if uop.operation else {}
            self._write(uop, uop.target)
            if in_chunks and not is_online:
                self._accumulate(uop, uop.target, chunk)
            if uop.remote is not None and uop.remote.port in self.routine.outputs:
                self._restore(uop.remote, uop.target)

    def prefetched(self) -> dict[int, Extent]:
        for tile in self.fetched.values():
            buffer = self.buffers.get(tile.address)
            if buffer is None or not buffer.holds(tile) or not buffer.owes(tile.held, 0):
                raise Fault(f"the tensor that it prefetches to {tile.address:#06x} is incomplete")
        return {port: Extent(tile.address, tile.end) for port, tile in self.fetched.items()}

    def _read(self, tile: Tile, owed: int) -> None:
        if not volume(tile.box):
            return
        buffer = self.buffers.get(tile.address)
        if not _inside(tile.box, tile.held):
            raise Fault(f"it reads outside its tile at {tile.address:#06x}")
        if self.routine.on_chip.get(tile.value) == tile.address:
            port = self.routine.ports[tile.value]
            is_input = tile.value < self.routine.outputs.start
            if is_input and (port.dtype, port.size) == (tile.dtype, volume(tile.held)):
                return
        if buffer is None or not buffer.holds(tile):
            lost = self.overwritten.get(tile.address)
            if lost is not None and lost[:-1] == tile[:-1]:
                raise Fault(f"its tile at {tile.address:#06x} was overwritten while still live")
            raise Fault(f"it reads {tile.address:#06x} before its tile is written there")
        if not buffer.owes(tile.box, owed):
            raise Fault(f"it reads {tile.address:#06x} before all of its tile is written")

    def _operands(self, uop: Uop, operation: Operation, output: Box, in_chunks: bool) -> _Chunk:
        """Each operand is the part of its tensor that the op's regions ask for."""
        regions = OPS[operation.op].regions(operation.attrs, *operation.shapes)
        boxes = [s.box if isinstance(s, Tile) else None for s in uop.sources]
        if uop.remote is not None:
            boxes.insert(0, uop.remote.box)
        chunk: _Chunk = {}
        matches = _inside(output, whole(operation.shapes[0]))
        operands = zip(regions, operation.shapes[1:], boxes, strict=True)
        for maps, shape, box in operands:
            matches = matches and len(box or shape) == len(shape)
            for region, size, pair in zip(maps, shape, box or (), strict=False):
                if matches and region.axis is not None:
                    matches = pair == needed_range(output[region.axis], region, size)
                elif matches and region.reduced is not None and in_chunks:
                    matches = pair == chunk.setdefault(region.reduced, (pair, size))[0]
                else:
                    matches = matches and pair == (0, size)
        if not matches:
            raise Fault("its operands are not the tiles that its result needs")
        return chunk

    def _accumulate(self, uop: Uop, tile: Tile, chunk: _Chunk) -> None:
        """By its last chunk, a result has taken each element of the reduced axes just once."""
        reduced = self.buffers[tile.address].reduced
        if not uop.chunk.number:
            reduced[tile.box] = []
        seen = reduced.setdefault(tile.box, [])
        seen.append(tuple(pair for pair, _ in chunk.values()))
        if uop.chunk.number == uop.chunk.of - 1:
            sizes = [size for _, size in chunk.values()]
            if not _is_partition(reduced.pop(tile.box), sizes):
                raise Fault("its chunks leave out or repeat a part of the reduced axis")

    def _transfer(self, uop: Uop) -> None:
        assert uop.remote is not None
        (port, view, *_, box), routine = uop.remote, self.routine
        if port not in routine.outputs and uop.engine is Engine.STORE:
            raise Fault("it stores to an input")
        low, high = view.crop(box).bounds() if _inside(box, whole(view.shape)) else (-1, -1)
        if low < 0 or high >= routine.ports[port].size:
            raise Fault("it reaches outside its tensor")
        if port in self.heads:
            in_head = view.crop(box).of(self.heads[port])
            if port not in routine.outputs and not in_head.all():
                raise Fault("it reaches outside its tensor")
            if uop.target is None and in_head.any():
                raise Fault("it stores over the input that its output extends")
        near = uop.target or uop.sources[0]
        is_gather = uop.target is not None and uop.operation is not None
        if isinstance(near, Tile) and not is_gather and near.box != box:
            raise Fault("its two ends are different parts of the tensor")
        if uop.target is None:
            self._store(uop, uop.remote)
        elif port >= routine.outputs.stop:
            dense = Strided.dense(routine.ports[port].sizes)
            if view != dense or uop.target.held != whole(dense.shape):
                raise Fault("it prefetches something other than the whole tensor")
            if self.fetched.setdefault(port, uop.target).address != uop.target.address:
                raise Fault("it prefetches one tensor to two places")

    def _store(self, uop: Uop, remote: Remote) -> None:
        port, part = remote.port, remote.view.crop(remote.box)
        is_partial = uop.chunk.number != uop.chunk.of - 1
        part.of(self.stored[port])[...] = not is_partial
        if is_partial:
            buffer = self.buffers.get(uop.tiles[0].address) if uop.tiles else None
            if (
                buffer is None
                or uop.operation
                or buffer.tile.dtype != self.routine.ports[port].dtype
            ):
                raise Fault("it does not store its partial sums as they are")
            reduced = {box: [*seen] for box, seen in buffer.reduced.items()}
            owed = uop.chunk.of - 1 - uop.chunk.number
            self.spills.append((remote, _Buffer(uop.tiles[0], 0, owed, reduced)))
            if port not in self.spill_numbers:
                self.spill_numbers[port] = np.full(self.stored[port].size, UNWRITTEN, np.int32)
        if port in self.spill_numbers:
            part.of(self.spill_numbers[port])[...] = (
                len(self.spills) - 1 if is_partial else UNWRITTEN
            )

    def _restore(self, remote: Remote, tile: Tile) -> None:
        """A load from an output brings back the partial sums that lie there, or nothing of use."""
        buffer = self.buffers[tile.address]
        buffer.note(tile.box, UNWRITTEN)
        if remote.port in self.spill_numbers and volume(remote.box):
            numbers = remote.view.crop(remote.box).of(self.spill_numbers[remote.port])
            if UNWRITTEN != (number := numbers.min()) == numbers.max():
                place, sums = self.spills[number]
                if place == remote and sums.tile[:3] == tile[:3]:
                    buffer.note(tile.box, sums.owed)
                    buffer.reduced = {box: [*seen] for box, seen in sums.reduced.items()}

    def _write(self, uop: Uop, tile: Tile) -> None:
        start, end = tile.address, tile.end
        region = self.regions[Side.ACCUMULATOR]
        if uop.engine is not Engine.MATRIX:
            within = (each for each in self.regions.values() if each.start <= start < each.end)
            region = next(within, self.regions[Side.INPUT])
        _, low, high = region
        if uop.remote is not None and uop.remote.port >= self.routine.outputs.stop:
            low, high = 0, min(self.routine.reserved, self.regions[Side.INPUT].end)
        if not low <= start <= end <= high:
            raise Fault(f"it writes {start:#06x} to {end:#06x}, outside {low:#06x} to {high:#06x}")
        if not _inside(tile.box, tile.held):
            raise Fault(f"it writes outside its tile at {start:#06x}")
        for source in uop.tiles:
            overlaps = source.address < end and start < source.end
            if overlaps and volume(source.box) and not _works_in_place(uop, source):
                raise Fault(f"it overwrites its own operand at {source.address:#06x}")
        buffer = self.buffers.get(start)
        if buffer is None or not buffer.holds(tile):
            for address, other in list(self.buffers.items()):
                if address < end and start < other.end:
                    self.overwritten[address] = self.buffers.pop(address).tile
            buffer = self.buffers[start] = _Buffer(tile, end)
        number, of, _ = uop.chunk
        if not 0 <= number < of or (number and not buffer.owes(tile.box, of - number)):
            raise Fault(f"it adds chunk {number} at {start:#06x}, which lacks the chunk before")
        buffer.note(tile.box, of - number - 1)


def _head_mask(routine: Routine, port: int) -> np.ndarray:
    mask = np.zeros(routine.ports[port].sizes, bool)
    mask[tuple(map(slice, routine.heads[port]))] = True
    return mask.reshape(-1)


def _inside(box: Box, outer: Box) -> bool:
    if box == outer:
        return True
    return len(box) == len(outer) and all(
        first <= low <= high <= last for (low, high), (first, last) in zip(box, outer, strict=True)
    )


def _is_partition(boxes: list[Box], sizes: list[int]) -> bool:
    """Whether the boxes are the cells of a grid over `sizes`. Empty ones add nothing."""
    cells = [box for box in boxes if volume(box)]
    cuts = [sorted({box[axis] for box in cells}) for axis in range(len(sizes))]
    return len(set(cells)) == len(cells) == math.prod(map(len, cuts)) and all(
        [0, *(high for _, high in ranges)] == [*(low for low, _ in ranges), size]
        for ranges, size in zip(cuts, sizes, strict=True)
    )


def _works_in_place(uop: Uop, source: Tile) -> bool:
    if uop.engine is not Engine.VECTOR or uop.operation is None or uop.target is None:
        return False
    spec = OPS[uop.operation.op]
    by_element = spec.kind is Kind.ELEMENTWISE or spec.keeps_order
    return by_element and source.address == uop.target.address
