"""An equality-saturation optimizer that fuses tensor programs.

Each name is imported when it is first used, so that `load` starts without the optimizer.
"""

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from eqsat_fusion import examples, ops
    from eqsat_fusion.api import Result, Saturated, optimize, saturate
    from eqsat_fusion.errors import Error
    from eqsat_fusion.explore import plots
    from eqsat_fusion.ir.custom import define_op
    from eqsat_fusion.ir.graph import Graph
    from eqsat_fusion.ir.tensor import Tensor
    from eqsat_fusion.sweeps import SweepTable, sweep
    from eqsat_fusion.targets.cpu import load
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
    "load",
    "ops",
    "optimize",
    "plots",
    "saturate",
    "sweep",
]

_MODULES = {
    "api": ("Result", "Saturated", "optimize", "saturate"),
    "errors": ("Error",),
    "ir.custom": ("define_op",),
    "ir.graph": ("Graph",),
    "ir.tensor": ("Tensor",),
    "sweeps": ("SweepTable", "sweep"),
    "targets.cpu": ("load",),
    "targets.npu.hardware": ("Hardware",),
    "targets.npu.program": ("Program",),
    "targets.npu.sim.simulation": ("Simulation",),
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return globals().setdefault(
                name, getattr(importlib.import_module(f"{__name__}.{module}"), name)
            )
    module = f"{__name__}.explore.plots" if name == "plots" else f"{__name__}.{name}"
    if not name.isidentifier() or not importlib.util.find_spec(module):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(module)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
