"""The export chooses its forms by their estimated time, at the nominal sizes."""

import onnx

import eqsat_fusion as ef
from eqsat_fusion.ir.dims import nominal, symbol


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
