"""The look that all plots share."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from eqsat_fusion.explore.diagram import shortened

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Okabe and Ito's colours, which colour-blind readers can tell apart.
BLUE, ORANGE, GREEN, PURPLE, RED = "#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00"
GREY = "#9aa4ae"


def new_figure(width: float, height: float) -> Any:
    from eqsat_fusion.explore.figure import Plot

    return Plot(width, height)


def new_axes(width: float = 5.6, height: float = 3.2) -> Axes:
    return new_figure(width, height).subplots()


def literal(name: str) -> str:
    """A user's name as a label: matplotlib reads text between dollar signs as TeX."""
    return shortened(name, 40).replace("$", r"\$")


def labelled(axes: Axes, title: str, x: str, y: str) -> Any:
    axes.set_title(title, loc="left", fontsize=11)
    axes.set(xlabel=x, ylabel=y)
    axes.spines[["top", "right"]].set_visible(False)
    return axes.figure
