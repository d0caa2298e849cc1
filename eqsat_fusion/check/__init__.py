"""Checks a written model, or a compiled or simulated program, against the input model."""

from eqsat_fusion.check.given import read_inputs
from eqsat_fusion.check.trials import reference_outputs
from eqsat_fusion.check.verdict import check_export, check_runner

__all__ = ["check_export", "check_runner", "read_inputs", "reference_outputs"]
