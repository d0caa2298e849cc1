"""The JSON format of extraction-gym (egraph-serialize), which has no version field."""

import json
from typing import Any

from eqsat_fusion.errors import Error
from eqsat_fusion.extract.checks import MAX_COST, indexed, is_cost
from eqsat_fusion.extract.problem import Choice, Problem
from eqsat_fusion.files import PathLike, read_text, write_text


def read_gym(path: PathLike) -> Problem:
    """Load an e-graph. As in egraph-serialize, `cost` defaults to 1 and `children` to none."""
    text = read_text(path)
    try:
        return _problem(json.loads(text, object_pairs_hook=_without_repeats))
    except json.JSONDecodeError as error:
        where = f"{path}:{error.lineno}:{error.colno}"
        raise Error(f"{where}: this is not valid JSON: {error.msg}") from None
    except (RecursionError, ValueError):
        raise Error(f"{path}: a value is nested too deeply or too long for an e-graph") from None
    except Error as error:
        raise Error(f"{path}: {error}") from None


def write_gym(problem: Problem, path: PathLike) -> None:
    """Save an e-graph. The format names a child by one of its nodes, so a class with no node
    gets one that needs itself, which no extractor can choose."""
    graph = indexed(problem)
    names = [problem.node_name(node) for node in range(len(problem.nodes))]
    choices = list(problem.nodes)
    taken = set(names)
    handles = {}
    for eclass, members in enumerate(graph.members):
        if members:
            handles[eclass] = names[members[0]]
        elif graph.users[eclass] or eclass in graph.roots:
            name = f"{problem.class_name(eclass)}.empty"
            while name in taken:
                name += "_"
            taken.add(name)
            handles[eclass] = name
            names.append(name)
            choices.append(Choice(eclass, 0.0, (eclass,), "empty"))
    nodes = {
        name: {
            "op": choice.op,
            "cost": float(choice.cost),
            "eclass": problem.class_name(choice.eclass),
            "children": [handles[child] for child in choice.children],
        }
        for name, choice in zip(names, choices, strict=True)
    }
    roots = [problem.class_name(root) for root in problem.roots]
    write_text(path, json.dumps({"nodes": nodes, "root_eclasses": roots}, indent=1) + "\n")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result:
            raise Error(f"the key {key!r} appears twice in one object; remove or rename one")
        result[key] = value
    return result


def _identifier(value: object, where: str) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise Error(f"{where} is {_shown(value)}; expected an id, which is a string")
    return str(value)


def _shown(value: object) -> str:
    return "missing or null" if value is None else json.dumps(value)[:60]


def _problem(document: object) -> Problem:
    if not isinstance(document, dict) or not isinstance(document.get("nodes"), dict):
        raise Error('expected an object whose "nodes" is an object from node id to node')
    class_ids: dict[str, int] = {}
    class_of = {}
    for name, node in document["nodes"].items():
        if not isinstance(node, dict):
            raise Error(f'node {name!r} is {_shown(node)}; expected an object with an "eclass"')
        class_name = _identifier(node.get("eclass"), f'the "eclass" of node {name!r}')
        class_of[name] = class_ids.setdefault(class_name, len(class_ids))
    choices = {}
    for name, node in document["nodes"].items():
        choice = _choice(name, node, class_of)
        subsumed = node.get("subsumed", False)
        if not isinstance(subsumed, bool):
            raise Error(f'the "subsumed" of node {name!r} is {_shown(subsumed)}; expected a bool')
        if not subsumed:
            choices[name] = choice
    roots = document.get("root_eclasses")
    if not isinstance(roots, list) or not roots:
        raise Error(f'"root_eclasses" is {_shown(roots)}; list the classes to extract')
    for root in roots:
        if _identifier(root, 'an entry of "root_eclasses"') not in class_ids:
            raise Error(f'the root class {root!r} is not the "eclass" of any node')
    root_ids = tuple(class_ids[str(root)] for root in roots)
    return Problem(tuple(choices.values()), root_ids, tuple(class_ids), tuple(choices))


def _choice(name: str, node: dict[str, Any], class_of: dict[str, int]) -> Choice:
    for key in node:
        # A misspelt optional field would silently take its default.
        if key != (field := key.strip().lower()) and field in ("cost", "children", "subsumed"):
            raise Error(f"node {name!r} has the field {key!r}; spell it {field!r}")
    cost = node.get("cost", 1.0)
    if not is_cost(cost):
        raise Error(
            f'the "cost" of node {name!r} is {_shown(cost)}; '
            f"expected a number from {-MAX_COST:g} to {MAX_COST:g}"
        )
    children = node.get("children", [])
    if not isinstance(children, list):
        raise Error(f'the "children" of node {name!r} is {_shown(children)}; expected a list')
    for child in children:
        if _identifier(child, f"a child of node {name!r}") not in class_of:
            raise Error(f'node {name!r} has the child {child!r}, which is no key of "nodes"')
    classes = tuple(class_of[str(child)] for child in children)
    return Choice(class_of[name], float(cost), classes, str(node.get("op", "")))
