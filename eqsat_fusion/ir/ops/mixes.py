"""Small constant matrices applied to whole tensors: the transforms of Winograd and Strassen."""

from typing import Any

import numpy as np

from eqsat_fusion.ir.dims import Shape
from eqsat_fusion.ir.ops.spec import REQUIRED, Kind, aligned, define
from eqsat_fusion.ir.types import Attrs, TensorType, broadcast_shapes, common_dtype
from eqsat_fusion.kernel.description import Description


def mix_matrix(attrs: Attrs) -> np.ndarray:
    """Its last axis is that of the parts."""
    return np.reshape(attrs["matrix"], (*attrs["rows"], -1))


def _mix_type(attrs: Attrs, *parts: TensorType) -> TensorType:
    shape = broadcast_shapes(attrs["rows"], *(part.shape for part in parts))
    return TensorType(shape, common_dtype(*parts))


def _mix(_: Attrs, output: Shape, *parts: Shape) -> Description:
    return Description([aligned(output, part) for part in parts], blended=len(parts))


def _mixed(attrs: Attrs, _: Any, *parts: np.ndarray) -> Any:
    matrix = mix_matrix(attrs).astype(parts[0].dtype)
    return sum(matrix[..., place] * part for place, part in enumerate(parts))


# Σ matrix[…, j] · parts[j]. The matrix's rows have the shape `rows`, and broadcast with the parts.
define(
    "Mix",
    Kind.MOVE,
    (1, None),
    defaults={"matrix": REQUIRED, "rows": REQUIRED},
    infer=_mix_type,
    description=_mix,
    move=_mixed,
    internal=True,
)
