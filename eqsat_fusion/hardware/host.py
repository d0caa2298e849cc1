"""The preset "cpu": this computer, described as an accelerator."""

from typing import Any


def host_description() -> dict[str, Any]:
    """The tables of a hardware file. SRAM stands for a core's cache and the array for its FMAs."""
    return {
        "name": "cpu",
        "clock_mhz": 3000,
        "launch_cycles": 3000,
        "array": {"rows": 2, "cols": 16, "dataflow": "output_stationary", "fill_and_drain": False},
        "vector": {"lanes": 16},
        "sram": {"bytes": 1 << 20},
        "dram": {"bytes_per_cycle": 8, "latency_cycles": 100},
    }
