"""The linear ops before a tensor. Most regions hold one product, and need no closer look."""

import enum
from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import Any

from eqsat_fusion.egraph.laws.descriptions import (
    Application,
    application,
    parts,
)
from eqsat_fusion.egraph.laws.linear.linearity import has_only_linear_users, is_free, linear_inputs
from eqsat_fusion.egraph.laws.program import Program
from eqsat_fusion.ir.ops import OPS, Kind

MAX_OPS, MAX_DEPTH = 128, 48


@lru_cache(maxsize=4096)
def _mixing_ops(applied: Application) -> int:
    if found := parts(applied, of_users=True):
        kinds = [(node.spec.kind, node.spec.keeps_order) for node in found[0].nodes]
        count = sum(kind is not Kind.ELEMENTWISE and not is_alias for kind, is_alias in kinds)
        return count + bool(OPS[applied.op].digest)
    # By name: an Expand can be saved, and a Pad alone is left to the rule that folds it.
    is_passive = (is_free(applied) and applied.op != "Expand") or applied.op == "Pad"
    return int(applied.kind is not Kind.ELEMENTWISE and not is_passive)


class Reach(enum.Enum):
    """What a region takes in, below its root."""

    VIEWS = "only Reshapes, Transposes and Expands"
    OWN = "also the linear ops that nothing else reads"
    SHARED = "also those that only linear ops read"


class Region:
    """It takes in no op that `admits` refuses. Regions of one `signature` are alike."""

    def __init__(
        self, program: Program, root: int, reach: Reach, admits: Callable[[int], bool] = bool
    ) -> None:
        self.program, self.root, self.reach, self._admits = program, root, reach, admits
        self.meets_shared = False  # whether a longer reach would take in more
        self.places: dict[int, int] = {}  # of its ops and its operands, in the order of the walk
        self.ops: set[int] = set()
        self.cut_off: list[int] = []  # ops beyond the limits, which head regions of their own
        self._mixing = self._occasions = 0
        self._signature: list[Any] = [reach]
        self._visit(root, is_linear=True, is_shared=False, depth=0, may_share=True)
        self.signature = tuple(self._signature)

    @property
    def has_a_choice(self) -> bool:
        """Whether it has two maps, or one beside a variable factor or a second use of a tensor."""
        return self._mixing > 1 or bool(self._mixing and self._occasions)

    @cached_property
    def own_ops(self) -> set[int]:
        """Those that only the root needs, and that another form of it would replace."""
        own, users = {self.root}, self.program.users
        while more := {term for term in self.ops - own if own.issuperset(users[term])}:
            own |= more
        return own

    def _takes(self, term: int, is_shared: bool) -> bool:
        if self.reach is Reach.VIEWS or not self._admits(term):
            return False
        if is_shared and has_only_linear_users(self.program, term):
            self.meets_shared = True
            return self.reach is Reach.SHARED
        return not is_shared

    def _visit(
        self, term: int, is_linear: bool, is_shared: bool, depth: int, may_share: bool
    ) -> None:
        program, node = self.program, self.program.terms[term]
        if term in self.places:
            self._signature.append(self.places[term])
            self._occasions += node.constant is None
            return
        self.places[term] = len(self.places)
        is_shared = bool(depth) and (is_shared or program.uses(term) > 1)
        applied = application(program.terms, term) if is_linear else None
        inputs = linear_inputs(program, term) if applied else []
        is_taken = bool(applied and inputs)
        if applied and inputs and depth and not is_free(applied):
            # One shared op on a path: a residual stream would draw in all the layers before.
            is_taken = (may_share or not is_shared) and self._takes(term, is_shared)
            may_share = may_share and not is_shared
        if is_taken and (len(self.ops) >= MAX_OPS or depth > MAX_DEPTH):
            self.cut_off.append(term)
        elif applied and is_taken:
            self.ops.add(term)
            self._signature.append((applied, depth and program.uses(term)))
            self._mixing += _mixing_ops(applied)
            operands = program.operands(term)
            is_variable = all(program.terms[x].constant is None for x in operands)
            # By name: of the linear element-wise ops, these two are products.
            self._occasions += applied.op in ("Mul", "Div") and is_variable
            for x in operands:
                is_view = program.terms[x].kind is Kind.VIEW
                # A divisor is followed through views alone.
                follows = x in inputs or (is_view and applied.kind is Kind.ELEMENTWISE)
                self._visit(x, follows, is_shared and is_free(applied), depth + 1, may_share)
            return
        is_constant = node.constant is not None
        self._signature.append((node.type, is_constant and program.uses(term), node.value))
