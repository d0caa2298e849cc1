import socket

import pytest

import eqsat_fusion as ef
from eqsat_fusion.cli import main
from eqsat_fusion.sweeps import workers
from eqsat_fusion.sweeps.run import file_points

SPEC = """
models = ["mlp", { model = "m.onnxtxt", name = "wide", dims = { n = 64 } }]
extractors = ["greedy", "auto"]
hardware = ["tile32", "chip.toml"]

[rule_sets]
exact = { math = "exact" }
own = { rules = ["own.egg"] }

[vary]
sram.bytes = [1024, 2048]
"dram.bytes_per_cycle" = 8
"""


@pytest.mark.parametrize("saved", [SPEC, "\ufeff\r\n" + SPEC.replace("\n", "\r\n\r\n")])
def test_a_file_gives_its_grid_with_paths_from_its_own_folder(saved, tmp_path):
    (tmp_path / "sweep.toml").write_bytes(saved.encode())
    (tmp_path / "m.onnxtxt").write_text("read by the worker")
    (tmp_path / "own.egg").write_text(";; no rules yet")
    (tmp_path / "chip.toml").write_text(
        "clock_mhz = 5\nlaunch_cycles = 1\nvector.lanes = 4\nsram.bytes = 9\n"
        'array = { rows = 4, cols = 4, dataflow = "output_stationary" }\n'
        "dram = { bytes_per_cycle = 1, latency_cycles = 1 }"
    )
    points = file_points(tmp_path / "sweep.toml", {})
    assert len({point.key for point in points}) == 2 * 2 * 2 * 2 * 2
    last = {"model": "wide", "rule_set": "own", "extractor": "auto", "hardware": "chip"}
    last |= {"sram.bytes": 2048, "dram.bytes_per_cycle": 8, "dims": {"n": 64}}
    assert points[-1].settings().items() >= last.items()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "models is missing"),
        ("models = [", "not valid TOML"),
        ("models = []", "models is empty"),
        ("models = [3]", "a model is given as 3"),
        ('models = "mpl"', "or name an example: mlp"),
        ('models = "gone.onnx"', "gone.onnx: cannot read this model"),
        ('models = ["mlp", "mlp"]', "2 models are named 'mlp'"),
        ('models = [{ model = "mlp", dims = 3 }]', "give dims as sizes by name"),
        ('models = [{ model = "mlp", size = 3 }]', "unknown key 'size'"),
        ('models = "mlp"\nextractor = "ilp"', "unknown key 'extractor'"),
        ('models = "mlp"\nextractors = ["best"]', "unknown extractor 'best'"),
        ('models = "mlp"\nversion = 2', "version is 2"),
        ('models = "mlp"\ntime_limit = "long"', "the time limit is 'long'"),
        ('models = "mlp"\nhardware = "gpu"', "'gpu' is no file and no preset"),
        ('models = "mlp"\nvary = 3', "vary is 3"),
        ('models = "mlp"\nvary.sram.size = [1]', "vary: [sram] unknown key 'size'"),
        ('models = "mlp"\nvary.sram.bytes = [64, -1]', "bytes is -1"),
        ('models = "mlp"\nvary.sram.bytes = []', "sram.bytes is empty"),
        ('models = "mlp"\nrule_sets = ["a"]', "give tables by name"),
        ('models = "mlp"\nrule_sets.a.math = "fast"', "rule set 'a': unknown math level 'fast'"),
        ('models = "mlp"\nrule_sets.a.without = ["x"]', "unknown rule or rule file 'x'"),
        (
            f'models = "mlp"\n[vary]\nlaunch_cycles = {[*range(400)]}\nclock_mhz = {[*range(400)]}',
            "160,000 points, over the limit",
        ),
    ],
    ids=lambda text: text[:40],
)
def test_a_bad_file_stops_before_any_work(text, message, tmp_path, capsys):
    (tmp_path / "sweep.toml").write_text(text)
    assert main(["sweep", str(tmp_path / "sweep.toml"), "-o", str(tmp_path / "out")]) == 2
    error = capsys.readouterr().err
    assert "sweep.toml: " in error and message in error
    assert not (tmp_path / "out").exists()


def test_bad_folders(tmp_path):
    (tmp_path / "points.jsonl").write_text('{"format": 2}')
    with pytest.raises(ef.Error, match=r"points.jsonl:1: its format is 2"):
        ef.sweep("mlp", out=tmp_path)
    with pytest.raises(ef.Error, match="cannot write it"):
        ef.sweep("mlp", out=tmp_path / "points.jsonl")


def test_an_absent_scheduler(monkeypatch):
    monkeypatch.setattr(workers, "CONNECT_SECONDS", 0.2)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(ef.Error, match="cannot reach a Dask scheduler"):
            ef.sweep("mlp", scheduler=f"tcp://127.0.0.1:{unused.getsockname()[1]}")
