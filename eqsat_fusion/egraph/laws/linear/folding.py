"""Applies ops to terms. Constants fold whatever their size: the search has bounded their growth."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from eqsat_fusion.egraph.laws.linear.axes import extent
from eqsat_fusion.egraph.laws.linear.expressions import Indicator
from eqsat_fusion.egraph.store.folding import is_faithful
from eqsat_fusion.egraph.store.terms import Refused, Terms, require
from eqsat_fusion.errors import Error
from eqsat_fusion.ir.constants import Constant
from eqsat_fusion.ir.evaluate import fold
from eqsat_fusion.ir.ops import OPS
from eqsat_fusion.ir.types import TensorType


def applied(terms: Terms, op: str, operands: Sequence[int], **attrs: Any) -> int:
    constants = [constant for x in operands if (constant := terms[x].constant) is not None]
    if len(constants) < len(operands):
        return terms.apply(op, *operands, **attrs)
    try:
        settings = OPS[op].attrs(attrs)
        constant = fold(op, settings, constants)
    except Error as error:
        raise Refused(f"{op}: {error}") from None
    require(constant.type.is_static and is_faithful(constant), f"folding {op} would overflow")
    constant.is_merged = True
    return terms.constant(constant, ("merged", op, settings, *operands))


def indicator(terms: Terms, x: Indicator, dtype: np.dtype) -> int:
    shape = tuple(map(extent, x.layout))

    def load() -> np.ndarray:
        indices = np.ix_(*map(np.arange, shape))
        weighted = sum(k * index for k, index in zip(x.coefficients, indices, strict=True))
        return np.asarray(weighted == x.total).astype(dtype)

    require(math.prod(shape) < 1 << 28, "the indicator is too large")
    return terms.constant(
        Constant(TensorType(shape, dtype), load, is_merged=True), (shape, *x.key[2:], dtype)
    )
