"""One self-contained HTML file with a result's table, views and plots."""

from html import escape
from typing import Any

from eqsat_fusion.errors import Error
from eqsat_fusion.explore.axes import new_figure
from eqsat_fusion.explore.diagram import shortened
from eqsat_fusion.explore.graphs import model_name
from eqsat_fusion.explore.plots import before_after, growth
from eqsat_fusion.explore.sheets import simulation_sheet
from eqsat_fusion.explore.view import document, preformatted
from eqsat_fusion.files import PathLike, write_text


def write_report(result: Any, path: PathLike, around: Any = None) -> None:
    """`result` is an `ef.Result`."""
    egraph = result.show_egraph(around)
    figure = new_figure(11, 3.2)
    left, right = figure.subplots(1, 2)
    before_after(result, left)
    growth(result, right)
    try:
        simulation = simulation_sheet(result.simulate())._repr_html_()
    except Error as error:
        simulation = preformatted(f"Not simulated: {error}")
    sections = {
        "Before and after": preformatted(str(result)) + figure.image_tag("Costs, and growth"),
        "Kernels": result.show(around).section(),
        "E-graph": egraph.section(),
        "Simulation": simulation,
    }
    title = f"{model_name(result.saturated.graph)} on {shortened(result.hardware.name)}"
    body = "".join(f"<h2>{heading}</h2>\n{html}\n" for heading, html in sections.items())
    write_text(path, document(title, f"<main><h1>{escape(title)}</h1>\n{body}</main>"))
