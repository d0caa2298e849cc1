"""Guesses at the sizes that are known only at run time. They steer schedules, and never values."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

from eqsat_fusion.ir.dims import NOMINAL_SIZE, Dim, Symbolic, product, substitute, symbol, symbols
from eqsat_fusion.ir.graph import Graph
from eqsat_fusion.ir.tensor import Tensor

_LARGE = 1 << 20


def hinted(names: Iterable[str], nominal: Mapping[str, int]) -> dict[str, Symbolic]:
    """New symbols, each with its nominal size in its name. Equal kernels then have equal names."""
    return {
        name: symbol(f"n{number}~{nominal.get(name, NOMINAL_SIZE)}")
        for number, name in enumerate(names)
    }


@functools.lru_cache(1 << 12)
def hint(dim: Dim) -> int:
    """The likely size, of a dimension over hinted symbols."""
    return max(1, substitute(dim, {name: int(name.partition("~")[2]) for name in symbols(dim)}))


@functools.lru_cache(1 << 12)
def when_large(dim: Dim) -> int:
    """Orders strides and counts, which would tie at a likely batch of 1."""
    return substitute(dim, dict.fromkeys(symbols(dim), _LARGE))


def elements(tensor: Tensor) -> int:
    return hint(product(tensor.shape))


def graph_symbols(graph: Graph) -> list[str]:
    """In the order of their first use."""
    found = [dim for x in graph.inputs for dim in x.shape]
    found += [each for node in graph.nodes for each in (*node.output.shape, *node.attrs.values())]
    return list(dict.fromkeys(name for each in found for name in sorted(symbols(each))))


def has_fixed_sizes(graph: Graph) -> bool:
    return not graph_symbols(graph)


def is_fixed(*dims: Any) -> bool:
    return Symbolic not in map(type, dims)
