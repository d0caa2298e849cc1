"""How long each uOp keeps its engine busy, and what it moves and computes."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from eqsat_fusion.accelerator.uops import Routine, Tile, Uop
from eqsat_fusion.fusion.nest import Engine
from eqsat_fusion.hardware import Hardware, rates
from eqsat_fusion.hardware.rates import ceil_div
from eqsat_fusion.ir.ops import OPS
from eqsat_fusion.ir.strided import box_shape, volume


class Duration(NamedTuple):
    cycles: int
    sram_bytes: int
    dram_bytes: int = 0
    macs: int = 0
    vector_ops: int = 0


def durations(routine: Routine, hardware: Hardware) -> Iterator[Duration]:
    known: dict[Any, Duration] = {}
    in_array = None
    for uop in routine.uops:
        shapes = tuple(map(_shape, (uop.target, *uop.sources)))
        port = uop.remote and (uop.remote.port, uop.remote.view)
        key = (uop.engine, uop.target and uop.target.value, id(uop.operation), port, shapes)
        if key not in known:
            known[key] = _duration(uop, routine, hardware)
        duration = known[key]
        if uop.engine is Engine.MATRIX:
            held = _stationary(uop, hardware)
            if _folds(uop, hardware)[0] == 1 and held == in_array:
                duration = duration._replace(cycles=duration.cycles - rates.fill_cycles(hardware))
            elif in_array is None and hardware.array.fill_and_drain:
                # The first operands enter the array in the cycle that starts it.
                duration = duration._replace(cycles=max(1, duration.cycles - 1))
            in_array = held
        yield duration


def _shape(operand: Any) -> tuple[int, ...]:
    if isinstance(operand, Tile):
        return box_shape(operand.box)
    return () if operand is None else operand.shape


def _stationary(uop: Uop, hardware: Hardware) -> Any:
    """What the array holds while it works."""
    tile = uop.target if rates.holds_outputs(hardware) else uop.sources[1]
    return (tile.value, tile.box) if isinstance(tile, Tile) else ()


def _folds(uop: Uop, hardware: Hardware) -> tuple[int, int, int]:
    """How many array tiles a product is cut into, the cycles that each streams, and the MACs."""
    assert uop.product and uop.operation and uop.target
    product, array, output = uop.product, hardware.array, box_shape(uop.target.box)
    inputs = list(map(_shape, uop.sources))
    # A tile's depth is the whole product's, in proportion to the chunk of the summed axis.
    spec, (_, attrs, shapes) = OPS[uop.operation.op], uop.operation
    assert spec.regions is not None
    depth = product.depth
    for reach, length, size in zip(
        spec.regions(attrs, *shapes)[0], inputs[0], shapes[1], strict=True
    ):
        if reach.reduced is not None:
            depth = depth // size * length
    rows = math.prod(output[axis] for axis in product.rows)
    columns = 1 if product.columns is None else output[product.columns]
    group = product.group or columns
    folds = math.prod(output) // (rows * group) * ceil_div(group, array.cols)
    macs = math.prod(output) * depth
    if rates.holds_outputs(hardware):
        return folds * ceil_div(rows, array.rows), depth, macs
    return folds * ceil_div(depth, array.rows), rows, macs


def _duration(uop: Uop, routine: Routine, hardware: Hardware) -> Duration:
    tiles = [*uop.tiles, *filter(None, [uop.target])]
    touched = sum(volume(tile.box) * rates.itemsize(hardware, tile.dtype) for tile in tiles)
    if uop.remote is not None:
        return _transfer(uop, routine, hardware, touched)
    if uop.engine is Engine.MATRIX:
        folds, streaming, macs = _folds(uop, hardware)
        return Duration(folds * (rates.fill_cycles(hardware) + streaming), touched, macs=macs)
    assert uop.operation and uop.target
    op, attrs, _ = uop.operation
    taps = OPS[op].taps(attrs, *map(_shape, (uop.target, *uop.sources)))
    work = volume(uop.target.box) * taps
    return Duration(math.ceil(rates.vector_cycles(hardware, op, work)), touched, vector_ops=work)


def _transfer(uop: Uop, routine: Routine, hardware: Hardware, touched: int) -> Duration:
    assert uop.remote is not None
    port, view, box = uop.remote
    lengths = list(box_shape(box))
    if uop.target and uop.operation:
        # A gather fetches a run for each index, along the axes that it does not index.
        op, attrs, shapes = uop.operation
        regions = OPS[op].regions
        assert regions is not None
        reaches = regions(attrs, *shapes)[0]
        lengths = [1 if r.axis is None else n for r, n in zip(reaches, lengths, strict=True)]
        elements = moved = volume(uop.target.box)
    else:
        elements = volume(box)
        moved = math.prod(n for n, stride in zip(lengths, view.strides, strict=True) if stride)
    if port in routine.on_chip:
        return Duration(math.ceil(rates.on_chip_cycles(hardware, elements)), 2 * touched)
    size = rates.itemsize(hardware, routine.ports[port].dtype)
    run = rates.contiguous_run(lengths, view.strides) * size
    cycles = rates.channel_cycles(hardware, moved * size, run)
    return Duration(math.ceil(cycles - 1e-6), touched, dram_bytes=moved * size)
