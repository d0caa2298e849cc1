"""The result of simulating a program."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from eqsat_fusion.display import Drawable, view_of
from eqsat_fusion.files import PathLike, Sources, require_unread
from eqsat_fusion.targets.npu.hardware import Hardware
from eqsat_fusion.targets.npu.isa.allocation import dram_top
from eqsat_fusion.targets.npu.isa.code import Code, Launch
from eqsat_fusion.targets.npu.isa.hazards import ENGINES
from eqsat_fusion.targets.npu.isa.table import Routine
from eqsat_fusion.targets.npu.sim import reports
from eqsat_fusion.targets.npu.sim.occupancy import sram_occupancy
from eqsat_fusion.targets.npu.sim.timing import Timeline
from eqsat_fusion.targets.npu.sim.trace import Run, write_trace


class Simulation(Drawable):
    """`kernels` holds a report for each launch and host op in order, and `total` their sum."""

    def __init__(
        self,
        code: Code,
        hardware: Hardware,
        schedule: str,
        timelines: Mapping[Routine, Timeline],
        sources: Sources | None = None,
    ) -> None:
        self._sources = sources or {}
        self.hardware = hardware
        self.schedule = schedule
        self.outputs: dict[str, Any] | None = None  # if it was given inputs
        self._runs = [
            Run(report, step, timelines[step.routine]) if isinstance(step, Launch) else Run(report)
            for step, report in reports.step_reports(code, timelines, hardware)
        ]
        self.kernels = tuple(run.report for run in self._runs)
        self.total = reports.total_report([(report, 1) for report in self.kernels])
        self.cycles = self.total.cycles
        self.seconds = self.cycles / (hardware.clock_mhz * 1e6)
        self.dram_bytes = self.total.dram_bytes
        self.launches = self.total.launches
        self.peak_sram_bytes = self.total.peak_sram_bytes
        self.peak_dram_bytes = dram_top(code, hardware)  # beside the constants
        self.utilization = self.total.utilization

    def engine_intervals(self, gap: int = 0) -> dict[str, np.ndarray]:
        """By engine, and for "host", rows of (start, end). Those at most `gap` apart are joined."""
        found: dict[str, list[np.ndarray]] = {engine.value: [] for engine in ENGINES} | {"host": []}
        for report, _, timeline in self._runs:
            if timeline is None:
                found["host"].append(np.array([[report.start, report.start + report.cycles]]))
                continue
            spans = np.stack([timeline.starts, timeline.ends], 1)
            for number, engine in enumerate(ENGINES):
                joined = _joined(spans[timeline.engines == number], gap)
                found[engine.value].append(joined + report.start)
        none = np.empty((0, 2), np.int64)
        return {name: _joined(np.concatenate([none, *parts]), gap) for name, parts in found.items()}

    def sram_occupancy(self) -> tuple[np.ndarray, np.ndarray]:
        """The cycles at which the bytes of live tiles change, and those bytes from then on."""
        known: dict[Timeline, tuple[np.ndarray, np.ndarray]] = {}
        cycles, sizes = [np.zeros(1, np.int64)], [np.zeros(1, np.int64)]
        for report, launch, timeline in self._runs:
            if launch is not None and timeline is not None:
                if timeline not in known:
                    known[timeline] = sram_occupancy(launch.routine, timeline)
                cycles.append(known[timeline][0] + report.start)
                sizes.append(known[timeline][1])
        return np.concatenate(cycles), np.concatenate(sizes)

    def save_trace(self, path: PathLike) -> None:
        """Write a Chrome trace with one track an engine, which Perfetto opens."""
        require_unread(path, self._sources)
        write_trace(path, self._runs, self.hardware)

    def to_dict(self) -> dict[str, Any]:
        """Everything but the outputs, as JSON data."""
        of_one_kernel = ("name", "ops", "origins", "on_host", "start", "tiling")
        total = {k: v for k, v in self.total.to_dict().items() if k not in of_one_kernel}
        return {
            "hardware": self.hardware.name,
            "schedule": self.schedule,
            **total,
            "seconds": self.seconds,
            "area_mm2": self.hardware.area_mm2,
            "peak_dram_bytes": self.peak_dram_bytes,
            "kernels": [report.to_dict() for report in self.kernels],
        }

    def __str__(self) -> str:
        return reports.table(self.kernels, self.total)

    def show(self) -> Any:
        """The table, timeline, SRAM occupancy and roofline, for a notebook."""
        return view_of(self)

    def __repr__(self) -> str:
        figures = f"{self.cycles:,} cycles, {self.dram_bytes:,} DRAM bytes"
        return f"<Simulation on {self.hardware.name}: {self.launches:,} launches, {figures}>"


def _joined(spans: np.ndarray, gap: int) -> np.ndarray:
    if not len(spans):
        return spans
    breaks = spans[1:, 0] - spans[:-1, 1] > gap
    return np.stack([spans[np.r_[True, breaks], 0], spans[np.r_[breaks, True], 1]], 1)
