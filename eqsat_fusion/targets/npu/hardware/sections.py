"""The tables of a hardware file, and the check of each key."""

import dataclasses
import math
import numbers
from collections.abc import Collection, Mapping
from dataclasses import MISSING, dataclass, field
from typing import Any, TypeAlias

from eqsat_fusion.errors import Error, unknown
from eqsat_fusion.ir.ops import OPS
from eqsat_fusion.targets.saved_types import LARGEST

DATAFLOWS = ("output_stationary", "weight_stationary", "input_stationary")
ONE_BIT = 0.125
OPERAND_TYPES = (
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *("float16", "bfloat16", "float32", "float64"),
)
Table: TypeAlias = tuple[tuple[str, float], ...]


def key(kind: type, default: Any = MISSING, least: float = 0, choices: Collection[str] = ()) -> Any:
    return field(default=default, metadata={"kind": kind, "least": least, "choices": choices})


def width_key() -> Any:
    """Bytes an element, or 0 if it is not set."""
    return field(default=0, metadata={"kind": float, "least": ONE_BIT, "may_be_unset": True})


@dataclass(frozen=True)
class Array:
    rows: int = key(int, least=1)
    cols: int = key(int, least=1)
    dataflow: str = key(str, choices=DATAFLOWS)
    fill_and_drain: bool = key(bool, True)
    macs_per_cell: tuple[tuple[str, float], ...] = key(
        dict, (), least=2**-10, choices=OPERAND_TYPES
    )
    conv_rows: str = key(str, "pixels", choices=("pixels", "row"))
    conv_depth: str = key(str, "window", choices=("window", "channels"))
    equal_blocks: bool = key(bool, False)
    overlaps_blocks: bool = key(bool, False)
    start_cycles: float = key(float, 0)
    block_cycles: float = key(float, 0)
    least_block_cycles: float = key(float, 0)
    column_cycles: float = key(float, 0)
    resume_cycles: float = key(float, 0)
    feeder_rate: int = key(int, 0)


@dataclass(frozen=True)
class Vector:
    lanes: int = key(int, least=1)
    op_cycles: tuple[tuple[str, float], ...] = key(dict, (), choices=OPS)


@dataclass(frozen=True)
class Sram:
    bytes: int = key(int, least=1)
    weight_share: float = key(float, 0)
    accumulator_share: float = key(float, 0)
    ping_pong: bool = key(bool, False)
    loads_sums: bool = key(bool, False)

    def __post_init__(self) -> None:
        if (taken := self.weight_share + self.accumulator_share) >= 1:
            raise Error(
                f"[sram] weight_share and accumulator_share add up to {taken:g}; expected "
                "fractions of `bytes` that leave some of it for the input buffer"
            )


@dataclass(frozen=True)
class Dram:
    bytes_per_cycle: float = key(float, least=1e-6)
    latency_cycles: int = key(int)
    burst_bytes: int = key(int, 64, least=1)
    longest_burst_bytes: int = key(int, 0)
    bursts_in_flight: int = key(int, 0)
    command_cycles: float = key(float, 0)
    packed_weights: bool = key(bool, False)
    channels_last: bool = key(bool, False)
    thrift: float = key(float, 0.5)  # has no effect; files that set it must still load


@dataclass(frozen=True)
class Energy:
    """Picojoules an access. The defaults are round figures for float32 in a 45 nm process."""

    scales: bool = key(bool, False)  # with the width of the operands and the size of the SRAM
    mac_pj: float = key(float, 4.6)
    vector_pj: float = key(float, 3.7)
    sram_byte_pj: float = key(float, 12.5)
    dram_byte_pj: float = key(float, 160)
    mac_pj_by_type: tuple[tuple[str, float], ...] = key(dict, (), choices=OPERAND_TYPES)


def _shown(value: Any) -> str:
    return f'"{value}"' if isinstance(value, str) else str(value)


def _checked_table(label: str, table: Any, least: float, names: Collection[str]) -> Table:
    noun, example = ("op", "Exp = 8") if names is OPS else ("operand type", "int8 = 2")
    if not isinstance(table, Mapping):
        raise Error(f"{label} is {_shown(table)}; expected a table such as {{ {example} }}")
    for name in table:
        if name not in names:
            raise Error(f"{label}: {unknown(noun, name, names)}")
    return tuple(
        (name, _checked(f"{label}.{name}", table[name], float, least)) for name in sorted(table)
    )


def _checked(
    label: str,
    value: Any,
    kind: type,
    least: float = 0,
    choices: Collection[str] = (),
    may_be_unset: bool = False,
) -> Any:
    if kind is dict:
        return _checked_table(label, value, least, choices)
    if kind in (int, float):
        is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
        if (
            is_number
            and (least <= value <= LARGEST or (may_be_unset and value == 0))
            and (kind is float or value == math.floor(value))
        ):
            return int(value) if value == math.floor(value) else float(value)
        expected = f"{'a whole number' if kind is int else 'a number'} from {least:g} to 2^50"
        if may_be_unset:
            expected += ", or 0 to leave it unset"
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
