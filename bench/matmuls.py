"""How near single matmuls come to the array's peak and to the I/O bound."""

import itertools
import math

import eqsat_fusion as ef
from bench.common import arguments, publish, table

CUBES = (256, 512, 1024, 2048)
SIDES = (256, 384, 512, 768, 1024, 1536, 2048)
UNEVEN = ((1000, 300, 700), (1500, 1500, 384), (300, 2000, 900), (640, 1280, 640), (1999,) * 3)
MACHINES = {"npu": 1.5, "tile32": 2}  # with the multiple of the bound that each aims for
OBJECTIVES = ("cycles", "dram_bytes")


def matmul(m: int, k: int, n: int) -> ef.Graph:
    graph = ef.Graph()
    graph.output("y", graph.input("a", (m, k)) @ graph.input("b", (k, n)))
    return graph


def bound(m: int, k: int, n: int, hardware: ef.Hardware) -> float:
    rereading = 2 * m * n * k / math.sqrt(hardware.sram.bytes / 4) + m * n
    return 4 * max(m * k + k * n + m * n, rereading)


def cube(side: int, hardware: ef.Hardware, objective: str) -> str:
    simulation = ef.optimize(matmul(side, side, side), hardware, objective=objective).simulate()
    traffic = simulation.dram_bytes / bound(side, side, side, hardware)
    return f"{simulation.utilization:.0%}, {traffic:.2f}×"


def main() -> None:
    arguments(__doc__)
    shapes, rows = [*itertools.product(SIDES, repeat=3), *UNEVEN], []
    saturated = {shape: ef.saturate(matmul(*shape)) for shape in shapes}
    for (name, aim), objective in itertools.product(MACHINES.items(), OBJECTIVES):
        hardware = ef.Hardware.load(name)
        traffic, delays = [], []
        for shape, each in saturated.items():
            cost, fastest = (
                each.extract(hardware, objective=o).cost for o in (objective, "cycles")
            )
            traffic.append(cost.dram_bytes / bound(*shape, hardware))
            delays.append(cost.cycles / fastest.cycles - 1)
        rows.append(
            (
                f"`{name}`",
                f"`{objective}`",
                *(cube(side, hardware, objective) for side in CUBES),
                f"{sum(ratio <= aim for ratio in traffic)} of {len(shapes)} within {aim}×",
                f"{max(traffic):.2f}×",
                f"{sum(delays) / len(delays):.1%}, {max(delays):.0%}",
            )
        )
    header = ("hardware", "objective", *(f"{side:,}³" for side in CUBES))
    header += ("all shapes", "most bytes", "cycles given up: mean, most")
    publish(
        "matmuls",
        "## Single matmuls\n\nFor the cubes, the simulated share of the array's peak, and the DRAM "
        "bytes as a multiple of the bound: the larger of the three matrices' size and 2MNK/√S + MN "
        "elements, for an SRAM of S elements. The other columns are predicted, for all shapes with "
        f"sides in {SIDES} and {len(UNEVEN)} uneven ones. Staying near the bound gives up cycles "
        "against the default objective.\n\n" + table(header, rows),
    )


if __name__ == "__main__":
    main()
