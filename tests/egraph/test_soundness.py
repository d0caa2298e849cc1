"""Whatever an extractor picks must be right, so every form in every class is evaluated."""

from pathlib import Path

import pytest

from bench.speller import FAMILIES, spelling
from eqsat_fusion import onnx_io
from eqsat_fusion.egraph import saturate_graph
from tests.egraph.forms import assert_forms_agree
from tests.fuzzer import random_model

TRAPS = sorted((Path(__file__).parent.parent / "traps").glob("*.onnxtxt"))


def assert_sound(model):
    graph, inputs = onnx_io.load_graph(model), onnx_io.sample_inputs(model)
    snapshot = saturate_graph(graph, fusion=False)
    assert snapshot.stop_reason == "saturated"
    outputs = assert_forms_agree(snapshot, inputs)
    expected = onnx_io.reference_outputs(model, inputs)
    comparison = onnx_io.compare(outputs, expected, onnx_io.coarsest_float(graph))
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
