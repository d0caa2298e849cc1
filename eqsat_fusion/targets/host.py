"""The preset "cpu": this computer's core, and its figures as a hardware file.

Nothing here is timed, so one computer always gets the same plan.
"""

import functools
from typing import Any, NamedTuple

from numpy._core._multiarray_umath import __cpu_features__ as FEATURES

USUAL_CACHE_BYTES = 1 << 20
SHARE_OF_LEVEL_3_BYTES = 3 << 19  # what one core can count on
VECTOR_OPS_A_CYCLE = 3


class Core(NamedTuple):
    vector_bytes: int
    registers: int
    cache_bytes: int  # of level 2
    # Whether a non-temporal prefetch, Halide's only kind, lasts beyond the first cache level.
    keeps_prefetches: bool
    has_vnni: bool = False  # one instruction adds four products of bytes to each 32-bit lane


def _start_of(path: str) -> str:
    """Empty on systems without that file."""
    try:
        with open(path) as file:
            return file.read(200).strip()
    except OSError:
        return ""


@functools.cache
def host_core() -> Core:
    kibibytes = _start_of("/sys/devices/system/cpu/cpu0/cache/index2/size").removesuffix("K")
    cache_bytes = int(kibibytes) << 10 if kibibytes.isdigit() else 0
    is_amd = "AuthenticAMD" in _start_of("/proc/cpuinfo")
    vector_bytes = 64 if FEATURES.get("AVX512_SKX") else 32 if FEATURES.get("AVX") else 16
    registers = 32 if vector_bytes == 64 or FEATURES.get("ASIMD") else 16
    # Halide uses VNNI only on the processors that also have bfloat16.
    has_vnni = all(FEATURES.get(name) for name in ("AVX512_ICL", "AVX512VNNI", "AVX512BF16"))
    return Core(vector_bytes, registers, cache_bytes or USUAL_CACHE_BYTES, is_amd, has_vnni)


def host_description() -> dict[str, Any]:
    """The tables of a hardware file. SRAM stands for a core's caches and the array for its FMAs."""
    core = host_core()
    lanes = core.vector_bytes // 4
    return {
        "name": "cpu",
        "target": "cpu",
        "clock_mhz": 3000,
        "launch_cycles": 3000,
        "array": {
            "rows": 2,
            "cols": lanes,
            "dataflow": "output_stationary",
            "fill_and_drain": False,
            "macs_per_cell": {"int8": 4 if core.has_vnni else 2, "int16": 2},
        },
        "vector": {"lanes": lanes * VECTOR_OPS_A_CYCLE},
        "sram": {"bytes": core.cache_bytes + SHARE_OF_LEVEL_3_BYTES},
        "dram": {"bytes_per_cycle": 8, "latency_cycles": 100},
    }
