"""Keeps Python's garbage collector from walking the whole e-graph again and again."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

NEVER = 1 << 30
OVERDUE = 30  # middle collections since the last full one: some 200,000 new objects


@contextmanager
def no_full_collections() -> Iterator[None]:
    """They would take a sixth of a search and free little. Young objects are still collected."""
    young, middle, old = gc.get_threshold()
    if old == NEVER:  # nested, or another thread is searching; that call restores the threshold
        yield
        return
    if gc.isenabled() and gc.get_count()[2] > OVERDUE:
        gc.collect()  # or a loop over models would never free the earlier ones' weights
    gc.set_threshold(young, middle, NEVER)
    try:
        yield
    finally:
        gc.set_threshold(young, middle, old)
