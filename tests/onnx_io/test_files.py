"""No output destroys a file that the run reads, and stored tensors keep their form."""

import os
import stat
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import eqsat_fusion as ef
from eqsat_fusion.cli import main
from eqsat_fusion.frontends.onnx import limits
from eqsat_fusion.targets.npu.hardware.machine import PRESETS
from tests import runtimes
from tests.checks import parsed

FEED = {"x": np.ones((2, 64), np.float32)}


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def scaled_layer():
    return parsed("""g (float[2,64] x) => (float[2,64] y) <float k = {0.5}> {
        p = MatMul (x, w)  y = Mul (p, k) }""")


def save_layer(path="net.onnx", data="net.onnx.data"):
    model = scaled_layer()
    w = np.random.default_rng(0).random((64, 64), np.float32)
    model.graph.initializer.append(numpy_helper.from_array(w, "w"))
    onnx.save(model, path, save_as_external_data=True, location=data)
    return values_of(path)


def values_of(path):
    return runtimes.onnxruntime(str(path))(FEED)[0]


def contents():
    return {path: path.read_bytes() for path in Path().iterdir()}


def mode(path):
    return stat.S_IMODE(os.stat(path).st_mode)


@pytest.mark.parametrize(
    ("command", "victim"),
    [
        ("simulate net.onnx --uops net", "the model's weights"),
        ("optimize net.onnx -o net.weights", "the model's weights"),
        ("optimize net.onnx -o link", "the model's weights"),
        ("optimize net.onnx --egraph hard", "the model's weights"),
        ("optimize net.onnx --report net.onnx", "the model"),
        ("simulate net.onnx --hardware hw.toml --trace hw.toml", "the hardware file"),
        ("optimize net.onnx --rules mine.egg -o mine.egg", "a rule file"),
        ("simulate saved --trace saved.weights", "the listing's weights"),
        ("simulate saved --trace saved", "the listing"),
    ],
)
def test_a_command_overwrites_nothing_that_it_reads(command, victim, capsys):
    save_layer(data="net.weights")
    os.symlink("net.weights", "link")
    os.link("net.weights", "hard")
    Path("hw.toml").write_text((PRESETS / "npu.toml").read_text())
    Path("mine.egg").write_text('(rewrite (Abs (Abs x)) (Abs x) :name "mine" :ruleset exact)')
    ef.optimize("net.onnx").lower().save("saved")
    before = contents()
    assert main(command.split()) == 2
    assert f"would overwrite {victim};" in capsys.readouterr().err
    assert contents() == before


@pytest.mark.parametrize(
    "save",
    [
        lambda result: result.save_onnx("net.weights"),
        lambda result: result.save_egraph("net.onnx"),
        lambda result: result.save_report("hw.toml"),
        lambda result: result.lower().save("net"),
        lambda result: result.simulate().save_trace("net.weights"),
    ],
)
def test_a_result_overwrites_nothing_that_it_was_made_from(save):
    save_layer(data="net.weights")
    Path("hw.toml").write_text((PRESETS / "npu.toml").read_text())
    before = contents()
    with pytest.raises(ef.Error, match="would overwrite"):
        save(ef.optimize("net.onnx", "hw.toml"))
    assert contents() == before


@pytest.mark.parametrize("source", ["backup.onnx", "model.onnx"])
def test_a_large_output_leaves_the_inputs_data_alone(source, monkeypatch):
    monkeypatch.setattr(limits, "MAX_PROTO_BYTES", 10_000)
    expected = save_layer("backup.onnx", "model.onnx.data")
    Path("model.onnx").write_bytes(Path("backup.onnx").read_bytes())
    os.chmod("model.onnx", 0o600)
    for _ in range(2):
        assert main(["optimize", source, "-o", "model.onnx"]) == 0
        np.testing.assert_array_equal(values_of("backup.onnx"), expected)
        np.testing.assert_allclose(values_of("model.onnx"), expected, 1e-5)
    assert mode("model.onnx") == mode("model.onnx.1.data") == 0o600


def test_the_data_of_a_functions_default_is_protected():
    model = parsed("g (float[2,64] x) => (float[2,64] y) { y = Relu (x) }")
    default = helper.make_attribute("w", numpy_helper.from_array(np.ones(9, np.float32)))
    Path("default.bin").write_bytes(default.t.raw_data)
    onnx.external_data_helper.set_external_data(default.t, "default.bin")
    default.t.ClearField("raw_data")
    model.functions.add(name="f", domain="mine", attribute_proto=[default])
    Path("in.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(ef.Error, match="would overwrite the model's weights"):
        ef.optimize("in.onnx").save_onnx("default.bin")


def test_large_weights_never_go_through_a_link(monkeypatch):
    monkeypatch.setattr(limits, "MAX_PROTO_BYTES", 10_000)
    expected = save_layer()
    os.symlink(os.devnull, "out.onnx.data")
    ef.optimize("net.onnx").save_onnx("out.onnx")
    np.testing.assert_allclose(values_of("out.onnx"), expected, 1e-5)


def test_pipes_links_and_modes_are_kept():
    os.mkfifo("pipe")
    reader = os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)
    assert main(["optimize", "gelu", "-o", "pipe"]) == 0
    assert stat.S_ISFIFO(os.lstat("pipe").st_mode)
    piped = os.read(reader, 1 << 16)
    os.close(reader)
    Path("m.onnx").touch(0o600)
    os.symlink("m.onnx", "link.onnx")
    assert main(["optimize", "gelu", "-o", "link.onnx"]) == 0
    assert Path("m.onnx").read_bytes() == piped
    assert main(["optimize", "link.onnx", "-o", "m.onnx"]) == 0
    assert os.path.islink("link.onnx") and mode("m.onnx") == 0o600


def hub_cache(data_blob):
    snapshot = Path("snapshots", "x")
    snapshot.mkdir(parents=True)
    expected = save_layer(snapshot / "model.onnx", "model.onnx_data")
    for file, blob in (("model.onnx", Path("blobs", "1a2b")), ("model.onnx_data", data_blob)):
        blob.parent.mkdir(exist_ok=True)
        (snapshot / file).rename(blob)
        (snapshot / file).symlink_to("../.." / blob)
    return snapshot / "model.onnx", expected


def test_a_model_and_its_data_may_both_be_links_into_one_folder():
    source, expected = hub_cache(Path("blobs", "3c4d"))
    ef.optimize(source).save_onnx("out.onnx")
    np.testing.assert_allclose(values_of("out.onnx"), expected, 1e-5)


def test_data_outside_both_folders_is_refused():
    source, _ = hub_cache(Path("elsewhere", "3c4d"))
    with pytest.raises(ef.Error, match="leads outside"):
        ef.optimize(source)


@pytest.mark.parametrize(
    ("dtype", "opset"), [(ml_dtypes.int4, 21), (ml_dtypes.uint4, 21), (ml_dtypes.uint2, 25)]
)
def test_sub_byte_data_without_a_length_keeps_its_own_bytes(dtype, opset):
    model = parsed(
        """g (float[2,64] x) => (float[2,3] y) <float step = {0.1}> {
            wide = DequantizeLinear (w, step)  y = MatMul (x, wide) }""",
        opset,
    )
    w = numpy_helper.from_array((np.arange(64 * 3).reshape(64, 3) % 3).astype(dtype), "w")
    packed = w.raw_data
    Path("weights.bin").write_bytes(packed + b"another tensor")
    w.ClearField("raw_data")
    w.data_location = TensorProto.EXTERNAL
    w.external_data.add(key="location", value="weights.bin")
    model.graph.initializer.append(w)
    Path("in.onnx").write_bytes(model.SerializeToString())
    ef.optimize("in.onnx").save_onnx("out.onnx")
    written = {tensor.name: tensor for tensor in onnx.load("out.onnx").graph.initializer}
    assert (written["w"].data_type, written["w"].raw_data) == (w.data_type, packed)


@pytest.mark.parametrize("is_node", [False, True])
def test_a_sparse_tensor_stays_sparse(is_node):
    values = numpy_helper.from_array(np.float32([1, 2, 3]), "w")
    w = helper.make_sparse_tensor(values, numpy_helper.from_array(np.int64([0, 70, 999])), (64, 64))
    model = scaled_layer()
    if is_node:
        model.graph.node.insert(0, helper.make_node("Constant", [], ["w"], sparse_value=w))
    else:
        model.graph.sparse_initializer.append(w)
    result = ef.optimize(model)
    result.save_onnx("out.onnx")
    assert len(onnx.load("out.onnx").graph.sparse_initializer) == (not is_node)
    assert os.path.getsize("out.onnx") < 1000
    np.testing.assert_array_equal(values_of("out.onnx"), runtimes.onnxruntime(model)(FEED)[0])
    with pytest.raises(ef.Error, match="text syntax cannot hold"):
        result.save_onnx("out.onnxtxt")


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16, np.int8, np.uint64, bool])
def test_a_text_file_keeps_every_bit(dtype):
    w = np.random.default_rng(0).uniform(0, 99, (3, 5)).astype(dtype)
    graph = ef.Graph()
    graph.output("y", ef.ops.concat([graph.input("x", (1, 5), dtype), graph.constant("w", w)], 0))
    ef.optimize(graph).save_onnx("out.onnxtxt")
    read = ef.optimize("out.onnxtxt").run({"x": w[:1]})["y"]
    np.testing.assert_array_equal(read[1:], w, strict=True)
