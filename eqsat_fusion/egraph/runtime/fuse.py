"""Runs the fusion rules over the e-nodes of a saturated graph."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from eqsat_fusion.egraph.language.clauses import FACTS, Clause
from eqsat_fusion.egraph.language.rulebook import Rulebook
from eqsat_fusion.egraph.runtime.engine import engine_for
from eqsat_fusion.egraph.snapshot import ENode, Snapshot
from eqsat_fusion.egraph.store.terms import OUTPUT
from eqsat_fusion.errors import Error
from eqsat_fusion.ir.dims import Symbolic, product
from eqsat_fusion.ir.ops import OPS

MAX_STEPS = 200
FACTS_A_NODE = 2000


def add_fusion_facts(snapshot: Snapshot, book: Rulebook) -> Counter[Clause]:
    """Fill in `fusible`, `paired` and `algorithms`. Of two rules for a fact, the first has it."""
    members = [
        [node for node in eclass.nodes if node.op != OUTPUT and not node.is_foreign]
        for eclass in snapshot.classes
    ]
    nodes = [node for eclass in members for node in eclass]
    number = {node: place for place, node in enumerate(nodes)}
    rows: dict[str, list[tuple[Any, ...]]] = defaultdict(list)
    for node, place in number.items():
        for name, *cells in _facts(node, snapshot):
            rows[name].append((place, *cells))
        for index, child in enumerate(node.children):
            rows["feeds"] += [(number[producer], place, index) for producer in members[child]]
    with engine_for(book) as engine:
        for name, table in rows.items():
            engine.feed(name, table)
        engine.absorb()
        for _ in range(MAX_STEPS):
            if not engine.step(FACTS):
                break
            if sum(engine.sizes().values()) > FACTS_A_NODE * (len(nodes) + 100):
                raise Error("the fusion rules derive too many facts; bound the paths they follow")
        read = engine.reader()
        for clause in sorted(engine.loaded, key=book.clauses.index):
            for effect in clause.effects:
                found = snapshot.fusible if effect.action == "fusible" else snapshot.paired
                one, other = effect.templates
                for row in read(effect.output):
                    if effect.action == "by-algorithm":
                        if not 0 <= row[other] < len(nodes):
                            raise Error(f"{clause.where}: by-algorithm takes an e-node")
                        allowed = snapshot.algorithms.setdefault(nodes[row[other]], {})
                        allowed.setdefault(row[one], clause.name)
                        continue
                    if min(row) < 0 or max(row) >= len(nodes):
                        raise Error(f"{clause.where}: {effect.action} takes two e-nodes")
                    first, second = nodes[row[one]], nodes[row[other]]
                    is_edge = first.eclass in second.children
                    if first.eclass != second.eclass and (is_edge or effect.action == "paired"):
                        found.setdefault((first, second), clause.name)
        return engine.matches


def _facts(node: ENode, snapshot: Snapshot) -> Iterator[tuple[Any, ...]]:
    yield "op", node.op
    yield "kind", OPS[node.op].kind.value
    yield "produces", node.eclass
    for index, child in enumerate(node.children):
        yield "reads", index, child
    if "keepdims" in node.attrs:
        yield ("reduces-axes",)
    if "strides" in node.attrs:
        x, *weights = (snapshot.classes[child].type.shape for child in node.children)
        if node.op == "QLinearConv":  # by name: x's scale and zero point come before its weights
            weights = weights[2:]
        output = snapshot.classes[node.eclass].type.shape
        yield "window", _known(product(weights[0][2:] if weights else node.attrs["kernel"]))
        yield "channels", _known(x[1]), _known(output[1]), _known(node.attrs.get("groups", x[1]))
        yield "positions", _known(product(output[2:]))


def _known(dim: Any) -> int:
    return -1 if isinstance(dim, Symbolic) else dim
