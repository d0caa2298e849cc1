"""Lowers a plan to a program, under one of the schedules."""

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeAlias

from eqsat_fusion.errors import Error, unknown
from eqsat_fusion.fusion.objective import SPEED, Objective
from eqsat_fusion.fusion.plan import Cost, Kernel, Plan
from eqsat_fusion.ir.graph import Graph
from eqsat_fusion.targets.npu.isa.allocation import allocate_dram
from eqsat_fusion.targets.npu.isa.code import Code, Launch
from eqsat_fusion.targets.npu.isa.table import Routine
from eqsat_fusion.targets.npu.program import Program
from eqsat_fusion.targets.npu.schedule.lowering import lower_kernel
from eqsat_fusion.targets.npu.schedule.resident import keep_resident
from eqsat_fusion.targets.npu.target import Accelerator
from eqsat_fusion.targets.npu.tiling.imposed import imposed_tiling
from eqsat_fusion.targets.npu.tiling.search import Tiling, choose_tiling

SCHEDULES = ("best", "naive", "resident")
Tilings: TypeAlias = Mapping[str, Mapping[str, int]]  # by a kernel's output or one of its layers


def lower(
    plan: Plan,
    target: Accelerator,
    schedule: str = "best",
    objective: Objective = SPEED,
    tilings: Tilings | None = None,
) -> Program:
    """Raises Unschedulable if another target priced the plan, and a kernel has no tiling."""
    if schedule not in SCHEDULES:
        raise unknown("schedule", schedule, SCHEDULES)
    lowerer = _Lowerer(
        target, schedule, objective, _by_kernel(plan, {} if tilings is None else tilings)
    )
    return Program(lowerer.code(plan), target.hardware, schedule)


def _by_kernel(plan: Plan, tilings: Tilings) -> dict[Kernel, Mapping[str, int]]:
    if not isinstance(tilings, Mapping):
        raise Error(
            f'tilings is {tilings!r}; give tile sizes by kernel, as in {{"y": {{"m": 64}}}}'
        )
    kernels = [kernel for kernel in plan.kernels() if kernel.graph is not None]
    found: dict[Kernel, Mapping[str, int]] = {}
    for name, tiles in tilings.items():
        named = [k for k in kernels if name in k.outputs] or [
            k for k in kernels if name in k.origins
        ]
        if not named:
            raise unknown("kernel", name, [kernel.outputs[-1] for kernel in kernels])
        if len(named) > 1:
            outputs = ", ".join(repr(kernel.outputs[-1]) for kernel in named)
            raise Error(f"{name!r} runs in several kernels; name one by its output: {outputs}")
        if named[0] in found:
            raise Error(f"the kernel of {name!r} is given two tilings; leave one out")
        found[named[0]] = tiles
    return found


class _Lowerer:
    def __init__(
        self,
        target: Accelerator,
        schedule: str,
        objective: Objective,
        imposed: Mapping[Kernel, Mapping[str, int]],
    ) -> None:
        self.target, self.hardware = target, target.hardware
        self.schedule, self.objective, self.imposed = schedule, objective, imposed
        self.lowered: dict[Any, tuple[Routine, Cost, dict[str, int]]] = {}

    def code(self, plan: Plan) -> Code:
        steps = tuple(map(self._step, plan.steps))
        code = Code(plan.types, plan.inputs, plan.defaults, plan.constants, steps, plan.outputs)
        code = dataclasses.replace(code, extensions=plan.extensions)
        if self.schedule == "resident":
            code = keep_resident(code, self.hardware, self.objective)
        return dataclasses.replace(code, addresses=allocate_dram(code, self.hardware))

    def _step(self, kernel: Kernel) -> Kernel:
        if (graph := kernel.graph) is None:
            return kernel.with_bodies(map(self.code, kernel.bodies))
        is_imposed = kernel in self.imposed
        if (key := kernel if is_imposed else (graph, kernel.cost)) not in self.lowered:
            try:
                tiling = self._tiling(kernel, graph)
                self.lowered[key] = (
                    lower_kernel(graph, tiling, self.hardware),
                    tiling.cost,
                    tiling.tile_sizes,
                )
            except Error as error:
                subject = "the tiling of" if is_imposed else "the kernel that computes"
                raise Error(f"{subject} {kernel.outputs[-1]!r}: {error}") from None
        routine, cost, tiles = self.lowered[key]
        launch = Launch(**vars(kernel), routine=routine, tiling=tiles, is_imposed=is_imposed)
        return dataclasses.replace(launch, cost=cost)

    def _tiling(self, kernel: Kernel, graph: Graph) -> Tiling:
        if kernel in self.imposed:
            return imposed_tiling(graph, self.hardware, self.imposed[kernel])
        if self.schedule == "naive":
            return choose_tiling(graph, self.hardware, naive=True)
        return self.target.tiling(kernel, self.objective)
