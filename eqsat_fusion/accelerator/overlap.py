"""Cuts large transfers into parts that share the DRAM channel with an inner loop's stream.

The queues are in order, so a whole panel would otherwise stall the loop while it moves.
"""

from typing import Any

import numpy as np

from eqsat_fusion.accelerator.table import Form
from eqsat_fusion.fusion.nest import Engine
from eqsat_fusion.ir.strided import box_shape, volume

SMALLEST_PART = 256  # elements
MOST_PARTS = 32


def spread_transfers(forms: list[Form], held: list[bool]) -> list[Form]:
    """A form is `held` if it runs outside the innermost loops."""
    streamed = [
        form.places
        for form, is_held in zip(forms, held, strict=True)
        if form.columns.engine is Engine.MATRIX
        or (form.columns.engine is Engine.VECTOR and not is_held)
    ]
    if sum(map(len, streamed)) < 2:
        return forms
    stream = np.sort(np.concatenate(streamed))
    result = []
    for form, is_held in zip(forms, held, strict=True):
        if is_held and form.columns.engine is Engine.STORE:
            form = in_parts(form, MOST_PARTS)[0]
        elif is_held and form.columns.engine is Engine.LOAD and not form.columns.operation:
            # Two steps after its buffer's last use the queue need not wait for that any more.
            first = stream.searchsorted(_last_reads(form, forms), "right") + 1
            form = hoisted(form, stream, first, stream.searchsorted(form.places))
        result.append(form)
    return result


def _last_reads(load: Form, forms: list[Form]) -> np.ndarray:
    """For each load, the place of the last uOp before it that reads its buffer, or -1."""
    assert load.columns.target is not None
    addresses = load.column(load.columns.target.address)
    last = np.full(len(addresses), -1)
    for address in np.unique(addresses):
        reads = [
            form.places[form.column(tile.address) == address]
            for form in forms
            for tile in form.columns.tiles
        ]
        places, here = np.sort(np.concatenate([[-1], *reads])), addresses == address
        last[here] = places[places.searchsorted(load.places[here]) - 1]
    return last


def hoisted(load: Form, stream: np.ndarray, first: Any, stop: Any) -> Form:
    """Each load in parts, evenly before the places `stream[first:stop]` if there are any."""
    room = load.column(stop - first)
    parts, rows, progress = in_parts(load, room.clip(1, MOST_PARTS))
    index = load.column(first)[rows] + (progress * room[rows] + 1e-9).astype(np.int64)
    earlier = stream.take(index, mode="clip") - 0.5
    return parts._replace(places=np.where(room[rows] > 0, earlier, parts.places))


def in_parts(transfer: Form, most: Any) -> tuple[Form, np.ndarray, np.ndarray]:
    """Each transfer cut along its outermost axis in storage, which keeps its runs long.

    Also gives, for each part, the row that it is cut from and the share of that which precedes it.
    """
    remote = transfer.columns.remote
    assert remote is not None
    lengths, strides = box_shape(remote.box), remote.view.strides
    axes = [a for a, stride in enumerate(strides) if stride and np.max(lengths[a], initial=0) > 1]
    if not axes:
        return transfer, np.arange(len(transfer.places)), np.zeros(len(transfer.places))
    axis = max(axes, key=lambda axis: abs(strides[axis]))
    limit = np.minimum(np.minimum(most, lengths[axis]), volume(remote.box) // SMALLEST_PART)
    counts = transfer.column(limit).clip(1)
    rows = np.arange(len(counts)).repeat(counts)
    count, number = counts[rows], np.arange(len(rows)) - (counts.cumsum() - counts)[rows]
    uop, places = transfer.select(rows)
    assert uop.remote is not None
    box: Any = list(uop.remote.box)
    low, high = box[axis]
    box[axis] = tuple(low + (high - low) * cut // count for cut in (number, number + 1))
    uop = uop._replace(
        target=uop.target and uop.target._replace(box=tuple(box)),
        sources=tuple(tile._replace(box=tuple(box)) for tile in uop.tiles) or uop.sources,
        remote=uop.remote._replace(box=tuple(box)),
    )
    return Form(uop, places), rows, number / count
