"""How near single matmuls come to the array's peak and to the I/O bound."""

import itertools
import math

import eqsat_fusion as ef
from bench.common import arguments, publish, table
from eqsat_fusion.targets.npu.schedule.lowering import lower_kernel
from eqsat_fusion.targets.npu.sim.timing import time_routine
from eqsat_fusion.targets.npu.tiling.search import choose_tiling

CUBES = (256, 512, 1024, 2048)
SIDES = (256, 384, 512, 768, 1024, 1536, 2048)
UNEVEN = ((1000, 300, 700), (1500, 1500, 384), (300, 2000, 900), (640, 1280, 640), (1999,) * 3)
MACHINES = (  # with the multiple of the bound that each aims for
    ("npu", {}, 1.5),
    ("npu", {"dram.thrift": 0}, 1.5),
    ("tile32", {}, 2),
)


def matmul(m: int, k: int, n: int) -> ef.Graph:
    graph = ef.Graph()
    graph.output("y", graph.input("a", (m, k)) @ graph.input("b", (k, n)))
    return graph


def bound(m: int, k: int, n: int, hardware: ef.Hardware) -> float:
    rereading = 2 * m * n * k / math.sqrt(hardware.sram.bytes / 4) + m * n
    return 4 * max(m * k + k * n + m * n, rereading)


def cube(side: int, hardware: ef.Hardware) -> str:
    graph, peak = matmul(side, side, side), hardware.array.rows * hardware.array.cols
    timeline = time_routine(lower_kernel(graph, choose_tiling(graph, hardware), hardware), hardware)
    traffic = timeline.totals.dram_bytes / bound(side, side, side, hardware)
    return f"{side**3 / peak / timeline.cycles:.0%}, {traffic:.2f}×"


def main() -> None:
    arguments(__doc__)
    shapes, rows = [*itertools.product(SIDES, repeat=3), *UNEVEN], []
    for name, changes, aim in MACHINES:
        hardware = ef.Hardware.load(name).with_values(changes)
        hasty = hardware.with_values({"dram.thrift": 0})
        traffic, delays = [], []
        for shape in shapes:
            cost, fastest = (choose_tiling(matmul(*shape), h).cost for h in (hardware, hasty))
            traffic.append(cost.dram_bytes / bound(*shape, hardware))
            delays.append(cost.cycles / fastest.cycles - 1)
        rows.append(
            (
                ", ".join([f"`{name}`", *(f"`{key} = {v}`" for key, v in changes.items())]),
                *(cube(side, hardware) for side in CUBES),
                f"{sum(ratio <= aim for ratio in traffic)} of {len(shapes)} within {aim}×",
                f"{max(traffic):.2f}×",
                f"{sum(delays) / len(delays):.1%}, {max(delays):.0%}",
            )
        )
    header = ("hardware", *(f"{side:,}³" for side in CUBES))
    header += ("all shapes", "most bytes", "cycles given up: mean, most")
    publish(
        "matmuls",
        "## Single matmuls\n\nFor the cubes, the simulated share of the array's peak, and the DRAM "
        "bytes as a multiple of the bound: the larger of the three matrices' size and 2MNK/√S + MN "
        "elements, for an SRAM of S elements. The other columns are predicted, for all shapes with "
        f"sides in {SIDES} and {len(UNEVEN)} uneven ones. Staying near the bound gives up cycles "
        "against `dram.thrift = 0`.\n\n" + table(header, rows),
    )


if __name__ == "__main__":
    main()
