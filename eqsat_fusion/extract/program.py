"""Extraction as an integer linear program for HiGHS.

There is a column for each node and one for each class, the sum of its nodes. Landmark rows make the
relaxation tight. Cycles are not ruled out beforehand: each one met is forbidden by a new row.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain

import numpy as np

from eqsat_fusion.extract.graph import IndexedProblem, Picks
from eqsat_fusion.extract.landmarks import Chain
from eqsat_fusion.extract.search import ROUNDING

# HiGHS's tolerances are absolute, so costs are scaled until the best known choice costs this.
SCALED_COST = 1e6
# Its bounds are trusted to this much, in scaled cost.
TOLERANCE = 1e-5
DEVEX = 1

# The columns to add, the columns to subtract, and the least and greatest value of the result.
Row = tuple[Sequence[int], Sequence[int], float, float]


@dataclass(frozen=True)
class Solution:
    values: list[float]
    bound: float
    optimal: bool


class IntegerProgram:
    """`floor` is the sum of the negative costs that a choice could collect, or less."""

    def __init__(
        self, graph: IndexedProblem, chains: list[Chain], best_cost: float, floor: float = 0.0
    ) -> None:
        import highspy

        self._highspy = highspy
        self.graph, self._chains = graph, chains
        self.is_signed = floor < 0
        dearest = best_cost - floor  # no better choice has a node that costs more
        scale = max(dearest, -floor)
        self._unit = scale / SCALED_COST
        self._nodes = len(graph.owner)
        landmarks = sum(map(len, chains))
        lower = np.repeat([0.0, 1.0], [self._nodes + graph.class_count, landmarks])
        upper = np.repeat([1.0, np.inf], [self._nodes + graph.class_count, landmarks])
        lower[[self._nodes + root for root in graph.roots]] = 1.0
        upper[: self._nodes] = np.array(graph.cost) <= dearest + scale * ROUNDING
        costs = np.minimum(graph.cost, scale) / scale * SCALED_COST
        self._highs = highspy.Highs()
        self._highs.setOptionValue("output_flag", False)
        self._highs.addVars(len(lower), lower, upper)
        self._highs.changeColsCost(self._nodes, np.arange(self._nodes, dtype=np.int32), costs)
        self._add([*self._class_rows(), *self._chain_rows()])
        if self.is_signed:
            self._add(list(self._support_rows()))

    def require(self, landmarks: Iterable[Sequence[int]]) -> None:
        self._add([(landmark, (), 1.0, np.inf) for landmark in landmarks])

    def relax(self, seconds: float) -> Solution | None:
        """Solve the linear relaxation, or return None if that takes too long."""
        # On long networks these two settings halve the time.
        self._highs.setOptionValue("presolve", "off")
        self._highs.setOptionValue("simplex_dual_edge_weight_strategy", DEVEX)
        # For a linear program the limit counts the earlier runs too.
        self._highs.setOptionValue("time_limit", self._highs.getRunTime() + seconds)
        self._highs.run()
        if self._highs.getModelStatus() != self._highspy.HighsModelStatus.kOptimal:
            return None
        objective = self._highs.getInfo().objective_function_value
        return Solution(self._values(), objective * self._unit, True)

    @property
    def timed_out(self) -> bool:
        return bool(self._highs.getModelStatus() == self._highspy.HighsModelStatus.kTimeLimit)

    def slacks(self) -> list[float]:
        """After `relax`: how far above its bound a choice that includes each node must cost."""
        duals = np.array(self._highs.getSolution().col_dual[: self._nodes])
        return list((np.maximum(duals - TOLERANCE, 0.0) * self._unit).tolist())

    def branch(
        self, start: Picks, gap: float, branches: int | None, seconds: float
    ) -> Solution | None:
        """Solve in integers from `start`, to within `gap`. The answer may hold a cycle."""
        highs, columns = self._highs, np.arange(self._nodes, dtype=np.int32)
        highs.changeColsIntegrality(self._nodes, columns, np.ones(self._nodes, np.uint8))
        highs.setOptionValue("time_limit", seconds)
        highs.setOptionValue("mip_rel_gap", gap)
        highs.setOptionValue("mip_abs_gap", 0.0)
        if branches is not None:
            highs.setOptionValue("mip_max_nodes", branches)
        warm = self._highspy.HighsSolution()
        warm.col_value = self._columns(start)
        highs.setSolution(warm)
        highs.run()
        status, known = highs.getModelStatus(), self._highspy.HighsModelStatus
        ended_well = status in (known.kOptimal, known.kTimeLimit, known.kSolutionLimit)
        if not ended_well or not highs.getSolution().value_valid:
            return None
        bound = highs.getInfo().mip_dual_bound * self._unit
        return Solution(self._values(), bound, status == known.kOptimal)

    def forbid(self, zones: Iterable[list[int]], values: Sequence[float]) -> int:
        """Require that a zone of classes, if used, has a node that needs nothing in it.

        Adds the rows that `values` breaks, and returns their number.
        """
        graph = self.graph
        rows: list[Row] = []
        for zone in zones:
            inside = set(zone)
            nodes = [node for eclass in zone for node in graph.members[eclass]]
            entries = [node for node in nodes if inside.isdisjoint(graph.children[node])]
            used, eclass = max((sum(values[n] for n in graph.members[c]), c) for c in zone)
            if sum(values[node] for node in entries) < used - 1e-3:
                rows.append((entries, [self._nodes + eclass], 0.0, np.inf))
        self._add(rows)
        return len(rows)

    def _values(self) -> list[float]:
        return list(self._highs.getSolution().col_value[: self._nodes])

    def _columns(self, picks: Picks) -> list[float]:
        values = [0.0] * (self._nodes + self.graph.class_count)
        for eclass, node in self.graph.reached(picks).items():
            values[node] = values[self._nodes + eclass] = 1.0
        for landmarks in self._chains:
            steps = [
                sum(values[node] for node in joined) - sum(values[node] for node in left)
                for joined, left in landmarks
            ]
            values += accumulate(steps)
        return values

    def _class_rows(self) -> Iterable[Row]:
        for eclass, members in enumerate(self.graph.members):
            yield members, [self._nodes + eclass], 0.0, 0.0
            # One row for all the siblings that share a child is tighter than one for each.
            needing: dict[int, list[int]] = {}
            for node in members:
                for child in self.graph.children[node]:
                    needing.setdefault(child, []).append(node)
            for child, nodes in needing.items():
                yield [self._nodes + child], nodes, 0.0, np.inf

    def _support_rows(self) -> Iterable[Row]:
        """A class counts only if a chosen node needs it. With no cycle, the roots then reach it."""
        roots = set(self.graph.roots)
        for eclass, users in enumerate(self.graph.users):
            if eclass not in roots:
                yield users, [self._nodes + eclass], 0.0, np.inf

    def _chain_rows(self) -> Iterable[Row]:
        """Each landmark's column counts its chosen nodes, as a change to the one before it."""
        column = self._nodes + self.graph.class_count
        for landmarks in self._chains:
            previous: list[int] = []
            for joined, left in landmarks:
                yield joined + previous, [*left, column], 0.0, 0.0
                previous = [column]
                column += 1

    def _add(self, rows: list[Row]) -> None:
        if not rows:
            return
        runs = [columns for row in rows for columns in row[:2]]
        lengths = np.array([len(columns) for columns in runs])
        columns = np.fromiter(chain.from_iterable(runs), np.int32)
        signs = np.repeat(np.tile([1.0, -1.0], len(rows)), lengths)
        starts = (np.cumsum(lengths) - lengths)[::2].astype(np.int32)
        lower, upper = (np.array([row[side] for row in rows]) for side in (2, 3))
        self._highs.addRows(len(rows), lower, upper, len(columns), starts, columns, signs)
