"""What a graph from Dynamo takes and gives, and that graph as a module that can be exported."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch.export import Dim, ExportedProgram

from eqsat_fusion.frontends.torch.aliases import Aliases, storage_id, symbol_of
from eqsat_fusion.frontends.torch.exporter import Translation, captured, translated


class Traced:
    """Made while Dynamo compiles, since it drops its notes on the graph afterwards.

    Arguments go by position. Dynamo passes weights, symbolic sizes and numbers among them.
    """

    def __init__(self, module: torch.fx.GraphModule) -> None:
        self.module = module
        nodes = module.graph.find_nodes(op="placeholder")
        self.names = [node.name for node in nodes]
        given = [node.meta.get("example_value") for node in nodes]
        results = module.graph.output_node().args[0]
        returned = [getattr(node, "meta", {}).get("example_value") for node in results]
        self.refusal = _refusal(module, given, returned)
        self.tensors: list[int] = []
        self.weights: list[int] = []  # those of the tensors that are parameters or buffers
        self.numbers: list[int] = []  # which a program is made for
        self.sizes: dict[int, tuple[int, int]] = {}  # each as a tensor and its axis
        self.open_axes: dict[int, list[int]] = {}
        places: dict[Any, tuple[int, int]] = {}
        for at, (node, x) in enumerate(zip(nodes, given, strict=True)):
            if not isinstance(x, torch.Tensor):
                continue
            if not x.ndim and node.users and all(user.target == "item" for user in node.users):
                self.numbers.append(at)
                continue
            self.tensors.append(at)
            self.open_axes[at] = [axis for axis in range(x.ndim) if symbol_of(x.shape[axis])]
            places |= {symbol_of(x.shape[axis]): (at, axis) for axis in self.open_axes[at]}
            is_buffer = node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
            if (is_buffer or isinstance(x, torch.nn.Parameter)) and not self.open_axes[at]:
                self.weights.append(at)
        for at, (node, x) in enumerate(zip(nodes, given, strict=True)):
            if symbol_of(x) in places:
                self.sizes[at] = places[symbol_of(x)]
            elif node.users and not isinstance(x, torch.Tensor):
                self.numbers.append(at)
        # Of each result: its axes from the outermost in memory, or None for a whole number.
        self.layouts = [] if self.refusal else list(map(_layout, returned))
        passed = {symbol_of(x): (at, None) for at, x in enumerate(given) if symbol_of(x)}
        self.aliases = Aliases([] if self.refusal else returned, passed | places)
        if not self.aliases.can_restore:
            self.refusal = "it returns views of one tensor, in two dtypes or placed by data"

    def numbers_in(self, args: Sequence[Any]) -> list[str]:
        """As text, in which NaN equals itself and -0.0 differs from 0.0."""
        return [repr(np.asarray(args[at]).item()) for at in self.numbers]

    def export(self, args: Sequence[Any], inputs: Collection[int]) -> Translation:
        """With all but the tensors at `inputs` held at their values in `args`."""
        shapes = tuple(dict.fromkeys(self.open_axes[at], Dim.AUTO) or None for at in inputs)
        examples = tuple(args[at].contiguous() for at in inputs)
        module = _Frozen(self, args, list(inputs))
        return translated(captured(module, examples, (shapes,) if any(shapes) else None))


def _refusal(module: torch.fx.GraphModule, given: list[Any], returned: list[Any]) -> str:
    """Why only PyTorch can run the graph; empty if nothing shows so yet."""
    tensors = [x for x in (*given, *returned) if isinstance(x, torch.Tensor)]
    results = [x for x in returned if isinstance(x, torch.Tensor)]
    modes = module.graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled)
    if any(x.requires_grad for x in results):
        return "it needs gradients; call it under torch.no_grad() or torch.inference_mode()"
    if modes and modes[-1].args[0] != modes[0].args[0] ^ True:
        return "it switches gradients on or off for the code after it"
    if torch.is_autocast_enabled("cpu"):
        return "autocast is on; convert the module with .to(dtype) instead"
    for x in tensors:
        is_plain = type(x) is torch._subclasses.FakeTensor and x.layout is torch.strided
        if x.device.type != "cpu" or not is_plain or x.is_complex() or x.is_nested:
            return "it has a tensor that is not a dense, real one on the CPU"
    if not results or not all(isinstance(x, torch.Tensor | torch.SymInt) for x in returned):
        return "it returns no tensor, or something besides tensors and sizes"
    inputs = {storage_id(x) for x in given if isinstance(x, torch.Tensor)}
    if not inputs.isdisjoint(map(storage_id, results)):
        return "it returns a view of an input"
    return ""


def _layout(x: Any) -> list[int] | None:
    if not isinstance(x, torch.Tensor):
        return None
    strides = [(s.node.hint or 0) if isinstance(s, torch.SymInt) else s for s in x.stride()]
    return sorted(range(x.ndim), key=lambda axis: -strides[axis])


class _Frozen(torch.nn.Module):
    def __init__(self, traced: Traced, args: Sequence[Any], inputs: list[int]) -> None:
        super().__init__()
        self.traced, self.inputs, self.args = traced, inputs, list(args)
        for at in traced.tensors:
            self.args[at] = None
            if at not in inputs:
                self.register_buffer(traced.names[at], args[at].detach())
        for at in traced.numbers:
            if isinstance(args[at], torch.Tensor):  # the graph calls its item()
                self.args[at] = np.asarray(args[at])

    def forward(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        args, given = list(self.args), dict(zip(self.inputs, tensors, strict=True))
        for at in self.traced.tensors:
            args[at] = given[at] if at in given else self.get_buffer(self.traced.names[at])
        for at, (tensor, axis) in self.traced.sizes.items():
            args[at] = args[tensor].shape[axis]
        return [
            y if isinstance(y, torch.Tensor) else torch.scalar_tensor(y, dtype=torch.int64)
            for y in self.traced.module.forward(*args)
        ]


def size_test(program: ExportedProgram) -> Callable[[Sequence[Sequence[int]]], bool]:
    """Whether the program holds for some input shapes. An export may assume more than Dynamo."""
    names = program.graph_signature.user_inputs
    dims = [d for n in program.graph.nodes if n.name in names for d in n.meta["val"].shape]
    found = [dim.node.shape_env for dim in dims if isinstance(dim, torch.SymInt)]
    guards = [guard.expr for environment in found[:1] for guard in environment.guards]
    wanted = [symbol_of(dim) or int(dim) for dim in dims]
    ranges = dict(program.range_constraints)

    def holds(shapes: Sequence[Sequence[int]]) -> bool:
        pairs = list(zip(wanted, (size for shape in shapes for size in shape), strict=True))
        sizes = {dim: size for dim, size in pairs if getattr(dim, "is_Symbol", False)}
        return (
            all((dim if isinstance(dim, int) else dim.subs(sizes)) == size for dim, size in pairs)
            and all(sizes[dim] in ranges[dim] for dim in sizes.keys() & ranges.keys())
            and not any(guard.subs(sizes) == False for guard in guards)  # noqa: E712 (sympy's)
        )

    return holds
