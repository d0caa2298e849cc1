"""Has Halide turn a scheduled Func into object code for this processor."""

import functools
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import halide as hl

LLVM_OPTIONS = "HL_LLVM_ARGS"  # read once, when Halide first compiles


def host_target(has_large_buffers: bool) -> Any:
    """Threads and memory come from our own runtime, which the user context leads to."""
    features = hl.TargetFeature
    target = hl.get_jit_target_from_environment().without_feature(features.JIT)
    for feature in (features.NoRuntime, features.UserContext, features.NoBoundsQuery):
        target = target.with_feature(feature)
    return target.with_feature(features.LargeBuffers) if has_large_buffers else target


def object_code(func: Any, arguments: Sequence[Any], name: str, target: Any) -> bytes:
    _start_llvm()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.o")
        func.compile_to_object(str(path), list(arguments), name, target)
        return path.read_bytes()


@functools.cache
def _start_llvm() -> None:
    """Without its SLP vectoriser, for which Halide has no switch but this.

    That pass moves the addresses of a tile's rows into vectors, and can halve a product's speed.
    """
    given = os.environ.get(LLVM_OPTIONS)
    os.environ.setdefault(LLVM_OPTIONS, "-vectorize-slp=false")
    try:
        hl.evaluate(hl.i32(0))
    finally:
        if given is None:
            del os.environ[LLVM_OPTIONS]
