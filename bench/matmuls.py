"""How near single matmuls come to the array's peak and to the I/O bound."""

import itertools
import math

import eqsat_fusion as ef
from bench.common import arguments, publish, table
from eqsat_fusion.accelerator.lowering import lower_kernel
from eqsat_fusion.accelerator.timing import time_routine
from eqsat_fusion.fusion.tiling import choose_tiling

SIDES = (256, 512, 1024, 2048)
UNEVEN = ((384, 768, 1536), (1000, 300, 700), (1500, 1500, 384), (768, 768, 768), (300, 2000, 900))
MACHINES = (  # with the multiple of the bound that each aims for
    ("npu", {}, 1.5),
    ("npu", {"dram.thrift": 1}, 1.5),
    ("tile32", {}, 2),
)


def measure(m: int, k: int, n: int, hardware: ef.Hardware) -> tuple[float, float]:
    """The simulated share of the array's peak, and the bytes as a multiple of the bound."""
    graph = ef.Graph()
    graph.output("y", graph.input("a", (m, k)) @ graph.input("b", (k, n)))
    timeline = time_routine(lower_kernel(graph, choose_tiling(graph, hardware), hardware), hardware)
    bound = max(m * k + k * n + m * n, 2 * m * n * k / math.sqrt(hardware.sram.bytes / 4) + m * n)
    peak = hardware.array.rows * hardware.array.cols
    return m * k * n / peak / timeline.cycles, timeline.totals.dram_bytes / 4 / bound


def main() -> None:
    arguments(__doc__)
    shapes, rows = [*itertools.product(SIDES, repeat=3), *UNEVEN], []
    for name, changes, aim in MACHINES:
        hardware = ef.Hardware.load(name).with_values(changes)
        found = {shape: measure(*shape, hardware) for shape in shapes}
        misses = [shape for shape, (_, traffic) in found.items() if traffic > aim]
        cubes = [f"{found[(n,) * 3][0]:.0%}, {found[(n,) * 3][1]:.2f}×" for n in SIDES]
        rows.append(
            (
                ", ".join([f"`{name}`", *(f"`{key} = {v}`" for key, v in changes.items())]),
                *cubes,
                f"{len(shapes) - len(misses)} of {len(shapes)} within {aim}×",
                ", ".join(f"{m}×{k}×{n} ({found[m, k, n][1]:.2f}×)" for m, k, n in misses),
            )
        )
    header = ("hardware", *(f"{side:,}³" for side in SIDES), "all shapes", "misses (M×K×N)")
    publish(
        "matmuls",
        "## Single matmuls\n\nThe simulated share of the array's peak, and the DRAM bytes as a "
        "multiple of the bound: the larger of the three matrices' size and 2MNK/√S + MN elements, "
        f"for an SRAM of S elements. The shapes are all with sides in {SIDES}, and {len(UNEVEN)} "
        "uneven ones. Shallow chunks save bytes but fill and drain the array more often, so on "
        "`npu` some shapes cannot have both.\n\n" + table(header, rows),
    )


if __name__ == "__main__":
    main()
