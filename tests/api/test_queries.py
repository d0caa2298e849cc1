"""Asking the e-graph."""

import math

import pytest

import eqsat_fusion as ef
from eqsat_fusion import ops


@pytest.fixture(scope="module")
def gelu():
    return ef.saturate(ef.examples.load("gelu"))


def test_forms(gelu):
    forms = gelu.forms("y")
    assert any(form.startswith("Gelu(x") for form in forms)
    assert any(form.startswith("Add(") for form in forms)
    assert gelu.forms("x") == ["x"]


def test_candidates_come_cheapest_first_and_hold_the_chosen_kernel():
    saturated = ef.saturate(ef.examples.load("conv_add_relu"))
    candidates = saturated.candidates("y")
    assert [k.cost.cycles for k in candidates] == sorted(k.cost.cycles for k in candidates)
    (chosen,) = saturated.extract().kernels
    assert {(("Relu",), 1), (chosen.ops, 4)} <= {(k.ops, len(k.inputs)) for k in candidates}


def test_equal(gelu):
    x = gelu.tensor("x")
    assert gelu.equal("y", ops.gelu(x))
    assert gelu.equal("y", (1 + ops.erf(x * math.sqrt(0.5))) * x / 2)
    assert not gelu.equal("y", (1 + ops.erf(x * 0.7)) * x / 2)
    assert not gelu.equal("y", "x")
    assert gelu.equal(x * 2, x + x)
    assert gelu.extract().changed


def test_equal_on_the_users_own_tensors():
    graph = ef.examples.load("matmul_silu")
    saturated, h = ef.saturate(graph), graph.tensors["h"]
    assert saturated.equal("y", h / (1 + ops.exp(-h)))
    with pytest.raises(ef.Error, match="different graphs"):
        saturated.equal(h, saturated.tensor("h"))


def test_counts_and_times_by_rule(gelu):
    assert gelu.stop_reason == "saturated"
    assert any("gelu" in rule for rule in gelu.rule_matches)
    assert set(gelu.rule_matches) & set(gelu.rule_times)
