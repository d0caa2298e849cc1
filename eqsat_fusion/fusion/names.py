"""Finds the tensors and nodes that users name, in a graph and in its bodies."""

from collections.abc import Iterator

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
