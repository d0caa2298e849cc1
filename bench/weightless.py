"""Plans and times a Llama of 7 billion parameters that has no weights."""

import resource
import time

import eqsat_fusion as ef
from bench.common import in_new_process, publish, table
from eqsat_fusion import ops

LAYERS, WIDTH, HEADS, HIDDEN, WORDS = 32, 4096, 32, 11008, 32000
CASES = {"a prompt of 2,048 tokens": (2048, 0), "one step on 2,047 tokens": (1, 2047)}
METHOD = f"""## A model without weights

A Llama of {LAYERS} layers, width {WIDTH:,}, {HEADS} heads and a feed-forward width of {HIDDEN:,},
built with `graph.weight`, and optimized and simulated on `npu` at the defaults. Each case runs in a
new process, and memory is that process's peak."""


def llama(tokens: int, cached: int, layers: int = LAYERS) -> ef.Graph:
    graph, size = ef.Graph("llama"), WIDTH // HEADS
    cos, sin = (graph.input(name, (tokens, size)) for name in ("cos", "sin"))
    mask = graph.input("mask", (1, 1, tokens, cached + tokens))

    def linear(name, x, width):
        return x @ graph.weight(name, (x.shape[-1], width))

    def norm(name, x):
        mean = ops.reduce_mean(x**2, -1, keepdims=True)
        return graph.weight(name, (WIDTH,)) * (x / ops.sqrt(mean + 1e-5))

    def rotated(x):
        return x * cos + ops.concat([-x[..., size // 2 :], x[..., : size // 2]], -1) * sin

    def extended(name, new):
        if cached:
            new = ops.concat([graph.input(f"past.{name}", (1, HEADS, cached, size)), new], 2)
        return graph.output(f"present.{name}", new)

    x = ops.gather(graph.weight("words", (WORDS, WIDTH)), graph.input("ids", (1, tokens), "int64"))
    for n in range(layers):
        h = norm(f"{n}.attention_norm", x)
        q, k, v = (
            linear(f"{n}.{name}", h, WIDTH).reshape(1, tokens, HEADS, size).transpose(0, 2, 1, 3)
            for name in "qkv"
        )
        keys, values = extended(f"{n}.key", rotated(k)), extended(f"{n}.value", v)
        scores = rotated(q) @ keys.transpose(0, 1, 3, 2) * size**-0.5 + mask
        mixed = (ops.softmax(scores) @ values).transpose(0, 2, 1, 3).reshape(x.shape)
        x = x + linear(f"{n}.out", mixed, WIDTH)
        h = norm(f"{n}.feed_norm", x)
        gate = linear(f"{n}.gate", h, HIDDEN)
        h = gate * ops.sigmoid(gate) * linear(f"{n}.up", h, HIDDEN)
        x = x + linear(f"{n}.down", h, WIDTH)
    graph.output("logits", linear("head", norm("norm", x), WORDS))
    return graph


def cells(tokens: int, cached: int) -> list[str]:
    started = time.perf_counter()
    result = ef.optimize(llama(tokens, cached))
    planned = time.perf_counter()
    simulation = result.simulate()
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
    return [
        f"{planned - started:.1f}",
        f"{time.perf_counter() - planned:.1f}",
        f"{megabytes:,.0f}",
        "–" if result.gap is None else f"{result.gap:.2%}",
        f"{simulation.launches:,}",
        f"{simulation.dram_bytes / 1e9:,.1f}",
        f"{simulation.cycles / 1e6:,.0f}",
    ]


def main() -> None:
    rows = [[name, *in_new_process(cells, *sizes)] for name, sizes in CASES.items()]
    header = ("case", "planned in s", "timed in s", "MB", "gap", "launches", "DRAM GB", "Mcycles")
    publish("weightless", f"{METHOD}\n\n{table(header, rows)}")


if __name__ == "__main__":
    main()
