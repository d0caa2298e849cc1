"""Repeated layers are enumerated once, and get the kernels that they would get alone."""

import itertools

import pytest

import eqsat_fusion as ef
from eqsat_fusion import ops
from eqsat_fusion.examples.builder import Builder
from eqsat_fusion.fusion.candidates import Enumeration
from eqsat_fusion.fusion.cuts import joins
from eqsat_fusion.fusion.planner import Planner, Request
from eqsat_fusion.fusion.repeats import Likeness
from eqsat_fusion.targets.npu.hardware import Hardware
from eqsat_fusion.targets.npu.target import Accelerator
from tests.checks import assert_right

TARGET = Accelerator(Hardware.load("npu"))  # shared, so that a kernel is priced once in this file


def decoder(layers, odd=None):
    """The layer `odd` = (its number, how) differs from the rest in one respect."""
    g = Builder("decoder")
    x, valid = g.input("x", (2, 1, 32)), g.input("valid", (1, 1, 64), "bool")
    mask = ops.where(valid, g.constant("zero", 0.0), -1e4)
    for n in range(layers):
        how = odd[1] if odd and odd[0] == n else None
        query, key = (x @ g.random_weight(f"{name}{n}", 32, 32) for name in "qk")
        past = g.input(f"past{n}", (2, 63, 32))
        keys = ops.concat([past, key], 1)
        if how != "no output":
            g.output(f"present{n}", keys)
        scores = query @ keys.transpose(0, 2, 1) * (0.3 if how == "scalar" else 0.2) + mask
        mixed = (ops.softmax(scores, 0 if how == "attribute" else -1) @ keys).named(f"mixed{n}")
        h = ops.tanh(mixed)
        x = x + h * (h if how == "wiring" else mixed)
    g.output("y", x)
    return g


def candidates(snapshot, **request):
    pool = Planner(snapshot, Request(TARGET, **request)).enumerate(snapshot)
    for each in pool.found:
        assert all(rule for *_, rule in joins(snapshot, each.cut))
    return {(*each.nodes, each.inputs, each.outputs, each.cost, each.graph) for each in pool.found}


def without_repeats(monkeypatch):
    surroundings, numbers = Likeness.surroundings, itertools.count()
    monkeypatch.setattr(
        Likeness, "surroundings", lambda *given: surroundings(*given)._replace(key=next(numbers))
    )


def test_more_layers_are_not_enumerated(monkeypatch):
    visit, visited = Enumeration._visit, []
    monkeypatch.setattr(Enumeration, "_visit", lambda *given: visited.append(visit(*given)))
    counts = []
    for layers in (8, 16):
        candidates(ef.saturate(decoder(layers)).snapshot)
        counts.append(len(visited) - sum(counts))
    assert 0 < counts[1] <= counts[0]


@pytest.mark.parametrize("how", [None, "scalar", "attribute", "wiring", "no output"])
def test_a_layer_that_differs_gets_its_own_kernels(how, monkeypatch):
    snapshot = ef.saturate(decoder(8, (5, how))).snapshot
    copied = candidates(snapshot)
    without_repeats(monkeypatch)
    assert copied == candidates(snapshot)


@pytest.mark.parametrize("option", ["keep", "inline"])
def test_a_request_for_one_layer_binds_that_layer(option, monkeypatch):
    snapshot, request = ef.saturate(decoder(8)).snapshot, {option: ("mixed5",)}
    copied = candidates(snapshot, **request)
    without_repeats(monkeypatch)
    assert copied == candidates(snapshot, **request)


@pytest.mark.parametrize("facts", ["fusible", "paired"])
def test_a_fusion_that_one_layer_lacks_is_not_copied_to_it(facts, monkeypatch):
    snapshot = ef.saturate(decoder(8)).snapshot
    mixed, table = snapshot.class_of[snapshot.graph.tensors["mixed5"]], getattr(snapshot, facts)
    for pair in [pair for pair in table if pair[1].eclass == mixed]:
        del table[pair]
    copied = candidates(snapshot)
    without_repeats(monkeypatch)
    assert copied == candidates(snapshot)


def test_each_layer_computes_with_its_own_tensors():
    graph = decoder(8, (5, "scalar"))
    result = ef.optimize(graph)
    assert assert_right(result, graph).dram_bytes == result.cost.dram_bytes


@pytest.mark.parametrize(("count", "is_stored"), [(4, False), (5, True)])
def test_many_values_that_all_layers_read_are_stored_once(count, is_stored):
    graph = ef.Graph()
    x, seed = graph.input("x", (64, 64)), graph.input("seed", (64, 64))
    functions = ("Abs", "Neg", "Relu", "Floor", "Ceil")[:count]
    shared = [seed.apply(function) for function in functions]
    for layer in range(8):
        for each in shared:
            x = x.apply("Max", each).apply("Sin")
        x = x @ graph.weight(f"w{layer}", (64, 64))
    graph.output("y", x)
    holders = [kernel for kernel in ef.optimize(graph, "cpu").kernels if "Abs" in kernel.ops]
    assert ([kernel.ops for kernel in holders] == [("Abs",)]) == is_stored
