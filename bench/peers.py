"""Our ONNX output against onnxslim, onnxsim and onnxscript's optimizer."""

import json
import statistics
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

from bench.common import TRANSFORMERS, model_paths, parser, publish, table
from eqsat_fusion.frontends.onnx.file.model import read_model
from eqsat_fusion.targets.onnx.write.launches import count_launches

_LOAD = """
import json, sys, onnx
model, sizes = onnx.load(sys.argv[1]), json.loads(sys.argv[3])
for value in (*model.graph.input, *model.graph.output):
    for dim in value.type.tensor_type.shape.dim:
        if dim.dim_param in sizes:
            dim.dim_value = sizes[dim.dim_param]
"""
# The kernel's own high-water mark, since getrusage's starts from the parent's.
_REPORT = """
import os, re
print(sum(os.times()[:4]), re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""
PEERS = {
    "onnxslim": "import onnxslim; model = onnxslim.slim(model)",
    "onnxsim": "import onnxsim; model, _ = onnxsim.simplify(model)",
    "onnxscript": "import onnxscript.optimizer; model = onnxscript.optimizer.optimize(model)",
}
OURS = "eqsat-fusion"
METHOD = """## ONNX output against other optimizers

Each tool runs at its defaults in a process of its own, from file to file, with the inputs bound to
batch 1 and sequence 128; ours is `eqsat-fusion optimize -o`, which also plans the kernels. A cell
is ours / {peers}.
Launches are the nodes other than Constant, Reshape, Flatten, Squeeze, Unsqueeze
and Identity; [the outputs' speed](#speed-of-the-onnx-output) is measured apart. Time is CPU
seconds. Memory is our peak, against twice the file plus 500 MB."""


def _measured(script: str, arguments: list[str]) -> dict[str, float]:
    command = [sys.executable, "-c", f"{script}\n{_REPORT}", *arguments]
    finished = subprocess.run(command, capture_output=True, text=True, check=False)
    if finished.returncode:
        raise SystemExit(f"this failed on {arguments}:\n{finished.stderr[-2000:]}")
    seconds, kilobytes = map(float, finished.stdout.split()[-2:])
    return {"seconds": seconds, "megabytes": kilobytes * 1024 / 1e6}


def optimized(
    tool: str, source: Path, target: Path, sizes: dict[str, int], reuse: list[str]
) -> dict[str, float]:
    record = target.with_suffix(".json")
    if tool == OURS:
        dims = [f"--dim={name}={size}" for name, size in sizes.items()]
        script = "import eqsat_fusion.cli as cli; assert not cli.main()"
        arguments = ["optimize", str(source), "-o", str(target), *dims]
    elif tool in reuse and record.exists():
        return json.loads(record.read_text())
    else:
        script = f"{_LOAD}\n{PEERS[tool]}\nonnx.save(model, sys.argv[2])"
        arguments = [str(source), str(target), json.dumps(sizes)]
    figures = _measured(script, arguments)
    figures["launches"] = count_launches(read_model(target).content.graph.node)
    record.write_text(json.dumps(figures))
    return figures


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--cache", type=Path, help="for the outputs; default: MODELS/optimized")
    arguments.add_argument(
        "--reuse", nargs="+", choices=PEERS, default=[], help="keep these peers' last outputs"
    )
    options = arguments.parse_args()
    cache = options.cache or options.models / "optimized"
    cache.mkdir(exist_ok=True)
    rows, shares, seconds = [], {}, []
    for name, path in model_paths(options).items():
        sizes = read_model(path).unbound()
        outputs = {tool: cache / f"{name}.{tool}.onnx" for tool in (OURS, *PEERS)}
        runs = [optimized(tool, path, out, sizes, options.reuse) for tool, out in outputs.items()]
        stored = sum(file.stat().st_size for file in path.parent.glob(f"{path.name}*")) / 1e6
        shares[name] = runs[0]["launches"] / min(run["launches"] for run in runs[1:])
        seconds.append((runs[0]["seconds"], runs[1]["seconds"]))
        rows.append(
            [
                name,
                " / ".join(f"{run['launches']}" for run in runs),
                " / ".join(f"{run['seconds']:.1f}" for run in runs),
                f"{runs[0]['megabytes']:,.0f} of {2 * stored + 500:,.0f}",
            ]
        )
        print(*rows[-1], sep=" | ", flush=True)
    summary = f"We leave at most {max(shares.values()):.0%} of the best peer's launches"
    if transformers := [share for name, share in shares.items() if name in TRANSFORMERS]:
        mean = statistics.geometric_mean(transformers)
        summary += f", and {mean:.0%} in the geometric mean over {len(transformers)} transformers"
    ours, slim = map(sum, zip(*seconds, strict=True))
    summary += f". In total we take {ours / slim:.0%} of onnxslim's time."
    peers = " / ".join(f"{tool} {version(tool)}" for tool in PEERS)
    method = METHOD.format(peers=peers)
    if options.reuse:
        method += f" The times of {' and '.join(options.reuse)} are from an earlier run."
    header = ("model", "launches", "time", "memory, MB")
    publish("peers", f"{method}\n\n{table(header, rows)}\n\n{summary}")


if __name__ == "__main__":
    main()
