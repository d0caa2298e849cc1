"""Compiles one kernel: a Halide pipeline for each stage that is stored."""

import functools
import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import halide as hl

from eqsat_fusion.errors import Error
from eqsat_fusion.ir.graph import Graph, Node
from eqsat_fusion.ir.ops import Kind
from eqsat_fusion.ir.strided import Strided
from eqsat_fusion.ir.tensor import Tensor
from eqsat_fusion.targets.cpu.codegen.elements import Argument, Sources
from eqsat_fusion.targets.cpu.codegen.nests import StageFunc
from eqsat_fusion.targets.cpu.rewrite.basics import in_basic_ops
from eqsat_fusion.targets.cpu.rewrite.blocking import in_row_blocks
from eqsat_fusion.targets.cpu.rewrite.cropping import cropped
from eqsat_fusion.targets.cpu.rewrite.dequantising import with_blocks_as_windows
from eqsat_fusion.targets.cpu.rewrite.dots import in_dot_products
from eqsat_fusion.targets.cpu.rewrite.halves import Unrounded, in_single_precision
from eqsat_fusion.targets.cpu.rewrite.narrowing import narrowed
from eqsat_fusion.targets.cpu.rewrite.views import base_of, with_views_last
from eqsat_fusion.targets.cpu.schedule.layouts import Layouts, Port
from eqsat_fusion.targets.cpu.schedule.placement import Placement, place_stages
from eqsat_fusion.targets.cpu.schedule.stages import Stage, cut_into_stages
from eqsat_fusion.targets.cpu.schedule.tiles import RegisterTile, choose_tile
from eqsat_fusion.targets.host import host_core

# Halide's indices have 32 bits.
MOST_ELEMENTS = 2**31 - 1
# In bytes. The allocator returns more to the system, so each iteration would fault its pages in.
LARGEST_IN_A_LOOP = 1 << 15
LLVM_OPTIONS = "HL_LLVM_ARGS"  # read once, when Halide first compiles


class Pipeline(NamedTuple):
    """`function(0, *arguments, result)`. The result's buffer is `view` of its storage."""

    function: Callable[..., Any]
    arguments: tuple[Argument, ...]
    result: Tensor
    view: Strided
    gathers: tuple[Node, ...]  # whose indices are to be checked first


class CompiledKernel(NamedTuple):
    layouts: Layouts
    pipelines: tuple[Pipeline, ...]


def compile_kernel(
    graph: Graph, ports: Sequence[Port], wide: Unrounded, threads: int, is_exact: bool
) -> CompiledKernel:
    core = host_core()
    graph = in_single_precision(graph, is_exact, wide)
    graph = in_dot_products(with_blocks_as_windows(graph), core)
    for rewrite in (in_basic_ops, narrowed, cropped, in_row_blocks, with_views_last):
        graph = rewrite(graph)
    layouts = Layouts(graph, ports)
    nodes = layouts.graph.live_nodes()
    tensors = [tensor for node in nodes for tensor in (*node.inputs, node.output)]
    for tensor in tensors:
        if tensor.type.size > MOST_ELEMENTS:
            raise Error(f"{tensor.type} has over {MOST_ELEMENTS:,} elements; use a smaller batch")
    target = _host_target()
    reach = [(layouts.view(x).bounds()[1] + 1) * max(x.dtype.itemsize, 4) for x in tensors]
    if max(reach, default=0) > MOST_ELEMENTS // 2:
        target = target.with_feature(hl.TargetFeature.LargeBuffers)
    stages = cut_into_stages(layouts)
    tiles = {stage: choose_tile(stage, layouts, core, threads, is_exact) for stage in stages}
    places = place_stages(stages, nodes, tiles, core)

    def root(stage: Stage) -> Stage:
        return root(places[stage].host) if stage in places else stage

    stored: set[Tensor] = set()
    pipelines = []
    for stage in (stage for stage in stages if stage not in places):
        members = [member for member in stages if root(member) is stage]
        sources = Sources(layouts, frozenset(stored))
        pipelines.append(_pipeline(members, tiles, places, sources, threads, target))
        stored.add(stage.result)
    return CompiledKernel(layouts, tuple(pipelines))


@functools.cache
def _host_target() -> Any:
    """Also starts LLVM without its SLP vectoriser, for which Halide has no switch but this.

    That pass moves the addresses of a tile's rows into vectors, and can halve a product's speed.
    """
    given = os.environ.get(LLVM_OPTIONS)
    os.environ.setdefault(LLVM_OPTIONS, "-vectorize-slp=false")
    try:
        hl.evaluate(hl.i32(0))
    finally:
        if given is None:
            del os.environ[LLVM_OPTIONS]
    return hl.get_jit_target_from_environment()


def _pipeline(
    members: Sequence[Stage],
    tiles: Mapping[Stage, RegisterTile],
    places: Mapping[Stage, Placement],
    sources: Sources,
    threads: int,
    target: Any,
) -> Pipeline:
    nests = {}
    for stage in members:
        place = places.get(stage)
        slides = place is not None and place.window is not None
        nests[stage] = StageFunc(stage, tiles[stage], sources, 1 if place else threads, slides)
        sources.funcs[stage.result] = nests[stage].func
    root = nests[members[-1]]
    for stage in members[:-1]:
        host, axes, window = places[stage]
        depth = len(axes)
        nests[stage].func.compute_at(nests[host].func, nests[host].loop(depth))
        if window is not None:
            nests[stage].func.store_at(nests[host].func, nests[host].loop(depth - 1))
            nests[stage].func.fold_storage(nests[stage].axes[window.axis], window.size)
        pieces = math.prod(stage.result.type.sizes[axis] for axis in axes)
        if stage.bytes > pieces * LARGEST_IN_A_LOOP:
            root.allocate_once(nests[stage].func)
    result, func = root.stage.result, root.func
    view = root.view
    for dimension, (size, stride) in enumerate(
        zip(view.shape[::-1], view.strides[::-1], strict=True)
    ):
        func.output_buffer().dim(dimension).set_bounds(0, size).set_stride(stride)
    function = func.compile_to_callable([sources.zero, *sources.buffers.values()], target)
    gathers = [node for stage in members for node in stage.inlined if node.spec.kind is Kind.GATHER]
    # The tables that stand for a Resize or a Pad are in range.
    checked = (node for node in gathers if base_of(node.inputs[1]).constant is None)
    return Pipeline(function, tuple(sources.buffers), result, view, tuple(dict.fromkeys(checked)))
