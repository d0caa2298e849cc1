"""The builder's operators mean what numpy's do, and misuse is an ef.Error."""

import numpy as np
import pytest

import eqsat_fusion as ef
from eqsat_fusion import ops

FLOATS = np.array([[1, 0, -7.5, 1e4], [0.3, -1, 2, 7]], "float32")
INTEGERS = np.array([[-7, 0, 1, 5], [200, 3, -2, 9]], "int32")
BYTES = np.array([[200, 250, 8, 0], [1, 2, 3, 4]], "uint8")
AS_IN_NUMPY = {
    "equal": (FLOATS, lambda x: x + (x == 0)),
    "unequal": (FLOATS, lambda x: x * (x != 1)),
    "equal to an array": (INTEGERS, lambda x: np.array([200, 0, 1, 4]) == x),
    "two tensors equal": (FLOATS, lambda x: x * (1 - (x == abs(x)))),
    "two tensors unequal": (FLOATS, lambda x: x != x * x),
    "a plain bool": (FLOATS, lambda x: ~(x == x * x) & True),
    "remainder": (FLOATS, lambda x: x % 0.1),
    "remainder of a negative": (FLOATS, lambda x: x % -3),
    "floor division": (FLOATS, lambda x: x // 0.1),
    "reflected": (INTEGERS, lambda x: 7 // (abs(x) + 1) + 7 % (abs(x) + 1)),
    "a list of floats": (INTEGERS, lambda x: x * [0.5, 0.5, 0.5, 1.5]),
    "unpacking": (FLOATS, lambda x: (lambda a, b: +a - b * len(x))(*x)),
    "an array as a shape": (FLOATS, lambda x: x.reshape(np.array([4, 2]))),
}
WITH_OPS = {
    "count": (FLOATS, lambda x: ops.reduce_sum(x > 0), lambda x: np.sum(x > 0)),
    "sum of bytes": (BYTES, lambda x: ops.reduce_sum(x, np.int64(1)), lambda x: x.sum(1)),
    "mean of bytes": (BYTES, ops.reduce_mean, np.mean),
    "one width": (FLOATS, lambda x: ops.pad(x, 1), lambda x: np.pad(x, 1)),
    "one pair": (FLOATS, lambda x: ops.pad(x, (1, 2)), lambda x: np.pad(x, (1, 2))),
    "expand": (FLOATS, lambda x: ops.expand(x, (3, -1, 4)), lambda x: np.stack([x] * 3)),
    "split": (FLOATS, lambda x: ops.split(x, np.int64(2), 1)[1], lambda x: x[:, 2:]),
    "gather": (FLOATS, lambda x: ops.gather(x, [3, 0], 1), lambda x: x[:, [3, 0]]),
    "where": (FLOATS, lambda x: ops.where(BYTES > 3, x, 0), lambda x: np.where(BYTES > 3, x, 0)),
}
CASES = {name: (x, both, both) for name, (x, both) in AS_IN_NUMPY.items()} | WITH_OPS


@pytest.mark.parametrize(("value", "ours", "numpys"), CASES.values(), ids=CASES)
def test_as_in_numpy(value, ours, numpys):
    graph = ef.Graph()
    graph.output("y", ours(graph.input("x", value.shape, value.dtype)))
    actual, expected = ef.optimize(graph).run({"x": value})["y"], np.asarray(numpys(value))
    np.testing.assert_allclose(actual, expected, rtol=1e-6, strict=True)


def test_looking_for_a_tensor_in_a_list_builds_nothing():
    graph = ef.Graph()
    a, b = graph.input("a", (2,)), graph.input("b", (3,))
    assert [a, None, b].index(b) == 2 and a not in [b] and not graph.nodes


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda x: x.graph.constant("c", x), "no values while a graph is built"),
        (lambda x: x + None, "None cannot be an operand"),
        (lambda x: x[True], "cannot index"),
        (lambda x: x[..., ...], "more axes"),
        (lambda x: x.reshape(2.5, -1), "whole numbers"),
        (lambda x: ops.clip(x.astype("int32"), 0.5), "cannot hold 0.5"),
        (lambda x: ops.expand(x, (-1, 1, 4, 6, 6)), "cannot expand"),
        (lambda x: ops.resize(x, 1.5), "whole numbers"),
        (lambda x: ops.pad(x, [(1, 2, 3)]), "before, after"),
        (lambda x: ops.elu(x, alpha="a"), "give a number"),
        (lambda x: ops.layer_norm(x, epsilon="a"), "give a number"),
        (lambda x: ops.group_norm(x, 0), "1 or more"),
        (lambda x: x.graph.input("z", None), "no size"),
        (lambda x: x.graph.constant("c", [[1], [1, 2]]), "regular array"),
    ],
)
def test_misuse(misuse, message):
    with pytest.raises(ef.Error, match=message):
        misuse(ef.Graph().input("x", (1, 4, 6, 6)))
