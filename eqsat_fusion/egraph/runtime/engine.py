"""One egglog database: loads rules when they can first fire, feeds it rows, and reads it."""

import ctypes
import itertools
import os
import re
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from eqsat_fusion.egraph.dialect import schema
from eqsat_fusion.egraph.language.clauses import FACTS, Clause, Output
from eqsat_fusion.egraph.language.rulebook import Rulebook
from eqsat_fusion.egraph.language.sexpr import render
from eqsat_fusion.errors import Error

FEED = "feed-rules"
_RULE_TIME = re.compile(r'"(\d+)": \[(.*?)\]')
_DURATION = re.compile(r"search_and_apply_time: ([\d.]+)([nµm]?)s")
_UNITS = {"n": 1e-9, "µ": 1e-6, "m": 1e-3, "": 1.0}


@cache
def _egglog() -> tuple[Any, int]:
    """egglog's bindings, and the process that imported them. The import takes 0.2 s."""
    from egglog import bindings

    return bindings, os.getpid()


@cache
def _is_version_13() -> bool:
    """The last that Python 3.11 can install."""
    return version("egglog").startswith("13.")


class Database:
    def __init__(self, book: Rulebook, folder: Path) -> None:
        self.book = book
        self.loaded: list[Clause] = []
        self.matches: Counter[Clause] = Counter()
        self.seconds: dict[Clause, float] = defaultdict(float)
        bindings, importer = _egglog()
        self._egraph, self._failure = bindings.EGraph(), bindings.EggSmolError
        if importer != os.getpid() and _is_version_13():
            # Never free it: that waits for a thread which a forked child does not inherit.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._egraph))
        # A new file each time: some file systems flush one that is overwritten.
        self._files = (folder / f"{number}.tsv" for number in itertools.count())
        self._waiting = list(book.clauses)
        self._filled = {"Absent"}
        self._declared: set[str] = set()
        self._fed: set[str] = set()
        self._ints: dict[tuple[int, ...], int] = {}
        self._seen: dict[str, set[tuple[Any, ...]]] = defaultdict(set)
        self.run(f"{schema.PRELUDE} (ruleset {FEED}) (ruleset {FACTS})")
        self._rulesets = {FACTS}

    def close(self) -> None:
        """Free the database now: left to the collector, it could be freed in a fork, and hang."""
        del self._egraph

    def run(self, text: str, where: str = "a rule") -> list[Any]:
        try:
            return self._egraph.run_program(*self._egraph.parse_program(text))
        except self._failure as error:
            raise Error(f"{where}: {_plainly(error.context)}") from None

    def declare(self, name: str) -> None:
        if name in self._declared:
            return
        self._declared.add(name)
        if built_in := schema.table(name):
            self.run(built_in.declaration(name))
        elif declaration := self.book.declarations.get(name):
            self._declared.update(declaration.names)
            for needed in declaration.needs:
                self.declare(needed)
            self.run(render(declaration.form), declaration.where)

    def feed(self, name: str, rows: Sequence[Sequence[Any]]) -> None:
        """Add rows to a built-in table. An op's row begins with the term that it makes."""
        table = schema.table(name)
        assert table is not None
        sorts = (schema.TENSOR, *table.columns) if table.kind == "constructor" else table.columns
        if rows and name not in self._fed:
            self._fed.add(name)
            self._filled.add(name)
            self.declare(name)
            if not _is_plain(sorts):
                self.run(_feeder(name, table.kind, sorts))
        if {"Ints", "bool"} & set(sorts):
            rows = [[self._plain(*cell) for cell in zip(row, sorts, strict=True)] for row in rows]
        self.insert(name if _is_plain(sorts) else f"feed-{name}", rows)

    def insert(self, name: str, rows: Sequence[Sequence[Any]]) -> None:
        """Add rows of numbers and plain words, through a file: egglog parses text far slower."""
        if rows:
            line = "\t".join(["%s"] * len(rows[0])) + "\n"
            file = next(self._files)
            file.write_text("".join([line % tuple(row) for row in rows]))
            path = file.as_posix().replace("\\", "\\\\").replace('"', '\\"')
            self.run(f'(input {name} "{path}")')

    def _plain(self, value: Any, sort: str) -> Any:
        if sort != "Ints":
            return int(value) if sort == "bool" else value
        if value not in self._ints:
            self._ints[value] = len(self._ints)
            self.run(f"(set (ints-at {self._ints[value]}) (vec-of {' '.join(map(str, value))}))")
        return self._ints[value]

    def absorb(self) -> None:
        """Take in what was fed, and load each rule whose premises can now have rows."""
        self.run(f"(run {FEED} 1)")
        while ready := [clause for clause in self._waiting if clause.reads <= self._filled]:
            self._waiting = [clause for clause in self._waiting if clause not in ready]
            for clause in ready:
                self.load(clause)

    def load(self, clause: Clause) -> None:
        for name in sorted(clause.reads | clause.writes):
            self.declare(name)
        if clause.ruleset not in self._rulesets:
            self._rulesets.add(clause.ruleset)
            self.run(f"(ruleset {clause.ruleset})")
        self._filled |= clause.writes
        self.run(clause.text(str(len(self.loaded))), f"{clause.where}: rule {clause.name!r}")
        self.loaded.append(clause)

    def step(self, ruleset: str) -> bool:
        """Run each rule of the set once. Whether anything changed."""
        if ruleset not in self._rulesets:
            return False
        users = sorted({clause.path for clause in self.loaded if not clause.is_shipped})
        report = self.run(f"(run {ruleset} 1)", ", ".join(users) or "a rule")[0].report
        times = _rule_seconds(report)
        for key, count in report.num_matches_per_rule.items():
            clause = self.loaded[int(key)]
            self.seconds[clause] += times.get(key, 0.0)
            if count:
                self.matches[clause] += count
        return bool(report.updated)

    def sizes(self) -> dict[str, int]:
        return dict(self.run("(print-size)")[0].sizes)

    def reader(self) -> Callable[[Output], list[tuple[Any, ...]]]:
        """A function that gives a table's rows that were not read before, in a fixed order."""
        egraph = self._egraph
        tables = cache(lambda: egraph.freeze().functions)  # a copy of every table
        number = egraph.value_to_i64
        decoders: dict[str, Callable[[Any], Any]] = {
            "f64": egraph.value_to_f64,
            "String": egraph.value_to_string,
            "bool": egraph.value_to_bool,
            "Ints": lambda value: tuple(map(number, egraph.value_to_vec(value))),
        }

        def read(output: Output) -> list[tuple[Any, ...]]:
            seen = self._seen[output.table]
            rows = {tuple(row.inputs) for row in tables()[output.table].rows} - seen
            seen |= rows
            columns = zip(output.sorts, zip(*rows, strict=True), strict=False)
            decoded = [map(decoders.get(sort, number), column) for sort, column in columns]
            return sorted(zip(*decoded, strict=True))

        return read


@contextmanager
def engine_for(book: Rulebook) -> Iterator[Database]:
    with tempfile.TemporaryDirectory(prefix="eqsat-fusion-") as folder:
        engine = Database(book, Path(folder))
        try:
            yield engine
        finally:
            engine.close()


def _rule_seconds(report: Any) -> dict[str, float]:
    if not _is_version_13():
        times = report.search_and_apply_time_per_rule
        return {key: spent.total_seconds() for key, spent in times.items()}
    # Its numbers are cut to whole milliseconds, which few rules take. Its text is not.
    return {
        key: sum(float(number) * _UNITS[unit] for number, unit in _DURATION.findall(runs))
        for key, runs in _RULE_TIME.findall(str(report.iterations[0]))
    }


def _is_plain(sorts: Iterable[str]) -> bool:
    return set(sorts) <= {"i64", "f64", "String"}


def _feeder(name: str, kind: str, sorts: Sequence[str]) -> str:
    """A relation of plain values, and the rule that turns its rows into the table's."""
    cells = [f"c{place}" for place in range(len(sorts))]
    premises, values = [f"(feed-{name} {' '.join(cells)})"], []
    for cell, sort in zip(cells, sorts, strict=True):
        if sort in ("Ints", "bool"):
            premises.append(f"(= v{cell} ({sort.lower()}-at {cell}))")
            cell = f"v{cell}"
        values.append(f"(term {cell})" if sort == schema.TENSOR else cell)
    action = {
        "constructor": f"(union {values[0]} ({name} {' '.join(values[1:])}))",
        "function": f"(set ({name} {' '.join(values[:-1])}) {values[-1]})",
        "relation": f"({name} {' '.join(values)})",
    }[kind]
    columns = " ".join(sort if _is_plain([sort]) else "i64" for sort in sorts)
    return (
        f"(relation feed-{name} ({columns}))"
        f"(rule ({' '.join(premises)}) ({action}) :ruleset {FEED})"
    )


def _plainly(message: str) -> str:
    """egglog's message on one line, without its places in the text that was generated for it."""
    lines = [re.sub(r"^\s*In \d+:\d+-\d+: ", "at ", line) for line in message.splitlines()]
    text = "; ".join(dict.fromkeys(line.strip() for line in lines if line.strip()))
    return text if len(text) <= 400 else f"{text[:400]}…"
