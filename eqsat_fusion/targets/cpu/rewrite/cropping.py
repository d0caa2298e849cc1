"""Computes only the box of each tensor that a kernel's Slices keep, as the cost model assumes."""

from eqsat_fusion.ir.graph import Graph, Node
from eqsat_fusion.ir.ops import Kind
from eqsat_fusion.ir.strided import Box, box_shape, slices, whole
from eqsat_fusion.ir.tensor import Tensor
from eqsat_fusion.kernel.bounds import needed_box
from eqsat_fusion.targets.cpu.hints import has_fixed_sizes
from eqsat_fusion.targets.cpu.rewrite.basics import rewritten


def cropped(graph: Graph) -> Graph:
    """`graph` is in basic ops. Boxes need fixed sizes."""
    if not has_fixed_sizes(graph):
        return graph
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
        shape = box_shape(boxes[node.output])
        if "steps" in node.attrs:  # what is read starts and ends at the first and last element
            return first[tuple(slice(None, None, step) for step in node.attrs["steps"])]
        attrs = node.attrs.replace(shape=shape) if "shape" in node.attrs else node.attrs
        return first.apply(node.op, *others, **attrs)

    return rewritten(graph, visit)


def _hull(first: Box, second: Box) -> Box:
    return tuple((min(a, c), max(b, d)) for (a, b), (c, d) in zip(first, second, strict=True))


def _boxes(node: Node, wanted: Box) -> tuple[Box, list[Box]]:
    """What the node can compute at the least, and what it then reads of each operand."""
    description, (output, *inputs) = node.description, node.shapes
    # Their attributes count from the start of an axis, or cut it into groups.
    is_fixed = node.spec.kind in (Kind.MOVE, Kind.GATHER) or node.attrs.get("groups", 1) > 1
    if node.spec.kind is not Kind.VIEW and (is_fixed or wanted == whole(output)):
        return whole(output), [*map(whole, inputs)]
    if description.alignment:
        ends = zip(wanted, description.alignment, strict=True)
        wanted = tuple((low - low % unit, high + -high % unit) for (low, high), unit in ends)
    # A region takes a reversed axis whole; the view's own maps are tight.
    maps = description.maps if node.spec.kind is Kind.VIEW else node.regions
    return wanted, [needed_box(wanted, *operand) for operand in zip(maps, inputs, strict=True)]
