"""Runs the points that are owed: one saturation for each group, then its extractions."""

from __future__ import annotations

import itertools
from collections import Counter, deque
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from typing import Any, NamedTuple

from eqsat_fusion.errors import Error
from eqsat_fusion.ir.custom import definitions
from eqsat_fusion.sweeps import tasks
from eqsat_fusion.sweeps.grid import Group, Point
from eqsat_fusion.sweeps.journal import Journal
from eqsat_fusion.sweeps.workers import Cluster, Killed, Processes


class _Series(NamedTuple):
    """Points that differ only in their method.

    Pricing the kernels is most of a point, and a worker keeps the last machine's prices. So each
    of these starts when the one before it ends, and goes to the worker that has just become free.
    """

    packed: bytes
    left: deque[Point]


class Runner:
    """Saturation runs on this machine, so a cluster's workers need none of the user's files."""

    def __init__(
        self,
        owed: Iterable[Point],
        journal: Journal,
        local: Processes,
        pool: Processes | Cluster,
        on_point: Callable[[tasks.Figures], None],
    ) -> None:
        self._journal, self._local, self._pool, self._on_point = journal, local, pool, on_point
        self._points: dict[Group, list[Point]] = {}
        first: dict[str, Group] = {}  # groups that differ only in their labels are one
        for point in owed:
            group = first.setdefault(point.group.key, point.group)
            self._points.setdefault(group, []).append(point)
        self._left = Counter({group.key: len(points) for group, points in self._points.items()})
        self._waiting = deque(self._points)
        self._ready: deque[_Series] = deque()
        self._saturating: dict[Future[Any], Group] = {}
        self._extracting: dict[Future[Any], tuple[Point, _Series]] = {}
        self._killed_once: set[Group] = set()
        self._saturations = 0

    def run(self) -> int:
        """How many saturations it took."""
        try:
            while self._start_one() or self._saturating or self._extracting:
                while self._start_one():
                    pass
                running = [*self._saturating, *self._extracting]
                for future in itertools.islice(wait(running, 1, FIRST_COMPLETED).done, 1):
                    self._finish(future)
        except KeyboardInterrupt:
            for future in [*self._saturating, *self._extracting]:
                if future.done() and not future.cancelled() and future.exception() is None:
                    with suppress(Error):
                        self._finish(future)
            raise
        return self._saturations

    def _start_one(self) -> bool:
        """The next group starts only when points run short, so few e-graphs are held at once."""
        unfinished = (series for _, series in self._extracting.values() if series.left)
        if self._ready and self._pool.has_room():
            self._extract(self._ready.popleft())
        elif self._waiting and self._local.has_room() and len(self._ready) < self._pool.capacity:
            self._saturate(self._waiting.popleft())
        elif self._pool.has_room() and (series := next(unfinished, None)):
            self._extract(_Series(series.packed, deque([series.left.pop()])))
        else:
            return False
        return True

    def _extract(self, series: _Series) -> None:
        point = series.left.popleft()
        settings = point.hardware, point.method, point.group.time_limit
        future = self._pool.submit(
            tasks.with_ops, definitions(), tasks.extraction, series.packed, *settings
        )
        self._extracting[future] = point, series

    def _saturate(self, group: Group) -> None:
        if saved := self._journal.saved_saturation(group.key):
            self._release(group, saved)
        else:
            subject = group.model, group.rule_set, group.time_limit
            future = self._local.submit(tasks.with_ops, definitions(), tasks.saturation, *subject)
            self._saturating[future] = group

    def _release(self, group: Group, packed: bytes) -> None:
        for _, points in itertools.groupby(self._points[group], lambda point: point.hardware):
            self._ready.append(_Series(packed, deque(points)))

    def _finish(self, future: Future[Any]) -> None:
        if future in self._saturating:
            return self._finish_saturation(future)
        point, series = self._extracting.pop(future)
        try:
            self._record(point, self._pool.collect(future))
        except Killed as death:
            self._record(point, tasks.failure(str(death)))
        if series.left:
            self._ready.appendleft(series)

    def _finish_saturation(self, future: Future[Any]) -> None:
        group = self._saturating.pop(future)
        try:
            outcome = self._local.collect(future)
        except Killed as death:
            # All of the group's points hang on it, so it is worth a second try.
            if group not in self._killed_once:
                self._killed_once.add(group)
                return self._waiting.appendleft(group)
            outcome = tasks.failure(str(death))
        if isinstance(outcome, bytes):
            self._saturations += 1
            self._journal.save_saturation(group.key, outcome)
            self._release(group, outcome)
        else:
            for point in self._points[group]:
                self._record(point, outcome)

    def _record(self, point: Point, figures: tasks.Figures) -> None:
        self._journal.record(point.key, figures)
        self._left[point.group.key] -= 1
        if not self._left[point.group.key]:
            self._journal.drop_saturation(point.group.key)
        self._on_point(figures)
