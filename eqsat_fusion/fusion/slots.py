"""Which steps share an SRAM buffer. Values whose live ranges do not meet take the same one."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

from eqsat_fusion.fusion.nest import Engine, Nest, Step
from eqsat_fusion.ir.ops import Kind


@dataclass(eq=False, slots=True)
class Slot:
    """A buffer as large as the tile of its first step."""

    steps: list[Step] = field(default_factory=list)
    engines: set[Engine] = field(default_factory=set)

    @property
    def is_shared_by_engines(self) -> bool:
        """Only then is a second copy of any use: one engine works in order anyway."""
        return len(self.engines) > 1


def readers_of(nest: Nest) -> dict[Step, list[Step]]:
    readers: dict[Step, list[Step]] = defaultdict(list)
    for step in nest.steps:
        for source in dict.fromkeys(step.sources):
            readers[source].append(step)
    return readers


def assign_slots(nest: Nest) -> list[Slot]:
    readers = readers_of(nest)
    slots: list[Slot] = []
    slot_of: dict[Step, Slot] = {}
    free: list[Slot] = []
    for step in nest.steps:
        if step.engine is Engine.STORE:
            continue
        engines = {step.engine, *(reader.engine for reader in readers[step])}
        dying = [s for s in dict.fromkeys(step.sources) if _dies_at(s, step, readers[s])]
        slot = next((slot_of[source] for source in dying if _overwrites(step, source)), None)
        if slot is None and engines == {Engine.VECTOR}:
            slot = next((spare for spare in free if _same_tile(spare.steps[0], step)), None)
            free = [spare for spare in free if spare is not slot]
        if slot is None:
            slots.append(slot := Slot())
        slot.steps.append(step)
        slot.engines |= engines
        slot_of[step] = slot
        released = (slot_of[source] for source in dying)
        free += [
            spare for spare in released if spare is not slot and not spare.is_shared_by_engines
        ]
    return slots


def _dies_at(source: Step, step: Step, readers: list[Step]) -> bool:
    """Whether `step` is the last to read the tile. A reader in a deeper loop reads it again."""
    return readers[-1] is step and all(
        reader.loops == source.loops and not reader.own_loops and reader.engine is Engine.VECTOR
        for reader in readers
    )


def _same_tile(a: Step, b: Step) -> bool:
    return a.access == b.access and a.dtype.itemsize == b.dtype.itemsize


def _overwrites(step: Step, source: Step) -> bool:
    assert step.node is not None
    if any(o.step is source and o.access != source.access for o in step.operands):
        return False
    if step.node.op == "Reshape":
        return step.dtype == source.dtype
    return step.node.spec.kind is Kind.ELEMENTWISE and _same_tile(step, source)
