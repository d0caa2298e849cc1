import json

import numpy as np
import pytest

import eqsat_fusion as ef
from eqsat_fusion import ops
from eqsat_fusion.cli import main
from eqsat_fusion.egraph import saturate_graph
from eqsat_fusion.egraph.check import check_rules
from eqsat_fusion.egraph.language.rulebook import OPTIONAL, SHIPPED
from tests.egraph.forms import output_ops
from tests.egraph.test_recognition import graph_of

MINE = ':name "mine" :ruleset'
EXP_OF_SUM = f"(rewrite (Mul (Exp a) (Exp b)) (Exp (Add a b)) {MINE} reassociate)"


@pytest.fixture
def rule_file(tmp_path):
    def write(text, encoding="utf-8"):
        (tmp_path / "mine.egg").write_bytes(text.encode(encoding))
        return str(tmp_path / "mine.egg")

    return write


def test_the_shipped_rules_pass_their_check():
    verdicts = check_rules()
    assert [(verdict.name, verdict.faults) for verdict in verdicts if verdict.faults] == []
    assert len(verdicts) > len([*SHIPPED.glob("*.egg"), *OPTIONAL.glob("*.egg")])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_users_identity(rule_file, encoding):
    path = rule_file(f";; a comment (\r\n\r\n{EXP_OF_SUM}\r\n", encoding)
    graph = graph_of(lambda x: ops.exp(x) * ops.exp(-x))
    assert output_ops(saturate_graph(graph, rules=[path])) == {"Mul", "Exp"}
    assert output_ops(saturate_graph(graph, rules=[path], math="exact")) == {"Mul"}
    assert output_ops(saturate_graph(graph, rules=[path], without=[path])) == {"Mul"}


@pytest.mark.parametrize("half", [".5", "+0.5", "5E-1", "(Scalar .5)"])
def test_a_number_is_never_taken_for_a_variable(rule_file, half):
    path = rule_file(f"(rewrite (Mul x {half}) (Div x (Scalar 2)) {MINE} exact)")
    for factor, found in ((0.5, {"Mul", "Div"}), (3, {"Mul"})):
        graph = graph_of(lambda x, factor=factor: x * factor)
        assert output_ops(saturate_graph(graph, rules=[path])) == found


def test_a_group_of_rules_for_several_ops(rule_file):
    path = rule_file(
        f"""(group {MINE} exact
          (rewrite (Floor|Ceil (Floor|Ceil x)) (Floor|Ceil x))
          (rewrite (Abs (Neg x)) (Abs x)))"""
    )

    def fires(outer, inner):
        graph = graph_of(lambda x: x.apply(inner).apply(outer))
        return "mine" in ef.saturate(graph, rules=[path]).rule_matches

    assert fires("Floor", "Floor") and fires("Ceil", "Ceil") and fires("Abs", "Neg")
    assert not fires("Floor", "Ceil")


def test_a_users_fusion(rule_file):
    path = rule_file(f"(rule ((leads a b) (spatial a) (spatial b)) ((paired a b)) {MINE} exact)")
    w = np.ones((4, 4, 3), "float32")
    graph = graph_of(lambda x: ops.conv(ops.relu(ops.conv(x, w)), w), (1, 4, 9))
    assert not saturate_graph(graph).paired
    assert list(saturate_graph(graph, rules=[path]).paired.values()) == ["mine"]


def test_a_rule_cannot_change_a_shape(rule_file):
    path = rule_file(f"(rewrite (Add x y) x {MINE} exact)")
    assert output_ops(saturate_graph(graph_of(lambda x: x + np.ones((3, 1, 1))), rules=[path]))


def test_a_rule_that_never_ends_is_stopped(rule_file):
    path = rule_file(
        f"""(relation count (i64))
        (rule ((= y (Relu x))) ((count 0)) {MINE} exact)
        (rule ((count n)) ((count (* 2 n)) (count (+ 1 (* 2 n)))) {MINE} exact)"""
    )
    assert saturate_graph(graph_of(ops.relu), rules=[path]).stop_reason == "node_limit"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"(group {MINE} exact (relation r (i64)))", "expected .group :name"),
        ("(group (rewrite (Neg x) x))", "expected .group :name"),
        (f"(rewrite (Neg|Nag x) x {MINE} exact)", "Nag"),
        ("(rewrite (Neg x) x", "never closed"),
        ("(rewrite (Neg x) x))", "closes nothing"),
        ("rewrite", "outside any form"),
        ("(run 3)", "unknown form 'run'"),
        ("(rewrite (Neg x) x :ruleset exact)", "no name"),
        (f"(rewrite (Neg x) x {MINE} fast)", "needs a label"),
        (f"(rewrite (Neg x) x {MINE} approximate)", "states a bound"),
        (
            f"(rewrite (Neg x) x {MINE} exact) (rewrite (Abs x) x {MINE} reassociate)",
            "already names",
        ),
        (f"(rewrite (Gelu x) x {MINE} exact)", r"\(Gelu tensor approximate\)"),
        (f"(rewrite (Rleu x) x {MINE} exact)", "unknown op 'Rleu'.*Relu"),
        (f"(rewrite (Sin x) (Cos y) {MINE} exact)", "y.* no premise"),
        (f"(rewrite (Gelu x 3) x {MINE} exact)", "String"),
        (f"(rule (= y (Sin x)) ((union y x)) {MINE} exact)", "lists of forms"),
        (f"(rule ((= y (Sin x))) ((Cos x)) {MINE} exact)", "may build a tensor"),
        (f"(rule ((= y (Sin x))) ((wherever (Cos y) x)) {MINE} exact)", "among the premises"),
        (f"(rewrite (times x y) x {MINE} exact)", "right-hand side"),
        (f'(rule ((op n "Sin") (= y (Sin x))) ((paired n n)) {MINE} exact)', "e-nodes"),
        (f"(rewrite (Mul x 1/2) (Div x 2) {MINE} exact)", "'1/2' is not a number"),
        (f'(rewrite (Sin x) (Cast x "half") {MINE} exact)', "unknown dtype 'half'"),
        (f"(rule ((= y (Sin x))) ((wherever (Neg 1) x)) {MINE} exact)", "holds no tensor"),
        ("(relation shape (i64))", "is taken"),
        ("(relation pair (Tensr))", "Tensr"),
    ],
)
def test_a_mistake_gets_its_file_and_line(rule_file, text, message):
    path = rule_file(f";; two lines\n\n{text}\n")
    with pytest.raises(ef.Error, match=f"mine.egg:3: .*{message}"):
        saturate_graph(graph_of(ops.relu), rules=[path])


@pytest.mark.parametrize(("name", "message"), [("nowhere.egg", "cannot read"), ("acc", "ac")])
def test_a_missing_file(name, message):
    with pytest.raises(ef.Error, match=message):
        saturate_graph(graph_of(ops.relu), rules=[name])


@pytest.mark.parametrize(
    "rule",
    [
        f"(rewrite (Relu (Add a b)) (Add (Relu a) (Relu b)) {MINE} reassociate)",
        f"(rewrite (Sub x x) (Sub (Sign x) (Sign x)) {MINE} exact)",
        f"(rewrite (Div x x) (Pow x 0) :when ((real x)) {MINE} reassociate)",
        f"(rewrite (Div (Add a b) c) (Add (Div a c) (Div b c)) {MINE} reassociate)",
        f"(rewrite (Softplus x) (Log (Add 1 (Exp x))) {MINE} reassociate)",
        f"(rewrite (Mul a (Add b c)) (Add (Mul a b) (Mul a c)) {MINE} exact)",
        f"(rewrite (MatMul a b) (MatMul b a) {MINE} exact)",
        f'(rewrite (Gelu x "none") (Swish x 1.702) {MINE} approximate :error 0.001)',
        f"(rewrite (Tanh x) (Mul (Tanh x) 1.0001) {MINE} reassociate)",
        f"(rewrite (Transpose (Transpose x p) q) x {MINE} exact)",
        f"(rewrite (Swish x alpha) (Mul x (Sigmoid x)) {MINE} reassociate)",
    ],
    ids=[
        *("false", "infinity", "zero", "integers", "overflow", "label", "matrices", "bound"),
        *("slightly", "permutation", "attribute"),
    ],
)
def test_a_false_rule_gets_a_counter_example(rule_file, capsys, rule):
    assert main(["rules", "--check", rule_file(rule)]) == 1
    output = capsys.readouterr().out
    assert "mine.egg:1 is false" in output and "    with " in output


def test_a_true_rule_needs_no_example_of_its_own(rule_file, capsys):
    rule = f"(rewrite (Abs (Mul x (Scalar k))) (Mul (Abs x) (Scalar (abs k))) {MINE} reassociate)"
    assert main(["rules", "--check", rule_file(rule)]) == 0
    assert "1 of 1 rules passed" in capsys.readouterr().out


def test_a_rule_that_no_example_fires_fails(rule_file, capsys):
    rule = f"(rewrite (Abs (Abs x)) (Abs x) :when ((= (rank x) 5)) {MINE} exact)"
    assert main(["rules", "--check", "--json", rule_file(rule)]) == 1
    (verdict,) = json.loads(capsys.readouterr().out)["rules"]
    assert "no example fires" in verdict["faults"][0]
    example = '(example "mine" (Abs (Abs (input 1 2 1 2 3))))'
    assert main(["rules", "--check", rule_file(rule + example)]) == 0


def test_a_near_miss_that_fires_fails(rule_file):
    rule = f'(rewrite (Abs (Abs x)) (Abs x) {MINE} exact) (near-miss "mine" (Abs (Abs x)))'
    (verdict,) = check_rules([rule_file(rule)])
    assert "fires in the near miss" in verdict.faults[0]


def test_the_listing(rule_file, capsys):
    assert main(["rules", "--json", rule_file(EXP_OF_SUM)]) == 0
    rules = {rule["name"]: rule for rule in json.loads(capsys.readouterr().out)["rules"]}
    assert (rules["attention"]["role"], rules["attention"]["label"]) == ("fusion", "exact")
    assert (rules["mine"]["role"], rules["add-commutes"]["default"]) == ("rewrite", False)
    assert main(["rules"]) == 0
    assert "gelu.egg" in capsys.readouterr().out


def test_the_window_of_a_qlinear_conv_is_that_of_its_weights(rule_file):
    rule = f'(rule ((op n "QLinearConv") (window n 9)) ((by-algorithm "winograd" n)) {MINE} exact)'
    example = """(example "mine"
      (QLinearConv (input uint8 1 4 5 5) (filled 0.5) (filled 3 uint8)
        (weights int8 2 4 3 3) (filled 0.25) (filled 0 int8) (filled 2) (filled 9 uint8)))"""
    (verdict,) = check_rules([rule_file(rule + example)])
    assert verdict.faults == []
