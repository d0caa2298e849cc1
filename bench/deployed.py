"""Quantised and half-precision models beside their float originals: plans, errors and exports."""

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import eqsat_fusion as ef
from bench.common import arguments, deployed_path, publish, table
from bench.latency import least_seconds
from eqsat_fusion.check.samples import sample_inputs
from tests import runtimes

ORIGINALS = {
    "resnet50_qdq": "resnet50",
    "mobilenetv2_qdq": "mobilenetv2",
    "minilm_int8": "minilm",
    "minilm_fp16": "minilm",
    "smollm2_kv_q4": "deployed/smollm2_kv",
    "smollm2_kv": "deployed/smollm2_kv",
}
STEP = {
    "sequence_length": 1,
    "past_sequence_length": 127,
    "past_sequence_length + sequence_length": 128,
}
SEEDS = range(3)
METHOD = """## Quantised and half-precision models

The models of `bench/make_deployed.py`, at batch 1 and 128 tokens; the decoders take one step on a
cache of 127 random tokens. Launches and bytes are simulated on `npu`, beside the float original's.

An error is the root mean square of the first output's difference from the float original's, over
{seeds} random inputs, as a share of that output's. ONNX Runtime's is with its optimisations off,
since its integer kernels saturate on some processors; ours are ratios to it. The last column is the
input's time over our ONNX output's, under ONNX Runtime with its optimisations on and one thread,
and then the input's over its own in a second session."""


def feed_for(original: Path, dims: Any, seed: int = 0) -> dict[str, Any]:
    """Random inputs. A decoder's cache is what its float original makes of a random prompt."""
    feed = sample_inputs(original, dims, seed=seed)
    if caches := [name for name in feed if name.startswith("past_key_values")]:
        length = feed[caches[0]].shape[2]
        prompt = sample_inputs(
            original, dict(zip(STEP, (length, 0, length), strict=True)), seed=seed
        )
        prompt["attention_mask"][:] = feed["attention_mask"][:] = 1
        feed.update(zip(caches, runtimes.onnxruntime(original)(prompt)[1:], strict=True))
    return feed


def _errors(
    path: Path, original: Path, results: list[ef.Result], feeds: list[Any]
) -> Iterator[str]:
    def first_outputs(run: Callable[[Any], Any]) -> np.ndarray:
        outputs = (run(feed) for feed in feeds)
        return np.stack([x[0] if isinstance(x, list) else next(iter(x.values())) for x in outputs])

    program = results[0].lower()
    native = results[1].compile(1)
    yield str(len(native.fallbacks))
    wanted = first_outputs(runtimes.onnxruntime(original))
    runs = (runtimes.onnxruntime(path), lambda feed: program.simulate(feed).outputs, native)
    peer, *ours = (np.linalg.norm(first_outputs(run) - wanted) for run in runs)
    yield f"{peer / np.linalg.norm(wanted):.2%}" if peer else "–"
    yield " / ".join(f"{each / peer:.2f}" for each in ours) if peer else "–"


def cells(path: Path, original: Path, folder: Path) -> Iterator[str]:
    dims = STEP if "kv" in path.stem else None
    saturated = ef.saturate(path, dims, time_limit=60)
    results = [saturated.extract(machine, time_limit=60) for machine in ("npu", "cpu")]
    ours, plain = results[0].simulate(), ef.optimize(original, dims=dims, time_limit=60).simulate()
    yield f"{ours.launches} / {plain.launches}"
    yield f"{ours.dram_bytes / 1e6:.1f} / {plain.dram_bytes / 1e6:.1f}"
    yield f"{plain.cycles / ours.cycles:.2f}×"
    yield str(sum(node.foreign is not None for node in saturated.graph.live_nodes()))
    feeds = [feed_for(original, dims, seed) for seed in SEEDS]
    yield from _errors(path, original, results, feeds)
    ef.optimize(path).save_onnx(written := folder / "ours.onnx")
    sessions = [runtimes.onnxruntime_optimizing(file) for file in (path, written, path)]
    first, export, again = least_seconds(sessions, feeds[0])
    yield f"{(first * again) ** 0.5 / export:.2f} / {first / again:.2f}"


def main() -> None:
    options, rows = arguments(__doc__), []
    for name in options.only or ORIGINALS:
        path = deployed_path(options, name)
        with tempfile.TemporaryDirectory() as folder:
            original = options.models / f"{ORIGINALS[name]}.onnx"
            rows.append([name, *cells(path, original, Path(folder))])
        print(*rows[-1], sep=" | ", flush=True)
    header = (
        *("model", "launches / float's", "DRAM MB / float's", "fewer cycles", "opaque ops"),
        *("native fallbacks", "ONNX Runtime's error", "ours: simulated / native", "ONNX output"),
    )
    publish("deployed", f"{METHOD.format(seeds=len(SEEDS))}\n\n{table(header, rows)}")


if __name__ == "__main__":
    main()
