"""A graph as terms, and terms as rows of egglog's tables."""

from collections import defaultdict
from collections.abc import Container, Iterable
from typing import Any

from eqsat_fusion.egraph.dialect import schema
from eqsat_fusion.egraph.store.folding import SMALL_ELEMENTS
from eqsat_fusion.egraph.store.polynomial import ARITHMETIC
from eqsat_fusion.egraph.store.terms import ABSENT, NO_TYPE, OUTPUT, Term, Terms, tolerance
from eqsat_fusion.ir.dims import Symbolic, product
from eqsat_fusion.ir.graph import Graph
from eqsat_fusion.ir.ops import OPS, Kind
from eqsat_fusion.ir.tensor import Tensor
from eqsat_fusion.ir.types import FLOATS, Attrs, TensorType

SPREAD_ELEMENTS = 1 << 20  # an exporter may write a formula's number out at the operand's size

Rows = dict[str, list[tuple[Any, ...]]]


def add_graph(terms: Terms, graph: Graph) -> dict[Tensor, int]:
    """The term of every live tensor."""
    made = {tensor: terms.append(Term(tensor.type, input=tensor)) for tensor in graph.inputs}

    def term_of(tensor: Tensor, op: str = "") -> int:
        if tensor not in made:
            assert tensor.constant is not None
            is_spread = op in ARITHMETIC and tensor.constant.recipe is None
            read = SPREAD_ELEMENTS if is_spread else SMALL_ELEMENTS
            made[tensor] = terms.constant(tensor.constant, read=read)
        return made[tensor]

    for node in graph.live_nodes():
        operands = tuple([term_of(tensor, node.op) for tensor in node.inputs])
        if node.foreign is None:
            made[node.output] = terms.add(node.op, node.attrs, operands, node)
            continue
        whole = terms.append(Term(NO_TYPE, node.op, node.attrs, operands, source=node))
        for index, tensor in enumerate(node.outputs):
            made[tensor] = terms.append(Term(tensor.type, OUTPUT, Attrs(index=index), (whole,)))
    terms.outputs = {term_of(tensor) for _, tensor in graph.outputs}
    return made


class Encoder:
    """Gives the rows of the tables that are `wanted`."""

    def __init__(self, terms: Terms, wanted: Container[str]) -> None:
        self.codec = schema.Codec()
        self._terms, self._wanted = terms, wanted
        self._type_facts: dict[TensorType, list[tuple[str, tuple[Any, ...]]]] = {}

    def rows(self, numbers: Iterable[int]) -> Rows:
        rows: Rows = defaultdict(list)
        for number in numbers:
            term = self._terms[number]
            if not term.type.is_regular:
                continue
            if self._terms.find(number) == number:
                for name, cells in self._facts_of(term.type):
                    rows[name].append((number, *cells))
                rows["variable" if term.constant is None else "constant"].append((number,))
            # egglog has one zero, so a rule could not tell the two apart.
            if term.value is not None and not schema.is_negative_zero(term.value):
                rows["scalar"].append((number, term.value))
            if term.op in OPS:
                self._add_op(number, term, rows)
        return {name: table for name, table in rows.items() if name in self._wanted}

    def _add_op(self, number: int, term: Term, rows: Rows) -> None:
        assert term.op is not None
        missing = schema.slots(term.op) - len(term.children)
        attributes = self.codec.encode(term.op, term.attrs) if term.op in self._wanted else None
        if missing >= 0 and attributes is not None:
            rows[term.op].append((number, *term.children, *[ABSENT] * missing, *attributes))
        if term.kind is Kind.ELEMENTWISE:
            rows["elementwise"] += [(number, child) for child in term.children]
        elif axes := term.attrs.get("axes"):
            shape = self._terms.shape(term.children[0])
            count = product(shape[axis] for axis in axes)
            if not isinstance(count, Symbolic):
                rows["extent"].append((term.children[0], axes, float(count)))

    def _facts_of(self, tensor_type: TensorType) -> list[tuple[str, tuple[Any, ...]]]:
        if tensor_type not in self._type_facts:
            facts: list[tuple[str, tuple[Any, ...]]] = [
                ("shape", (tuple(map(self.codec.code, tensor_type.shape)),)),
                ("rank", (tensor_type.rank,)),
                ("dtype", (tensor_type.dtype.name,)),
                ("tolerance", (tolerance(tensor_type.dtype),)),
            ]
            if tensor_type.is_static:
                facts.append(("size", (min(tensor_type.size, 1 << 62),)))
            if tensor_type.dtype in FLOATS:
                facts.append(("real", ()))
            self._type_facts[tensor_type] = [fact for fact in facts if fact[0] in self._wanted]
        return self._type_facts[tensor_type]
