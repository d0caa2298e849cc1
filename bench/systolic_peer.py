"""Runs SCALE-Sim, in its own environment. Jobs come as JSON on stdin; results go to a file."""

import contextlib
import io
import json
import sys
import tempfile
import time
from pathlib import Path

from scalesim.scale_sim import scalesim

CONFIG = """
[general]
run_name = run
[run_presets]
InterfaceBandwidth = CALC
UseRamulatorTrace = False
[architecture_presets]
ArrayHeight = {rows}
ArrayWidth = {cols}
Dataflow = {dataflow}
IfmapSramSzkB = 4096
FilterSramSzkB = 4096
OfmapSramSzkB = 4096
IfmapOffset = 0
FilterOffset = 10000000
OfmapOffset = 20000000
ReadRequestBuffer = 32
WriteRequestBuffer = 32
[layout]
IfmapCustomLayout = False
FilterCustomLayout = False
IfmapSRAMBankBandwidth = 10
IfmapSRAMBankNum = 10
IfmapSRAMBankPort = 2
FilterSRAMBankBandwidth = 10
FilterSRAMBankNum = 10
FilterSRAMBankPort = 2
[sparsity]
SparsitySupport = false
"""


def run(job: dict, folder: Path) -> dict:
    files = {
        "config": CONFIG.format(**job),
        "topology": f"header\nlayer,{','.join(map(str, job['layer']))},\n",
        "layout": "header\n",
    }
    for name, text in files.items():
        (folder / name).write_text(text)
    paths = {name: str(folder / name) for name in files}
    started = time.process_time()
    with contextlib.redirect_stdout(io.StringIO()):
        simulator = scalesim(True, False, input_type_gemm=len(job["layer"]) == 3, **paths)
        simulator.run_scale(str(folder))
    seconds = time.process_time() - started
    layer = simulator.runner.single_layer_sim_object_list[0]
    return {"cycles": int(layer.total_cycles - layer.stall_cycles), "seconds": seconds}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        results = [run(job, Path(scratch)) for job in json.load(sys.stdin)]
    Path(sys.argv[1]).write_text(json.dumps(results))
