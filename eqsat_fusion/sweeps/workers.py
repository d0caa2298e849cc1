"""Where tasks run: in processes on this machine, or on a Dask cluster."""

from __future__ import annotations

import logging
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from multiprocessing import resource_tracker
from typing import Any

from eqsat_fusion.errors import Error, import_extra
from eqsat_fusion.sweeps.tasks import versions

# The workers fill the cores between them.
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS"), "1")
CONNECT_SECONDS = 10


class Killed(Exception):
    """The task's process died."""


class Processes:
    """One pool for each worker, so that a death is blamed on its own task and stops no other."""

    def __init__(self, count: int | None) -> None:
        import loky

        self.capacity = count or loky.cpu_count()
        self._pools: list[Any] = []
        self._idle: list[Any] = []
        self._busy: dict[Future[Any], Any] = {}

    def has_room(self) -> bool:
        return len(self._busy) < self.capacity

    def submit(self, task: Callable[..., Any], *arguments: Any) -> Future[Any]:
        import loky

        while True:
            pool = self._idle.pop() if self._idle else self._new_pool()
            with _interrupts_held():
                try:
                    future: Future[Any] = pool.submit(task, *arguments)
                except loky.BrokenProcessPool:  # it died between tasks
                    continue
                self._busy[future] = pool
                return future

    def collect(self, future: Future[Any]) -> Any:
        import loky

        self._idle.append(self._busy.pop(future))
        try:
            return future.result()
        except loky.BrokenProcessPool:
            raise Killed("its worker process was killed, perhaps for lack of memory") from None

    def close(self) -> None:
        for pool in self._pools:
            pool.shutdown(kill_workers=True)

    def _new_pool(self) -> Any:
        import loky

        self._pools.append(
            loky.ProcessPoolExecutor(
                1, initializer=_serve, initargs=(os.getpid(),), env=_ONE_THREAD
            )
        )
        return self._pools[-1]


class Cluster:
    """Dask runs a task again if its worker dies, and gives up after a few deaths."""

    def __init__(self, address: str) -> None:
        self._distributed, self._address = import_extra("distributed", "dask"), address
        try:
            self._client = self._distributed.Client(
                address, timeout=CONNECT_SECONDS, set_as_default=False
            )
        except (OSError, ValueError, TypeError) as error:
            raise Error(
                f"cannot reach a Dask scheduler at {address} ({error}); "
                "give the address that `dask scheduler` prints"
            ) from None
        self._executor = self._client.get_executor(pure=False)
        self._busy: set[Future[Any]] = set()
        self._threads, self._counted = 0, -float("inf")

    @property
    def capacity(self) -> int:
        """One task a thread, or a death is blamed on those queued too. Workers come and go."""
        if time.monotonic() - self._counted > 1:
            with self._connected():
                self._threads = sum(self._client.nthreads().values())
            self._counted = time.monotonic()
        return max(1, self._threads)

    def has_room(self) -> bool:
        return len(self._busy) < self.capacity

    def submit(self, task: Callable[..., Any], *arguments: Any) -> Future[Any]:
        with self._connected():
            future: Future[Any] = self._executor.submit(_alike, versions(), task, *arguments)
        self._busy.add(future)
        return future

    def collect(self, future: Future[Any]) -> Any:
        self._busy.remove(future)
        with self._connected():
            try:
                return future.result()
            except self._distributed.KilledWorker:
                raise Killed("each Dask worker that ran it was killed") from None

    def close(self) -> None:
        # If the scheduler is gone, the client logs a traceback as it stops reconnecting.
        log = logging.getLogger("distributed.client")
        was_disabled, log.disabled = log.disabled, True
        try:
            self._client.close()
        finally:
            log.disabled = was_disabled

    @contextmanager
    def _connected(self) -> Iterator[None]:
        try:
            yield
        except (Error, Killed):
            raise
        except Exception as error:
            raise Error(
                f"the cluster at {self._address} failed ({type(error).__name__}: {error}); check "
                "that it is up and that its workers have eqsat-fusion, then run this again"
            ) from None


def _alike(wanted: dict[str, str], task: Callable[..., Any], *arguments: Any) -> Any:
    if versions()["code_sha256"] != wanted["code_sha256"]:
        raise Error("a Dask worker has another revision of eqsat-fusion; install this one there")
    return task(*arguments)


@contextmanager
def _interrupts_held() -> Iterator[None]:
    """Ctrl-C reaches the whole process group. A child started in here never sees it."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    resource_tracker.ensure_running()  # starting it later would lift the block
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _serve(parent: int) -> None:
    """Leave Ctrl-C to the parent, and do not outlive it."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()
