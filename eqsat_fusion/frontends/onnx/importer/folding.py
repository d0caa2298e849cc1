"""Folds ops on constants, and ops on the small integer tensors that hold symbolic sizes."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from eqsat_fusion.errors import Error
from eqsat_fusion.frontends.onnx.foreign import OnnxOp
from eqsat_fusion.frontends.onnx.limits import MAX_FOLDED_ELEMENTS
from eqsat_fusion.ir.constants import CACHED_ELEMENTS, Constant, Recipe, absence_of
from eqsat_fusion.ir.dims import Dim, Symbolic, call, is_nonnegative
from eqsat_fusion.ir.evaluate import fold, keeps_packed
from eqsat_fusion.ir.ops import OPS, Kind
from eqsat_fusion.ir.types import Attrs, TensorType
from eqsat_fusion.kernel.interpreter import Frame

# Large constants are computed anew at each read, so the ops behind one read are bounded.
_MAX_STEPS = 64
MAX_SIZES = 64  # the longest tensor that is followed as a list of sizes

# Ops outside the table that are folded. Quantisation is absent on purpose: runtimes match on it.
FOLDED_FOREIGN = frozenset({
    "Acos", "Acosh", "AffineGrid", "Asin", "Asinh", "Atan", "Atanh", "Compress", "Cosh", "CumSum",
    "DepthToSpace", "Einsum", "EyeLike", "GatherElements", "GridSample", "IsInf", "LpNormalization",
    "Mean", "NonZero", "OneHot", "Range", "ReduceL1", "ReduceL2", "ReduceSumSquare", "Resize",
    "ScatterElements", "ScatterND", "Sinh", "SpaceToDepth", "Tan", "Tile", "Trilu",
})  # fmt: skip
_TRIED_ELEMENTS = 1 << 22  # up to here, such an op is run at once, to see that it can be


class Folder:
    """Small results are computed at once, and large ones when they are read."""

    def __init__(self) -> None:
        self._steps: dict[Constant, int] = {}

    def table_op(self, op: str, attrs: Attrs, inputs: Sequence[Constant]) -> Constant | None:
        return None if keeps_packed(op, inputs) else self._admitted(fold(op, attrs, inputs), inputs)

    def foreign_op(
        self, foreign: OnnxOp, inputs: Sequence[Constant], result: TensorType
    ) -> Constant | None:
        """None where no runtime can run it: the node then stays, for one that can."""
        op = foreign.proto.op_type

        def load() -> np.ndarray:
            arrays = [constant.value() for constant in inputs]
            if op == "Range" and result.dtype.kind == "i":
                return np.arange(*(array.item() for array in arrays), dtype=result.dtype)
            # On a copy, so that the recipe does not keep a runtime's session alive.
            return np.asarray(dataclasses.replace(foreign).evaluate_alone(arrays)[0], result.dtype)

        recipe = Recipe(op, tuple(inputs), Attrs(), foreign)
        elements = sum(constant.type.size for constant in inputs)
        if not result.is_static and op not in ("NonZero", "Compress"):
            return None
        if absence := absence_of(inputs):
            return self._admitted(Constant(result, load, recipe, absence=absence), inputs)
        if elements + (result.size if result.is_static else 0) > _TRIED_ELEMENTS:
            return self._admitted(Constant(result, load, recipe), inputs)
        try:
            array = load()
        except Error:
            return None
        found = TensorType(array.shape, array.dtype)
        if array.size <= CACHED_ELEMENTS:
            return Constant(found, lambda: array, recipe)
        return self._admitted(Constant(found, load, recipe), inputs)

    def _admitted(self, result: Constant, inputs: Sequence[Constant]) -> Constant | None:
        if not result.type.is_static:
            return None
        read = sum(constant.type.size for constant in inputs)
        steps = sum(self._steps.get(constant, 0) for constant in inputs)
        if result.type.size > max(read, MAX_FOLDED_ELEMENTS) or steps >= _MAX_STEPS:
            return None
        if not (steps or result.absence) and max(read, result.type.size) <= CACHED_ELEMENTS:
            result.value()
        else:
            self._steps[result] = steps + 1
        return result


def _quotient(a: Dim, b: Dim, nonnegative: Collection[Dim]) -> Dim | None:
    """Div truncates, which is floor division only where the dividend cannot be negative."""
    is_floor = is_nonnegative(a) or any(is_nonnegative(a - known) for known in nonnegative)
    return a // b if is_floor and is_nonnegative(b) and b != 0 else None


def _remainder(a: Dim, b: Dim, nonnegative: Collection[Dim]) -> Dim | None:
    quotient = _quotient(a, b, nonnegative)
    return None if quotient is None else a - quotient * b


def _less(a: Dim, b: Dim) -> bool | None:
    return True if is_nonnegative(b - a - 1) else False if is_nonnegative(a - b) else None


def _equal(a: Dim, b: Dim) -> bool | None:
    return True if a == b else False if _less(a, b) or _less(b, a) else None


_ON_SIZES: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Div": _quotient,
    "Mod": _remainder,
    "Abs": lambda a: a if is_nonnegative(a) else None,
    "Min": lambda a, b: call("min", a, b),
    "Max": lambda a, b: call("max", a, b),
    "Cast": lambda a: a,
    "Equal": _equal,
    "Less": _less,
    "Greater": lambda a, b: _less(b, a),
    "LessOrEqual": lambda a, b: _less(a, b + 1),
    "GreaterOrEqual": lambda a, b: _less(b, a + 1),
    "Where": lambda condition, a, b: a if condition else b,
}


def on_sizes(
    op: str,
    attrs: Attrs,
    arrays: Sequence[np.ndarray],
    result: TensorType,
    nonnegative: Collection[Dim],
) -> np.ndarray | None:
    """A table op on object arrays of dimensions, or None where its value is not known."""
    if not result.is_static or result.size > MAX_SIZES:
        return None
    if result.dtype.name not in ("int32", "int64", "bool") or attrs.get("to") == "bool":
        return None
    if op in _ON_SIZES:
        function = _ON_SIZES[op]
        if op in ("Div", "Mod"):
            function = functools.partial(function, nonnegative=nonnegative)
        values = np.array(np.frompyfunc(function, len(arrays), 1)(*arrays), object)
        return None if any(v is None or is_unwieldy(v) for v in values.flat) else values
    spec, frame = OPS[op], Frame.whole(result.sizes, *(array.shape for array in arrays))
    if op == "Gather" and not has_symbols(arrays[1]):
        arrays = [arrays[0], arrays[1].astype(np.int64)]
    elif spec.kind is Kind.REDUCTION and spec.description:
        # Sizes can be added and multiplied, but not compared or divided.
        reducer = spec.describe(attrs, *frame.shapes).reducer
        if reducer is None or reducer.selects or reducer.finish:
            return None
    elif spec.kind is not Kind.VIEW and op != "Concat":
        return None
    return spec.run(attrs, frame, arrays, np.dtype(object))


def has_symbols(values: np.ndarray) -> bool:
    return Symbolic in map(type, values.flat)


def is_unwieldy(dim: Dim) -> bool:
    """Whether a size has grown so that a new name serves better; expressions can double an op."""
    return isinstance(dim, Symbolic) and len(repr(dim)) > 1000
