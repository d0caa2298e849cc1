"""One region at a time: lift it, search, check the guards and the growth of weights, and lower."""

from collections import deque
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from eqsat_fusion.egraph.functions.rounding import singular_uses
from eqsat_fusion.egraph.laws.descriptions import application
from eqsat_fusion.egraph.laws.linear.distribution import with_biases_last
from eqsat_fusion.egraph.laws.linear.lifting import Lifted
from eqsat_fusion.egraph.laws.linear.linearity import is_free, linear_inputs
from eqsat_fusion.egraph.laws.linear.lowering import lowered
from eqsat_fusion.egraph.laws.linear.notation import Notation
from eqsat_fusion.egraph.laws.linear.region import Reach, Region
from eqsat_fusion.egraph.laws.linear.search import Derived, LawStep, cheapest
from eqsat_fusion.egraph.laws.linear.weights import WeightComparison, fits_the_weights
from eqsat_fusion.egraph.laws.program import Program
from eqsat_fusion.egraph.laws.signs import Signs
from eqsat_fusion.egraph.store.reasons import Step
from eqsat_fusion.egraph.store.terms import Refused, require
from eqsat_fusion.ir.types import HALVES

EXACT_LAWS = ("repeat", "rows")
GROWTH = "grow"  # not a law: it permits larger weights
LEAST_GAIN = 0.003  # of a region's time
LEAST_SHARED_GAIN = 0.2  # where it counts on other readers of its ops being rewritten too


class Rewrite(NamedTuple):
    old: int
    new: int
    laws: tuple[str, ...]


class Regrouping:
    def __init__(self, program: Program) -> None:
        self._program, self._terms = program, program.terms
        self.rules: dict[str, str] = {}  # the rule's name for each law that may be used
        self.roots: deque[int] = deque()  # still to do; a region that ends early adds to them
        self._signs = Signs(program)
        # Layers repeat. For each region with no cheaper form, the places where it ended early.
        self._fruitless: dict[Any, list[int]] = {}

    def as_rows(self, root: int) -> Iterator[Rewrite]:
        """One product, on the views of its operands. This changes no value."""
        if self._terms[root].op == "MatMul":  # by name: no other op has batch axes that broadcast
            yield from self._rewritten(Region(self._program, root, Reach.VIEWS))

    def regrouped(self, root: int, with_shared: bool) -> Iterator[Rewrite]:
        """The ops that only the root needs; then with those that other linear ops read too."""
        program = self._program
        if self._terms[root].type.dtype in HALVES:
            return
        # The rules on views know better what becomes of those at the end.
        while not program.is_question and self._is_last_view(root):
            root = program.operands(root)[0]
        region = Region(program, root, Reach.OWN)
        self.roots += region.cut_off
        yield from self._guarded(region)
        if with_shared and region.meets_shared:
            yield from self._guarded(Region(program, program.current(root), Reach.SHARED))

    def _is_last_view(self, y: int) -> bool:
        applied, (x, *_) = application(self._terms, y), self._program.operands(y)
        is_view = applied is not None and is_free(applied) and self._program.uses(x) == 1
        return is_view and bool(linear_inputs(self._program, x))

    def _guarded(self, region: Region) -> Iterator[Rewrite]:
        """Before a divisor, a Log or a root, only terms that cannot cancel are regrouped."""
        root, signs = region.root, self._signs
        if not (region.has_a_choice or self._program.is_question):
            return
        if region.signature not in self._fruitless and singular_uses(self._terms, root):
            if not (signs.is_only_near_zero_singular(root) and signs.cannot_cancel(root)):
                return
            region = Region(self._program, root, region.reach, signs.cannot_cancel)
        yield from self._rewritten(region)

    def _rewritten(self, region: Region) -> Iterator[Rewrite]:
        if region.signature in self._fruitless:
            in_order = list(region.places)
            self.roots += [in_order[place] for place in self._fruitless[region.signature]]
            return
        self._terms.start()
        try:
            with self._terms.attempt():
                lifted = Lifted(region)
                unread = [x for x in lifted.unread if x in region.ops and region.reach is Reach.OWN]
                self.roots += unread
                if (found := self._found(region, lifted)) is None:
                    self._fruitless[region.signature] = [region.places[term] for term in unread]
                    raise Refused("no form is cheaper")
                rewrite = self._entered(region, lifted, found)
        except Refused:
            return
        yield rewrite

    def _found(self, region: Region, lifted: Lifted) -> Derived | None:
        is_exact = region.reach is Reach.VIEWS
        laws = [law for law in self.rules if law in EXACT_LAWS or not is_exact]
        fits = partial(fits_the_weights, region, may_grow=GROWTH in self.rules)
        found = cheapest(lifted.form, laws, fits, WeightComparison(self._program, region.root))
        if self._program.is_question and {"commute", "distribute"} <= {*laws}:
            return _normal(found, lifted)
        # Reading a region moves its numbers, so exact steps alone would claim too much.
        is_labelled = any(is_exact or step.law not in EXACT_LAWS for step in found.steps)
        is_hopeful = region.reach is Reach.SHARED and region.own_ops != region.ops
        gain = LEAST_SHARED_GAIN if is_hopeful else LEAST_GAIN
        return found if is_labelled and found.form.cost < (1 - gain) * lifted.form.cost else None

    def _entered(self, region: Region, lifted: Lifted, found: Derived) -> Rewrite:
        terms, root = self._terms, region.root
        # With no step it is a question's normal form: a view, too, is a map that commutes.
        used = list(dict.fromkeys(step.law for step in found.steps)) or ["commute"]
        if not fits_the_weights(region, found.form, may_grow=False):
            is_allowed = GROWTH in self.rules and fits_the_weights(
                region, found.form, may_grow=True
            )
            require(is_allowed, "the weights would grow too much")
            used.append(GROWTH)
        terms.start(*(self.rules[law] for law in used))
        new = lowered(self._program, root, found.form, lifted.layout, lifted.written)
        require(new != root, "it is in that form already")
        text = Notation(self._program).text
        steps = [Step(self.rules[s.law], text(s.before), text(s.after)) for s in found.steps]
        terms.union(root, new, steps)
        return Rewrite(root, new, tuple(used))


def _normal(found: Derived, lifted: Lifted) -> Derived:
    """Equal forms must come out as one term, so nothing stays as it was written."""
    lifted.written.clear()
    form = with_biases_last(found.form)
    last = [LawStep("distribute", found.form, form)] if form != found.form else []
    return Derived(form, (*found.steps, *last))
