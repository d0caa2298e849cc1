"""A machine: loading it from a preset or a file, and varying it."""

import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from eqsat_fusion.errors import Error
from eqsat_fusion.files import PathLike, read_toml
from eqsat_fusion.targets.host import host_description
from eqsat_fusion.targets.npu.hardware.sections import (
    Array,
    Dram,
    Energy,
    Sram,
    Vector,
    key,
    parse,
    width_key,
)
from eqsat_fusion.targets.npu.hardware.silicon import estimated_area_mm2

PRESETS = Path(__file__).parent / "presets"
FORMAT_VERSION = 1


def preset_names() -> list[str]:
    return [*(path.stem for path in sorted(PRESETS.glob("*.toml"))), "cpu"]


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """A machine. The attributes follow the file: `hardware.sram.bytes`."""

    name: str = key(str, "custom")
    version: int = key(int, FORMAT_VERSION, least=1)
    target: str = key(str, "npu", choices=("npu", "cpu"))  # whose prices choose the kernels
    clock_mhz: float = key(float, least=1e-6)
    launch_cycles: int = key(int)
    element_bytes: int = key(int, 0)  # 0: each tensor's bytes follow its dtype
    weight_bytes: float = width_key()
    activation_bytes: float = width_key()
    accumulator_bytes: float = width_key()
    result_bytes: float = width_key()
    array: Array
    vector: Vector
    sram: Sram
    dram: Dram
    energy: Energy

    @property
    def area_mm2(self) -> float:
        """An estimate for a 45 nm process, of the arithmetic and the SRAM alone."""
        unset = self.element_bytes or 4
        widths = self.activation_bytes or unset, self.weight_bytes or unset
        return estimated_area_mm2(self.array, self.vector, self.sram, widths)

    @classmethod
    def load(cls, source: "PathLike | Self") -> Self:
        """A preset by name, or a TOML file."""
        if isinstance(source, cls):
            return source
        if source == "cpu":
            return cls.from_dict(host_description())
        if isinstance(source, str) and source in preset_names():
            source = PRESETS / f"{source}.toml"
        if not isinstance(source, str | os.PathLike) or not os.path.exists(source):
            names = ", ".join(preset_names())
            raise Error(f"hardware {str(source)!r} is no file and no preset; presets: {names}")
        table = read_toml(source)
        try:
            return cls.from_dict({"name": Path(source).stem, **table})
        except Error as error:
            raise Error(f"{source}: {error}") from None

    @classmethod
    def from_dict(cls, table: Mapping[str, Any]) -> Self:
        """From the tables of a hardware file."""
        version = table.get("version", FORMAT_VERSION)
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise Error(f"version {version} is newer than this release reads; upgrade eqsat-fusion")
        return parse(cls, table)

    def to_dict(self) -> dict[str, Any]:
        def tables(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
            return {name: dict(it) if isinstance(it, tuple) else it for name, it in pairs}

        return dataclasses.asdict(self, dict_factory=tables)

    def with_values(self, values: Mapping[str, Any]) -> Self:
        """A copy with other values, by dotted key: `{"sram.bytes": 65536}`."""
        table = self.to_dict()
        for dotted, value in values.items():
            *path, last = dotted.split(".")
            section = table
            for name in path:
                section = section.setdefault(name, {})
                if not isinstance(section, dict):
                    raise Error(f"{dotted}: {name} is a value and has no keys")
            section[last] = value
        return self.from_dict(table)
