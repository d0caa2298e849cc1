"""Appends ONNX nodes to one graph, and computes the symbolic sizes that they need."""

from __future__ import annotations

import functools
from collections import ChainMap
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import AttributeProto, NodeProto, helper

from eqsat_fusion.errors import Error
from eqsat_fusion.frontends.onnx import protos
from eqsat_fusion.ir.constants import Constant
from eqsat_fusion.ir.dims import Dim, Factor, Shape, Symbolic, as_call, is_nonnegative
from eqsat_fusion.ir.tensor import Tensor
from eqsat_fusion.ir.types import INT64
from eqsat_fusion.targets.onnx.write.opsets import BECAME_INPUTS, Target
from eqsat_fusion.targets.onnx.write.pool import Names, Pool


class Emitter:
    """One graph of a model. A body's emitter sees what its `outer` one has written so far."""

    def __init__(self, target: Target, names: Names, outer: Emitter | None = None) -> None:
        self.target = target
        self.opset = target.opset
        self.names = names
        self.pool: Pool = outer.pool if outer else Pool(names)
        self.nodes: list[NodeProto] = []
        self.stem = "value"  # of the names that are made up
        self.has_transposed = False
        self._written: dict[Tensor, str] = {}
        # Where a size or a whole shape can be measured, and the results that are at hand.
        self._axes: ChainMap[Dim, tuple[str, int]] = (
            outer._axes.new_child() if outer else ChainMap()
        )
        self._shaped: ChainMap[Shape, str] = outer._shaped.new_child() if outer else ChainMap()
        self._shared: ChainMap[Any, str] = outer._shared.new_child() if outer else ChainMap()

    def name(self, value: Tensor | str | None) -> str:
        if not isinstance(value, Tensor):
            return value or ""
        if value.constant is None:
            return self._written[value]
        return self.pool.name(value.constant, value.name)

    def bind(self, tensor: Tensor, name: str) -> None:
        self._written[tensor] = name
        # A constant spread to a shape is not worth making just to be measured.
        node = tensor.producer
        is_filled = (
            node is not None
            and node.foreign is None
            and node.op == "Expand"
            and node.inputs[0].constant
        )
        if tensor.type.known_shape and not tensor.type.is_static and not is_filled:
            axes = [a for a, dim in enumerate(tensor.shape) if not self._is_better_computed(dim)]
            if len(axes) == tensor.ndim:
                self._shaped.setdefault(tensor.shape, name)
            for axis in axes:
                self._axes.setdefault(tensor.shape[axis], (name, axis))

    def _is_better_computed(self, dim: Dim) -> bool:
        """Two sizes first meet where a mask is added, and a Shape there would stop a fusion."""
        call = as_call(dim)
        if call is None or call.function != "broadcast":
            return False
        return all(x in self._axes or self._is_better_computed(x) for x in (call.left, call.right))

    def constant(self, value: Any, dtype: Any = INT64) -> str:
        array = np.array(value, dtype)
        stem = "_".join([array.dtype.name, *map(str, array.flat[:6])])
        return self.pool.name(Constant.of(array), stem)

    def emit(self, op: str, *inputs: Tensor | str | None, domain: str = "", **attrs: Any) -> str:
        """Append a node with one output. Attributes that this opset takes as inputs become so."""
        operands = [self.name(value) for value in inputs]
        attrs = {key: value for key, value in attrs.items() if value is not None}
        since, moved = BECAME_INPUTS.get(op, (0, ()))
        if not domain and self.opset >= since and attrs.keys() & moved:
            assert isinstance(inputs[0], Tensor) or op not in ("Clip", "Pad")
            for key in moved:
                value = attrs.pop(key, None)
                if value is not None and key in ("min", "max", "value"):
                    operands.append(self.constant(value, getattr(inputs[0], "dtype", None)))
                else:
                    operands.append("" if value is None else self.constant(np.ravel(value)))
        while operands and not operands[-1]:
            operands.pop()
        node = NodeProto(op_type=op, input=operands, output=[self.names.fresh(f"{self.stem}/{op}")])
        if domain:
            node.domain = domain
        elif protos.schema_of(op, self.opset) is None:
            raise Error(f"that opset has no {op}")
        kinds = {} if domain else protos.attribute_kinds(op, self.opset)[0]
        for key, value in attrs.items():
            if not domain and key not in kinds:
                raise Error(f"{op} has no attribute {key} in that opset")
            value = float(value) if kinds.get(key) == AttributeProto.FLOAT else value
            node.attribute.append(helper.make_attribute(key, value, attr_type=kinds.get(key)))  # type: ignore[arg-type]
        self.nodes.append(node)
        self.has_transposed |= op == "Transpose"
        return node.output[0]

    def shape(self, dims: Sequence[Dim]) -> str:
        """A vector of these sizes, computed when the model runs if any is symbolic."""
        if Symbolic not in map(type, dims):
            return self.constant(dims)
        if tuple(dims) in self._shaped:
            return self.once("Shape", self._shaped[tuple(dims)])
        parts = [self._size(dim) for dim in dims]
        return parts[0] if len(parts) == 1 else self.once("Concat", *parts, axis=0)

    def once(self, op: str, *inputs: str, **attrs: Any) -> str:
        """`emit`, unless the same node has been written."""
        key = (op, inputs, *attrs.items())
        if key not in self._shared:
            self._shared[key] = self.emit(op, *inputs, **attrs)
        return self._shared[key]

    def _size(self, dim: Dim) -> str:
        if not isinstance(dim, Symbolic):
            return self.constant([dim])
        if dim in self._axes:
            name, axis = self._axes[dim]
            if self.opset >= 15:
                return self.once("Shape", name, start=axis, end=axis + 1)
            return self.once("Gather", self.once("Shape", name), self.constant([axis]))
        summands = []
        for factors, coefficient in dim.terms:
            parts = [self._factor(factor) for factor in factors]
            parts += [self._size(coefficient)] if coefficient != 1 or not parts else []
            summands.append(functools.reduce(functools.partial(self.once, "Mul"), parts))
        return functools.reduce(functools.partial(self.once, "Add"), summands)

    def _factor(self, factor: Factor) -> str:
        alone = Symbolic((((factor,), 1),))
        if alone in self._axes:
            return self._size(alone)
        if isinstance(factor, str):
            raise Error(f"no tensor before it has an axis of the size {factor}")
        a, b, once = self._size(factor.left), self._size(factor.right), self.once
        if factor.function == "broadcast":
            return once("Where", once("Equal", a, self._size(1)), b, a)
        if factor.function != "floordiv":  # Min and Max take integers only from opset 12
            total, gap = once("Add", a, b), once("Abs", once("Sub", a, b))
            twice = once("Add" if factor.function == "max" else "Sub", total, gap)
            return once("Div", twice, self._size(2))
        if not is_nonnegative(factor.left):  # Div truncates toward zero
            a = once("Sub", a, once("Mod", a, b))
        return once("Div", a, b)
