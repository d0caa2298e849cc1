"""One region at a time: lift it, search, check the guards and the growth of weights, and lower."""

from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from eqsat_fusion.egraph.functions.rounding import singular_uses
from eqsat_fusion.egraph.laws.descriptions import application
from eqsat_fusion.egraph.laws.linear.expressions import Expression, Operand
from eqsat_fusion.egraph.laws.linear.folding import stored_size
from eqsat_fusion.egraph.laws.linear.lifting import Lifted
from eqsat_fusion.egraph.laws.linear.linearity import has_only_linear_users, is_free, linear_inputs
from eqsat_fusion.egraph.laws.linear.lowering import lowered
from eqsat_fusion.egraph.laws.linear.notation import Notation
from eqsat_fusion.egraph.laws.linear.region import Region
from eqsat_fusion.egraph.laws.linear.search import Derived, cheapest
from eqsat_fusion.egraph.laws.linear.weights import WeightComparison
from eqsat_fusion.egraph.laws.program import Program
from eqsat_fusion.egraph.laws.signs import Signs, keeps_signs
from eqsat_fusion.egraph.store.folding import SMALL_ELEMENTS
from eqsat_fusion.egraph.store.reasons import Step
from eqsat_fusion.egraph.store.terms import Refused, require
from eqsat_fusion.ir.types import HALVES

EXACT_LAWS = frozenset({"repeat", "rows"})
GROWTH = "grow"  # not a law, but the leave to enlarge weights
MAX_GROWTH = 2
SPARE_SHARE = 0.02  # of the weights that stay, which new constants may always add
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
        self._signs = Signs(program)
        self._fruitless: dict[Any, list[int]] = {}  # layers repeat; with the places of `unread`
        self.roots: deque[int] = deque()  # still to do; a region that ends early adds to them

    def as_rows(self, root: int) -> Iterator[Rewrite]:
        """One product, on the views of its operands. This changes no value."""
        if self._terms[root].op == "MatMul":  # by name: no other op has batch axes that broadcast
            yield from self._rewritten(Region(self._program, root, lambda *_: False), EXACT_LAWS)

    def regrouped(self, root: int, with_shared: bool) -> Iterator[Rewrite]:
        """The ops that only the root needs; then with those that other linear ops read too."""
        program = self._program
        if self._terms[root].type.dtype in HALVES:
            return
        # The rules on views know better what becomes of those at the end.
        while not program.is_question and self._is_last_view(root):
            root = program.operands(root)[0]
        for takes_shared in (False, True):
            root, shared = program.current(root), []

            def admits(term: int, is_shared: bool) -> bool:
                if is_shared and has_only_linear_users(program, term):
                    shared.append(term)  # noqa: B023
                    return takes_shared  # noqa: B023
                return not is_shared

            region = Region(program, root, admits)
            self.roots += region.cut_off if not takes_shared else ()
            if region.has_a_choice or program.is_question:
                yield from self._guarded(region, admits, takes_shared)
            if not (shared and with_shared):
                return

    def _is_last_view(self, y: int) -> bool:
        applied, (x, *_) = application(self._terms, y), self._program.operands(y)
        is_view = applied is not None and is_free(applied) and self._program.uses(x) == 1
        return is_view and bool(linear_inputs(self._program, x))

    def _guarded(
        self, region: Region, admits: Callable[[int, bool], bool], takes_shared: bool
    ) -> Iterator[Rewrite]:
        """Before a divisor, a Log or a root, only terms that cannot cancel are regrouped."""
        root = region.root
        is_known = (region.signature, takes_shared) in self._fruitless
        if not is_known and singular_uses(self._terms, root):
            if not (self._signs.is_only_near_zero_singular(root) and self._cannot_cancel(root)):
                return
            region = Region(
                self._program, root, lambda x, s: self._cannot_cancel(x) and admits(x, s)
            )
        yield from self._rewritten(region, self.rules, takes_shared)

    def _cannot_cancel(self, term: int) -> bool:
        node, operands = self._terms[term], self._program.operands(term)
        is_sum = node.kind is not None and keeps_signs(node.op or "", node.kind)
        return is_sum and all(self._signs.least(operand) >= 0 for operand in operands)

    def _rewritten(
        self, region: Region, laws: Collection[str], takes_shared: bool | None = None
    ) -> Iterator[Rewrite]:
        key, unread = (region.signature, takes_shared), []
        if key in self._fruitless:
            in_order = list(region.places)
            self.roots += [in_order[place] for place in self._fruitless[key]]
            return
        terms, rewrite = self._terms, None
        terms.start()
        with suppress(Refused), terms.attempt():
            lifted = Lifted(region)
            unread = [x for x in lifted.unread if x in region.ops and takes_shared is False]
            self.roots += unread
            are_equal = WeightComparison(self._program, region.root)
            usable = [law for law in laws if law in self.rules]
            found = cheapest(lifted.form, usable, partial(self._is_small_enough, region), are_equal)
            gain = LEAST_SHARED_GAIN if takes_shared and region.is_read_outside else LEAST_GAIN
            used = tuple(dict.fromkeys(step.law for step in found.steps))
            # Reading a region moves its numbers, so exact steps alone would claim too much.
            is_labelled = used and (takes_shared is None or not EXACT_LAWS.issuperset(used))
            if self._program.is_question and takes_shared is not None and "commute" in usable:
                # Equal forms must come out as one term. A view, too, is a map that commutes.
                used, lifted.written = tuple(dict.fromkeys((*used, "commute"))), {}
            elif not (is_labelled and found.form.cost < (1 - gain) * lifted.form.cost):
                self._fruitless[key] = [region.places[term] for term in unread]
                raise Refused("no form is cheaper")
            rewrite = self._entered(region, lifted, found, used)
        yield from [rewrite] if rewrite else ()

    def _entered(
        self, region: Region, lifted: Lifted, found: Derived, used: tuple[str, ...]
    ) -> Rewrite:
        terms, root = self._terms, region.root
        require(self._is_small_enough(region, found.form), "the weights would grow too much")
        used += () if self._is_small_enough(region, found.form, 1) else (GROWTH,)
        terms.start(*(self.rules[law] for law in used))
        new = lowered(self._program, root, found.form, lifted.layout, lifted.written)
        require(new != root, "it is in that form already")
        text = Notation(self._program).text
        steps = [Step(self.rules[s.law], text(s.before), text(s.after)) for s in found.steps]
        terms.union(root, new, steps)
        return Rewrite(root, new, used)

    def _is_small_enough(self, region: Region, x: Expression, growth: int | None = None) -> bool:
        """Weights that are still read elsewhere are not replaced, and count for nothing."""
        growth = growth or (MAX_GROWTH if GROWTH in self.rules else 1)
        made = [each for each in x.weights if not isinstance(each, Operand)]
        kept = {each.term: each.size for each in x.weights if isinstance(each, Operand)}
        sources = {leaf.term: leaf.size for each in made for leaf in each.leaves}
        room = SMALL_ELEMENTS + SPARE_SHARE * sum(kept.values())
        for term, size in sources.items():
            constant = self._terms[term].constant
            if (
                constant
                and term not in kept
                and region.ops.issuperset(self._program.users.get(term, ()))
            ):
                room += max(size, growth * stored_size(constant))  # it grows only once
        return sum(each.size for each in made) <= room
