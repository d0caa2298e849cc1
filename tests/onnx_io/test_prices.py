"""The export chooses its forms by their estimated time, at the nominal sizes."""

import onnx
import pytest

import eqsat_fusion as ef
from eqsat_fusion import ops
from eqsat_fusion.ir.dims import nominal, symbol
from eqsat_fusion.targets.onnx.export.work import total, work_of
from tests.checks import parsed
from tests.onnx_io.support import assert_same, ops_of, optimized
from tests.onnx_io.test_export import unary, with_weights
from tests.runtimes import session


def test_the_symbolic_graph_and_its_bodies_know_the_size_of_each_axis():
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17]>
        g (float[batch, n] x, float[batch, n] y, float[k] v, bool c) => (float[batch, n] z) {
            z = If(c) <then_branch = a () => (float[batch, n] s) { s = Add(x, y) },
                       else_branch = b () => (float[batch, n] d) { d = Sub(x, y) }>
        }""")
    graph = ef.saturate(model).symbolic_snapshot.graph
    for each in (graph, *graph.nodes[-1].bodies):
        sizes = [[nominal(dim, each.nominal_sizes) for dim in x.shape] for x in graph.inputs]
        assert sizes == [[1, 128], [1, 128], [1], []]
    assert nominal(2 * symbol("unknown") + symbol("k"), graph.nominal_sizes) == 257


def estimate(function, *shapes):
    graph = ef.Graph()
    function(*(graph.input(f"x{at}", shape) for at, shape in enumerate(shapes)))
    return total(work_of(node, {}) for node in graph.nodes).time


def test_a_product_of_one_row_is_bound_by_its_weights():
    one, four, many = (estimate(lambda x, w: x @ w, (n, 768), (768, 768)) for n in (1, 4, 512))
    assert four < 1.5 * one and many > 20 * one


def test_rows_beat_a_broadcast_operand_which_beats_a_repeated_one():
    shapes = (8, 4, 1, 64), (8, 1, 64, 2048)
    rows = estimate(lambda q, k: (q.reshape(8, 1, 4, 64) @ k).reshape(8, 4, 1, 2048), *shapes)
    repeated = estimate(lambda q, k: q @ ops.expand(k, (8, 4, 64, 2048)), *shapes)
    assert 1.2 * rows < estimate(lambda q, k: q @ k, *shapes) < repeated / 1.2


def test_a_conv_transpose_pays_only_for_the_taps_that_it_has():
    x = (1, 128, 28, 28)
    plain = estimate(lambda x, w: ops.conv(ops.resize(x, 2), w, padding=1), x, (64, 128, 3, 3))
    merged = estimate(lambda x, w: ops.conv_transpose(x, w, None, 2, 1), x, (128, 64, 4, 4))
    assert 1.2 * merged < plain


def test_a_gather_pays_for_what_it_picks():
    def lookup(table):
        return ops.gather(table, table.graph.input("at", (8,), "int64"))

    assert estimate(lookup, (50_000, 64)) == estimate(lookup, (50, 64))


@pytest.mark.parametrize(("shape", "is_gemm"), [("batch,2,64", False), ("2,length,64", True)])
def test_the_nominal_size_decides_whether_a_gemm_is_worth_its_reshapes(shape, is_gemm):
    model = unary("p = MatMul (x, w)  y = Add (p, c)", 17, shape=shape)
    model = with_weights(model, w=(64, 64), c=(64,))
    exported = ef.optimize(model).to_onnx()
    assert_same(model, exported)
    assert ops_of(exported)["Gemm"] == is_gemm


def test_a_residual_is_no_reason_for_a_gemm():
    model = unary("t = Tanh (x)  p = MatMul (t, w)  y = Add (p, x)", 17, shape="1,128,64")
    assert ops_of(optimized(with_weights(model, w=(64, 64)))) == ops_of(model)


@pytest.mark.parametrize(("rows", "width", "is_merged"), [(1, 8, True), (128, 384, False)])
def test_siblings_are_merged_only_where_calls_cost_more_than_the_split(rows, width, is_merged):
    body = "a = MatMul (x, u)  b = MatMul (x, v)  c = MatMul (x, w)  m = Max (a, b)  y = Min (m, c)"
    model = unary(body, 17, shape=f"1,{rows},{width}")
    found = ops_of(optimized(with_weights(model, **dict.fromkeys("uvw", (width, width)))))
    assert (found["MatMul"], found["Split"]) == ((1, 1) if is_merged else (3, 0))


def test_a_scale_is_folded_into_a_product_however_little_that_saves():
    model = unary("p = MatMul (x, w)  y = Mul (p, k)", 17, shape="1,1,1024")
    assert ops_of(optimized(with_weights(model, w=(1024, 256), k=(256,)))) == {"MatMul": 1}


@pytest.mark.parametrize(("last", "is_reordered"), [(90, False), (32, True)])
def test_the_inputs_products_win_a_near_tie(last, is_reordered):
    model = parsed(f"""g (float[100,128] a, float[128,120] b, float[120,{last}] c)
        => (float[100,{last}] y) {{ p = MatMul (a, b)  y = MatMul (p, c) }}""")
    assert list(optimized(model).graph.node[0].input) == (
        ["b", "c"] if is_reordered else ["a", "b"]
    )


@pytest.mark.parametrize(
    ("square", "divide", "is_kept"),
    [
        ("Pow (x, two)", "n = Div (x, r)", True),
        ("Mul (x, x)", "i = Reciprocal (r)  n = Mul (x, i)", False),
    ],
)
def test_a_norm_in_parts_gets_the_spelling_that_runtimes_fuse(square, divide, is_kept):
    body = f"""q = {square}  m = ReduceMean <axes = [2]> (q)  e = Add (m, tiny)  r = Sqrt (e)
        {divide}  y = Mul (n, scale)"""
    model = unary(body, 17, "<float two = {2}, float tiny = {1e-5}>", "1,128,64")
    exported = optimized(with_weights(model, scale=(64,)))
    found = [node.op_type for node in exported.graph.node]
    assert found == ["Pow", "ReduceMean", "Add", "Sqrt", "Div", "Mul"]
    assert (exported.graph.node[0].output == ["q"]) == is_kept


def test_no_shape_is_read_from_the_middle_of_a_formula():
    model = parsed("""g (float[b,s,64] x, float[b,s,1] mask) => (float[b,s,64] y) {
        masked = Add (x, mask)  soft = Softmax (masked)  p = MatMul (soft, w)  y = Add (p, c) }""")
    exported = optimized(with_weights(model, w=(64, 64), c=(64,)))
    assert {n.input[0] for n in exported.graph.node if n.op_type == "Shape"} == {"x", "mask"}


@pytest.mark.parametrize(("opset", "axis"), [(17, -1), (10, 2)])
def test_a_concat_keeps_a_last_axis_that_runtimes_match(opset, axis):
    model = unary("n = Neg (x)  y = Concat <axis = -1> (n, x)", 17)
    assert optimized(model, opset=opset).graph.node[-1].attribute[0].i == axis


@pytest.mark.parametrize("shape", ["1,16,64", "b,s,64"])
def test_a_residual_and_its_norm_stay_two_nodes_in_onnx_runtime(shape, tmp_path):
    body = "t = Tanh (x)  s = Add (t, x)  y = LayerNormalization (s, scale, bias)"
    model = with_weights(unary(body, 17, shape=shape), scale=(64,), bias=(64,))
    path = tmp_path / "as_run.onnx"
    session(optimized(model), "ORT_ENABLE_EXTENDED", optimized_model_filepath=str(path))
    found = ops_of(onnx.load(path))
    assert (found["Add"], found["LayerNormalization"]) == (1, 1)
