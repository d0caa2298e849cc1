"""The accelerator's instructions, and their lines of text."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from eqsat_fusion.ir.strided import Box, Strided, volume
from eqsat_fusion.ir.types import Attrs
from eqsat_fusion.kernel.description import Product
from eqsat_fusion.targets.npu.hardware import rates
from eqsat_fusion.targets.npu.tiling.nest import Engine

MNEMONICS = {
    Engine.LOAD: "LOAD",
    Engine.MATRIX: "EXEC",
    Engine.VECTOR: "VECTOR",
    Engine.STORE: "STORE",
}


class Tile(NamedTuple):
    """The part `box` of a buffer at `address`, which holds the box `held` of a value, densely."""

    value: int
    dtype: np.dtype
    itemsize: float  # as the machine counts it
    address: int
    held: Box
    box: Box

    @property
    def end(self) -> int:
        return self.address + rates.whole_bytes(volume(self.held) * self.itemsize)


class Remote(NamedTuple):
    """The far end of a transfer: a box of a strided view of one of the kernel's tensors."""

    port: int
    view: Strided
    itemsize: float
    layout: rates.Layout
    box: Box


class Operation(NamedTuple):
    op: str
    attrs: Attrs
    shapes: tuple[tuple[int, ...], ...]  # of the whole output, then of the whole inputs


class Chunk(NamedTuple):
    """One of the `of` parts of a reduced axis. All but the first merge into the target."""

    number: int = 0
    of: int = 1
    share: float = 1.0  # of the elements seen so far


class Uop(NamedTuple):
    """One instruction.

    A load copies `remote` to `target`, or gathers from it by the indices in `sources`. A store
    copies its source to `remote`, through an activation if it has an operation; one with a chunk
    spills the sums so far, which a load from that output brings back. The array and
    the vector unit compute `target` from `sources`, which are tiles or one-element arrays.
    """

    engine: Engine
    position: tuple[int, ...]  # among the tiles of its tensor; for the array, then the chunk's
    target: Tile | None
    sources: tuple[Tile | np.ndarray, ...] = ()
    remote: Remote | None = None
    operation: Operation | None = None
    chunk: Chunk = Chunk()
    product: Product | None = None

    @property
    def tiles(self) -> list[Tile]:
        """What it reads from SRAM."""
        return [source for source in self.sources if isinstance(source, Tile)]


class BoundUop(NamedTuple):
    """A uOp within a launch. `str` gives its line of the listing."""

    uop: Uop
    tensors: tuple[str, ...]
    show_addresses: bool

    @property
    def kind(self) -> str:
        return MNEMONICS[self.uop.engine]

    def __str__(self) -> str:
        return line_start(self.uop, self.tensors) + line_end(self.uop, self.show_addresses)

    def __repr__(self) -> str:
        return f"<{self}>"


def line_start(uop: Uop, tensors: Sequence[str]) -> str:
    """Up to its position: the tensor that it moves, or the op that the vector unit applies."""
    name = ""
    if uop.remote is not None:
        name = printable(tensors[uop.remote.port])
    elif uop.operation is not None and uop.engine is Engine.VECTOR:
        name = uop.operation.op
    return f"{MNEMONICS[uop.engine]} {name}("


def line_end(uop: Uop, show_addresses: bool) -> str:
    separator = "," if uop.engine is Engine.MATRIX else ", "
    words = [f"{separator.join(map(str, uop.position))})"]
    near = uop.target or uop.sources[0]
    if uop.remote and isinstance(near, Tile):
        parts = zip(near.box, near.held, strict=False)
        words[0] += "".join(f"[{part[0]}:{part[1]}]" for part, held in parts if part != held)
    if uop.remote and uop.operation:
        words.append(uop.operation.op)
    if show_addresses:
        words += [f"{tile.address:#06x}" for tile in uop.tiles]
        if uop.target:
            words.append(f"-> {uop.target.address:#06x}")
    return " ".join(words)


def printable(name: str) -> str:
    """A name on one line, whatever the model called it."""
    return name if name.isprintable() else repr(name)
