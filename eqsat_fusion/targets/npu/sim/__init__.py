"""Times and executes uOps."""
