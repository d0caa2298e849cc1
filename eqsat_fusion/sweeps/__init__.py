"""Grids of runs: models × rule sets × hardware values × extractors."""

from eqsat_fusion.sweeps.run import sweep
from eqsat_fusion.sweeps.table import SweepTable

__all__ = ["SweepTable", "sweep"]
