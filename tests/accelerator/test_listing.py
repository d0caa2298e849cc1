"""Saving a program as text, and reading it back."""

import codecs
import json
import re
from random import Random

import numpy as np
import pytest

import eqsat_fusion as ef
from eqsat_fusion.cli import main
from eqsat_fusion.fusion.target import Unschedulable
from eqsat_fusion.targets.npu.program import Program
from eqsat_fusion.targets.npu.schedule.schedules import SCHEDULES
from tests.accelerator.plans import inputs_for, one_kernel
from tests.accelerator.random_kernels import random_kernel, random_machine
from tests.checks import parsed

WITH_HOST_OPS = """g (float[4,8] x, bool c) => (float[32] y) <int64 axis = {1}, int64[1] n = {32}> {
    e = Exp(x)
    s = CumSum(e, axis)
    b = If(c) <
        then_branch = t () => (float[4,8] p) { p = Tanh(s) },
        else_branch = f () => (float[4,8] q) { q = Neg(s) }>
    y = Reshape(b, n)
}"""


@pytest.fixture(scope="module")
def mlp():
    return ef.optimize(ef.examples.load("mlp"), keep=["h1", "h2"])


@pytest.fixture
def path(mlp, tmp_path):
    mlp.lower().save(tmp_path / "mlp.uops")
    return tmp_path / "mlp.uops"


def assert_same(loaded, program):
    inputs = inputs_for(program)
    before, after = program.simulate(inputs), loaded.simulate(inputs)
    assert list(map(str, loaded)) == list(map(str, program))
    assert after.to_dict() == before.to_dict()
    np.testing.assert_equal(after.outputs, before.outputs)


def assert_round_trip(program, folder):
    program.save(folder / "first")
    Program.load(folder / "first").save(folder / "second")
    assert_same(Program.load(folder / "second"), program)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_each_schedule(mlp, schedule, tmp_path):
    assert_round_trip(mlp.lower(schedule), tmp_path)


def test_host_ops_and_bodies(tmp_path):
    assert_round_trip(ef.optimize(parsed(WITH_HOST_OPS)).lower(), tmp_path)


def test_random_kernels(tmp_path):
    programs = []
    for random in map(Random, range(1000, 1040)):
        try:
            programs.append(one_kernel(random_kernel(random), random_machine(random)))
        except Unschedulable:
            continue
        assert_round_trip(programs[-1], tmp_path)
    assert len(programs) >= 30


@pytest.mark.parametrize("name", ["a ; 0 (1, 2) 0x10", 'two\nlines "x"', "größe\u2028", "# x", " "])
def test_any_tensor_name(name, tmp_path):
    graph = ef.Graph()
    graph.output(f"{name}!", ef.ops.exp(graph.input(name, (4, 4))))
    assert_round_trip(ef.optimize(graph).lower(), tmp_path)


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.encode("utf-16"),
        lambda text: ("# a note\n" + text.replace("\n", " \r\n\r\n\t")).encode(),
    ],
    ids=["bom", "utf-16", "crlf and comments"],
)
def test_other_spellings_read_the_same(mlp, path, resave, capsys):
    path.write_bytes(resave(path.read_text()))
    assert_same(Program.load(path), mlp.lower())
    assert main(["simulate", str(path), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["simulation"]["cycles"] == mlp.simulate().cycles


@pytest.mark.parametrize(
    ("pattern", "replacement", "message"),
    [
        ("listing 3", "listing 4", ":1: this release reads versions 1 to 3, not 4"),
        ("eqsat-fusion", "another", ":1: this is no listing"),
        ('"rows": 32', '"rows": 0', r":2: \[array\] rows is 0"),
        ("schedule", "plan", ":3: expected a line that starts with 'schedule'"),
        ('"type"', '"kind"', ":4: this line is malformed .'type' is missing"),
        (r'inputs \["x"', 'inputs ["z"', ":11: no 'tensor' line declares 'z'"),
        ('"op": "MatMul"', '"op": "Matmul"', ":15: .*Matmul"),
        ('"engine": "matrix"', '"engine": "vector"', ":15: .*does not run on the vector engine"),
        (r"\[128, 1\]", "[128]", ":13: .*an integer stride for each axis"),
        (r"\[0:", "[" + "9" * 30 + ":", "no whole number up to"),
        ("LOAD x", "LOAD y", r":\d+: a uOp of this form starts with 'LOAD x\('"),
        (" -> 0x0000", "", r":\d+: this line is malformed"),
        (r"\[0:", "[a:", "is no box"),
        (r"\noutputs.*", "", "ends too early"),
        (r"\Z", "more", "'more' follows the program's outputs"),
        (r"\nEXEC.*", "", "not sound: step 0"),
        ('"bytes": 1048576', '"bytes": 1024', "not sound.*outside 0x0000 to 0x0400"),
    ],
)
def test_a_bad_listing(path, pattern, replacement, message):
    path.write_text(re.sub(pattern, replacement, path.read_text(), count=1))
    with pytest.raises(ef.Error, match=message):
        Program.load(path).simulate()


def test_no_slip_of_the_hand_gives_a_traceback(path):
    text, random, refused = path.read_text(), Random(0), 0
    words = list(re.finditer(r"\w+", text))
    for word in random.sample(words, 150):
        slip = random.choice(["", "0", "7", "-1", "null", "[]", "1.5", "99999"])
        path.write_text(text[: word.start()] + slip + text[word.end() :])
        try:
            str(Program.load(path).simulate())
        except ef.Error:
            refused += 1
    assert refused > 100


def test_timing_needs_no_weights(mlp, path):
    inputs, weights = inputs_for(mlp.lower()), path.with_name("mlp.uops.weights")
    weights.write_bytes(weights.read_bytes()[::-1])
    with pytest.raises(ef.Error, match="these are not the weights"):
        Program.load(path).simulate(inputs)
    weights.unlink()
    with pytest.raises(ef.Error, match="keep it beside"):
        Program.load(path).simulate(inputs)
    mlp.lower().save(path, weights=False)
    assert not weights.exists()
    assert Program.load(path).simulate().cycles == mlp.simulate().cycles
    with pytest.raises(ef.Error, match="saved without its weights"):
        Program.load(path).simulate(inputs)


def test_a_listing_takes_no_options_for_a_model(path, capsys):
    assert main(["simulate", str(path), "--hardware", "tile32"]) == 2
    assert "leave out --hardware" in capsys.readouterr().err


def test_a_reduction_over_an_axis_that_is_not_there(tmp_path):
    graph, path = ef.Graph(), tmp_path / "sum.uops"
    graph.output("y", ef.ops.reduce_sum(graph.input("x", (8, 8)), 1))
    ef.optimize(graph).lower().save(path)
    path.write_text(path.read_text().replace('"axes": [1]', '"axes": [5]'))
    with pytest.raises(ef.Error, match="do not suit its shapes"):
        ef.Program.load(path)
