"""Starts each uOp as soon as its hazards are cleared and its engine or the channel is free."""

import math
from typing import NamedTuple

import numpy as np

from eqsat_fusion.accelerator.hazards import ENGINES, Hazards

CHANNEL = len(ENGINES)


class Issued(NamedTuple):
    starts: np.ndarray  # by uOp
    order: np.ndarray  # the uOps, in the order in which they start


def issue(
    resources: np.ndarray, cycles: np.ndarray, waits: Hazards, latency: int, ranks: np.ndarray
) -> Issued:
    """`resources` are engines or CHANNEL. Of two that could start at once, the lower rank does."""
    count = len(cycles)
    by_source = np.argsort(waits.before, kind="stable")
    followers = waits.after[by_source].data
    is_delayed = (waits.completes & (resources[waits.before] == CHANNEL))[by_source].data
    bounds = np.concatenate([[0], np.bincount(waits.before, minlength=count).cumsum()]).data
    counts = np.bincount(waits.after, minlength=count)
    available, owed = np.flatnonzero(counts == 0).tolist(), counts.tolist()
    resource, duration, rank = resources.tolist(), cycles.data, ranks.data
    ready, free, order = [0] * count, [0] * (CHANNEL + 1), []
    while available:
        start, chosen = math.inf, 0
        for index in available:
            earliest = free[resource[index]]
            if earliest < ready[index]:
                earliest = ready[index]
            if earliest < start or (earliest == start and rank[index] < rank[chosen]):
                start, chosen = earliest, index
        available.remove(chosen)
        order.append(chosen)
        ready[chosen] = start = int(start)
        end = free[resource[chosen]] = start + duration[chosen]
        for edge in range(bounds[chosen], bounds[chosen + 1]):
            index = followers[edge]
            cleared = end + latency if is_delayed[edge] else end
            if ready[index] < cleared:
                ready[index] = cleared
            owed[index] -= 1
            if not owed[index]:
                available.append(index)
    return Issued(np.array(ready, np.int64), np.array(order, np.int64))
