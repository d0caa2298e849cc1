"""Runs the points that are owed: one saturation for each group, then its extractions."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from typing import Any

from eqsat_fusion.errors import Error
from eqsat_fusion.sweeps import tasks
from eqsat_fusion.sweeps.grid import Group, Point
from eqsat_fusion.sweeps.journal import Journal
from eqsat_fusion.sweeps.workers import Cluster, Killed, Processes


class Runner:
    """Saturation runs on this machine, so a cluster's workers need none of the user's files."""

    def __init__(self, owed: Iterable[Point], journal: Journal) -> None:
        self.saturations = 0
        self._journal = journal
        self._points: dict[Group, list[Point]] = {}
        first: dict[str, Group] = {}  # groups that differ only in their labels are one
        for point in owed:
            group = first.setdefault(point.group.key, point.group)
            self._points.setdefault(group, []).append(point)
        self._left = Counter({group.key: len(points) for group, points in self._points.items()})
        self._waiting = deque(self._points)
        self._ready: deque[tuple[Point, bytes]] = deque()
        self._running: dict[Future[Any], tuple[Processes | Cluster, Group | Point]] = {}
        self._killed_once: set[Group] = set()

    def run(
        self, local: Processes, pool: Processes | Cluster, on_point: Callable[[tasks.Figures], None]
    ) -> None:
        self._on_point = on_point
        try:
            while self._waiting or self._ready or self._running:
                self._start(local, pool)
                for future in wait(self._running, 1, FIRST_COMPLETED).done:
                    self._finish(future)
        except KeyboardInterrupt:
            for future in [future for future in self._running if future.done()]:
                with suppress(Error):
                    if not future.cancelled() and future.exception() is None:
                        self._finish(future)
            raise

    def _start(self, local: Processes, pool: Processes | Cluster) -> None:
        """The next group starts only when points run short, so few e-graphs are held at once."""
        while True:
            if self._ready and pool.has_room():
                point, packed = self._ready.popleft()
                settings = point.hardware, point.extractor, point.group.time_limit, point.simulate
                self._running[pool.submit(tasks.extraction, packed, *settings)] = pool, point
            elif self._waiting and local.has_room() and len(self._ready) < pool.capacity:
                group = self._waiting.popleft()
                if saved := self._journal.saved_saturation(group.key):
                    self._ready += ((point, saved) for point in self._points[group])
                else:
                    subject = group.model, group.rule_set, group.time_limit
                    self._running[local.submit(tasks.saturation, *subject)] = local, group
            else:
                return

    def _finish(self, future: Future[Any]) -> None:
        pool, job = self._running.pop(future)
        try:
            outcome = pool.collect(future)
        except Killed as death:
            # All of a group's points hang on its saturation, which is worth a second try.
            if isinstance(job, Group) and job not in self._killed_once:
                self._killed_once.add(job)
                self._waiting.appendleft(job)
                return
            outcome = tasks.failure(str(death))
        if isinstance(job, Point):
            self._record(job, outcome)
        elif isinstance(outcome, bytes):
            self.saturations += 1
            self._journal.save_saturation(job.key, outcome)
            self._ready += ((point, outcome) for point in self._points[job])
        else:
            for point in self._points[job]:
                self._record(point, outcome)

    def _record(self, point: Point, figures: tasks.Figures) -> None:
        self._journal.record(point.key, figures)
        self._left[point.group.key] -= 1
        if not self._left[point.group.key]:
            self._journal.drop_saturation(point.group.key)
        self._on_point(figures)
