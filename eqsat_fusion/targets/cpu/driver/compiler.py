"""What all the routines of one program share: compiled kernels, and weights."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from eqsat_fusion.ir.constants import Constant
from eqsat_fusion.ir.dims import Dim, Symbolic, substitute, symbol, symbols
from eqsat_fusion.ir.graph import Graph, Node
from eqsat_fusion.ir.passes.copying import copy_graph
from eqsat_fusion.ir.strided import Strided
from eqsat_fusion.ir.tensor import Tensor
from eqsat_fusion.ir.types import TensorType
from eqsat_fusion.targets.cpu.codegen.kernels import CompiledKernel, compile_kernel
from eqsat_fusion.targets.cpu.driver.storage import Weights
from eqsat_fusion.targets.cpu.hints import graph_symbols, hinted
from eqsat_fusion.targets.cpu.rewrite.algorithms import by_algorithms
from eqsat_fusion.targets.cpu.rewrite.bilinear import Bilinear
from eqsat_fusion.targets.cpu.rewrite.halves import Unrounded
from eqsat_fusion.targets.cpu.schedule.layouts import Port


class Compiler:
    """Compiles equal kernels on equal layouts once."""

    def __init__(self, threads: int, is_exact: bool, nominal_sizes: Mapping[str, int]) -> None:
        self.is_exact, self.nominal_sizes = is_exact, dict(nominal_sizes)
        self.weights = Weights()
        self.objects: dict[str, bytes] = {}
        self.fallbacks: list[str] = []
        self.one_op = functools.cache(_one_op)
        self.copying = functools.cache(_copying)
        self.by_algorithms = functools.cache(by_algorithms)
        self.prepared = functools.cache(_prepared)
        self._renamed = functools.cache(_renamed)
        self._compiled: Callable[..., CompiledKernel] = functools.cache(
            functools.partial(compile_kernel, threads=threads, is_exact=is_exact)
        )

    def kernel(
        self, graph: Graph, ports: Sequence[Port], wide: Unrounded
    ) -> tuple[CompiledKernel, dict[str, Dim]]:
        """The kernel has symbols of its own. Also gives the plan's for each."""
        of_ports = [name for port in ports for name in sorted(symbols(port.view))]
        in_graph = graph_symbols(graph)
        own = hinted(dict.fromkeys([*in_graph, *of_ports]), self.nominal_sizes)
        if own:
            graph = self._renamed(graph, tuple((name, own[name]) for name in in_graph))
            ports = [port._replace(view=Strided(*substitute(port.view, own))) for port in ports]
        meanings: dict[str, Dim] = {repr(new): symbol(old) for old, new in own.items()}
        return self._compiled(graph, tuple(ports), wide), meanings


def _renamed(graph: Graph, names: tuple[tuple[str, Symbolic], ...]) -> Graph:
    result, sizes = Graph(), dict(names)

    def visit(node: Node, *operands: Tensor) -> Tensor:
        attrs = {key: substitute(value, sizes) for key, value in node.attrs.items()}
        return result.add(node.op, operands, attrs)

    types = {x: TensorType(substitute(x.shape, sizes), x.dtype) for x in graph.inputs}
    return copy_graph(graph, result, visit, {x: result.add_input(x.name, types[x]) for x in types})


def _prepared(method: Bilinear, weights: Constant, view: Strided) -> list[Constant]:
    """What a fast algorithm makes of the weights. Each part is held only until it is read."""
    pending: dict[int, np.ndarray] = {}

    def load(place: int) -> np.ndarray:
        if place not in pending:
            with np.errstate(all="ignore"):
                pending.update(
                    enumerate(method.prepared(view.of(np.ascontiguousarray(weights.value()))))
                )
        return pending.pop(place)

    return [
        Constant(TensorType(shape, weights.type.dtype), functools.partial(load, place))
        for place, shape in enumerate(method.shapes(view.shape))
    ]


def _copying(source: TensorType, dtype: np.dtype) -> Graph:
    """By a Concat of one part, which no rewrite drops."""
    graph = Graph()
    graph.output("y", graph.add_input("x", source).astype(dtype).apply("Concat", axis=0))
    return graph


def _one_op(op: str, *operands: TensorType, **attrs: Any) -> Graph:
    graph = Graph()
    graph.output("y", graph.add(op, [graph.add_input("x", each) for each in operands], attrs))
    return graph
