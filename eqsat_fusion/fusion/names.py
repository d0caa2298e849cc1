"""Names e-classes, and finds the tensors and nodes that users name, also in bodies."""

from collections.abc import Collection, Iterator

from eqsat_fusion.egraph.snapshot import Snapshot
from eqsat_fusion.errors import Error, unknown
from eqsat_fusion.ir.graph import Graph
from eqsat_fusion.ir.tensor import Tensor


def with_inner(snapshot: Snapshot) -> Iterator[Snapshot]:
    """The snapshot and those of its bodies, at any depth."""
    yield snapshot
    for body in _bodies(snapshot):
        yield from with_inner(body)


def _bodies(snapshot: Snapshot) -> Iterator[Snapshot]:
    return (body for eclass in snapshot.classes for node in eclass.nodes for body in node.bodies)


def tensor_named(graph: Graph, name: str) -> Tensor | None:
    """The tensor of that name, or else the output of the node of that name."""
    if name in graph.tensors:
        return graph.tensors[name]
    nodes = [node for node in graph.nodes if node.name == name or name in node.origins]
    return nodes[-1].outputs[0] if nodes else None


def _places(snapshot: Snapshot, name: str) -> Iterator[tuple[Snapshot, int]]:
    tensor = tensor_named(snapshot.graph, name)
    if tensor is not None and tensor in snapshot.class_of:
        yield snapshot, snapshot.class_of[tensor]
    else:
        for body in _bodies(snapshot):
            yield from _places(body, name)


def locate(snapshot: Snapshot, name: str) -> tuple[Snapshot, int]:
    return places(snapshot, name)[0]


def places(snapshot: Snapshot, name: str) -> list[tuple[Snapshot, int]]:
    """The outermost e-graphs that compute a tensor or node, each with its class there.

    There are several if sibling bodies use one name.
    """
    if not isinstance(name, str):
        raise Error(f"{name!r} is no name; name a tensor or a node by a string")
    if found := list(_places(snapshot, name)):
        return found
    if any(tensor_named(scope.graph, name) is not None for scope in with_inner(snapshot)):
        raise Error(f"{name!r} was folded away, or no output depends on it; name another tensor")
    known = (
        name
        for scope in with_inner(snapshot)
        for name, tensor in scope.graph.tensors.items()
        if tensor in scope.class_of and tensor.constant is None
    )
    raise unknown("tensor or node", name, known)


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
            names.append(unused(f"{stem}.{index}", graph.tensors))
    return names


def unused(name: str, taken: Collection[str]) -> str:
    while name in taken:
        name += "'"
    return name
