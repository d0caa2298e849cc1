"""E-graphs for the tests, and an exhaustive solver that shares no code with the extractors."""

import itertools
import math
import random

from eqsat_fusion.extract import Choice, Problem


def random_problem(seed, most_classes=9):
    """Small, often cyclic and sometimes infeasible; costs are whole, fractional or far apart."""
    rng = random.Random(seed)
    classes = rng.randint(1, most_classes)
    back_edges = rng.choice([0.0, 0.15, 0.5])
    cost = rng.choice(
        [
            lambda: rng.randint(0, 4),
            lambda: rng.randint(1, 30),
            rng.random,
            lambda: rng.random() * 1e-9,
            lambda: 10.0 ** rng.randint(-3, 4),
        ]
    )
    nodes = []
    for eclass in range(classes):
        for _ in range(rng.choice([0] + [1, 2, 2, 3, 3, 4] * 5)):
            pool = range(classes if rng.random() < back_edges else eclass)
            children = rng.choices(pool, k=rng.choice([0, 1, 1, 2, 2, 2, 3])) if pool else []
            leaf_factor = 1 if children else rng.choice([1, 4])
            nodes.append(Choice(eclass, cost() * leaf_factor, tuple(children)))
    rng.shuffle(nodes)
    return Problem(nodes, (classes - 1, *rng.choices(range(classes), k=rng.randint(0, 3))))


def bundle_problem(seed):
    """Like `random_problem`, with nodes that have several results, each taken out for free."""
    rng = random.Random(seed)
    classes = rng.randint(4, 7)
    back_edges = rng.choice([0.0, 0.0, 0.2])

    def needs(below):
        pool = range(classes if rng.random() < back_edges else below)
        return tuple(rng.choices(pool, k=rng.randint(1, 3))) if pool else ()

    nodes = [
        Choice(eclass, rng.randint(0, 20), needs(eclass))
        for eclass in range(classes)
        for _ in range(rng.randint(1, 2))
    ]
    for bundle in range(classes, classes + rng.randint(1, 4)):
        results = rng.sample(range(classes), rng.randint(2, 3))
        nodes.append(Choice(bundle, rng.randint(5, 25), needs(min(results))))
        nodes += [Choice(result, 0, (bundle,)) for result in results]
    return Problem(nodes, (classes - 1, *rng.choices(range(classes), k=rng.randint(0, 2))))


def cover_problem(seed, items=7, sets=9):
    """Set cover whose sets can also be had from each other: no reduction solves it."""
    rng = random.Random(seed)
    nodes = []
    for index in range(sets):
        nodes.append(Choice(items + index, rng.randint(8, 14), ()))
        for _ in range(2):
            nodes.append(Choice(items + index, rng.randint(3, 9), (rng.randrange(items + sets),)))
    for item in range(items):
        nodes += [Choice(item, rng.randint(0, 2), (items + s,)) for s in rng.sample(range(sets), 3)]
    return Problem(nodes, tuple(range(items)))


def chain_problem(length, seed=0):
    """A chain with skip connections and one class that every step uses, covered by short cuts."""
    rng = random.Random(seed)
    nodes = [Choice(0, 0.0, ()), Choice(1, 50.0, (0,))]
    for eclass in range(2, length):
        for span in range(1, min(eclass, 5)):
            skip = (max(0, eclass - 7),) if eclass % 4 < span else ()
            nodes.append(Choice(eclass, 20 + span * rng.randint(5, 25), (eclass - span, 1, *skip)))
    return Problem(nodes, (length - 1,))


def layered_problem(layers, outputs=False, tables=0):
    """Layers that normalise and then branch three ways. Each branch may redo the norm, and store
    it too. `outputs` makes a root of a class beside each layer. Each of `tables` is a cheap class
    that a layer may load or do without."""
    rng = random.Random(0)
    nodes = [Choice(table, 300, ()) for table in range(tables)] + [Choice(tables, 1, ())]
    ids, stream, roots = itertools.count(tables + 1), tables, []
    for _ in range(layers):
        norm, *branches, joined = itertools.islice(ids, 5)
        nodes.append(Choice(norm, 30_000, (stream,)))
        for branch in branches:
            nodes += [Choice(branch, 50_000, (norm,)), Choice(branch, 65_000, (stream,))]
            for cost in (70_000, 71_000):
                nodes.append(Choice(bundle := next(ids), cost, (stream,)))
                nodes += [Choice(branch, 0, (bundle,)), Choice(norm, 0, (bundle,))]
        nodes += [Choice(joined, 40_000, tuple(branches)), Choice(joined, 300_000, (stream,))]
        for table in rng.sample(range(tables), min(2, tables)):
            nodes.append(Choice(joined, 40_000 - rng.randint(1, 99), (*branches, table)))
        if outputs:
            roots.append(next(ids))
            nodes += [Choice(roots[-1], 9_000, (branches[0],)), Choice(roots[-1], 70_000, (norm,))]
        stream = joined
    return Problem(nodes, (*roots, stream))


def cost_of(problem, choices):
    """The cost of `choices`, which must be exactly what the roots need, children first."""
    seen, needed = set(), set(problem.roots)
    for eclass, index in choices.items():
        node = problem.nodes[index]
        assert node.eclass == eclass
        assert seen.issuperset(node.children)
        seen.add(eclass)
        needed.update(node.children)
    assert seen == needed
    return math.fsum(problem.nodes[index].cost for index in choices.values())


def optimum(problem):
    """The least cost of any acyclic choice, or infinity: every set of classes that can be built
    one class at a time is visited."""
    nodes = [(1 << n.eclass, sum(1 << c for c in set(n.children)), n.cost) for n in problem.nodes]
    roots = sum(1 << root for root in set(problem.roots))
    best, layer = math.inf, {0: 0.0}
    while layer:
        following = {}
        for built, paid in layer.items():
            if built & roots == roots:
                best = min(best, paid)
                continue
            for bit, needs, cost in nodes:
                if not built & bit and built & needs == needs:
                    following[built | bit] = min(following.get(built | bit, math.inf), paid + cost)
        layer = following
    return best
