"""What a caller may hand to a compiled program, and what it may do with the results."""

import json
import os
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import eqsat_fusion as ef
from eqsat_fusion.cli import main
from eqsat_fusion.targets.cpu import compile_plan
from eqsat_fusion.targets.cpu.driver import compiler
from tests.checks import parsed
from tests.cpu.plans import weights
from tests.onnx_io.test_traps import TRAPS

W, X = weights(48, 40), weights(300, 48, seed=1)


def expected(x):
    h = np.maximum(x @ W, 0)
    return h - h.mean(0)


@pytest.fixture(scope="module")
def result():
    graph = ef.Graph()
    h = ef.ops.relu(graph.input("x", X.shape) @ W)
    graph.output("y", h - ef.ops.reduce_mean(h, 0))
    return ef.optimize(graph, hardware="cpu")


@pytest.fixture(scope="module")
def program(result):
    return result.compile(threads=2)


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        ({}, "'x' is missing"),
        ({"x": X, "z": X}, "no input 'z'"),
        ({"x": X[1:]}, "299"),
        ({"x": X.T}, "give it as"),
        ({"x": X.ravel()}, "14400"),
        ({"x": X.astype(float)}, "float64"),
        ({"x": X.astype(">f4")}, "give it as"),
        ({"x": None}, "give it as"),
        ({"x": [[1.0], [1.0, 2.0]]}, "'x'"),
        (X, "dict of arrays"),
    ],
)
def test_a_wrong_input_is_refused_and_does_no_harm(program, inputs, cause):
    with pytest.raises(ef.Error, match=cause):
        program(inputs)
    np.testing.assert_allclose(program({"x": X})["y"], expected(X), atol=1e-6)


@pytest.mark.parametrize(
    "x",
    [
        np.asfortranarray(X),
        X[::-1],
        np.repeat(X, 2, axis=1)[:, ::2],
        np.broadcast_to(X[0], X.shape),
        np.frombuffer(X.tobytes(), "f").reshape(X.shape),
        np.frombuffer(bytearray(1) + X.tobytes(), "f", offset=1).reshape(X.shape),
        np.append(X[0, 0], X)[1:].reshape(X.shape),
    ],
    ids=["columns", "reversed", "gaps", "broadcast", "read-only", "odd address", "off a vector"],
)
def test_arrays_may_lie_anyhow(program, x):
    before = x.copy()
    np.testing.assert_allclose(program({"x": x})["y"], expected(before), atol=1e-6)
    np.testing.assert_array_equal(x, before)


def test_a_result_or_a_view_of_it_outlives_later_calls(program):
    rows = [program({"x": X * scale})["y"][3] for scale in range(6)]
    for scale, row in enumerate(rows):
        np.testing.assert_allclose(row, expected(X * scale)[3], atol=1e-5)


def test_outputs_share_memory_with_nothing():
    text = """g (float[4] x) => (float[4] a, float[4] b, float[2,2] c, float[4] w) {
        a = Relu(x) b = Relu(x) s = Constant<value_ints=[2,2]>() c = Reshape(x, s)
        w = Constant<value_floats=[1.0,2.0,3.0,4.0]>() }"""
    program, x = ef.optimize(parsed(text), hardware="cpu").compile(), np.zeros(4, "f")
    for _ in range(2):
        outputs = program({"x": x})
        for output in outputs.values():
            output += 1
        assert [output.sum() for output in (x, *outputs.values())] == [0, 4, 4, 4, 14]


def test_calls_from_several_threads(program):
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            results = list(pool.map(lambda n: program({"x": X + n / 99})["y"], range(100)))
    finally:
        sys.setswitchinterval(interval)
    for n, y in enumerate(results):
        np.testing.assert_allclose(y, expected(X + n / 99), atol=1e-4)


def test_an_index_out_of_range_is_an_error():
    graph = ef.Graph()
    graph.output("y", ef.ops.gather(graph.constant("w", W), graph.input("i", (2,), "int64")) * 2)
    program = ef.optimize(graph, hardware="cpu").compile()
    for index in (48, -49, 2**32):
        with pytest.raises(ef.Error, match=f"Gather.*{index}"):
            program({"i": np.array([0, index])})
    np.testing.assert_array_equal(program({"i": np.array([47, -48])})["y"], W[[47, 0]] * 2)


def test_opaque_ops_are_listed():
    assert ef.optimize(TRAPS["unknown_op_in_the_middle"]).compile().fallbacks == ("LRN",)


def test_more_layers_take_no_more_compiling_and_no_more_scratch(monkeypatch):
    compiled, original = [], compiler.compile_kernel
    monkeypatch.setattr(
        compiler, "compile_kernel", lambda *a, **k: compiled.append(a) or original(*a, **k)
    )

    def needs(layers):
        graph = ef.Graph()
        x = graph.input("x", (64, 64))
        for layer in range(layers):
            x = x @ weights(64, 64, seed=layer)
        graph.output("y", x)
        compiled.clear()
        program = compile_plan(ef.optimize(graph).baseline_plan)
        return len(compiled), program.scratch_bytes

    assert needs(4) == needs(12) == (1, 2 * 64 * 64 * 4)


@pytest.mark.parametrize("threads", [0, -1, 1.5, "2", True, 10_000])
def test_a_wrong_thread_count(result, threads):
    with pytest.raises(ef.Error, match="threads"):
        result.compile(threads)


def test_without_the_extra_the_error_says_how_to_install_it(result, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "halide", None)
    with pytest.raises(ef.Error, match=r"pip install.*\[cpu\]"):
        result.compile()
    assert main(["run", "mlp"]) == 2
    assert "[cpu]" in capsys.readouterr().err


def test_the_command_checks_and_times(monkeypatch, capsys):
    monkeypatch.setattr("eqsat_fusion.cli.run.TIMING_SECONDS", 0)
    assert main(["run", str(TRAPS["unknown_op_in_the_middle"]), "--threads", "1"]) == 0
    out = capsys.readouterr().out
    assert re.findall(r"^(\D+?) +\d+\.\d{3} ", out, re.M)[-2:] == ["unfused", "ONNX Runtime"]
    assert "left to the reference: LRN" in out


def test_the_command_without_onnxruntime(monkeypatch, capsys):
    monkeypatch.setattr("eqsat_fusion.cli.run.TIMING_SECONDS", 0)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert main(["run", "matmul_relu", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["check"]["ok"]
    assert [name for name, s in report["latency_seconds"].items() if s] == ["fused", "unfused"]


def test_the_command_fails_on_wrong_values(monkeypatch):
    monkeypatch.setattr("eqsat_fusion.cli.run.TIMING_SECONDS", 0)
    monkeypatch.setattr(
        "eqsat_fusion.targets.cpu.schedule.packing.Packing.packed",
        lambda self, _: np.ones(self.shape, "f"),
    )
    assert main(["run", "matmul_relu"]) == 1


def test_a_call_runs_without_the_interpreter():
    """The loop ends only once another thread has changed its input."""
    text = """g (float[1] x) => (int64 y) { zero = Constant<value_int = 0>()
        y = Loop<body = l (int64 i, bool go, int64 n) => (bool on, int64 n2) {
            n2 = Identity(i) top = ReduceMax<keepdims = 0>(x)
            on = Cast<to = 9>(top) }>("", "", zero) }"""
    program, x = ef.optimize(parsed(text)).compile(1), np.ones(1, "f")
    assert program.fallbacks == ()
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(program, {"x": x})
        while not waiting.running():
            time.sleep(0.01)
        time.sleep(0.05)
        assert program({"x": 0 * x})["y"] == 0 and not waiting.done()
        x[0] = 0
        assert waiting.result()["y"] >= 0


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_can_call(program):
    program({"x": X})
    if not (child := os.fork()):
        os._exit(int(not np.allclose(program({"x": X})["y"], expected(X), atol=1e-6)))
    assert os.waitpid(child, 0)[1] == 0


def test_the_profile_gives_each_kernel_its_work_and_layers(monkeypatch, capsys):
    monkeypatch.setattr("eqsat_fusion.cli.run.TIMING_SECONDS", 0)
    assert main(["run", "mlp", "--profile", "--json"]) == 0
    kernels = ef.optimize(ef.examples.load("mlp"), hardware="cpu").kernels
    profile = json.loads(capsys.readouterr().out)["profile"]
    assert [(k["macs"], k["origins"]) for k in profile] == [(k.macs, [*k.origins]) for k in kernels]
    assert all(k["seconds"] > 0 and k["gflops"] > 0 for k in profile)
    assert main(["run", "mlp", "--profile"]) == 0
    assert "GFLOP/s" in capsys.readouterr().out
