"""Turns a plan into code for the machine of runtime/machine.ll, which calls its kernels."""
