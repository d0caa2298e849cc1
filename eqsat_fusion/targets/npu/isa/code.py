"""A lowered plan: launches of routines, free reshapes and host calls, with their addresses."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import cast

from eqsat_fusion.fusion.plan import Kernel, Plan, Role
from eqsat_fusion.targets.npu.isa.table import Routine


@dataclass(frozen=True, eq=False, kw_only=True)
class Launch(Kernel):
    """A kernel with its uOps. The last of its `inputs` may be prefetched for the next one."""

    routine: Routine = field(repr=False)
    tiling: Mapping[str, int] = field(default_factory=dict)  # tile sizes by loop, outermost first
    is_imposed: bool = False

    @property
    def tensors(self) -> tuple[str, ...]:
        """By port."""
        first = self.routine.outputs.start
        return (*self.inputs[:first], *self.outputs, *self.inputs[first:])


def bodies_of(step: Kernel) -> tuple[Code, ...]:
    """Those of a lowered step are lowered too."""
    return cast(tuple[Code, ...], step.bodies)


@dataclass(frozen=True, eq=False)
class Code(Plan):
    # In DRAM, of each tensor that a launch moves. Constants lie in a read-only region apart.
    addresses: Mapping[str, int] = field(default_factory=dict)

    def launches(self) -> Iterator[Launch]:
        """Those of a body come once, after the call that runs it."""
        return (step for step in self.kernels() if isinstance(step, Launch))

    def own_launches(self) -> list[Launch]:
        """Without those of its bodies, whose tensors are not its own."""
        return [step for step in self.steps if isinstance(step, Launch)]

    def storage(self) -> dict[str, str]:
        """For each tensor, the one that owns its bytes. An extension owns those of its head."""
        owners = {name: name for name in self.types} | self.extensions
        for step in self.steps:
            if step.role is Role.ALIAS:
                owners[step.outputs[0]] = owners[step.inputs[0]]
        return owners

    @functools.cached_property
    def stored_itemsizes(self) -> dict[str, float]:
        """The widest elements that a launch stores to each of its outputs."""
        sizes: dict[str, float] = {}
        for launch in self.own_launches():
            for uop, _ in launch.routine.uops.forms:
                if uop.target is None and uop.remote:
                    name = launch.tensors[uop.remote.port]
                    sizes[name] = max(sizes.get(name, 0), uop.remote.itemsize)
        return sizes

    def live_ranges(self) -> dict[str, tuple[int, int]]:
        """The first and the last step that needs each owner's bytes."""
        owners = self.storage()
        ranges = {owners[name]: (0, 0) for name in self.inputs}
        uses = [(*step.inputs, *step.outputs) for step in self.steps]
        for index, names in enumerate([*uses, [tensor for _, tensor in self.outputs]]):
            for name in names:
                ranges[owners[name]] = (ranges.get(owners[name], (index,))[0], index)
        return ranges
