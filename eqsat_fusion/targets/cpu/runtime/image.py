"""A compiled program as data: what the compiler hands to the runtime, and a file holds."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from eqsat_fusion.ir.dims import Dim, Shape
from eqsat_fusion.ir.tensor_type import TensorType

# The first registers. Nothing reads DISCARD.
NEXT, STATUS, TEAM, THREADS, DISCARD = range(5)
FIXED_REGISTERS = 5
MOST_ELEMENTS = 2**31 - 1  # of a tensor: Halide's indices have 32 bits


class Place(NamedTuple):
    """Where Python finds a tensor: dense at the address in a register, or else among its own."""

    name: str
    type: TensorType
    pointer: int | None = None
    slot: int | None = None  # of memory that holds nothing else, so that it can be given away
    constant: int | None = None  # its number among the image's
    reveals: tuple[tuple[int, int], ...] = ()  # its axes that are new symbols, with their registers


class HostStep(NamedTuple):
    """An op that Python runs. Kernels read those of its outputs that have a pointer."""

    node: str  # as JSON
    inputs: tuple[Place, ...]
    outputs: tuple[Place, ...]
    bodies: tuple[Routine, ...]
    dropped: tuple[str, ...]  # the tensors of Python's own that nothing later reads


class Failure(NamedTuple):
    """A check. Its message is text, sizes and shapes. None is the int64 that STATUS points at."""

    parts: tuple[str | Dim | Shape | None, ...]


class Launch(NamedTuple):
    """What a profile says of a kernel. The instruction `first` runs once each time."""

    first: int
    calls: tuple[int, ...]  # the instructions that do its work
    ops: tuple[str, ...]
    origins: tuple[str, ...]
    macs: Dim


class Extension(NamedTuple):
    """An output that starts with an input, by their numbers, and can grow in its memory."""

    input: int
    output: int
    axis: int
    capacity: int  # the register for that axis's length in such memory, or for 0


class Routine(NamedTuple):
    """The machine's code for a plan. Addresses in `registers` are `in_frame` or `in_weights`."""

    code: np.ndarray
    registers: np.ndarray
    in_frame: np.ndarray  # numbers of registers
    in_weights: np.ndarray
    functions: dict[str, int]  # the machine's and the kernels, each with its register
    slots: tuple[int, ...]
    sizes: dict[str, int]  # the register of each symbol
    inputs: tuple[Place, ...]
    outputs: tuple[Place, ...]
    # Why the machine stops at an instruction. At the last, it has finished.
    stops: dict[int, HostStep | Failure]
    launches: tuple[Launch, ...]
    extensions: tuple[Extension, ...] = ()


class Stored(NamedTuple):
    """A constant that Python reads: at an offset in the weights, or strings."""

    type: TensorType
    offset: int
    strings: tuple[str, ...] = ()


class Image(NamedTuple):
    routine: Routine
    output_names: tuple[str, ...]
    defaults: dict[str, int]  # the constants of the inputs that may be left out
    constants: tuple[Stored, ...]
    kernels: dict[str, bytes]
    weights: np.ndarray
    fallbacks: tuple[str, ...]
    scratch_bytes: int
