"""Cuts a large diagram into overlapping pages, each small enough to lay out and to read."""

import heapq
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from eqsat_fusion.explore.diagram import Diagram

READERS_SHOWN = 2  # of those that lie outside the page, for each box


@dataclass(frozen=True)
class Page:
    members: list[int]  # the nearest to its centre first
    beyond: list[int]  # boxes outside it that an edge leads to
    exits: list[tuple[int, int]]  # (a member, a box beyond that reads it)


def paginate(diagram: Diagram, centre: int, size: int, limit: int) -> list[Page]:
    """The page around `centre`, then further ones outwards, until all is drawn or `limit` is."""
    sources = {key: box.sources for key, box in diagram.boxes.items()}
    readers: dict[int, list[int]] = {key: [] for key in sources}
    for key, operands in sources.items():
        for source in operands:
            readers[source].append(key)

    def outwards(start: int) -> Iterator[int]:
        # An edge is as long as the model between its ends, or a mask would pull in every layer.
        seen, queue = set(), [(0.0, start)]
        while queue:
            distance, key = heapq.heappop(queue)
            if key not in seen:
                seen.add(key)
                yield key
                for other in (*sources[key], *readers[key]):
                    heapq.heappush(queue, (distance + abs(other - key) ** 0.5, other))

    def page(members: list[int]) -> Page:
        inside = set(members)
        beyond = [source for key in members for source in sources[key] if source not in inside]
        exits = []
        for key in members:
            outside = (reader for reader in readers[key] if reader not in inside)
            exits += [(key, reader) for reader in itertools.islice(outside, READERS_SHOWN)]
        return Page(members, list(dict.fromkeys(beyond + [r for _, r in exits])), exits)

    order = list(dict.fromkeys([*outwards(centre), *sources]))
    if len(order) <= size:
        return [page(order)]
    pages: list[Page] = []
    drawn: set[int] = set()
    for key in order:
        if key not in drawn and len(pages) < limit:
            pages.append(page(list(itertools.islice(outwards(key), size))))
            drawn.update(pages[-1].members)
    return pages
