"""A tiling that a user gives: the largest tile of each loop by name, from the outermost loop in."""

import numbers
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from eqsat_fusion.errors import Error, unknown
from eqsat_fusion.fusion.target import Unschedulable
from eqsat_fusion.ir.dims import ceil_div
from eqsat_fusion.ir.graph import Graph
from eqsat_fusion.ir.passes.primitives import primitives
from eqsat_fusion.targets.npu.hardware import Hardware
from eqsat_fusion.targets.npu.tiling.banking import banked, banking_axis
from eqsat_fusion.targets.npu.tiling.buffers import assign_buffers
from eqsat_fusion.targets.npu.tiling.choices import ROWS, Knob, alignments_of, even_split
from eqsat_fusion.targets.npu.tiling.groups import with_groups_as_batches
from eqsat_fusion.targets.npu.tiling.intervals import NO_LOOP, Split, measure
from eqsat_fusion.targets.npu.tiling.names import loop_names
from eqsat_fusion.targets.npu.tiling.nest import LoopKind, Nest, Rows, build_nest
from eqsat_fusion.targets.npu.tiling.online import online_forms
from eqsat_fusion.targets.npu.tiling.pipeline import Predictor
from eqsat_fusion.targets.npu.tiling.search import ONLINE_ROWS, Option, Tiling
from eqsat_fusion.targets.npu.tiling.sums import spilled, with_loaded_sums
from eqsat_fusion.targets.npu.tiling.workload import Workload


def imposed_tiling(
    graph: Graph,
    hardware: Hardware,
    tiles: Mapping[str, int],
    reserved: int = 0,
    on_chip: frozenset[int] = frozenset(),
) -> Tiling:
    """Loops that `tiles` leaves out are not split. Buffers have two copies where those fit."""
    _check_sizes(tiles)
    errors = []
    for nest in _nests_with(set(tiles), graph, hardware, on_chip):
        try:
            return _tiled(nest, hardware, tiles, reserved, on_chip)
        except Error as error:
            errors.append(error)
    raise errors[0]


def _tiled(
    nest: Nest, hardware: Hardware, tiles: Mapping[str, int], reserved: int, on_chip: frozenset[int]
) -> Tiling:
    if hardware.sram.loads_sums:
        nest = with_loaded_sums(nest, on_chip)
    names = loop_names(nest)
    splits = _splits(nest, [tiles.get(name) for name in names], hardware)
    given = [names.index(name) for name in tiles]
    moving = [loop for loop in given if splits[loop].pieces > 1]
    for at, loop in enumerate(moving):
        inside = [names[n] for n in moving[at + 1 :] if nest.loops[n].kind is LoopKind.GRID]
        if inside and nest.loops[loop].kind is not LoopKind.GRID:
            try:
                if nest.loops[loop].kind is not LoopKind.DEPTH:
                    raise Unschedulable("it runs within one tile of the output")
                nest = spilled(nest, loop, on_chip)
            except Unschedulable as cause:
                raise Error(f"{names[loop]} cannot lie outside {inside[0]}: {cause}") from None
    order = _order(nest, given)
    workload = Workload(nest, [Knob(ROWS, (split,)) for split in splits], hardware, on_chip)
    predictor = Predictor(workload, assign_buffers(nest), reserved)
    if predictor.shortage:
        missing, capacity, buffer = predictor.shortage
        raise Error(
            f"its tiles need {capacity + missing:,} bytes of {buffer}, which has {capacity:,}; "
            "choose smaller tiles, or raise [sram] bytes"
        )
    return Option(predictor.predict(order, naive=False), 0, 0).tiling(is_naive=False)


def _check_sizes(tiles: Any) -> None:
    if not isinstance(tiles, Mapping):
        raise Error(f'it is {tiles!r}; expected tile sizes by loop, as in {{"m": 64, "n": 32}}')
    for name, size in tiles.items():
        if not isinstance(size, numbers.Integral) or isinstance(size, bool) or size < 1:
            raise Error(f"the tile of {name} is {size!r}; expected a whole number from 1")


def _nests(kernel: Graph, hardware: Hardware, on_chip: frozenset[int]) -> Iterator[Nest]:
    """All that the search may try, the plainest first."""
    graph = primitives(kernel)
    yield (plain := build_nest(graph, hardware, Rows.HELD, on_chip))
    for axis, interval in enumerate(plain.steps[-1].access):
        if interval.loop != NO_LOOP and any(step.product for step in plain.steps):
            with suppress(Unschedulable):
                yield (nest := build_nest(graph, hardware, Rows.HELD, on_chip, axis))
                if axis == banking_axis(plain):
                    yield banked(nest)
    for rows in (Rows.FILLED, Rows.STREAMED):
        with suppress(Unschedulable):
            yield build_nest(graph, hardware, rows, on_chip)
    for online in online_forms(kernel):
        for rows in ONLINE_ROWS:
            with suppress(Unschedulable):
                yield build_nest(online, hardware, rows, on_chip)
    if batched := with_groups_as_batches(graph):
        with suppress(Unschedulable):
            yield build_nest(batched, hardware, Rows.STREAMED, on_chip)


def _nests_with(
    wanted: set[str], graph: Graph, hardware: Hardware, on_chip: frozenset[int]
) -> list[Nest]:
    """Those with just these loops, or else the plainest that has them among others."""
    named = [(nest, loop_names(nest)) for nest in _nests(graph, hardware, on_chip)]
    suitable = [(nest, names) for nest, names in named if wanted <= set(names)]
    if suitable:
        return [nest for nest, names in suitable if set(names) == wanted] or [suitable[0][0]]
    known = dict.fromkeys(name for _, names in named for name in names)
    if strange := wanted - known.keys():
        raise unknown("loop", min(map(str, strange)), known)
    raise Error(f"no loop nest has all of {', '.join(sorted(wanted))}; start from the kernel's own")


def _splits(nest: Nest, sizes: list[int | None], hardware: Hardware) -> list[Split]:
    if nest.banking:
        sizes[nest.banking.micro_panels] = sizes[nest.banking.strips]
    splits: list[Split] = []
    for loop, size, alignment in zip(nest.loops, sizes, alignments_of(nest, hardware), strict=True):
        extent = loop.interval.high
        size = min(int(size or extent), extent)
        if loop.cuts_tiles:
            outer = Split() if loop.refines == NO_LOOP else splits[loop.refines]
            splits.append(loop.parts_of(size, outer))
        else:
            even = even_split(extent, alignment, size)  # as the search would cut it
            is_as_given = measure(loop.interval, even)[1] == size
            splits.append(even if is_as_given else Split(ceil_div(extent, size), size))
    return splits


def _order(nest: Nest, given: list[int]) -> tuple[int, ...]:
    def rank(loop: int) -> tuple[bool, int]:
        is_strip = nest.loops[loop].kind is LoopKind.STRIP
        return is_strip, given.index(loop) if loop in given else -1

    order = tuple(sorted(nest.grid, key=rank))
    if nest.banking and order[-2] != nest.banking.columns:
        columns = loop_names(nest)[nest.banking.columns]
        raise Error(f"with banks, {columns} must be given as the innermost loop over the output")
    return order
