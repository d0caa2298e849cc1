"""Says why a node joined its kernel, or why a tensor is stored."""

from collections.abc import Iterator
from textwrap import shorten

from eqsat_fusion.egraph import steps_between
from eqsat_fusion.egraph.snapshot import ENode
from eqsat_fusion.fusion.candidates import MAX_OPS
from eqsat_fusion.fusion.cuts import Cut, Obstacle, joined, joins
from eqsat_fusion.fusion.names import places, tensor_named
from eqsat_fusion.fusion.objective import OBJECTIVES
from eqsat_fusion.fusion.plan import Role, host_reason
from eqsat_fusion.fusion.planner import Selection
from eqsat_fusion.fusion.pricing import Candidate, is_projection
from eqsat_fusion.fusion.target import Unschedulable

LABEL_ENDS = 8  # ops shown at each end of a long kernel
SHOWN_STEPS, STEP_WIDTH = 24, 240


def explain(selection: Selection, name: str) -> str:
    found = [
        "\n".join(dict.fromkeys(_Explanation(scope, name, eclass).lines()))
        for snapshot, eclass in places(selection.snapshot, name)
        for scope in selection.with_inner()
        if scope.snapshot is snapshot
    ]
    return "\n\nIn another body, ".join(found) or f"{name} is in a body that the plan never runs."


class _Explanation:
    def __init__(self, selection: Selection, name: str, eclass: int) -> None:
        self.selection, self.name, self.eclass = selection, name, eclass
        self.snapshot, self.enumeration = selection.snapshot, selection.enumeration
        self.pricer = selection.enumeration.pricer
        self.steps = [candidate for candidate, _ in selection.steps]

    def lines(self) -> Iterator[str]:
        eclass = self.snapshot.classes[self.eclass]
        if not eclass.nodes:
            if eclass.input is None:
                what = "a constant, or folded into one"
            elif eclass.input.name == self.name:
                what = "an input of the graph"
            else:
                what = f"equal to the input {eclass.input.name}"
            yield f"{self.name} is {what}: it starts in DRAM."
            return
        holders = [step for step in self.steps if self.eclass in step.cut.nodes]
        writers = [step for step, used in self.selection.steps if self.eclass in used]
        if not holders:
            yield from self._rewritten()
        elif not writers:
            times = f", and is recomputed in {len(holders)} kernels" if len(holders) > 1 else ""
            yield f"{self.name} is fused: it stays on chip{times}."
        elif writers[0].role is Role.ALIAS:
            source = self.pricer.names[writers[0].inputs[0]]
            yield f"{self.name} is a free view of {source}, which is stored."
        else:
            yield f"{self.name} is stored."
            yield from (f"  {reason}" for reason in self._reasons(writers[0]))
        for step in holders:
            yield from self._membership(step, self.eclass)

    def _label(self, step: Candidate) -> str:
        kernel = self.pricer.kernel(step)
        ops = kernel.ops
        if len(ops) > 2 * LABEL_ENDS + 1:
            ops = (*ops[:LABEL_ENDS], f"…{len(ops) - 2 * LABEL_ENDS} more…", *ops[-LABEL_ENDS:])
        if step.cut.root.is_foreign and step.cut.root.source is not None:
            return f"the {ops[0]} node {step.cut.root.source.name!r}"
        return f"{'+'.join(ops)} (which stores {', '.join(kernel.outputs)})"

    def _host(self, step: Candidate) -> str:
        root = step.cut.root
        if is_projection(root):
            root = self.snapshot.classes[root.children[0]].nodes[0]
        reason = host_reason(root.source if root.is_foreign else None)
        return f"{root.op} is opaque, and runs on the host: {reason}"

    def _rule(self, rule: str) -> str:
        return f"{rule} ({self.snapshot.labels.get(rule, 'exact')})"

    def _membership(self, step: Candidate, eclass: int) -> Iterator[str]:
        node = step.cut.nodes[eclass]
        if step.role is Role.TILED:
            yield f"It is the {node.op} of the kernel {self._label(step)}."
        if step.role is Role.HOST:
            yield f"Its {self._host(step)}."
        if node.rules:
            yield f"  That form comes from the rules {', '.join(map(self._rule, node.rules))}."
        yield from self._proof(node)
        for first, second, rule in joins(self.snapshot, step.cut):
            if node in (first, second):
                yield f"  The rule {self._rule(rule)} joins {first.op} to {second.op}."

    def _proof(self, node: ENode) -> Iterator[str]:
        """How the input's own form of a tensor became the chosen one."""
        snapshot = self.snapshot
        for tensor in snapshot.classes[node.eclass].tensors[:1] if node.source is None else ():
            steps = steps_between(snapshot, snapshot.term_of[tensor], node.terms[0])
            yield from (f"    {shorten(str(step), STEP_WIDTH)}" for step in steps[:SHOWN_STEPS])
            if len(steps) > SHOWN_STEPS:
                yield f"    …and {len(steps) - SHOWN_STEPS} more steps."

    def _rewritten(self) -> Iterator[str]:
        """Follows the input graph's readers to the first value that the plan does compute."""
        yield f"{self.name} is fused away: rewriting left nothing that needs it."
        chosen = self.selection.chosen
        reached = {tensor_named(self.snapshot.graph, self.name)}
        for node in self.snapshot.graph.nodes:
            if not reached.isdisjoint(node.inputs):
                reached.update(node.outputs)
                eclass = self.snapshot.class_of.get(node.outputs[0], -1)
                if eclass in chosen:
                    step = next(step for step in self.steps if eclass in step.cut.nodes)
                    yield f"It became part of {self.pricer.names[eclass]}."
                    yield from self._membership(step, eclass)
                    return

    def _reasons(self, writer: Candidate) -> Iterator[str]:
        views = {self.eclass}
        for step in self.steps:
            if step.role is Role.ALIAS and step.inputs[0] in views:
                views.update(step.outputs)
        if demanded := views.intersection(self.enumeration.forms.roots):
            what = "a graph output" if demanded.isdisjoint(self.enumeration.keep) else "in keep"
            yield f"It is {what}{'' if self.eclass in demanded else ', under another shape'}."
            if node := self.pricer.extending.get(self.eclass):
                head = self.pricer.names[node.children[0]]
                yield f"It extends the input {head} in place: only what it adds is written."
        elif writer.role is Role.HOST:
            yield "No rule fuses the op that makes it."
        else:
            yield from self._obstacles(writer)

    def _readers(self, eclass: int, path: list[ENode]) -> Iterator[tuple[Candidate, list[ENode]]]:
        """The kernels that load a class, each with the free views that it is read through."""
        for step in self.steps:
            if eclass in step.inputs and step.role is Role.ALIAS:
                yield from self._readers(step.outputs[0], [step.cut.root, *path])
            elif eclass in step.inputs:
                yield step, path

    def _obstacles(self, writer: Candidate) -> Iterator[str]:
        """Builds the plan that never stores it, and reports what stands in the way."""
        producer = _cone(writer.cut, self.eclass)
        readers = list(self._readers(self.eclass, []))
        fused = [self._fused(reader, [*map(Cut.of, path), producer]) for reader, path in readers]
        if obstacles := [outcome for outcome in fused if isinstance(outcome, str)]:
            yield from obstacles
        elif readers:
            figure, unit = OBJECTIVES[self.pricer.objective.name]
            replaced = [reader for reader, _ in readers]
            if len(writer.outputs) == 1:
                replaced.append(writer)
            together = sum(getattr(it.cost, figure) for it in fused if isinstance(it, Candidate))
            apart = sum(getattr(step.cost, figure) for step in replaced)
            labels = " and ".join(self._label(reader) for reader, _ in readers)
            verb = "Recomputing it in" if len(readers) > 1 else "Fusing it into"
            if together >= apart:
                difference = f"{together - apart:,} {unit} ({together:,} against {apart:,})"
                yield f"{verb} {labels} is dearer by {difference}."
            else:
                yield (
                    f"{verb} {labels} would save {apart - together:,} {unit}, but the search did "
                    "not choose it; raise cuts or time_limit, or name it in inline."
                )

    def _fused(self, reader: Candidate, producers: list[Cut]) -> Candidate | str:
        label = self._label(reader)
        if reader.cut.root.bodies:
            return f"No rule joins it to {label}: nothing fuses across the border of a body."
        if reader.role is Role.HOST:
            return f"No rule joins it to {label}: that {self._host(reader)}."
        cut = reader.cut
        for producer in producers:
            result = joined(self.snapshot, self.enumeration.forms.position, cut, producer)
            if isinstance(result, Obstacle):
                first, second = result.first.op, result.second.op
                return f"No rule lets its {first} share a kernel with the {second} of {label}."
            cut = result
        if len(cut.nodes) > MAX_OPS:
            return f"With {label} it would pass the limit of {MAX_OPS} ops in a kernel."
        try:
            return self.pricer.tiled(cut, reader.outputs[:-1])
        except Unschedulable as failure:
            return failure.obstacle(label)


def _cone(cut: Cut, eclass: int) -> Cut:
    """The part of a cut that computes one of its classes."""
    nodes = Cut(cut.nodes[eclass], cut.nodes, set(), ()).in_order()
    inner = {node.eclass: node for node in nodes}
    leaves = {child for node in nodes for child in node.children} - inner.keys()
    return Cut(nodes[-1], inner, leaves, tuple(node for node in nodes if node in cut.anchors))
