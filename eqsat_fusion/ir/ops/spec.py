"""What the op table says about an op. Every later stage reads this, and nothing else."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from eqsat_fusion.errors import Error
from eqsat_fusion.ir.dims import Shape
from eqsat_fusion.ir.strided import Box, Strided, box_shape, whole
from eqsat_fusion.ir.types import HALVES, Attrs, TensorType, widened

Sizes: TypeAlias = tuple[int, ...]
REQUIRED = object()


class Kind(enum.Enum):
    ELEMENTWISE = "elementwise"
    VIEW = "view"  # a strided view of its input
    MOVE = "move"  # copies or blends elements by position: Concat, Pad, Resize
    GATHER = "gather"  # an indirect load from its first input
    REDUCTION = "reduction"  # also the ops built around one: Softmax and the norms
    CONTRACTION = "contraction"
    WINDOW = "window"


class Reach(NamedTuple):
    """The part of one input axis that a range [low, high) of an output axis needs.

    It is from (low·scale + start) // divisor to ((high − 1)·scale + start + width − 1) // divisor,
    inclusive, cut to the input's size. With no `axis`, the whole input axis is needed.
    """

    axis: int | None = None
    scale: int = 1
    start: int = 0
    width: int = 1
    divisor: int = 1
    clamp: bool = False  # a range outside the input still needs the nearest element
    reduced: int | None = None  # may stream in chunks, together with the axes of the same number


WHOLE = Reach()
Regions: TypeAlias = list[list[Reach]]  # by input, then by its axis


class Product(NamedTuple):
    """An op as matrix products on the array. Output axes not named here are separate products."""

    rows: tuple[int, ...]
    columns: int | None
    depth: int  # the products summed into one output element
    group: int = 0  # if only so many columns share their left operand


class Frame(NamedTuple):
    """Where the tiles given to `evaluate` lie in their tensors."""

    output: Box
    inputs: tuple[Box, ...]
    shapes: tuple[Sizes, ...]  # of the whole inputs

    @property
    def output_shape(self) -> Sizes:
        return box_shape(self.output)


def _one(*_: Any) -> int:
    return 1


def _nothing(*_: Any) -> None:
    return None


@dataclass(frozen=True, eq=False)
class OpSpec:
    """One op. It has either `regions` and `evaluate`, or `expand` into ops that have."""

    name: str
    kind: Kind
    arity: tuple[int, int | None]  # fewest and most inputs; optional ones come last
    infer: Callable[..., TensorType]  # (attrs, *types)
    defaults: Mapping[str, Any] = field(default_factory=dict)  # every attribute, or REQUIRED
    regions: Callable[..., Regions] | None = None  # (attrs, output sizes, *input sizes)
    evaluate: Callable[..., Any] | None = None  # (attrs, frame, *arrays), on a tile or the whole
    # (attrs, *tensors): the same value from simpler ops, or None where it is simple already.
    expand: Callable[..., Any] = _nothing
    # (math, attrs, *operands), for an element-wise op: `math` is numpy or a code generator.
    formula: Callable[..., Any] | None = None
    cycles: float = 1  # of one vector lane, for each unit of work
    taps: Callable[..., int] = _one  # (attrs, output sizes, *input sizes): work an output element
    product: Callable[..., Product | None] = (
        _nothing  # same arguments; None runs on the vector unit
    )
    alignment: Callable[..., Sizes | None] = _nothing  # same; tiles of the output align to these
    # (attrs, so_far, chunk, share): joins the results of two chunks of a reduced axis, where
    # `share` is the new chunk's part of all the elements seen.
    merge: Callable[..., Any] | None = None
    restride: Callable[[Attrs, Strided], Strided | None] | None = None  # for a view
    on_store: bool = False  # an activation that the store engine applies
    internal: bool = False  # not an ONNX op

    def attrs(self, given: Mapping[str, Any]) -> Attrs:
        """`given` with the defaults filled in."""
        merged = {**self.defaults, **given}
        for key, value in merged.items():
            if value is REQUIRED:
                raise Error(f"the attribute {key} is missing")
            if key not in self.defaults:
                raise Error(f"there is no attribute {key}; it takes {list(self.defaults)}")
        return Attrs(**merged)

    def result_type(self, attrs: Attrs, types: Sequence[TensorType]) -> TensorType:
        fewest, most = self.arity
        if len(types) < fewest or (most is not None and len(types) > most):
            raise Error(f"it has {len(types)} inputs, and takes {fewest} to {most or 'any number'}")
        return self.infer(attrs, *types)

    def run(
        self, attrs: Attrs, frame: Frame, arrays: Sequence[np.ndarray], dtype: np.dtype
    ) -> np.ndarray:
        """Evaluate a tile. Half precision computes in float32 and rounds once."""
        assert self.evaluate is not None
        if self.kind not in (Kind.VIEW, Kind.GATHER):
            arrays = [a.astype(np.float32) if a.dtype in HALVES else a for a in arrays]
        with np.errstate(all="ignore"):
            return np.asarray(self.evaluate(attrs, frame, *arrays)).astype(dtype, copy=False)


OPS: dict[str, OpSpec] = {}


def define(name: str, kind: Kind, arity: int | tuple[int, int | None], **fields: Any) -> None:
    OPS[name] = OpSpec(name, kind, (arity, arity) if isinstance(arity, int) else arity, **fields)


def rounding_once(expand: Callable[..., Any]) -> Callable[..., Any]:
    """The expansion, with half precision kept in float32 from its operands to its result."""

    def in_float32(attrs: Attrs, x: Any, *others: Any) -> Any:
        wide = (operand.astype(widened(operand.dtype)) for operand in (x, *others))
        return expand(attrs, *wide).astype(x.dtype)

    return in_float32


def whole_frame(output: Sizes, inputs: Sequence[Sizes]) -> Frame:
    return Frame(whole(output), tuple(map(whole, inputs)), tuple(inputs))


def aligned(output: Shape, operand: Shape) -> list[Reach]:
    """The reach of an operand that is broadcast, as in numpy, to the output."""
    first = len(output) - len(operand)
    return [WHOLE if size == 1 else Reach(axis) for axis, size in enumerate(operand, first)]


def check_axes(axes: Sequence[int], rank: int) -> None:
    if list(axes) != sorted(set(axes)) or any(not 0 <= axis < rank for axis in axes):
        raise Error(f"axes {list(axes)} do not fit a tensor of rank {rank}")
