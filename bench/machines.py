"""Over a grid of machines: whether a larger one is ever slower, and the cost model's error."""

import itertools

import numpy as np

import eqsat_fusion as ef
from bench.common import arguments, model_paths, publish, table
from bench.matmuls import matmul

MODELS = ("resnet18", "mobilenetv2", "unet", "minilm", "vit")
DATAFLOWS = ("output_stationary", "weight_stationary")
KIBIBYTES = (64, 128, 256, 512, 1024, 1536, 4096)
BANDWIDTHS = (8, 32, 64)
LARGE_KERNEL = 10_000  # cycles

Point = tuple[str, int, int]


def loss(point: Point, cycles: dict[Point, int]) -> float:
    """Against the fastest machine of that dataflow with no more SRAM and no more bandwidth."""
    dataflow, sram, bandwidth = point
    smaller = (
        n for (d, s, b), n in cycles.items() if d == dataflow and s <= sram and b <= bandwidth
    )
    return cycles[point] / min(smaller) - 1


def figures(saturated: ef.Saturated) -> tuple[object, ...]:
    cycles: dict[Point, int] = {}
    errors = []
    for point in itertools.product(DATAFLOWS, KIBIBYTES, BANDWIDTHS):
        dataflow, sram, bandwidth = point
        values = {"array.dataflow": dataflow, "sram.bytes": sram << 10}
        hardware = ef.Hardware.load("npu").with_values(values | {"dram.bytes_per_cycle": bandwidth})
        simulation = saturated.extract(hardware, time_limit=60).simulate()
        cycles[point] = simulation.cycles
        large = (kernel for kernel in simulation.kernels if kernel.cycles > LARGE_KERNEL)
        errors += [kernel.predicted.cycles / kernel.cycles - 1 for kernel in large]
    losses, sizes = np.array([loss(point, cycles) for point in cycles]), np.abs(errors)
    return (
        *(int((losses > 0.01).sum()), f"{losses.max():.1%}", f"{len(errors):,}"),
        *(f"{sizes.mean():.1%}", f"{(sizes <= 0.1).mean():.1%}"),
        f"{min(errors):+.0%} to {max(errors):+.0%}",
    )


def main() -> None:
    options = arguments(__doc__)
    options.only = options.only or MODELS
    sources = {"512³ MatMul": matmul(512, 512, 512), **model_paths(options)}
    header = ("model", "machines that lose over 1%", "largest loss", "large kernels")
    header += ("mean error", "within 10%", "range")
    rows = [(name, *figures(ef.saturate(source))) for name, source in sources.items()]
    publish(
        "machines",
        "## Larger machines, and predictions off the presets\n\n"
        f"`npu` under both of its usual dataflows, with {len(KIBIBYTES)} sizes of SRAM from "
        f"{KIBIBYTES[0]} to {KIBIBYTES[-1]:,} KiB and {len(BANDWIDTHS)} bandwidths from "
        f"{BANDWIDTHS[0]} to {BANDWIDTHS[-1]} bytes a cycle. A machine's loss is in simulated "
        "cycles, against the fastest one with no more of either. The errors are those of the "
        f"predicted cycles of each kernel of more than {LARGE_KERNEL:,}.\n\n" + table(header, rows),
    )


if __name__ == "__main__":
    main()
