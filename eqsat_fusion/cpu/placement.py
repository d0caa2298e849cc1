"""Decides which stages are stored, and which run a piece at a time in the loops of another."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from eqsat_fusion.cpu.layouts import regions_of
from eqsat_fusion.cpu.stages import Stage
from eqsat_fusion.cpu.tiles import Tile
from eqsat_fusion.hardware.host import Core
from eqsat_fusion.ir.graph import Node
from eqsat_fusion.ir.ops import Kind
from eqsat_fusion.ir.tensor import Tensor


class Place(NamedTuple):
    """Inside the first `depth` loops of `host`."""

    host: Stage
    depth: int
    slides: bool  # one iteration needs some of what the one before computed


class _Link(NamedTuple):
    axis: int
    is_exact: bool  # index i needs index i, and no other


def place_stages(
    stages: Sequence[Stage], nodes: Sequence[Node], tiles: Mapping[Stage, Tile], core: Core
) -> dict[Stage, Place]:
    """The places of the stages that are not stored."""
    places: dict[Stage, Place] = {}

    def enclosing(stage: Stage) -> dict[Stage, int]:
        """The stages that it runs in, innermost first, and how many of their loops it is in."""
        depths = {stage: len(tiles[stage].outer)}
        while stage in places:
            stage, depth, _ = places[stage]
            depths[stage] = depth
        return depths

    for stage in reversed(stages):
        if stage.needs_storage or _is_better_stored(stage, core):
            continue
        around = [enclosing(reader) for reader in stage.readers]
        for host in around[0]:
            if host.anchor is not None and host.anchor.op == "Concat":
                continue  # it has a nest for each part
            loops = tiles[host].outer[: min(depths.get(host, 0) for depths in around)]
            links = [_links(nodes, host.result, axis).get(stage.result) for axis in loops]
            depth, slides = _in_step(links, tiles[stage])
            # Only a stored stage runs its loops from end to end, which sliding needs.
            if depth and not (slides and host in places):
                places[stage] = Place(host, depth, slides)
                break
    return places


def _is_better_stored(stage: Stage, core: Core) -> bool:
    """A product that fits the cache gains nothing from pieces, and would reread its weights."""
    if stage.anchor is None or stage.anchor.spec.kind is not Kind.CONTRACTION:
        return False
    return stage.result.type.size * stage.result.dtype.itemsize <= core.cache_bytes // 4


def _in_step(links: Sequence[_Link | None], tile: Tile) -> tuple[int, bool]:
    """How many of the host's loops the stage can follow without computing anything twice."""
    for depth, link in enumerate(links):
        if link is None or link.axis not in tile.outer:
            return depth, False
        if not link.is_exact:
            return depth + 1, True
    return len(links), False


def _links(nodes: Sequence[Node], result: Tensor, axis: int) -> dict[Tensor, _Link | None]:
    """For each tensor that `result` needs, the axis that moves with this one, if one does."""
    links: dict[Tensor, _Link | None] = {result: _Link(axis, True)}
    for node in reversed(nodes):
        if node.output not in links:
            continue
        own = links[node.output]
        for operand, reaches in zip(node.inputs, regions_of(node), strict=True):
            link = None
            for position, reach in enumerate(reaches):
                if own is not None and reach.axis == own.axis and reach.divisor == 1:
                    is_same = (reach.scale, reach.start, reach.width) == (1, 0, 1)
                    is_same &= operand.shape[position] == node.output.shape[own.axis]
                    link = _Link(position, own.is_exact and is_same)
            other = links.get(operand, link)
            if link is None or other is None or link.axis != other.axis:
                links[operand] = None
            else:
                links[operand] = _Link(link.axis, link.is_exact and other.is_exact)
    return links
