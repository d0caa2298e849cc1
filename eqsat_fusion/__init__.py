"""An equality-saturation optimizer that fuses tensor programs."""

from eqsat_fusion import examples, ops
from eqsat_fusion.api import Result, Saturated, optimize, saturate
from eqsat_fusion.errors import Error
from eqsat_fusion.explore import plots
from eqsat_fusion.ir.custom import define_op
from eqsat_fusion.ir.graph import Graph
from eqsat_fusion.ir.tensor import Tensor
from eqsat_fusion.sweeps import SweepTable, sweep
from eqsat_fusion.targets.npu.hardware import Hardware
from eqsat_fusion.targets.npu.program import Program
from eqsat_fusion.targets.npu.sim.simulation import Simulation

__all__ = [
    "Error",
    "Graph",
    "Hardware",
    "Program",
    "Result",
    "Saturated",
    "Simulation",
    "SweepTable",
    "Tensor",
    "define_op",
    "examples",
    "ops",
    "optimize",
    "plots",
    "saturate",
    "sweep",
]
