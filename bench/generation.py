"""SmolLM2 generating text in native code against ONNX Runtime, and what a causal mask saves."""

import time
from collections.abc import Callable, Mapping
from importlib.metadata import version
from typing import Any

import numpy as np

import eqsat_fusion as ef
from bench.common import arguments, deployed_path, publish, table
from eqsat_fusion.check import reference_outputs
from eqsat_fusion.check.comparison import compare
from eqsat_fusion.check.peer import optimized_onnxruntime
from eqsat_fusion.check.timing import latencies
from eqsat_fusion.ir.types import packed_bytes

MODELS = ("smollm2_kv", "smollm2_kv_q4")
CONTEXTS, PROMPT, GENERATED, STEPS, PROMPTS = (128, 2048), 512, 64, 25, 9
# "Once upon a time, there was a"
STORY = (6403, 1980, 253, 655, 28, 665, 436, 253)
METHOD = """## Generating text

One program for each model, with every size open, run through `stateful()` on one thread. ONNX
Runtime {ort} has all its optimisations on, and gets its own cache back at each step. *Equal* counts
the first of {generated} greedy tokens on which the two agree. They take turns at {steps} steps from
each context, and at {prompts} prompts of {prompt} tokens; times are medians, and ratios are ONNX
Runtime's time over ours. *Reads* is our step's time over that of one pass of numpy's `max` over as
many bytes as the step's weights and cache hold; with several streams, a step can beat that."""
CAUSAL = """Attention with {heads} heads of width 64 over {tokens:,} tokens, on one thread. The mask
is an additive constant. A cell is the time with it over the time without."""
Step = Callable[[Mapping[str, Any]], Mapping[str, Any]]


class Sequence:
    """Feeds tokens to a model that holds its own cache."""

    def __init__(self, step: Step) -> None:
        self.step, self.length = step, 0

    def feed(self, tokens: Any) -> int:
        start, self.length = self.length, self.length + len(tokens)
        inputs = {
            "input_ids": np.array([tokens]),
            "attention_mask": np.ones((1, self.length), "int64"),
            "position_ids": np.arange(start, self.length)[None],
        }
        self.outputs = self.step(inputs)
        return int(self.outputs["logits"][0, -1].argmax())

    def seconds(self, tokens: Any) -> float:
        started = time.perf_counter()
        self.feed(tokens)
        return time.perf_counter() - started

    def greedy(self) -> list[int]:
        tokens = [self.feed(STORY)]
        while len(tokens) < GENERATED:
            tokens.append(self.feed(tokens[-1:]))
        return tokens


def carrying(run: Step, program: Any) -> Step:
    """The peer, with its cache passed on as its users do."""
    cache = {
        name: np.zeros((1, each.shape[1], 0, each.shape[3]), each.dtype)
        for name, each in program.inputs.items()
        if name.startswith("past_key_values.")
    }

    def step(inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        outputs = run({**inputs, **cache})
        cache.update({name: outputs[name.replace("past_key_values", "present")] for name in cache})
        return outputs

    return step


def weight_bytes(result: Any) -> int:
    """Of a table that is only looked up, a step reads next to nothing."""
    plan = result.native_plan
    read = {name for step in plan.steps if step.macs for name in step.inputs}
    return sum(
        packed_bytes(each.type.size, each.type.dtype)
        for name, each in plan.constants.items()
        if name in read
    )


def one_read(size: int) -> float:
    memory = np.ones(size, "uint8")
    return latencies({"read": lambda _: {"top": memory.max()}}, {}, 0)["read"]


def generation(path: Any) -> list[Any]:
    result = ef.optimize(path, hardware="cpu")
    program, peer = result.compile(1), optimized_onnxruntime(result.saturated.model, {}, 1)
    words = np.random.default_rng(0).integers(1000, 40_000, max(CONTEXTS))

    def sequences() -> list[Sequence]:
        return [Sequence(program.stateful()), Sequence(carrying(peer, program))]

    ours, theirs = (each.greedy() for each in sequences())
    cells: list[Any] = [int(np.cumprod(np.equal(ours, theirs)).sum())]
    for context in CONTEXTS:
        both = sequences()
        for start in range(0, context, PROMPT):
            for each in both:
                each.feed(words[start : min(start + PROMPT, context)])
        times = [[each.seconds([word]) for each in both] for word in words[:STEPS]]
        own, other = np.median(times, axis=0)
        cache = sum(x.nbytes for name, x in both[0].outputs.items() if name != "logits")
        floor = one_read(weight_bytes(result) + cache)
        cells.append(f"{own * 1e3:.1f} / {other / own:.2f} / {own / floor:.2f}")
    times = [[each.seconds(words[:PROMPT]) for each in sequences()] for _ in range(PROMPTS)]
    own, other = np.median(times, axis=0)
    return [*cells, f"{own * 1e3:,.0f} / {other / own:.2f}"]


def causal_share(heads: int, tokens: int) -> list[str]:
    numbers, shape = np.random.default_rng(0), (1, heads, tokens, 64)
    inputs = {name: numbers.standard_normal(shape, np.float32) for name in "qkv"}
    mask, runners = np.triu(np.full((tokens, tokens), -np.inf, "float32"), 1), {}
    for is_causal in (False, True):
        graph = ef.Graph()
        q, k, v = (graph.input(name, shape) for name in "qkv")
        scores = q @ k.transpose(0, 1, 3, 2) / 8
        graph.output("y", ef.ops.softmax(scores + mask if is_causal else scores) @ v)
        result = ef.optimize(graph, hardware="cpu")
        runners[f"ours {is_causal}"] = program = result.compile(1)
        runners[f"peer {is_causal}"] = optimized_onnxruntime(result.saturated.model, {}, 1)
        if not (check := compare(program(inputs), reference_outputs(graph, inputs))).ok:
            raise SystemExit(check.message)
    taken = latencies(runners, inputs, 2)
    shares = (taken[f"{name} True"] / taken[f"{name} False"] for name in ("ours", "peer"))
    return [f"{taken['ours False'] * 1e3:.0f}", *(f"{each:.2f}" for each in shares)]


def main() -> None:
    options, heads, tokens = arguments(__doc__), 8, 2048
    rows = [[name, *generation(deployed_path(options, name))] for name in MODELS]
    steps = (f"step at {context:,}: ms / ratio / reads" for context in CONTEXTS)
    counts = {"generated": GENERATED, "steps": STEPS, "prompts": PROMPTS, "prompt": PROMPT}
    parts = [
        METHOD.format(ort=version("onnxruntime"), **counts),
        table(("model", "equal", *steps, "prompt: ms / ratio"), rows),
        CAUSAL.format(heads=heads, tokens=tokens),
        table(("ours unmasked, ms", "ours", "ONNX Runtime"), [causal_share(heads, tokens)]),
    ]
    publish("generation", "\n\n".join(parts))


if __name__ == "__main__":
    main()
