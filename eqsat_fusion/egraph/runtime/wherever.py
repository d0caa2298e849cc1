"""The action `wherever`: rewriting modulo the laws of sums and products.

Associativity and commutativity as rules would make every bracketing an e-node. Instead, the
classes just above a match are put in normal form, and one new form is added to the first on each
path that holds the pattern as a factor or a term.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from eqsat_fusion.egraph.functions.affine import times
from eqsat_fusion.egraph.functions.rounding import added_constants, full_precision
from eqsat_fusion.egraph.store import polynomial as poly
from eqsat_fusion.egraph.store.guards import is_epsilon, is_offset
from eqsat_fusion.egraph.store.polynomial import ARITHMETIC, Monomial, Polynomial
from eqsat_fusion.egraph.store.terms import Refused, Terms, tolerance
from eqsat_fusion.ir.constants import Constant
from eqsat_fusion.ir.types import HALVES

MAX_DEPTH = 12  # of the ops that are read below a class
MAX_CLASSES = 100  # that are tried above a match


class Place(NamedTuple):
    term: int
    quotient: Polynomial
    remainder: Polynomial


def _is_guard(term: Constant) -> bool:
    """A sum with such a term stays whole. Half precision has offsets of formulas, as 6 − x."""
    return is_epsilon(term) or (term.type.dtype not in HALVES and is_offset(term))


class PatternSearch:
    """One pattern, whose tensors stay whole while the classes around them are multiplied out."""

    def __init__(self, terms: Terms, template: Any, row: Sequence[Any]) -> None:
        self.terms = terms
        self.atoms: list[int] = []  # the last is the key: the search starts from it
        self.climbed: set[int] = set()
        self._pattern = self._read(template, row)
        self._dtype = terms[self.atoms[-1]].type.dtype
        self._forms: dict[int, Polynomial] = {}

    def _read(self, template: Any, row: Sequence[Any]) -> Polynomial:
        if isinstance(template, int):
            self.atoms.append(self.terms.find(row[template]))
            return poly.atom(self.atoms[-1])
        if template[0] == "Scalar":
            return poly.number(row[template[1]])
        operands = [self._read(operand, row) for operand in template[1:]]
        result = poly.combined(template[0], operands, dict)
        if result is None:
            raise Refused("the pattern is no sum of products")
        return result

    def places(self) -> list[Place]:
        """On each path up from the key, the first term that is quotient · pattern + remainder.

        If that takes a constant factor, a later term that needs none is the better place.
        """
        terms, key, limit = self.terms, self.atoms[-1], tolerance(self._dtype)
        found: dict[int, Place] = {}
        pending: list[tuple[int, int | None]] = [(key, None)]  # a class, and the place below it
        self.climbed = {key}
        while pending and len(self.climbed) < MAX_CLASSES:
            eclass, below = pending.pop(0)
            for user in terms.users(eclass)[:MAX_CLASSES]:
                if terms[user].op not in ARITHMETIC or terms.find(user) in self.climbed:
                    continue
                if terms.find(user) not in self.atoms:
                    self._forms.pop(terms.find(user), None)
                form = self._of_class(terms.find(user), MAX_DEPTH)
                if not poly.mentions(form, [key]):
                    continue
                self.climbed.add(terms.find(user))
                parts = poly.divide(form, self._pattern, key, limit)
                is_plain = parts and all(abs(c - 1) <= limit for c in parts[0].values())
                if parts and (is_plain or below is None):
                    found.pop(below or 0, None)
                    found[user] = Place(user, *parts)
                if not is_plain and not (parts and terms.is_shared(user)):
                    pending.append((user, below or (user if parts else None)))
        return list(found.values())

    def _of_node(self, term: int, depth: int) -> Polynomial | None:
        node = self.terms[term]
        children = [self.terms.find(child) for child in node.children]
        if any(map(_is_guard, added_constants(self.terms, node))):
            return None
        operands = [self._of_class(child, depth - 1) for child in children]
        return poly.combined(node.op or "", operands, lambda: poly.atom(children[-1]))

    def _of_class(self, eclass: int, depth: int) -> Polynomial:
        if eclass in self._forms:
            return self._forms[eclass]
        value = self.terms[eclass].value
        if value is not None and math.isfinite(value) and eclass not in self.atoms:
            return poly.number(value)
        self._forms[eclass] = best = poly.atom(eclass)
        best_rank: tuple[int, ...] = ()
        for member in self.terms.members(eclass) if depth and eclass not in self.atoms else ():
            if self.terms[member].op in ARITHMETIC:
                form = self._of_node(member, depth)
                if form and (rank := self._rank(eclass, form)) > best_rank:
                    best, best_rank = form, rank
        self._forms[eclass] = best
        return best

    def _rank(self, eclass: int, form: Polynomial) -> tuple[int, ...]:
        """How much of the pattern a form of the class shows, and then how short it is. The least,
        (), leaves the class whole."""
        terms, has_key = self.terms, poly.mentions(form, self.atoms[-1:])
        is_function = not terms.recognised.isdisjoint(terms.members(eclass))
        if poly.mentions(form, [eclass]) or (is_function and not has_key):
            return ()
        shown = sum(poly.mentions(form, [atom]) for atom in set(self.atoms))
        exponents = [exponent for monomial in form for _, exponent in monomial]
        if not shown:
            # A foreign product may hold the pattern's constant, unless it is computed anyway.
            is_scaled = len(form) == 1 and set(exponents) <= {1, -1} and 1 not in form.values()
            if not is_scaled or (exponents != [1] and terms.is_shared(eclass)):
                return ()
        return has_key, shown, -len(exponents)

    def rebuilt(self, core: int, quotient: Polynomial, remainder: Polynomial, like: int) -> int:
        """core · quotient + remainder, with small operands next to the core, where a norm or a
        product can absorb them."""
        terms = self.terms
        if len(quotient) == 1:
            ((monomial, c),) = quotient.items()
            result = self._product(core, monomial, c)
        else:
            result = terms.apply("Mul", core, self._sum(None, quotient))
        result = self._sum(result, remainder)
        shape = terms.shape(like)
        if terms.shape(result) == shape:
            return result
        # A one-element constant can raise the rank, and a uniform one can broadcast.
        padded = (*[1] * (len(shape) - len(terms.shape(result))), *terms.shape(result))
        return terms.apply("Reshape" if padded == shape else "Expand", result, shape=shape)

    def _sum(self, total: int | None, form: Polynomial) -> int:
        known = next((eclass for eclass, other in self._forms.items() if other == form), None)
        if total is None and known is not None:
            return known
        if len(form) + (total is not None) > 2:
            full_precision(self.terms, self.atoms[-1])
        addends = [self._product(None, monomial, c) for monomial, c in form.items()]
        for addend in sorted(addends, key=self._bulk):
            total = addend if total is None else self.terms.apply("Add", total, addend)
        assert total is not None
        return total

    def _product(self, result: int | None, monomial: Monomial, c: float) -> int:
        terms = self.terms
        if abs(c - 1) <= tolerance(self._dtype):
            c = 1.0
        factors = sorted(monomial, key=lambda factor: (self._bulk(factor[0]), -factor[1]))
        if result is None:
            first = next((factor for factor in factors if factor[1] == 1), None)
            result, c = (first[0], c) if first else (terms.scalar(c, self._dtype), 1.0)
            factors = [factor for factor in factors if factor != first]
        # The last product is the model's own value. Only a shrinking one is safe before it.
        if (abs(c) > 1) + sum(1 + (abs(exponent) != 1) for _, exponent in factors) > 1:
            full_precision(terms, result)
        if c != 1:
            result = times(terms, result, terms.scalar(c, self._dtype))
        for eclass, exponent in factors:
            if abs(exponent) != 1:
                eclass = terms.apply("Pow", eclass, terms.scalar(abs(exponent), self._dtype))
            result = terms.apply("Mul" if exponent > 0 else "Div", result, eclass)
        return result

    def _bulk(self, term: int) -> tuple[int, bool]:
        return sum(dim != 1 for dim in self.terms.shape(term)), self.terms[term].constant is None
