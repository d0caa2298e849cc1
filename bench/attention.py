"""Attention on the simulated accelerator: in one pass, and without the blocks that are masked."""

import numpy as np

import eqsat_fusion as ef
from bench.common import arguments, publish, table
from eqsat_fusion import ops

WIDTH, HEADS, TOKENS, WINDOW = 64, 4, 2048, 256
LOWEST = np.finfo("float32").min
LONG = (("tile32", 2048), ("tile32", 8192), ("npu", 2048), ("npu", 8192))
MASKS = ("none", "causal", "causal and padding", f"window of {WINDOW}", "causal at -1e4")


def attention(tokens: int, heads: int = 1, mask: str = "none") -> ef.Graph:
    graph = ef.Graph()
    q, k, v = (graph.input(name, (1, heads, tokens, WIDTH)) for name in "qkv")
    scores = q @ k.transpose(0, 1, 3, 2) * WIDTH**-0.5
    if mask != "none":
        kept = np.tri(tokens, dtype=bool)
        if "window" in mask:
            kept &= ~np.tri(tokens, k=-WINDOW, dtype=bool)
        if "padding" in mask:
            both = graph.constant("causal", kept) & graph.input("tokens", (1, 1, 1, tokens), "bool")
            scores += ops.where(both, np.float32(0), LOWEST)
        else:
            scores += np.where(kept, 0, -1e4 if "1e4" in mask else LOWEST).astype("float32")
    graph.output("y", ops.softmax(scores) @ v)
    return graph


def figures(result: ef.Result, tokens: int, heads: int) -> tuple[int, list[str]]:
    run = result.simulate()
    assert run.dram_bytes == result.cost.dram_bytes
    share = run.total.macs / (2 * heads * tokens * tokens * WIDTH)
    error = result.cost.cycles / run.cycles - 1
    cells = f"{run.launches}", f"{share:.2f}", f"{run.dram_bytes / 1e6:,.1f}", f"{run.cycles:,}"
    return run.cycles, [*cells, f"{error:+.1%}"]


def main() -> None:
    arguments(__doc__)
    long, masked = [], []
    for hardware, tokens in LONG:
        graph = attention(tokens)
        cycles, cells = figures(ef.optimize(graph, hardware), tokens, 1)
        before, _ = figures(ef.optimize(graph, hardware, without=["online-softmax"]), tokens, 1)
        long.append((f"`{hardware}`", f"{tokens:,}", *cells, f"{cycles / before:.2f}"))
    for heads in (1, HEADS):
        runs = [figures(ef.optimize(attention(TOKENS, heads, m)), TOKENS, heads) for m in MASKS]
        for mask, (cycles, cells) in zip(MASKS, runs, strict=True):
            masked.append((heads, mask, *cells, f"{cycles / runs[0][0]:.2f}"))
    columns = "launches", "MACs", "DRAM MB", "cycles", "prediction"
    publish(
        "attention",
        f"## Attention on the accelerator\n\nSimulated in float32, for heads of width {WIDTH} with "
        "as many queries as keys. MACs are a multiple of those of the two whole products, so 1.00 "
        "computes each score once. One head without a mask:\n\n"
        + table(("hardware", "keys", *columns, "of the cycles without `online-softmax`"), long)
        + f"\n\n{TOKENS:,} tokens on `npu`. The masks add the lowest float32, except the last, "
        "which proves nothing. Padding is given at run time.\n\n"
        + table(("heads", "mask", *columns, "of the cycles without a mask"), masked),
    )


if __name__ == "__main__":
    main()
