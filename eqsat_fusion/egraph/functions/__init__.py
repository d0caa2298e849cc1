"""The functions that right-hand sides may call. Importing a family's module enters its own."""

from eqsat_fusion.egraph.functions import affine, norms, regroup, views, weights  # noqa: F401
from eqsat_fusion.egraph.functions.registry import FUNCTIONS

__all__ = ["FUNCTIONS"]
