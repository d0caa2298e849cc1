"""Lowers tiled kernels to uOps, and orders them."""
