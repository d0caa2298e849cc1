"""Small models that need no file: one for each kind of fusion. Weights are seeded."""

from collections.abc import Callable

from eqsat_fusion.errors import unknown
from eqsat_fusion.examples import convolutions, dense, images, transformers
from eqsat_fusion.examples.builder import Builder
from eqsat_fusion.ir.graph import Graph

__all__ = ["NAMES", "load"]

_EXAMPLES: dict[str, Callable[[Builder], None]] = {
    example.__name__: example
    for family in (dense, convolutions, transformers, images)
    for example in family.EXAMPLES
}
NAMES = tuple(_EXAMPLES)


def load(name: str) -> Graph:
    """A new graph of the example."""
    if name not in NAMES:
        raise unknown("example", name, NAMES)
    graph = Builder(name)
    _EXAMPLES[name](graph)
    return graph
