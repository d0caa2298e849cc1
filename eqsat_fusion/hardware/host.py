"""The preset "cpu": this computer, described as an accelerator.

Nothing here is timed, so one computer always gets the same plan.
"""

import functools
from pathlib import Path
from typing import Any, NamedTuple

from numpy._core._multiarray_umath import __cpu_features__ as FEATURES

LEVEL_2_SIZE = Path("/sys/devices/system/cpu/cpu0/cache/index2/size")
USUAL_CACHE_BYTES = 1 << 20


class Core(NamedTuple):
    vector_bytes: int
    registers: int
    cache_bytes: int  # of level 2


@functools.cache
def host_core() -> Core:
    try:
        cache_bytes = int(LEVEL_2_SIZE.read_text().strip().removesuffix("K")) << 10
    except (OSError, ValueError):
        cache_bytes = 0
    vector_bytes = 64 if FEATURES.get("AVX512_SKX") else 32 if FEATURES.get("AVX") else 16
    registers = 32 if vector_bytes == 64 or FEATURES.get("ASIMD") else 16
    return Core(vector_bytes, registers, cache_bytes or USUAL_CACHE_BYTES)


def host_description() -> dict[str, Any]:
    """The tables of a hardware file. SRAM stands for a core's cache and the array for its FMAs."""
    core = host_core()
    lanes = core.vector_bytes // 4
    return {
        "name": "cpu",
        "clock_mhz": 3000,
        "launch_cycles": 3000,
        "array": {
            "rows": 2,
            "cols": lanes,
            "dataflow": "output_stationary",
            "fill_and_drain": False,
        },
        "vector": {"lanes": lanes},
        "sram": {"bytes": core.cache_bytes},
        "dram": {"bytes_per_cycle": 8, "latency_cycles": 100},
    }
