"""Views of a graph, a box for each op, and of a plan, a box for each kernel."""

import textwrap
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from eqsat_fusion.display import view_of
from eqsat_fusion.explore.diagram import (
    MAX_OPERANDS,
    Box,
    Diagram,
    Edge,
    Item,
    call,
    constant_text,
    shortened,
)
from eqsat_fusion.explore.view import View
from eqsat_fusion.fusion.plan import Kernel, Plan, Role
from eqsat_fusion.ir.graph import Graph
from eqsat_fusion.ir.ops import OPS
from eqsat_fusion.ir.ops.spec import Kind
from eqsat_fusion.ir.tensor import Tensor
from eqsat_fusion.ir.types import TensorType

_LEGEND = {
    "matrix": "product or window",
    "reduction": "reduction",
    "vector": "element-wise",
    "move": "data movement",
    "host": "on the host",
}
_STYLES = {
    Kind.CONTRACTION: "matrix",
    Kind.WINDOW: "matrix",
    Kind.REDUCTION: "reduction",
    Kind.ELEMENTWISE: "vector",
}


@view_of.register
def graph_view(graph: Graph, around: Any = None, size: int | None = None) -> View:
    names = names_by_tensor(graph)
    outputs = dict.fromkeys(tensor for _, tensor in graph.outputs)
    boxes: dict[int, Box] = {}
    key_of: dict[Tensor, int] = {}
    for tensor in [*graph.inputs, *(t for t in outputs if t.constant is not None)]:
        key_of[tensor] = len(boxes)
        role = "input" if tensor.constant is None else "constant"
        boxes[len(boxes)] = leaf(role, tensor.type, [tensor.name, *names[tensor]])
    for node in graph.nodes:
        operands = [
            key_of[t] if t.constant is None else constant_text(t.constant, t.name)
            for t in node.inputs
        ]
        own = [name for tensor in node.outputs for name in (tensor.name, *names[tensor])]
        weights = [tensor.name for tensor in node.inputs if tensor.constant is not None]
        style = "host" if node.foreign else _style([node.op])
        key_of |= dict.fromkeys(node.outputs, len(boxes))
        boxes[len(boxes)] = Box(
            (Item(*call(node.op, operands), style),),
            (shortened([*own, node.name][0]), *(str(tensor.type) for tensor in node.outputs[:1])),
            (*own, node.name, *weights),
            f"{node!r}\nnode {node.name}",
            "output" if any(tensor in outputs for tensor in node.outputs) else "",
        )
    title = f"{model_name(graph)}: {len(graph.nodes):,} ops"
    start = next((key_of[tensor] for tensor in outputs), max(boxes, default=None))
    return View(Diagram(title, "ops", boxes, start, _LEGEND), around, size)


def plan_view(
    plan: Plan, graph: Graph, around: Any = None, size: int | None = None, text: str = ""
) -> View:
    """`graph` is the model, by whose tensors a kernel is found even if it does not store them."""
    computed: dict[str, list[str]] = defaultdict(list)
    for name, value in graph.tensors.items():
        for origin in value.producer.origins if value.producer else ():
            computed[origin].append(name)
    key_of = {name: key for key, name in enumerate(plan.inputs)}
    boxes = {key: leaf("input", plan.types[name], [name]) for name, key in key_of.items()}
    results = defaultdict(list)
    for name, tensor in plan.outputs:
        results[tensor].append(name)
    aliases: dict[int, list[str]] = defaultdict(list)
    kernels: dict[int, Kernel] = {}
    for step in plan.steps:
        if step.role is not Role.ALIAS:
            key = len(boxes) + len(kernels)
            kernels[key] = step
            key_of.update(dict.fromkeys(step.outputs, key))
        elif step.inputs[0] in key_of:
            key_of.update(dict.fromkeys(step.outputs, key_of[step.inputs[0]]))
            aliases[key_of[step.inputs[0]]] += [*step.outputs, *step.origins]
    for key, kernel in kernels.items():
        stored = [*kernel.outputs, *aliases[key]]
        leaving = [name for tensor in stored for name in results.get(tensor, ())]
        weights = [name for name in kernel.inputs if name not in key_of]
        inner = [name for origin in kernel.origins for name in computed[origin]]
        cost = f"{kernel.cost.cycles:,} cycles, {byte_text(kernel.cost.dram_bytes)}"
        facts = {"covers": kernel.origins, "loads": kernel.inputs, "stores": kernel.outputs}
        boxes[key] = Box(
            (_kernel_item(kernel, [key_of[name] for name in kernel.inputs if name in key_of]),),
            (shortened(", ".join(kernel.outputs or kernel.ops)), cost),
            (*stored, *leaving, *kernel.origins, *inner, *weights),
            "\n".join(f"{verb} {', '.join(names)}" for verb, names in facts.items()),
            "output" if leaving else "",
        )
    start = next((key_of[tensor] for tensor in results if tensor in key_of), None)
    title = f"Kernels: {len(kernels):,}; each arrow is a trip through DRAM"
    return View(Diagram(title, "kernels", boxes, start, _LEGEND), around, size, text)


def leaf(role: str, tensor_type: TensorType, names: Sequence[str], style: str = "") -> Box:
    caption = (shortened(names[0]), str(tensor_type))
    return Box((Item((role,), style="leaf"),), caption, tuple(names), f"{role} {names[0]}", style)


def names_by_tensor(graph: Graph) -> defaultdict[Tensor, list[str]]:
    names = defaultdict(list)
    for name, tensor in graph.tensors.items():
        names[tensor].append(name)
    return names


def model_name(graph: Graph) -> str:
    """By its file if it has one: exporters give every graph the same name."""
    path = getattr(graph.source, "path", None)
    return shortened(path.stem if path else graph.name)


def byte_text(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if count < 1000:
            return f"{count:.3g} {unit}"
        count /= 1024
    return f"{count:,.2f} GiB"


def _style(ops: Iterable[str]) -> str:
    """By the heaviest op."""
    kinds = {OPS[op].kind for op in ops if op in OPS}
    return next((style for kind, style in _STYLES.items() if kind in kinds), "move")


def _kernel_item(kernel: Kernel, operands: list[int]) -> Item:
    sources = list(dict.fromkeys(operands))[:MAX_OPERANDS]
    text = " + ".join(map(shortened, kernel.ops)).center(2 * len(sources))
    lines = textwrap.wrap(text, 36, drop_whitespace=len(text) > 36) or [text]
    width = max(map(len, lines))
    ports = (Edge(source, width * (n + 0.5) / len(sources)) for n, source in enumerate(sources))
    style = "host" if kernel.role is Role.HOST else _style(kernel.ops)
    return Item(tuple(lines), tuple(ports), style)
