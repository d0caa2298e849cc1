"""What a sweep saturates: models and rule sets, each with a digest of its content."""

from __future__ import annotations

import hashlib
import itertools
import os
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import onnx

from eqsat_fusion import examples
from eqsat_fusion.api.arguments import checked_count, names
from eqsat_fusion.egraph.language.rulebook import read_book, rule_files, select
from eqsat_fusion.errors import Error, unknown
from eqsat_fusion.frontends.onnx.file.model import read_model
from eqsat_fusion.ir.graph import Graph


@dataclass(frozen=True, eq=False)
class ModelChoice:
    name: str
    source: Path | Graph | onnx.ModelProto
    dims: dict[str, int]
    shapes: dict[str, list[int]]
    digest: str


@dataclass(frozen=True)
class RuleSet:
    name: str
    math: str
    rules: tuple[str, ...]
    without: tuple[str, ...]
    digest: str


def model_choices(entries: Iterable[Any]) -> list[ModelChoice]:
    choices = [
        _model(entry if isinstance(entry, Mapping) else {"model": entry}) for entry in entries
    ]
    name, count = Counter(choice.name for choice in choices).most_common(1)[0]
    if count > 1:
        raise Error(f"{count} models are named {name!r}; give each as a table with its own name")
    return choices


def at_sizes(models: list[ModelChoice], sizes: Mapping[str, list[Any]]) -> list[ModelChoice]:
    """Each model at every combination of the sizes of those dimensions that it has."""
    checked = {
        name: list(dict.fromkeys(checked_count(f"vary: dims.{name}", size) for size in values))
        for name, values in sizes.items()
    }
    found, known = [], set[str]()
    for model in models:
        own = read_model(model.source).unbound() if sizes else {}
        known.update(own)
        varied = {name: values for name, values in checked.items() if name in own}
        for chosen in itertools.product(*varied.values()):
            found.append(replace(model, dims=model.dims | dict(zip(varied, chosen, strict=True))))
    if strays := [name for name in sizes if name not in known]:
        raise Error(f"vary: {unknown('dimension', strays[0], known)}")
    return found


def rule_set_choices(table: Any) -> list[RuleSet]:
    if not isinstance(table, Mapping) or not table:
        raise Error(
            f'rule_sets is {table!r}; give tables by name: {{"exact": {{"math": "exact"}}}}'
        )
    sets = []
    for name, entry in table.items():
        try:
            sets.append(_rule_set(_label(name), entry))
        except Error as error:
            raise Error(f"rule set {name!r}: {error}") from None
    return sets


def require_keys(table: Any, legal: Iterable[str]) -> None:
    if not isinstance(table, Mapping):
        raise Error(f"{table!r} is no table; expected one with any of {', '.join(legal)}")
    for key in table:
        if key not in legal:
            raise unknown("key", key, legal)


def _label(name: Any) -> str:
    if not isinstance(name, str) or not name.isprintable() or not 0 < len(name) <= 200:
        raise Error(f"{name!r} is no name for a row; give one line of 1 to 200 characters")
    return name


def _model(entry: Mapping[str, Any]) -> ModelChoice:
    require_keys(entry, ("model", "name", "dims", "shapes"))
    source = entry.get("model")
    if isinstance(source, str) and source in examples.NAMES and not os.path.isfile(source):
        source = examples.load(source)
    if isinstance(source, Graph):
        name, digest = source.name, _graph_digest(source)
    elif isinstance(source, onnx.ModelProto):
        name = source.graph.name or "model"
        digest = hashlib.sha256(source.SerializeToString(deterministic=True)).hexdigest()
    elif isinstance(source, str | os.PathLike):
        name, digest, source = Path(source).stem, _file_digest(source), Path(source).absolute()
    else:
        raise Error(f"a model is given as {source!r}; give a path, an example's name or a graph")
    dims, shapes = entry.get("dims", {}), entry.get("shapes", {})
    try:
        dims = {key: checked_count(f"dims: {key}", size) for key, size in dims.items()}
        shapes = {
            key: [checked_count(f"a size of {key}", size) for size in shape]
            for key, shape in shapes.items()
        }
    except (AttributeError, TypeError):
        raise Error(f"{name}: give dims as sizes by name, and shapes as lists by name") from None
    return ModelChoice(_label(entry.get("name", name)), source, dims, shapes, digest)


def _file_digest(path: str | os.PathLike[str]) -> str:
    try:
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        hint = "" if Path(path).suffix else f", or name an example: {', '.join(examples.NAMES)}"
        raise Error(f"{path}: cannot read this model ({reason}); check the path{hint}") from None


def _graph_digest(graph: Graph) -> str:
    results = [tensor.name for _, tensor in graph.outputs]
    digest = hashlib.sha256(f"{graph}{results}".encode(errors="replace"))
    for tensor in graph.tensors.values():
        if tensor.constant is not None:
            digest.update(f"{tensor!r}".encode(errors="replace"))
            digest.update(b"" if tensor.constant.absence else tensor.constant.value().tobytes())
    return digest.hexdigest()


def _rule_set(name: str, entry: Any) -> RuleSet:
    require_keys(entry, ("math", "rules", "without"))
    math = entry.get("math", "reassociate")
    rules, without = names("rules", entry.get("rules")), names("without", entry.get("without"))
    files = rule_files(rules)
    select(read_book(files), math, without)
    content = repr((math, sorted(without), [file.text for file in files]))
    rules = tuple(os.path.abspath(rule) if os.path.isfile(rule) else rule for rule in rules)
    return RuleSet(name, math, rules, without, hashlib.sha256(content.encode()).hexdigest())
