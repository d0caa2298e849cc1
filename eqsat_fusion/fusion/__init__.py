"""Kernel candidates, and the plan that is chosen from them. A target gives their prices."""
