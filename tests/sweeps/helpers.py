import os
import signal

import eqsat_fusion as ef

FATAL_CLOCK = 13


def without_times(table):
    return [{k: v for k, v in row.items() if not k.endswith("_seconds")} for row in table]


def fatal_hardware():
    """At FATAL_CLOCK, it kills the worker that extracts for it, as a lack of memory would."""
    parent = os.getpid()

    class Fatal(ef.Hardware):
        def __getattribute__(self, name):
            if name == "sram" and os.getpid() != parent and self.clock_mhz == FATAL_CLOCK:
                os.kill(os.getpid(), signal.SIGKILL)
            return super().__getattribute__(name)

    return Fatal.load("npu")
