"""What the commands say of the written file, and the check's flags."""

import json

import ml_dtypes
import numpy as np
import onnx
import pytest

import eqsat_fusion as ef
from eqsat_fusion.cli import main
from eqsat_fusion.targets.npu.hardware.machine import preset_names
from tests.checks import parsed
from tests.onnx_io.test_verdicts import logistic

MODEL = """g (float[n,4] x) => (float[n,4] y) <float two = {2}> {
    a = Identity (x)  b = Mul (a, two)  y = Relu (b) }"""
X = np.ones((3, 4), "float32")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for module in ("run", "written"):
        monkeypatch.setattr(f"eqsat_fusion.cli.{module}.TIMING_SECONDS", 0)
    onnx.save(parsed(MODEL, 13), "in.onnx")
    return tmp_path


def run(capsys, command, status=0):
    assert main(command.split()) == status
    out, err = capsys.readouterr()
    return json.loads(out) if "--json" in command else out or err


def test_the_summary_leads_with_the_written_file(capsys, folder):
    onnx.save(parsed("g (float[4] x) => (float[4] y) { a = Identity (x) y = Exp (a) }"), "in.onnx")
    before = (folder / "in.onnx").stat().st_size
    out = run(capsys, "optimize in.onnx -o in.onnx")
    rows = [line.split() for line in out.splitlines()]
    assert rows[0][0] == "in.onnx" and rows[1][:3] == ["nodes", "2", "1"]
    assert ["Identity", "1", "0"] in rows and ["opset", "21", "21"] in rows
    assert ["bytes", str(before), str((folder / "in.onnx").stat().st_size)] in [r[:3] for r in rows]
    assert "nothing to rewrite" not in out


def test_the_written_file_in_json(capsys, folder):
    report = run(capsys, "optimize in.onnx -o out.onnx --opset keep --time --json")
    written = report["written"]
    assert (written["nodes"], written["opset"], written["before"]["nodes"]) == (2, 13, 3)
    assert written["bytes"] == (folder / "out.onnx").stat().st_size
    assert written["ops"] == {"Mul": 1, "Relu": 1}
    assert report["latency_seconds"]["input"] > 0 < report["latency_seconds"]["written"]
    assert "written" not in run(capsys, "optimize in.onnx --json")


def test_the_size_counts_external_data(capsys, folder, monkeypatch):
    model = ef.optimize(ef.examples.load("mlp")).to_onnx()
    onnx.save(model, "in.onnx", save_as_external_data=True, location="in.onnx.data")
    monkeypatch.setattr("eqsat_fusion.frontends.onnx.limits.MAX_PROTO_BYTES", 10_000)
    written = run(capsys, "optimize in.onnx -o out.onnx --json")["written"]
    for name, counted in (("in", written["before"]), ("out", written)):
        files = folder / f"{name}.onnx", folder / f"{name}.onnx.data"
        assert counted["bytes"] == sum(file.stat().st_size for file in files)


def test_a_search_that_ran_out_of_time_says_so(capsys):
    assert "ran out of time" not in run(capsys, "optimize mlp")
    out = run(capsys, "optimize mlp --time-limit 0")
    assert "ran out of time" in out and "--time-limit" in out
    assert "extraction" in run(capsys, "optimize mlp --time-limit 0 --json")["out_of_time"]


def test_an_opaque_op_says_why(capsys):
    text = """g (float[4] x) => (float[2] y) <int64[1] k = {2}> {
        a = Exp (x)  b, i = TopK (a, k)  y = Neg (b) }"""
    onnx.save(parsed(text), "in.onnx")
    why = "it is not in the op table"
    assert f"opaque: 1 TopK ({why})" in run(capsys, "optimize in.onnx")
    report = run(capsys, "optimize in.onnx --explain a --explain b --json")
    assert (report["opaque"], report["opaque_reasons"]) == ({"TopK": 1}, {"TopK": [why]})
    assert all(f"TopK is opaque, and runs on the host: {why}" in report["explain"][n] for n in "ab")


def test_the_help_lists_presets_and_dialects(capsys):
    with pytest.raises(SystemExit):
        main(["optimize", "--help"])
    out = capsys.readouterr().out
    assert all(name in out for name in (*preset_names(), "standard", "onnxruntime", "keep"))


@pytest.mark.parametrize("command", ["optimize --check", "simulate --check", "run"])
def test_inputs_and_tolerance_decide_the_verdict(command, capsys, folder):
    if command == "run":
        pytest.importorskip("halide")
    text = "g (float[n,4] x) => (float[n,4] y) { a = Abs (x)  y = Neg (a) }"
    onnx.save(parsed(text), "in.onnx")
    rule = '(rewrite (Neg (Abs x)) x :name "true-of-negative-numbers" :ruleset exact)'
    (folder / "false.egg").write_text(rule)
    np.savez("negative.npz", x=-X)
    np.savez("positive.npz", x=X / 1000)
    command += " in.onnx --rules false.egg --json"
    assert run(capsys, command, 1)["check"]["verdict"] == "failed"
    run(capsys, f"{command} --inputs negative.npz")
    run(capsys, f"{command} --inputs positive.npz --tolerance 1e-3", 1)
    run(capsys, f"{command} --inputs positive.npz --tolerance 3e-3")


def test_chaos_has_status_1_and_writes_nothing(capsys, folder):
    model = logistic(80)
    model.graph.node[0].CopyFrom(onnx.helper.make_node("Softsign", ["x"], ["s"]))
    model.graph.node.insert(1, onnx.helper.make_node("Exp", ["s"], ["e"]))
    model.graph.node.insert(2, onnx.helper.make_node("Log", ["e"], ["l"]))
    model.graph.node.insert(3, onnx.helper.make_node("Abs", ["l"], ["x0"]))
    onnx.save(model, "in.onnx")
    (folder / "log.egg").write_text(
        '(rewrite (Log (Exp x)) x :name "log-exp" :ruleset reassociate)'
    )
    out = run(capsys, "optimize in.onnx --rules log.egg -o out.onnx --check", 1)
    assert "INCONCLUSIVE: the model is too chaotic to judge" in out
    assert not (folder / "out.onnx").exists()


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({}, "no array for the input 'x'"),
        ({"x": X, "z": X}, "unknown input 'z'; expected one of: x"),
        ({"arr_0": X}, "numpy.savez(FILE, name=array"),
        ({"x": X.astype("float64")}, "float64, but the model takes float32"),
        ({"x": X.T}, "shape [4, 3], but the model takes [n, 4]"),
        ({"x": X[0]}, "shape [4]"),
        ({"x": np.array([{}], object)}, "pickled"),
    ],
)
def test_bad_arrays(arrays, cause, capsys):
    np.savez("in.npz", **arrays)
    err = run(capsys, "optimize in.onnx --check --inputs in.npz", 2)
    assert "in.npz: " in err and cause in err


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--check --inputs none.npz", "cannot read it"),
        ("--check --inputs .", "cannot read it"),
        ("--check --inputs one.npy", "no whole .npz file"),
        ("--check --inputs cut.npz", "no whole .npz file"),
        ("--check --inputs in.npz --dim n=2", "takes [2, 4]"),
        ("--check --inputs in.npz -o in.npz", "the file of inputs"),
        ("--inputs in.npz", "add --check"),
        ("--tolerance 1", "add --check"),
        ("--check --tolerance -1", "0 or more"),
        ("--check --tolerance inf", "finite"),
        ("--check --tolerance nan", "finite"),
    ],
)
def test_bad_flags(flags, cause, capsys, folder):
    np.save("one.npy", X)
    np.savez("in.npz", x=X)
    (folder / "cut.npz").write_bytes((folder / "in.npz").read_bytes()[:-30])
    assert cause in run(capsys, f"optimize in.onnx {flags}", 2)


def test_inputs_that_the_model_refuses(capsys):
    text = "g (int64[2] i) => (float[2] y) <float[2] t = {1, 2}> { y = Gather (t, i) }"
    onnx.save(parsed(text), "in.onnx")
    np.savez("in.npz", i=np.int64([0, 7]))
    assert "other --inputs" in run(capsys, "optimize in.onnx --check --inputs in.npz", 2)


def test_inputs_of_a_type_that_numpy_lacks(capsys):
    onnx.save(parsed("g (bfloat16[2] x) => (bfloat16[2] y) { y = Neg (x) }"), "in.onnx")
    np.savez("in.npz", x=np.ones(2, ml_dtypes.bfloat16))
    run(capsys, "optimize in.onnx --check --inputs in.npz")


def test_weights_of_four_bits_count_half_a_byte():
    graph = ef.Graph()
    levels = graph.constant("levels", np.ones((64, 32), ml_dtypes.int4))
    graph.output("y", graph.input("x", (2, 64)) @ ef.ops.dequantize(levels, 0.5))
    assert all(1024 <= size < 1040 for size in ef.optimize(graph).weight_bytes)
