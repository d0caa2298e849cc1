"""The functions that right-hand sides may call. Importing a family's module enters its own."""

from eqsat_fusion.egraph.functions import (  # noqa: F401
    affine,
    layouts,
    norms,
    quantised,
    regroup,
    rounding,
    views,
    weights,
)
from eqsat_fusion.egraph.functions.registry import FUNCTIONS

__all__ = ["FUNCTIONS"]
