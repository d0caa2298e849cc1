"""`optimize`, and the bad input that all commands on a model share."""

import io
import json
from pathlib import Path

import onnx
import pytest

import eqsat_fusion as ef
from eqsat_fusion.cli import main, progress
from eqsat_fusion.targets.npu.hardware.machine import PRESETS
from eqsat_fusion.targets.onnx.write.model import to_model

HEADER = '<ir_version: 10, opset_import: ["" : 21]>\n'
GOOD = HEADER + "g (float[n,4] x) => (float[n,4] y) { e = Exp(x) y = Relu(e) }"
NPU = (PRESETS / "npu.toml").read_text()
FILES = {
    "good.onnxtxt": GOOD.encode(),
    "empty.onnx": b"",
    "notes.onnx": b"Dear reader, this is no model.",
    "truncated.onnx": to_model(ef.examples.load("mlp")).SerializeToString()[:70_000],
    "cycle.onnxtxt": GOOD.replace("Exp(x)", "Exp(y)").encode(),
    "shapes.onnxtxt": (
        HEADER + "g (float[2,3] a, float[4,5] b) => (float[2,5] y) { y = MatMul(a, b) }"
    ).encode(),
    "key.toml": NPU.replace("lanes", "lines").encode(),
    "tiny.toml": NPU.replace("1048576", "4").encode(),
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    for name, data in FILES.items():
        (tmp_path / name).write_bytes(data)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_table(capsys):
    assert main(["optimize", "good.onnxtxt", "--explain", "e"]) == 0
    out = capsys.readouterr().out
    for text in ("ops", "launches", "DRAM bytes", "cycles", "n=1", "elementwise-chain"):
        assert text in out


def test_json_and_output(capsys, folder):
    command = "optimize good.onnxtxt --dim n=64 -o out.onnx --check --json --egraph e.json"
    assert main(command.split()) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["baseline"]["launches"], report["cost"]["launches"]) == (2, 1)
    assert report["cost"]["dram_bytes"] == 2 * 64 * 4 * 4
    assert report["check"]["ok"] and report["kernels"][0]["ops"] == ["Exp", "Relu"]
    onnx.checker.check_model(folder / "out.onnx", full_check=True)
    assert main(["extract", "e.json"]) == 0


def test_a_failed_check_writes_nothing(capsys, folder):
    false_rule = '(rewrite (Relu (Exp x)) (Neg x) :name "false" :ruleset exact)'
    (folder / "false.egg").write_text(false_rule)
    (folder / "out.onnx").write_text("earlier")
    command = "optimize good.onnxtxt --rules false.egg -o out.onnx --check"
    assert main(command.split()) == 1
    assert "FAILED" in capsys.readouterr().out
    assert (folder / "out.onnx").read_text() == "earlier"
    assert {path.name for path in folder.iterdir()} == {*FILES, "false.egg", "out.onnx"}


def test_progress_goes_to_stderr(capsys, monkeypatch):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    monkeypatch.setattr(progress, "POLL_SECONDS", 0.001)
    assert main(["optimize", "encoder", "--json"]) == 0
    out, err = capsys.readouterr()
    assert json.loads(out)["changed"] and "choosing kernels" in err


@pytest.mark.parametrize("command", ["optimize", "simulate"])
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("missing.onnx", "missing.onnx: no such file"),
        ("mpl", "the examples are mlp"),
        ("empty.onnx", "empty"),
        ("notes.onnx", "not an ONNX model"),
        ("truncated.onnx", "truncated"),
        ("cycle.onnxtxt", "cycle"),
        ("shapes.onnxtxt", "MatMul"),
        ("good.onnxtxt --dim m=1", "unknown dimension 'm'; expected one of: n"),
        ("good.onnxtxt --dim n", "--dim n: expected"),
        ("good.onnxtxt --dim n=1,2", "--dim n=1,2: expected"),
        ("good.onnxtxt --dim n=-1", "zero or more"),
        ("good.onnxtxt --shape x=1,5", "does not fit"),
        ("good.onnxtxt --explain f", "unknown tensor or node 'f'"),
        ("mlp --hardware key.toml", "lines"),
        ("mlp --hardware tiny.toml", "too little SRAM"),
    ],
)
def test_bad_input(command, arguments, cause, capsys):
    assert main([command, *arguments.split()]) == 2
    out, err = capsys.readouterr()
    assert not out and cause in err.splitlines()[-1]


def test_a_name_outside_the_terminal_s_encoding(monkeypatch):
    with open("chip.toml", "w", encoding="utf-8") as file:
        file.write(NPU.replace('"npu"', '"芯片"'))
    terminal = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    monkeypatch.setattr("sys.stdout", terminal)
    assert main(["optimize", "good.onnxtxt", "--hardware", "chip.toml"]) == 0
    terminal.seek(0)
    assert terminal.read().startswith(r"on \u82af\u7247")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("optimize good.onnxtxt --report ./good.onnxtxt", "would overwrite the model"),
        ("simulate good.onnxtxt --trace good.onnxtxt", "would overwrite the model"),
        ("optimize good.onnxtxt -o out --egraph out", "give each its own file"),
        ("optimize good.onnxtxt -o out --report nowhere/r.html", "its folder does not exist"),
        ("simulate good.onnxtxt --uops out --trace out.weights", "give each its own file"),
        ("optimize good.onnxtxt --opset 17", "add -o"),
    ],
)
def test_bad_outputs_are_refused_before_anything_is_written(arguments, cause, capsys):
    assert main(arguments.split()) == 2
    assert cause in capsys.readouterr().err
    assert not Path("out").exists() and Path("good.onnxtxt").read_text() == GOOD
