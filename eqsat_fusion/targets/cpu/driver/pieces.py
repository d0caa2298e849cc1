"""Runs a kernel's graph a piece at a time, around the ops that the driver itself takes over."""

import functools
from collections.abc import Sequence

from eqsat_fusion.ir.graph import Graph, Node
from eqsat_fusion.ir.passes.copying import repeated
from eqsat_fusion.ir.tensor import Tensor
from eqsat_fusion.targets.cpu.codegen.kernels import as_text
from eqsat_fusion.targets.cpu.driver.linking import Linker
from eqsat_fusion.targets.cpu.driver.storage import StorageView
from eqsat_fusion.targets.cpu.rewrite.bilinear import Bilinear


class Pieces:
    """`known` has the kernel's inputs, and all that has been stored since."""

    def __init__(
        self,
        linker: Linker,
        kernel: Graph,
        inputs: Sequence[StorageView],
        shortcuts: Sequence[tuple[int, Bilinear]],
    ) -> None:
        self.linker, self.kernel = linker, kernel
        pairs = zip(kernel.inputs, inputs, strict=True)
        self.known = {x: linker.retyped(given, x.shape) for x, given in pairs}
        self._methods = {kernel.nodes[place]: method for place, method in shortcuts}

    def store(
        self, tensors: Sequence[Tensor], inner: Sequence[int] | None = None
    ) -> list[StorageView]:
        """In one launch. Those that are `inner`, by default all, need not be rounded."""
        graph, read, nodes = _piece(self.kernel, frozenset(self.known), tuple(tensors))
        methods = [
            (at, self._methods[node]) for at, node in enumerate(nodes) if node in self._methods
        ]
        inner = range(len(tensors)) if inner is None else inner
        results = self.linker.launch(graph, [self.known[x] for x in read], inner, methods)
        self.known.update(zip(tensors, results, strict=True))
        return results

    def is_constant(self, tensor: Tensor) -> bool:
        """Whether it is made of weights alone."""
        _, read, _ = _piece(self.kernel, frozenset(self.known), (tensor,))
        return all(self.known[x].storage.constant is not None for x in read)

    def shared(self, tensor: Tensor) -> StorageView:
        """Stored only once a call, if other kernels compute it alike, as all layers do a mask."""
        graph, read, _ = _piece(self.kernel, frozenset(self.known), (tensor,))
        key = as_text(graph), *(self.known[x] for x in read)
        self.known[tensor] = self.linker.assembler.once(key, lambda: self.store([tensor])[0])
        return self.known[tensor]


@functools.lru_cache(1 << 8)
def _piece(
    kernel: Graph, known: frozenset[Tensor], wanted: tuple[Tensor, ...]
) -> tuple[Graph, list[Tensor], list[Node]]:
    """With the tensors that are its inputs, and the nodes that it has copies of."""
    piece, read, nodes = Graph(), list[Tensor](), list[Node]()

    @functools.cache
    def copy(x: Tensor) -> Tensor:
        if x in known:
            read.append(x)
            return piece.add_input("x", x.type)
        if x.constant is not None:
            return piece.add_constant(None, x.constant)
        result = repeated(x.producer, *map(copy, x.producer.inputs))
        nodes.append(x.producer)
        return result

    piece.outputs = [("y", copy(x)) for x in wanted]
    return piece, read, nodes
