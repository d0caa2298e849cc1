"""Graph rewrites that prepare a kernel for native code."""
