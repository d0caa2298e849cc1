"""Turns chosen candidates into a plan, whose tensors go by name."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from eqsat_fusion.egraph.snapshot import ENode, Snapshot
from eqsat_fusion.fusion.names import unused
from eqsat_fusion.fusion.plan import Plan, Role
from eqsat_fusion.fusion.pricing import Candidate, Pricer, is_projection, node_origins
from eqsat_fusion.ir.graph import Graph, Node
from eqsat_fusion.ir.types import TensorType

Steps = Sequence[tuple[Candidate, Collection[int]]]  # each with the classes taken from it


def assemble(
    pricer: Pricer,
    steps: Steps,
    origins: Mapping[int, Sequence[str]],
    bodies: Mapping[ENode, Sequence[Plan]],
) -> Plan:
    snapshot, names = pricer.snapshot, pricer.names
    graph, classes = snapshot.graph, snapshot.classes
    types = {tensor.name: tensor.type for tensor in graph.inputs}
    taken = {*graph.tensors, *names}
    # (a foreign node's class, the index of an output): the class that holds that output
    projections = {
        (node.children[0], node.attrs["index"]): node.eclass
        for node in (candidate.cut.root for candidate, _ in steps)
        if is_projection(node)
    }

    def stored(eclass: int | None, stem: str, tensor_type: TensorType) -> str:
        """What nobody takes from a kernel still needs a name, and one of its own."""
        name = unused(f"{stem}.unused", taken) if eclass is None else names[eclass]
        taken.add(name)
        types[name] = tensor_type
        return name

    # Two kernels may compute one class in different ways; each then answers for its own node.
    forms: dict[int, set[ENode]] = defaultdict(set)
    for node in (node for candidate, _ in steps for node in candidate.nodes):
        forms[node.eclass].add(node)
    kernels = []
    for candidate, used in steps:
        root = candidate.cut.root
        if is_projection(root):
            continue
        if root.is_foreign and root.source is not None:
            outputs = [
                stored(projections.get((root.eclass, index)), tensor.name, tensor.type)
                for index, tensor in enumerate(root.source.outputs)
            ]
        else:
            outputs = [
                stored(eclass if eclass in used else None, names[eclass], classes[eclass].type)
                for eclass in candidate.outputs
            ]
        covered = [
            name
            for node in candidate.nodes
            for name in origins.get(node.eclass, ())
            if name in node_origins(node)
            or all(name not in node_origins(rival) for rival in forms[node.eclass])
        ]
        host = _host_node(snapshot, root, outputs[0]) if candidate.role is Role.HOST else None
        kernel = replace(pricer.kernel(candidate, covered), outputs=tuple(outputs), node=host)
        kernels.append(kernel.with_bodies(bodies[root]) if root.bodies else kernel)
    results = [(name, snapshot.class_of[tensor]) for name, tensor in graph.outputs]
    read = [c for candidate, _ in steps for c in candidate.inputs] + [c for _, c in results]
    constants = {names[c]: constant for c in read if (constant := classes[c].constant)}
    return Plan(
        types | {name: constant.type for name, constant in constants.items()},
        tuple(tensor.name for tensor in graph.inputs),
        dict(graph.defaults),
        constants,
        tuple(kernels),
        tuple((name, names[eclass]) for name, eclass in results),
        nominal_sizes=graph.nominal_sizes,
        extensions={names[head]: names[node.eclass] for head, node in pricer.extensions.items()},
    )


def _host_node(snapshot: Snapshot, node: ENode, name: str) -> Node:
    if node.source is not None and node.is_foreign:
        return node.source
    scratch = Graph()
    operands = [scratch.add_input("x", snapshot.classes[child].type) for child in node.children]
    scratch.add(node.op, operands, node.attrs, name=node.source.name if node.source else name)
    return scratch.nodes[0]
