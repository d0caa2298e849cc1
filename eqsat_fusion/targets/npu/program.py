"""A program for the accelerator."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from eqsat_fusion.display import Drawable, view_of
from eqsat_fusion.files import PathLike, Sources, is_same_file, require_unread
from eqsat_fusion.targets.npu.hardware import Hardware
from eqsat_fusion.targets.npu.isa.code import Code
from eqsat_fusion.targets.npu.isa.dataflow import verify_code
from eqsat_fusion.targets.npu.isa.table import Routine
from eqsat_fusion.targets.npu.isa.uops import BoundUop
from eqsat_fusion.targets.npu.listing.reader import read_listing
from eqsat_fusion.targets.npu.listing.weights import weights_path
from eqsat_fusion.targets.npu.listing.writer import write_listing
from eqsat_fusion.targets.npu.sim.machine import Machine, sram_for
from eqsat_fusion.targets.npu.sim.simulation import Simulation
from eqsat_fusion.targets.npu.sim.timing import Timeline, time_routine


class Program(Drawable):
    """Addressed uOps, launch by launch. Iterating yields them, and `str(uop)` is its line."""

    def __init__(self, code: Code, hardware: Hardware, schedule: str) -> None:
        self.code = code
        self.hardware = hardware
        self.schedule = schedule
        self.sources: Sources = {}  # what it was made from, which saving must not overwrite
        self._listing: Path | None = None
        self._must_verify = False

    @classmethod
    def load(cls, path: PathLike) -> Program:
        """A listing that `save` wrote. It may have been edited, so `simulate` verifies it first."""
        program = cls(*read_listing(path))
        program._must_verify = True
        listing = program._listing = Path(path).absolute()
        program.sources = {listing: "the listing", weights_path(listing): "the listing's weights"}
        return program

    def save(self, path: PathLike, weights: bool = True) -> None:
        """Write the listing. Large constants, which timing does not need, go to PATH.weights."""
        if self._listing is None or not is_same_file(path, self._listing):
            for file in (path, weights_path(path)) if weights else (path,):
                require_unread(file, self.sources)
        write_listing(path, self.code, self.hardware, self.schedule, weights)

    def __len__(self) -> int:
        return sum(len(launch.routine.uops) for launch in self.code.launches())

    def __iter__(self) -> Iterator[BoundUop]:
        for launch in self.code.launches():
            for uop in launch.routine.uops:
                yield BoundUop(uop, launch.tensors, self.schedule != "naive")

    def show(self) -> Any:
        """The first uOps and the engines' timeline, for a notebook."""
        return view_of(self)

    def __repr__(self) -> str:
        return f"<Program for {self.hardware.name}: {len(self):,} uOps, {self.schedule} schedule>"

    def verify(self) -> None:
        """Raise an Error unless every address is in range, nothing is read before it is written
        or overwritten while it is live, and every element of every output is stored."""
        verify_code(self.code, self.hardware)
        self._must_verify = False

    def simulate(self, inputs: Mapping[str, Any] | None = None) -> Simulation:
        """Time the uOps and, given inputs, execute them."""
        if self._must_verify:
            self.verify()
        code, hardware = self.code, self.hardware
        simulation = Simulation(code, hardware, self.schedule, self._timelines, self.sources)
        if inputs is not None:
            sram = sram_for(code, simulation.peak_sram_bytes)
            simulation.outputs = Machine(code, hardware, sram)(inputs)
        return simulation

    @functools.cached_property
    def _timelines(self) -> dict[Routine, Timeline]:
        routines = dict.fromkeys(launch.routine for launch in self.code.launches())
        return {routine: time_routine(routine, self.hardware) for routine in routines}
