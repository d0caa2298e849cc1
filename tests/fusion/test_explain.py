import re

import pytest

import eqsat_fusion as ef
from eqsat_fusion import ops
from eqsat_fusion.examples.builder import Builder
from tests.checks import parsed


def explained(example, name, **arguments):
    return ef.optimize(ef.examples.load(example), **arguments).explain(name)


def test_names_the_rule_that_joined_a_node():
    assert "post-op (exact) joins Conv to Relu" in explained("conv_relu", "conv")
    assert "conv-pointwise (exact) joins Conv to Conv" in explained("conv_pointwise", "spatial")


def test_a_node_can_be_named_as_well_as_its_tensor():
    graph = ef.examples.load("conv_relu")
    assert "post-op" in ef.optimize(graph).explain(graph.nodes[0].name)


def test_no_rule():
    text = explained("conv_relu", "conv", without=["post-op"])
    assert "is stored" in text and "No rule" in text


def test_output_keep_input_and_constant():
    assert "graph output" in explained("mlp", "y")
    assert "in keep" in explained("mlp", "h1", keep=["h1"])
    assert "an input" in explained("mlp", "x")
    assert "a constant" in explained("mlp", "w1")


def test_dearer_by_what_inlining_really_costs():
    graph = Builder("chain")
    h = (graph.input("x", (256, 512)) @ graph.input("u", (512, 512))).named("h")
    graph.output("y", h @ graph.input("v", (512, 512)))
    apart, fused = (ef.optimize(graph, "tile32", math="exact", inline=i) for i in ([], ["h"]))
    assert f"dearer by {fused.cost.cycles - apart.cost.cycles:,} cycles" in apart.explain("h")


def test_sram_too_small_by_just_what_would_make_it_fit():
    graph = Builder("blur")
    h = ops.conv(graph.input("x", (1, 1, 64, 64)), graph.random_weight("a", 1, 1, 9, 9)).named("h")
    graph.output("y", ops.conv(h, graph.random_weight("b", 1, 1, 9, 9)))
    npu = ef.Hardware.load("npu")
    text = ef.optimize(graph, npu.with_values({"sram.bytes": 1024})).explain("h")
    short = int(re.search(r"SRAM is too small.* by ([\d,]+) bytes", text)[1].replace(",", ""))
    enough = npu.with_values({"sram.bytes": 1024 + short})
    assert len(ef.optimize(graph, enough, inline=["h"]).kernels) == 1
    with pytest.raises(ef.Error, match="'h' on chip"):
        ef.optimize(graph, npu.with_values({"sram.bytes": 1023 + short}), inline=["h"])


def test_recomputed():
    assert "recomputed in 2 kernels" in explained("cheap_producer", "shared")


def test_a_step_of_a_recognised_formula():
    graph = ef.examples.load("gelu")
    erf = next(node for node in graph.nodes if node.op == "Erf")
    text = ef.optimize(graph).explain(erf.name)
    assert "fused away" in text and "Gelu" in text and "gelu" in text


def test_every_name_of_a_model_has_an_answer():
    graph = ef.examples.load("encoder")
    result = ef.optimize(graph)
    for name in [*graph.tensors, *(node.name for node in graph.nodes)]:
        assert result.explain(name).startswith(f"{name} is ")


def test_nodes_that_import_folds_or_drops_have_an_answer():
    text = """g (float[2,3] x) => (float[2,3] y) {
        [measure] s = Shape(x)  unused = Neg(x)  r = Reshape(x, s)  y = Relu(r) }"""
    result = ef.optimize(parsed(text))
    for name in ("measure", "s", "unused"):
        assert "folded" in result.explain(name)


def test_an_unknown_name_lists_the_closest():
    with pytest.raises(ef.Error, match="h1"):
        explained("mlp", "h3")


def test_a_tensor_that_equals_an_input_or_is_an_output_under_another_shape():
    graph = Builder("views")
    same = (graph.input("x", (8, 16)) * 1.0).named("same")
    h = ops.exp(same).named("h")
    graph.output("flat", h.reshape(-1))
    graph.output("y", h @ graph.random_weight("w", 16, 4))
    result = ef.optimize(graph)
    assert "equal to the input x" in result.explain(same)
    assert "a graph output, under another shape" in result.explain("h")


def test_a_kernel_claims_only_the_nodes_that_it_computes():
    graph = Builder("there and back")
    h = (graph.input("x", (8, 16)) @ graph.random_weight("w", 16, 9)).T.named("h")
    graph.output("y", ops.relu(h.T))
    product, _, back, relu = (node.name for node in graph.nodes)
    for kernel in ef.optimize(graph, keep="h").kernels:
        assert (product in kernel.origins) == ("MatMul" in kernel.ops)
        assert (relu in kernel.origins) == ("Relu" in kernel.ops)
        assert back not in kernel.origins or "Relu" in kernel.ops
