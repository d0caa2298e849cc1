"""The points of a sweep: its axes, checked before any work starts, and a key for each point."""

from __future__ import annotations

import hashlib
import itertools
import json
import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from eqsat_fusion.errors import Error, checked_seconds
from eqsat_fusion.ir.ops import OPS
from eqsat_fusion.sweeps.methods import Method, method_choices, name_of
from eqsat_fusion.sweeps.subjects import (
    ModelChoice,
    RuleSet,
    at_sizes,
    model_choices,
    rule_set_choices,
)
from eqsat_fusion.sweeps.tasks import versions
from eqsat_fusion.targets.npu.hardware import Hardware

MAX_POINTS = 100_000
DIMS = "dims."


@dataclass(frozen=True, eq=False)
class Group:
    """The points that share one saturation."""

    model: ModelChoice
    rule_set: RuleSet
    time_limit: float
    varied_dims: tuple[str, ...]
    key: str


@dataclass(frozen=True, eq=False)
class Point:
    group: Group
    method: Method
    hardware: Hardware
    key: str  # of all that decides its figures, and of no label

    def settings(self) -> dict[str, Any]:
        model, rule_set = self.group.model, self.group.rule_set
        machine: dict[str, Any] = {}
        for name, section in self.hardware.to_dict().items():  # a key's own table is one column
            is_table = isinstance(section, dict)
            machine |= (
                {f"{name}.{k}": v for k, v in section.items()} if is_table else {name: section}
            )
        del machine["version"]
        return {
            "model": model.name,
            "rule_set": rule_set.name,
            "extractor": name_of(self.method.extractor),
            "hardware": machine.pop("name"),
            **machine,
            **{f"{DIMS}{name}": model.dims.get(name) for name in self.group.varied_dims},
            "objective": self.method.objective,
            "cost": self.method.cost and name_of(self.method.cost),
            "schedule": self.method.schedule,
            "area_mm2": self.hardware.area_mm2,
            "math": rule_set.math,
            "rules": [os.path.basename(path) for path in rule_set.rules],
            "without": list(rule_set.without),
            "dims": model.dims,
            "shapes": model.shapes,
            "time_limit": self.group.time_limit,
            "model_sha256": model.digest,
        }


def grid_points(
    models: Any,
    extractors: Any = "auto",
    rule_sets: Any = None,
    hardware: Any = "npu",
    vary: Any = None,
    time_limit: Any = 10.0,
    simulate: Any = None,
    schedule: Any = None,
    objective: Any = None,
    cost: Any = None,
) -> list[Point]:
    rule_sets = {"default": {}} if rule_sets is None else rule_sets
    vary = {} if vary is None else vary
    time_limit = checked_seconds(time_limit)
    if not isinstance(simulate, bool | None):
        raise Error(f"simulate is {simulate!r}; expected true or false")
    if not isinstance(vary, Mapping):
        raise Error(f'vary is {vary!r}; give lists by key, as in {{"sram.bytes": [32768, 65536]}}')
    values = {key: _axis(f"vary: {key}", each) for key, each in flattened(vary).items()}
    models, bases = _axis("models", models), _axis("hardware", hardware)
    given = {"schedule": schedule, "objective": objective, "cost": cost}
    for name in given:
        if name in values and given[name] is not None:
            raise Error(f"{name} is given both in vary and beside it; give it once")
    axes = [values.pop(name, []) or _axis(name, each) for name, each in given.items()]
    methods = method_choices(_axis("extractors", extractors), *axes, simulate=simulate)
    sizes = {k.removeprefix(DIMS): values.pop(k) for k in list(values) if k.startswith(DIMS)}
    sets = rule_set_choices(rule_sets)
    count = math.prod(map(len, (models, sets, methods, bases, *values.values(), *sizes.values())))
    if count > MAX_POINTS:
        raise Error(f"the grid has {count:,} points, over the limit of {MAX_POINTS:,}; split it")
    machines = {
        machine: _key(machine.to_dict() | {"name": None}) for machine in _machines(bases, values)
    }
    points, own_ops = [], sorted((name, op.digest) for name, op in OPS.items() if op.digest)
    for model, rule_set in itertools.product(at_sizes(model_choices(models), sizes), sets):
        identity = model.digest, model.dims, model.shapes, rule_set.digest, time_limit, versions()
        group = Group(model, rule_set, time_limit, tuple(sizes), _key(identity, *own_ops))
        for machine, method in itertools.product(machines, methods):
            key = _key(group.key, machines[machine], method.identity)
            points.append(Point(group, method, machine, key))
    return points


def flattened(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested tables by dotted key."""
    flat: dict[str, Any] = {}
    for name, value in table.items():
        if isinstance(value, Mapping):
            flat |= flattened(value, f"{prefix}{name}.")
        else:
            flat[f"{prefix}{name}"] = value
    return flat


def _axis(label: str, given: Any) -> list[Any]:
    is_single = isinstance(given, str | Mapping) or not isinstance(given, Iterable)
    items = [given] if is_single else list(itertools.islice(given, MAX_POINTS + 1))
    if not items:
        raise Error(f"{label} is empty; give at least one")
    return items


def _machines(bases: list[Any], values: dict[str, list[Any]]) -> list[Hardware]:
    loaded = [Hardware.load(base) for base in bases]
    try:
        return [
            base.with_values(dict(zip(values, chosen, strict=True)))
            for base in loaded
            for chosen in itertools.product(*values.values())
        ]
    except Error as error:
        raise Error(f"vary: {error}") from None


def _key(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:24]
