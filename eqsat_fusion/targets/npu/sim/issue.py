"""Starts each uOp as soon as its hazards are cleared and its engine or the channel is free."""

import math
from heapq import heappop, heappush
from typing import Any, NamedTuple

import numpy as np

from eqsat_fusion.targets.npu.isa.hazards import ENGINES, Hazards

CHANNEL = len(ENGINES)
_NONE = (math.inf,)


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
    arrived, owed = np.flatnonzero(counts == 0).tolist(), counts.tolist()
    resource, duration, rank = resources.tolist(), cycles.data, ranks.data
    ready, free, order = [0] * count, [0] * (CHANNEL + 1), []
    # A wide kernel has thousands of uOps to choose from, so each resource keeps two heaps of
    # (start, rank, turn, uOp): those that could start as soon as it is free, and the later ones.
    due: list[list[Any]] = [[] for _ in free]
    later: list[list[Any]] = [[] for _ in free]
    firsts: list[Any] = [_NONE] * len(free)
    turn = 0
    while True:
        for index in arrived:
            turn += 1
            used = resource[index]
            if ready[index] > free[used]:
                heappush(later[used], entry := (ready[index], rank[index], turn, index))
            else:
                heappush(due[used], (rank[index], turn, index))
                entry = (free[used], rank[index], turn, index)
            if entry < firsts[used]:
                firsts[used] = entry
        if (first := min(firsts)) is _NONE:
            break
        start, _, _, chosen = first
        order.append(chosen)
        used = resource[chosen]
        now, waiting = due[used], later[used]
        heappop(now or waiting)
        ready[chosen] = start
        end = free[used] = start + duration[chosen]
        while waiting and waiting[0][0] <= end:
            heappush(now, heappop(waiting)[1:])
        firsts[used] = (end, *now[0]) if now else waiting[0] if waiting else _NONE
        arrived = []
        for edge in range(bounds[chosen], bounds[chosen + 1]):
            index = followers[edge]
            cleared = end + latency if is_delayed[edge] else end
            if ready[index] < cleared:
                ready[index] = cleared
            owed[index] -= 1
            if not owed[index]:
                arrived.append(index)
    return Issued(np.array(ready, np.int64), np.array(order, np.int64))
