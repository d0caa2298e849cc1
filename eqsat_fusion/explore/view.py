"""A diagram as a page for a browser, an output for a notebook, or a plain picture."""

import json
from html import escape
from pathlib import Path
from typing import Any

from eqsat_fusion.errors import Error
from eqsat_fusion.explore.diagram import Diagram, printable
from eqsat_fusion.explore.pages import Page, paginate
from eqsat_fusion.explore.svg import draw
from eqsat_fusion.files import PathLike, write_text

DEFAULT_SIZE, MAX_SIZE = 40, 300  # boxes a page; layout time grows faster than this does
NOTEBOOK_PAGES, FILE_PAGES = 8, 150
# A page can fetch nothing, whatever is in it.
POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'unsafe-inline'"


class View:
    """Draws itself in a notebook. `save` writes it as .html or .svg."""

    def __init__(
        self, diagram: Diagram, around: Any = None, size: int | None = None, text: str = ""
    ) -> None:
        size = DEFAULT_SIZE if size is None else size
        if not isinstance(size, int) or not 1 <= size <= MAX_SIZE:
            raise Error(f"size is {size!r}; give the boxes to draw at once, 1 to {MAX_SIZE}")
        name = getattr(around, "name", around)
        self._centre = diagram.start if name is None else diagram.find(name)
        self._is_marked = name is not None
        self._diagram, self._size, self._text = diagram, size, text

    def save(self, path: PathLike) -> None:
        suffix = Path(path).suffix.lower()
        if suffix not in (".html", ".svg"):
            raise Error(f"{path}: a view is saved as .html or .svg; use one of these endings")
        page = self._picture() if suffix == ".svg" else self._document(FILE_PAGES)
        write_text(path, page)

    def section(self) -> str:
        """The viewer, as one part of the body of a `document`."""
        return f'<div style="height: {self._height()}px">{self._viewer(FILE_PAGES)}</div>'

    def _viewer(self, page_limit: int) -> str:
        diagram, pages = self._diagram, self._pages(page_limit)
        if not pages:
            return f"<p>{_text(diagram.title)}: there is nothing to draw.</p>"
        # A box's home is the page that has it nearest to its centre.
        places = sorted(
            (rank, number, key)
            for number, page in enumerate(pages)
            for rank, key in enumerate(page.members)
        )
        homes = {key: number for _, number, key in reversed(places)}
        boxes = {key: diagram.boxes[key] for key in homes}
        data = {
            "steps": diagram.steps,
            "names": {
                key: [*box.names, *(line for item in box.items for line in item.lines)]
                for key, box in boxes.items()
            },
            "homes": homes,
            "centre": self._centre,
            "isMarked": self._is_marked,
            "isWhole": len(homes) == len(diagram.boxes),
        }
        note = "Drag to pan, scroll to zoom, click for details."
        if len(pages[0].members) < len(diagram.boxes):
            note = (
                f"{len(pages[0].members)} {diagram.noun} at a time; search or a dashed box "
                f"leads to {len(homes):,} of {len(diagram.boxes):,}."
            )
        return _VIEWER.format(
            title=_text(diagram.title),
            steps=_STEPS.format(last=len(diagram.steps) - 1) if diagram.steps else "",
            legend="".join(_KEY.format(*map(escape, entry)) for entry in diagram.legend.items()),
            note=note,
            data=json.dumps(data).replace("<", "\\u003c"),
            pages="".join(f"<template>{draw(diagram, page).svg}</template>" for page in pages),
        )

    def _pages(self, limit: int) -> list[Page]:
        if self._centre is None:
            return []
        return paginate(self._diagram, self._centre, self._size, limit)

    def _picture(self) -> str:
        (page,) = self._pages(1) or [Page([], [], [])]
        return draw(self._diagram, page, _asset("diagram.css")).svg

    def _height(self) -> int:
        """In pixels, with the bars: small diagrams get small frames."""
        drawn = sum(draw(self._diagram, page).height for page in self._pages(1))
        return min(drawn + 20, 560) + (180 if self._diagram.steps else 90)

    def _document(self, page_limit: int) -> str:
        return document(self._diagram.title, self._viewer(page_limit))

    def _repr_html_(self) -> str:
        # A frame keeps the notebook's styles and scripts apart from ours, in every front end.
        frame = (
            f'<iframe sandbox="allow-scripts" title="{_text(self._diagram.title)}" '
            f'style="width: 100%; height: {self._height()}px; border: none" '
            f'srcdoc="{escape(self._document(NOTEBOOK_PAGES))}"></iframe>'
        )
        return preformatted(self._text) + frame

    def _repr_mimebundle_(self, include: Any = None, exclude: Any = None) -> dict[str, str]:
        return {
            "text/html": self._repr_html_(),
            "image/svg+xml": self._picture(),
            "text/plain": repr(self),
        }

    def __repr__(self) -> str:
        return self._text or self._diagram.title


def document(title: str, body: str) -> str:
    """A whole HTML file that needs no other."""
    return (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{POLICY}">'
        f'<title>{_text(title)}</title><link rel="icon" href="data:,">'
        f"<style>{_asset('diagram.css')}{_asset('viewer.css')}</style></head>\n"
        f"<body>{body}\n<script>{_asset('viewer.js')}</script></body></html>\n"
    )


def preformatted(text: str) -> str:
    return f"<pre>{_text(text)}</pre>" if text else ""


def _text(text: str) -> str:
    return escape(printable(text))


def _asset(name: str) -> str:
    return (Path(__file__).parent / name).read_text(encoding="utf-8")


_VIEWER = """<div class="viewer">
<div class="bar"><strong>{title}</strong><span class="count" role="status"></span>
<input class="search" type="search" placeholder="Find a tensor or an op" aria-label="Search">
<button class="zoom-out" aria-label="Zoom out">−</button>
<button class="zoom-in" aria-label="Zoom in">+</button><button class="fit">Fit</button></div>
{steps}<div class="stage"><pre class="details"></pre></div>
<div class="bar legend">{legend}<span class="note">{note}</span></div>
<script class="data" type="application/json">{data}</script>
{pages}</div>"""

_STEPS = """<div class="bar"><button class="back" aria-label="Previous iteration">‹</button>
<input class="slider" type="range" min="0" max="{last}" aria-label="Iteration">
<button class="forward" aria-label="Next iteration">›</button>
<span class="summary" role="status"></span><div class="rules"></div></div>"""

_KEY = """<span><svg class="ef" width="16" height="14"><g class="item {0}">
<rect x="1" y="1" width="14" height="12" rx="3"/></g></svg> {1}</span>"""
