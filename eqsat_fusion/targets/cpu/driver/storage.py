"""Buffers, and where they lie: weights in one block, and the rest in slots that grow as needed."""

from __future__ import annotations

import contextlib
import mmap
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from eqsat_fusion.ir.constants import Constant
from eqsat_fusion.ir.dims import Dim, Shape, Symbolic, call, ceil_div, nominal
from eqsat_fusion.ir.strided import Strided
from eqsat_fusion.targets.addresses import ALIGNMENT
from eqsat_fusion.targets.cpu.codegen.values import stored_dtype
from eqsat_fusion.targets.cpu.driver.assembler import Assembler
from eqsat_fusion.targets.cpu.runtime.image import Stored

# Of Halide's halide_buffer_t, in words: its data, and its dimensions, which we put right after it.
HOST, DIMENSIONS, BUFFER_WORDS = 2, 5, 7
UPPER_HALF = 1 << 32
HUGE_PAGE = 1 << 21


@dataclass(eq=False)
class Storage:
    """Flat memory, live from the instruction `first` to `last`."""

    dtype: np.dtype
    size: Dim
    buffer: int  # the first register of its halide_buffer_t
    constant: Constant | None = None
    slot: int | None = None  # the register that will point at its slot
    is_alone: bool = False  # in that slot
    first: int = -1
    last: int = -1

    @property
    def pointer(self) -> int:
        return self.buffer + HOST


class StorageView(NamedTuple):
    storage: Storage
    view: Strided

    @classmethod
    def whole(cls, storage: Storage, shape: Any) -> StorageView:
        return cls(storage, Strided.dense(shape))

    def sliced(self, axis: int, start: Any, size: Any) -> StorageView:
        sizes, (_, strides, offset) = list(self.view.shape), self.view
        sizes[axis] = size
        return self._replace(view=Strided(tuple(sizes), strides, offset + start * strides[axis]))


def new_buffer(assembler: Assembler, dtype: np.dtype, rank: int) -> int:
    held = stored_dtype(dtype)
    # A type is its kind, its bits and its one lane.
    type_and_rank = "iuf".index(held.kind) | 8 * held.itemsize << 8 | 1 << 16 | rank * UPPER_HALF
    buffer = assembler.allocate(0, 0, 0, 0, type_and_rank, 0, 0, *[0, 0] * rank)
    assembler.point(buffer + DIMENSIONS, buffer + BUFFER_WORDS)
    return buffer


def describe(assembler: Assembler, buffer: int, shape: Shape, strides: Shape) -> None:
    """Each dimension is two words, innermost first: (minimum, extent) and (stride, flags)."""
    words = [
        word
        for size, step in zip(shape, strides, strict=True)
        for word in (step, size * UPPER_HALF)
    ]
    for register, word in enumerate(reversed(words), buffer + BUFFER_WORDS):
        if isinstance(word, Symbolic):
            assembler.move(assembler.size(word), register)
        else:
            assembler.registers[register] = word


def describe_flat(assembler: Assembler, storage: Storage) -> None:
    """Even empty storage has an element, at which careful code clamps its reads."""
    describe(assembler, storage.buffer, (call("max", storage.size, 1),), (1,))


def assign_slots(
    assembler: Assembler, scratch: Sequence[Storage], sizes: Mapping[str, int]
) -> tuple[dict[Storage, int], int]:
    """Storages that are not live together share a slot. Also gives the shared bytes at `sizes`."""
    slots: dict[Storage, int] = {}
    capacity: dict[int, int] = {}
    live: list[Storage] = []
    free: list[int] = []
    for storage in sorted(scratch, key=lambda storage: storage.first):
        free += [slots[each] for each in live if each.last < storage.first]
        live = [each for each in live if each.last >= storage.first]
        needed = nominal(storage.size, sizes) * storage.dtype.itemsize
        if storage.is_alone or not free:
            slot = assembler.allocate(0, 0)
        else:  # the closest fit, and of those the latest, which the cache may still hold
            slot = min(
                reversed(free), key=lambda at: (capacity[at] < needed, abs(capacity[at] - needed))
            )
            free.remove(slot)
        slots[storage] = slot
        assert storage.slot is not None
        assembler.point(storage.slot, slot)
        if not storage.is_alone:
            capacity[slot] = max(capacity.get(slot, 0), needed)
            live.append(storage)
    return slots, sum(capacity.values())


def _in_huge_pages(size: int) -> np.ndarray:
    """Zeros. Memory from the heap may have small pages already, which slow a product by a tenth."""
    if size < HUGE_PAGE or not hasattr(mmap, "MADV_HUGEPAGE"):
        memory = np.zeros(size + ALIGNMENT, np.uint8)
        return memory[-memory.ctypes.data % ALIGNMENT :][:size]
    pages = mmap.mmap(-1, size + 2 * HUGE_PAGE, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # a kernel without them
        pages.madvise(mmap.MADV_HUGEPAGE)
    memory = np.frombuffer(pages, np.uint8)
    return memory[-memory.ctypes.data % HUGE_PAGE :][:size]


class Weights:
    """The constants of a whole program, each once, in the order of their first use."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, tuple[int, Callable[[], np.ndarray]]] = {}
        self._bytes = 0
        self.stored: list[Stored] = []
        self._numbers: dict[Constant, int] = {}

    def offset(self, key: Hashable, size: int, load: Callable[[], np.ndarray]) -> int:
        if key not in self._entries:
            self._entries[key] = self._bytes, load
            self._bytes += ceil_div(max(size, 1), ALIGNMENT) * ALIGNMENT
        return self._entries[key][0]

    def plain(self, constant: Constant) -> int:
        size = constant.type.size * constant.type.dtype.itemsize
        return self.offset(constant, size, constant.value)

    def for_python(self, constant: Constant) -> int:
        if constant not in self._numbers:
            self._numbers[constant] = len(self.stored)
            if constant.type.dtype.hasobject:
                items = constant.value().ravel().tolist()
                strings = tuple(s.decode() if isinstance(s, bytes) else s for s in items)
                self.stored.append(Stored(constant.type, 0, strings))
            else:
                self.stored.append(Stored(constant.type, self.plain(constant)))
        return self._numbers[constant]

    def block(self) -> np.ndarray:
        memory = _in_huge_pages(self._bytes)
        for offset, load in self._entries.values():
            data = np.ascontiguousarray(load()).reshape(-1).view(np.uint8)
            memory[offset : offset + data.size] = data
        return memory
