"""Checks scales and zero points, and lays them out as the op table takes them."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from eqsat_fusion.errors import Error
from eqsat_fusion.ir.dims import Symbolic, ceil_div, conflict
from eqsat_fusion.ir.graph import Graph
from eqsat_fusion.ir.tensor import Tensor
from eqsat_fusion.ir.types import NARROW

Add: TypeAlias = Callable[..., Tensor]  # (op, *operands, **attrs)


def holds_quantised(graph: Graph) -> bool:
    """Whether the table's ops compute on quantised values in the graph, or in a body of it."""
    return any(
        any(map(holds_quantised, node.bodies))
        if node.foreign is not None
        else node.spec.is_quantised or any(x.dtype in NARROW for x in node.inputs)
        for node in graph.nodes
    )


def check_scale(scale: Tensor, is_divisor: bool = False) -> None:
    """A scale may be negative, and that of a block of zeros may be zero."""
    if scale.constant is None or scale.constant.absence:
        return
    values = scale.constant.value().astype(np.float32)
    is_bad = ~np.isfinite(values) | (is_divisor & (values == 0))
    if is_bad.any():
        wanted = "finite and not zero" if is_divisor else "finite"
        raise Error(f"the scale {scale.name!r} holds {values[is_bad][0]}; it must be {wanted}")


def _reshaped(add: Add, x: Tensor, shape: tuple[Any, ...]) -> Tensor:
    return x if x.shape == shape else add("Reshape", x, shape=shape)


def _is_single(parameter: Tensor) -> bool:
    return all(size == 1 for size in parameter.shape)


def _counted(axis: int, x: Tensor) -> int:
    if not -x.ndim <= axis < x.ndim:
        raise Error(f"the axis {axis} does not fit {x.type}")
    return axis % x.ndim


def along_axis(add: Add, parameter: Tensor, x: Tensor, axis: int) -> Tensor:
    """A scale or zero point for all of x or for each index of an axis, shaped to broadcast."""
    if _is_single(parameter):
        return _reshaped(add, parameter, ())
    axis = _counted(axis, x)
    if parameter.ndim != 1 or conflict(parameter.shape[0], x.shape[axis]):
        raise Error(
            f"{parameter.name!r} is {parameter.type}; expected one value, or {x.shape[axis]}: "
            f"one for each index of axis {axis} of {x.type}"
        )
    return _reshaped(add, parameter, (*parameter.shape, *[1] * (x.ndim - axis - 1)))


def in_blocks(
    add: Add, op: str, x: Tensor, parameters: list[Tensor], axis: int, size: int, **attrs: Any
) -> Tensor:
    """The op with a scale for each `size` elements along an axis. The last block may be short."""
    axis, shape = _counted(axis, x), x.shape
    length = shape[axis]
    if size < 1 or isinstance(length, Symbolic):
        raise Error(f"blocks of {size} do not fit axis {axis} of {x.type}; both need a fixed size")
    blocks, size = ceil_div(length, size), min(size, max(length, 1))

    def sized(*sizes: Any) -> tuple[Any, ...]:
        return (*shape[:axis], *sizes, *shape[axis + 1 :])

    def by_block(parameter: Tensor) -> Tensor:
        if _is_single(parameter) and parameter is not parameters[0]:
            return _reshaped(add, parameter, ())
        if parameter.ndim != x.ndim or any(map(conflict, parameter.shape, sized(blocks))):
            raise Error(
                f"{parameter.name!r} is {parameter.type}, but blocks of {size} along axis {axis} "
                f"of {x.type} need the shape {list(sized(blocks))}"
            )
        return _reshaped(add, parameter, sized(blocks, 1))

    laid_out = list(map(by_block, parameters))
    none, spare = (0,) * x.ndim, blocks * size - length
    if spare:
        x = add("Pad", x, before=none, after=(*none[:axis], spare, *none[axis + 1 :]))
    y = add(op, _reshaped(add, x, sized(blocks, size)), *laid_out, **attrs)
    y = _reshaped(add, y, sized(blocks * size))
    return add("Slice", y, starts=none, sizes=shape, steps=(1,) * y.ndim) if spare else y
