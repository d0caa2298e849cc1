"""Scheduled stages as Halide pipelines."""
