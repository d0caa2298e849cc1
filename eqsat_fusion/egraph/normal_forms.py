"""Equality of two e-classes modulo the laws of sums and products.

Saturation does not join such classes: a model may hold two of them because they round differently,
as x and (x + c) − c do. A question about them has no such stake.
"""

import math
from collections.abc import Hashable

from eqsat_fusion.egraph.snapshot import EClass, ENode, Snapshot
from eqsat_fusion.egraph.store import polynomial as poly
from eqsat_fusion.egraph.store.folding import SMALL_ELEMENTS, uniform_value
from eqsat_fusion.egraph.store.polynomial import ARITHMETIC, Polynomial
from eqsat_fusion.ir.types import FLOATS


def have_one_normal_form(snapshot: Snapshot, one: int, other: int) -> bool:
    """Never if the math level is exact."""
    if "reassociate" not in snapshot.labels.values():
        return False
    first_with: dict[Hashable, int] = {}
    leaders: list[int] = []
    forms: list[Polynomial] = []
    for number, eclass in enumerate(snapshot.classes[: max(one, other) + 1]):
        nodes = [n for n in eclass.nodes if not n.is_foreign and max(n.children) < number]
        known = [form for node in nodes if (form := _form(node, eclass, leaders, forms))]
        known += _number(eclass)
        keys = [*map(_key, known), _key(poly.atom(number))]
        keys += [(n.op, n.attrs, *(leaders[child] for child in n.children)) for n in nodes]
        leader = min(first_with.setdefault((eclass.type, key), number) for key in keys)
        leaders.append(leader)
        forms.append(forms[leader] if leader < number else [*known, poly.atom(number)][0])
    return leaders[one] == leaders[other]


def _form(
    node: ENode, eclass: EClass, leaders: list[int], forms: list[Polynomial]
) -> Polynomial | None:
    if node.op not in ARITHMETIC or eclass.type.dtype not in FLOATS:
        return None
    operands = [forms[child] for child in node.children]
    return poly.combined(node.op, operands, lambda: poly.atom(leaders[node.children[-1]]))


def _number(eclass: EClass) -> list[Polynomial]:
    constant = eclass.constant
    if constant is None or eclass.type.known_dtype not in FLOATS:
        return []
    value = uniform_value(constant) if 0 < eclass.type.size <= SMALL_ELEMENTS else None
    return [poly.number(value)] if value is not None and math.isfinite(value) else []


def _key(form: Polynomial) -> Hashable:
    return frozenset((monomial, f"{c:.5e}") for monomial, c in form.items())
