"""The forms of op that the CPU's schedules tell apart, read from their descriptions."""

from eqsat_fusion.ir.graph import Node
from eqsat_fusion.ir.ops import Kind


def is_concat(node: Node | None) -> bool:
    # By name: no access map says that each element comes from just one of the operands.
    return node is not None and node.op == "Concat"


def is_conversion(node: Node) -> bool:
    # By name: a body is a function, and does not show that it keeps each value.
    return node.op == "Cast"


def is_clamping(node: Node) -> bool:
    """A copy that its access maps alone define. Among the basic ops, it repeats the edges."""
    return node.spec.kind is Kind.MOVE and node.spec.move is None


def is_matmul(node: Node) -> bool:
    return node.spec.kind is Kind.CONTRACTION and not node.description.windows


def is_convolution(node: Node) -> bool:
    return node.spec.kind is Kind.CONTRACTION and bool(node.description.windows)


def permutation(node: Node) -> list[int] | None:
    """For a view that only reorders axes, the output's axis for each of the input's."""
    is_candidate = node.spec.kind is Kind.VIEW and not node.spec.keeps_order
    return node.description.permutation(*node.shapes) if is_candidate else None


def group_size(convolution: Node) -> int:
    """The output channels that read the same input channels."""
    channel = convolution.description.maps[0][1]
    return channel.group if channel.is_window else convolution.output.type.sizes[1]
