"""Turns chosen candidates into a plan, whose tensors go by name."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from eqsat_fusion.egraph.snapshot import OUTPUT, ENode, Snapshot
from eqsat_fusion.fusion.plan import Cost, Kernel, Plan, Role
from eqsat_fusion.fusion.pricing import Candidate
from eqsat_fusion.ir.graph import Graph, Node
from eqsat_fusion.ir.types import TensorType

Steps = Sequence[tuple[Candidate, Collection[int]]]  # each with the classes taken from it


def class_names(snapshot: Snapshot, preferred: Collection[str] = ()) -> list[str]:
    """A name for each class: one of the user's where it has any."""
    graph = snapshot.graph
    wanted = {
        snapshot.class_of[graph.tensors[name]]: name
        for name in reversed([*preferred, *(name for name, _ in graph.outputs)])
        if graph.tensors.get(name) in snapshot.class_of
    }
    names = []
    for index, eclass in enumerate(snapshot.classes):
        if eclass.input is not None:
            names.append(eclass.input.name)
        elif eclass.tensors:
            names.append(wanted.get(index, eclass.tensors[0].name))
        else:
            stem = eclass.nodes[0].op.lower() if eclass.nodes else "constant"
            names.append(_unused(f"{stem}.{index}", graph.tensors))
    return names


def _unused(name: str, taken: Collection[str]) -> str:
    while name in taken:
        name += "'"
    return name


def with_bodies(candidate: Candidate, bodies: Mapping[ENode, Sequence[Plan]]) -> Cost:
    """A node with bodies also costs each body, as often as it is taken to run."""
    node, cost = candidate.cut.root, candidate.cost
    if node.bodies and node.source and node.source.foreign:
        for plan, trips in zip(bodies[node], node.source.foreign.trips(), strict=True):
            cost += plan.cost * trips
    return cost


def _own(node: ENode) -> tuple[str, ...]:
    return node.source.origins if node.source else ()


def kernel_of(candidate: Candidate, names: Sequence[str], origins: Sequence[str] = ()) -> Kernel:
    """A candidate as users see it."""
    own = (name for node in candidate.nodes for name in _own(node))
    return Kernel(
        tuple(node.op for node in candidate.nodes),
        tuple(dict.fromkeys(origins or own)),
        tuple(names[eclass] for eclass in candidate.inputs),
        tuple(names[eclass] for eclass in candidate.outputs),
        candidate.cost,
        candidate.role,
        candidate.graph,
        candidate.tiling,
    )


def assemble(
    snapshot: Snapshot,
    steps: Steps,
    names: Sequence[str],
    origins: Mapping[int, Sequence[str]],
    bodies: Mapping[ENode, Sequence[Plan]],
) -> Plan:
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
        name = _unused(f"{stem}.unused", taken) if eclass is None else names[eclass]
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
            if name in _own(node) or all(name not in _own(rival) for rival in forms[node.eclass])
        ]
        kernels.append(
            replace(
                kernel_of(candidate, names, covered),
                outputs=tuple(outputs),
                cost=with_bodies(candidate, bodies),
                node=_host_node(snapshot, root, outputs[0])
                if candidate.role is Role.HOST
                else None,
                bodies=tuple(bodies.get(root, ())),
            )
        )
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
    )


def is_projection(node: ENode) -> bool:
    return node.op == OUTPUT and not node.is_foreign


def _host_node(snapshot: Snapshot, node: ENode, name: str) -> Node:
    if node.source is not None and node.is_foreign:
        return node.source
    scratch = Graph()
    operands = [scratch.add_input("x", snapshot.classes[child].type) for child in node.children]
    scratch.add(node.op, operands, node.attrs, name=node.source.name if node.source else name)
    return scratch.nodes[0]
