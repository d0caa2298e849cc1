"""Which earlier uOps each uOp must wait for, from its SRAM addresses alone."""

import numpy as np

from eqsat_fusion.accelerator.table import UopTable
from eqsat_fusion.fusion.nest import Engine
from eqsat_fusion.hardware import Hardware

ENGINES = list(Engine)
NONE = -1


def engine_numbers(uops: UopTable) -> np.ndarray:
    numbers = [ENGINES.index(form.columns.engine) for form in uops.forms]
    return np.array(numbers, np.int8)[uops.form_numbers]


def dependencies(uops: UopTable, hardware: Hardware) -> np.ndarray:
    """By engine and then by uOp: the last uOp of that engine that must complete first, or NONE.

    A read waits for earlier writes to its buffer, and a write for other engines' reads and writes.
    Each engine starts and completes its own uOps in order, so its latest one stands for all.
    """
    accesses = [
        (form.places, form.column(tile.address), form.column(tile.end(hardware)), writes)
        for form in uops.forms
        for tiles, writes in ((form.columns.tiles, False), ([form.columns.target], True))
        for tile in filter(None, tiles)
    ]
    # Two buffers overlap only if one holds the other's first byte, so those bytes stand for all.
    cells = sorted({cell for _, starts, _, _ in accesses for cell in np.unique(starts).tolist()})
    bounds = [(starts.min(), ends.max()) for _, starts, ends, _ in accesses]
    engines = engine_numbers(uops)
    waits = np.full((len(ENGINES), len(uops)), NONE, np.int32)
    for cell in cells:
        touching = [
            places[(starts <= cell) & (cell < ends)] * 2 + writes
            for (places, starts, ends, writes), (low, high) in zip(accesses, bounds, strict=True)
            if low <= cell < high
        ]
        keys = np.sort(np.concatenate([np.empty(0, np.int64), *touching]))
        places, is_write = (keys // 2).astype(np.int32), keys % 2 == 1
        for engine in np.unique(engines[places]):
            own = engines[places] == engine
            last_access = np.where(own, NONE, _latest_before(places, own))
            awaited = np.where(is_write, last_access, _latest_before(places, own & is_write))
            np.maximum.at(waits[engine], places, awaited)
    return waits


def _latest_before(places: np.ndarray, counted: np.ndarray) -> np.ndarray:
    latest = np.full_like(places, NONE)
    np.maximum.accumulate(np.where(counted, places, NONE)[:-1], out=latest[1:])
    return latest
