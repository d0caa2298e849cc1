"""Checks a model's structure against the limits, and orders its nodes."""

import heapq
from collections.abc import Iterable

import onnx
from onnx import GraphProto, ModelProto, NodeProto

from eqsat_fusion.errors import Error
from eqsat_fusion.frontends.onnx.limits import MAX_NESTING, MAX_NODES, OLDEST_OPSET
from eqsat_fusion.frontends.onnx.protos import (
    STANDARD_DOMAINS,
    captured_names,
    describe,
    given_names,
    subgraphs,
)


def opsets_of(model: ModelProto) -> dict[str, int]:
    opsets = {
        "" if entry.domain in STANDARD_DOMAINS else entry.domain: entry.version
        for entry in model.opset_import
    }
    if not opsets:
        raise Error("it names no opset; add an opset_import")
    newest = onnx.defs.onnx_opset_version()
    if opsets.get("", newest) > newest:
        raise Error(f"its opset is {opsets['']}, and onnx knows up to {newest}; upgrade onnx")
    if opsets.get("", newest) < OLDEST_OPSET:
        raise Error(
            f"its opset is {opsets['']}, and the oldest supported is {OLDEST_OPSET}; "
            "convert it with onnx.version_converter"
        )
    return opsets


def check_limits(model: ModelProto) -> None:
    """Count the nodes as inlining would leave them, without inlining."""
    functions = {(f.domain, f.name, f.overload): f for f in model.functions}
    sizes: dict[tuple[str, str, str], int] = {}

    def count(nodes: Iterable[NodeProto], depth: int) -> int:
        if depth > MAX_NESTING:
            raise Error(
                f"its subgraphs or functions nest more than {MAX_NESTING} deep, which is the "
                "limit (a function that calls itself always does)"
            )
        total = 0
        for node in nodes:
            key = (node.domain, node.op_type, node.overload)
            if key in functions and key not in sizes:
                sizes[key] = count(functions[key].node, depth + 1)
            total += sizes.get(key) or 1
            total += sum(count(graph.node, depth + 1) for graph in subgraphs(node))
            if total > MAX_NODES:
                raise Error(f"it has more than {MAX_NODES:,} nodes, which is the limit; split it")
        return total

    count(model.graph.node, 0)


def ordered_nodes(graph: GraphProto) -> list[tuple[NodeProto, list[str]]]:
    """Each node with the names that it reads, producers first and otherwise as in the file."""
    entries = [(node, [*filter(None, node.input), *captured_names(node)]) for node in graph.node]
    given = set(given_names(graph))
    producers: dict[str, int] = {}
    for index, (node, _) in enumerate(entries):
        for name in filter(None, node.output):
            if name in given or name in producers:
                raise Error(f"{describe(node)} defines {name!r} a second time; rename one")
            producers[name] = index
    awaited = [{producers[name] for name in reads if name in producers} for _, reads in entries]
    if all(max(earlier, default=-1) < index for index, earlier in enumerate(awaited)):
        return entries
    readers: list[list[int]] = [[] for _ in entries]
    for index, earlier in enumerate(awaited):
        for producer in earlier:
            readers[producer].append(index)
    ready = [index for index, earlier in enumerate(awaited) if not earlier]
    order = []
    while ready:
        order.append(heapq.heappop(ready))
        for reader in readers[order[-1]]:
            awaited[reader].remove(order[-1])
            if not awaited[reader]:
                heapq.heappush(ready, reader)
    if len(order) < len(entries):
        index, seen = next(index for index, earlier in enumerate(awaited) if earlier), set()
        while index not in seen:
            seen.add(index)
            index = min(awaited[index])
        raise Error(f"the graph has a cycle: {describe(entries[index][0])} needs its own result")
    return [entries[index] for index in order]
