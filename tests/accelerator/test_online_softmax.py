"""Attention in one pass, and the blocks that it skips, against ONNX Runtime."""

import functools
import importlib.util
from random import Random

import numpy as np
import pytest

import eqsat_fusion as ef
from eqsat_fusion import ops
from eqsat_fusion.fusion.target import Unschedulable
from eqsat_fusion.ir.evaluate import evaluate
from tests.accelerator import test_soundness as soundness
from tests.accelerator.attentions import (
    CONSTANT,
    LOWEST,
    MASKS,
    PADDED,
    UNPROVEN,
    attention,
    inputs_of,
)
from tests.accelerator.plans import NPU, inputs_for, kernel_graph, one_kernel
from tests.accelerator.random_kernels import random_machine
from tests.ops.ways import onnx_runtime

SMALL = NPU.with_values({"array.rows": 4, "array.cols": 4, "sram.bytes": 3072, "vector.lanes": 16})


def computed_share(model, scales=(1, 1e12), tolerance=1e-4):
    """Of the products' MACs, in blocks of 8 by 4. The values must be ONNX Runtime's."""
    result = ef.optimize(model, without=["laws"])  # they would make more rows of grouped heads
    last = result.kernels[-1]
    tiles = {"keys": 4} if last.output_shapes[-1][-2] == 1 else {"m": 8, "keys": 4}
    (program := result.lower(tilings={last.outputs[-1]: tiles})).verify()
    for scale in scales:
        inputs = inputs_of(model, scale)
        simulation = program.simulate(inputs)
        (found,) = simulation.outputs.values()
        np.testing.assert_allclose(found, onnx_runtime(model, inputs), tolerance, tolerance)
    assert simulation.dram_bytes == simulation.total.predicted.dram_bytes
    return simulation.kernels[-1].macs / last.macs


@pytest.mark.parametrize("mask", CONSTANT | PADDED)
def test_a_causal_mask_skips_blocks_and_keeps_every_row(mask):
    assert 0.6 <= computed_share(attention(mask)) < 0.62


@pytest.mark.parametrize("mask", ["added lowest", "joint lowest", "summed masks"])
@pytest.mark.parametrize("past", [None, 9])
def test_a_sliding_window_with_grouped_heads(mask, past):
    assert computed_share(attention(mask, 45, past, window=7, groups=2)) < 0.4


def test_a_step_skips_the_cache_before_its_window():
    assert computed_share(attention("joint -inf", rows=1, past=200, window=20)) < 0.15


def test_a_guard_makes_zeros_of_rows_without_keys():
    assert computed_share(attention("joint -inf", guarded=True)) == 0.6


@pytest.mark.parametrize(("level", "share"), [(-np.inf, 0.6), (np.finfo("f2").min, 1)])
def test_half_precision_skips_only_for_infinity(level, share, monkeypatch):
    monkeypatch.setitem(MASKS, "half", lambda m: m.add(m.s, m.band(level)))
    model = attention("half", dtype="float16")
    assert computed_share(model, scales=[1], tolerance=5e-3) == share


@pytest.mark.parametrize("mask", UNPROVEN)
def test_what_proves_nothing_skips_nothing(mask):
    assert computed_share(attention(mask), scales=[1e5 if mask == "small" else 1]) == 1


def test_each_rule_can_be_left_out():
    saturated = functools.partial(ef.optimize, attention("added -inf"), SMALL)
    skipping, online = saturated(), saturated(without=["masked-blocks"])
    plain = saturated(without=["online-softmax"])
    assert skipping.cost.cycles < online.cost.cycles < plain.cost.cycles
    assert "online-softmax" not in {*plain.rules, *saturated(math="exact").rules}


def test_the_plan_runs_in_every_other_way(tmp_path):
    model = attention("summed masks", window=5, groups=2)
    result, inputs = ef.optimize(model, SMALL), inputs_of(model)
    result.lower().save(tmp_path / "saved.uops")
    loaded = ef.Program.load(tmp_path / "saved.uops").simulate(inputs)
    assert loaded.cycles == result.simulate().cycles and "masked-blocks" in result.rules
    runs = [result.run(inputs), loaded.outputs, {"y": onnx_runtime(result.to_onnx(), inputs)}]
    runs += [result.lower(name).simulate(inputs).outputs for name in ("naive", "resident")]
    if importlib.util.find_spec("halide"):
        runs.append(result.compile(threads=1)(inputs))
    for outputs in runs:
        np.testing.assert_allclose(*outputs.values(), onnx_runtime(model, inputs), 1e-4, 1e-4)
    last = loaded.kernels[-1]
    assert result.simulate(tilings={last.name: last.tiling}).cycles == loaded.cycles


FEEDS = {
    "alone": (lambda s, v: ops.softmax(s) @ v, (12, 900), (900, 8)),
    "right operand": (lambda v, s: v @ ops.softmax(s, 0), (8, 900), (900, 12)),
    "transposed": (lambda s, v: ops.softmax(s, 0).T @ v, (900, 12), (900, 8)),
    "reshaped": (lambda s, v: ops.softmax(s).reshape(12, 900) @ v, (3, 4, 900), (900, 8)),
    "vectors": (lambda s, v: ops.softmax(s) @ v, (900,), (900,)),
    "scaled": (lambda s, g, v: ops.softmax(s) * g @ v, (12, 900), (900,), (900, 8)),
}


@pytest.mark.parametrize("name", FEEDS)
def test_any_softmax_that_feeds_a_product(name):
    graph = kernel_graph(*FEEDS[name])
    result = ef.optimize(graph, SMALL)
    assert "online-softmax" in result.rules
    (program := result.lower()).verify()
    inputs = inputs_for(program)
    simulation = program.simulate(inputs)
    np.testing.assert_allclose(simulation.outputs["y0"], evaluate(graph, inputs)["y0"], 1e-4, 1e-5)
    assert simulation.dram_bytes == result.cost.dram_bytes


def test_the_cpu_fuses_as_it_does_without_the_rule():
    graph = kernel_graph(*FEEDS["alone"])
    assert [kernel.ops for kernel in ef.optimize(graph, "cpu").kernels] == [
        ("Softmax",),
        ("MatMul",),
    ]


def plain_attention(rows, keys, mask=0):
    def build(q, k, v):
        scores = q @ k.T * 0.125
        return ops.softmax(scores + mask if np.ndim(mask) else scores) @ v

    return kernel_graph(build, (rows, 64), (keys, 64), (keys, 64))


def test_8192_keys_on_tile32_are_one_kernel_that_computes_each_score_once():
    simulation = ef.optimize(plain_attention(128, 8192), "tile32").simulate()
    assert (simulation.launches, simulation.total.macs) == (1, 2 * 128 * 8192 * 64)


def test_causal_attention_takes_little_over_half_the_cycles():
    mask = np.triu(np.full((2048, 2048), LOWEST, "f"), 1)
    causal, full = (ef.optimize(plain_attention(2048, 2048, m)).simulate() for m in (mask, 0))
    assert causal.cycles <= 0.65 * full.cycles


def banded(rows, keys, low, high, masks_rows):
    """A kernel that is told its band, and the inputs of which that is true."""

    def build(q, k, v, mask):
        attrs = {"axes": (1,), "band": (low, high), "masks_rows": masks_rows}
        return (q @ k.T + mask).apply("OnlineSoftmax", **attrs) @ v

    graph = kernel_graph(build, (rows, 6), (keys, 6), (keys, 10), (rows, keys))
    random, diagonals = np.random.default_rng(0), np.arange(keys) - np.arange(rows)[:, None]
    inputs = {x.name: random.standard_normal(x.shape).astype("f") for x in graph.inputs}
    level = LOWEST if masks_rows else -np.inf
    mask = np.where((low <= diagonals) & (diagonals <= high), 0, level)
    with np.errstate(over="ignore"):
        inputs["x3"] = (mask + np.where(random.random(keys) < 0.7, level, 0)).astype("f")
    return graph, inputs


def test_random_bands_on_random_machines():
    skipping = 0
    for random in map(Random, range(16)):
        rows, keys = random.randint(10, 30), random.randint(20, 50)
        low, high = sorted(random.randint(1 - rows, keys - 1) for _ in range(2))
        graph, inputs = banded(rows, keys, low, high, random.random() < 0.5)
        try:
            program = one_kernel(graph, random_machine(random))
        except Unschedulable:
            continue
        program.verify()
        simulation = program.simulate(inputs)
        skipping += simulation.total.macs < rows * keys * 16
        assert simulation.dram_bytes == simulation.total.predicted.dram_bytes
        expected = evaluate(graph, inputs)["y0"]
        np.testing.assert_allclose(simulation.outputs["y0"], expected, 1e-4, 1e-4)
    assert skipping >= 4


@pytest.fixture(scope="module")
def program():
    return one_kernel(banded(12, 16, -3, 2, False)[0], SMALL, tiles={"m": 4, "keys": 4})


@pytest.mark.parametrize("mutate", [soundness.dropped, soundness.swapped, soundness.repeated])
def test_a_mutant_that_passes_gives_the_same_values(program, mutate):
    expected, mutants = soundness.values(program), soundness.mutants(program, mutate, 1000)
    for mutant in filter(soundness.is_sound, mutants):
        np.testing.assert_array_equal(soundness.values(mutant), expected)


def test_the_verifier_refuses_to_skip_keys_that_the_band_keeps(program, tmp_path):
    program.save(path := tmp_path / "saved.uops")
    listing = path.read_text()
    for wider in ("[-6, 2]", "[-3, 5]"):
        path.write_text(listing.replace("[-3, 2]", wider))
        with pytest.raises(ef.Error, match="keys that the mask keeps"):
            ef.Program.load(path).verify()
