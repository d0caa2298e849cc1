"""The input as it stands: one kernel an op, Reshapes free, under the same scheduler."""

from eqsat_fusion.egraph.snapshot import EClass, ENode, Snapshot
from eqsat_fusion.egraph.store.terms import OUTPUT
from eqsat_fusion.fusion.assembly import assemble
from eqsat_fusion.fusion.objective import Objective
from eqsat_fusion.fusion.plan import Plan
from eqsat_fusion.fusion.pricing import Pricer
from eqsat_fusion.fusion.target import Target, Unschedulable
from eqsat_fusion.ir.graph import Graph
from eqsat_fusion.ir.tensor import Tensor
from eqsat_fusion.ir.types import Attrs, TensorType


def unrewritten(graph: Graph) -> Snapshot:
    """The graph as an e-graph with one node a class, in the graph's order."""
    classes: list[EClass] = []
    class_of: dict[Tensor, int] = {}

    def of(tensor: Tensor) -> int:
        if tensor not in class_of:
            class_of[tensor] = len(classes)
            given = tensor if tensor.producer is None and tensor.constant is None else None
            classes.append(EClass(tensor.type, [], [tensor], tensor.constant, given))
        return class_of[tensor]

    for node in graph.live_nodes():
        children = tuple(map(of, node.inputs))
        if node.foreign is None:
            eclass = of(node.output)
            classes[eclass].nodes.append(ENode(node.op, node.attrs, children, eclass, node))
            continue
        whole, bodies = len(classes), tuple(map(unrewritten, node.bodies))
        only = ENode(node.op, node.attrs, children, whole, node, bodies=bodies)
        classes.append(EClass(TensorType(None, None), [only]))
        for index, tensor in enumerate(node.outputs):
            eclass = of(tensor)
            classes[eclass].nodes.append(ENode(OUTPUT, Attrs(index=index), (whole,), eclass))
    for _, tensor in graph.outputs:
        of(tensor)
    return Snapshot(graph, classes, class_of, "saturated", [], {})


def baseline_plan(
    snapshot: Snapshot, target: Target, objective: Objective, is_body: bool = False
) -> Plan:
    """`snapshot` is an `unrewritten` one."""
    pricer = Pricer(snapshot, target, objective, is_body=is_body)
    steps, bodies = [], {}
    for node in (node for eclass in snapshot.classes for node in eclass.nodes):
        try:
            steps.append((pricer.alone(node), (node.eclass,)))
        except Unschedulable as failure:
            name = node.source.name if node.source else node.op
            raise failure.error(f"node {name!r} ({node.op})") from None
        if node.bodies:
            bodies[node] = [baseline_plan(body, target, objective, True) for body in node.bodies]
    return assemble(pricer, steps, {}, bodies)
