"""Attention by blocks of queries, which skip the keys that their masks remove."""

import functools

import numpy as np
import pytest

import eqsat_fusion as ef
from eqsat_fusion import ops
from eqsat_fusion.check import reference_outputs
from eqsat_fusion.targets.cpu import compile_plan
from tests.cpu.decoders import LOWEST, causal_mask
from tests.cpu.plans import one_kernel, weights

MASKINGS = {
    "added": lambda scores, mask: scores / 4 + mask,
    "chosen after a soft cap": lambda scores, mask: ops.where(
        mask > -1, ops.tanh(scores / 30) * 30, LOWEST
    ),
    "scaled with the scores": lambda scores, mask: (scores + mask) * 2.0**-30,
}


@functools.cache
def attention(masking, math="reassociate"):
    graph = ef.Graph()
    q, mask = graph.input("q", ("b", 2, "n", 16)), graph.input("mask", ("b", 1, "n", "m"))
    k, v = (graph.input(name, ("b", 2, "m", 16)) for name in "kv")
    graph.output("y", ops.softmax(MASKINGS[masking](q @ k.transpose(0, 1, 3, 2), mask)) @ v)
    return graph, compile_plan(one_kernel(graph), 2, math)


def operands(mask, size=8):
    batch, _, queries, keys = mask.shape
    k, v = (weights(batch, 2, keys, 16, seed=seed) * 8 for seed in (1, 2))
    return {"q": weights(batch, 2, queries, 16) * np.float32(size), "k": k, "v": v, "mask": mask}


def window(count, past, width):
    distance = np.arange(past, past + count)[:, None] - np.arange(past + count)
    return np.where(distance < width, causal_mask(count, past), LOWEST)


MASKS = {
    "causal": causal_mask(101, 0),
    "infinite": causal_mask(50, 9, fill=-np.inf),
    "left padding": causal_mask(110, 0, (60, 97)),
    "right padding": np.minimum(causal_mask(70, 0), causal_mask(1, 69, (40,))[..., ::-1]),
    "all rows padded": causal_mask(2, 20, (30,)),
    "window": window(150, 0, 5),
    "window of a step": window(1, 99, 3),
    "weak": causal_mask(60, 0, fill=-2),
    "one key": causal_mask(1, 0),
}


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("masking", MASKINGS)
def test_values(masking, mask):
    graph, program = attention(masking)
    inputs = operands(MASKS[mask])
    expected = reference_outputs(graph, inputs)["y"]
    np.testing.assert_allclose(program(inputs)["y"], expected, atol=2e-5)


@pytest.mark.parametrize("fill", [-1e4, LOWEST, -np.inf])
def test_huge_logits_outweigh_only_a_weak_mask(fill):
    graph, program = attention("added")
    inputs = operands(causal_mask(100, 0, fill=fill), size=1e20)
    expected = reference_outputs(graph, inputs)["y"]
    np.testing.assert_allclose(program(inputs)["y"], expected, atol=2e-5)


def test_a_row_of_infinities_stays_nan():
    graph, program = attention("added")
    inputs = operands(causal_mask(60, 0, (3,), fill=-np.inf))
    expected = reference_outputs(graph, inputs)["y"]
    assert np.isnan(expected[:, :, :3]).all()
    np.testing.assert_allclose(program(inputs)["y"], expected, atol=2e-5)


@pytest.mark.parametrize(("math", "is_read"), [("reassociate", False), ("exact", True)])
def test_removed_blocks_are_not_read(math, is_read):
    inputs = operands(window(200, 0, 20))
    inputs["v"][:, :, 100] = np.nan
    y = attention("added", math)[1](inputs)["y"]
    assert np.isnan(y[:, :, 100:120]).all()
    assert np.isnan(y[:, :, :48]).any() == np.isnan(y[:, :, 192:]).any() == is_read


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 9, 9), (0, 1, 9), (1, 0, 9), (1, 9, 0)])
def test_empty_sizes(batch, queries, keys):
    y = attention("added")[1](operands(weights(batch, 1, queries, keys)))["y"]
    np.testing.assert_array_equal(y, np.zeros((batch, 2, queries, 16)))


def test_a_constant_mask_at_a_fixed_size_through_the_optimizer():
    graph = ef.Graph()
    q, k, v = (graph.input(name, (1, 2, 260, 16)) for name in "qkv")
    graph.output("y", ops.softmax(q @ k.transpose(0, 1, 3, 2) + causal_mask(260, 0)) @ v)
    inputs = operands(causal_mask(260, 0))
    del inputs["mask"]
    program = ef.optimize(graph, hardware="cpu").compile(2)
    np.testing.assert_allclose(
        program(inputs)["y"], reference_outputs(graph, inputs)["y"], atol=3e-5
    )
    inputs["v"][:, :, -1] = np.nan
    assert not np.isnan(program(inputs)["y"][:, :, :200]).any()


def test_weights_as_keys_and_values_take_no_blocks():
    graph = ef.Graph()
    levels = graph.constant("levels", (weights(16, 24) * 100).astype("int8"))
    scores = graph.input("x", ("n", 16)) @ ops.dequantize(levels, np.float32(0.1), np.int8(0))
    graph.output("y", ops.softmax(scores) @ weights(24, 8))
    program, inputs = compile_plan(one_kernel(graph), 1), {"x": weights(60, 16)}
    expected = reference_outputs(graph, inputs)["y"]
    np.testing.assert_allclose(program(inputs)["y"], expected, atol=2e-5)
    assert len(program.profile(inputs, 1)) == 1
