"""Loads and runs compiled programs. It needs neither Halide nor the optimizer."""
