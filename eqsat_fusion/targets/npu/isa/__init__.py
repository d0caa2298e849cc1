"""The accelerator's uOps and programs, and the verifier."""
