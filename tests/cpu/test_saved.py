"""Programs in files, and kernels in the cache."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import eqsat_fusion as ef
from eqsat_fusion.check import reference_outputs
from eqsat_fusion.check.comparison import compare
from eqsat_fusion.cli import main
from eqsat_fusion.targets.cpu.codegen import cache, kernels
from eqsat_fusion.targets.cpu.runtime import file
from tests.checks import parsed
from tests.cpu.plans import weights

W, X = weights(48, 40), weights(3000, 48, seed=1)


def layer(w=W, slope=0.5):
    graph = ef.Graph()
    graph.output("y", ef.ops.relu(graph.input("x", ("rows", 48)) @ w) * slope)
    return graph


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "layer.eqsat"
    ef.optimize(layer()).compile(threads=1).save(path)
    return path


@pytest.mark.parametrize("threads", [1, 3])
def test_a_loaded_program_runs_on_any_threads_and_can_replace_its_own_file(saved, threads):
    program = ef.load(saved, threads)
    before = saved.read_bytes()
    program.save(saved)
    assert saved.read_bytes() == before
    for rows in (3000, 1, 0):
        np.testing.assert_allclose(
            program({"x": X[:rows]})["y"], np.maximum(X[:rows] @ W, 0) / 2, atol=1e-6
        )


def test_loading_needs_no_compiler_of_any_kind_and_maps_the_weights(saved):
    script = f"""if True:
        import sys, numpy, eqsat_fusion as ef
        program = ef.load({str(saved)!r}, threads=2)
        assert program({{"x": numpy.ones((999, 48), "f")}})["y"].shape == (999, 40)
        assert not program._image.weights.flags.writeable
        print(*{{"halide", "egglog", "onnx", "ml_dtypes"}} & sys.modules.keys())"""
    done = subprocess.run(
        [sys.executable, "-c", script],
        capture_output=True,
        text=True,
        env=os.environ | {"PATH": ""},
    )
    assert (done.returncode, done.stdout.strip()) == (0, ""), done.stderr


def test_opaque_ops_strings_and_defaults_are_saved_too(tmp_path):
    model = parsed("""g (float[n] x, float[1] bias = {2.0}, string[1] s)
        => (float[n] y, string[1] t, bfloat16[n] b) {
        a = Sinh(x) y = Add(a, bias) b = Cast<to = 16>(x)
        end = Constant<value = string[1] {"é"}>() t = StringConcat(s, end) }""")
    ef.optimize(model).compile().save(tmp_path / "p")
    outputs = ef.load(tmp_path / "p")({"x": X[0], "s": np.array(["caf"], object)})
    np.testing.assert_allclose(outputs["y"], np.sinh(X[0]) + 2, 1e-6)
    assert (outputs["t"].tolist(), outputs["b"].dtype.name) == (["café"], "bfloat16")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: b"", "no compiled program"),
        (lambda data: data[:40], "cut short"),
        (lambda data: data[:-1], "damaged or cut short"),
        (lambda data: data + b"\n", "damaged"),
        (lambda data: data[:-99] + bytes([data[-99] ^ 1]) + data[-98:], "damaged"),
        (lambda data: data[:50] + b"\xff" + data[51:], "damaged"),
        (lambda data: data.replace(b"\n", b"\r\n"), "damaged"),
        (lambda data: data.replace(b"program 2 ", b"program 99"), "version 99.*upgrade"),
    ],
)
def test_a_damaged_file_is_refused(saved, damage, cause, tmp_path):
    (tmp_path / "p").write_bytes(damage(saved.read_bytes()))
    with pytest.raises(ef.Error, match=cause):
        ef.load(tmp_path / "p")


@pytest.mark.parametrize(
    ("other", "cause"),
    [({"features": ["avx9"]}, r"CPU lacks \(avx9\)"), ({"system": "Plan 9"}, "for Plan 9")],
)
def test_a_file_for_another_processor_is_refused(saved, other, cause, tmp_path, monkeypatch):
    program, here = ef.load(saved), file._processor()
    with monkeypatch.context() as patch:
        patch.setattr(file, "_processor", lambda: here | other)
        program.save(tmp_path / "p")
    with pytest.raises(ef.Error, match=cause):
        ef.load(tmp_path / "p")


def test_a_path_that_is_no_file(tmp_path):
    for path in (tmp_path, tmp_path / "none", None):
        with pytest.raises(ef.Error, match="path"):
            ef.load(path)


def test_the_command(tmp_path, capsys):
    model, path = tmp_path / "m.onnx", tmp_path / "m.eqsat"
    ef.optimize(layer()).save_onnx(model)
    assert main(["compile", str(model), "-o", str(path), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["inputs"] == {
        "x": {"shape": ["rows", 48], "dtype": "float32"}
    }
    np.testing.assert_allclose(
        ef.load(path)({"x": X})["y"], reference_outputs(model, {"x": X})["y"], atol=1e-6
    )
    assert main(["compile", str(model), "-o", str(model)]) == 2
    with pytest.raises(ef.Error, match="overwrite"):
        ef.optimize(model).compile().save(model)


def test_the_cache_serves_equal_kernels_only_and_mends_itself(tmp_path, monkeypatch):
    made, original = [], kernels.object_code
    monkeypatch.setattr(kernels, "object_code", lambda *given: made.append(1) or original(*given))

    def compiles(w=W, slope=0.5, folder=tmp_path / "cache"):
        monkeypatch.setenv(cache.FOLDER_VARIABLE, str(folder))
        made.clear()
        y = ef.optimize(layer(w, slope), math="exact").compile(1)({"x": X})["y"]
        np.testing.assert_allclose(y, np.maximum(X @ w, 0) * slope, atol=1e-6)
        return bool(made)

    assert [compiles(), compiles(), compiles(w=-W), compiles(slope=3)] == [True, False, False, True]
    for entry in (tmp_path / "cache").iterdir():
        entry.write_bytes(entry.read_bytes()[:-9])
    assert [compiles(), compiles()] == [True, False]
    assert compiles(folder=entry / "no folder can be here")


def test_processes_may_fill_one_cache_at_once(tmp_path):
    script = """if True:
        from eqsat_fusion.targets.cpu.codegen.cache import cached
        for key in map(str, range(60)):
            assert cached(key, lambda: key.encode() * 50_000) == key.encode() * 50_000"""
    environment = os.environ | {cache.FOLDER_VARIABLE: str(tmp_path)}
    processes = [subprocess.Popen([sys.executable, "-c", script], env=environment) for _ in "abc"]
    assert [process.wait() for process in processes] == [0, 0, 0]
    assert len(os.listdir(tmp_path)) == 60


# It calls each of the machine's functions, and has a host step, a loop and a parallel kernel.
FIRST_SAVED = """g (float[n,16] x, int64[2] i, int64 most) => (float[?,16] y, float[2,16] z) {
    r = Sinh(x) z = Gather(r, i) start = Constant<value_ints = [0]>()
    end = Constant<value_ints = [9999]>() two = Constant<value_ints = [2]>()
    half = Slice(x, start, end, start, two)
    y = Loop<body = l (int64 t, bool go, float[?,16] p) => (bool on, float[?,16] q) {
        on = Identity(go) q = Tanh(p) }>(most, "", half) }"""


def released(name):
    try:
        return ef.load(Path(__file__).with_name(name), threads=2)
    except ef.Error as error:
        assert "this kind of machine" in str(error)
        pytest.skip("it is for Linux on x86-64 with AVX2")


def test_a_program_of_version_2_still_grows_its_cache_in_place():
    """It holds present.k = Concat(past_key_values.k, k) along the middle axis."""
    step, k = (
        released("version_2.eqsat").stateful(),
        np.arange(48, dtype="float32").reshape(2, 3, 8),
    )
    first, second = step({"k": k})["present.k"], step({"k": -k})["present.k"]
    np.testing.assert_array_equal(second, np.concatenate([k, -k], axis=1))
    assert np.shares_memory(first, second)


def test_a_program_of_version_1_still_runs():
    program = released("version_1.eqsat")
    inputs = {"x": X.reshape(-1, 16), "i": np.array([3, -1]), "most": np.array(3)}
    comparison = compare(program(inputs), reference_outputs(parsed(FIRST_SAVED), inputs))
    assert comparison.ok, comparison.message
