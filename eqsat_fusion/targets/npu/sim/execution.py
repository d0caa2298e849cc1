"""Executes a routine's uOps on a byte array of SRAM, so a wrong address gives a wrong value."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from eqsat_fusion.ir.ops import OPS, Kind
from eqsat_fusion.ir.ops.spec import Frame
from eqsat_fusion.ir.strided import Box, box_shape, slices
from eqsat_fusion.ir.types import widened
from eqsat_fusion.targets.npu.hardware import Hardware
from eqsat_fusion.targets.npu.hardware.rates import ceil_div
from eqsat_fusion.targets.npu.isa.uops import Operation, Remote, Tile, Uop
from eqsat_fusion.targets.npu.tiling.intervals import needed_range

WIDEST_ITEM = 8


class Memory:
    """Addressed bytes. Where the machine counts `element_bytes`, each has room for any dtype."""

    def __init__(self, size: int, hardware: Hardware) -> None:
        self.scale = ceil_div(WIDEST_ITEM, hardware.element_bytes) if hardware.element_bytes else 1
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
        arrays = [sram.tile(s) if isinstance(s, Tile) else s for s in uop.sources]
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
            if uop.operation is not None:
                result = _compute(uop.operation, box, boxes, arrays, widened(destination.dtype))
            if uop.chunk.number:
                assert uop.operation is not None
                merge = OPS[uop.operation.op].merge
                assert merge is not None
                result = merge(uop.operation.attrs, destination, result, uop.chunk.share)
            destination[...] = result


def _far_end(remote: Remote, tensors: Sequence[np.ndarray]) -> np.ndarray:
    return remote.view.crop(remote.box).of(tensors[remote.port])


def _compute(
    operation: Operation, box: Box, boxes: list[Any], arrays: list[np.ndarray], dtype: np.dtype
) -> np.ndarray:
    """A constant has no box. A tile of a Concat or a Pad may need none of its one element."""
    op, attrs, shapes = operation
    spec = OPS[op]
    if None in boxes and spec.kind is not Kind.ELEMENTWISE:
        assert spec.regions is not None
        for index, reaches in enumerate(spec.regions(attrs, *shapes)):
            if boxes[index] is None:
                boxes[index] = tuple(
                    (0, 1) if reach.axis is None else needed_range(box[reach.axis], reach, 1)
                    for reach in reaches
                )
                arrays[index] = np.broadcast_to(arrays[index], box_shape(boxes[index]))
    return spec.run(attrs, Frame(box, tuple(boxes), shapes[1:]), arrays, dtype)
