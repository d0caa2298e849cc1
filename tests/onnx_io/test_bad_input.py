"""Each fault gets one message that names it."""

import os

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import eqsat_fusion as ef
from eqsat_fusion.cli import main
from eqsat_fusion.frontends.onnx import limits
from eqsat_fusion.frontends.onnx.file.model import read_model
from eqsat_fusion.frontends.onnx.load import load_graph
from eqsat_fusion.targets.onnx.write.model import to_model
from tests.checks import parsed

LAYER = "g (float[n,64] x) => (float[n,64] y) { y = MatMul (x, w) }"


def layer():
    model = parsed(LAYER)
    weights = np.random.default_rng(0).standard_normal((64, 64), np.float32)
    model.graph.initializer.append(numpy_helper.from_array(weights, "w"))
    return model


def refusal(capsys, *arguments):
    assert main(["optimize", *map(str, arguments)]) == 2
    message = capsys.readouterr().err
    assert "Traceback" not in message
    return message


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("model.onnx", None, "check the path"),
        ("model.onnx", b"", "empty"),
        ("model.onnx", layer().SerializeToString()[:9000], "truncated"),
        ("model.onnx", b"<html>not found</html>", "not an ONNX model"),
        ("model.onnx", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        ("model.onnx", b"\x08\x08", "no graph"),
        ("model.onnxtxt", b"# only a comment\n", "empty"),
        ("model.onnxtxt", b"<ir_version: 8>\ng (float[2] x) => (float[2] y)\n{ y = }", "onnxtxt:3"),
        ("model.onnxtxt", b"g () => () " + b"{(" * 5000, "nests"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_no_model(tmp_path, capsys, name, content, cause):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    message = refusal(capsys, tmp_path / name, "-o", tmp_path / "out.onnx")
    assert name in message and cause in message
    assert not (tmp_path / "out.onnx").exists()


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("a = Add (x, y)  y = Relu (a)", "cycle"),
        ("y = Add (x, z)", r"\[2, 3\] and \[4\]"),
        ("y = MatMul (x, x)", "do not match"),
        ("y = Add (x, missing)", "nothing defines 'missing'"),
        ("y = Relu (x)  y = Tanh (x)", "second time"),
        ("y = Relu (x, x)", "2 inputs"),
        ("y = Softmax <axis = 5> (x)", "axes"),
        ("y = Relu <alpha = 1.0> (x)", "attribute 'alpha'"),
        ("y = Cast <to = 7> (x)", "declared float32"),
        ("y = other.Op (x)", "no opset"),
    ],
)
def test_a_graph_that_makes_no_sense(body, cause):
    with pytest.raises(ef.Error, match=cause):
        ef.optimize(parsed(f"g (float[2,3] x, float[4] z) => (float[2,3] y) {{ {body} }}"))


@pytest.mark.parametrize(
    ("sizes", "cause"),
    [
        ({"dims": {"batch": 1}}, "unknown dimension 'batch'; expected one of: n"),
        ({"dims": {"n": -1}}, "whole number"),
        ({"shapes": {"z": (1, 64)}}, "unknown input 'z'"),
        ({"shapes": {"x": (1, 65)}}, "does not fit"),
        ({"dims": {"n": 2}, "shapes": {"x": (3, 64)}}, "does not fit"),
    ],
)
def test_sizes_that_do_not_fit(sizes, cause):
    with pytest.raises(ef.Error, match=cause):
        ef.optimize(layer(), **sizes)


@pytest.mark.parametrize("opset", [6, 999])
def test_an_opset_out_of_range(opset):
    with pytest.raises(ef.Error, match=f"opset is {opset}"):
        ef.optimize(parsed("g (float[2] x) => (float[2] y) { y = Relu (x) }", opset))
    with pytest.raises(ef.Error, match=f"opset is {opset}"):
        ef.optimize(layer()).to_onnx(opset)


def with_external_data(folder, location):
    """A model in `folder`/inner, whose data is really there but is said to be at `location`."""
    path = folder / "inner" / "model.onnx"
    path.parent.mkdir()
    onnx.save(layer(), path, save_as_external_data=True, location="w.bin")
    (folder / "outside.bin").write_bytes((path.parent / "w.bin").read_bytes())
    model = onnx.load(path, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location
    path.write_bytes(model.SerializeToString())
    return path


@pytest.mark.parametrize("location", ["../outside.bin", "{folder}/outside.bin", "link.bin"])
def test_external_data_outside_the_models_folder(tmp_path, capsys, location):
    path = with_external_data(tmp_path, location.format(folder=tmp_path))
    os.symlink(tmp_path / "outside.bin", path.parent / "link.bin")
    assert "outside the model's folder" in refusal(capsys, path)


def test_external_data_that_is_missing_or_short(tmp_path, capsys):
    path = with_external_data(tmp_path, "gone.bin")
    assert "'gone.bin' is missing" in refusal(capsys, path, "-o", tmp_path / "out.onnx")
    (path.parent / "gone.bin").write_bytes(b"short")
    assert "which has 5" in refusal(capsys, path)
    with pytest.raises(ef.Error, match="pass the model's path"):
        ef.optimize(onnx.load(path, load_external_data=False)).to_onnx()


def test_a_weight_with_too_few_values():
    model = layer()
    model.graph.initializer[0].raw_data = bytes(16)
    with pytest.raises(ef.Error, match=r"'w'.*holds 4 values"):
        ef.optimize(model)


def calling_functions(count, calls):
    """Each function calls the next one `calls` times."""
    model = parsed("g (float[2] x) => (float[2] y) { y = local.f0 (x) }")
    model.opset_import.add(domain="local", version=1)
    for level in range(count):
        op, domain = (f"f{level + 1}", "local") if level + 1 < count else ("Relu", "")
        nodes = [
            helper.make_node(op, [f"v{i}"], [f"v{i + 1}"], domain=domain) for i in range(calls)
        ]
        arguments = ["v0"], [f"v{calls}"], nodes, model.opset_import
        model.functions.append(helper.make_function("local", f"f{level}", *arguments))
    return model


def test_the_limits_on_nodes_nesting_and_rank():
    with pytest.raises(ef.Error, match=f"more than {limits.MAX_NODES:,} nodes"):
        read_model(calling_functions(12, calls=10))
    with pytest.raises(ef.Error, match=f"more than {limits.MAX_NESTING} deep"):
        read_model(calling_functions(limits.MAX_NESTING + 1, calls=1))
    assert len(load_graph(calling_functions(limits.MAX_NESTING, calls=1)).nodes) == 1
    shape = ",".join("1" * (limits.MAX_RANK + 1))
    with pytest.raises(ef.Error, match="axes"):
        read_model(parsed(f"g (float[{shape}] x) => (float[{shape}] y) {{ y = Relu (x) }}"))


def test_a_constant_past_the_folding_limit_stays_a_computation():
    model = parsed("""g (float[1] x) => (float[100000,100000] y) <int64[2] s = {100000, 100000}> {
        c = ConstantOfShape <value = float[1] {2.0}> (s)  d = Sqrt (c)  y = Add (d, x) }""")
    assert to_model(load_graph(model)).ByteSize() < 1000


@pytest.mark.parametrize("encode", [
    lambda text: text.encode("utf-8-sig"),
    lambda text: text.encode("utf-16"),
    lambda text: f"\n\n{text}\n\n".replace("\n", "\r\n").encode(),
])  # fmt: skip
def test_text_as_editors_save_it(tmp_path, encode):
    path = tmp_path / "model.onnxtxt"
    path.write_bytes(encode(f"# a comment\n{onnx.printer.to_text(layer())}"))
    assert [node.op for node in load_graph(path).nodes] == ["MatMul"]


def test_an_input_that_is_no_array():
    result = ef.optimize(parsed("g (float[2,2] x) => (float[2,2] y) { y = Neg (x) }"))
    with pytest.raises(ef.Error, match=r"'x' is no array; give it as float32\[2, 2\]"):
        result.run({"x": [[1.0], [1.0, 2.0]]})
