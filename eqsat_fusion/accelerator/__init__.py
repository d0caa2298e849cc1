"""Tile uOps: lowering, scheduling, verifying, timing and executing them."""
