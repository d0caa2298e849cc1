"""A classic fuser: no rewriting, and only the fusions that pattern-matching compilers all have.

Those are chains of injective ops (element-wise ops, Transposes and other views, Concat, Pad), an op
with such a chain after it, such a chain with a reduction, and a view with the product that reads
it. To be fair to it, its kernels are chosen by our cost model and extractor, and they run under our
scheduler.
"""

from eqsat_fusion.egraph.snapshot import ENode, Snapshot
from eqsat_fusion.fusion.baseline import unrewritten
from eqsat_fusion.fusion.forms import kind_of
from eqsat_fusion.fusion.names import with_inner
from eqsat_fusion.fusion.plan import Plan
from eqsat_fusion.fusion.planner import Planner, Request
from eqsat_fusion.ir.graph import Graph
from eqsat_fusion.ir.ops import Kind
from eqsat_fusion.targets.npu.target import Accelerator


def _is_injective(node: ENode) -> bool:
    return kind_of(node) in (Kind.ELEMENTWISE, Kind.VIEW, Kind.MOVE)


def _is_classic(producer: ENode, consumer: ENode) -> bool:
    if kind_of(consumer) is Kind.CONTRACTION:
        return kind_of(producer) is Kind.VIEW
    if kind_of(consumer) is Kind.REDUCTION:
        return _is_injective(producer)
    return kind_of(producer) is not None and _is_injective(consumer)


def _allow_classic_fusions(snapshot: Snapshot) -> None:
    for consumer in (node for eclass in snapshot.classes for node in eclass.nodes):
        for producer in (n for child in consumer.children for n in snapshot.classes[child].nodes):
            if _is_classic(producer, consumer):
                snapshot.fusible[producer, consumer] = "classic"


def classic_plan(graph: Graph, target: Accelerator) -> Plan:
    snapshot = unrewritten(graph)
    for scope in with_inner(snapshot):
        _allow_classic_fusions(scope)
    return Planner(snapshot, Request(target, time_limit=60)).select(snapshot).plan
