"""Whatever an extractor picks must be right, so every form in every class is evaluated."""

from pathlib import Path

import numpy as np
import pytest

import eqsat_fusion as ef
from bench.speller import FAMILIES, spelling
from eqsat_fusion import ops
from eqsat_fusion.check import reference_outputs
from eqsat_fusion.check.comparison import coarsest_float, compare
from eqsat_fusion.check.samples import sample_inputs
from eqsat_fusion.egraph import saturate_graph
from eqsat_fusion.frontends.onnx.load import load_graph
from tests.egraph.forms import assert_forms_agree
from tests.egraph.test_recognition import graph_of
from tests.fuzzer import random_model

TRAPS = sorted((Path(__file__).parent.parent / "traps").glob("*.onnxtxt"))


def assert_sound(model):
    graph, inputs = load_graph(model), sample_inputs(model)
    snapshot = saturate_graph(graph, fusion=False)
    assert snapshot.stop_reason == "saturated"
    outputs = assert_forms_agree(snapshot, inputs)
    expected = reference_outputs(model, inputs)
    comparison = compare(outputs, expected, coarsest_float(graph))
    assert comparison.ok, comparison.message


@pytest.mark.parametrize("path", TRAPS, ids=lambda path: path.stem)
def test_traps(path):
    assert_sound(path)


@pytest.mark.parametrize("seed", range(40))
def test_random_models(seed):
    assert_sound(random_model(seed))


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.__name__)
def test_harsh_spellings(family):
    for seed in range(3):
        assert_sound(spelling(family, seed, harsh=True, near_miss=seed == 2))


DELICATE = {
    "floor": lambda x: ops.floor(x / 7 * 21),
    "index": lambda x: (x / 13 * 26).astype("int32"),
    "scaled twice": lambda x: (ops.abs(x + 1e6) - 1e6) / 3 * 0.7 + 1,
    "into a product": lambda x: (ops.abs(x + 1e6) - 1e6) @ np.full((64, 2), 0.013),
    "power of two": lambda x: ops.floor(2 ** (x / 4)),
}


@pytest.mark.parametrize("name", DELICATE)
def test_no_form_magnifies_a_change_of_rounding(name):
    snapshot = saturate_graph(graph_of(DELICATE[name], (2, 64)), fusion=False)
    x = np.arange(128, dtype="float32").reshape(2, 64) % 64
    expected = assert_forms_agree(snapshot, {"x": x})["y"]
    result = ef.optimize(snapshot.graph).run({"x": x})["y"]
    np.testing.assert_allclose(result, expected, rtol=1e-5, atol=1e-5)
