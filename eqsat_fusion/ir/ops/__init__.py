"""The op table. Importing a family's module enters its ops."""

from eqsat_fusion.ir.ops import (  # noqa: F401
    attention,
    contractions,
    elementwise,
    integer_products,
    mixes,
    moves,
    norms,
    online_softmax,
    quantised,
    reductions,
    views,
    windows,
)
from eqsat_fusion.ir.ops.spec import OPS, Kind, OpSpec

__all__ = ["OPS", "Kind", "OpSpec"]
