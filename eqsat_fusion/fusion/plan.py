"""The chosen kernels in launch order. A plan holds no addresses."""

from __future__ import annotations

import enum
import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from eqsat_fusion.ir.constants import Constant
from eqsat_fusion.ir.dims import Dim, Shape, nominal, product
from eqsat_fusion.ir.graph import Graph, Node
from eqsat_fusion.ir.ops import Kind
from eqsat_fusion.ir.passes.primitives import primitives
from eqsat_fusion.ir.types import TensorType


@dataclass(frozen=True)
class Cost:
    launches: int = 0
    dram_bytes: int = 0
    cycles: int = 0
    energy_pj: int = 0

    def __add__(self, other: Cost) -> Cost:
        return Cost(
            self.launches + other.launches,
            self.dram_bytes + other.dram_bytes,
            self.cycles + other.cycles,
            self.energy_pj + other.energy_pj,
        )

    def __mul__(self, times: int) -> Cost:
        return Cost(*(value * times for value in vars(self).values()))


class Role(enum.Enum):
    TILED = "tiled"  # a launch on the target
    ALIAS = "alias"  # a Reshape: the same storage under another shape, for free
    HOST = "host"  # one op that runs outside: foreign, empty, or of a size that depends on data


def host_reason(node: Node | None) -> str:
    """Why an op has the role HOST."""
    if node is None or node.foreign is None:
        return "a tensor is empty, has a size that depends on data, or is of an unusual type"
    return node.foreign.reason or "it runs its bodies, which are optimized on their own"


@dataclass(frozen=True, eq=False)
class Kernel:
    """Ops that share a launch. `inputs` are loaded and `outputs` stored; the rest stay on chip."""

    ops: tuple[str, ...]
    origins: tuple[str, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    cost: Cost
    role: Role = field(repr=False)
    # If tiled: the ops, with `inputs` and `outputs` by position. Weights are inputs too; only
    # one-element constants are written in. Equal kernels share one graph object. Its last node
    # gives its last output; any other output is an inner value that is stored as well.
    graph: Graph | None = field(default=None, repr=False)
    # The products that take a fast algorithm: their places in that graph, and the target's method.
    shortcuts: tuple[tuple[int, Any], ...] = field(default=(), repr=False)
    node: Node | None = field(default=None, repr=False)  # if on the host
    bodies: tuple[Plan, ...] = field(default=(), repr=False)  # of that node
    # Of `inputs` and `outputs`; None where not even the rank is known.
    input_shapes: tuple[Shape | None, ...] = field(default=(), repr=False)
    output_shapes: tuple[Shape | None, ...] = field(default=(), repr=False)

    @property
    def macs(self) -> int:
        """The multiply-adds of its matrix products and convolutions."""
        return nominal(macs_in(self.graph), self.graph.nominal_sizes) if self.graph else 0

    @property
    def trips(self) -> tuple[int, ...]:
        """How often each body is taken to run."""
        return self.node.foreign.trips() if self.bodies and self.node and self.node.foreign else ()

    @property
    def own_cost(self) -> Cost:
        """Without its bodies."""
        inside = (body.cost * -n for body, n in zip(self.bodies, self.trips, strict=True))
        return sum(inside, self.cost)

    def with_bodies(self, bodies: Iterable[Plan]) -> Kernel:
        """The step with these bodies in place of its own, and with their cost."""
        step = replace(self, bodies=tuple(bodies))
        inside = (body.cost * n for body, n in zip(step.bodies, step.trips, strict=True))
        return replace(step, cost=sum(inside, self.own_cost))


@functools.lru_cache(1)  # a cost function asks again for each schedule of a kernel
def macs_in(graph: Graph) -> Dim:
    nodes = (node for node in primitives(graph).nodes if node.spec.kind is Kind.CONTRACTION)
    return sum(product(node.output.shape) * node.taps for node in nodes)


@dataclass(frozen=True, eq=False)
class Plan:
    """Tensors go by name. Each is an input, a constant, or the output of one earlier step.

    Each symbol in a kernel is an axis of an input, of an earlier host step's output, or is known in
    the enclosing plan.
    """

    types: dict[str, TensorType]
    inputs: tuple[str, ...]
    defaults: dict[str, Constant]
    constants: dict[str, Constant]
    steps: tuple[Kernel, ...]
    outputs: tuple[tuple[str, str], ...]  # (the output's name, the tensor that holds it)
    # At which symbolic kernels were priced. Any other symbol was taken as `NOMINAL_SIZE`.
    nominal_sizes: dict[str, int] = field(default_factory=dict, kw_only=True)
    # By input, the output that was priced as extending it in place. To copy is as right.
    extensions: dict[str, str] = field(default_factory=dict, kw_only=True)

    @property
    def cost(self) -> Cost:
        return sum((step.cost for step in self.steps), Cost())

    def kernels(self) -> Iterator[Kernel]:
        """The steps that do work; the kernels of a body follow the node that runs it."""
        for step in self.steps:
            if step.role is not Role.ALIAS:
                yield step
            for body in step.bodies:
                yield from body.kernels()
