"""Each law is an identity whether or not it pays: here the search takes its steps at random."""

import random
from contextlib import suppress

import numpy as np
import pytest

import eqsat_fusion as ef
from eqsat_fusion.egraph import saturate_graph
from eqsat_fusion.egraph.laws.linear import layouts, regrouping, search
from eqsat_fusion.egraph.laws.linear.building import spanning, with_children
from eqsat_fusion.egraph.store.terms import Refused
from eqsat_fusion.frontends.onnx.load import load_graph
from eqsat_fusion.ir.dims import substitute
from eqsat_fusion.ir.evaluate import evaluate_op
from eqsat_fusion.ir.types import Attrs
from eqsat_fusion.targets.onnx.write.model import to_model
from tests import runtimes
from tests.laws.linear_programs import feed, program

BATCH = 3


def walk_at_random(monkeypatch, seed):
    """Returns the list that will hold the laws of the steps taken."""
    choices, taken = random.Random(seed), []

    def stepped(x, laws, are_equal):
        children = list(x.children)
        if x.is_constant or not children:
            return x, None
        if choices.random() < 0.4:
            place = choices.randrange(len(children))
            children[place], law = stepped(children[place], laws, are_equal)
            return with_children(x, children), law
        law, build = choices.choice(list(search.moves(x, laws, are_equal)) or [(None, lambda: x)])
        return spanning(build(), x.axes), law

    def walked(x, laws, is_allowed, are_equal):
        steps = []
        for _ in range(choices.choice((2, 6, 16))):
            with suppress(Refused):
                form, law = stepped(x, laws, are_equal)
                if law and form.cost < 1e7 and is_allowed(form):
                    steps.append(search.LawStep(law, x, form))
                    x = form
        taken.extend(step.law for step in steps)
        return search.Derived(x, tuple(steps))

    def fail_unless(condition, reason):
        assert condition, reason

    monkeypatch.setattr(layouts, "require", fail_unless)  # a last defence, which hides a fault
    monkeypatch.setattr(regrouping, "cheapest", walked)
    monkeypatch.setattr(regrouping, "LEAST_GAIN", -np.inf)
    monkeypatch.setattr(regrouping, "LEAST_SHARED_GAIN", -np.inf)
    return taken


def assert_unions_hold(snapshot, sizes, inputs, wanted):
    """Every term of a class has one value, and the output's is the runtime's."""
    terms, values = snapshot.terms, {}
    for number, term in enumerate(terms.terms[1:], 1):
        if term.op is None:
            value = inputs[term.input.name] if term.constant is None else term.constant.value()
        else:
            attrs = {key: substitute(v, sizes) for key, v in term.attrs.items()}
            value = evaluate_op(term.op, Attrs(**attrs), [values[x] for x in term.children])
        values[number] = value
        first = values[terms.find(number)]
        assert value.shape == first.shape, term.rules
        assert np.abs(value - first).max() <= 2e-4 * max(1, np.abs(first).max()), term.rules
    got = values[snapshot.term_of[snapshot.graph.outputs[0][1]]]
    np.testing.assert_allclose(got, wanted, atol=2e-4 * max(1, np.abs(wanted).max()))


def check(seed, monkeypatch):
    taken = walk_at_random(monkeypatch, seed)
    graph = load_graph(program(seed, "n" if seed % 2 else None))
    n, m = [(BATCH, BATCH), (1, BATCH), (BATCH, 1)][seed % 3]
    if any(node.op == "Concat" for node in graph.nodes):  # which broadcasts nothing
        n = m = BATCH
    inputs = feed(graph, n, m)
    (wanted,) = runtimes.onnxruntime(to_model(graph, 19))(inputs)
    assert_unions_hold(saturate_graph(graph, fusion=False), {"n": n, "m": m}, inputs, wanted)
    return taken


def test_random_steps_keep_the_value(monkeypatch):
    taken = {law for seed in range(120) for law in check(seed, monkeypatch)}
    assert taken == {"commute", "compose", "distribute", "repeat", "factor", "rows"}


@pytest.mark.parametrize("seed", range(1000, 1020))
def test_the_plan_and_the_export_keep_the_value(seed):
    graph = program(seed, "n" if seed % 2 else None)
    result, original = ef.optimize(graph), runtimes.onnxruntime(to_model(load_graph(graph), 19))
    exported = runtimes.onnxruntime(result.to_onnx())
    for batch in (1, BATCH):
        inputs = feed(graph, batch)
        (wanted,) = original(inputs)
        for got in (exported(inputs)[0], result.simulate(inputs).outputs["y"]):
            np.testing.assert_allclose(got, wanted, atol=2e-4 * max(1, np.abs(wanted).max()))
