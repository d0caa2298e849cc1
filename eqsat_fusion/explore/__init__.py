"""Views, plots and reports. Graphviz and matplotlib are imported when something is drawn."""

from eqsat_fusion.explore.egraphs import egraph_view
from eqsat_fusion.explore.graphs import plan_view
from eqsat_fusion.explore.report import write_report
from eqsat_fusion.explore.view import View

__all__ = ["View", "egraph_view", "plan_view", "write_report"]
