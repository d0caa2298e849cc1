"""The states of a frontier sweep, and how to keep them few.

A state is a mask with two bits for each class in play: the low one says that the class is owed, and
the high one that it was granted, as a further result of a node already paid for.
"""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

# What has been paid, and the nodes taken as a linked list: (paid, latest node, earlier trail).
Trail = tuple[float, int, Any]
States = dict[int, Trail]

# From this many states on, numpy compares them faster than a loop; it takes a batch at a time.
_MANY = 40
_BATCH = 128


def merged(states: Iterable[tuple[int, Trail]]) -> States:
    """The cheapest trail to each state."""
    result: States = {}
    for state, trail in states:
        if state not in result or trail[0] < result[state][0]:
            result[state] = trail
    return result


def undominated(ranked: list[int], grants: int, limit: int, tick: Callable[[], None]) -> list[int]:
    """The first `limit` states for which no earlier one owes no more and was granted no less.

    `grants` holds every high bit in use, and `tick` is called between batches.
    """
    burdens = [state ^ grants for state in ranked]
    if min(len(ranked), 4 * limit) >= _MANY:
        return [ranked[index] for index in _minimal(burdens, limit, tick)]
    kept: list[int] = []
    for burden in burdens:
        for other in kept:
            if other & burden == other:
                break
        else:
            kept.append(burden)
            if len(kept) == limit:
                break
    return [burden ^ grants for burden in kept]


def _minimal(masks: list[int], limit: int, tick: Callable[[], None]) -> list[int]:
    """The positions of the first `limit` masks that include no earlier one."""
    size = max(masks).bit_length() // 64 + 1
    octets = b"".join([mask.to_bytes(8 * size, "little") for mask in masks])
    words = np.frombuffer(octets, np.uint64).reshape(-1, size).T
    kept = np.arange(0)
    for start in range(0, len(masks), _BATCH):
        tick()
        batch = np.arange(start, min(start + _BATCH, len(masks)))
        rivals = np.concatenate([kept, batch])
        includes = np.ones((len(batch), len(rivals)), bool)
        for word in words:
            includes &= word[rivals] & ~word[batch, None] == 0
        kept = np.concatenate([kept, batch[rivals[includes.argmax(axis=1)] == batch]])
        if len(kept) >= limit:
            break
    return list(kept[:limit].tolist())
