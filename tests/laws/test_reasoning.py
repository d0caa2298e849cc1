"""Proofs, and what a user learns of a rule's matches."""

import numpy as np
import pytest

import eqsat_fusion as ef
from eqsat_fusion import ops
from tests.egraph.test_recognition import gelu, graph_of
from tests.laws.test_programs import graphs, weights

W, V, A, B, BIAS = weights(32, 48), weights(48, 32), weights(32, 4), weights(4, 48), weights(48)
LOUD = np.array([1e7, *[1] * 47], "float32")  # one column that dwarfs the others


def block(x):
    return ops.layer_norm(ops.relu(x @ W + BIAS) @ V + x)


def rules_between(one, other, **options):
    graph = graph_of(lambda x: x, (1, 64, 32))
    steps = ef.saturate(graph, **options).prove(one(graph.inputs[0]), other(graph.inputs[0]))
    return None if steps is None else [step.rule for step in steps]


def test_a_proof_lists_the_laws_in_order_both_ways():
    late = lambda x: ops.reduce_mean(x @ W + BIAS, 1)  # noqa: E731
    early = lambda x: ops.reduce_mean(x, 1) @ W + BIAS  # noqa: E731
    forward = rules_between(late, early)
    assert forward[:2] == ["distribute-maps", "commute-maps"]
    assert rules_between(early, late) == forward[::-1]
    assert rules_between(late, early, without=["laws"]) is None
    assert rules_between(late, early, math="exact") is None


@pytest.mark.parametrize(
    ("one", "other", "rule"),
    [
        (lambda x: ops.exp(gelu(x)), lambda x: ops.exp(ops.gelu(x)), "gelu-erf"),
        (lambda x: x @ W + x @ A @ B, lambda x: x @ (W + A @ B), "distribute-maps"),
        (lambda x: block(x)[:, 0], lambda x: block(ops.gather(x, 0, 1)), "select-before"),
        (lambda x: (x + x * x) * 2, lambda x: 2 * x * x + x * 2, "polynomials"),
    ],
)
def test_equal_forms_have_a_proof(one, other, rule):
    assert rule in rules_between(one, other)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (lambda x: x @ W + x @ A @ B, lambda x: x @ (W + 1.01 * A @ B)),
        (lambda x: x @ A @ (B * LOUD), lambda x: x @ (A @ (B * LOUD) * (LOUD > 1))),
        (lambda x: block(x)[:, 0], lambda x: block(x[:, 1])),
        (lambda x: ops.reduce_max(x @ W, 1), lambda x: ops.reduce_max(x, 1) @ W),
    ],
)
def test_different_forms_have_none(one, other):
    assert rules_between(one, other) is None


def test_a_tensor_needs_no_step_to_itself():
    assert rules_between(block, block) == []


def test_a_chain_of_users_rules_shows_each_form(tmp_path):
    (tmp_path / "chain.egg").write_text(
        """(rewrite (Abs (Neg a)) (Abs a) :name "first" :ruleset exact)
        (rewrite (Abs a) (Max a (Neg a)) :name "second" :ruleset reassociate)"""
    )
    graph = graph_of(lambda x: x)
    x = graph.inputs[0]
    steps = ef.saturate(graph, rules=[tmp_path / "chain.egg"]).prove(abs(-x), ops.maximum(x, -x))
    assert list(map(str, steps)) == [
        "first: Abs(Neg(x)) = Abs(x)",
        "second: Abs(x) = Max(x, Neg(x))",
    ]


def test_explain_shows_the_steps():
    plain, _ = graphs("mean_of_projection")
    assert "commute-maps: Mean[i](Σ[j](x0[i,j] · " in ef.optimize(plain, "tile32").explain("y")


def with_rules(tmp_path, text, function):
    (tmp_path / "mine.egg").write_text(text)
    return ef.optimize(graph_of(function, (2, 4, 8)), rules=[tmp_path / "mine.egg"])


def test_the_summary_counts_a_users_matches_and_says_why_some_were_dropped(tmp_path):
    result = with_rules(
        tmp_path,
        """(rewrite (Max a (Relu b)) (Relu a) :name "absorb" :ruleset exact)
        (rewrite (Sin (Sin a)) a :name "idle" :ruleset exact)""",
        lambda x: ops.maximum(x, ops.relu(x)) + ops.maximum(ops.cos(x[:1]), ops.relu(x)),
    )
    why = "one side is float32[2, 4, 8] and the other float32[1, 4, 8]"
    assert result.saturated.rule_drops["absorb"] == {why: 1}
    total = result.saturated.rule_matches["absorb"] + 1
    assert f"rule absorb: matched {total} times; 1 dropped, as {why}" in str(result)
    assert "rule idle: never matched" in str(result)


@pytest.mark.parametrize(
    ("premise", "message"),
    [
        ('(op n "Cnov")', "unknown op 'Cnov'.*Conv"),
        ('(kind n "reducton")', "unknown kind 'reducton'"),
        ('(= n (Sin a)) (= (dtype a) "flaot32")', "unknown dtype 'flaot32'"),
        ('(operands n "Mull" a b)', "unknown op 'Mull'"),
        ("(= n (Rleu a))", "unknown op 'Rleu'"),
    ],
)
def test_a_misspelt_name_in_a_premise_is_an_error(tmp_path, premise, message):
    with pytest.raises(ef.Error, match=f"mine.egg:1: {message}"):
        with_rules(tmp_path, f'(rule ({premise}) () :name "mine" :ruleset exact)', ops.sin)


@pytest.mark.parametrize(("axis", "matches"), [(2, 1), (1, 0)])
def test_negative_axes_count_from_the_end(tmp_path, axis, matches):
    result = with_rules(
        tmp_path,
        """(rewrite (ReduceMax (Concat a a (Absent) -1) (vec-of -1 0) keep)
                    (ReduceMax a (vec-of -1 -3) keep) :name "twice" :ruleset exact)""",
        lambda x: ops.reduce_max(ops.concat([x, x], axis), (0, axis)),
    )
    assert result.saturated.rule_matches.get("twice", 0) == matches
    assert ("Concat" in result.kernels[0].ops) == (not matches)
