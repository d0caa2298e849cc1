"""Scores optimizers on random spellings of activations and norms.

A spelling is recognised when the output model holds none of the function's telltale ops and gives
the same values. A near miss must keep its values, and is taken if it becomes the function's op.
"""

import argparse
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

import eqsat_fusion as ef
from bench import common
from bench.speller import FAMILIES, SHAPE, spelling


def _session(model: onnx.ModelProto, optimized: Path | None = None) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    if optimized:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath = str(optimized)
    return ort.InferenceSession(model.SerializeToString(), options)


def _onnxruntime(model: onnx.ModelProto) -> onnx.ModelProto:
    with tempfile.TemporaryDirectory() as folder:
        _session(model, Path(folder, "out.onnx"))
        return onnx.load(Path(folder, "out.onnx"))


def _onnxslim(model: onnx.ModelProto) -> onnx.ModelProto:
    import onnxslim

    return onnxslim.slim(onnx.version_converter.convert_version(model, 24))


def _onnxsim(model: onnx.ModelProto) -> onnx.ModelProto:
    import onnxsim

    return onnxsim.simplify(onnx.version_converter.convert_version(model, 24))[0]


TOOLS: dict[str, Callable[[onnx.ModelProto], onnx.ModelProto]] = {
    "eqsat-fusion": lambda model: ef.optimize(model).to_onnx(opset=24),
    "onnxruntime": _onnxruntime,
    "onnxsim": _onnxsim,
    "onnxslim": _onnxslim,
}


def _same_values(before: onnx.ModelProto, after: onnx.ModelProto) -> bool:
    random = np.random.default_rng(0)
    feed = {i.name: random.normal(0, 2, SHAPE).astype("float32") for i in before.graph.input}
    (want,), (got,) = _session(before).run(None, feed), _session(after).run(None, feed)
    return want.shape == got.shape and np.allclose(got, want, rtol=1e-4, atol=2e-5)


def judge(tool: str, family: Callable, seed: object, harsh: bool, near_miss: bool) -> str:
    """One of "recognised", "missed", "kept", "taken", "wrong" and "crashed"."""
    model = spelling(family, seed, harsh, near_miss)
    try:
        after = TOOLS[tool](onnx.load_from_string(model.SerializeToString()))
        if not _same_values(model, after):
            return "wrong"
    except Exception as error:  # any failure of the tool counts against it
        print(f"{tool}, {family.__name__} {seed}: {error!r}"[:200], file=sys.stderr)
        return "crashed"
    (op, telltales), ops = FAMILIES[family], {node.op_type for node in after.graph.node}
    if near_miss:
        return "taken" if op in ops else "kept"
    return "missed" if telltales & ops else "recognised"


def main() -> int:
    parser = common.parser(__doc__)
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=list(TOOLS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=20, help="spellings a function, of each kind")
    options: argparse.Namespace = parser.parse_args()
    rows, is_sound = [], True
    for tool in options.tools:
        plain, harsh, near = (
            Counter(
                judge(tool, family, f"{options.seed} {kind} {index}", kind > 0, kind == 2)
                for family in FAMILIES
                for index in range(options.count // (5 if kind == 2 else 1))
            )
            for kind in range(3)
        )
        every = plain + harsh + near
        scores = [f"{part['recognised']} of {part.total()}" for part in (plain, harsh)]
        taken = f"{near['taken']} of {near.total()}"
        rows.append([tool, *scores, taken, every["wrong"], every["crashed"]])
        is_sound &= tool != "eqsat-fusion" or set(every) <= {"recognised", "missed", "kept"}
    header = ["tool", "plain spellings", "harsh spellings", "near misses taken", "wrong", "crashed"]
    method = (
        f"Random spellings of ten functions from `bench/speller.py`, seed {options.seed}. Plain "
        "ones vary the order, the bracketing and the usual forms; harsh ones add views, Casts and "
        "rarer identities. Both are harder than real exports, and our rules were developed against "
        "this generator. A spelling counts if none of its telltale ops is left and ONNX Runtime "
        "gives the same values. ONNX Runtime optimizes at level EXTENDED; onnxsim and onnxslim get "
        "the model at opset 24, which has the fused ops, and we export at it."
    )
    common.publish("spellings", f"## Recognition\n\n{method}\n\n{common.table(header, rows)}")
    return 0 if is_sound else 1


if __name__ == "__main__":
    sys.exit(main())
