"""Copies a graph node by node. Every rewrite of a whole graph goes through here."""

from collections.abc import Callable, Sequence
from typing import Any

from eqsat_fusion.ir.graph import Graph, Node
from eqsat_fusion.ir.tensor import Tensor


def repeated(node: Node, *operands: Tensor) -> Tensor:
    """The node's op on other operands."""
    return operands[0].graph.add(node.op, operands, node.attrs)


def copy_graph(
    graph: Graph,
    result: Graph,
    visit: Callable[..., Any] = repeated,
    copies: dict[Tensor, Tensor] | None = None,
    nodes: Sequence[Node] | None = None,
) -> Graph:
    """Fill `result` with `visit(node, *operands)` for the `nodes`, by default the live ones.

    `visit` gives the node's output, or a tuple of several. `copies` may hold inputs and constants
    that are in `result` already, and gains every other tensor.
    """
    copies = {} if copies is None else copies
    copies |= {x: result.add_input(x.name, x.type) for x in graph.inputs if x not in copies}

    def copy(tensor: Tensor) -> Tensor:
        if tensor.constant is not None and tensor not in copies:
            copies[tensor] = result.add_constant(tensor.name, tensor.constant)
        return copies[tensor]

    for node in graph.live_nodes() if nodes is None else nodes:
        made = visit(node, *map(copy, node.inputs))
        copies.update(zip(node.outputs, made if isinstance(made, tuple) else (made,), strict=True))
    result.outputs = [(name, copy(tensor)) for name, tensor in graph.outputs]
    return result
