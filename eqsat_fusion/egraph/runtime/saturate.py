"""The saturation loop: egglog matches, Python builds the right-hand sides, until nothing is new."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from eqsat_fusion.egraph.dialect.encode import Encoder, add_graph
from eqsat_fusion.egraph.dialect.schema import TENSOR
from eqsat_fusion.egraph.language.clauses import EQUATIONS, FACTS, Clause, Effect, Output
from eqsat_fusion.egraph.language.rulebook import LABELS, Rulebook, read_book, rule_files, select
from eqsat_fusion.egraph.runtime.apply import apply_match
from eqsat_fusion.egraph.runtime.decode import snapshot_of
from eqsat_fusion.egraph.runtime.engine import FEED, Database, engine_for
from eqsat_fusion.egraph.runtime.fuse import add_fusion_facts
from eqsat_fusion.egraph.runtime.laws import LawRunner
from eqsat_fusion.egraph.snapshot import Iteration, Snapshot
from eqsat_fusion.egraph.store.terms import Refused, Terms
from eqsat_fusion.errors import Error
from eqsat_fusion.files import PathLike
from eqsat_fusion.ir.graph import Graph
from eqsat_fusion.ir.ops import OPS
from eqsat_fusion.ir.tensor import Tensor

FACTS_A_NODE = 200  # rows of all tables that the limit on e-nodes allows for each

# How terms and their unions get in, and how the unions that congruence adds get out.
_PLUMBING = f"""
(relation feed-term (i64)) (relation feed-union (i64 i64)) (relation congruent (i64 i64))
(rule ((feed-term i)) ((set (term-id (term i)) i)) :ruleset {FEED})
(rule ((feed-union i j)) ((union (term i) (term j))) :ruleset {FEED})
(ruleset congruence-rules)
(rule ((= j (term-id (term i))) (!= i j)) ((congruent i j)) :ruleset congruence-rules)
"""
_CONGRUENT = Output("congruent", ("i64", "i64"))
_Match = tuple[Clause, Effect, list]


@dataclass(frozen=True)
class Limits:
    """Saturation stops at the first of these that it reaches, with what it has found."""

    nodes: int | None = None  # e-nodes; by default 2,000 and 20 for each op of the graph
    iterations: int = 60
    seconds: float = 30.0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            is_number = isinstance(value, int | float) and not math.isnan(value)
            if not (is_number and value >= 0) and (name, value) != ("nodes", None):
                raise Error(f"the limit on {name} is {value!r}; give a number, 0 or more")


def saturate_graph(
    graph: Graph,
    *,
    math: str = "reassociate",
    rules: Iterable[PathLike] = (),
    without: Iterable[str] = (),
    limits: Limits = Limits(),
    fusion: bool = True,
    is_question: bool = False,
) -> Snapshot:
    """Every form of the graph that the rules find and, with `fusion`, what may share a kernel.

    If it `is_question`, the aim is to find its outputs equal, and not to make them cheap.
    """
    files = rule_files(rules)
    book = read_book(files)
    if not all(file.is_shipped for file in files):
        validate(book)
    deadline = time.monotonic() + limits.seconds
    book = select(book, math, without)
    saturation = Saturation(book.before_export(), limits, deadline, fusion)
    snapshot = saturation.run(graph, is_question)
    snapshot.book = book
    snapshot.users_rules = tuple(clause.name for clause in book.clauses if not clause.is_shipped)
    for clause, count in saturation.fired.items():
        snapshot.matches[clause.name] += count
    for (clause, *_), reason in saturation.dropped.items():
        snapshot.drops.setdefault(clause.name, Counter())[reason] += 1
    return snapshot


def saturate_for_export(snapshot: Snapshot, files: Iterable[str]) -> Snapshot:
    """A copy with the forms that these files of rules/export add, unless they were left out."""
    book, limits = snapshot.book.for_export(files), Limits()
    if not any(clause.effects for clause in book.clauses):
        return snapshot
    return Saturation(book, limits, time.monotonic() + limits.seconds, False).resume(snapshot)


def validate(book: Rulebook) -> None:
    """Have egglog check the user's files, including rules that this graph would never load."""
    with engine_for(book) as engine:
        for name in book.declarations:
            engine.declare(name)
        for clause in book.clauses:
            if not clause.is_shipped:
                engine.load(clause)


class Saturation:
    """One run, over a graph and the bodies in it."""

    def __init__(self, book: Rulebook, limits: Limits, deadline: float, fusion: bool) -> None:
        self.book, self.limits, self.deadline, self.fusion = book, limits, deadline, fusion
        self.fired: Counter[Clause] = Counter()
        self.dropped: dict[tuple[Clause, Terms, tuple], str] = {}  # why, for each match
        self.equalities: list[tuple[Clause, Terms, int, int]] = []  # the old term, and the new

    def run(self, graph: Graph, is_question: bool = False) -> Snapshot:
        terms = Terms()
        term_of = add_graph(terms, graph)
        has_laws = any(e.action == "by-law" for c in self.book.clauses for e in c.effects)
        laws = LawRunner(graph, terms, term_of, is_question) if has_laws else None
        snapshot = self._saturated(graph, terms, term_of, laws)
        for node in snapshot.nodes:
            node.bodies = tuple(map(self.run, node.source.bodies)) if node.source else ()
        if self.fusion:
            self.fired += add_fusion_facts(snapshot, self.book)
        return snapshot

    def resume(self, earlier: Snapshot) -> Snapshot:
        snapshot = self._saturated(earlier.graph, earlier.terms.copy(), earlier.term_of)
        bodies = {node.source: node.bodies for node in earlier.nodes if node.bodies}
        for node in snapshot.nodes if bodies else ():
            node.bodies = tuple(map(self.resume, bodies.get(node.source, ())))
        return snapshot

    def _saturated(
        self, graph: Graph, terms: Terms, term_of: dict[Tensor, int], laws: LawRunner | None = None
    ) -> Snapshot:
        with engine_for(self.book) as engine:
            rounds = _Rounds(self, terms, engine, laws)
            stop_reason = rounds.run()
        snapshot = Snapshot(graph, [], {}, stop_reason, rounds.iterations, self.book.labels)
        snapshot_of(terms, term_of, snapshot)
        return snapshot


def _looseness(clause: Clause) -> int:
    return LABELS.index(clause.label)


class _Rounds:
    def __init__(
        self, saturation: Saturation, terms: Terms, engine: Database, laws: LawRunner | None
    ) -> None:
        self.iterations: list[Iteration] = []
        self._saturation, self._terms, self._engine = saturation, terms, engine
        self._wanted = {name for clause in engine.book.clauses for name in clause.reads}
        # Congruence needs every op. A resumed run has had that, and sends what its rules read.
        self._encoder = Encoder(terms, self._wanted if terms.iteration else {*self._wanted, *OPS})
        self._terms_sent, self._unions_sent = 1, 0
        given = saturation.limits.nodes
        ops = sum(term.op is not None for term in terms.terms)
        self._node_limit = 2000 + 20 * ops if given is None else given
        self._laws, self._is_settled = laws, False
        self._unfound: list[_Match] = []
        engine.run(_PLUMBING)

    def run(self) -> str:
        self._send()
        while len(self.iterations) < self._saturation.limits.iterations:
            self._terms.iteration += 1
            while (limit := self._limit_reached()) is None and self._engine.step(FACTS):
                pass
            if limit is not None:
                return limit
            self._engine.step(EQUATIONS)
            self._apply()
            changed = self._send() or self._settle()
            self._record()
            if not changed:
                return self._limit_reached() or "saturated"
        return "iteration_limit"

    def _limit_reached(self) -> str | None:
        if time.monotonic() >= self._saturation.deadline:
            return "time_limit"
        sizes, most = self._engine.sizes(), self._node_limit
        nodes = sum(size for name, size in sizes.items() if name in OPS)
        is_over = nodes > most or sum(sizes.values()) > most * FACTS_A_NODE
        return "node_limit" if is_over else None

    def _send(self) -> bool:
        """Tell egglog of the new terms and unions. Whether there were any."""
        terms, engine = self._terms, self._engine
        numbers = range(self._terms_sent, len(terms))
        unions = terms.unions[self._unions_sent :]
        self._terms_sent, self._unions_sent = len(terms), len(terms.unions)
        engine.insert("feed-term", [(number,) for number in numbers])
        engine.insert("feed-union", unions)
        for name, rows in self._encoder.rows(numbers).items():
            engine.feed(name, rows)
        for name, ops in self._laws.facts() if self._laws else ():
            engine.feed(name, ops if name in self._wanted else ())
        engine.absorb()
        return bool(numbers or unions)

    def _settle(self) -> bool:
        """At the first fixed point, start the rules that wait for it. Whether that is now."""
        terms, engine = self._terms, self._engine
        if self._is_settled or self._wanted.isdisjoint(("settled", "unexplained")):
            return False
        self._is_settled = True
        leaders = [
            term
            for term in range(len(terms))
            if terms.find(term) == term and terms[term].type.is_regular
        ]
        explained = set(map(terms.find, terms.explained))
        engine.feed("settled", [(term,) for term in leaders])
        engine.feed("unexplained", [(term,) for term in leaders if term not in explained])
        engine.absorb()
        return True

    def _apply(self) -> None:
        terms, engine, saturation = self._terms, self._engine, self._saturation
        has_merged = engine.run("(run congruence-rules 1)")[0].report.updated
        read = engine.reader()
        pairs = read(_CONGRUENT) if has_merged else []
        terms.join_congruent(t for a, b in pairs if terms.find(a) != terms.find(b) for t in (a, b))
        self._unions_sent = len(terms.unions)
        # A `wherever` comes last, to see this round's unions. If it finds nothing it is kept,
        # because it looks beyond its premises.
        unions: list[_Match] = []
        searches, self._unfound = self._unfound, []
        laws: list[_Match] = []
        by_action = {"union": unions, "wherever": searches, "by-law": laws}
        for clause in engine.loaded:
            for effect in (
                clause.effects if clause.effects and engine.matches.pop(clause, 0) else ()
            ):
                by_action[effect.action].extend(
                    (clause, effect, self._decoded(row, effect.output))
                    for row in read(effect.output)
                )
        self._apply_laws(laws)
        most_terms = len(terms) + self._node_limit
        done = set()
        for clause, effect, row in unions + searches:
            sorts = effect.output.sorts
            row = [terms.find(c) if s == TENSOR else c for c, s in zip(row, sorts, strict=True)]
            if (effect.output.table, *row) in done:
                continue
            done.add((effect.output.table, *row))
            started = time.monotonic()
            if len(terms) > most_terms or started >= saturation.deadline:
                break
            match = (clause, terms, tuple(row))
            try:
                pairs = apply_match(terms, clause, effect, row)
            except Refused as refusal:
                saturation.dropped[match] = str(refusal)
                if effect.action == "wherever":
                    self._unfound.append((clause, effect, row))
            else:
                engine.matches[clause] += 1
                saturation.dropped.pop(match, None)
                saturation.equalities += [(clause, terms, *pair) for pair in pairs]
            engine.seconds[clause] += time.monotonic() - started

    def _apply_laws(self, matches: list[_Match]) -> None:
        """Before the other rules, which then see the new forms in the same round as the old."""
        terms, engine, saturation = self._terms, self._engine, self._saturation
        if self._laws is None:
            return
        started = time.monotonic()
        given = (
            (clause, row[effect.templates[0]], terms.find(row[effect.templates[1]]))
            for clause, effect, row in matches
        )
        for clauses, old, new in self._laws.apply(given, saturation.deadline):
            engine.matches.update(clauses)
            # One rule answers for the equality, and that is one of the loosest promise.
            saturation.equalities.append((max(clauses, key=_looseness), terms, old, new))
        loaded = self._laws.clauses.values()
        for clause in loaded:
            engine.seconds[clause] += (time.monotonic() - started) / len(loaded)

    def _decoded(self, row: tuple, output: Output) -> list:
        dim = self._encoder.codec.dim
        return [
            tuple(map(dim, cell)) if sort == "Ints" else cell
            for cell, sort in zip(row, output.sorts, strict=True)
        ]

    def _record(self) -> None:
        engine = self._engine
        matches: Counter[str] = Counter()
        seconds: dict[str, float] = defaultdict(float)
        for clause, count in engine.matches.items():
            matches[clause.name] += count
        for clause, spent in engine.seconds.items():
            seconds[clause.name] += spent
        self._saturation.fired += engine.matches
        engine.matches.clear()
        engine.seconds.clear()
        sizes = engine.sizes()
        nodes = sum(size for name, size in sizes.items() if name in OPS)
        self.iterations.append(
            Iteration(nodes, sizes["term-id"] - 1, dict(+matches), dict(seconds))
        )
