"""Outputs that extend an input, as a decoder's cache does, and so can grow in that input's memory.

A caller that lends such memory says how long its axis is there: the *capacity*. With 0, the input
is dense, and is copied to the start of the output.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from eqsat_fusion.fusion.plan import Plan
from eqsat_fusion.ir.dims import Dim, Shape, Symbolic, call, product, symbols
from eqsat_fusion.ir.graph import Node
from eqsat_fusion.ir.strided import Strided
from eqsat_fusion.ir.types import bits
from eqsat_fusion.targets.cpu.driver.conditions import at_least
from eqsat_fusion.targets.cpu.driver.linking import Linker
from eqsat_fusion.targets.cpu.driver.storage import StorageView, describe_flat
from eqsat_fusion.targets.cpu.rewrite.forms import is_concat
from eqsat_fusion.targets.cpu.runtime.image import Extension, Failure


class Extending(NamedTuple):
    """The plan's tensors `head` and `whole`, and the Concat of a kernel that makes the latter."""

    head: str
    whole: str
    concat: Node

    @property
    def axis(self) -> int:
        return self.concat.attrs["axis"]


def find_extending(plan: Plan) -> list[Extending]:
    """Along an open axis, to a length that the inputs' shapes give. An input has at most one."""
    found: dict[str, Extending] = {}
    outputs = {name for _, name in plan.outputs}
    given = symbols(tuple(plan.types[name].known_shape for name in plan.inputs))
    for step in (step for step in plan.steps if step.graph):
        assert step.graph is not None
        names = dict(zip(step.graph.inputs, step.inputs, strict=True))
        for name, (_, tensor) in zip(step.outputs, step.graph.outputs, strict=True):
            if name not in outputs or not is_concat(node := tensor.producer):
                continue
            head, axis = names.get(node.inputs[0]), node.attrs["axis"]
            if head in plan.inputs and bits(tensor.dtype) >= 8 and symbols(tensor.shape) <= given:
                shape, others = plan.types[head].shape, _resized(tensor.shape, axis, 0)
                if isinstance(shape[axis], Symbolic) and _resized(shape, axis, 0) == others:
                    found.setdefault(head, Extending(head, name, node))
    return list(found.values())


def _resized(shape: Shape, axis: int, size: Dim) -> Any:
    return *shape[:axis], size, *shape[axis + 1 :]


class Growth:
    """One extension in one routine."""

    def __init__(self, linker: Linker, extending: Extending) -> None:
        self.linker, self.extending = linker, extending
        self.capacity, self._register = linker.assembler.new_symbol()
        self.whole: StorageView | None = None  # unless Python has to compute it

    def head(self, dense: StorageView) -> StorageView:
        """The input as it lies."""
        dense.storage.size, view = self._laid_out(dense.view.shape)
        self._head = dense._replace(view=view)
        return self._head

    def append(self, tails: Sequence[StorageView]) -> StorageView:
        linker, assembler, head = self.linker, self.linker.assembler, self._head
        shape, axis = self.extending.concat.output.shape, self.extending.axis
        size, view = self._laid_out(shape)
        self.whole = whole = StorageView(linker.new_scratch(head.storage.dtype, size), view)
        linker.limit((size,))
        too_short = Failure(("the memory of a carried input is too short for ", shape))
        assembler.require_zero(self.capacity * at_least(self.capacity, shape[axis]), too_short)
        start: Dim = head.view.shape[axis]
        with assembler.only_if(self._register):
            assembler.move(head.storage.pointer, whole.storage.pointer)
        with assembler.only_if(self._register, holds=False):
            linker.reserve(whole.storage, size)
            linker.write(head, whole.sliced(axis, 0, start))
        describe_flat(assembler, whole.storage)
        for tail in tails:
            length = tail.view.shape[axis]
            linker.write(tail, whole.sliced(axis, start, length))
            start += length
        return whole

    def record(self, plan: Plan) -> Extension:
        head, whole, _ = self.extending
        outputs = [name for _, name in plan.outputs]
        return Extension(
            plan.inputs.index(head), outputs.index(whole), self.extending.axis, self._register
        )

    def _laid_out(self, shape: Any) -> tuple[Dim, Strided]:
        """The elements of its memory, and its view of them."""
        axis = self.extending.axis
        held = _resized(shape, axis, call("max", self.capacity, shape[axis]))
        return product(held), Strided.dense(held)._replace(shape=shape)
