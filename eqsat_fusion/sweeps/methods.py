"""How a sweep's point is extracted and timed, whatever its model and its machine."""

from __future__ import annotations

import hashlib
import inspect
import itertools
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import cloudpickle

from eqsat_fusion.errors import Error, unknown
from eqsat_fusion.extract import EXTRACTORS
from eqsat_fusion.fusion.objective import CostFunction, Objective
from eqsat_fusion.fusion.planner import Extractor
from eqsat_fusion.targets.npu.schedule.schedules import SCHEDULES


@dataclass(frozen=True)
class Method:
    extractor: Extractor
    schedule: str | None  # None if the plan is not simulated
    objective: str
    cost: CostFunction | None

    @cached_property
    def identity(self) -> list[Any]:
        choices = (self.extractor, self.schedule, self.objective, self.cost)
        return [_digest(each) if callable(each) else each for each in choices]


def name_of(choice: str | Callable[..., Any]) -> str:
    return choice if isinstance(choice, str) else getattr(choice, "__name__", type(choice).__name__)


def method_choices(extractors: list[Any], *axes: list[Any], simulate: bool | None) -> list[Method]:
    """`axes` are the schedules, the objectives and the cost functions. None is the default."""
    methods = []
    for extractor, schedule, objective, cost in itertools.product(extractors, *axes):
        if not callable(extractor) and extractor not in EXTRACTORS:
            raise unknown("extractor", extractor, EXTRACTORS)
        if schedule is not None and schedule not in SCHEDULES:
            raise unknown("schedule", schedule, SCHEDULES)
        if schedule is not None and simulate is False:
            raise Error("a schedule shows only in a simulation; leave out simulate = false")
        goal = Objective("cycles" if objective is None else objective, cost)
        method = Method(extractor, schedule or ("best" if simulate else None), goal.name, cost)
        methods.append(method)
    for what, choices in (("extractors", extractors), ("cost functions", axes[-1])):
        named = {id(each) if callable(each) else each: name_of(each) for each in choices if each}
        if len(set(named.values())) < len(named):
            raise Error(f"two {what} have one name, which their rows go by; define each with def")
    return list({repr(method.identity): method for method in methods}.values())


def _digest(function: Callable[..., Any]) -> str:
    """A function that can be imported is pickled by its name alone, so its file counts too."""
    try:
        content = cloudpickle.dumps(function)
    except Exception as error:
        raise Error(f"{name_of(function)} cannot be sent to a worker ({error})") from None
    module = inspect.getmodule(getattr(function, "func", function))
    if module is not None and module.__name__ != "__main__":
        with suppress(OSError, TypeError):
            content += inspect.getsource(module).encode()
    return hashlib.sha256(content).hexdigest()
