"""Finds rule files, reads them, and selects the rules of one run."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from eqsat_fusion.egraph.dialect import schema
from eqsat_fusion.egraph.functions import FUNCTIONS
from eqsat_fusion.egraph.language.clauses import Clause, Tables, signature, translate
from eqsat_fusion.egraph.language.mistakes import ARITIES, check_form
from eqsat_fusion.egraph.language.sexpr import Expr, SExpr, calls, head, is_number, parse
from eqsat_fusion.egraph.language.shorthands import RULES, renamed, written_out
from eqsat_fusion.errors import Error, unknown
from eqsat_fusion.files import PathLike, read_text

LABELS = ("exact", "reassociate", "approximate")
_PACKAGE = Path(__file__).resolve().parents[2]
# Inside the package when it is installed, and beside it in a checkout.
SHIPPED = _PACKAGE / "rules" if (_PACKAGE / "rules").is_dir() else _PACKAGE.parent / "rules"
OPTIONAL = SHIPPED / "optional"
EXPORT = SHIPPED / "export"  # rules that run only for an export, after the others
EXAMPLES = SHIPPED / "examples"

_DECLARING = ("relation", "function", "constructor", "sort", "datatype")
TESTS = ("example", "near-miss")


class Declaration(NamedTuple):
    form: SExpr
    where: str
    names: tuple[str, ...]
    needs: tuple[str, ...]  # the words in it, among them any sorts that must come first

    @property
    def columns(self) -> list[Expr]:
        """A relation's sorts."""
        is_relation = self.form[0] == "relation" and len(self.form) > 2
        return list(self.form[2]) if is_relation else []


class RuleFile(NamedTuple):
    path: str
    text: str
    is_shipped: bool

    @property
    def name(self) -> str:
        return Path(self.path).stem


@dataclass(frozen=True)
class Rulebook:
    declarations: dict[str, Declaration]
    clauses: tuple[Clause, ...]

    @property
    def labels(self) -> dict[str, str]:
        return {clause.name: clause.label for clause in self.clauses}

    def before_export(self) -> Rulebook:
        kept = (
            clause for clause in self.clauses if not clause.path.startswith(f"{EXPORT}{os.sep}")
        )
        return Rulebook(self.declarations, tuple(kept))

    def for_export(self, files: Iterable[str]) -> Rulebook:
        """The rules of these files of rules/export, and those that derive the facts they read."""
        paths = {str(EXPORT / f"{name}.egg") for name in files}
        kept = [clause for clause in self.clauses if clause.path in paths]
        for reader in kept:
            kept += [c for c in self.clauses if c.writes & reader.reads and c not in kept]
        return Rulebook(self.declarations, tuple(kept))


def _default_files() -> list[Path]:
    return [*sorted(SHIPPED.glob("*.egg")), *sorted(EXPORT.glob("*.egg"))]


def optional_files() -> dict[str, Path]:
    return {path.stem: path for path in sorted(OPTIONAL.glob("*.egg"))}


def located(rule: PathLike) -> Path:
    """A rule file, given by its path or as the name of a shipped one."""
    name = os.fspath(rule)
    if os.path.isfile(name):
        return Path(name)
    shipped = {path.stem: path for path in _default_files()} | optional_files()
    if name.removesuffix(".egg") in shipped:
        return shipped[name.removesuffix(".egg")]
    if not os.path.exists(name) and not Path(name).suffix:
        raise Error(f"{unknown('rule file', name, optional_files())}, or the path of an .egg file")
    return Path(name)


def rule_files(rules: Iterable[PathLike] = ()) -> tuple[RuleFile, ...]:
    """The default files, then those that are named."""
    paths = {path: path for path in _default_files()}
    for path in map(located, as_list(rules)):
        paths.setdefault(path.resolve(), path)
    return tuple(
        RuleFile(str(path), read_text(path), SHIPPED in real.parents)
        for real, path in paths.items()
    )


def as_list(names: Iterable[PathLike] | PathLike) -> list[PathLike]:
    listed = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    for name in listed:
        if not isinstance(name, str | os.PathLike):
            raise Error(f"{name!r} names no rule and no rule file; give strings or paths")
    return listed


def select(book: Rulebook, math: str, without: Iterable[str]) -> Rulebook:
    """The rules that the level allows, less the rules and files that are named."""
    if math not in LABELS:
        raise unknown("math level", math, LABELS)
    left_out = {os.fspath(name) for name in as_list(without)}
    files = {path: Path(path) for path in {clause.path for clause in book.clauses}}
    names = {path: {file.stem, file.name, path} for path, file in files.items()}
    for name in sorted(left_out.difference(book.labels, *names.values())):
        choices = {*book.labels, *(file.stem for file in files.values())}
        raise unknown("rule or rule file", name, sorted(choices))
    allowed = LABELS[: LABELS.index(math) + 1]
    kept = (
        clause
        for clause in book.clauses
        if clause.label in allowed and left_out.isdisjoint((clause.name, *names[clause.path]))
    )
    return Rulebook(book.declarations, tuple(kept))


@lru_cache(maxsize=8)
def read_book(files: tuple[RuleFile, ...]) -> Rulebook:
    parsed = ((file, form) for file in files for form in parse(file.text, file.path))
    forms = [(file, each) for file, form in parsed for each in written_out(form, file.path)]
    forms = _kept_apart(forms)
    declarations: dict[str, Declaration] = {}
    for file, form in forms:
        where = f"{file.path}:{form.line}"
        if head(form) in _DECLARING:
            _declare(form, where, declarations)
        elif head(form) not in (*RULES, *TESTS):
            legal = (*RULES, "group", *_DECLARING, *TESTS)
            raise Error(f"{where}: {unknown('form', head(form), legal)}")
    tables = {name: declaration.columns for name, declaration in declarations.items()}
    clauses: list[Clause] = []
    first: dict[str, Clause] = {}
    for file, form in forms:
        for clause in _clauses(file, form, tables) if head(form) in RULES else ():
            earlier = first.setdefault(clause.name, clause)
            if (earlier.path, earlier.label) != (clause.path, clause.label):
                raise Error(
                    f"{clause.where}: {clause.name!r} already names a rule at {earlier.where}; "
                    "rules may share a name only within one file and one label"
                )
            clauses.append(clause)
    return Rulebook(declarations, tuple(clauses))


def _own_names(form: SExpr) -> list[str]:
    """What a form declares, or its rule's name with the quotes."""
    if head(form) in _DECLARING:
        names = [*form[1:2], *(map(head, form[2:]) if form[0] == "datatype" else ())]
    else:
        names = [name for key, name in itertools.pairwise(form) if key == ":name"]
    return [name for name in names if isinstance(name, str)]


def _kept_apart(forms: list[tuple[RuleFile, SExpr]]) -> list[tuple[RuleFile, SExpr]]:
    """A user's name hides a shipped one, so that a stored file still opens beside later rules."""
    shipped, users = (
        {name for file, form in forms if file.is_shipped == side for name in _own_names(form)}
        for side in (True, False)
    )
    taken = users & (shipped | FUNCTIONS.keys())
    rules = {name: f'{name[:-1]} (shipped)"' for name in taken if name.startswith('"')}
    tables = {name: f"your-{name}" for name in taken - rules.keys()}
    return [(file, renamed(form, rules if file.is_shipped else tables)) for file, form in forms]


def _declare(form: SExpr, where: str, declarations: dict[str, Declaration]) -> None:
    if len(form) < 2 or not isinstance(form[1], str):
        raise Error(f"{where}: this {form[0]} has no name; give one")
    variants = [head(item) or "" for item in form[2:]] if form[0] == "datatype" else []
    words = [word for call in calls(form) for word in call if isinstance(word, str)]
    declaration = Declaration(form, where, (form[1], *variants), tuple(words))
    for name in declaration.names:
        if name in declarations or schema.table(name) or signature(name) or name in ARITIES:
            raise Error(f"{where}: the name {name!r} is taken; choose another")
        declarations[name] = declaration


def _clauses(file: RuleFile, form: SExpr, tables: Tables) -> list[Clause]:
    where = f"{file.path}:{form.line}"
    keys, values = form[3::2], form[4::2]
    legal = (":name", ":ruleset", ":error", *[":when"] * (form[0] != "rule"))
    if len(form) < 3 or len(keys) != len(values) or any(key not in legal for key in keys):
        parts = "(premises…) (actions…)" if form[0] == "rule" else "left right [:when (premises…)]"
        raise Error(f'{where}: expected ({form[0]} {parts} :name "a-name" :ruleset a-label)')
    options = dict(zip(keys, values, strict=True))
    name, label = options.get(":name"), options.get(":ruleset")
    if not isinstance(name, str) or len(name) < 3 or not name.startswith('"'):
        raise Error(f'{where}: this rule has no name; add :name "a-name"')
    if label not in LABELS:
        raise Error(f"{where}: rule {name} needs a label; add :ruleset with {' or '.join(LABELS)}")
    bound = options.get(":error", "0")
    if not is_number(bound) or (label == "approximate") != (float(bound) > 0):
        raise Error(f"{where}: an approximate rule, and no other, states a bound: :error 0.001")
    if form[0] == "rule":
        parts_of_each = [(form[1], form[2])]
    else:
        sides = [form[1:3], form[2:0:-1]][: 1 + (form[0] == "birewrite")]
        guards = options.get(":when", [])
        parts_of_each = [
            (
                [["=", "matched-root", left], *guards] if isinstance(guards, list) else guards,
                [["union", "matched-root", right]],
            )
            for left, right in sides
        ]
    clauses = []
    for written in parts_of_each:
        check_form(written, set(tables), file.path, form.line)
        place = (file.path, form.line, file.is_shipped)
        clauses.append(Clause(name[1:-1], label, *place, float(bound), written))
        translate(clauses[-1], tables)
    return clauses
