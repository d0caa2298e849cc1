"""Places boxes and routes edges with Graphviz, which comes inside the pygraphviz wheel.

Graphviz is given sizes and numbers only, so no name from a model is ever read as DOT.
"""

from collections.abc import Sequence
from typing import NamedTuple

Point = tuple[float, float]


class Shape(NamedTuple):
    width: int
    height: int
    ports: list[int]  # along the top edge, from the left, at least 3 apart


class Edge(NamedTuple):
    source: int
    target: int
    port: int | None


class Layout(NamedTuple):
    width: float
    height: float
    corners: list[Point]  # each shape's top left
    curves: list[list[Point]]  # each edge's start, then three points for each cubic segment


def lay_out(shapes: Sequence[Shape], edges: Sequence[Edge]) -> Layout:
    import pygraphviz

    lines = ["digraph { ranksep=0.4; nodesep=0.22; node [shape=plain]; edge [arrowhead=none];"]
    lines += [f"{index} [label=<{_table(shape)}>];" for index, shape in enumerate(shapes)]
    for index, (source, target, port) in enumerate(edges):
        head = "n" if port is None else f"p{port}:n"
        lines.append(f"{source}:s -> {target}:{head} [id={index}];")
    graph = pygraphviz.AGraph(string="\n".join([*lines, "}"]))
    graph.layout("dot")
    _, _, width, height = map(float, graph.graph_attr["bb"].split(","))

    def points(text: str) -> list[Point]:
        pairs = (word.split(",") for word in text.replace("\\\n", "").split())
        return [(float(x), height - float(y)) for x, y in pairs]

    corners = []
    for index, shape in enumerate(shapes):
        ((x, y),) = points(graph.get_node(index).attr["pos"])
        corners.append((x - shape.width / 2, y - shape.height / 2))
    routes = {int(edge.attr["id"]): points(edge.attr["pos"] or "") for edge in graph.edges()}
    graph.close()
    return Layout(width, height, corners, [routes[index] for index in range(len(edges))])


def _table(shape: Shape) -> str:
    """An empty row of cells, with a narrow one at each port."""

    def cell(width: int, port: str = "") -> str:
        return f'<TD{port} WIDTH="{width}" HEIGHT="{shape.height}" FIXEDSIZE="TRUE"></TD>'

    cells, end = [], 0
    for number, x in enumerate(shape.ports):
        cells += [cell(x - 1 - end), cell(2, f' PORT="p{number}"')]
        end = x + 1
    cells.append(cell(shape.width - end))
    return f'<TABLE BORDER="0" CELLSPACING="0" CELLPADDING="0"><TR>{"".join(cells)}</TR></TABLE>'
