"""Executes a routine's uOps on a byte array of SRAM, so a wrong address gives a wrong value."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from eqsat_fusion.ir.ops import OPS, Kind
from eqsat_fusion.ir.ops.online_softmax import RUNNING_MAXIMUM, raised
from eqsat_fusion.ir.ops.spec import in_float32
from eqsat_fusion.ir.strided import Box, box_shape, slices
from eqsat_fusion.ir.types import widened
from eqsat_fusion.kernel import interpreter, numpy_math
from eqsat_fusion.kernel.bounds import needed_box
from eqsat_fusion.kernel.interpreter import Frame
from eqsat_fusion.targets.npu.isa.uops import Chunk, Operation, Remote, Tile, Uop


class Memory:
    """Addressed bytes. Each has room for the values, where the machine counts them as narrower."""

    def __init__(self, size: int, elements: Iterable[tuple[np.dtype, float]] = ()) -> None:
        """`elements` are the dtypes that it will hold, each with the bytes that it counts as."""
        self.scale = max(
            (math.ceil(dtype.itemsize / counted) for dtype, counted in elements), default=1
        )
        # All ones is NaN in every float type, so what was never written shows in the outputs.
        self.bytes = np.full(size * self.scale, 0xFF, np.uint8)

    def array(self, address: int, shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
        return np.ndarray(shape, dtype, self.bytes, address * self.scale)

    def tile(self, tile: Tile) -> np.ndarray:
        held = self.array(tile.address, box_shape(tile.held), tile.dtype)
        return held if tile.box == tile.held else held[slices(tile.box, tile.held)]


def execute(uops: Iterable[Uop], sram: Memory, tensors: Sequence[np.ndarray]) -> None:
    """`tensors` are the routine's ports, each contiguous."""
    for uop in uops:
        arrays = [_result(sram.tile(s)) if isinstance(s, Tile) else s for s in uop.sources]
        boxes = [s.box if isinstance(s, Tile) else None for s in uop.sources]
        if uop.target is None:
            assert uop.remote is not None
            result, destination = arrays[0], _far_end(uop.remote, tensors)
            box = uop.remote.box
        else:
            if uop.remote is not None:
                arrays, boxes = [_far_end(uop.remote, tensors), *arrays], [uop.remote.box, *boxes]
            result, destination, box = arrays[0], sram.tile(uop.target), uop.target.box
        with np.errstate(all="ignore"):
            if uop.operation is None:
                destination[...] = result
                continue
            frame = _frame(uop.operation, box, boxes, arrays)
            if uop.operation.op == RUNNING_MAXIMUM:  # by name: it has a result after each chunk
                own = OPS[RUNNING_MAXIMUM].run(
                    uop.operation.attrs, frame, arrays, destination.dtype
                )
                destination[...] = raised(destination, own) if uop.chunk.number else own
            elif uop.chunk.of > 1:
                _accumulate(uop.operation, uop.chunk, frame, arrays, destination)
            else:
                destination, spec = _result(destination), OPS[uop.operation.op]
                dtype = widened(destination.dtype)
                destination[...] = spec.run(uop.operation.attrs, frame, arrays, dtype)


def _far_end(remote: Remote, tensors: Sequence[np.ndarray]) -> np.ndarray:
    return remote.view.crop(remote.box).of(tensors[remote.port])


def _result(tile: np.ndarray) -> np.ndarray:
    return tile[tile.dtype.names[0]] if tile.dtype.names else tile


def _frame(operation: Operation, box: Box, boxes: list[Any], arrays: list[np.ndarray]) -> Frame:
    """A constant has no box. A tile of a Concat or a Pad may need none of its one element."""
    op, attrs, shapes = operation
    if None in boxes and OPS[op].kind is not Kind.ELEMENTWISE:
        for index, regions in enumerate(OPS[op].regions(attrs, *shapes)):
            if boxes[index] is None:
                boxes[index] = needed_box(box, regions, shapes[1 + index])
                arrays[index] = np.broadcast_to(arrays[index], box_shape(boxes[index]))
    return Frame(box, boxes, shapes)


def _accumulate(
    operation: Operation, chunk: Chunk, frame: Frame, arrays: list[np.ndarray], tile: np.ndarray
) -> None:
    """The tile holds the reducer's state (see accumulators.py) until the last chunk finishes it."""
    description = OPS[operation.op].describe(operation.attrs, *operation.shapes)
    reducer = description.reducer
    assert reducer is not None
    state = interpreter.accumulated(description, frame, in_float32(arrays))[reducer.is_weighted :]
    if tile.dtype.names:
        held = [tile[name] for name in tile.dtype.names[1:]]
    else:
        held = np.split(tile, len(state)) if state[1:] else [tile]
    earlier: tuple[Any, ...] = tuple(in_float32(held))
    if reducer.is_weighted:
        earlier, state = (1 - chunk.share, *earlier), (chunk.share, *state)
    if chunk.number:
        state = reducer.combine(numpy_math, earlier, state)
    if chunk.number == chunk.of - 1:
        _result(tile)[...] = interpreter.finished(description, frame, state)
    else:
        for place, value in zip(held, state[reducer.is_weighted :], strict=True):
            place[...] = value
