"""Draws the README's picture: a small model, its e-graph, and the kernel that is extracted."""

import math
from xml.etree import ElementTree

import numpy as np

import eqsat_fusion as ef
from bench.common import ROOT, arguments
from eqsat_fusion.files import write_text

GAP, HEADING = 36, 50


def model() -> ef.Graph:
    graph = ef.Graph("gelu")
    x = graph.input("x", (512, 256))
    h = (x @ graph.constant("w", np.ones((256, 256), "float32"))).named("h")
    graph.output("y", h * (ef.ops.erf(h / math.sqrt(2)) + 1) * 0.5)
    return graph


def main() -> None:
    arguments(__doc__)
    graph = model()
    result = ef.optimize(graph)
    before, after = result.baseline, result.cost
    panels = (
        (graph.show(), "The model", f"{before.launches} launches, {before.cycles:,} cycles"),
        (result.show_egraph(), "Its e-graph", "equal forms share a box; green is extracted"),
        (result.show(), "The plan", f"{after.launches} launch, {after.cycles:,} cycles"),
    )
    parts, left, bottom = [], GAP // 2, 0
    for view, heading, note in panels:
        svg = view._repr_mimebundle_()["image/svg+xml"]
        root = ElementTree.fromstring(svg)
        width, height = int(root.attrib["width"]), int(root.attrib["height"])
        column = max(width, 7 * len(note))
        parts.append(
            f'<g transform="translate({left + column // 2} 0)" text-anchor="middle">'
            f'<text y="24" font-size="16" font-weight="bold" fill="#1c2128">{heading}</text>'
            f'<text y="42" font-size="12" fill="#4a535d">{note}</text></g>'
            f'<g transform="translate({left + (column - width) // 2} {HEADING})">{svg}</g>'
        )
        left, bottom = left + column + GAP, max(bottom, HEADING + height)
    width = left - GAP // 2
    write_text(
        ROOT / "docs" / "overview.svg",
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{bottom}" '
        f'viewBox="0 0 {width} {bottom}" font-family="sans-serif">'
        f'<rect width="{width}" height="{bottom}" fill="#fff"/>{"".join(parts)}</svg>\n',
    )


if __name__ == "__main__":
    main()
