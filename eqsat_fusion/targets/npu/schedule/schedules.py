"""Lowers a plan to a program, under one of the schedules."""

import dataclasses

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
from eqsat_fusion.targets.npu.tiling.search import choose_tiling

SCHEDULES = ("best", "naive", "resident")


def lower(
    plan: Plan, target: Accelerator, schedule: str = "best", objective: Objective = SPEED
) -> Program:
    """Raises Unschedulable if another target priced the plan, and a kernel has no tiling."""
    if schedule not in SCHEDULES:
        raise unknown("schedule", schedule, SCHEDULES)
    return Program(_Lowerer(target, schedule, objective).code(plan), target.hardware, schedule)


class _Lowerer:
    def __init__(self, target: Accelerator, schedule: str, objective: Objective) -> None:
        self.target, self.hardware = target, target.hardware
        self.schedule, self.objective = schedule, objective
        self.routines: dict[tuple[Graph, Cost], tuple[Routine, Cost]] = {}

    def code(self, plan: Plan) -> Code:
        steps = tuple(map(self._step, plan.steps))
        code = Code(plan.types, plan.inputs, plan.defaults, plan.constants, steps, plan.outputs)
        if self.schedule == "resident":
            code = keep_resident(code, self.hardware, self.objective)
        return dataclasses.replace(code, addresses=allocate_dram(code, self.hardware))

    def _step(self, kernel: Kernel) -> Kernel:
        if (graph := kernel.graph) is None:
            return kernel.with_bodies(map(self.code, kernel.bodies))
        if (key := (graph, kernel.cost)) not in self.routines:
            if self.schedule == "naive":
                tiling = choose_tiling(graph, self.hardware, naive=True)
            else:
                tiling = self.target.tiling(kernel, self.objective)
            try:
                self.routines[key] = lower_kernel(graph, tiling, self.hardware), tiling.cost
            except Error as error:
                raise Error(f"the kernel that computes {kernel.outputs[-1]!r}: {error}") from None
        routine, cost = self.routines[key]
        return dataclasses.replace(Launch(**vars(kernel), routine=routine), cost=cost)
