"""Attention as ONNX models, with masks as exporters spell them."""

from typing import NamedTuple

import numpy as np

from tests.drafting import Draft

LOWEST, INFINITE = float(np.finfo("f").min), -np.inf


class Scores(NamedTuple):
    """What a spelling of a mask has at hand. `kept` is the constant band, `pad` is 1 or 0."""

    d: Draft
    s: object
    kept: np.ndarray
    pad: object

    def real(self, value):
        return self.d.constant(value, self.s.dtype)

    def band(self, level):
        return self.real(np.where(self.kept, 0, level))

    def is_kept(self):
        return self.d.constant(self.kept, "bool")

    def is_token(self):
        return self.d.op("Cast", self.pad, to=9)

    def padding(self, level):
        absent = self.d.op("Sub", self.real(1), self.d.op("Cast", self.pad, to=1))
        return self.d.op("Mul", absent, self.real(level))

    def add(self, *terms):
        total = terms[0]
        for term in terms[1:]:
            total = self.d.op("Add", total, term)
        return total

    def where(self, condition, x, level):
        return self.d.op("Where", condition, x, self.real(level))

    def joint(self, level):
        both = self.d.op("And", self.is_kept(), self.is_token())
        return self.add(self.s, self.where(both, self.real(0), level))


CONSTANT = {
    "added -inf": lambda m: m.add(m.s, m.band(INFINITE)),
    "added lowest": lambda m: m.add(m.s, m.band(LOWEST)),
    "subtracted": lambda m: m.d.op("Sub", m.s, m.band(-LOWEST)),
    "where lowest": lambda m: m.where(m.is_kept(), m.s, LOWEST),
    "capped": lambda m: m.add(m.d.op("Mul", m.d.op("Tanh", m.s), 30), m.band(LOWEST)),
}
PADDED = {
    "joint lowest": lambda m: m.joint(LOWEST),
    "joint -inf": lambda m: m.joint(INFINITE),
    # Where both remove a key, its score overflows to -inf.
    "summed masks": lambda m: m.add(m.s, m.add(m.band(LOWEST), m.padding(LOWEST))),
    "padding first": lambda m: m.add(m.s, m.padding(LOWEST), m.band(LOWEST)),
    "where, then padding": lambda m: m.add(m.where(m.is_kept(), m.s, LOWEST), m.padding(LOWEST)),
    "slight padding": lambda m: m.add(m.s, m.band(LOWEST), m.padding(-1e4)),
    "-inf and lowest": lambda m: m.add(m.s, m.band(INFINITE), m.padding(LOWEST)),
    # A padded key scores lower inside the band than outside it.
    "lowest and -inf": lambda m: m.where(m.is_kept(), m.where(m.is_token(), m.s, INFINITE), LOWEST),
    "-inf less a bias": lambda m: m.d.op(
        "Sub", m.where(m.is_kept(), m.s, INFINITE), m.d.input(m.kept.shape)
    ),
    "clamped": lambda m: m.d.op("Max", m.add(m.s, m.band(LOWEST), m.padding(LOWEST)), LOWEST),
}
UNPROVEN = {
    "none": lambda m: m.s,
    "small": lambda m: m.add(m.s, m.band(-1e4)),
    "only padding": lambda m: m.add(m.s, m.padding(LOWEST)),
    "capped after": lambda m: m.d.op("Tanh", m.add(m.s, m.band(INFINITE))),
    "either": lambda m: m.where(m.d.op("Or", m.is_kept(), m.is_token()), m.s, INFINITE),
    # Whether a removed score is the lowest number or -inf depends on its row.
    "given for each row": lambda m: m.add(m.s, m.band(LOWEST), m.d.input(m.kept.shape)),
}
MASKS = CONSTANT | PADDED | UNPROVEN


def attention(mask, rows=40, past=0, window=None, groups=1, guarded=False, dtype="float32"):
    """Four batches of two heads. With a `past`, which may be 0 or None, there is a cache."""
    d, keys, heads = Draft(), rows + (past or 0), 2 // groups
    pad, q = d.input((4, 1, 1, keys), "int64"), d.input((4, 2, rows, 8), dtype)

    def cached():
        x = d.input((4, heads, rows, 8), dtype)
        x = x if past is None else d.op("Concat", d.input((4, heads, past, 8), dtype), x, axis=2)
        if groups > 1:
            wide = d.op("Expand", d.op("Unsqueeze", x, [2]), [4, heads, groups, keys, 8])
            return d.op("Reshape", wide, [4, 2, keys, 8])
        return x

    k, v = cached(), cached()
    scores = d.op("Mul", d.op("MatMul", q, d.op("Transpose", k, perm=(0, 1, 3, 2))), 0.35)
    behind = np.arange(keys - rows, keys)[:, None] - np.arange(keys)
    kept = (behind >= 0) & (behind < (window or keys))
    weights = d.op("Softmax", MASKS[mask](Scores(d, scores, kept, pad)))
    if guarded:
        weights = d.op("Where", d.op("IsNaN", weights), 0, weights)
    return d.model(d.op("MatMul", weights, v))


def inputs_of(model, scale=1):
    """The batches are not padded, padded on the left, on the right, and throughout."""
    random, inputs = np.random.default_rng(0), {}
    for given in model.graph.input:
        tensor = given.type.tensor_type
        shape = [dim.dim_value for dim in tensor.shape.dim]
        dtype = {1: "f4", 7: "i8", 10: "f2"}[tensor.elem_type]
        inputs[given.name] = random.standard_normal(shape).astype(dtype)
    pad, queries, *_ = inputs.values()
    queries *= scale
    pad[...], keys = 1, pad.shape[-1]
    pad[1, ..., : keys * 3 // 5] = pad[2, ..., keys // 2 :] = pad[3] = 0
    return inputs
