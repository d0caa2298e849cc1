"""The forms of op that the CPU's schedules tell apart, read from their descriptions."""

import numpy as np

from eqsat_fusion.ir.graph import Node
from eqsat_fusion.ir.ops import Kind
from eqsat_fusion.ir.types import FLOAT32, NARROW, NIBBLES, widened
from eqsat_fusion.kernel.description import INTEGER_SUM


def held(dtype: np.dtype) -> np.dtype:
    """The type of a register that holds an element."""
    if dtype in NIBBLES:
        return np.dtype(dtype.name.replace("4", "8"))
    return FLOAT32 if dtype in NARROW else widened(dtype)


def is_concat(node: Node | None) -> bool:
    # By name: no access map says that each element comes from just one of the operands.
    return node is not None and node.op == "Concat"


def is_mix(node: Node | None) -> bool:
    # By name: its access maps do not show the factor of each operand.
    return node is not None and node.op == "Mix"


def mixed_axes(mix: Node) -> list[int]:
    """The output's axes along which the rows of its matrix go."""
    rows = mix.attrs["rows"]
    return [axis for axis, size in enumerate(rows, mix.output.ndim - len(rows)) if size > 1]


def is_counting(node: Node) -> bool:
    # By name: a body does not see the index of its element.
    return node.op == "Iota"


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


def column_axis(node: Node) -> int | None:
    """For a product, the output's axis along which one element of the left factor is shared."""
    product = node.spec.product(node.attrs, *node.shapes)
    return product.columns if product else None


def is_integer_product(node: Node) -> bool:
    """A depthwise Conv is none: it has no neighbouring terms to add at once."""
    return column_axis(node) is not None and node.description.reducer is INTEGER_SUM


def depth_axis(product: Node, operand: int) -> int:
    """The operand's axis that the innermost loop of the sum runs along."""
    maps, innermost = product.description.maps[operand], len(product.description.extents) - 1
    return next(axis for axis, access in enumerate(maps) if access.reduced == innermost)


def permutation(node: Node) -> list[int] | None:
    """For a view that only reorders axes, the output's axis for each of the input's."""
    is_candidate = node.spec.kind is Kind.VIEW and not node.spec.keeps_order
    return node.description.permutation(*node.shapes) if is_candidate else None


def channel_axis(convolution: Node) -> int:
    """Of its output. A batch of Convs has another axis before it."""
    return column_axis(convolution) or 1


def group_size(convolution: Node) -> int:
    """The output channels that read the same input channels."""
    channel = convolution.description.maps[0][1]
    return (
        channel.group
        if channel.is_window
        else convolution.output.type.sizes[channel_axis(convolution)]
    )
