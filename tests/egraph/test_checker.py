"""The rule checker refutes what is false only in a corner, and passes what merely rounds."""

import pytest

from eqsat_fusion.egraph.check import check_rules

FALSE = {
    "negative weights": "(Relu (Mul x c)) (Mul (Relu x) c) :when ((constant c))",
    "negative divisor": "(Abs (Div x c)) (Div (Abs x) c) :when ((constant c) (real x))",
    "negative factor": "(ReduceMax (Mul x (Scalar k)) a b) (Mul (ReduceMax x a b) (Scalar k))",
    "zero weights": "(Div (Mul x c) c) x :when ((constant c) (real x))",
    "zero number": "(Sign (Mul x (Scalar k))) (Sign x) :when ((>= k 0.0))",
    "huge weights": "(Min (Tanh x) (Mul c (Sigmoid y))) (Min (Tanh x) (Mul (Min c 50) (Sigmoid y)))"
    " :when ((constant c))",
    "huge number": "(Mul x (Scalar k)) (Mul x (Scalar (min k 5000.0)))",
    "huge input": "(Tanh (Div x 1e7)) (Div x 1e7)",
    "above a literal": "(Min x 1000) x",
    "below a literal": "(Max x -1e12) x",
    "a literal on the right": "(Relu x) (Clip x 0.0 60000.0)",
    "a literal attribute": "(Clip x -500.0 500.0) x",
    "a literal bound": "(Max (Sigmoid x) (Scalar k)) (Sigmoid x) :when ((< k 0.001))",
    "a narrow band": "(Where (Less (Abs (Sub x 37)) 0.1) y x) x",
    "rank 1": "(MatMul (Add x b) w) (Add (MatMul x w) (MatMul b w))",
    "a vector in a chain": "(MatMul (MatMul a b) c) (MatMul a (MatMul b c))",
    "a factor by column": "(MatMul (Mul x s) w) (Mul (MatMul x w) s) :when ((<= (rank s) 1))",
    "a sum is zero": "(Div (Add a b) (Add a b)) (Pow (Add a b) 0) :when ((real a))",
    "a root of a sum": "(Div (Add x 730.1) (Add x 730.1)) (Pow x 0) :when ((real x))",
    "an epsilon merged": "(Log (Add (Add x 1) 1e-8)) (Log (Add x (Add (Scalar 1.0) 1e-8)))",
    "an epsilon dropped": "(Div y (Add (Abs (Sub x 5)) 1e-8)) (Div y (Abs (Sub x 5)))",
}
TRUE = {
    "sums": "(Add (Add a b) c) (Add a (Add b c))",
    "constant sums": "(Sub (Add x c) d) (Add x (Sub c d)) :when ((constant c) (constant d))",
    "distribution": "(Mul (Add x b) c) (Add (Mul x c) (Mul b c)) :when ((constant c))",
    "factoring": "(Add (Mul a c) (Mul b c)) (Mul (Add a b) c)",
    "squares": "(Mul (Add a b) (Sub a b)) (Sub (Mul a a) (Mul b b))",
    "exponentials": "(Mul (Exp a) (Exp b)) (Exp (Add a b))",
    "a positive factor": "(Relu (Mul x (Scalar k))) (Mul (Relu x) (Scalar k)) :when ((> k 0.0))",
    "a reciprocal": "(Div x c) (Mul x (Div 1 c)) :when ((constant c) (real x))",
    "bounds": "(Min (Min x 1000) 6) (Min x 6)",
    "a bounded function": "(Min (Sigmoid x) 1000) (Sigmoid x)",
    "products": "(MatMul (Add x b) w) (Add (MatMul x w) (MatMul b w))"
    " :when ((= (shape x) (shape b)))",
    "matrices": "(MatMul (MatMul a b) c) (MatMul a (MatMul b c)) :when ((>= (rank b) 2)"
    " (>= (rank a) 2) (>= (rank c) 2))",
    "means": "(ReduceMean (Add a b) x k) (Add (ReduceMean a x k) (ReduceMean b x k))"
    " :when ((= (shape a) (shape b)) (real a))",
    "angles": "(Mul (Sin x) (Cos x)) (Div (Sin (Mul x 2)) 2)",
    "a phase": "(Sin (Add (Add a b) c)) (Sin (Add a (Add b c)))",
    "tanh": "(Tanh x) (Sub (Mul (Sigmoid (Mul x 2)) 2) 1)",
    "softplus": "(Log (Add (Exp x) 1)) (Softplus x)",
    "a shift": "(Softmax (Add x (Scalar k)) axes) (Softmax x axes)",
    "roots": "(Sqrt (Mul x x)) (Abs x)",
}


def faults(tmp_path, rule, label="reassociate"):
    (tmp_path / "mine.egg").write_text(f'(rewrite {rule} :name "mine" :ruleset {label})')
    (verdict,) = check_rules([tmp_path / "mine.egg"])
    return "\n".join(verdict.faults)


@pytest.mark.parametrize("name", FALSE)
def test_a_false_rule_is_refuted(tmp_path, name):
    assert "is false" in faults(tmp_path, FALSE[name])


@pytest.mark.parametrize("name", TRUE)
def test_a_true_rule_is_not(tmp_path, name):
    assert faults(tmp_path, TRUE[name]) == ""


@pytest.mark.parametrize("rule", [TRUE["sums"], TRUE["a reciprocal"]])
def test_a_rule_that_rounds_differently_is_not_exact(tmp_path, rule):
    assert "is false" in faults(tmp_path, rule, "exact")
