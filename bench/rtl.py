"""Compares the simulator with cycles measured on the RTL of SAURIA and Gemmini."""

import argparse
import csv
import io
import statistics
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure

import eqsat_fusion as ef
from bench.common import ROOT, publish, table
from eqsat_fusion.files import read_text
from eqsat_fusion.targets.npu.layers.simulation import lower_layer
from eqsat_fusion.targets.npu.layers.table import OWN, read_layers

WORST = 5
TITLES = {"sauria": "SAURIA, each row's mapping", "gemmini": "Gemmini, our own schedule"}


class Case(NamedTuple):
    row: dict[str, str]
    measured: int
    simulated: int
    dram_bytes: int

    @property
    def error(self) -> float:
        return self.simulated / self.measured - 1


def machine(chip: str, row: dict[str, str]) -> ef.Hardware:
    if chip == "gemmini":
        return ef.Hardware.load(chip)
    # The test bench counts in a system clock twice as fast as the core's.
    dram = {
        "dram.bytes_per_cycle": int(row["dram_bits_per_sys_cycle"]) / 4,
        "dram.latency_cycles": int(row["dram_latency_sys_cycles"]) // 2,
    }
    return ef.Hardware.load("sauria" if row["rows"] == "8" else "sauria32").with_values(dram)


def cases(chip: str, path: Path) -> list[Case]:
    found, rows = [], csv.DictReader(io.StringIO(read_text(path)))
    for row, layer in zip(rows, read_layers(path).layers, strict=True):
        preloads_without_need = row.get("preload") == "1" and row["tile_c_in"] == row["c_in"]
        if not preloads_without_need:
            run = lower_layer(layer, machine(chip, row)).simulate()
            found.append(Case(row, int(row["total_cycles"]), run.cycles, run.dram_bytes))
    return found


def plot(results: dict[str, list[Case]]) -> None:
    figure = Figure(figsize=(9, 4.4), layout="constrained")
    for axes, (chip, found) in zip(figure.subplots(1, 2), results.items(), strict=True):
        measured = [case.measured for case in found]
        ends = [min(measured) / 2, max(measured) * 2]
        low, high = ([end * factor for end in ends] for factor in (0.5, 2))
        axes.fill_between(ends, low, high, color="0.92", label="within a factor of 2")
        axes.loglog(ends, ends, color="0.5", linewidth=0.8, label="equal")
        axes.scatter(measured, [case.simulated for case in found], s=14, zorder=3)
        axes.set(title=TITLES[chip], xlabel="cycles on the RTL", ylabel="simulated cycles")
        axes.set(xlim=ends, ylim=ends)
        axes.legend(loc="upper left")
    figure.savefig(ROOT / "docs" / "rtl.png", dpi=90)


def summary(chip: str, found: list[Case]) -> tuple[object, ...]:
    errors = [case.error for case in found]
    mean, median = (average(map(abs, errors)) for average in (statistics.mean, statistics.median))
    spread = f"{min(errors):+.1%} to {max(errors):+.1%}"
    return TITLES[chip], len(found), f"{mean:.1%}", f"{median:.1%}", spread


def worst(chip: str, found: list[Case]) -> list[tuple[object, ...]]:
    lines = []
    for row, measured, simulated, _ in sorted(found, key=lambda case: -abs(case.error))[:WORST]:
        shape = "{}→{}, {}×{}, kernel {}, stride {}".format(*(row[column] for column in OWN))
        hardware = machine(chip, row)
        dram = f"{hardware.dram.bytes_per_cycle:g}, {hardware.dram.latency_cycles}"
        error = f"{simulated / measured - 1:+.1%}"
        lines.append((f"`{hardware.name}`", shape, dram, f"{measured:,}", f"{simulated:,}", error))
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rtl", type=Path, required=True, help="holds sauria.csv and gemmini.csv")
    folder = parser.parse_args().rtl
    results = {chip: cases(chip, folder / f"{chip}.csv") for chip in TITLES}
    plot(results)
    moved = ("ifmap_bytes", "weight_bytes", "psum_read_bytes", "psum_write_bytes")
    exact = sum(c.dram_bytes == sum(int(c.row[k]) for k in moved) for c in results["sauria"])
    errors = table(
        ("chip", "rows", "mean error", "median", "range"),
        [summary(*pair) for pair in results.items()],
    )
    rows = table(
        ("preset", "layer", "DRAM bytes a cycle, latency", "RTL", "simulated", "error"),
        [line for pair in results.items() for line in worst(*pair)],
    )
    publish(
        "rtl",
        f"{errors}\n\nOn SAURIA, the DRAM bytes of {exact} rows equal the RTL's.\n\n"
        f"![Simulated against measured cycles](rtl.png)\n\nThe worst rows:\n\n{rows}",
        ROOT / "docs" / "rtl.md",
    )


if __name__ == "__main__":
    main()
