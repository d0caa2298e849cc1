"""Compiles one kernel: a Halide pipeline for each stage that is stored."""

import math
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from eqsat_fusion.errors import Error
from eqsat_fusion.ir.dims import Dim, symbols
from eqsat_fusion.ir.graph import Graph, Node
from eqsat_fusion.ir.ops import Kind
from eqsat_fusion.ir.strided import Strided
from eqsat_fusion.ir.tensor import Tensor
from eqsat_fusion.targets.cpu.codegen import cache
from eqsat_fusion.targets.cpu.codegen.elements import Argument, Sources
from eqsat_fusion.targets.cpu.codegen.nests import StageFunc
from eqsat_fusion.targets.cpu.codegen.objects import host_target, object_code
from eqsat_fusion.targets.cpu.codegen.sizes import Grade, Sizes
from eqsat_fusion.targets.cpu.hints import has_fixed_sizes, hint
from eqsat_fusion.targets.cpu.rewrite.basics import in_basic_ops
from eqsat_fusion.targets.cpu.rewrite.blocking import in_row_blocks
from eqsat_fusion.targets.cpu.rewrite.broadcasts import with_explicit_broadcasts
from eqsat_fusion.targets.cpu.rewrite.cropping import cropped
from eqsat_fusion.targets.cpu.rewrite.dequantising import with_blocks_as_windows
from eqsat_fusion.targets.cpu.rewrite.dots import in_dot_products
from eqsat_fusion.targets.cpu.rewrite.halves import Unrounded, in_single_precision
from eqsat_fusion.targets.cpu.rewrite.narrowing import narrowed
from eqsat_fusion.targets.cpu.rewrite.views import base_of, with_views_last
from eqsat_fusion.targets.cpu.runtime.image import MOST_ELEMENTS
from eqsat_fusion.targets.cpu.schedule.layouts import Layouts, Port
from eqsat_fusion.targets.cpu.schedule.placement import Placement, place_stages
from eqsat_fusion.targets.cpu.schedule.stages import Stage, cut_into_stages
from eqsat_fusion.targets.cpu.schedule.tiles import RegisterTile, choose_tile, for_few_rows
from eqsat_fusion.targets.host import host_core

# In bytes. The allocator returns more to the system, so each iteration would fault its pages in.
LARGEST_IN_A_LOOP = 1 << 15
REWRITES = (
    in_basic_ops,
    with_explicit_broadcasts,
    narrowed,
    cropped,
    in_row_blocks,
    with_views_last,
)


class Version(NamedTuple):
    """`name(team, 0, threads, *sizes, *arguments, result)`, if nothing `assumed` is negative."""

    name: str
    code: bytes
    sizes: tuple[Dim, ...]
    arguments: tuple[Argument, ...]
    assumed: tuple[Dim, ...]


class Pipeline(NamedTuple):
    """The first version that applies is run. The result's buffer is `view` of its storage."""

    versions: tuple[Version, ...]
    result: Tensor
    view: Strided
    gathers: tuple[Node, ...]  # whose indices are to be checked first


class CompiledKernel(NamedTuple):
    layouts: Layouts
    pipelines: tuple[Pipeline, ...]


def compile_kernel(
    graph: Graph, ports: Sequence[Port], wide: Unrounded, threads: int, is_exact: bool
) -> CompiledKernel:
    """The code runs on any number of threads, and is scheduled for `threads`."""
    core, threads = host_core(), max(threads, 2)
    graph = in_single_precision(graph, is_exact, wide)
    graph = in_dot_products(with_blocks_as_windows(graph), core)
    for rewrite in REWRITES:
        graph = rewrite(graph)
    layouts = Layouts(graph, ports)
    nodes = layouts.graph.live_nodes()
    target = host_target(_has_large_buffers(layouts))
    description = repr((as_text(layouts.graph), ports, core, threads, is_exact, str(target)))
    # A user's op may depend on more than its definition shows.
    may_cache = not any(node.spec.digest for node in nodes)
    stages = cut_into_stages(layouts)
    tiles = {stage: choose_tile(stage, layouts, core, threads, is_exact) for stage in stages}
    found = {each: for_few_rows(each, tiles[each], layouts, core, is_exact) for each in stages}
    narrow = {stage: each for stage, each in found.items() if each}
    places = place_stages(stages, nodes, tiles, core)

    def root(stage: Stage) -> Stage:
        return root(places[stage].host) if stage in places else stage

    stored: set[Tensor] = set()

    def add_version(
        members: Sequence[Stage], grade: Grade, versions: dict[Any, Version]
    ) -> Strided:
        """By what it assumes: two grades that assume the same have the same code."""
        inlined = (node for member in members for node in member.inlined)
        reads = [x.shape for node in inlined for x in (*node.inputs, node.output)]
        sizes = Sizes(members[-1].result.shape, reads, grade)
        sources = Sources(layouts, frozenset(stored), sizes)
        chosen = dict(tiles)
        for member in members if grade is Grade.FEW_ROWS else ():
            if member in narrow:
                chosen[member], condition = narrow[member]
                sizes.assumed[condition] = None
        nest = _nested(members, chosen, places, sources)
        arguments = [sources.zero, sources.threads, *sizes.parameters.values()]
        arguments += sizes.long_parameters.values()
        arguments += sources.buffers.values()
        assumed = () if sizes.is_careful else tuple(sizes.assumed)
        key = cache.digest(f"{description} {len(stored)} {assumed}")
        name = f"kernel_{key if may_cache else secrets.token_hex(16)}"

        def make() -> bytes:
            return object_code(nest.func, arguments, name, target)

        if assumed not in versions:
            code = cache.cached(key, make) if may_cache else make()
            given = (*sizes.parameters, *sizes.long_parameters), tuple(sources.buffers)
            versions[assumed] = Version(name, code, *given, assumed)
        return nest.view

    pipelines = []
    for stage in (stage for stage in stages if stage not in places):
        members = [member for member in stages if root(member) is stage]
        versions: dict[tuple[Dim, ...], Version] = {}
        for grade in Grade:
            is_useful = grade is not Grade.FEW_ROWS or not narrow.keys().isdisjoint(members)
            if is_useful and () not in versions:
                view = add_version(members, grade, versions)
        gathers = _unchecked_gathers(members)
        pipelines.append(Pipeline(tuple(versions.values()), stage.result, view, gathers))
        stored.add(stage.result)
    return CompiledKernel(layouts, tuple(pipelines))


def _has_large_buffers(layouts: Layouts) -> bool:
    tensors = [x for node in layouts.graph.live_nodes() for x in (*node.inputs, node.output)]
    if not has_fixed_sizes(layouts.graph) or symbols(tuple(map(layouts.view, tensors))):
        return True
    for tensor in tensors:
        if tensor.type.size > MOST_ELEMENTS:
            raise Error(f"{tensor.type} has over {MOST_ELEMENTS:,} elements; use a smaller batch")
    reach = [(layouts.view(x).bounds()[1] + 1) * max(x.dtype.itemsize, 4) for x in tensors]
    return max(reach, default=0) > MOST_ELEMENTS // 2


def as_text(graph: Graph) -> str:
    """All that code is made from. Of constants, only single numbers are built in."""
    numbers = {x: number for number, x in enumerate(graph.inputs)}

    def named(x: Tensor) -> Any:
        is_number = x.constant is not None and x.type.size == 1
        value = x.constant.value().tobytes() if x.constant and is_number else None
        return numbers.setdefault(x, len(numbers)), str(x.type), value

    nodes = [(n.op, n.attrs, *map(named, (*n.inputs, n.output))) for n in graph.live_nodes()]
    return repr((nodes, [named(x) for _, x in graph.outputs]))


def _unchecked_gathers(members: Sequence[Stage]) -> tuple[Node, ...]:
    gathers = [node for stage in members for node in stage.inlined if node.spec.kind is Kind.GATHER]
    # The tables that stand for a Resize or a Pad are in range.
    return tuple(dict.fromkeys(n for n in gathers if base_of(n.inputs[1]).constant is None))


def _nested(
    members: Sequence[Stage],
    tiles: Mapping[Stage, RegisterTile],
    places: Mapping[Stage, Placement],
    sources: Sources,
) -> StageFunc:
    """The last member, with the others in its loops."""
    nests = {}
    for stage in members:
        place = places.get(stage)
        slides = place is not None and place.window is not None
        nests[stage] = StageFunc(stage, tiles[stage], sources, place is None, slides)
        sources.funcs[stage.result] = nests[stage].func
    root = nests[members[-1]]
    for stage in members[:-1]:
        host, axes, window = places[stage]
        depth = len(axes)
        nests[stage].func.compute_at(nests[host].func, nests[host].loop(depth))
        if window is not None:
            nests[stage].func.store_at(nests[host].func, nests[host].loop(depth - 1))
            nests[stage].func.fold_storage(nests[stage].axes[window.axis], window.size)
        pieces = hint(math.prod(stage.result.type.sizes[axis] for axis in axes))
        if stage.bytes > pieces * LARGEST_IN_A_LOOP or not stage.result.type.is_static:
            root.allocate_once(nests[stage].func)
    axes_inside_out = zip(root.view.shape[::-1], root.view.strides[::-1], strict=True)
    for dimension, (size, stride) in enumerate(axes_inside_out):
        bounds = root.func.output_buffer().dim(dimension)
        bounds.set_bounds(0, sources.sizes(size)).set_stride(sources.sizes(stride))
    return root
