"""Simulates each layer of a table as a kernel of its own."""

import dataclasses
import logging
from collections.abc import Sequence

from eqsat_fusion.errors import Error
from eqsat_fusion.fusion.plan import Cost, Kernel, Plan, Role
from eqsat_fusion.fusion.target import WEIGHT_PREFIX, Unschedulable
from eqsat_fusion.ir.graph import Graph
from eqsat_fusion.targets.npu.hardware import Hardware
from eqsat_fusion.targets.npu.layers.table import Conv, Gemm, Layer
from eqsat_fusion.targets.npu.program import Program
from eqsat_fusion.targets.npu.schedule.schedules import lower
from eqsat_fusion.targets.npu.sim.reports import Report
from eqsat_fusion.targets.npu.target import Accelerator
from eqsat_fusion.targets.npu.tiling.names import loop_names
from eqsat_fusion.targets.npu.tiling.nest import build_nest

log = logging.getLogger("eqsat_fusion")


def layer_graph(shape: Conv | Gemm) -> Graph:
    graph, weights = Graph("layer"), f"{WEIGHT_PREFIX}w"
    if isinstance(shape, Gemm):
        batch = (shape.batch,) if shape.batch > 1 else ()
        x = graph.input("x", (*batch, shape.m, shape.k))
        graph.output("y", x @ graph.input(weights, (*batch, shape.k, shape.n)))
        return graph
    # A plain Conv of one channel, or a depthwise one, would run on the vector unit.
    groups = (shape.groups,) if shape.groups > 1 or shape.c_in == shape.c_out == 1 else ()
    x = graph.input("x", (shape.batch, *groups, shape.c_in, *shape.image))
    w = graph.input(weights, (*groups, shape.c_out, shape.c_in, *shape.window))
    geometry = {"dilations": (1, 1), "before": (0, 0), "after": shape.overhang}
    op = "BatchedConv" if groups else "Conv"
    graph.output("y", x.apply(op, w, strides=shape.strides, **geometry))
    return graph


def lower_layer(layer: Layer, hardware: Hardware) -> Program:
    graph = layer_graph(layer.shape)
    ((_, result),), inputs = graph.outputs, tuple(x.name for x in graph.inputs)
    output = f"{layer.name} " if layer.name in inputs else layer.name
    ops = tuple(node.op for node in graph.nodes)
    kernel = Kernel(ops, (layer.name,), inputs, (output,), Cost(), Role.TILED, graph)
    types = {x.name: x.type for x in graph.inputs} | {output: result.type}
    plan, tilings = Plan(types, inputs, {}, {}, (kernel,), ((output, output),)), {}
    if layer.tiles is not None:
        loops = loop_names(build_nest(graph, hardware))  # an axis of one element has none
        tilings[output] = {loop: size for loop, size in layer.tiles if loop in loops}
    try:
        return lower(plan, Accelerator(hardware), tilings=tilings)
    except Unschedulable as failure:
        raise failure.error(repr(layer.name)) from None


def simulate_layers(layers: Sequence[Layer], hardware: Hardware, source: str) -> list[Report]:
    """Equal layers are simulated once. `source` names their file in an error."""
    known: dict[Layer, Report] = {}
    reports: list[Report] = []
    for layer in layers:
        if (key := dataclasses.replace(layer, name="", line=0)) not in known:
            log.info("simulating layer %d of %d", len(reports) + 1, len(layers))
            try:
                (known[key],) = lower_layer(layer, hardware).simulate().kernels
            except Error as error:
                raise Error(f"{source}:{layer.line}: {error}") from None
        start = reports[-1].start + reports[-1].cycles if reports else 0
        reports.append(
            dataclasses.replace(known[key], name=layer.name, origins=(layer.name,), start=start)
        )
    return reports
