"""Native code for quantised and half-precision models, against ONNX Runtime."""

from collections.abc import Iterator, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import eqsat_fusion as ef
from bench.common import deployed_path, parser, publish, table
from bench.deployed import ORIGINALS, STEP, feed_for
from eqsat_fusion.check.peer import optimized_onnxruntime
from eqsat_fusion.check.timing import latencies
from eqsat_fusion.frontends.onnx.file.model import read_model
from eqsat_fusion.targets.host import host_core
from tests import runtimes

PROMPT = {"sequence_length": 127, "past_sequence_length": 1}
SECONDS = 4.0
WORST_ERROR = 1.5  # over ONNX Runtime's, on one input; bench.deployed measures it on several
METHOD = """## Native code in reduced precision

The models of `bench/make_deployed.py`, at batch 1 and 128 tokens. The decoder takes one step on a
cache of 127, or a prompt of 127 tokens. Each result's error from the float original is checked
against ONNX Runtime's with optimisations off. The runners then take turns in one process on the
same number of threads; times are medians. Each ratio is the other's time over ours, so above 1 ours
is faster. ONNX Runtime {ort} has all its optimisations on. *Level 4* is its `accuracy_level=4`,
which rounds the activations of a 4-bit product to 8 bits; ours stay float32. *Float32* is our own
code for the float original. Halide {halide}, {bits}-bit vectors, {dots}."""
WITHOUT_VNNI = "no VNNI: here ONNX Runtime's integer products saturate, and ours are exact"


def _at_level_4(path: Path) -> onnx.ModelProto | None:
    model = onnx.load(path)
    products = [node for node in model.graph.node if node.op_type == "MatMulNBits"]
    for node in products:
        kept = [each for each in node.attribute if each.name != "accuracy_level"]
        del node.attribute[:]
        node.attribute.extend([*kept, onnx.helper.make_attribute("accuracy_level", 4)])
    return model if products else None


def rows(path: Path, original: Path, dims: Any, threads: Sequence[int]) -> Iterator[list[str]]:
    sizes = read_model(path).unbound() | dims
    result, plain = (ef.optimize(x, "cpu", dims=sizes, time_limit=60) for x in (path, original))
    inputs = feed_for(original, sizes)
    wanted, theirs = (runtimes.onnxruntime(x)(inputs)[0] for x in (original, path))
    level_4 = _at_level_4(path)
    for count in threads:
        ours = result.compile(count)
        error = np.linalg.norm(next(iter(ours(inputs).values())) - wanted)
        if ours.fallbacks or error > WORST_ERROR * np.linalg.norm(theirs - wanted):
            raise SystemExit(f"{path.stem} has the error {error}, and fallbacks {ours.fallbacks}")
        runners = {"ours": ours, "peer": optimized_onnxruntime(path, sizes, count)}
        if level_4 is not None:
            runners["level 4"] = optimized_onnxruntime(level_4, sizes, count)
        runners["float"] = plain.compile(count)
        timed = latencies(runners, inputs, SECONDS)
        ratios = (
            f"{timed[key] / timed['ours']:.2f}" if key in timed else "–"
            for key in ("peer", "level 4", "float")
        )
        yield [str(count), f"{timed['ours'] * 1e3:.3g}", *ratios]


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--threads", type=int, nargs="+", default=[1, 2], metavar="N")
    options, found = arguments.parse_args(), []
    reduced = [name for name, original in ORIGINALS.items() if Path(original).name != name]
    for name in options.only or reduced:
        path = deployed_path(options, name)
        original = options.models / f"{ORIGINALS[name]}.onnx"
        cases = {", step": STEP, ", prompt": STEP | PROMPT} if "kv" in name else {"": {}}
        for case, dims in cases.items():
            for row in rows(path, original, dims, options.threads):
                found.append([name + case, *row])
                print(*found[-1], sep=" | ", flush=True)
    core = host_core()
    method = METHOD.format(
        ort=version("onnxruntime"),
        halide=version("halide"),
        bits=8 * core.vector_bytes,
        dots="VNNI" if core.has_vnni else WITHOUT_VNNI,
    )
    header = ("model", "threads", "ours, ms", "ONNX Runtime", "level 4", "float32")
    if options.only:
        print(table(header, found))
    else:
        publish("deployed_cpu", f"{method}\n\n{table(header, found)}")


if __name__ == "__main__":
    main()
