"""Keeps tensors in SRAM from one kernel to the next, and prefetches weights, where that pays.

Such tensors lie at the bottom of SRAM, and each kernel is tiled again for the rest. A tensor stays
only if the simulator finds the kernels that it touches cheaper, so this never loses to `best`.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from eqsat_fusion.errors import Error
from eqsat_fusion.fusion.objective import Objective
from eqsat_fusion.fusion.plan import Cost, Role
from eqsat_fusion.fusion.target import Unschedulable
from eqsat_fusion.ir.strided import Strided, whole
from eqsat_fusion.ir.types import TensorType
from eqsat_fusion.targets.addresses import Extent, first_fit
from eqsat_fusion.targets.npu.hardware import Hardware, rates
from eqsat_fusion.targets.npu.hardware.regions import Side, regions
from eqsat_fusion.targets.npu.isa.allocation import tensor_bytes, tensor_itemsize
from eqsat_fusion.targets.npu.isa.code import Code, Launch
from eqsat_fusion.targets.npu.isa.table import Form, Routine, UopTable
from eqsat_fusion.targets.npu.isa.uops import Remote, Tile, Uop
from eqsat_fusion.targets.npu.schedule.lowering import lower_kernel
from eqsat_fusion.targets.npu.schedule.overlap import in_parts, overlapped
from eqsat_fusion.targets.npu.sim.timing import time_routine
from eqsat_fusion.targets.npu.tiling.imposed import imposed_tiling
from eqsat_fusion.targets.npu.tiling.nest import Engine
from eqsat_fusion.targets.npu.tiling.search import search_tilings

# A tensor is tried only if moving it takes this share of the cycles of the kernels that it spans.
WORTH_TRYING = 0.002
MOST_RIVALS = 3  # tried as victims for a tensor that has no room


class _Stay(NamedTuple):
    """A tensor in SRAM during some launches. If prefetched, the first of them loads it."""

    name: str
    steps: tuple[int, ...]
    is_prefetched: bool


class _Prefetch(NamedTuple):
    type: TensorType
    itemsize: float
    address: int


class _Setting(NamedTuple):
    """All that a launch's routine depends on."""

    launch: Launch  # the first of those that share a routine
    reserved: int = 0
    on_chip: tuple[tuple[int, int], ...] = ()  # ports, with their addresses
    prefetched: tuple[_Prefetch, ...] = ()


class _Outcome(NamedTuple):
    routine: Routine
    tiling: Mapping[str, int]
    predicted: Cost
    simulated: tuple[float, int, int]  # the objective's value; for ties, cycles and DRAM bytes


def keep_resident(code: Code, hardware: Hardware, objective: Objective) -> Code:
    search = _Search(code, hardware, objective)
    stays = sorted(_between_kernels(code), key=lambda stay: code.types[stay.name].size)
    refused = [stay for stay in stays if not search.improves(stay)]
    for stay in refused:
        for rival in search.rivals(stay)[:MOST_RIVALS]:
            if search.improves(stay, instead_of=rival):
                break
    # What stays lies in the input buffer, from which weights may not reach the array.
    for stay in () if hardware.sram.weight_share else _prefetches(code):
        search.improves(stay)
    steps = [search.launch(i) if i in search.launches else s for i, s in enumerate(code.steps)]
    return replace(code, steps=tuple(steps))


def _between_kernels(code: Code) -> list[_Stay]:
    """What only launches write and read."""
    owners, ranges = code.storage(), code.live_ranges()
    calls = [step for step in code.steps if step.role is Role.HOST]
    outside = {owners[name] for call in calls for name in call.inputs}
    outside |= {owners[name] for _, name in code.outputs}
    outside |= {each.tensors[port] for each in code.launches() for port in each.routine.heads}
    stays = []
    for step in code.steps:
        for name in step.outputs if isinstance(step, Launch) else ():
            first, last = ranges[name]
            during = dict(enumerate(code.steps[first : last + 1], first))
            # The kernels of a body take the whole SRAM.
            has_body = any(s.bodies for s in during.values())
            if name not in outside and not has_body:
                launches = tuple(i for i, s in during.items() if isinstance(s, Launch))
                stays.append(_Stay(name, launches, is_prefetched=False))
    return stays


def _prefetches(code: Code) -> Iterator[_Stay]:
    owners = code.storage()
    working = [(i, step) for i, step in enumerate(code.steps) if step.role is not Role.ALIAS]
    for (before, previous), (index, step) in itertools.pairwise(working):
        if isinstance(previous, Launch) and isinstance(step, Launch):
            names = dict.fromkeys(owners[name] for name in step.inputs)
            for name in sorted(names, key=lambda name: -code.types[name].size):
                is_given = name in code.constants or name in code.inputs
                if is_given and name not in map(owners.get, previous.inputs):
                    yield _Stay(name, (before, index), is_prefetched=True)


class _Search:
    def __init__(self, code: Code, hardware: Hardware, objective: Objective) -> None:
        self.code = code
        self.hardware = hardware
        self.objective = objective
        self.owners = code.storage()
        self.launches = {i: step for i, step in enumerate(code.steps) if isinstance(step, Launch)}
        self.firsts = {launch.routine: launch for launch in reversed(self.launches.values())}
        self.stays: dict[int, dict[_Stay, Extent]] = {index: {} for index in self.launches}
        self.outcomes: dict[_Setting, _Outcome | None] = {
            _Setting(launch): self._timed(launch, routine, launch.tiling, launch.cost)
            for routine, launch in self.firsts.items()
        }

    def improves(self, stay: _Stay, instead_of: _Stay | None = None) -> bool:
        """Whether the stay makes the program cheaper. Only then is it kept."""
        size = tensor_bytes(self.code, stay.name, self.hardware)
        steps = sorted({*stay.steps, *(instead_of or stay).steps})
        previous, before = {index: self.stays[index] for index in steps}, self._cost(steps)
        others = {i: {s: e for s, e in previous[i].items() if s != instead_of} for i in steps}
        extent = first_fit(size, (taken for i in stay.steps for taken in others[i].values()))
        moving = size / self.hardware.dram.bytes_per_cycle
        if (
            extent.end >= regions(self.hardware.sram)[Side.INPUT].end
            or moving < WORTH_TRYING * before[1]
        ):
            return False
        self.stays |= others | {index: others[index] | {stay: extent} for index in stay.steps}
        if self._cost(steps) < before:
            return True
        self.stays |= previous
        return False

    def rivals(self, stay: _Stay) -> list[_Stay]:
        """The stays that meet it, from the highest in SRAM down."""
        met = {other: extent for i in stay.steps for other, extent in self.stays[i].items()}
        return sorted(met, key=lambda other: -met[other].end)

    def launch(self, index: int) -> Launch:
        launch, outcome = self.launches[index], self._outcome(index)
        assert outcome is not None
        inputs = (*launch.inputs, *self._prefetched(index))
        return replace(
            launch,
            inputs=inputs,
            cost=outcome.predicted,
            routine=outcome.routine,
            tiling=outcome.tiling,
        )

    def _cost(self, steps: Sequence[int]) -> tuple[float, ...]:
        outcomes = []
        for outcome in map(self._outcome, steps):
            if outcome is None:
                return np.inf, np.inf, np.inf
            outcomes.append(outcome.simulated)
        return tuple(map(sum, zip(*outcomes, strict=True)))

    def _prefetched(self, index: int) -> dict[str, int]:
        stays = self.stays[index].items()
        return {s.name: e.start for s, e in stays if s.is_prefetched and s.steps[0] == index}

    def _resident(self, index: int) -> dict[int, int]:
        held = {stay.name: extent.start for stay, extent in self.stays[index].items()}
        owners = [self.owners[name] for name in self.launches[index].tensors]
        return {port: held[name] for port, name in enumerate(owners) if name in held}

    def _outcome(self, index: int) -> _Outcome | None:
        setting = _Setting(
            self.firsts[self.launches[index].routine],
            max((extent.end for extent in self.stays[index].values()), default=0),
            tuple(self._resident(index).items()),
            tuple(
                _Prefetch(
                    self.code.types[name], tensor_itemsize(self.code, name, self.hardware), at
                )
                for name, at in self._prefetched(index).items()
            ),
        )
        if setting not in self.outcomes:
            self.outcomes[setting] = self._lowered(setting)
        return self.outcomes[setting]

    def _lowered(self, setting: _Setting) -> _Outcome | None:
        launch, reserved, on_chip, prefetched = setting
        graph, tradeoffs, ports = (
            launch.graph,
            not self.objective.is_speed,
            frozenset(dict(on_chip)),
        )
        assert graph is not None
        try:
            if launch.is_imposed:
                tiling = imposed_tiling(graph, self.hardware, launch.tiling, reserved, ports)
            else:
                found = search_tilings(
                    graph, self.hardware, tradeoffs, reserved=reserved, on_chip=ports
                )
                tiling = found[self.objective.best(launch, list(found))]
            routine = lower_kernel(graph, tiling, self.hardware, reserved, dict(on_chip))
        except (Unschedulable, Error):
            return None  # too little room is left
        predicted = tiling.cost
        for value, prefetch in enumerate(prefetched, len(tiling.nest.steps)):
            routine = _with_prefetch(routine, prefetch, value)
            size = rates.whole_bytes(prefetch.type.size * prefetch.itemsize)
            energy = rates.energy_pj(self.hardware, sram_bytes=size, dram_bytes=size)
            predicted += Cost(dram_bytes=size, energy_pj=round(energy))
        if prefetched:
            routine = overlapped(routine, self.hardware)
        return self._timed(launch, routine, tiling.tile_sizes, predicted)

    def _timed(
        self, launch: Launch, routine: Routine, tiling: Mapping[str, int], predicted: Cost
    ) -> _Outcome:
        timeline = time_routine(routine, self.hardware)
        cycles, totals = timeline.cycles, timeline.totals
        cost = Cost(1, totals.dram_bytes, cycles, round(totals.energy_pj))
        value = self.objective.of(launch, cost)
        return _Outcome(routine, tiling, predicted, (value, cycles, totals.dram_bytes))


def _with_prefetch(routine: Routine, prefetch: _Prefetch, value: int) -> Routine:
    """The routine with one more port, which it loads whole, after all its own work."""
    tensor_type, itemsize, address = prefetch
    forms, box = routine.uops.forms, whole(tensor_type.sizes)
    remote = Remote(
        len(routine.ports), Strided.dense(tensor_type.sizes), itemsize, rates.Layout.STRIDED, box
    )
    target = Tile(value, tensor_type.dtype, itemsize, address, box, box)
    load = Form(
        Uop(Engine.LOAD, (0,) * len(box), target, (), remote), np.array([len(routine.uops)])
    )
    uops = UopTable([*forms, in_parts(load)])
    return replace(routine, uops=uops, ports=(*routine.ports, tensor_type))
