"""Equality saturation in egglog: equal forms of a graph, and what may share a kernel."""

from eqsat_fusion.egraph.proof import prove, steps_between
from eqsat_fusion.egraph.provenance import origins, rules_used
from eqsat_fusion.egraph.runtime.saturate import Limits, saturate_for_export, saturate_graph
from eqsat_fusion.egraph.snapshot import Snapshot
from eqsat_fusion.egraph.store.reasons import Step

__all__ = [
    "Limits",
    "Snapshot",
    "Step",
    "origins",
    "prove",
    "rules_used",
    "saturate_for_export",
    "saturate_graph",
    "steps_between",
]
