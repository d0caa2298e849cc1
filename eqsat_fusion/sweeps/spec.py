"""Reads a sweep's TOML file into the arguments of `sweep`."""

from pathlib import Path
from typing import Any

from eqsat_fusion.errors import Error
from eqsat_fusion.files import PathLike, read_toml
from eqsat_fusion.sweeps.subjects import require_keys

FORMAT_VERSION = 1
KEYS = (
    "models",
    "extractors",
    "rule_sets",
    "hardware",
    "vary",
    "time_limit",
    "simulate",
    "schedule",
    "objective",
)


def read_spec(path: PathLike) -> dict[str, Any]:
    """Paths in the file start from its own folder."""
    table = read_toml(path)
    version = table.pop("version", FORMAT_VERSION)
    if version != FORMAT_VERSION:
        raise Error(f"{path}: version is {version!r}; this release reads {FORMAT_VERSION}")
    try:
        require_keys(table, KEYS)
    except Error as error:
        raise Error(f"{path}: {error}") from None
    if "models" not in table:
        raise Error(f'{path}: models is missing; add models = ["mlp"] above the first [table]')
    return {key: _located(key, value, Path(path).parent) for key, value in table.items()}


def _located(key: str, value: Any, folder: Path) -> Any:
    if isinstance(value, dict):
        return {name: _located(name, item, folder) for name, item in value.items()}
    if isinstance(value, list):
        return [_located(key, item, folder) for item in value]
    if key in ("models", "model", "hardware", "rules") and isinstance(value, str):
        # A bare word that is no file there names an example, a preset or a shipped rule file.
        is_path = Path(value).suffix or (folder / value).is_file()
        return str(folder / value) if is_path else value
    return value
