"""Compares the array's cycles, and the time to find them, with SCALE-Sim's."""

import argparse
import itertools
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import eqsat_fusion as ef
from bench.common import publish, table
from bench.matmuls import matmul
from eqsat_fusion.targets.npu.schedule.lowering import lower_kernel
from eqsat_fusion.targets.npu.sim.timing import time_routine
from eqsat_fusion.targets.npu.tiling.search import choose_tiling

PEER = ("scalesim==3.0.0", "numpy<2")
ARRAYS = ((32, 32), (16, 64), (48, 24))
DATAFLOWS = {"os": "output_stationary", "ws": "weight_stationary", "is": "input_stationary"}
GEMMS = (  # M, N, K
    (256, 128, 256), (128, 128, 128), (128, 384, 96), (128, 128, 32), (128, 32, 128),
    (197, 197, 64), (197, 64, 197), (1, 1000, 128), (8, 512, 256), (49, 320, 160),
    (196, 96, 384), (100, 100, 100), (33, 65, 129), (500, 17, 300), (64, 576, 192),
)  # fmt: skip
CONVS = (  # height and width with the padding, window, channels, filters, stride
    (16, 3, 32, 64, 1), (9, 3, 64, 128, 1), (30, 3, 16, 32, 1), (29, 3, 32, 64, 2),
    (14, 1, 96, 192, 1), (28, 1, 144, 32, 1), (7, 1, 160, 320, 1), (61, 7, 3, 64, 2),
    (57, 3, 3, 32, 2), (32, 5, 6, 16, 1), (56, 4, 3, 96, 4), (13, 1, 128, 256, 2),
    (64, 16, 3, 192, 16), (15, 3, 48, 50, 1), (51, 11, 3, 96, 4),
)  # fmt: skip


def layers() -> list[tuple[tuple[int, ...], ef.Graph]]:
    """Each as a row of SCALE-Sim's topology file, and as a graph."""
    found: list[tuple[tuple[int, ...], ef.Graph]] = []
    found += [((m, n, k), matmul(m, k, n)) for m, n, k in GEMMS]
    for side, window, channels, filters, stride in CONVS:
        graph = ef.Graph()
        x = graph.input("x", (1, channels, side, side))
        w = graph.input("w", (filters, channels, window, window))
        graph.output("y", ef.ops.conv(x, w, stride=stride))
        found.append(((side, side, window, window, channels, filters, stride), graph))
    return found


def ours(graph: ef.Graph, rows: int, cols: int, dataflow: str) -> tuple[int, float]:
    array = {"array.rows": rows, "array.cols": cols, "array.dataflow": DATAFLOWS[dataflow]}
    memory = {"sram.bytes": 1 << 30, "dram.bytes_per_cycle": 1 << 30, "dram.latency_cycles": 0}
    hardware = ef.Hardware.load("npu").with_values(array | memory)
    started = time.process_time()
    routine = lower_kernel(graph, choose_tiling(graph, hardware), hardware)
    return time_routine(routine, hardware).busy["matrix"], time.process_time() - started


def theirs(jobs: list[dict], python: str | None) -> list[dict]:
    with tempfile.TemporaryDirectory() as scratch:
        if python is None:
            subprocess.run([sys.executable, "-m", "venv", scratch], check=True)
            python = f"{scratch}/bin/python"
            subprocess.run([python, "-m", "pip", "install", "-q", *PEER], check=True)
        results, peer = Path(scratch, "results.json"), Path(__file__).with_name("systolic_peer.py")
        subprocess.run([python, peer, results], input=json.dumps(jobs), text=True, check=True)
        return json.loads(results.read_text())


def figures(pairs: list[tuple[int, float, dict]]) -> tuple[object, ...]:
    errors = [abs(cycles / other["cycles"] - 1) for cycles, _, other in pairs]
    own, peer = sum(pair[1] for pair in pairs), sum(pair[2]["seconds"] for pair in pairs)
    return errors.count(0), f"{max(errors):.2%}", f"{own:.2f}", f"{peer:.0f}", f"{peer / own:.0f}×"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", help="one that has SCALE-Sim; default: install it in a new one")
    python = parser.parse_known_args()[0].python
    cases, settings = layers(), list(itertools.product(DATAFLOWS, ARRAYS))
    jobs = [
        {"rows": rows, "cols": cols, "dataflow": dataflow, "layer": layer}
        for dataflow, (rows, cols) in settings
        for layer, _ in cases
    ]
    peer, lines, everything = iter(theirs(jobs, python)), [], []
    for dataflow, (rows, cols) in settings:
        pairs = [(*ours(graph, rows, cols, dataflow), next(peer)) for _, graph in cases]
        lines.append((DATAFLOWS[dataflow].replace("_", " "), f"{rows}×{cols}", *figures(pairs)))
        everything += pairs
    lines.append(("all", "", *figures(everything)))
    header = "dataflow", "array", "equal", "largest error", "ours, s", "SCALE-Sim, s", "speed-up"
    publish(
        "systolic",
        f"## The array against SCALE-Sim\n\nThe array's busy cycles on {len(GEMMS)} GEMM and "
        f"{len(CONVS)} Conv layers with memory unconstrained, against the compute cycles of "
        "SCALE-Sim 3.0.0 with its traces off. Our CPU time covers choosing the tiling, lowering "
        "it and timing the uOps, and not saturation or extraction.\n\n" + table(header, lines),
    )


if __name__ == "__main__":
    main()
