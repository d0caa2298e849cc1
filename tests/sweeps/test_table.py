import csv
import random

import pytest

import eqsat_fusion as ef
from eqsat_fusion.sweeps.grid import grid_points
from eqsat_fusion.sweeps.table import row_of
from eqsat_fusion.sweeps.tasks import failure

NAMES = ["=1+1", "+a", "-b", "@c", " =d", "'e", 'f,"g"', "007", "true", "é $\\frac{$"]


def made_up(points, cycles):
    figures = {"status": "ok", "gap": 1 / 3, "extract_seconds": 0.5}
    rows = [row_of(p.settings(), failure("") | figures | {"error": None}) for p in points]
    return ef.SweepTable([row | {"cycles": cycles(row)} for row in rows])


@pytest.fixture(scope="module")
def table():
    points = grid_points([{"model": "mlp", "name": name} for name in NAMES])
    table = made_up(points, lambda row: 2**60 + 1)
    table.rows.append(row_of(points[0].settings(), failure('=bad("a,b")\r\nsecond line')))
    return table


def test_csv_holds_no_formula_and_reads_back_whole(table, tmp_path):
    table.save(tmp_path / "results.csv")
    with (tmp_path / "results.csv").open(encoding="utf-8") as file:
        assert not any(c.lstrip().startswith(tuple("=+-@")) for r in csv.reader(file) for c in r)
    assert ef.SweepTable.load(tmp_path).rows == table.rows
    text = (tmp_path / "results.csv").read_text("utf-8")
    (tmp_path / "saved.csv").write_bytes(("\ufeff" + text.replace("\n", "\r\n\r\n")).encode())
    assert ef.SweepTable.load(tmp_path / "saved.csv").rows == table.rows
    assert list(table.to_dataframe()["model"]) == [*NAMES, NAMES[0]]


@pytest.mark.parametrize("separator", ";\t")
def test_csv_reads_back_from_a_spreadsheet_with_a_column_of_notes(table, tmp_path, separator):
    path = tmp_path / "results.csv"
    table.save(path)
    with path.open(encoding="utf-8") as file:
        header, *rows = csv.reader(file)
    with path.open("w", encoding="utf-8", newline="") as file:
        lines = [[*header, "note", ""], *([*row, "seen", ""] for row in rows)]
        csv.writer(file, delimiter=separator).writerows(lines)
    assert ef.SweepTable.load(path).rows == [row | {"note": "seen"} for row in table.rows]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("cycles,", "time,", ":1: this is not the header"),
        (",1\n", ",2\n", ":2: its format is 2"),
        (",1\n", "\n", ":2: this row has"),
        ("1048576", '"1,048,576"', ":2: sram.bytes is '1,048,576'"),
    ],
)
def test_a_changed_csv_is_refused(table, tmp_path, old, new, message):
    path = tmp_path / "results.csv"
    table.save(path)
    path.write_text(path.read_text("utf-8").replace(old, new), "utf-8")
    with pytest.raises(ef.Error, match=message):
        ef.SweepTable.load(path)


def test_the_pareto_front_is_what_nothing_beats():
    vary = {"sram.bytes": [1, 2, 3, 4, 5], "dram.bytes_per_cycle": [1, 2, 3, 4]}
    generator = random.Random(0)
    points = grid_points([{"model": "mlp", "name": NAMES[-1]}], ["tree", "auto"], vary=vary)
    table = made_up(points, lambda row: generator.randrange(12 - row["sram.bytes"], 30))

    def place(row):
        return row["sram.bytes"], row["dram.bytes_per_cycle"], row["cycles"]

    places = set(map(place, table))
    front = {p for p in places if not any(q != p and all(map(int.__le__, q, p)) for q in places)}
    assert sorted(map(place, table.pareto())) == sorted(front) and len(front) > 2
    figure = table.plot_hardware()
    assert figure._repr_png_().startswith(b"\x89PNG")
    marked = figure.axes[0].lines[-1].get_xydata()
    assert sorted(map(tuple, marked)) == sorted((sram, cycles) for sram, _, cycles in front)


def test_extractors_are_compared_on_the_same_problem():
    points = grid_points("mlp", ["tree", "auto"], vary={"launch_cycles": [100, 1000]})
    table = made_up(points, lambda row: row["launch_cycles"] + 50 * (row["extractor"] == "tree"))
    tree, auto = (dots.get_offsets()[:, 1] for dots in table.plot_extraction().axes[0].collections)
    assert (list(tree), list(auto)) == (pytest.approx([50, 5]), [0, 0])
