"""A sweep's results: one row a point, as dictionaries, as CSV and as a DataFrame."""

from __future__ import annotations

import csv
import io
import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from eqsat_fusion.errors import Error, import_extra
from eqsat_fusion.files import PathLike, read_text, write_text
from eqsat_fusion.sweeps import fronts, plots
from eqsat_fusion.sweeps.fronts import Row

FORMAT_VERSION = 1
CSV_NAME = "results.csv"
LABELS = ("model", "rule_set", "extractor", "hardware")
FIGURES = (
    *("status", "cycles", "dram_bytes", "launches"),
    *("baseline_cycles", "baseline_dram_bytes", "baseline_launches", "gap"),
    *("simulated_cycles", "peak_sram_bytes", "utilization", "energy_pj"),
    *("method", "stop_reason", "e_nodes", "nominal_sizes", "error"),
    *("saturate_seconds", "extract_seconds", "point_seconds"),
)
# Tables of earlier releases lack these.
LATER_FIGURES = ("latency_ms", "predicted_energy_pj", "simulated_dram_bytes", "bound")
# These columns and the versions hold text. Any other cell is JSON.
_TEXT = {*LABELS, "status", "method", "stop_reason", "error", "math", "target"}
_TEXT |= {"array.dataflow", "array.conv_rows", "array.conv_depth"}
_TEXT |= {"objective", "cost", "schedule", "bound"}
# A spreadsheet runs a cell that starts with one of these. A quote before it makes it text.
_RISKY = ("=", "+", "-", "@", "'")
_ROWS_PRINTED = 20


class SweepTable:
    """`rows` has a dictionary for each point, and None where a point has no such figure.

    `computed` and `saturations` count the work of the call that made the table.
    """

    def __init__(self, rows: list[Row], computed: int = 0, saturations: int = 0) -> None:
        self.rows, self.computed, self.saturations = rows, computed, saturations

    @classmethod
    def load(cls, path: PathLike) -> SweepTable:
        """From a CSV file that `save` wrote, or from a sweep's folder."""
        path = Path(path, CSV_NAME) if Path(path).is_dir() else path
        text = read_text(path)
        # A spreadsheet saves with the separator of its locale.
        separator = max(",;\t", key=text.lstrip().partition("\n")[0].count)
        reader = csv.reader(io.StringIO(text), delimiter=separator)
        try:
            lines = (cells for cells in reader if any(cell.strip() for cell in cells))
            header = [name.strip() for name in next(lines, [])]
            if not {"format", *LABELS, *FIGURES} <= set(header):
                raise Error("this is not the header of a sweep's table")
            return cls([_parsed(header, cells) for cells in lines])
        except (Error, csv.Error) as error:
            raise Error(f"{path}:{reader.line_num}: {error}; run the sweep again") from None

    def save(self, path: PathLike) -> None:
        text = io.StringIO()
        writer = csv.writer(text, lineterminator="\n")
        writer.writerows(self.rows[:1])
        writer.writerows([_cell(*entry) for entry in row.items()] for row in self.rows)
        write_text(path, text.getvalue())

    def to_dataframe(self) -> Any:
        return import_extra("pandas", "pandas").DataFrame(self.rows)

    @property
    def failed(self) -> list[Row]:
        return [row for row in self.rows if row["status"] != "ok"]

    def pareto(self, *columns: str, maximize: Iterable[str] = ()) -> list[Row]:
        """For each model and size, the points that no other beats on all these columns.

        Less is better, except in those of `maximize`. The default is SRAM, bandwidth and cycles.
        """
        rows = self._finished()
        return fronts.pareto_rows(rows, fronts.goals(rows, columns, maximize))

    def plot(self, x: str, y: str, *, maximize: Iterable[str] = ()) -> Any:
        """One column against another, with each point of the Pareto front labelled."""
        rows = self._finished()
        return plots.trade_off(rows, x, y, fronts.goals(rows, (x, y), maximize))

    def plot_extraction(self) -> Any:
        """Each extractor's cycles, over the fewest that any found, against its time."""
        return plots.extraction(self._finished())

    def plot_hardware(self) -> Any:
        """Cycles against SRAM and against bandwidth for each model, with the Pareto front."""
        return plots.hardware(self._finished())

    def _finished(self) -> list[Row]:
        return [row for row in self.rows if row["status"] == "ok"]

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[Row]:
        return iter(self.rows)

    def __repr__(self) -> str:
        summary = f"{len(self):,} points, {len(self.failed):,} failed"
        if not self.rows:
            return summary
        columns = [*dict.fromkeys(["model", *fronts.varied(self.rows)]), *FIGURES[:4]]
        if any(row.get("schedule") for row in self.rows):
            columns.append("simulated_cycles")
        cells = [columns, *([_shown(row[n]) for n in columns] for row in self.rows[:_ROWS_PRINTED])]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = ["  ".join(map(str.rjust, line, widths)) for line in cells]
        return "\n".join([*lines, *["…"] * (len(self) > _ROWS_PRINTED), summary])


def row_of(settings: Mapping[str, Any], figures: Mapping[str, Any]) -> Row:
    """What was varied, then what was found, then the other settings and the versions."""
    names = list(settings)
    axes = {name: settings[name] for name in names[: names.index("math")]}
    return {
        **axes,
        **dict.fromkeys(FIGURES + LATER_FIGURES),
        **settings,
        **figures,
        "format": FORMAT_VERSION,
    }


def _is_text(column: str) -> bool:
    return column in _TEXT or column.endswith(("_version", "_sha256"))


def _cell(column: str, value: Any) -> str:
    if value is None:
        return ""
    if not _is_text(column):
        return json.dumps(value, ensure_ascii=False)
    return "'" * value.lstrip().startswith(_RISKY) + value


def _parsed(header: list[str], cells: list[str]) -> Row:
    if len(cells) != len(header):
        raise Error(f"this row has {len(cells)} cells, and the header {len(header)}")
    row: Row = {}
    for column, cell in zip(header, cells, strict=True):
        if not column and not cell:
            continue
        if not cell or _is_text(column):
            row[column] = cell.removeprefix("'") or None
            continue
        try:
            row[column] = json.loads(cell.lower() if cell.isalpha() else cell)
        except ValueError:
            if "format" not in row:  # our last column; any after it are the user's notes
                problem = f"{column} is {cell!r}, which is no plain number, list or table"
                raise Error(problem) from None
            row[column] = cell
    if row["format"] != FORMAT_VERSION:
        raise Error(f"its format is {row['format']!r}, and this release reads {FORMAT_VERSION}")
    return row


def _shown(value: Any) -> str:
    return "" if value is None else f"{value:,}" if type(value) is int else str(value)
