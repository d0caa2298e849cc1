"""A lowered plan: launches of routines, free reshapes and host calls, with their addresses."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

from eqsat_fusion.fusion.plan import Cost
from eqsat_fusion.ir.constants import Constant
from eqsat_fusion.ir.graph import Node
from eqsat_fusion.ir.types import TensorType
from eqsat_fusion.targets.npu.isa.table import Routine


@dataclass(frozen=True, eq=False)
class Launch:
    ops: tuple[str, ...]
    origins: tuple[str, ...]
    predicted: Cost
    routine: Routine
    tensors: tuple[str, ...]  # by port

    @property
    def inputs(self) -> tuple[str, ...]:
        ports = self.routine.outputs
        return self.tensors[: ports.start] + self.tensors[ports.stop :]

    @property
    def outputs(self) -> tuple[str, ...]:
        return self.tensors[self.routine.outputs.start : self.routine.outputs.stop]


@dataclass(frozen=True, eq=False)
class Alias:
    """One tensor's storage under another shape."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class HostCall:
    """An op outside the accelerator. Its own cost and its bodies' trips are assumed."""

    ops: tuple[str, ...]
    origins: tuple[str, ...]
    assumed: Cost
    node: Node
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    bodies: tuple[Code, ...] = ()

    @property
    def trips(self) -> tuple[int, ...]:
        return self.node.foreign.trips() if self.node.foreign and self.bodies else ()


Step: TypeAlias = Launch | Alias | HostCall


@dataclass(frozen=True, eq=False)
class Code:
    types: Mapping[str, TensorType]
    inputs: tuple[str, ...]
    defaults: Mapping[str, Constant]
    constants: Mapping[str, Constant]
    steps: tuple[Step, ...]
    outputs: tuple[tuple[str, str], ...]  # (the output's name, the tensor that holds it)
    # In DRAM, of each tensor that a launch moves. Constants lie in a read-only region apart.
    addresses: Mapping[str, int] = field(default_factory=dict)

    def launches(self) -> Iterator[Launch]:
        """Those of a body come once, after the call that runs it."""
        for step in self.steps:
            if isinstance(step, Launch):
                yield step
            elif isinstance(step, HostCall):
                for body in step.bodies:
                    yield from body.launches()

    def storage(self) -> dict[str, str]:
        """For each tensor, the one that owns its bytes."""
        owners = {name: name for name in self.types}
        for step in self.steps:
            if isinstance(step, Alias):
                owners[step.outputs[0]] = owners[step.inputs[0]]
        return owners

    def live_ranges(self) -> dict[str, tuple[int, int]]:
        """The first and the last step that needs each owner's bytes."""
        owners = self.storage()
        ranges = dict.fromkeys(self.inputs, (0, 0))
        uses = [(*step.inputs, *step.outputs) for step in self.steps]
        for index, names in enumerate([*uses, [tensor for _, tensor in self.outputs]]):
            for name in names:
                ranges[owners[name]] = (ranges.get(owners[name], (index,))[0], index)
        return ranges
