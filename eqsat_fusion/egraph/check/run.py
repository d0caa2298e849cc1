"""Runs the examples, and gives each rule its verdict."""

import logging
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from eqsat_fusion.egraph.check.draws import DRAWS, EXACT_DRAWS, draw
from eqsat_fusion.egraph.check.examples import Example, read_examples
from eqsat_fusion.egraph.check.generate import generated_examples, literals
from eqsat_fusion.egraph.check.values import Evaluation
from eqsat_fusion.egraph.language.clauses import EQUATIONS, Clause
from eqsat_fusion.egraph.language.rulebook import (
    EXAMPLES,
    EXPORT,
    OPTIONAL,
    TESTS,
    Rulebook,
    RuleFile,
    located,
    optional_files,
    read_book,
    rule_files,
)
from eqsat_fusion.egraph.language.sexpr import head, parse
from eqsat_fusion.egraph.runtime.saturate import Limits, Saturation, validate
from eqsat_fusion.errors import Error, unknown
from eqsat_fusion.files import PathLike, read_text

LIMITS = Limits(nodes=500, iterations=20, seconds=10.0)


@dataclass
class Verdict:
    name: str
    label: str
    where: str
    examples: int = 0  # that fired it
    faults: list[str] = field(default_factory=list)


def check_rules(paths: Iterable[PathLike] = ()) -> list[Verdict]:
    """Test the rules of these files or, if there are none, all that are shipped."""
    paths = list(paths)
    files = rule_files(paths or optional_files())
    book = read_book(files)
    validate(book)
    places = {located(path).resolve() for path in paths}
    named = {file.path for file in files if Path(file.path).resolve() in places}
    tested = [file for file in files if file.path in named or not paths]
    clauses = [clause for clause in book.clauses if not paths or clause.path in named]
    if not clauses:
        raise Error(f"{', '.join(map(str, paths))}: there is no rule to check")
    check = _Check(book, clauses)
    examples = [example for file in tested for example in _examples(file, book)]
    for clause in clauses:
        examples += generated_examples(clause) if paths else ()
    for example in examples:
        logging.getLogger("eqsat_fusion").info("checking %s", Path(example.where).stem)
        try:
            check.run(example)
        except Error:
            # A draft may be no program at all, such as a ReduceL2 of integers.
            if example.must_fire is not None:
                raise
    return check.finished()


def _examples(file: RuleFile, book: Rulebook) -> Iterator[Example]:
    sources = {file.path: file.text}
    if file.is_shipped and (beside := EXAMPLES / f"{file.name}.egg").exists():
        sources[str(beside)] = read_text(beside)
    for path, text in sources.items():
        for form in parse(text, path):
            if head(form) in TESTS:
                example, *variants = read_examples(form, path)
                if example.rule not in book.labels:
                    raise Error(f"{example.where}: {unknown('rule', example.rule, book.labels)}")
                yield from (example, *variants)


class _Check:
    def __init__(self, book: Rulebook, clauses: list[Clause]) -> None:
        self._book, self._clauses = book, clauses
        self._verdicts = {c.name: Verdict(c.name, c.label, c.where) for c in clauses[::-1]}
        self._with_effects = {clause.name for clause in book.clauses if clause.effects}
        self._fusions = self._verdicts.keys() - {c.name for c in clauses if c.ruleset == EQUATIONS}
        self._fired: set[Clause] = set()
        self._refusals: dict[Clause, str] = {}
        self._false: set[str] = set()

    def run(self, example: Example) -> None:
        if example.rule in self._false and example.must_fire is None:
            return
        # What is optional, for an export or known to be false stays out of others' examples.
        home = next(clause.path for clause in self._book.clauses if clause.name == example.rule)
        clauses = [
            clause
            for clause in self._book.clauses
            if clause.name == example.rule
            or (
                clause.name not in self._false
                and clause.label != "approximate"
                and (clause.path == home or Path(clause.path).parent not in (OPTIONAL, EXPORT))
            )
        ]
        fired = self._saturated(example, clauses, is_exact=False)
        if any(clause.label == "exact" and clause.ruleset == EQUATIONS for clause in fired):
            exact = [clause for clause in clauses if clause.label == "exact"]
            fired |= self._saturated(example, exact, is_exact=True)
        self._fired |= fired
        names = {c.name for c in fired if c.effects or c.name not in self._with_effects}
        for name in names & self._verdicts.keys():
            self._verdicts[name].examples += 1
        if example.must_fire not in (None, example.rule in names):
            what = "does not fire in the example" if example.must_fire else "fires in the near miss"
            self._fault(example.rule, f"it {what} at {example.where}")

    def _saturated(self, example: Example, clauses: list[Clause], is_exact: bool) -> set[Clause]:
        book = Rulebook(self._book.declarations, tuple(clauses))
        fusion = not is_exact and (example.must_fire is not None or example.rule in self._fusions)
        saturation = Saturation(book, LIMITS, time.monotonic() + LIMITS.seconds, fusion)
        saturation.run(example.graph)
        self._refusals |= {clause: why for (clause, *_), why in saturation.dropped.items()}
        numbers = [n for clause, *_ in saturation.equalities for n in literals(clause)]
        kinds = EXACT_DRAWS if is_exact else [kind for kind in DRAWS if kind != "extreme"]
        for kind in kinds if saturation.equalities else ():
            inputs = draw(example.graph, kind, numbers)
            values = Evaluation(saturation.equalities[0][1], inputs, kind, is_exact)
            for clause, _, old, new in saturation.equalities:
                if (found := values.counter_example(clause, old, new)) is not None:
                    # Later equalities may rest on this one, and are not to blame.
                    blamed = clause.name if clause.name in self._verdicts else example.rule
                    if blamed not in self._false:
                        self._false.add(blamed)
                        self._fault(blamed, f"the rule at {clause.where} is false:\n{found}")
                    break
        return set(saturation.fired)

    def _fault(self, name: str, text: str) -> None:
        if name in self._verdicts:
            self._verdicts[name].faults.append(text)

    def finished(self) -> list[Verdict]:
        for clause in self._clauses:
            if clause not in self._fired:
                refusal = self._refusals.get(clause)
                why = f"; it matched, but {refusal}" if refusal else ""
                advice = f'add (example "{clause.name}" …) to the file'
                self._fault(
                    clause.name, f"no example fires the rule at {clause.where}{why}; {advice}"
                )
        return [self._verdicts[name] for name in dict.fromkeys(c.name for c in self._clauses)]
