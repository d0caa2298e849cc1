"""Compiles a plan to vectorised, threaded machine code, through Halide."""

from __future__ import annotations

import numbers
import os
from typing import TYPE_CHECKING

from eqsat_fusion.errors import Error, import_extra
from eqsat_fusion.files import PathLike
from eqsat_fusion.targets.cpu.runtime.file import read_image
from eqsat_fusion.targets.cpu.runtime.program import NativeProgram

if TYPE_CHECKING:
    from eqsat_fusion.fusion.plan import Plan

__all__ = ["NativeProgram", "compile_plan", "load"]
MOST_THREADS = 256


def checked_threads(threads: int | None) -> int:
    """None stands for the cores that this process may use."""
    if threads is None:
        has_affinity = hasattr(os, "sched_getaffinity")
        cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
        return min(cores, MOST_THREADS)
    is_whole = isinstance(threads, numbers.Integral) and not isinstance(threads, bool)
    if not is_whole or not 1 <= threads <= MOST_THREADS:
        raise Error(f"threads is {threads!r}; expected a whole number from 1 to {MOST_THREADS}")
    return int(threads)


def compile_plan(
    plan: Plan, threads: int | None = None, math: str = "reassociate"
) -> NativeProgram:
    threads = checked_threads(threads)
    import_extra("halide", "cpu")
    from eqsat_fusion.targets.cpu.driver.routines import compile_image

    return NativeProgram(compile_image(plan, threads, is_exact=math == "exact"), threads)


def load(path: PathLike, threads: int | None = None) -> NativeProgram:
    """A program that `save` has written. The file is machine code: load only one that you trust."""
    threads = checked_threads(threads)
    return NativeProgram(read_image(path), threads)
