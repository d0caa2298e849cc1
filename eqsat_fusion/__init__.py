"""An equality-saturation optimizer that fuses tensor programs."""

from eqsat_fusion import ops
from eqsat_fusion.errors import Error
from eqsat_fusion.ir.graph import Graph
from eqsat_fusion.ir.tensor import Tensor

__all__ = ["Error", "Graph", "Tensor", "ops"]
