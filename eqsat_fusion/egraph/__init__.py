"""Equality saturation in egglog: equal forms of a graph, and what may share a kernel."""

from eqsat_fusion.egraph.proof import provably_equal
from eqsat_fusion.egraph.provenance import origins, rules_used
from eqsat_fusion.egraph.runtime.saturate import Limits, saturate_for_export, saturate_graph
from eqsat_fusion.egraph.snapshot import Snapshot

__all__ = [
    "Limits",
    "Snapshot",
    "origins",
    "provably_equal",
    "rules_used",
    "saturate_for_export",
    "saturate_graph",
]
