"""Kernel candidates, their tilings and costs, and the plan that is chosen from them."""
