"""Tests rules on numbers: each must fire in some example, and keep the values wherever it does."""

from eqsat_fusion.egraph.check.run import Verdict, check_rules

__all__ = ["Verdict", "check_rules"]
