"""Layouts, stages, register tiles and their placement."""
