"""The view of an e-graph: a box for each e-class, with its e-nodes side by side."""

from collections import Counter, defaultdict
from collections.abc import Collection
from typing import Any

from eqsat_fusion.egraph.snapshot import ENode, Snapshot
from eqsat_fusion.explore.diagram import Box, Diagram, Item, Step, call, constant_text, shortened
from eqsat_fusion.explore.graphs import leaf, model_name, names_by_tensor
from eqsat_fusion.explore.view import View
from eqsat_fusion.fusion.names import class_names, tensor_named, with_inner

NODES_SHOWN = 5  # of one e-class


def egraph_view(
    snapshot: Snapshot,
    chosen: Collection[ENode] = (),
    hardware: str | None = None,
    around: Any = None,
    size: int | None = None,
) -> View:
    """`chosen` is what was extracted for the machine named `hardware`.

    A name inside the body of an If or a Loop opens that body's e-graph.
    """
    if isinstance(around, str):
        scopes = (
            scope for scope in with_inner(snapshot) if tensor_named(scope.graph, around) is not None
        )
        snapshot = next(scopes, snapshot)
    boxes = _Boxes(snapshot, chosen).all()
    nodes = sum(len(eclass.nodes) for eclass in snapshot.classes)
    title = f"E-graph of {model_name(snapshot.graph)}: {nodes:,} ops"
    legend = {"given": "in the model", "derived": "made by a rule", "fresh": "new in this step"}
    if hardware is not None:
        legend["chosen"] = f"extracted for {shortened(hardware)}"
    start = next((snapshot.class_of[tensor] for _, tensor in snapshot.graph.outputs), None)
    diagram = Diagram(title, "e-classes", boxes, start, legend, _steps(snapshot))
    return View(diagram, around, size)


def _steps(snapshot: Snapshot) -> tuple[Step, ...]:
    steps = [Step("The model as it was given", {})]
    for number, iteration in enumerate(snapshot.iterations, 1):
        sizes = f"{iteration.nodes:,} ops, {iteration.classes:,} e-classes"
        rules = dict(Counter(iteration.matches).most_common())
        steps.append(Step(f"Iteration {number} of {len(snapshot.iterations)}: {sizes}", rules))
    facts = Counter([*snapshot.fusible.values(), *snapshot.paired.values()])
    stop = snapshot.stop_reason.replace("_", " ")
    return (*steps, Step(f"The end ({stop}); what may share a kernel:", dict(facts.most_common())))


class _Boxes:
    def __init__(self, snapshot: Snapshot, chosen: Collection[ENode]) -> None:
        self.classes, self.chosen = snapshot.classes, chosen
        self.labels = class_names(snapshot)
        self.outputs = {snapshot.class_of[tensor] for _, tensor in snapshot.graph.outputs}
        self.aliases = names_by_tensor(snapshot.graph)
        self.fusions: dict[ENode, set[str]] = defaultdict(set)
        for (producer, consumer), rule in snapshot.fusible.items():
            self.fusions[consumer].add(f"may take {producer.op} on chip, by {rule}")

    def all(self) -> dict[int, Box]:
        # A constant is written into the nodes that read it.
        return {
            key: self._box(key)
            for key, eclass in enumerate(self.classes)
            if eclass.constant is None or key in self.outputs
        }

    def _names(self, key: int) -> list[str]:
        tensors = self.classes[key].tensors
        return [name for tensor in tensors for name in (tensor.name, *self.aliases[tensor])]

    def _box(self, key: int) -> Box:
        eclass = self.classes[key]
        names = list(dict.fromkeys([self.labels[key], *self._names(key)]))
        style = "output" if key in self.outputs else ""
        if not eclass.nodes:
            return leaf("constant" if eclass.constant else "input", eclass.type, names, style)
        ranked = sorted(eclass.nodes, key=lambda node: (node not in self.chosen, node.born))
        items = [self._item(node) for node in sorted(ranked[:NODES_SHOWN], key=lambda n: n.born)]
        if rest := ranked[NODES_SHOWN:]:
            listed = "\n".join(self._item(node).lines[0] for node in rest[:50])
            items.append(Item((f"+{len(rest)}",), (), "leaf", listed, rest[0].born))
        sources = [node.source.name for node in eclass.nodes if node.source is not None]
        children = dict.fromkeys(child for node in eclass.nodes for child in node.children)
        weights = [name for c in children if self.classes[c].constant for name in self._names(c)]
        caption = (shortened(names[0]), str(eclass.type))
        details = f"e-class {key}: {' = '.join(names)}\n{eclass.type}"
        return Box(tuple(items), caption, (*names, *sources, *weights), details, style)

    def _operand(self, key: int) -> int | str:
        eclass = self.classes[key]
        if eclass.constant is None:
            return key
        named = (tensor.name for tensor in eclass.tensors if not tensor.is_anonymous)
        return constant_text(eclass.constant, next(named, None))

    def _item(self, node: ENode) -> Item:
        details = [f"{node.op} {node.attrs!r}".strip()]
        if node.source is not None:
            details.append(f"the model's node {node.source.name}")
        if node.rules:
            details.append(f"here by {', '.join(node.rules)}")
        style = "given" if node.source else "derived"
        return Item(
            *call(node.op, [self._operand(child) for child in node.children]),
            "chosen" if node in self.chosen else style,
            "\n".join([*details, *sorted(self.fusions.get(node, ()))]),
            node.born,
        )
