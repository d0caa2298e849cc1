"""`eqsat-fusion layers`: simulate a table of Convs or GEMMs, one layer at a time."""

import argparse
import json
import sys

from eqsat_fusion.cli.options import add_hardware_argument
from eqsat_fusion.cli.progress import showing_progress
from eqsat_fusion.targets.npu.hardware import Hardware
from eqsat_fusion.targets.npu.isa.uops import printable
from eqsat_fusion.targets.npu.layers.simulation import simulate_layers
from eqsat_fusion.targets.npu.layers.table import read_layers
from eqsat_fusion.targets.npu.sim.reports import Report, aligned, tiling_text, total_report


def register(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "simulate a table of layers on an accelerator"
    parser = subparsers.add_parser("layers", help=summary, description=summary)
    parser.add_argument(
        "table",
        metavar="TABLE.csv",
        help="a SCALE-Sim topology, or the columns c_in, c_out, out_h, out_w, kernel and stride",
    )
    add_hardware_argument(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    hardware = Hardware.load(arguments.hardware)
    table = read_layers(arguments.table)
    for note in table.notes:
        print(f"eqsat-fusion: {note}", file=sys.stderr)
    with showing_progress():
        reports = simulate_layers(table.layers, hardware, arguments.table)
    total = total_report([(report, 1) for report in reports])
    if arguments.json:
        figures = {
            key: getattr(total, key) for key in ("cycles", "dram_bytes", "macs", "energy_pj")
        }
        layers = [{"layer": report.name} | report.to_dict() for report in reports]
        machine = {"hardware": hardware.name, "area_mm2": hardware.area_mm2}
        print(json.dumps(machine | figures | {"layers": layers}))
        return 0
    header = ("layer", "cycles", "MACs", "DRAM bytes", "array", "uJ", "bound", "tiling")
    rows = [header, *(_row(printable(it.name), it) for it in reports), _row("total", total)]
    seconds = total.cycles / (hardware.clock_mhz * 1e6)
    print(f"simulated on {hardware.name}: {seconds * 1e3:,.3f} ms at {hardware.clock_mhz:g} MHz")
    print("\n".join(aligned(rows, range(1, 6))))
    return 0


def _row(name: str, report: Report) -> tuple[str, ...]:
    counts = (f"{count:,}" for count in (report.cycles, report.macs, report.dram_bytes))
    shares = f"{report.utilization:.0%}", f"{report.energy_pj / 1e6:,.1f}"
    return name, *counts, *shares, report.bound, tiling_text(report.tiling)
