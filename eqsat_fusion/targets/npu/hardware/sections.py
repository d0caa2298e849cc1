"""The tables of a hardware file, and the check of each key."""

import dataclasses
import math
import numbers
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, field
from typing import Any

from eqsat_fusion.errors import Error, unknown
from eqsat_fusion.ir.ops import OPS

DATAFLOWS = ("output_stationary", "weight_stationary")
LARGEST = 1 << 50


def key(kind: type, default: Any = MISSING, least: float = 0, choices: tuple[str, ...] = ()) -> Any:
    return field(default=default, metadata={"kind": kind, "least": least, "choices": choices})


@dataclass(frozen=True)
class Array:
    rows: int = key(int, least=1)
    cols: int = key(int, least=1)
    dataflow: str = key(str, choices=DATAFLOWS)
    fill_and_drain: bool = key(bool, True)


@dataclass(frozen=True)
class Vector:
    lanes: int = key(int, least=1)
    op_cycles: tuple[tuple[str, float], ...] = key(dict, ())


@dataclass(frozen=True)
class Sram:
    bytes: int = key(int, least=1)


@dataclass(frozen=True)
class Dram:
    bytes_per_cycle: float = key(float, least=1e-6)
    latency_cycles: int = key(int)
    burst_bytes: int = key(int, 64, least=1)
    thrift: float = key(float, 0.5)  # has no effect; files that set it must still load


@dataclass(frozen=True)
class Energy:
    """Picojoules an access. The defaults are round figures for float32 in a 45 nm process."""

    mac_pj: float = key(float, 4.6)
    vector_pj: float = key(float, 3.7)
    sram_byte_pj: float = key(float, 12.5)
    dram_byte_pj: float = key(float, 160)


def _shown(value: Any) -> str:
    return f'"{value}"' if isinstance(value, str) else str(value)


def _checked(label: str, value: Any, kind: type, least: float = 0, choices: Any = ()) -> Any:
    if kind is dict:
        if not isinstance(value, Mapping):
            raise Error(f"{label} is {_shown(value)}; expected a table such as {{ Exp = 8 }}")
        for op in value:
            if op not in OPS:
                raise Error(f"{label}: {unknown('op', op, OPS)}")
        return tuple((op, _checked(f"{label}.{op}", value[op], float)) for op in sorted(value))
    if kind in (int, float):
        is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
        if (
            is_number
            and least <= value <= LARGEST
            and (kind is float or value == math.floor(value))
        ):
            return int(value) if value == math.floor(value) else float(value)
        expected = f"{'a whole number' if kind is int else 'a number'} from {least:g} to 2^50"
    elif isinstance(value, kind) and (not choices or value in choices):
        return value
    else:
        expected = " or ".join(map(_shown, choices)) or {bool: "true or false", str: "text"}[kind]
    raise Error(f"{label} is {_shown(value)}; expected {expected}")


def parse(section: Any, table: Any, prefix: str = "") -> Any:
    """The dataclass `section` from a TOML table."""
    fields = {entry.name: entry for entry in dataclasses.fields(section)}
    if not isinstance(table, Mapping):
        raise Error(f"{prefix}is {_shown(table)}; expected a table with {', '.join(fields)}")
    for name in table:
        if name not in fields:
            raise Error(f"{prefix}{unknown('key', name, fields)}")
    values = {}
    for name, entry in fields.items():
        if not entry.metadata:
            values[name] = parse(entry.type, table.get(name, {}), f"[{name}] ")
        elif name in table:
            values[name] = _checked(prefix + name, table[name], **entry.metadata)
        elif entry.default is MISSING:
            raise Error(f"{prefix}{name} is missing; add it (docs/hardware.md has a whole file)")
    return section(**values)
