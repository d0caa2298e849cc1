"""Runs the rules in egglog, within limits."""
