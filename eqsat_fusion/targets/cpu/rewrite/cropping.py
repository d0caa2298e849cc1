"""Computes only the box of each tensor that a kernel's Slices keep, as the cost model assumes."""

import math
from typing import Any

from eqsat_fusion.ir.graph import Graph, Node
from eqsat_fusion.ir.ops import Kind
from eqsat_fusion.ir.ops.spec import Reach
from eqsat_fusion.ir.strided import Box, box_shape, reshape_groups, slices, whole
from eqsat_fusion.ir.tensor import Tensor
from eqsat_fusion.targets.cpu.rewrite.basics import SharingGraph, rebuild
from eqsat_fusion.targets.cpu.schedule.layouts import regions_of
from eqsat_fusion.targets.npu.hardware.rates import ceil_div


def cropped(graph: Graph) -> Graph:
    """`graph` is in basic ops."""
    boxes = {tensor: whole(tensor.type.sizes) for _, tensor in graph.outputs}
    reads: dict[Node, list[Box]] = {}
    for node in reversed(graph.live_nodes()):
        boxes[node.output], reads[node] = _boxes(node, boxes[node.output])
        for operand, box in zip(node.inputs, reads[node], strict=True):
            boxes[operand] = _hull(
                box if operand.producer else whole(operand.type.sizes), boxes.get(operand, box)
            )

    def visit(node: Node, *operands: Tensor) -> Tensor:
        first, *others = (
            copy if box == boxes[x] else copy[slices(box, boxes[x])]
            for x, copy, box in zip(node.inputs, operands, reads[node], strict=True)
        )
        if node.op == "Slice" and set(node.attrs["steps"]) <= {1}:
            return first
        return first.apply(node.op, *others, **_attrs(node, box_shape(boxes[node.output])))

    return rebuild(graph, SharingGraph(), visit)


def _hull(first: Box, second: Box) -> Box:
    return tuple((min(a, c), max(b, d)) for (a, b), (c, d) in zip(first, second, strict=True))


def _boxes(node: Node, wanted: Box) -> tuple[Box, list[Box]]:
    """What the node can compute at the least, and what it then reads of each operand."""
    everything = whole(node.output.type.sizes)
    is_general = node.op not in ("Concat", "Pad") and node.spec.kind is not Kind.GATHER
    if node.op == "Reshape":
        return _through_reshape(node, wanted)
    if node.op == "Slice":
        steps = zip(wanted, node.attrs["starts"], node.attrs["steps"], strict=True)
        ends = [
            (start + low * step, start + (high - 1) * step) for (low, high), start, step in steps
        ]
        return wanted, [tuple((min(pair), max(pair) + 1) for pair in ends)]
    if wanted == everything or not is_general or node.attrs.get("groups", 1) > 1:
        return everything, [whole(x.type.sizes) for x in node.inputs]

    def read(reach: Reach, size: int) -> tuple[int, int]:
        if reach.axis is None:
            return 0, size
        low, high = wanted[reach.axis]
        return low * reach.scale, (high - 1) * reach.scale + reach.width

    operands = zip(regions_of(node), node.inputs, strict=True)
    return wanted, [tuple(map(read, reaches, x.type.sizes)) for reaches, x in operands]


def _through_reshape(node: Node, wanted: Box) -> tuple[Box, list[Box]]:
    before, after = node.inputs[0].type.sizes, node.output.type.sizes
    read, computed = list(whole(before)), list(whole(after))
    for old, new in reshape_groups(before, after):
        # Only a run's outermost axis can be cut, at a place where both shapes have a border.
        old_step, new_step = (
            math.prod(before[a] for a in old[1:]),
            math.prod(after[a] for a in new[1:]),
        )
        step, (low, high) = math.lcm(old_step, new_step), wanted[new[0]]
        low, high = low * new_step // step * step, ceil_div(high * new_step, step) * step
        read[old[0]] = low // old_step, high // old_step
        computed[new[0]] = low // new_step, high // new_step
    return tuple(computed), [tuple(read)]


def _attrs(node: Node, shape: tuple[int, ...]) -> dict[str, Any]:
    if node.op == "Slice":
        steps = node.attrs["steps"]
        starts = (max(0, (1 - size) * step) for size, step in zip(shape, steps, strict=True))
        return {"starts": tuple(starts), "sizes": shape, "steps": steps}
    return {"shape": shape} if node.op in ("Reshape", "Expand") else dict(node.attrs)
