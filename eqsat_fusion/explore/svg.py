"""Draws one page of a diagram. All text is set in a monospace font, so its size is known."""

from collections.abc import Iterator, Sequence
from html import escape
from typing import NamedTuple

from eqsat_fusion.explore.diagram import Box, Diagram, Item, printable, shortened
from eqsat_fusion.explore.layout import Edge, Point, Shape, lay_out
from eqsat_fusion.explore.pages import Page

# Pixels. They follow the font sizes in diagram.css.
CHARACTER, LINE = 7.25, 15
CAPTION_CHARACTER, CAPTION_LINE = 6.05, 12
PAD, MARGIN = 5, 10


class Drawing(NamedTuple):
    svg: str
    height: int


def draw(diagram: Diagram, page: Page, style: str = "") -> Drawing:
    boxes = {key: diagram.boxes[key] for key in page.members}
    boxes |= {key: _stub(diagram.boxes[key]) for key in page.beyond}
    # Graphviz breaks cycles and ties by order, so the boxes go in the diagram's own.
    boxes = dict(sorted(boxes.items()))
    place = {key: index for index, key in enumerate(boxes)}
    edges, looks = [], []
    for key, box in boxes.items():
        ports = [(item, port) for item in box.items for port in item.ports]
        for number, (item, port) in enumerate(ports):
            edges.append(Edge(place[port.source], place[key], number))
            looks.append((item.style, item.born))
    for key, reader in page.exits:
        edges.append(Edge(place[key], place[reader], None))
        looks.append(("beyond", diagram.boxes[reader].born))
    layout = lay_out([_shape(box) for box in boxes.values()], edges)

    width, height = round(layout.width + 2 * MARGIN), round(layout.height + 2 * MARGIN)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" class="ef" width="{width}" height="{height}" '
        f'viewBox="{-MARGIN} {-MARGIN} {width} {height}">',
        f"<style>{style}</style>" if style else "",
        f'<rect class="paper" x="{-MARGIN}" y="{-MARGIN}" width="{width}" height="{height}"/>',
    ]
    parts += [
        _edge(curve, *look) for curve, look in zip(layout.curves, looks, strict=True) if curve
    ]
    for (key, box), (x, y) in zip(boxes.items(), layout.corners, strict=True):
        parts.append(
            f'<g class="box {box.style}" data-key="{key}"{_born(diagram.boxes[key].born)} '
            f'transform="translate({x:.0f} {y:.0f})">{"".join(_box(box))}</g>'
        )
    return Drawing("".join([*parts, "</svg>"]), height)


def _stub(box: Box) -> Box:
    return Box((), (shortened(box.caption[0], 22),), box.names, box.details, "beyond")


def _born(step: int) -> str:
    return f' data-born="{step}"' if step else ""


def _width(lines: Sequence[str], character: float) -> int:
    # The full-width scripts start at U+2E80, and take two columns.
    columns = (sum(1 + (c >= "\u2e80") for c in line) for line in lines)
    return round(max(columns, default=0) * character) + 2 * PAD


def _lefts(box: Box) -> tuple[list[int], int]:
    """Where each item starts, and the box's width."""
    lefts, end = [], PAD
    for item in box.items:
        lefts.append(end)
        end += _width(item.lines, CHARACTER) + PAD
    width = max(end, _width(box.caption, CAPTION_CHARACTER))
    return [left + (width - end) // 2 for left in lefts], width


def _item_height(item: Item) -> int:
    return len(item.lines) * LINE + 6


def _shape(box: Box) -> Shape:
    lefts, width = _lefts(box)
    ports = [
        round(left + PAD + port.column * CHARACTER)
        for item, left in zip(box.items, lefts, strict=True)
        for port in item.ports
    ]
    items = max((_item_height(item) + 2 for item in box.items), default=0)
    return Shape(width, items + len(box.caption) * CAPTION_LINE + 2 * PAD - 2, ports)


def _box(box: Box) -> Iterator[str]:
    width, height, _ = _shape(box)
    yield _title(box.details)
    yield f'<rect width="{width}" height="{height}" rx="7"/>'
    for item, left in zip(box.items, _lefts(box)[0], strict=True):
        size = f'width="{_width(item.lines, CHARACTER)}" height="{_item_height(item)}"'
        yield f'<g class="item {item.style}"{_born(item.born)}>{_title(item.details)}'
        yield f'<rect x="{left}" y="{PAD}" {size} rx="4"/>'
        for row, line in enumerate(item.lines, 1):
            yield f'<text x="{left + PAD}" y="{PAD - 1 + row * LINE}">{escape(line)}</text>'
        yield "</g>"
    for row, line in enumerate(box.caption, 1):
        y = height - PAD - 1 - (len(box.caption) - row) * CAPTION_LINE
        yield f'<text x="{width // 2}" y="{y}">{escape(line)}</text>'


def _title(details: str) -> str:
    return f"<title>{escape(printable(details))}</title>" if details else ""


def _edge(curve: list[Point], style: str, born: int) -> str:
    first, *rest = (f"{x:.0f} {y:.0f}" for x, y in curve)
    arrow = "m-3-5l3 5l3-5"
    return f'<path class="{style}"{_born(born)} d="M{first}C{" ".join(rest)}{arrow}"/>'
