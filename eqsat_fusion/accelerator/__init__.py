"""Tile uOps: lowering, scheduling, verifying, timing and executing them."""

from eqsat_fusion.accelerator.listing_reader import is_listing
from eqsat_fusion.accelerator.program import Program
from eqsat_fusion.accelerator.reports import Report
from eqsat_fusion.accelerator.schedules import SCHEDULES, lower
from eqsat_fusion.accelerator.simulation import Simulation

__all__ = ["SCHEDULES", "Program", "Report", "Simulation", "is_listing", "lower"]
