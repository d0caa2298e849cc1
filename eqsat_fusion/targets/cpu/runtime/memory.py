"""Buffers, and where they lie: those that are not live together share memory."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import halide as hl
import numpy as np

from eqsat_fusion.ir.dims import ceil_div
from eqsat_fusion.ir.strided import Strided
from eqsat_fusion.targets.addresses import ALIGNMENT, Arena
from eqsat_fusion.targets.cpu.codegen.values import stored_dtype


@dataclass(eq=False)
class Storage:
    """Flat memory, live from the step `first` to the step `last`."""

    dtype: np.dtype
    size: int
    load: Callable[[], np.ndarray] | None = None  # for a constant
    first: int = -1
    last: int = -1
    array: Any = None
    # The argument lists that it stands in, each with the position, and the view unless flat.
    uses: list[tuple[list[Any], int, Strided | None]] = field(default_factory=list)

    @property
    def bytes(self) -> int:
        return ceil_div(self.size * self.dtype.itemsize, ALIGNMENT) * ALIGNMENT

    def use_in(self, step: int) -> None:
        self.first, self.last = step if self.first < 0 else self.first, step

    def attach(self, memory: np.ndarray, is_lasting: bool = False) -> None:
        """Use the start of a contiguous, writeable array."""
        self.array = memory.reshape(-1).view(self.dtype)[: self.size]
        plain = self.array.view(stored_dtype(self.dtype))
        for arguments, position, view in self.uses:
            array = view.of(plain) if view else plain
            # A Buffer is passed faster than an array, but takes longer to make than one call saves.
            arguments[position] = hl.Buffer(array) if is_lasting else array

    def detach(self) -> None:
        self.array = None
        for arguments, position, _ in self.uses:
            arguments[position] = None


class StorageView(NamedTuple):
    storage: Storage
    view: Strided

    def read(self) -> np.ndarray:
        return self.view.of(self.storage.array)


def aligned_bytes(count: int) -> np.ndarray:
    memory = np.empty(count + ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % ALIGNMENT :][:count]


def allocate_apart(storages: Sequence[Storage]) -> None:
    """In one block, which is large enough for the system to give it huge pages."""
    memory = aligned_bytes(sum(storage.bytes for storage in storages))
    for storage in storages:
        storage.attach(memory[: storage.bytes], is_lasting=True)
        memory = memory[storage.bytes :]


def allocate_shared(storages: Sequence[Storage]) -> int:
    """Each takes the lowest place that is free when it is first written. Returns the bytes."""
    arena = Arena()
    places = {
        storage: arena.place(storage.bytes, storage.first, storage.last)
        for storage in sorted(storages, key=lambda storage: storage.first)
    }
    memory = aligned_bytes(max((place.end for place in places.values()), default=0))
    for storage, (start, end) in places.items():
        storage.attach(memory[start:end], is_lasting=True)
    return memory.size


class OutputPool:
    """Memory for one output. It is used again once the caller holds no array in it.

    Fresh pages cost more than most memory-bound kernels do.
    """

    # One for the result that a loop still holds, and one for its next call.
    MOST_SPARE = 2

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self._spare: list[np.ndarray] = []

    def attach(self) -> None:
        memory = self._spare.pop() if self._spare else aligned_bytes(self.storage.bytes)
        # Every view of an array over a memoryview keeps that array alive.
        lease = np.frombuffer(memory.data, np.uint8)
        weakref.finalize(lease, _keep, self._spare, memory)
        self.storage.attach(lease)


def _keep(spare: list[np.ndarray], memory: np.ndarray) -> None:
    if len(spare) < OutputPool.MOST_SPARE:
        spare.append(memory)
