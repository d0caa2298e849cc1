"""Chooses, for each e-class, the form that a runtime is estimated to run fastest."""

import time
from collections import Counter

from eqsat_fusion.egraph import saturate_for_export
from eqsat_fusion.egraph.snapshot import ENode, Snapshot
from eqsat_fusion.extract import Choice, Problem, extract
from eqsat_fusion.frontends.onnx.foreign import Lstm
from eqsat_fusion.ir.constants import Constant
from eqsat_fusion.ir.graph import Graph
from eqsat_fusion.targets.onnx.export.assembly import Assembly
from eqsat_fusion.targets.onnx.export.options import Options, Part, weight_uses
from eqsat_fusion.targets.onnx.export.patterns import apply_patterns
from eqsat_fusion.targets.onnx.export.prices import PART, Prices
from eqsat_fusion.targets.onnx.write.opsets import Opset, Target, target_for

_ATTENTION_OPSET = 23


def runtime_graph(
    snapshot: Snapshot,
    opset: Opset = None,
    dialect: str = "standard",
    time_limit: float = 10.0,
    patterns: bool = True,
) -> Graph:
    """The graph to export. Give the same `opset` and `dialect` to the exporter.

    Without `patterns` it gets no Attention, and no ops from outside the table.
    """
    deadline, uses = time.monotonic() + time_limit, weight_uses(snapshot)
    target = target_for(snapshot.graph, opset, dialect, _ops_in(snapshot))
    # Not every runtime has these two, and ONNX Runtime's refuse an empty batch or sequence.
    has_attention = patterns and target.is_asked_for and target.opset >= _ATTENTION_OPSET
    files = ("onnx_attention", "onnx_rotary") if has_attention else ()
    snapshot = saturate_for_export(snapshot, ("onnx_gemm", *files))
    while True:
        graph = _simplified(snapshot, target, uses, deadline, patterns)
        needed = target_for(graph, opset, dialect)
        if needed.opset >= target.opset:
            return graph
        target = needed  # the op that called for a later opset was not chosen after all


def _ops_in(snapshot: Snapshot) -> set[str]:
    inner = (_ops_in(body) for node in snapshot.nodes for body in node.bodies)
    return {node.op for node in snapshot.nodes}.union(*inner)


def _simplified(
    snapshot: Snapshot, target: Target, uses: Counter[Constant], deadline: float, patterns: bool
) -> Graph:
    options = Options(snapshot, target, uses)
    chosen = _chosen(snapshot, options, Prices(snapshot, target), deadline)
    bodies = {
        node: tuple(_simplified(body, target, uses, deadline, patterns) for body in node.bodies)
        for node in chosen.values()
        if isinstance(node, ENode) and node.source and not isinstance(node.source.foreign, Lstm)
    }
    graph = Assembly(snapshot, chosen, bodies).graph()
    if patterns:
        apply_patterns(graph, target)
    return graph


def _chosen(
    snapshot: Snapshot, options: Options, prices: Prices, deadline: float
) -> dict[int, ENode | Part]:
    entries: list[tuple[Choice, ENode | Part | None]] = []
    for number, eclass in enumerate(snapshot.classes):
        if eclass.input is not None or eclass.constant is not None:
            entries.append((Choice(number, 0.0, ()), None))
            continue
        for node in options.of(number):
            if (cost := prices.cost(node)) is not None:
                entries.append((Choice(number, cost, node.children), node))
    # A Split is a class of its own, which its parts share.
    splits: dict[tuple[object, ...], int] = {}
    for part in dict.fromkeys(options.parts()):
        key = (part.node.children, part.axis, part.sizes)
        if key not in splits:
            splits[key] = len(snapshot.classes) + len(splits)
            entries.append((Choice(splits[key], prices.split(part), part.node.children), None))
        entries.append((Choice(part.node.eclass, PART, (splits[key],)), part))
    roots = tuple(dict.fromkeys(snapshot.class_of[tensor] for _, tensor in snapshot.graph.outputs))
    problem = Problem([choice for choice, _ in entries], roots)
    picks = extract(problem, "auto", max(0.0, deadline - time.monotonic())).choices
    return {eclass: pick for eclass, at in picks.items() if (pick := entries[at][1]) is not None}
