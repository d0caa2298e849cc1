"""All that the choice of kernels asks of a machine."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from eqsat_fusion.errors import Error
from eqsat_fusion.fusion.plan import Cost
from eqsat_fusion.ir.graph import Graph
from eqsat_fusion.ir.tensor import Tensor
from eqsat_fusion.ir.types import Attrs, TensorType, packed_bytes

WEIGHT_PREFIX = "weight:"  # of the inputs of a kernel's graph that are constants of the model
ONLINE, MASKED_BLOCKS = "online-softmax", "masked-blocks"  # algorithms, as rules name them


def is_weight(kernel_input: Tensor) -> bool:
    return kernel_input.name.startswith(WEIGHT_PREFIX)


class Shortcut(NamedTuple):
    """A fast algorithm for one product, as its target describes it, and what it saves."""

    method: Hashable
    saving: Cost


class Unschedulable(Exception):
    """The target cannot run these ops as one kernel."""

    def obstacle(self, kernel: str) -> str:
        """The sentence that says why a tensor does not join `kernel`."""
        return f"It cannot share a loop nest with {kernel}: {self}."

    def error(self, node: str) -> Error:
        """For the user, if not even one node runs alone."""
        return Error(f"no kernel can compute {node}: {self}")


class Target(ABC):
    tells_weights_apart = False  # if not, kernels that differ only in that share a graph
    takes_symbols = False  # if not, an op on tensors of symbolic sizes runs on the host
    has_online_softmax = False  # if so, kernels hold OnlineSoftmax wherever a rule allows it
    extends_in_place = False  # if not, an output that extends an input is a copy (extensions.py)

    def __init__(self, launch_cycles: int, latency_cycles: int) -> None:
        self.launch = Cost(1, 0, launch_cycles)
        self.latency = Cost(cycles=latency_cycles)  # before a transfer's first byte
        # By a kernel's signature, so that equal kernels share a graph and are priced once.
        self.priced: dict[Hashable, tuple[Graph, Sequence[Cost]] | Unschedulable] = {}

    def has_kernel(self, op: str, attrs: Attrs, types: Sequence[TensorType]) -> bool:
        """Whether it runs an op of the table. The types are the output's, then the inputs'."""
        return all(each.is_static for each in types)

    def stored_bytes(self, elements: int, dtype: np.dtype, is_weight: bool) -> int:
        return packed_bytes(elements, dtype)

    def shortcut(
        self, algorithm: str, op: str, attrs: Attrs, types: Sequence[TensorType]
    ) -> Shortcut | None:
        """For a product of these operands with constant weights, if the algorithm pays."""
        return None

    def algorithms(self, kernel: Graph, cost: Cost) -> Sequence[str]:
        """Which of ONLINE and MASKED_BLOCKS the kernel's schedule of that price takes."""
        return ()

    @abstractmethod
    def transfer(self, size: int) -> Cost:
        """Loading or storing so many bytes."""

    @abstractmethod
    def prices(self, kernel: Graph, tradeoffs: bool) -> Sequence[Cost]:
        """The cost of a kernel's fastest schedule, or else Unschedulable is raised.

        With `tradeoffs`, slower schedules follow that take fewer bytes or less energy.
        """
