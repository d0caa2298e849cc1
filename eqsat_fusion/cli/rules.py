"""`eqsat-fusion rules`: list the rewrite and fusion rules, or test them on numbers."""

import argparse
import dataclasses
import json
import textwrap
from pathlib import Path

from eqsat_fusion.cli.progress import showing_progress
from eqsat_fusion.egraph.check import check_rules
from eqsat_fusion.egraph.language.rulebook import OPTIONAL, optional_files, read_book, rule_files
from eqsat_fusion.egraph.runtime.saturate import validate


def register(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "list the rules with their labels, or test them on numbers"
    parser = subparsers.add_parser("rules", help=summary, description=summary)
    parser.add_argument("files", nargs="*", metavar="FILE", help="more .egg files")
    parser.add_argument(
        "--check",
        action="store_true",
        help="test the rules of each FILE, or the shipped ones; exit with 1 if one fails",
    )
    parser.add_argument("--json", action="store_true", help="print one object")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    return (_check if arguments.check else _list)(arguments.files, arguments.json)


def _list(files: list[str], as_json: bool) -> int:
    book = read_book(rule_files([*optional_files(), *files]))
    validate(book)
    rules: dict[str, dict] = {}
    for clause in book.clauses:
        path = Path(clause.path)
        rule = rules.setdefault(
            clause.name,
            {
                "name": clause.name,
                "label": clause.label,
                "file": path.name if clause.is_shipped else clause.path,
                "line": clause.line,
                "role": "facts",
                "default": clause.is_shipped and OPTIONAL not in path.parents,
                "error_bound": clause.error or None,
            },
        )
        for effect in clause.effects:
            rule["role"] = "rewrite" if effect.action in ("union", "wherever") else "fusion"
    if as_json:
        print(json.dumps({"rules": list(rules.values())}))
        return 0
    width = max(map(len, rules))
    print(f"{'rule':{width}}  {'label':11}  {'role':7}  file")
    for name, rule in rules.items():
        notes = "" if rule["default"] else "  (off by default)"
        notes += f"  (error at most {rule['error_bound']:g})" if rule["error_bound"] else ""
        place = f"{rule['file']}:{rule['line']}"
        print(f"{name:{width}}  {rule['label']:11}  {rule['role']:7}  {place}{notes}")
    return 0


def _check(files: list[str], as_json: bool) -> int:
    with showing_progress():
        verdicts = check_rules(files)
    failed = [verdict for verdict in verdicts if verdict.faults]
    if as_json:
        print(json.dumps({"ok": not failed, "rules": list(map(dataclasses.asdict, verdicts))}))
        return 1 if failed else 0
    for verdict in failed:
        for fault in verdict.faults:
            first, _, rest = fault.partition("\n")
            print(f"FAILED {verdict.name} ({verdict.label}): {first}")
            print(textwrap.indent(rest, "    "), end="\n" if rest else "")
    print(f"{len(verdicts) - len(failed)} of {len(verdicts)} rules passed")
    return 1 if failed else 0
