"""E-nodes and seconds of saturation: on real models, as graphs grow, and beside plain AC."""

import time
from collections import Counter
from functools import reduce

import numpy as np

import eqsat_fusion as ef
from bench import common
from eqsat_fusion.egraph import Limits, Snapshot, saturate_graph
from eqsat_fusion.frontends.onnx.load import load_graph

FUNCTIONS = ("Gelu", "Swish", "LayerNormalization", "RMSNormalization", "GroupNormalization")
OPS_A_LAYER = 19


def residual_stack(layers: int, width: int = 16) -> ef.Graph:
    """x + mlp(layer_norm(x)), again and again, with the norm and the GELU written out."""
    random = np.random.default_rng(0)

    def weights(*shape: int) -> np.ndarray:
        return random.normal(0, 0.2, shape).astype("float32")

    graph = ef.Graph()
    x = graph.input("x", (4, width))
    for _ in range(layers):
        centred = x - ef.ops.reduce_mean(x, -1, keepdims=True)
        deviation = ef.ops.sqrt(ef.ops.reduce_mean(centred**2, -1, keepdims=True) + 1e-5)
        h = (centred / deviation * weights(width) + weights(width)) @ weights(width, width)
        h = h + weights(width)
        h = h * 0.5 * (1 + ef.ops.erf(h / 2**0.5))
        x = x + (h @ weights(width, width) + weights(width))
    graph.output("y", x)
    return graph


def long_sum(terms: int) -> ef.Graph:
    graph = ef.Graph()
    graph.output("y", reduce(ef.ops.add, [graph.input(f"x{i}", (4, 4)) for i in range(terms)]))
    return graph


def node_count(snapshot: Snapshot) -> int:
    return sum(len(eclass.nodes) for eclass in snapshot.classes)


def recognised(snapshot: Snapshot) -> Counter[str]:
    """How many of each function the rules found: distinct arguments that the file gave none of."""
    nodes = [node for eclass in snapshot.classes for node in eclass.nodes if node.op in FUNCTIONS]
    made = {(n.op, n.children[0]) for n in nodes if not any(map(_moves_views, n.rules))}
    given = {(node.op, node.children[0]) for node in nodes if node.source}
    return Counter(op for op, _ in made - given)


def _moves_views(rule: str) -> bool:
    return rule.startswith(("cancel-", "hoist-"))


def _timed(graph: ef.Graph, **options: object) -> tuple[Snapshot, list[object]]:
    started = time.process_time()
    snapshot = saturate_graph(graph, **options)
    seconds, ops, nodes = time.process_time() - started, len(graph.nodes), node_count(snapshot)
    cells = [ops, nodes, f"{nodes / ops:.2f}", f"{seconds:.2f}", f"{seconds / ops * 1e3:.2f}"]
    return snapshot, [*cells, snapshot.stop_reason]


def main() -> None:
    paths = common.model_paths(common.arguments(__doc__))
    saturate_graph(residual_stack(1))  # imports egglog and reads the rule files
    header = ["ops", "e-nodes", "an op", "CPU s", "ms an op", "stopped"]
    models = []
    for name, path in paths.items():
        snapshot, cells = _timed(load_graph(path))
        found = ", ".join(f"{count} {op}" for op, count in sorted(recognised(snapshot).items()))
        models.append([name, *cells, found or "none"])
    depths = [ops // OPS_A_LAYER + 1 for ops in (1000, 2000, 5000, 10_000)]
    stacks = [[layers, *_timed(residual_stack(layers))[1]] for layers in sorted([200, *depths])]
    sums = []
    for terms in (4, 6, 8, 64):
        limits = Limits(nodes=10_000, seconds=300)
        plain, _ = _timed(long_sum(terms), rules=["ac"], limits=limits, fusion=False)
        default, _ = _timed(long_sum(terms))
        sums.append([terms, *(f"{node_count(s):,} ({s.stop_reason})" for s in (default, plain))])
    common.publish(
        "saturation",
        "\n\n".join(
            [
                "## Saturation",
                "One run of each, fusion facts included, with symbolic dimensions left unbound. "
                "The last column counts the functions that the rules recognised.",
                common.table(["model", *header, "recognised"], models),
                "A residual stack of LayerNorm, MatMul, GELU and MatMul, all written out:",
                common.table(["layers", *header], stacks),
                'E-nodes for a sum, by default and with `rules=["ac"]` up to 10,000 e-nodes:',
                common.table(["terms", "default", "associativity and commutativity"], sums),
            ]
        ),
    )


if __name__ == "__main__":
    main()
