"""Branches and loops run in the machine, with sizes that change from call to call."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import eqsat_fusion as ef
from eqsat_fusion.check import reference_outputs
from eqsat_fusion.check.comparison import compare
from eqsat_fusion.frontends.onnx.runtimes import reference_runner
from tests.checks import parsed
from tests.cpu.plans import weights


def assert_native_on(model, *calls, fallbacks=(), reference=None):
    program = ef.optimize(model, hardware="cpu").compile(2)
    assert program.fallbacks == fallbacks
    for inputs in calls:
        inputs = {name: np.asarray(value) for name, value in inputs.items()}
        expected = reference(inputs) if reference else reference_outputs(model, inputs)
        comparison = compare(program(inputs), expected)
        assert comparison.ok, comparison.message
    return program


def test_branches_may_give_different_shapes():
    model = parsed("""g (bool c, float[n,4] x) => (float[?,4] y) {
        z = If<then_branch = t () => (float[?,4] a) { a = Concat<axis=0>(x, x) },
               else_branch = e () => (float[?,4] b) { b = Neg(x) }>(c)
        y = Relu(z) }""")
    assert_native_on(model, *({"c": c, "x": weights(n, 4)} for n in (3, 9) for c in (True, False)))


def test_a_loop_swaps_grows_stacks_and_stops():
    model = parsed("""g (int64 most, float[n] x, float[n] w)
        => (float[?] a, float[?] b, float[?] c, float[?,?] s) {
        yes = Constant<value = bool {1}>()
        a, b, grown, s = Loop<body = l (int64 i, bool go, float[?] p, float[?] q, float[?] r)
            => (bool on, float[?] p2, float[?] q2, float[?] r2, float[?] step) {
            five = Constant<value_int = 5>() on = Less(i, five)
            count = Cast<to = 1>(i) p2 = Identity(q) q2 = Identity(p)
            step = Mul(p, count) r2 = Concat<axis = 0>(r, step) }>(most, yes, x, w, x)
        c = Neg(grown) }""")
    calls = (
        {"most": most, "x": weights(n), "w": weights(n, seed=1)}
        for most, n in [(3, 2), (99, 40), (1, 9)]
    )
    program = assert_native_on(model, *calls)
    none = program({"most": np.array(0), "x": weights(2), "w": weights(2, seed=1)})
    np.testing.assert_array_equal(none["c"], -weights(2))
    assert none["s"].shape == (0, 2)


def test_a_loop_in_a_loop_with_an_op_in_python():
    model = parsed("""g (int64 most, float[3] x) => (float[3] y) {
        scale = Sigmoid(x)
        y = Loop<body = outer (int64 i, bool go, float[3] p) => (bool on, float[3] p2) {
            on = Identity(go) bent = Atan(p)
            p2 = Loop<body = inner (int64 j, bool go2, float[3] q) => (bool on2, float[3] q2) {
                on2 = Identity(go2) t = Mul(q, scale) q2 = Add(t, bent) }>(i, "", p)
        }>(most, "", x) }""")
    assert_native_on(model, *({"most": n, "x": weights(3)} for n in (4, 1)), fallbacks=("Atan",))


def test_a_scan_along_other_axes_and_backwards():
    model = parsed("""g (float[3] h, float[3,n] x, float[m,3] w) => (float[3] last, float[3,n] y) {
        last, y = Scan<num_scan_inputs = 2, scan_input_axes = [1, 0],
            scan_input_directions = [1, 0],
            scan_output_axes = [1], scan_output_directions = [1],
            body = b (float[3] s, float[3] u, float[3] v) => (float[3] s2, float[3] out) {
            t = Mul(s, v) s2 = Add(t, u) out = Tanh(s2) }>(h, x, w) }""")
    calls = [{"h": weights(3), "x": weights(3, n), "w": weights(n, 3, seed=1)} for n in (1, 6)]
    program = assert_native_on(model, *calls)
    with pytest.raises(ef.Error, match=r"do not fit.*n=6"):
        program(calls[1] | {"w": weights(5, 3)})


def test_a_loop_over_a_sequence_goes_through_python_but_its_body_is_compiled():
    model = parsed("""g (int64 most, float[n] x) => (float[?] y) {
        none = SequenceEmpty()
        all = Loop<body = l (int64 i, bool go, seq(float[?]) s) => (bool on, seq(float[?]) s2) {
            on = Identity(go) c = Cast<to = 1>(i) t = Mul(x, c) s2 = SequenceInsert(s, t)
        }>(most, "", none)
        y = ConcatFromSequence<axis = 0>(all) }""")
    fallbacks = "SequenceEmpty", "Loop", "SequenceInsert", "ConcatFromSequence"
    assert_native_on(model, *({"most": n, "x": weights(n)} for n in (3, 10)), fallbacks=fallbacks)


@pytest.mark.parametrize(
    ("direction", "layout", "has_state"),
    [("bidirectional", 0, True), ("reverse", 0, False), ("forward", 1, True)],
)
def test_lstm(direction, layout, has_state):
    sides = 2 if direction == "bidirectional" else 1
    parameters = {"w": weights(sides, 40, 6), "r": weights(sides, 40, 10), "b": weights(sides, 80)}

    def shapes(steps, batch):
        given = {"x": (steps, batch, 6)} | dict.fromkeys(
            "hc" if has_state else "", (sides, batch, 10)
        )
        return {name: (b, a, c) if layout else (a, b, c) for name, (a, b, c) in given.items()}

    reads = ["x", *parameters, *["", "h", "c"] * has_state]
    node = helper.make_node(
        "LSTM", reads, ["y", "yh", "yc"], hidden_size=10, direction=direction, layout=layout
    )
    node.output[:] = node.output[: 3 - layout]  # the evaluator that takes this layout has no third
    graph = helper.make_graph(
        [node],
        "lstm",
        [
            helper.make_tensor_value_info(n, TensorProto.FLOAT, s)
            for n, s in shapes("steps", "batch").items()
        ],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in node.output],
        [numpy_helper.from_array(value, name) for name, value in parameters.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=10)
    sizes = [(1, 1), (7, 1), (3, 5)][: 2 if layout else 3]
    calls = ({n: 8 * weights(*s, seed=ord(n)) for n, s in shapes(*each).items()} for each in sizes)
    assert_native_on(model, *calls, reference=reference_runner(model) if layout else None)
