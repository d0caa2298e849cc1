import numpy as np
import onnx
import pytest

import eqsat_fusion as ef
from eqsat_fusion.check import check_export
from eqsat_fusion.cli import main
from eqsat_fusion.frontends.onnx import limits
from eqsat_fusion.frontends.onnx.load import load_graph
from eqsat_fusion.targets.onnx.write.model import to_model
from eqsat_fusion.targets.onnx.write.saving import save_model
from tests.checks import parsed
from tests.onnx_io.test_bad_input import layer


def test_a_saved_file_is_the_model_that_to_model_gives(tmp_path):
    graph = load_graph(layer())
    save_model(graph, tmp_path / "out.onnx")
    assert onnx.load(tmp_path / "out.onnx") == to_model(graph)
    assert [path.name for path in tmp_path.iterdir()] == ["out.onnx"]


def test_a_model_too_large_for_one_file_gets_external_data(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_PROTO_BYTES", 10_000)
    path, checked = tmp_path / "out.onnx", []

    def verify(draft):
        checked.append(check_export(layer(), draft).ok)

    save_model(load_graph(layer()), path, verify=verify)
    assert checked == [True] and path.stat().st_size < 1000
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out.onnx", "out.onnx.data"]
    # Written over itself, while its own data is being read.
    assert main(["optimize", str(path), "-o", str(path), "--check"]) == 0
    onnx.checker.check_model(path)
    assert check_export(layer(), path).ok


def test_a_text_file_can_be_written_and_checked(tmp_path):
    save_model(load_graph(layer()), tmp_path / "out.onnxtxt")
    assert check_export(layer(), tmp_path / "out.onnxtxt").ok


def test_a_failed_check_names_the_first_tensor_and_leaves_the_old_file(tmp_path, capsys):
    source, target, rules = tmp_path / "in.onnx", tmp_path / "out.onnx", tmp_path / "wrong.egg"
    text = """g (float[8] x) => (float[8] a, float[8] b) {
        a = Neg (x)  t = Tanh (x)  [culprit] m = Abs (t)  e = Exp (m)  b = Sin (e) }"""
    onnx.save(parsed(text), source)
    target.write_text("old")
    rules.write_text('(rewrite (Abs (Tanh x)) (Abs x) :name "wrong" :ruleset reassociate)')
    assert main(["optimize", str(source), "-o", str(target), "--check", "--rules", str(rules)]) == 1
    printed = capsys.readouterr().out
    assert "the output 'b' is" in printed
    assert "the first tensor that differs is 'm', from node 'culprit' (Abs)" in printed
    assert target.read_text() == "old" and len(list(tmp_path.iterdir())) == 3


@pytest.mark.parametrize("name", ["missing/out.onnx", ".", "new/"])
def test_a_path_that_cannot_be_written(tmp_path, name):
    with pytest.raises(ef.Error, match=r"cannot write|folder"):
        save_model(load_graph(layer()), f"{tmp_path}/{name}")


def test_the_input_model_is_left_as_it_was():
    model = layer()
    before = model.SerializeToString()
    result = ef.optimize(model)
    result.to_onnx().graph.initializer[0].raw_data = b""
    result.run({"x": np.ones((1, 64), np.float32)})
    assert model.SerializeToString() == before
