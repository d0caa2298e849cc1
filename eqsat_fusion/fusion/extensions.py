"""Outputs that extend an input, as a decoder's cache does, and so can share its memory.

The input is the *head* of the output: it lies at the start of the output's storage, with the
output's strides, and only the rest, the *tail*, is stored. A kernel's graph keeps the whole Concat,
so that it runs as it is on any target. The names of its inputs and outputs say what is shared.
"""

import json
from collections.abc import Callable

from eqsat_fusion.egraph.snapshot import ENode, Snapshot
from eqsat_fusion.ir.graph import Graph, Node
from eqsat_fusion.ir.tensor import Tensor

EXTENSION_PREFIX = "extension:"  # of a kernel's outputs whose heads are in place
_HEAD_PREFIX = "head of "  # of a kernel's inputs, followed by the sizes of the extension


def find_extensions(snapshot: Snapshot, has_kernel: Callable[[ENode], bool]) -> dict[int, ENode]:
    """By the class of each head, the Concat that extends it. An input has at most one."""
    found: dict[int, ENode] = {}
    for _, tensor in snapshot.graph.outputs:
        # The earliest form of a class is one that can be computed without the others.
        for node in snapshot.classes[snapshot.class_of[tensor]].nodes[:1]:
            # By name: no other op is known to leave an operand where it lies.
            is_concat = node.op == "Concat" and len(node.children) > 1 and has_kernel(node)
            if is_concat and snapshot.classes[node.children[0]].input is not None:
                found.setdefault(node.children[0], node)
    return found


def head_prefix(extension_sizes: tuple[int, ...]) -> str:
    return f"{_HEAD_PREFIX}{list(extension_sizes)}:"


def storage_sizes(kernel_input: Tensor) -> tuple[int, ...]:
    """Those of its extension if it is a head, and otherwise its own."""
    if not kernel_input.name.startswith(_HEAD_PREFIX):
        return kernel_input.type.sizes
    return tuple(json.loads(kernel_input.name.removeprefix(_HEAD_PREFIX).partition(":")[0]))


def extending(kernel: Graph, output: int) -> Node | None:
    """The Concat of a head and a tail that gives this output, if only the tail is stored."""
    name, tensor = kernel.outputs[output]
    return tensor.producer if name.startswith(EXTENSION_PREFIX) else None
