"""When an op on constants may become a constant."""

from collections.abc import Sequence

import ml_dtypes
import numpy as np

from eqsat_fusion.ir.constants import Constant
from eqsat_fusion.ir.dims import symbols
from eqsat_fusion.ir.evaluate import fold
from eqsat_fusion.ir.ops import OPS, Kind
from eqsat_fusion.ir.types import FLOATS, HALVES, Attrs, TensorType

SMALL_ELEMENTS = 4096  # constants up to this size are read freely, and may be made from less


def folded(
    op: str, attrs: Attrs, inputs: Sequence[Constant], result: TensorType
) -> Constant | None:
    """The lazy constant, unless it would be larger than what it is made from."""
    if not result.is_static or symbols(tuple(attrs.values())):
        return None
    if result.size > max(SMALL_ELEMENTS, sum(constant.type.size for constant in inputs)):
        return None
    return fold(op, attrs, inputs)


def uniform_value(constant: Constant) -> float | None:
    """The number in every element, if there is one and a float64 holds it exactly."""
    array = constant.value()
    first = array.flat[0].item()
    if first != array.flat[-1] or float(first) != first:
        return None
    return float(first) if array.tobytes() == array.flat[0].tobytes() * array.size else None


def is_faithful(constant: Constant) -> bool:
    """Whether a fold that a rule asks for neither overflows nor loses its values to underflow."""
    recipe, dtype = constant.recipe, constant.type.dtype
    assert recipe is not None
    if dtype not in FLOATS or constant.absence or OPS[recipe.op].kind in (Kind.VIEW, Kind.MOVE):
        return True
    # By name from here: a description does not say how an op loses values.
    if recipe.op == "Mul" and dtype not in HALVES and constant.type.size > SMALL_ELEMENTS:
        # Shrinking a little is safe without reading the weights.
        factor = min(recipe.inputs, key=lambda operand: operand.type.size)
        if factor.type.size <= SMALL_ELEMENTS:
            sizes = np.abs(factor.value())
            if ((sizes <= 1) & (sizes >= 1e-6)).all():
                return True
    result = constant.value()
    if not np.isfinite(result).all():
        return False
    if recipe.op in ("Add", "Sub"):
        # (x + c) − c is how some models round.
        return bool(result.any() or not recipe.inputs[0].value().any())
    if recipe.op not in ("Mul", "Div", "MatMul", "Cast"):
        return True
    if recipe.op == "Mul" and dtype in HALVES and _loses_a_channel(result, recipe.inputs):
        return False
    smallest = float(ml_dtypes.finfo(dtype).smallest_normal)
    before = min(_share_below(operand.value(), smallest) for operand in recipe.inputs)
    allowed = max(_share_below(operand.value(), smallest) for operand in recipe.inputs) + before
    return _share_below(result, smallest) <= allowed + 0.02


def _loses_a_channel(weights: np.ndarray, factors: Sequence[Constant]) -> bool:
    """Whether all the weights of one input or output underflow, however few they are."""
    if weights.ndim < 2:
        return False
    a, b = (factor.value().astype(np.float32) for factor in factors)
    exact = a * b
    excess = np.abs(weights.astype(np.float32) - exact)
    excess -= 4 * float(ml_dtypes.finfo(weights.dtype).eps) * np.abs(exact)
    axes = set(range(weights.ndim))
    return any((excess.sum(tuple(axes - {axis})) > 0).any() for axis in axes)


def _share_below(array: np.ndarray, limit: float) -> float:
    return np.count_nonzero(np.abs(array) < limit) / max(array.size, 1)
