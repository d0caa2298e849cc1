"""Choose one node a class in a plain e-graph, for the least total cost and with no cycle."""

from eqsat_fusion.extract.extractors import EXTRACTORS, extract
from eqsat_fusion.extract.gym import read_gym, write_gym
from eqsat_fusion.extract.problem import Choice, Extraction, Infeasible, Problem

__all__ = [
    "EXTRACTORS",
    "Choice",
    "Extraction",
    "Infeasible",
    "Problem",
    "extract",
    "read_gym",
    "write_gym",
]
