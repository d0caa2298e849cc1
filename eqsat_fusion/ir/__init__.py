"""Tensors, graphs, the op table and reference evaluation."""
