"""Every term that saturation has made, with what egglog cannot know: its type and its data.

A term is a number. Matching and congruence are egglog's; this side types each new term from the
op table, folds constants, and records which rule made two terms equal.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import ml_dtypes
import numpy as np

from eqsat_fusion.egraph.store.folding import SMALL_ELEMENTS, folded, is_faithful, uniform_value
from eqsat_fusion.egraph.store.reasons import Pair, Reason, Reasons, Rules, Step
from eqsat_fusion.errors import Error
from eqsat_fusion.ir.constants import Constant
from eqsat_fusion.ir.evaluate import keeps_packed
from eqsat_fusion.ir.graph import Node
from eqsat_fusion.ir.ops import OPS, Kind
from eqsat_fusion.ir.tensor import Tensor
from eqsat_fusion.ir.types import FLOATS, Attrs, TensorType

# A foreign node sits alone in a class with no type. Each of its outputs is an e-node of this op,
# with that class as its child and the attribute `index`.
OUTPUT = "Output"
ABSENT = 0  # the term of an operand that is left out
NO_ATTRS = Attrs()
NO_TYPE = TensorType(None, None)


class Refused(Exception):
    """A match whose right-hand side has no type, another type, or constants that overflow."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Refused(reason)


@cache
def tolerance(dtype: np.dtype) -> float:
    """How far, relatively, a constant may lie from the one that a rule names."""
    return max(1e-5, float(ml_dtypes.finfo(dtype).eps)) if dtype in FLOATS else 0.0


@dataclass(slots=True, eq=False)
class Term:
    type: TensorType
    op: str | None = None  # a graph input and a constant have none
    attrs: Attrs = NO_ATTRS
    children: tuple[int, ...] = ()
    constant: Constant | None = None
    value: float | None = None  # of a constant whose elements are all the same
    reshaped_from: int = ABSENT  # of a constant, so that reshaping it back gives the same term
    input: Tensor | None = None
    source: Node | None = None
    rules: Rules = ()
    born: int = 0

    @property
    def kind(self) -> Kind | None:
        """None unless it applies an op of the table."""
        is_foreign = self.source is not None and self.source.foreign is not None
        return OPS[self.op].kind if self.op in OPS and not is_foreign else None


class Terms:
    def __init__(self) -> None:
        self.terms = [Term(NO_TYPE)]
        self.unions: list[tuple[int, int]] = []
        self.reasons = Reasons()
        self.iteration = 0
        self.rules: Rules = ()  # what the terms now being made rely on
        self._premises: list[Pair] = []  # the equalities behind that
        self.outputs: set[int] = set()
        self.explained: set[int] = set()  # inside a formula that a `wherever` has found
        self.recognised: set[int] = set()  # what a `wherever` has put in the place of one
        self.siblings: dict[int, Any] = {}  # the products that were chosen to merge, by operand
        self.law_rules: set[str] = set()  # the names of the rules that use `by-law`
        self._leader = [ABSENT]
        self._members: dict[int, list[int]] = {ABSENT: [ABSENT]}
        self._users: dict[int, list[int]] = {ABSENT: []}
        self._known: dict[Any, int] = {}
        self._keys: list[Any] = [None]

    def __getitem__(self, term: int) -> Term:
        return self.terms[term]

    def __len__(self) -> int:
        return len(self.terms)

    def copy(self) -> Terms:
        """A store to which terms and unions can be added without changing this one."""
        other = copy.copy(self)
        vars(other).update({name: copy.copy(value) for name, value in vars(self).items()})
        other._members = {term: [*members] for term, members in self._members.items()}
        other._users = {term: [*users] for term, users in self._users.items()}
        other.reasons = Reasons()
        return other

    def find(self, term: int) -> int:
        """The oldest term of the class."""
        leader = self._leader
        while leader[term] != term:
            leader[term] = leader[leader[term]]
            term = leader[term]
        return term

    def members(self, term: int) -> list[int]:
        return self._members[self.find(term)]

    def nodes(self, term: int, *ops: str) -> Iterator[Term]:
        """The class's applications of these ops."""
        return self.nodes_where(term, lambda node: node.op in ops)

    def nodes_where(self, term: int, is_wanted: Callable[[Term], bool]) -> Iterator[Term]:
        """The class's nodes that pass a test. What is made next relies on those it yields."""
        for member in self.members(term):
            if is_wanted(self.terms[member]):
                self.rely_on(member)
                yield self.terms[member]

    def oldest(self, term: int, *ops: str) -> Term | None:
        """The class's application of these ops to the oldest operand, if that is older than it."""
        nodes = [n for n in self.nodes(term, *ops) if self.find(n.children[0]) < self.find(term)]
        return min(nodes, key=lambda node: self.find(node.children[0]), default=None)

    def start(self, *rules: str) -> None:
        """What is made from now on is by these rules."""
        self.rules, self._premises = rules, []

    def rely_on(self, member: int) -> None:
        """Note the rules that made a term, or put it and its operands in their classes."""
        term = self.terms[member]
        rules = [*term.rules]
        for each in (member, *term.children):
            if each != (leader := self.find(each)):
                rules += self.reasons.between(each, leader)
                self._premises.append((leader, each) if each == member else (each, leader))
        if rules:
            self.rules = (*dict.fromkeys(r for r in rules if r not in self.rules), *self.rules)

    def users(self, term: int) -> list[int]:
        return self._users[self.find(term)]

    def shape(self, term: int) -> Any:
        require(self.terms[term].type.is_regular, "an operand is absent, or has no known type")
        return self.terms[term].type.shape

    def is_constant(self, term: int) -> bool:
        return self.terms[self.find(term)].constant is not None

    def is_shared(self, term: int) -> bool:
        """Whether the input graph has more than one use for the class."""
        own = self.find(term)
        uses = set() if self.outputs.isdisjoint(self._members[own]) else {ABSENT}
        for user in self._users[own]:
            if self.terms[user].source is not None and self.find(user) != own:
                uses.add(self.find(user))
                if len(uses) > 1:
                    return True
        return False

    def append(self, term: Term, key: Any = None) -> int:
        number = len(self.terms)
        term.rules, term.born = self.rules, self.iteration
        self.terms.append(term)
        self._leader.append(number)
        self._members[number], self._users[number] = [number], []
        self._keys.append(key)
        if key is not None:
            self._known[key] = number
        for child in term.children:
            self.users(child).append(number)
        return number

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Forget the terms that the block makes, if it is refused. Its union must come last."""
        length = len(self.terms)
        try:
            yield
        except Refused:
            for number in reversed(range(length, len(self.terms))):
                for child in self.terms.pop().children:
                    self.users(child).pop()
                self._leader.pop()
                self._known.pop(self._keys.pop(), None)
                del self._members[number], self._users[number]
            raise

    def constant(self, constant: Constant, key: Any = None, read: int = SMALL_ELEMENTS) -> int:
        """`read` is the largest size at which to see whether all its elements are the same."""
        is_plain = constant.type.is_regular and not constant.absence
        if is_plain and constant.type.size <= SMALL_ELEMENTS:
            key = (constant.type, constant.value().tobytes())
        key = key or constant
        if key in self._known:
            return self._known[key]
        value = uniform_value(constant) if is_plain and 0 < constant.type.size <= read else None
        return self.append(Term(constant.type, constant=constant, value=value), key)

    def scalar(self, value: float, dtype: np.dtype) -> int:
        with np.errstate(all="ignore"):
            array = np.array(value).astype(dtype)
        held = float(array)
        if held != value and not (dtype in FLOATS and abs(held - value) <= abs(value) / 128):
            raise Refused(f"{dtype} cannot hold {value}")
        return self.constant(Constant.of(array))

    def filled(self, value: float, wanted: TensorType) -> int:
        require(wanted.is_static, "a constant needs a fixed size")
        array = np.full(wanted.sizes, value).astype(wanted.dtype)
        return self.constant(Constant.of(array), key=(repr(value), wanted))

    def apply(self, op: str, *operands: int, **attrs: Any) -> int:
        return self.add(op, OPS[op].attrs(attrs), operands)

    def add(
        self, op: str, attrs: Attrs, operands: Sequence[int], source: Node | None = None
    ) -> int:
        """An op of the table, or the constant that it gives."""
        children = tuple(map(self.find, operands))
        while children and children[-1] == ABSENT:
            children = children[:-1]
        key = (op, attrs, children)
        if key in self._known:
            return self._known[key]
        inputs = [self.terms[child] for child in children]
        result = source.output.type if source else _inferred(op, attrs, *[t.type for t in inputs])
        # By name, here and below: only a Reshape is fixed by its two types alone.
        if op == "Reshape" and source is None and result == inputs[0].type:
            return children[0]
        constants = [term.constant for term in inputs if term.constant is not None]
        if len(constants) == len(inputs) and not keeps_packed(op, constants):
            if op == "Reshape" and (before := inputs[0].reshaped_from):
                return self.add(op, attrs, [before])
            constant = folded(op, attrs, constants, result)
            if source is None and (constant is None or not is_faithful(constant)):
                raise Refused(f"folding {op} would overflow, or enlarge the weights")
            if constant is not None:
                number = self.constant(constant, key)
                if op == "Reshape" and number > children[0]:
                    self.terms[number].reshaped_from = children[0]
                return number
        given = tuple(operands) if source else children
        return self.append(Term(result, op, attrs, given, source=source), key)

    def union(self, a: int, b: int, steps: Sequence[Step] = ()) -> None:
        """By the rules that were started, and those that they have relied on since."""
        self._join(Reason((a, b), self.rules, tuple(self._premises), tuple(steps)))

    def _join(self, reason: Reason) -> None:
        a, b = reason.sides
        if self.terms[a].type != self.terms[b].type:
            raise Refused(f"one side is {self.terms[a].type} and the other {self.terms[b].type}")
        old, new = sorted((self.find(a), self.find(b)))
        if old != new:
            self.unions.append((a, b))
            self.reasons.join(reason)
            self._leader[new] = old
            self._members[old] += self._members.pop(new)
            self._users[old] += self._users.pop(new)

    def join_congruent(self, classes: Iterable[int]) -> None:
        """Join those of the classes that hold one op on equal operands, for the operands' sake."""
        members = sorted(m for leader in set(map(self.find, classes)) for m in self.members(leader))
        count = None
        while count != len(self.unions):
            count = len(self.unions)
            first_with: dict[Any, int] = {}
            for member in members:
                term = self.terms[member]
                key = (term.op, term.attrs, *map(self.find, term.children))
                first = first_with.setdefault(key, member) if term.op else member
                if self.find(first) != self.find(member):
                    pairs = zip(self.terms[first].children, term.children, strict=True)
                    rules = (rule for pair in pairs for rule in self.reasons.between(*pair))
                    given = tuple(dict.fromkeys(rules))
                    self._join(Reason((first, member), given, is_congruence=True))


@lru_cache(maxsize=4096)  # a model's layers repeat
def _inferred(op: str, attrs: Attrs, *types: TensorType) -> TensorType:
    if not all(each.is_regular for each in types):
        raise Refused(f"an operand of {op} is absent, or has no known type")
    try:
        return OPS[op].result_type(attrs, types)
    except Error as error:
        raise Refused(f"{op}: {error}") from None
