"""Random spellings of ten functions, as ONNX models."""

import math
import random
from collections.abc import Callable

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

SHAPE = (2, 6, 16)
GROUPS = 3
Term = str | float


class Speller:
    """Builds one graph, choosing at random among equal ways to write each step.

    A plain speller keeps to orders, bracketings and the usual forms. A harsh one adds views, Casts,
    rarer identities, and arguments that are themselves sums or products.
    """

    def __init__(self, seed: str, harsh: bool, near_miss: bool) -> None:
        self.rng = random.Random(seed)
        self.harsh, self.near_miss = harsh, near_miss
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []
        self.inputs: list[str] = []
        self.x = self.other_input()
        if self.rarely():
            self.x = self.op(self.rng.choice(["Add", "Mul"]), self.x, self.weight())

    def rarely(self, chance: float = 0.25) -> bool:
        return self.harsh and self.rng.random() < chance

    def one_of(self, *forms: Callable[[], str], rare: tuple[Callable[[], str], ...] = ()) -> str:
        return self.rng.choice(forms + rare * self.harsh)()

    def constant(self, value: object, dtype: str = "float32") -> str:
        self.constants.append(
            numpy_helper.from_array(np.asarray(value, dtype), f"c{len(self.constants)}")
        )
        return self.constants[-1].name

    def op(self, kind: str, *terms: Term, **attributes: object) -> str:
        names = [term if isinstance(term, str) else self.constant(term) for term in terms]
        self.nodes.append(helper.make_node(kind, names, [f"t{len(self.nodes)}"], **attributes))
        result = self.nodes[-1].output[0]
        return self.op("Cast", result, to=TensorProto.FLOAT) if self.rarely(0.05) else result

    def reshape(self, x: str, *shape: int) -> str:
        return self.op("Reshape", x, self.constant(shape, "int64"))

    def curve(self, kind: str, x: str, *operands: Term, **attributes: object) -> str:
        """An element-wise op on a whole tensor, now and then between two views."""
        if self.rarely(0.1):
            flat = self.op(kind, self.reshape(x, -1, SHAPE[-1]), *operands, **attributes)
            return self.reshape(flat, *SHAPE)
        if self.rarely(0.1):
            turned = self.op(kind, self.op("Transpose", x, perm=[1, 2, 0]), *operands, **attributes)
            return self.op("Transpose", turned, perm=[2, 0, 1])
        return self.op(kind, x, *operands, **attributes)

    def other_input(self) -> str:
        self.inputs.append(f"in{len(self.inputs)}")
        return self.inputs[-1]

    def maybe(self, make: Callable[[], str], chance: float = 0.25) -> list[Term]:
        return [make()] if self.rng.random() < chance else []

    def weight(self, *shape: int) -> str:
        shape = shape or SHAPE[-1:]
        return self.constant(
            np.reshape([self.rng.uniform(0.5, 1.5) for _ in np.ndindex(shape)], shape)
        )

    def nudged(self, value: float) -> float:
        return value * 1.03 if self.near_miss else value

    def bracket(self, terms: tuple[Term, ...], join: Callable[[Term, Term], str]) -> str:
        """Joins the terms in a random order and bracketing, never two literals together."""
        pool = list(terms)
        while len(pool) > 1:
            self.rng.shuffle(pool)
            if isinstance(pool[-1], str) or isinstance(pool[-2], str):
                pool.append(join(pool.pop(), pool.pop()))
        return str(pool[0])

    def product(self, *terms: Term) -> str:
        def join(a: Term, b: Term) -> str:
            if not isinstance(b, str) and self.rng.random() < 0.5:
                return self.op("Div", a, 1 / b)
            if isinstance(b, str) and self.rarely(0.05):
                return self.op("Neg", self.op("Mul", a, self.op("Neg", b)))
            return self.op("Mul", a, b)

        return self.bracket(terms, join)

    def sum(self, *terms: Term) -> str:
        def join(a: Term, b: Term) -> str:
            if self.rarely(0.15):
                return self.op("Sub", a, self.op("Neg", b) if isinstance(b, str) else -b)
            return self.op("Add", a, b)

        return self.bracket(terms, join)

    def negated(self, x: str) -> str:
        return self.one_of(
            lambda: self.op("Neg", x),
            lambda: self.product(x, -1.0),
            rare=(lambda: self.op("Sub", 0.0, x),),
        )

    def minus(self, a: str, b: str) -> str:
        return self.op("Sub", a, b) if self.rng.random() < 0.7 else self.sum(a, self.negated(b))

    def power(self, x: str, n: int) -> list[Term]:
        """x to the n, as factors of a product."""
        if n > 2 and self.rarely():
            return [x, *self.power(x, n - 1)]
        return [self.op("Pow", x, float(n))] if self.rng.random() < 0.5 else [x] * n

    def over(self, factors: list[Term], divisor: str) -> str:
        return self.one_of(
            lambda: self.op("Div", self.product(*factors), divisor),
            lambda: self.product(self.op("Div", factors[0], divisor), *factors[1:]),
            lambda: self.product(*factors, self.op("Reciprocal", divisor)),
            rare=(
                lambda: self.product(*factors, self.op("Div", 1.0, divisor)),
                lambda: self.product(*factors, self.op("Pow", divisor, -1.0)),
            ),
        )

    def over_root(self, factors: list[Term], square: str) -> str:
        if self.rng.random() < 0.2:
            return self.product(*factors, self.op("Pow", square, -0.5))
        if self.rarely(0.15):
            return self.product(*factors, self.op("Sqrt", self.op("Reciprocal", square)))
        root = self.op("Pow", square, 0.5) if self.rarely() else self.op("Sqrt", square)
        return self.over(factors, root)

    def reduced(self, kind: str, x: str, axis: int = -1) -> str:
        axes = self.constant([self.rng.choice([axis, axis + len(SHAPE)])], "int64")
        if self.rarely(0.15):
            return self.op("Unsqueeze", self.op(kind, x, axes, keepdims=0), axes)
        return self.op(kind, x, axes, keepdims=1)

    def mean(self, factors: list[Term], axis: int = -1, size: int = 0) -> str:
        share = 1 / (size or SHAPE[axis])
        if self.rng.random() < 0.7:
            return self.reduced("ReduceMean", self.product(*factors), axis)
        if self.rarely():
            return self.reduced("ReduceSum", self.product(*factors, share), axis)
        return self.product(self.reduced("ReduceSum", self.product(*factors), axis), share)

    def model(self, output: str) -> onnx.ModelProto:
        def tensor(name: str) -> onnx.ValueInfoProto:
            return helper.make_tensor_value_info(name, TensorProto.FLOAT, SHAPE)

        inputs = [tensor(name) for name in self.inputs]
        graph = helper.make_graph(self.nodes, "spelling", inputs, [tensor(output)], self.constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8)


def _half_x_times_one_plus(s: Speller, curve: str) -> str:
    x, gate = s.x, s.maybe(s.other_input)
    residual = [s.other_input()] if s.rarely() else []
    if s.rarely():
        return s.sum(s.product(0.5, x, *gate), s.product(0.5, x, curve, *gate), *residual)
    whole = s.one_of(
        *[lambda: s.product(x, 0.5, s.sum(1.0, curve), *gate)] * 4,
        lambda: s.product(x, s.sum(0.5, s.product(0.5, curve)), *gate),
        lambda: s.product(0.5, s.sum(x, s.product(x, curve)), *gate),
        lambda: s.product(s.sum(s.product(0.5, x), s.product(0.5, x, curve)), *gate),
    )
    return s.sum(whole, *residual)


def gelu_erf(s: Speller) -> str:
    sign = -1 if s.rarely() else 1
    curve = s.curve("Erf", s.product(s.x, sign * s.nudged(math.sqrt(0.5))))
    return _half_x_times_one_plus(s, curve if sign > 0 else s.negated(curve))


def gelu_tanh(s: Speller) -> str:
    as_sigmoid = s.rarely(0.15)
    x, a, b = s.x, s.nudged(math.sqrt(2 / math.pi)) * (1 + as_sigmoid), 0.044715
    inner = s.one_of(
        lambda: s.product(a, s.sum(x, s.product(b, *s.power(x, 3)))),
        lambda: s.product(a, x, s.sum(1.0, s.product(b, *s.power(x, 2)))),
        lambda: s.sum(s.product(a, x), s.product(a * b, *s.power(x, 3))),
        rare=(lambda: s.product(x, s.sum(a, s.product(a * b, *s.power(x, 2)))),),
    )
    if as_sigmoid:
        return _times_sigmoid(s, inner)
    return _half_x_times_one_plus(s, s.curve("Tanh", inner))


def _times_sigmoid(s: Speller, argument: str) -> str:
    factors = [s.x, *s.maybe(s.other_input)]
    if s.rng.random() < 0.5:
        return s.product(*factors, s.curve("Sigmoid", argument))
    return s.over(factors, s.sum(1.0, s.curve("Exp", s.negated(argument))))


def silu(s: Speller) -> str:
    argument = s.other_input() if s.near_miss else s.x
    if s.rarely(0.15):
        return _half_x_times_one_plus(s, s.curve("Tanh", s.product(argument, 0.5)))
    if s.rarely(0.15):
        exp = s.curve("Exp", argument)
        return s.over([s.x, exp], s.sum(1.0, exp))
    return _times_sigmoid(s, s.product(argument, 1.702) if s.rarely() else argument)


def _clipped(s: Speller, x: str, low: float, high: float) -> str:
    return s.one_of(
        lambda: s.curve("Clip", x, low, high),
        lambda: s.op("Min", s.op("Relu", x) if low == 0 else s.op("Max", x, low), high),
        lambda: s.op("Max", low, s.op("Min", high, x)),
    )


def hard_swish(s: Speller) -> str:
    x, factors, half = s.x, [s.x, *s.maybe(s.other_input)], s.nudged(0.5)
    return s.one_of(
        lambda: s.product(*factors, s.curve("HardSigmoid", x, alpha=1 / 6, beta=half)),
        lambda: s.product(*factors, _clipped(s, s.sum(x, 6 * half), 0.0, 6.0), 1 / 6),
        lambda: s.product(*factors, _clipped(s, s.sum(s.product(x, 1 / 6), half), 0.0, 1.0)),
        rare=(
            lambda: s.product(
                *factors, _clipped(s, s.product(s.sum(x, 6 * half), 1 / 6), 0.0, 1.0)
            ),
            lambda: s.product(*factors, s.sum(_clipped(s, x, -3.0, 3.0), 6 * half), 1 / 6),
        ),
    )


def mish(s: Speller) -> str:
    x = s.x
    softplus = s.one_of(
        lambda: s.curve("Log", s.sum(s.nudged(1.0), s.curve("Exp", x))),
        lambda: s.curve("Softplus", s.product(x, 1.03) if s.near_miss else x),
    )
    return s.product(x, s.curve("Tanh", softplus), *s.maybe(s.other_input))


def softmax(s: Speller) -> str:
    shifted = s.x if s.rarely() else s.minus(s.x, s.reduced("ReduceMax", s.x))
    exp = s.curve("Exp", shifted)
    total = s.reduced("ReduceSum", s.op("Exp", s.product(shifted, 1.03)) if s.near_miss else exp)
    if s.rarely(0.15):
        return s.op("Exp", s.minus(shifted, s.op("Log", total)))
    return s.over([exp, *s.maybe(s.other_input, 0.25 * s.harsh)], total)


def log_softmax(s: Speller) -> str:
    top = s.reduced("ReduceMax", s.x)
    shifted = s.minus(s.x, top)
    exp = s.curve("Exp", shifted)
    total = s.reduced("ReduceSum", s.op("Exp", s.product(shifted, 1.03)) if s.near_miss else exp)
    return s.one_of(
        lambda: s.minus(shifted, s.op("Log", total)),
        lambda: s.minus(s.x, s.sum(top, s.op("Log", total))),
        lambda: s.op("Log", s.over([exp], total)),
        rare=(lambda: s.sum(s.x, s.negated(top), s.negated(s.op("Log", total)), s.other_input()),),
    )


def _standardized(s: Speller, x: str, scale: list[Term], size: int = 0) -> list[Term]:
    """The terms whose sum is (x − mean) / deviation · scale."""
    mean = s.mean([x], -2 if s.near_miss else -1, 0 if s.near_miss else size)
    centred = s.minus(x, mean)
    if s.near_miss or s.rng.random() < 0.7:
        again = s.minus(mean, x) if s.rarely(0.1) else centred
        square = s.sum(s.mean(s.power(again, 2), size=size), 1e-5)
    else:
        parts = s.mean(s.power(x, 2), size=size), s.negated(s.product(*s.power(mean, 2)))
        square = s.sum(*parts, 1e-5)
    if s.rarely(0.15):
        return [s.over_root([x, *scale], square), s.negated(s.over_root([mean, *scale], square))]
    return [s.over_root([centred, *scale], square)]


def _scale(s: Speller) -> list[Term]:
    return s.maybe(lambda: s.sum(1.0, s.weight()) if s.rarely() else s.weight(), 0.85)


def layer_norm(s: Speller) -> str:
    terms = _standardized(s, s.x, _scale(s))
    return s.sum(*terms, *s.maybe(s.weight, 0.7), *s.maybe(s.other_input))


def rms_norm(s: Speller) -> str:
    factors = [s.x, *_scale(s), *s.maybe(s.other_input, 0.25 * s.harsh)]
    squares, size = s.power(s.x, 4 if s.near_miss else 2), SHAPE[-1]
    if s.rarely(0.15):
        total = s.reduced("ReduceSum", s.product(*squares))
        return s.over_root([*factors, math.sqrt(size)], s.sum(total, size * 1e-6))
    return s.over_root(factors, s.sum(s.mean(squares), 1e-6))


def group_norm(s: Speller) -> str:
    grouped = s.reshape(s.x, SHAPE[0], GROUPS, -1)
    if not s.near_miss and s.rng.random() < 0.3:
        affine = s.constant(np.ones(GROUPS)), s.constant(np.zeros(GROUPS))
        normalized = s.op("InstanceNormalization", grouped, *affine)
    else:
        normalized = s.sum(*_standardized(s, grouped, [], math.prod(SHAPE[1:]) // GROUPS))
    scaled = s.product(s.reshape(normalized, *SHAPE), *s.maybe(lambda: s.weight(SHAPE[1], 1), 0.85))
    return s.sum(scaled, *s.maybe(lambda: s.weight(SHAPE[1], 1), 0.7))


_STATISTICS = {"ReduceMean", "ReduceSum", "Sqrt", "Pow"}
# Each function's op, and the ops that are gone once it is recognised.
FAMILIES: dict[Callable[[Speller], str], tuple[str, set[str]]] = {
    gelu_erf: ("Gelu", {"Erf"}),
    gelu_tanh: ("Gelu", {"Tanh", "Sigmoid", "Exp"}),
    silu: ("Swish", {"Sigmoid", "Exp", "Tanh"}),
    hard_swish: ("HardSwish", {"HardSigmoid", "Clip", "Min", "Max", "Relu"}),
    mish: ("Mish", {"Tanh", "Softplus", "Exp"}),
    softmax: ("Softmax", {"Exp", "ReduceMax"}),
    log_softmax: ("LogSoftmax", {"Exp", "Log", "ReduceMax"}),
    layer_norm: ("LayerNormalization", _STATISTICS),
    rms_norm: ("RMSNormalization", _STATISTICS),
    group_norm: ("GroupNormalization", _STATISTICS | {"InstanceNormalization"}),
}


def spelling(
    family: Callable[[Speller], str], seed: object, harsh: bool = False, near_miss: bool = False
) -> onnx.ModelProto:
    speller = Speller(f"{seed} {family.__name__}", harsh, near_miss)
    return speller.model(family(speller))
