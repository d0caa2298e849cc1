"""A fused program, and all that can be done with it."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from eqsat_fusion import explore
from eqsat_fusion.api import summary
from eqsat_fusion.api.collector import no_full_collections
from eqsat_fusion.api.outcome import Outcome
from eqsat_fusion.display import Drawable
from eqsat_fusion.errors import Error
from eqsat_fusion.extract import write_gym
from eqsat_fusion.files import PathLike, require_unread
from eqsat_fusion.fusion.plan import Role
from eqsat_fusion.fusion.run import Executor
from eqsat_fusion.fusion.target import Target, Unschedulable
from eqsat_fusion.ir.arguments import bind_sizes, ordered_inputs
from eqsat_fusion.ir.graph import Graph
from eqsat_fusion.targets.cpu import NativeProgram, checked_threads, compile_plan
from eqsat_fusion.targets.cpu.prices import Processor
from eqsat_fusion.targets.npu.hardware import Hardware
from eqsat_fusion.targets.npu.program import Program
from eqsat_fusion.targets.npu.schedule.schedules import Tilings, lower
from eqsat_fusion.targets.npu.sim.simulation import Simulation
from eqsat_fusion.targets.npu.target import Accelerator
from eqsat_fusion.targets.onnx.export import runtime_graph
from eqsat_fusion.targets.onnx.write.model import to_model
from eqsat_fusion.targets.onnx.write.opsets import Opset
from eqsat_fusion.targets.onnx.write.saving import save_model

log = logging.getLogger("eqsat_fusion")


def target_for(hardware: Hardware) -> Target:
    return Processor(hardware) if hardware.target == "cpu" else Accelerator(hardware)


class Result(Outcome, Drawable):
    """Made by `ef.optimize` and by `Saturated.extract`."""

    _other_size: tuple[dict[str, int], Result] | None = None

    def run(self, inputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """The fused program, in numpy."""
        return Executor(self._sized_for(inputs).plan)(inputs)

    def lower(self, schedule: str = "best", tilings: Tilings | None = None) -> Program:
        """The uOps. `schedule` is "best", "naive" or "resident".

        `tilings` imposes on some kernels the tile sizes and loop order that reports show.
        """
        log.info("lowering %s launches", f"{self.cost.launches:,}")
        request = self._request
        if not isinstance(target := request.target, Accelerator):
            target = Accelerator(self.hardware)
        try:
            program = lower(self.plan, target, schedule, request.objective, tilings)
        except Unschedulable:  # the CPU runs kernels that no scratchpad holds
            request = replace(request, target=target)
            plan = Outcome(self.saturated, self.hardware, request, self._sources).plan
            program = lower(plan, target, schedule, request.objective, tilings)
        program.sources = self._sources
        return program

    def simulate(
        self,
        inputs: Mapping[str, Any] | None = None,
        schedule: str = "best",
        tilings: Tilings | None = None,
    ) -> Simulation:
        """Time the uOps and, given inputs, execute them."""
        program = (self if inputs is None else self._sized_for(inputs)).lower(schedule, tilings)
        log.info("simulating")
        return program.simulate(inputs)

    def to_onnx(self, opset: Opset = None, dialect: str = "standard") -> onnx.ModelProto:
        """The model that a runtime is estimated to run fastest, right at every unbound size."""
        return to_model(self._runtime_graph(opset, dialect), opset, dialect)

    def save_onnx(
        self,
        path: PathLike,
        opset: Opset = None,
        dialect: str = "standard",
        verify: Callable[[Path], None] | None = None,
    ) -> None:
        """`to_onnx` as a file, of any size. If `verify(draft)` raises, nothing is written."""
        graph = self._runtime_graph(opset, dialect)
        log.info("writing %s", path)
        save_model(graph, path, opset, dialect, verify, self._sources)

    def save_egraph(self, path: PathLike) -> None:
        """The candidate kernels and their costs, in extraction-gym's JSON format."""
        require_unread(path, self._sources)
        write_gym(self._searched.problem, path)

    def show(self, around: str | None = None, size: int | None = None) -> explore.View:
        """The table, and the `size` kernels nearest to the tensor or node `around`."""
        return explore.plan_view(self.plan, self.saturated.graph, around, size, str(self))

    def show_egraph(self, around: str | None = None, size: int | None = None) -> explore.View:
        """The e-graph near `around`, with this result's choice highlighted."""
        snapshot = self.saturated.snapshot
        return explore.egraph_view(snapshot, self.chosen, self.hardware.name, around, size)

    def save_report(self, path: PathLike, around: str | None = None) -> None:
        """One self-contained HTML file with the table, the views and the plots."""
        require_unread(path, self._sources)
        log.info("writing %s", path)
        explore.write_report(self, path, around)

    def compile(self, threads: int | None = None) -> NativeProgram:
        """Native code, which takes any size of each unbound dimension."""
        threads = checked_threads(threads)
        program = compile_plan(self.native_plan, threads, self.saturated.settings.math)
        program.sources = self._sources
        on_host = {kernel.ops[-1] for kernel in self.plan.kernels() if kernel.role is Role.HOST}
        if added := [op for op in dict.fromkeys(program.fallbacks) if op not in on_host]:
            log.warning(
                "%s will run in Python, for sizes or ranks that are left open; bind some of %s",
                ", ".join(added),
                ", ".join(self.saturated.nominal_sizes) or "the inputs' shapes",
            )
        return program

    @no_full_collections()
    def _runtime_graph(self, opset: Opset, dialect: str) -> Graph:
        if absence := self.saturated.graph.absence():
            raise Error(absence)
        snapshot = self.saturated.symbolic_snapshot
        started, limit = time.monotonic(), self._request.time_limit
        graph = runtime_graph(snapshot, opset, dialect, limit)
        self._is_export_late = time.monotonic() - started >= limit
        return graph

    def _sized_for(self, inputs: Mapping[str, Any]) -> Result:
        """Kernels have sizes built in, so inputs of other sizes get a plan of their own."""
        saturated = self.saturated
        if not saturated.nominal_sizes:
            return self
        model = saturated.model
        types = model.bound_types(model.sizes(saturated.dims, saturated.shapes), saturated.shapes)
        sizes: dict[str, int] = {}
        given = ordered_inputs(types, model.defaults, inputs)
        for declared, value in zip(types.values(), given, strict=True):
            bind_sizes(declared, value, sizes)
        if sizes.items() <= saturated.nominal_sizes.items():
            return self
        last = self._other_size
        if last is None or last[0] != sizes:
            request = replace(self._request, target=target_for(self.hardware))
            resized = Result(saturated.resized(sizes), self.hardware, request, self._sources)
            last = self._other_size = sizes, resized
        return last[1]

    def __str__(self) -> str:
        return summary.as_text(self)

    __repr__ = __str__
