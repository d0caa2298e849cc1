"""The constant terms that must stay where the model put them: epsilons and centring offsets."""

import numpy as np

from eqsat_fusion.ir.constants import Constant
from eqsat_fusion.ir.types import FLOATS, HALVES

# For float32 and wider, then for half precision. rules/arithmetic.egg repeats float32's two.
MAX_EPSILON, MAX_HALF_EPSILON = 1.001e-3, 0.05
MAX_OFFSET, MAX_HALF_OFFSET = 256, 4  # the rounding of one is under 2e-5, or 2 ulps of 1


def is_epsilon(term: Constant) -> bool:
    """Whether a term is tiny and of one sign: (1 − p) + ε is ε at p = 1, and (1 + ε) − p is 0."""
    if term.absence:
        return False
    values = term.value()
    has_one_sign = not ((values < 0).any() and (values > 0).any())
    return bool(has_one_sign and values.any() and np.array_equal(tiny_elements(term), values != 0))


def tiny_elements(term: Constant) -> np.ndarray:
    """Where a term could be an epsilon. Many a trained bias has such elements too."""
    if term.absence:
        return np.array(False)
    limit = MAX_HALF_EPSILON if term.type.dtype in HALVES else MAX_EPSILON
    sizes = np.abs(term.value().astype(np.float64))
    return (sizes > 0) & (sizes <= limit)


def is_offset(term: Constant) -> bool:
    """Whether a term is so large that it must cancel against what it is added to: x − 10⁶ is
    exact for an x near 10⁶, and x · s − 10⁶ · s is not."""
    if term.type.dtype not in FLOATS or term.absence:
        return False
    limit = MAX_HALF_OFFSET if term.type.dtype in HALVES else MAX_OFFSET
    return not np.all(np.abs(term.value()) <= limit)
