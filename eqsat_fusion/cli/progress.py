"""Shows on stderr what the pipeline logs, once the work has proved long."""

import logging
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

QUIET_SECONDS = 2.0
POLL_SECONDS = 0.1
REPEAT_SECONDS = 15.0  # a stage that runs this long is announced again


class _Stages(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.stage = ""
        self.done = threading.Event()

    def emit(self, record: logging.LogRecord) -> None:
        self.stage = record.getMessage()

    def report(self) -> None:
        started = last = time.monotonic()
        shown = ""
        self.done.wait(QUIET_SECONDS)
        while not self.done.wait(POLL_SECONDS):
            now = time.monotonic()
            if self.stage and (self.stage != shown or now - last >= REPEAT_SECONDS):
                shown, last = self.stage, now
                print(f"[{now - started:5.1f} s] {shown}", file=sys.stderr, flush=True)


@contextmanager
def showing_progress() -> Iterator[None]:
    log, stages = logging.getLogger("eqsat_fusion"), _Stages()
    level, reporter = log.level, threading.Thread(target=stages.report, daemon=True)
    log.setLevel(logging.INFO)
    log.addHandler(stages)
    reporter.start()
    try:
        yield
    finally:
        stages.done.set()
        reporter.join()
        log.removeHandler(stages)
        log.setLevel(level)
