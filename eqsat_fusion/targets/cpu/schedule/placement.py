"""Decides which stages are stored, and which run a piece at a time in the loops of another."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from eqsat_fusion.ir.graph import Node
from eqsat_fusion.ir.ops import Kind
from eqsat_fusion.ir.tensor import Tensor
from eqsat_fusion.kernel.bounds import composed, joined
from eqsat_fusion.kernel.description import AccessMap
from eqsat_fusion.targets.cpu.hints import is_fixed
from eqsat_fusion.targets.cpu.rewrite.forms import is_concat
from eqsat_fusion.targets.cpu.schedule.registers import CACHE_WAYS
from eqsat_fusion.targets.cpu.schedule.stages import Stage
from eqsat_fusion.targets.cpu.schedule.tiles import RegisterTile
from eqsat_fusion.targets.host import Core


class Window(NamedTuple):
    """The stage keeps its last `size` indices of `axis`, which later iterations read again."""

    axis: int
    size: int


class Placement(NamedTuple):
    """Inside the first loops of `host`, one for each of the stage's `axes` that moves with it."""

    host: Stage
    axes: frozenset[int]
    window: Window | None


def place_stages(
    stages: Sequence[Stage], nodes: Sequence[Node], tiles: Mapping[Stage, RegisterTile], core: Core
) -> dict[Stage, Placement]:
    """The places of the stages that are not stored."""
    places: dict[Stage, Placement] = {}

    def enclosing(stage: Stage) -> dict[Stage, int]:
        """The stages that it runs in, innermost first, and how many of their loops it is in."""
        depths = {stage: len(tiles[stage].outer)}
        while stage in places:
            stage, axes, _ = places[stage]
            depths[stage] = len(axes)
        return depths

    for stage in reversed(stages):
        if stage.needs_storage or _is_better_stored(stage, core):
            continue
        around = [enclosing(reader) for reader in stage.readers]
        for host in around[0]:
            if is_concat(host.anchor):
                continue  # it has a nest for each part
            loops = tiles[host].outer[: min(depths.get(host, 0) for depths in around)]
            links = [_links(nodes, host.result, axis).get(stage.result) for axis in loops]
            if not (followed := _in_step(links, tiles[stage])):
                continue
            axes, link = frozenset(link.axis or 0 for link in followed), followed[-1]
            window = None
            if link.axis is not None and link.width > link.scale:
                window = Window(link.axis, 1 << (link.width - 1).bit_length())
            if window and _is_better_whole(stage, window, core):
                break
            # A host that itself runs in pieces starts afresh for each. That must repeat nothing.
            if host not in places or (
                not window and places[host].axes <= {*loops[: len(followed)]}
            ):
                places[stage] = Placement(host, axes, window)
                break
    return places


def _is_better_stored(stage: Stage, core: Core) -> bool:
    """A product that fits the cache gains nothing from pieces, and would reread its weights."""
    if stage.anchor is None or stage.anchor.spec.kind is not Kind.CONTRACTION:
        return False
    return stage.bytes <= core.cache_bytes // 4


def _is_better_whole(stage: Stage, window: Window, core: Core) -> bool:
    """The rows of a tall window evict each other. That pays only to stay out of main memory."""
    return window.size > CACHE_WAYS and stage.bytes <= 4 * core.cache_bytes


def _in_step(links: Sequence[AccessMap | None], tile: RegisterTile) -> list[AccessMap]:
    """The host's loops that the stage can follow without computing anything twice."""
    followed = []
    for link in itertools.takewhile(lambda link: link and link.axis in tile.outer, links):
        assert link is not None
        followed.append(link)
        if link.width > link.scale:
            break
    return followed


def _links(nodes: Sequence[Node], result: Tensor, axis: int) -> dict[Tensor, AccessMap | None]:
    """For each tensor that `result` needs, the axis that moves with this one, if one does."""
    links: dict[Tensor, AccessMap | None] = {result: AccessMap(axis)}
    for node in reversed(nodes):
        if node.output not in links:
            continue
        own = links[node.output]
        for operand, regions in zip(node.inputs, node.regions, strict=True):
            link = own and composed(own, regions)
            link = link if link and is_fixed(*link) else None
            links[operand] = joined(link, links.get(operand, link))
    return links
