"""Reads a table of layers: SCALE-Sim's topology files, or columns by name."""

import csv
import io
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from eqsat_fusion.errors import Error
from eqsat_fusion.files import PathLike, read_text
from eqsat_fusion.ir.dims import ceil_div

OWN = ("c_in", "c_out", "out_h", "out_w", "kernel", "stride")
CONV = (
    *("ifmap_height", "ifmap_width", "filter_height", "filter_width"),
    *("channels", "num_filter", "strides"),
)
GEMM = ("m", "n", "k")
TILES = {"c_in": "tile_c_in", "c_out": "tile_c_out", "h": "tile_h", "w": "tile_w"}
MAPPING = (*TILES.values(), "loop_order")
OPTIONAL = ("layer", "batch", "stride_width", "sparsity", *MAPPING)
SYNONYMS = {
    **{"layer_name": "layer", "batch_size": "batch"},
    **{"num_filters": "num_filter", "stride_height": "strides"},
}
TOTALS = ("total", "totals", "grand total", "subtotal")
LARGEST = 1 << 31

Pair = tuple[int, int]
Row = Mapping[str, str]


@dataclass(frozen=True)
class Conv:
    """Without padding, but for a last window that overhangs. Channels are those of one group."""

    c_in: int
    c_out: int
    image: Pair
    window: Pair
    strides: Pair
    batch: int = 1
    groups: int = 1

    @property
    def overhang(self) -> tuple[int, ...]:
        axes = zip(self.image, self.window, self.strides, strict=True)
        return tuple(ceil_div(size - k, step) * step + k - size for size, k, step in axes)


@dataclass(frozen=True)
class Gemm:
    m: int
    n: int
    k: int
    batch: int = 1


@dataclass(frozen=True)
class Layer:
    name: str
    line: int
    shape: Conv | Gemm
    tiles: tuple[tuple[str, int], ...] | None = None  # by loop, outermost first


class LayerTable(NamedTuple):
    layers: list[Layer]
    notes: list[str]  # on what the file holds that is not simulated


def read_layers(path: PathLike) -> LayerTable:
    text = read_text(path)
    for separator in ",;\t":  # a spreadsheet saves with the separator of its locale
        rows = _rows(text, separator, path)
        for line, cells in rows:
            if found := _header(cells, f"{path}:{line}"):
                return _layers(rows, *found, path)
    raise Error(
        f"{path}: no line is the header of a table of layers; expected the columns "
        f"{', '.join(OWN)}, or those of a SCALE-Sim topology for Convs or for GEMMs (M, N, K)"
    )


def _rows(text: str, separator: str, path: PathLike) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    try:
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            if any(cells) and not cells[0].startswith("# "):
                yield reader.line_num, cells
    except csv.Error as error:
        raise Error(f"{path}:{reader.line_num}: this is not CSV ({error})") from None


def _header(cells: list[str], where: str) -> tuple[tuple[str, ...], list[str]] | None:
    """The format's required columns, and the name of each column."""
    names = [re.sub(r"[\s_-]+", "_", cell.lower()) for cell in cells]
    names = [SYNONYMS.get(name, name) for name in names]
    if sum(name in OWN for name in names) > 1:
        required: tuple[str, ...] = OWN
    elif any(name.startswith("ifmap") for name in names) and len(names) > 2:
        required, names = CONV, ["strides" if name == "stride" else name for name in names]
        # SCALE-Sim reads by position, and some published headers misname a column.
        pairs = list(zip(names[1:], CONV, strict=False))
        is_in_order = all(name[:5] == usual[:5] for name, usual in pairs if name in CONV)
        if not set(CONV) <= set(names) and len(pairs) == len(CONV) and is_in_order:
            names[1 : 1 + len(CONV)] = CONV
    elif sum(name in GEMM for name in names) > 1:
        required = GEMM
    else:
        return None
    if missing := [name for name in required if name not in names]:
        raise Error(f"{where}: the header lacks {', '.join(missing)}; add what is missing")
    for name in (*required, *OPTIONAL):
        if names.count(name) > 1:
            raise Error(f"{where}: the column {name} appears twice; remove one")
    if required is not OWN and "layer" not in names and names[0] not in (*required, *OPTIONAL):
        names[0] = "layer"
    return required, names


def _layers(
    rows: Iterator[tuple[int, list[str]]],
    required: tuple[str, ...],
    names: list[str],
    path: PathLike,
) -> LayerTable:
    layers, notes = table = LayerTable([], [])
    last = max(number for number, name in enumerate(names) if name)
    is_sparse = False
    for line, cells in rows:
        row = dict(zip(names, cells, strict=False))
        if not any(cells[1:]) and not cells[0].isdigit():
            notes.append(f"{path}:{line}: skipped {cells[0]!r}, which has no sizes")
            continue
        if layers and cells[0].lower().rstrip(":") in TOTALS:
            notes.append(f"{path}:{line}: skipped {cells[0]!r} as a row of totals")
            continue
        try:
            if any(re.fullmatch(r"[\d.]+", cell) for cell in cells[last + 1 :]):
                raise Error("it has more numbers than the header has columns; name or remove them")
            name = row.get("layer") or f"layer {len(layers) + 1}"
            shape = _own(row) if required is OWN else _published(row, name, required)
            layers.append(Layer(name, line, shape, _tiles(row) if required is OWN else None))
        except Error as error:
            raise Error(f"{path}:{line}: {error}") from None
        is_sparse |= len(set(row.get("sparsity", "").split(":"))) > 1
    if not layers:
        raise Error(f"{path}: there is no layer under the header; add a row")
    if is_sparse:
        notes.append(f"{path}: sparsity is not modelled, so its layers run as dense ones")
    return table


def _number(row: Row, column: str, default: int | None = None) -> int:
    cell = row.get(column, "")
    if not cell and default is not None:
        return default
    # 1.000 and 1,000 are a thousand in some locales and one in others.
    is_number = re.fullmatch(r"\+?([0-9]+([.,]00?)?|[0-9]([.,][0-9]+)?[eE]\+?[0-9]{1,2})", cell)
    number = float(cell.replace(",", ".")) if is_number else 0.0
    if not 1 <= number <= LARGEST or number % 1:
        shown = repr(cell) if cell else "empty"
        raise Error(f"{column} is {shown}; expected a whole number from 1 to 2^31, in plain digits")
    return int(number)


def _own(row: Row) -> Conv:
    c_in, c_out, height, width, kernel, stride = (_number(row, column) for column in OWN)
    image = (height - 1) * stride + kernel, (width - 1) * stride + kernel
    return Conv(c_in, c_out, image, (kernel, kernel), (stride, stride))


def _published(row: Row, name: str, columns: tuple[str, ...]) -> Conv | Gemm:
    sizes, batch = [_number(row, column) for column in columns], _number(row, "batch", 1)
    if columns is GEMM:
        m, n, k = sizes
        return Gemm(m, n, k, batch)
    height, width, rows, cols, channels, filters, stride = sizes
    if rows > height or cols > width:
        raise Error(f"the filter, {rows}×{cols}, is larger than the input, {height}×{width}")
    groups = channels if "DP" in name else 1  # SCALE-Sim's mark of a depthwise layer
    strides = stride, _number(row, "stride_width", stride)
    return Conv(channels // groups, filters, (height, width), (rows, cols), strides, batch, groups)


def _tiles(row: Row) -> tuple[tuple[str, int], ...] | None:
    if not (given := [column for column in MAPPING if row.get(column)]):
        return None
    if missing := [column for column in MAPPING if column not in given]:
        raise Error(f"the mapping lacks {', '.join(missing)}; give all of its columns, or none")
    order = re.split(r"\s*/\s*", row["loop_order"].lower().replace("pixels", "h/w"))
    if sorted(order) != sorted(TILES):
        raise Error(
            f"loop_order is {row['loop_order']!r}; expected pixels, c_out and c_in once each, "
            "outermost first, as in pixels/c_out/c_in"
        )
    return tuple((loop, _number(row, TILES[loop])) for loop in order)
