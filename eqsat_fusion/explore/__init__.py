"""Views, plots and reports. Graphviz and matplotlib are imported when something is drawn."""

from eqsat_fusion.explore.egraphs import egraph_view
from eqsat_fusion.explore.graphs import graph_view, plan_view
from eqsat_fusion.explore.report import write_report
from eqsat_fusion.explore.sheets import program_sheet, simulation_sheet
from eqsat_fusion.explore.view import View

__all__ = [
    "View",
    "egraph_view",
    "graph_view",
    "plan_view",
    "program_sheet",
    "simulation_sheet",
    "write_report",
]
