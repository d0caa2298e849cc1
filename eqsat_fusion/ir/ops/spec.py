"""What the op table says about an op. Every later stage reads this, and nothing else."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from eqsat_fusion.errors import Error
from eqsat_fusion.ir.dims import Shape
from eqsat_fusion.ir.strided import Strided
from eqsat_fusion.ir.types import HALVES, NARROW, Attrs, TensorType, widened
from eqsat_fusion.kernel import bounds, interpreter, numpy_math
from eqsat_fusion.kernel.description import WHOLE, AccessMap, Description, Maps, Product
from eqsat_fusion.kernel.interpreter import Frame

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


def _nothing(*_: Any) -> None:
    return None


@dataclass(frozen=True, eq=False)
class OpSpec:
    """One op. It has a `description`, or else it can `expand` into ops that have."""

    name: str
    kind: Kind
    arity: tuple[int, int | None]  # fewest and most inputs; optional ones come last
    infer: Callable[..., TensorType]  # (attrs, *types)
    defaults: Mapping[str, Any] = field(default_factory=dict)  # every attribute, or REQUIRED
    description: Callable[..., Description] | None = None  # (attrs, output shape, *input shapes)
    # (attrs, *tensors): the same value from simpler ops, or None where it is simple already.
    expand: Callable[..., Any] = _nothing
    # (attrs, *tensors): the value from ONNX's ops, for a target that has no form for this one.
    decompose: Callable[..., Any] | None = None
    # (attrs, frame, *arrays): picks the elements of a tile, where the access maps only bound them.
    move: Callable[..., Any] | None = None
    cycles: float = 1  # of one vector lane, for each term
    restride: Callable[[Attrs, Strided], Strided | None] | None = None  # for a view
    keeps_order: bool = False  # a view that leaves the elements in row-major order
    on_store: bool = False  # an activation that the store engine applies
    is_quantised: bool = False  # it reads or writes levels that stand for real numbers
    # Its operands as constants are packed weights, which it must not be folded into.
    unpacks: bool = False
    digest: str = ""  # of the definition, if it is a user's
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
        return _inferred(self, attrs, *types)

    def describe(self, attrs: Attrs, *shapes: Shape) -> Description:
        """Here and below, the shapes are the output's and then the inputs'."""
        return _derived(self, attrs, shapes).description

    def regions(self, attrs: Attrs, *shapes: Shape) -> Maps:
        return _derived(self, attrs, shapes).regions

    def taps(self, attrs: Attrs, *shapes: Shape) -> Any:
        return _derived(self, attrs, shapes).taps if self.description else 1

    def product(self, attrs: Attrs, *shapes: Shape) -> Product | None:
        return _derived(self, attrs, shapes).product if self.description else None

    def run(
        self, attrs: Attrs, frame: Frame, arrays: Sequence[np.ndarray], dtype: np.dtype
    ) -> np.ndarray:
        """Evaluate a tile. Half precision computes in float32 and rounds once."""
        if self.kind not in (Kind.VIEW, Kind.GATHER):
            arrays = in_float32(arrays)
        with np.errstate(all="ignore"):
            if self.move is not None:
                result = self.move(attrs, frame, *arrays)
            elif self.kind is Kind.ELEMENTWISE:  # numpy's broadcasting follows these maps
                result = self.describe(attrs, *frame.shapes).body(numpy_math, *arrays)
                result = interpreter.spread(result, frame.output_shape)
            else:
                result = interpreter.evaluate(self.describe(attrs, *frame.shapes), frame, arrays)
            return np.asarray(result).astype(dtype, copy=False)


@functools.lru_cache(1 << 12)  # the kernels that are priced repeat the same few ops
def _inferred(spec: OpSpec, attrs: Attrs, *types: TensorType) -> TensorType:
    # By name: a body does not show that it keeps each value.
    only_carries = spec.kind in (Kind.VIEW, Kind.MOVE, Kind.GATHER) or spec.name == "Cast"
    if not (spec.is_quantised or only_carries):
        for operand in (each for each in types if each.known_dtype in NARROW):
            raise Error(f"{operand.dtype} has no arithmetic; dequantize it first")
    return spec.infer(attrs, *types)


class _Derived(NamedTuple):
    description: Description
    regions: Maps
    taps: Any
    product: Product | None


@functools.lru_cache(1 << 12)
def _derived(spec: OpSpec, attrs: Attrs, shapes: tuple[Shape, ...]) -> _Derived:
    if spec.description is None:
        raise Error(f"{spec.name} has no description of its own; expand it first")
    found = spec.description(attrs, *shapes)
    return _Derived(
        found, bounds.regions(found, *shapes), found.taps, found.product(len(shapes[0]))
    )


OPS: dict[str, OpSpec] = {}


def define(name: str, kind: Kind, arity: int | tuple[int, int | None], **fields: Any) -> None:
    OPS[name] = OpSpec(name, kind, (arity, arity) if isinstance(arity, int) else arity, **fields)


def rounding_once(expand: Callable[..., Any]) -> Callable[..., Any]:
    """The expansion, with half precision kept in float32 from its operands to its result."""

    def rounded(attrs: Attrs, x: Any, *others: Any) -> Any:
        wide = (operand.astype(widened(operand.dtype)) for operand in (x, *others))
        return expand(attrs, *wide).astype(x.dtype)

    return rounded


def in_float32(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    return [x.astype(np.float32) if x.dtype in HALVES else x for x in arrays]


def aligned(output: Shape, operand: Shape) -> list[AccessMap]:
    """The access maps of an operand that is broadcast, as in numpy, to the output."""
    first = len(output) - len(operand)
    return [WHOLE if size == 1 else AccessMap(axis) for axis, size in enumerate(operand, first)]


def check_axes(axes: Sequence[int], rank: int) -> None:
    if list(axes) != sorted(set(axes)) or any(not 0 <= axis < rank for axis in axes):
        raise Error(f"axes {list(axes)} do not fit a tensor of rank {rank}")
