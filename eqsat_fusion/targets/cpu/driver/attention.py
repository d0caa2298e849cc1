"""Attention as a loop over blocks of queries, each of which visits only the keys that it sees."""

import functools
from typing import Any

import numpy as np

from eqsat_fusion.ir.constants import Constant
from eqsat_fusion.ir.dims import Dim, Shape, Symbolic, call, product, symbol, symbols
from eqsat_fusion.ir.evaluate import evaluate
from eqsat_fusion.ir.graph import Graph
from eqsat_fusion.ir.strided import Strided
from eqsat_fusion.ir.types import INT64, TensorType, widened
from eqsat_fusion.targets.cpu.codegen.kernels import as_text
from eqsat_fusion.targets.cpu.driver.pieces import Pieces
from eqsat_fusion.targets.cpu.driver.storage import StorageView
from eqsat_fusion.targets.cpu.hints import is_fixed
from eqsat_fusion.targets.cpu.rewrite.attention import Attention, find_attention
from eqsat_fusion.targets.cpu.schedule.layouts import row_gap

BLOCK = 48  # queries; whole register tiles, whose scores for 2,048 keys fit the cache
FEW_QUERIES = 4  # up to so many do not pay for transposing the keys
FEWEST_FIXED_QUERIES = 256  # below it, the blocks that a mask removes do not pay for the loop
LIKELY_KEYS = 1024  # if their number is open; short rows matter less
# All layers use the same symbols, and so the same kernels. No model has such names.
_START, _ROWS, _FIRST, _KEYS = "\0first query", "\0queries", "\0first key", "\0keys"


def attention_in_blocks(pieces: Pieces) -> Attention | None:
    """The kernel's first, if a mask can remove keys, or few queries may meet many keys."""
    attention = find_attention(pieces.kernel)
    # Keys or values that are weights stay packed, and in their stored width, in plain products.
    if attention is None or any(pieces.is_constant(x) for x, _ in attention.operands[1:3]):
        return None
    queries = attention.axes[-1]
    if isinstance(queries, Symbolic):
        if queries != attention.keys:
            return attention
    elif queries < FEWEST_FIXED_QUERIES:
        return None
    return attention if _live_keys(attention, pieces.linker.compiler.is_exact) else None


def emit_attention(attention: Attention, pieces: Pieces) -> StorageView:
    return _Blocks(attention, pieces).emit()


def _shapes(attention: Attention) -> list[Shape]:
    """Of the operands, with one spelling for the number of keys."""
    queries, keys, values, *sides = (shape for _, shape in attention.operands)
    count = attention.keys
    sides = [(*shape[:-1], 1 if shape[-1] == 1 else count) for shape in sides]
    return [queries, (*keys[:-1], count), (*values[:-2], count, values[-1]), *sides]


@functools.lru_cache(1 << 6)
def _live_keys(attention: Attention, is_exact: bool) -> Graph | None:
    return None if is_exact else attention.live_keys(_shapes(attention))


_restated = functools.lru_cache(1 << 7)(Attention.restated)


@functools.lru_cache(1 << 7)
def _largest(*types: TensorType) -> Graph:
    graph = Graph()
    for x in [graph.add_input("x", each) for each in types]:
        top = x.apply("ReduceMax", axes=tuple(range(x.ndim)), keepdims=False)
        graph.outputs.append(("y", top.astype(INT64)))
    return graph


class _Blocks:
    def __init__(self, attention: Attention, pieces: Pieces) -> None:
        self.attention, self.queries = attention, attention.axes[-1]
        self.linker, self.assembler = pieces.linker, pieces.linker.assembler
        tensors = [x for x, _ in attention.operands]
        stored = [*pieces.store(tensors[:3]), *map(pieces.shared, tensors[3:])]
        shaped = map(self.linker.reshape, stored, (shape for _, shape in attention.operands))
        self.operands = [*map(self._broadcast, shaped, _shapes(attention))]
        self.ends = self._ends()
        # The queries' axis comes right after the batch's, as it does once the heads are joined.
        *outer, rows, width = range(len(attention.axes) + 1)
        order = [*outer[:1], rows, *outer[1:], width]
        shape = (*attention.axes, tensors[2].shape[-1])
        self.result = self._new(widened(attention.result.dtype), shape, order)

    def emit(self) -> StorageView:
        assembler = self.assembler
        if is_fixed(self.queries):
            self._by_blocks()
        else:
            are_many = assembler.size(call("max", self.queries - FEW_QUERIES, 0))
            with assembler.only_if(are_many):
                self._by_blocks()
            with assembler.only_if(are_many, holds=False):
                self._loop(1, self.operands)
        return self.linker.reshape(self.result, self.attention.result.shape)

    def _by_blocks(self) -> None:
        """A group's heads go one by one, or their scores together would outgrow the cache."""
        queries, keys, values, *sides = self.operands
        shared = (self._transposed(keys), values)
        heads = self.attention.axes[:-1]
        own = [self._broadcast(x, (*heads, *x.view.shape[-2:])) for x in shared]
        self._loop(BLOCK, [queries, *own, *sides])

    def _broadcast(self, x: StorageView, shape: Shape) -> StorageView:
        return x if x.view.shape == shape else self.linker.apply("Expand", x, shape=shape)

    def _new(self, dtype: np.dtype, shape: Any, order: list[int], gap: Dim = 0) -> StorageView:
        sizes = [shape[axis] for axis in order]
        sizes[-1] += gap
        storage = self.linker.new_reserved(dtype, product(sizes))
        view = Strided.dense(sizes).transpose([*map(order.index, range(len(order)))])
        return StorageView(storage, view._replace(shape=shape))

    def _transposed(self, keys: StorageView) -> StorageView:
        """With the keys innermost, once for all blocks."""
        shape = keys.view.shape
        if keys.view.strides[-1] == 1:
            return keys
        result = self._new(keys.storage.dtype, shape, [*range(len(shape))], row_gap(shape[-1]))
        self.linker.write(keys, result)
        return result

    def _ends(self) -> list[StorageView]:
        graph = _live_keys(self.attention, self.linker.compiler.is_exact)
        if graph is None:
            return []
        masks = self.operands[3:]
        is_known = all(x.storage.constant and not symbols(x.view) for x in masks)

        def compute() -> list[StorageView]:
            if not is_known:
                return self.linker.launch(graph, masks)
            arrays = [
                view.of(np.ascontiguousarray(x.constant.value())) for x, view in masks if x.constant
            ]
            ends = evaluate(graph, {x.name: y for x, y in zip(graph.inputs, arrays, strict=True)})
            return [self.linker.constant(Constant.of(each)) for each in ends.values()]

        return self.assembler.once((as_text(graph), *masks), compute)

    def _loop(self, block: int, operands: list[StorageView]) -> None:
        linker, assembler, start = self.linker, self.assembler, symbol(_START)
        counter = assembler.move(assembler.number(0))
        is_whole = block == 1 or (isinstance(self.queries, int) and self.queries % block == 0)
        rows: Dim = block if is_whole else symbol(_ROWS)
        linker.compiler.nominal_sizes[_ROWS] = BLOCK
        with linker.counting(counter, assembler.size(self.queries), block):
            assembler.move(counter, assembler.reveal(_START))
            if not is_whole:
                left = assembler.size(call("min", self.queries - start, block))
                assembler.move(left, assembler.reveal(_ROWS))
            first, count = self._key_range(start, rows)
            queries, keys, values, *sides = operands
            parts = [_cut(queries, -2, start, rows), _cut(keys, -1, first, count)]
            parts.append(_cut(values, -2, first, count))
            parts += [_cut(_cut(x, -2, start, rows), -1, first, count) for x in sides]
            shapes = tuple(x.view.shape for x in parts)
            graph = _restated(self.attention, shapes, linker.compiler.is_exact)
            (block_result,) = linker.launch(graph, parts, [0])
            linker.write(block_result, _cut(self.result, -2, start, rows))

    def _key_range(self, start: Dim, rows: Dim) -> tuple[Dim, Dim]:
        """The first key that any of these queries sees, and the count up to the last."""
        linker, assembler, keys = self.linker, self.assembler, self.attention.keys
        if not self.ends:
            return 0, keys
        likely = LIKELY_KEYS if isinstance(keys, Symbolic) else keys
        first, count = symbol(_FIRST), symbol(f"{_KEYS}{likely}")
        linker.compiler.nominal_sizes[repr(count)] = likely
        parts = [_cut(x, -1, start, rows) for x in self.ends]
        graph = _largest(*(TensorType(x.view.shape, x.storage.dtype) for x in parts))
        before, end = map(linker.scalar, linker.launch(graph, parts))
        # With an empty batch, there is no largest.
        before = assembler.emit("max", before, assembler.size(-keys))
        assembler.scale(before, -1, to=assembler.reveal(_FIRST))
        length = assembler.scale(before, 1, end)
        assembler.emit("max", length, assembler.number(0), to=assembler.reveal(repr(count)))
        return first, count


def _cut(x: StorageView, axis: int, start: Dim, size: Dim) -> StorageView:
    """An axis that is broadcast stays as it is."""
    return x if x.view.shape[axis] == 1 else x.sliced(axis, start, size)
