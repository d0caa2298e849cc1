"""The generator behind bench/laws.py gives true, dearer disguises of every kind."""

import functools

import numpy as np
import onnx
import pytest

from tests import runtimes
from tests.disguises import LAWS, disguise
from tests.terms import weight_count, work

SEEDS = range(0, 360, 5)
pair_of = functools.cache(disguise)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_disguise_is_dearer_and_gives_the_same_values(seed):
    pair = pair_of(seed)
    assert work(pair.disguised) > work(pair.cheap)
    assert weight_count(pair.cheap) <= 2 * weight_count(pair.disguised)
    models = pair.models()
    for model in models:
        onnx.checker.check_model(model, full_check=True)
    for feed in pair.feeds():
        (want,), (got,) = (runtimes.onnxruntime(model)(feed) for model in models)
        np.testing.assert_allclose(got, want, rtol=2e-4, atol=2e-4 * np.abs(want).mean())


def test_every_variant_and_depth_occurs_and_some_sizes_are_symbolic():
    pairs = [pair_of(seed) for seed in SEEDS]
    variants = {step.__name__ for steps in LAWS.values() for step in steps}
    assert {name for pair in pairs for _, name in pair.steps} == variants
    assert {len(pair.steps) for pair in pairs} == {1, 2, 3, 4}
    assert {len(pair.feeds()) for pair in pairs} == {1, 2}


def test_a_seed_gives_the_same_programs_again():
    assert disguise(23).models() == pair_of(23).models()
