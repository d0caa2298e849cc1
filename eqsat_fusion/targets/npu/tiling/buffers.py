"""Which steps share an SRAM buffer. Values whose live ranges do not meet take the same one."""

from __future__ import annotations

import enum
from collections import defaultdict
from dataclasses import dataclass, field

from eqsat_fusion.ir.ops import Kind
from eqsat_fusion.targets.npu.hardware.regions import Side
from eqsat_fusion.targets.npu.tiling.intervals import NO_LOOP
from eqsat_fusion.targets.npu.tiling.nest import Engine, Nest, Step


class Buffering(enum.IntFlag):
    """Which buffers have two copies. They are granted in this order, each kind if it fits."""

    SINGLE = 0
    STREAMS = 1  # those refilled in an innermost loop; the rest are held across inner loops
    OPERANDS = 2  # loaded for an inner loop
    RESULTS = 4  # accumulators and outputs
    CHAINS = 8  # computed for an inner loop


@dataclass(eq=False, slots=True)
class Buffer:
    """A buffer as large as the tile of its first step."""

    steps: list[Step] = field(default_factory=list)
    engines: set[Engine] = field(default_factory=set)
    level: Buffering = Buffering.SINGLE  # its kind, when it is held across inner loops
    side: Side = Side.INPUT

    @property
    def gains_from_a_copy(self) -> bool:
        """Only the vector unit and the array each finish one uOp before they start the next."""
        return len(self.engines) > 1 or Engine.LOAD in self.engines


def needed_early(nest: Nest) -> set[Step]:
    """The steps that must finish before the array, or an inner loop, can go on."""
    has_product = any(step.product for step in nest.steps)
    early: set[Step] = set()
    for step in reversed(nest.steps):
        if step.engine is Engine.LOAD and not has_product:
            early.add(step)
        if step in early or step.own_loops or step.product:
            early.update(step.sources)
    return early


def readers_of(nest: Nest) -> dict[Step, list[Step]]:
    readers: dict[Step, list[Step]] = defaultdict(list)
    for step in nest.steps:
        for source in dict.fromkeys(step.sources):
            readers[source].append(step)
    return readers


def assign_buffers(nest: Nest) -> list[Buffer]:
    readers = readers_of(nest)
    buffers: list[Buffer] = []
    buffer_of: dict[Step, Buffer] = {}
    free: list[Buffer] = []
    for step in nest.steps:
        if step.engine is Engine.STORE or step.is_in_place or step.rescales:
            continue
        if step.depth != NO_LOOP and not step.product:  # it is kept from one chunk to the next
            buffers.append(Buffer([step], {step.engine}))
            continue
        engines = {step.engine, *(reader.engine for reader in readers[step])}
        dying = [s for s in dict.fromkeys(step.sources) if _dies_at(s, step, readers[s])]
        buffer = next((buffer_of[source] for source in dying if _overwrites(step, source)), None)
        if step.sums is not None:
            buffer = buffer_of[step.sums]
        if buffer is None and engines == {Engine.VECTOR}:
            buffer = next((spare for spare in free if _same_tile(spare.steps[0], step)), None)
            free = [spare for spare in free if spare is not buffer]
        if buffer is None:
            buffers.append(buffer := Buffer())
        buffer.steps.append(step)
        buffer.engines |= engines
        buffer_of[step] = buffer
        released = (buffer_of[source] for source in dying)
        free += [spare for spare in released if spare is not buffer and not spare.gains_from_a_copy]
    early = needed_early(nest)
    right_operands = {step.operands[1].step for step in nest.steps if step.product}
    for buffer in buffers:
        first = next((step for step in buffer.steps if step.product), buffer.steps[0])
        if first.product:
            buffer.side = Side.ACCUMULATOR
        elif not right_operands.isdisjoint(buffer.steps):
            buffer.side = Side.WEIGHT
        if first in early:
            buffer.level = Buffering.OPERANDS if first.engine is Engine.LOAD else Buffering.CHAINS
        elif Engine.STORE in buffer.engines or first.engine is Engine.MATRIX:
            buffer.level = Buffering.RESULTS
    return buffers


def _dies_at(source: Step, step: Step, readers: list[Step]) -> bool:
    """Whether `step` is the last to read the tile. A reader in a deeper loop reads it again."""
    return (
        not source.is_in_place
        and (source.depth == NO_LOOP or source.product is not None)
        and readers[-1] is step
        and all(
            reader.loops == source.loops and not reader.own_loops and reader.engine is Engine.VECTOR
            for reader in readers
        )
    )


def _same_tile(a: Step, b: Step) -> bool:
    return a.access == b.access and (a.itemsize, a.dtype.itemsize) == (b.itemsize, b.dtype.itemsize)


def _overwrites(step: Step, source: Step) -> bool:
    assert step.node is not None
    if not step.node.spec.keeps_order and step.node.spec.kind is not Kind.ELEMENTWISE:
        return False
    if any(o.step is source and o.access != source.access for o in step.operands):
        return False
    if step.node.spec.keeps_order:
        return (step.dtype, step.itemsize) == (source.dtype, source.itemsize)
    return _same_tile(step, source)
