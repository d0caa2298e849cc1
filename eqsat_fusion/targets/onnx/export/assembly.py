"""Builds the graph of a choice of e-nodes, with the input's names and in the input's order."""

from collections.abc import Mapping, Sequence
from typing import Any

from eqsat_fusion.egraph import origins
from eqsat_fusion.egraph.snapshot import ENode, Snapshot
from eqsat_fusion.egraph.store.terms import OUTPUT
from eqsat_fusion.frontends.onnx.file.weights import Stored
from eqsat_fusion.ir.constants import Constant
from eqsat_fusion.ir.graph import Graph
from eqsat_fusion.ir.tensor import Tensor
from eqsat_fusion.targets.onnx.export.building import NodeBuilder
from eqsat_fusion.targets.onnx.export.options import Part


class Assembly:
    def __init__(
        self,
        snapshot: Snapshot,
        chosen: Mapping[int, ENode | Part],
        bodies: Mapping[ENode, Sequence[Graph]],
    ) -> None:
        self._snapshot, self._chosen, self._bodies = snapshot, chosen, bodies
        self._nodes = {
            c: pick.node if isinstance(pick, Part) else pick for c, pick in chosen.items()
        }
        self._origins = origins(snapshot, self._nodes)
        self._graph = Graph(snapshot.graph.name)
        self._inputs = {t: self._graph.add_input(t.name, t.type) for t in snapshot.graph.inputs}
        self._values: dict[int, Sequence[Tensor]] = {}
        self._splits: dict[tuple[object, ...], Sequence[Tensor]] = {}

    def graph(self) -> Graph:
        snapshot, graph = self._snapshot, self._graph
        graph.source, graph.defaults = snapshot.graph.source, snapshot.graph.defaults
        graph.nominal_sizes = snapshot.graph.nominal_sizes
        for node in snapshot.graph.nodes:
            for eclass in map(snapshot.class_of.get, node.outputs):
                if eclass in self._nodes:
                    self._build(eclass)
        for name, tensor in snapshot.graph.outputs:
            graph.outputs.append((name, self._value(snapshot.class_of[tensor])))
        return graph

    def _build(self, root: int) -> None:
        pending = [root]
        while pending:
            eclass = pending[-1]
            children = self._nodes[eclass].children
            missing = [c for c in children if c in self._nodes and c not in self._values]
            pending += missing[::-1]
            if not missing and pending.pop() not in self._values:
                self._values[eclass] = self._computed(self._chosen[eclass])

    def _value(self, number: int) -> Tensor:
        eclass = self._snapshot.classes[number]
        if eclass.input is not None:
            return self._inputs[eclass.input]
        if number not in self._values:
            assert eclass.constant is not None
            name = eclass.tensors[0].name if eclass.tensors else _made_up(eclass.constant)
            self._values[number] = [self._graph.add_constant(name, eclass.constant)]
        return self._values[number][0]

    def _computed(self, pick: ENode | Part) -> Sequence[Tensor]:
        if isinstance(pick, Part):
            return [self._part(pick)]
        if pick.op == OUTPUT:
            return [self._values[pick.children[0]][pick.attrs["index"]]]
        operands, source = [self._value(child) for child in pick.children], pick.source
        if source is None:
            return [self._rewritten(pick, operands)]
        if source.foreign is None:
            names: dict[str, Any] = {"name": source.name, "output": source.output.name}
            outputs: Sequence[Tensor] = [self._graph.add(pick.op, operands, pick.attrs, **names)]
        else:
            outputs = self._graph.add_foreign(
                source.op,
                operands,
                [(tensor.name, tensor.type) for tensor in source.outputs],
                source.foreign,
                bodies=self._bodies.get(pick, source.bodies),
                name=source.name,
            )
        outputs[0].producer.source, outputs[0].producer.origins = source.source, source.origins
        outputs[0].producer.given_shape = source.given_shape
        return outputs

    def _builder(self, node: ENode) -> NodeBuilder:
        covered = self._origins[node]
        return NodeBuilder(self._graph, covered[-1] if covered else "new", covered)

    def _rewritten(self, node: ENode, operands: list[Tensor]) -> Tensor:
        result = self._builder(node).add(node.op, *operands, **node.attrs)
        if tensors := self._snapshot.classes[node.eclass].tensors:
            result.name, result.is_anonymous = tensors[0].name, False
        return result

    def _part(self, part: Part) -> Tensor:
        node, key = part.node, (part.node.children, part.axis, part.sizes)
        if key not in self._splits:
            x = self._value(node.children[0])
            self._splits[key] = self._builder(node).split(x, part.axis, part.sizes)
        result = self._splits[key][part.index]
        split, tensors = result.producer, self._snapshot.classes[node.eclass].tensors
        split.origins = tuple(dict.fromkeys(split.origins + self._origins[node]))
        if node.source and node.source.source and node.source.source.op_type == "Split":
            split.name, split.source = node.source.origins[0], node.source.source
        if tensors:
            result.name = tensors[0].name
        return result


def _made_up(constant: Constant) -> str:
    """A name for a constant that a rule made, after the stored tensor that it comes from."""
    while constant.recipe is not None:
        constant = max(constant.recipe.inputs, key=lambda part: part.type.size)
    name = constant.source.proto.name if isinstance(constant.source, Stored) else ""
    return f"{name}/folded" if name else "folded"
