"""What a call's sizes must satisfy, for a kernel to be right and to stay inside its tensors."""

import functools
from collections.abc import Iterator

from eqsat_fusion.ir.dims import Dim, Shape, call, is_nonnegative, product
from eqsat_fusion.ir.graph import Graph, Node
from eqsat_fusion.ir.ops import Kind
from eqsat_fusion.ir.passes.primitives import primitives
from eqsat_fusion.targets.cpu.hints import is_fixed
from eqsat_fusion.targets.cpu.rewrite.forms import is_concat

# Each condition is a dimension that must be zero.


def at_least(dim: Dim, least: Dim) -> Dim:
    return 0 if is_nonnegative(dim - least) else call("min", dim - least, 0)


def equal(one: Shape, other: Shape) -> Iterator[Dim]:
    return (a - b for a, b in zip(one, other, strict=True))


@functools.lru_cache(1 << 8)
def kernel_conditions(kernel: Graph) -> list[tuple[Dim, Node]]:
    """Each with the first node that needs it."""
    graph, found = primitives(kernel), dict[Dim, Node]()
    for node in graph.live_nodes():
        for condition in _conditions(node):
            found.setdefault(condition, node)
    # An expansion may broadcast where the op itself does not.
    for (_, declared), (_, expanded) in zip(kernel.outputs, graph.outputs, strict=True):
        for condition in equal(declared.shape, expanded.shape):
            found.setdefault(condition, declared.producer)
    return [(condition, node) for condition, node in found.items() if condition != 0]


def _conditions(node: Node) -> Iterator[Dim]:
    output, *inputs = node.shapes
    yield from (at_least(size, 0) for size in output)
    if node.spec.keeps_order:
        yield product(output) - product(inputs[0])
    elif is_concat(node):
        axis = node.attrs["axis"]
        for part in inputs:
            yield from equal(part[:axis] + part[axis + 1 :], output[:axis] + output[axis + 1 :])
    elif "steps" in node.attrs:
        ranges = zip(node.attrs["starts"], node.attrs["steps"], output, inputs[0], strict=True)
        for start, step, count, size in ranges:
            for end in (start, start + (count - 1) * step) if (start, count) != (0, size) else ():
                yield count * at_least(end, 0)
                yield count * at_least(size - 1, end)
    elif node.spec.move is None:
        yield from _of_access_maps(node)
    if node.spec.kind is Kind.VIEW and not node.spec.keeps_order and "shape" in node.attrs:
        for size, length in zip(node.attrs["shape"][::-1], output[::-1], strict=False):
            yield (size - length) * (size - 1)
    if node.description.is_indexed:  # there is no position among no terms
        yield product(output) * at_least(product(node.description.extents), 1)
    if node.spec.is_quantised and node.spec.kind is Kind.ELEMENTWISE:  # only its scales broadcast
        pairs = zip(inputs[0][::-1], output[::-1], strict=False)
        yield from (size - length for size, length in pairs if not is_fixed(size))


def _of_access_maps(node: Node) -> Iterator[Dim]:
    description, (output, *inputs) = node.description, node.shapes
    may_broadcast = node.spec.kind in (Kind.ELEMENTWISE, Kind.VIEW) or (
        node.spec.kind is Kind.CONTRACTION and not description.windows
    )
    for maps, shape in zip(description.maps, inputs, strict=True):
        for access, size in zip(maps, shape, strict=True):
            if access.border != "constant":
                yield product(output) * at_least(size, 1)
            elif access.axis is None:
                yield 0 if access.reduced is None else size - description.extents[access.reduced]
            elif access.reduced is None:
                yield (size - output[access.axis]) * (size - 1) if may_broadcast else 0
            elif (
                access.group != 1 or access.reduced == len(output) - 2
            ):  # a grouped Conv's channels
                yield size * access.group - output[access.axis] * access.scale
