"""How a program and a simulation show in a notebook: text above a figure."""

from __future__ import annotations

import base64
import itertools
from dataclasses import dataclass
from typing import Any

from eqsat_fusion.display import view_of
from eqsat_fusion.explore.axes import new_figure
from eqsat_fusion.explore.plots import roofline, sram, timeline
from eqsat_fusion.explore.view import preformatted
from eqsat_fusion.targets.npu.program import Program
from eqsat_fusion.targets.npu.sim.simulation import Simulation

LISTED_UOPS = 24


@dataclass(frozen=True, repr=False)
class Sheet:
    text: str
    figure: Any

    def _repr_html_(self) -> str:
        return preformatted(self.text) + self.figure.image_tag("Plots of the simulation")

    def _repr_mimebundle_(self, include: Any = None, exclude: Any = None) -> dict[str, str]:
        picture = base64.b64encode(self.figure._repr_png_()).decode()
        return {"text/html": self._repr_html_(), "image/png": picture, "text/plain": self.text}

    def __repr__(self) -> str:
        return self.text


@view_of.register
def program_sheet(program: Program) -> Sheet:
    lines = [repr(program), *map(str, itertools.islice(program, LISTED_UOPS))]
    if len(program) > LISTED_UOPS:
        lines.append(f"… and {len(program) - LISTED_UOPS:,} more")
    return Sheet("\n".join(lines), timeline(program.simulate()))


@view_of.register
def simulation_sheet(simulation: Simulation) -> Sheet:
    figure = new_figure(11, 4.4)
    panels = figure.subplot_mosaic("TR;SR", width_ratios=(2, 1))
    timeline(simulation, panels["T"])
    sram(simulation, panels["S"])
    roofline(simulation, panels["R"])
    return Sheet(str(simulation), figure)
