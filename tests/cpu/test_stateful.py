"""Outputs that are carried to the next call, and caches that grow in place."""

import copy

import numpy as np
import pytest

import eqsat_fusion as ef
from eqsat_fusion import ops
from eqsat_fusion.check import reference_outputs
from eqsat_fusion.ir.constants import Constant
from tests.cpu.decoders import causal_mask, decoder
from tests.cpu.plans import weights

KINDS = ("key", "value")


@pytest.fixture(scope="module")
def model():
    return decoder()


@pytest.fixture(scope="module")
def program(model):
    return ef.optimize(model, hardware="cpu").compile(2)


def tokens(count, past, padding=(0,)):
    x = weights(len(padding), count, 128, seed=past) * 8
    return {"x": x, "mask": causal_mask(count, past, padding)}


def cache_of(outputs):
    return {f"past_key_values.{kind}": outputs[f"present.{kind}"] for kind in KINDS}


def empty_cache(batch):
    return {f"past_key_values.{kind}": weights(batch, 2, 0, 32) for kind in KINDS}


def assert_close(outputs, expected):
    assert outputs.keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_allclose(outputs[name], value, atol=3e-5, rtol=1e-4, err_msg=name)


@pytest.mark.parametrize(
    ("counts", "padding"),
    [((1, 1, 2, 3), (0,)), ((53, 1, 4, 5, 70, 1), (0, 7, 50)), ((5, *[1] * 66), (0, 2))],
)
def test_a_prompt_and_its_steps_match_with_and_without_state(model, program, counts, padding):
    step, cache, past = program.stateful(), empty_cache(len(padding)), 0
    assert program.fallbacks == ()
    for count in counts:
        given = tokens(count, past, padding)
        expected = reference_outputs(model, given | cache)
        assert_close(step(given), expected)
        assert_close(program(given | cache), expected)
        cache, past = cache_of(expected), past + count


def test_the_cache_grows_in_place_and_cannot_be_written(program):
    step = program.stateful()
    first, second = step(tokens(5, 0))["present.key"], step(tokens(1, 5))["present.key"]
    assert np.shares_memory(first, second)
    assert not second.flags.writeable


def test_a_reset_starts_anew_and_leaves_earlier_outputs(model, program):
    step = program.stateful()
    earlier = step(tokens(5, 0))["present.key"]
    kept = earlier.copy()
    step.reset()
    given = tokens(3, 0, (0, 1))
    assert_close(step(given), reference_outputs(model, given | empty_cache(2)))
    np.testing.assert_array_equal(earlier, kept)


def test_a_given_cache_replaces_the_state_and_is_not_changed(model, program):
    step = program.stateful()
    short, long = step(tokens(5, 0)), step(tokens(2, 5))
    kept, given = long["present.key"].copy(), tokens(1, 5) | cache_of(short)
    expected = reference_outputs(model, given)
    assert_close(step(given), expected)
    assert_close(step(tokens(1, 6)), reference_outputs(model, tokens(1, 6) | cache_of(expected)))
    np.testing.assert_array_equal(long["present.key"], kept)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (tokens(1, 2), "do not fit"),
        (tokens(1, 5, (0, 0)), "call `reset`"),
        ({"x": weights(1, 1, 128)}, "'mask' is missing"),
        ([], "dict of arrays"),
    ],
)
def test_a_call_that_fails_keeps_the_state(model, program, wrong, message):
    step = program.stateful()
    cache = cache_of(step(tokens(5, 0)))
    with pytest.raises(ef.Error, match=message):
        step(wrong)
    assert_close(step(tokens(1, 5)), reference_outputs(model, tokens(1, 5) | cache))


def test_a_saved_program_grows_its_cache_in_place_too(program, tmp_path):
    program.save(tmp_path / "decoder.eqsat")
    step, own = ef.load(tmp_path / "decoder.eqsat").stateful(), program.stateful()
    outputs = [(step(given), own(given)) for given in (tokens(9, 0), tokens(1, 9))]
    assert_close(*outputs[1])
    assert np.shares_memory(outputs[0][0]["present.value"], outputs[1][0]["present.value"])


def test_only_some_caches_may_be_carried(model, program):
    step = program.stateful({"present.key": "past_key_values.key"})
    cache = empty_cache(1)
    for given in (tokens(6, 0), tokens(1, 6)):
        expected = reference_outputs(model, given | cache)
        del cache["past_key_values.key"]
        assert_close(step(given | cache), expected)
        cache = cache_of(expected)


def test_a_copy_is_a_sequence_of_its_own(model, program):
    step = program.stateful()
    cache = cache_of(step(tokens(5, 0)))
    fork, given = copy.copy(step), tokens(1, 5)
    outputs = step(given)
    assert_close(fork(tokens(2, 5)), reference_outputs(model, tokens(2, 5) | cache))
    fork(tokens(1, 7))
    assert_close(outputs, reference_outputs(model, given | cache))
    assert not np.shares_memory(outputs["present.key"], fork(tokens(1, 8))["present.key"])


def test_a_default_starts_the_state_and_must_fit_the_other_inputs():
    graph = ef.Graph()
    x, past = graph.input("x", ("b", "n", 8)), graph.input("past", ("b", "p", 8))
    graph.output("whole", ops.concat([past, x], axis=1))
    graph.defaults["past"] = Constant.of(weights(1, 2, 8))
    step = ef.optimize(graph).compile(1).stateful({"whole": "past"})
    with pytest.raises(ef.Error, match=r"'past' is float32\[1, 2, 8\]"):
        step({"x": weights(2, 3, 8)})
    np.testing.assert_array_equal(step({"x": weights(1, 3, 8)})["whole"][:, :2], weights(1, 2, 8))


def test_the_size_of_an_input_may_depend_on_the_state():
    graph = ef.Graph()
    past, x = graph.input("past", ("p",), "int64"), graph.input("x", ("n",), "int64")
    whole = graph.output("whole", ops.concat([past, x]))
    graph.output("y", whole * graph.input("mask", whole.shape, "int64"))
    step = ef.optimize(graph).compile(1).stateful({"whole": "past"})
    step({"x": [1, 2], "mask": [1, 1]})
    assert step({"x": [3], "mask": [0, 1, 1]})["y"].tolist() == [0, 2, 3]


def test_a_state_of_fixed_size_starts_at_zero():
    graph = ef.Graph()
    x, h = graph.input("x", ("batch", 8)), graph.input("h", ("batch", 8))
    graph.output("next", ops.tanh(x + h))
    step, x = ef.optimize(graph).compile(1).stateful({"next": "h"}), weights(3, 8)
    step({"x": x})
    np.testing.assert_allclose(step({"x": x})["next"], np.tanh(x + np.tanh(x)), atol=1e-6)


@pytest.mark.parametrize(
    ("carry", "message"),
    [
        ({"z": "x"}, "no output 'z'"),
        ({"y": "z"}, "no input 'z'"),
        ({"y": "mask"}, "cannot be the input"),
        (dict.fromkeys(("present.key", "present.value"), "past_key_values.key"), "two outputs"),
        (["y"], "expected a dict"),
    ],
)
def test_a_wrong_carry_is_refused(program, carry, message):
    with pytest.raises(ef.Error, match=message):
        program.stateful(carry)


def test_a_model_without_a_cache_must_say_what_to_carry():
    graph = ef.Graph()
    graph.output("y", -graph.input("x", (4,)))
    with pytest.raises(ef.Error, match="say which to carry"):
        ef.optimize(graph).compile(1).stateful()
