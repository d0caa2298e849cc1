"""What a sweep's rows differ in, and their Pareto fronts."""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from eqsat_fusion.errors import Error, unknown

Row = dict[str, Any]
Goals = Mapping[str, int]  # for each column, 1 if less is better and −1 if more is
SRAM, BANDWIDTH = "sram.bytes", "dram.bytes_per_cycle"
_DERIVED = ("area_mm2",)  # from the settings beside it


def grouped(rows: Iterable[Row], key: Callable[[Row], Any]) -> dict[Any, list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return groups


def settings(row: Row) -> list[str]:
    """The columns that say which point it is."""
    names = list(row)
    return [name for name in names[: names.index("status")] if name not in _DERIVED]


def varied(rows: Sequence[Row]) -> list[str]:
    return [name for name in settings(rows[0]) if any(row[name] != rows[0][name] for row in rows)]


def workload(row: Row) -> str:
    """The model and its varied sizes. Only points of one workload compete."""
    sizes = (name for name in settings(row) if name.startswith("dims.") and row[name] is not None)
    return ", ".join([row["model"], *(f"{n.removeprefix('dims.')}={row[n]}" for n in sizes)])


def cycles_column(rows: Sequence[Row]) -> str:
    """The prediction is for the best schedule, and says nothing of another."""
    has_others = any(row.get("schedule") not in (None, "best") for row in rows)
    return "simulated_cycles" if has_others else "cycles"


def goals(rows: Sequence[Row], columns: Sequence[Any] = (), maximize: Iterable[str] = ()) -> Goals:
    if len(columns) == 1 and isinstance(columns[0], list | tuple):
        columns = columns[0]
    most = [maximize] if isinstance(maximize, str) else list(maximize)
    names = [*columns, *most] or [cycles_column(rows), SRAM, BANDWIDTH]
    for name in names if rows else ():
        if not isinstance(name, str) or name not in rows[0]:
            raise unknown("column", name, rows[0])
        values = [row[name] for row in rows if row[name] is not None]
        if not values:
            raise Error(f"the column {name!r} is empty; a simulated figure needs simulate = true")
        if not all(isinstance(value, int | float) for value in values):
            raise Error(f"the column {name!r} holds {values[0]!r}; choose one of numbers")
    return {name: -1 if name in most else 1 for name in names}


def pareto_rows(rows: Sequence[Row], wanted: Goals) -> list[Row]:
    """Of equal points, the first stands for all."""

    def scores(row: Row) -> list[float]:
        return [sign * row[name] for name, sign in wanted.items()]

    front = []
    for rivals in grouped(measured(rows, wanted), workload).values():
        kept: list[Row] = []
        for row in sorted(rivals, key=scores):
            if not any(all(map(operator.le, scores(other), scores(row))) for other in kept):
                kept.append(row)
        front += kept
    return front


def measured(rows: Sequence[Row], columns: Iterable[str]) -> list[Row]:
    return [row for row in rows if all(row[name] is not None for name in columns)]
