"""Builds an ONNX model node by node, with types from ONNX's own inference."""

from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper, numpy_helper


@dataclass(frozen=True, eq=False)
class Value:
    name: str
    shape: tuple
    dtype: np.dtype
    # Whether every implementation gets the same bits, so that a step function may read it.
    is_exact: bool = True

    @property
    def rank(self):
        return len(self.shape)

    def info(self):
        code = helper.np_dtype_to_tensor_dtype(self.dtype)
        return helper.make_tensor_value_info(self.name, code, self.shape)


_EXACT_OPS = {
    "Abs", "Concat", "Expand", "Flatten", "Gather", "Identity", "Max", "MaxPool", "Min", "Neg",
    "Pad", "ReduceMax", "ReduceMin", "Relu", "Reshape", "Slice", "Split", "Squeeze", "Tile",
    "Transpose", "Unsqueeze", "Where",
}  # fmt: skip
_ONCE_ATTRIBUTES = {
    "Clip": (11, ("min", "max")),
    "Pad": (11, ("pads", "value")),
    "Slice": (10, ("starts", "ends", "axes", "steps")),
}


class Unsupported(Exception):
    """The draft's opset cannot say this."""


class Draft:
    def __init__(self, opset=17):
        self.opset = opset
        self.inputs, self.nodes, self.initializers = [], [], {}
        self._count = 0

    def fresh(self, stem):
        self._count += 1
        return f"{stem}{self._count}"

    def input(self, shape, dtype="float32"):
        self.inputs.append(Value(self.fresh("x"), tuple(shape), np.dtype(dtype)))
        return self.inputs[-1]

    def constant(self, value, dtype="int64"):
        array, name = np.array(value, dtype), self.fresh("c")
        self.initializers[name] = numpy_helper.from_array(array, name)
        return Value(name, array.shape, array.dtype)

    def op(self, op, *operands, outputs=1, **attrs):
        """Python numbers take the first value's dtype, lists are int64, and None is omitted."""
        since, keys = _ONCE_ATTRIBUTES.get(op, (0, ()))
        if self.opset < since:
            attrs |= {k: v for k, v in zip(keys, operands[1:], strict=False) if v is not None}
            attrs = {k: float(v) if isinstance(v, int) else v for k, v in attrs.items()}
            operands = operands[:1]
            if attrs.pop("steps", [1]) != [1]:
                raise Unsupported
        if not onnx.defs.has(op, self.opset):
            raise Unsupported
        dtype = next(x.dtype for x in operands[op == "Where" :] if isinstance(x, Value))
        values = [
            x
            if x is None or isinstance(x, Value)
            else self.constant(x, "int64" if isinstance(x, list) else dtype)
            for x in operands
        ]
        names = [self.fresh(op.lower()) for _ in range(outputs)]
        reads = ["" if x is None else x.name for x in values]
        node = helper.make_node(op, reads, names, self.fresh(op), **attrs)
        given = [x for x in values if x is not None]
        types = onnx.shape_inference.infer_node_outputs(
            onnx.defs.get_schema(op, self.opset),
            node,
            {x.name: x.info().type for x in given} | {"": onnx.TypeProto()},
            {name: self.initializers[name] for name in reads if name in self.initializers},
            opset_imports=[helper.make_opsetid("", self.opset)],
        )
        self.nodes.append(node)
        results = []
        for name in names:
            found = types[name].tensor_type
            dtype = helper.tensor_dtype_to_np_dtype(found.elem_type)
            is_exact = dtype.kind != "f" or (op in _EXACT_OPS and all(x.is_exact for x in given))
            shape = tuple(dim.dim_value for dim in found.shape.dim)
            results.append(Value(name, shape, dtype, is_exact))
        return results[0] if outputs == 1 else results

    def along(self, op, x, axes, **attrs):
        """An op whose axes are an attribute in older opsets and an input in newer ones."""
        if self.opset < (13 if op in ("ReduceSum", "Squeeze", "Unsqueeze") else 18):
            return self.op(op, x, axes=list(axes), **attrs)
        return self.op(op, x, list(axes), **attrs)

    def model(self, *outputs):
        inputs, results = [x.info() for x in self.inputs], [y.info() for y in outputs]
        graph = helper.make_graph(self.nodes, "draft", inputs, results, self.initializers.values())
        return helper.make_model(
            graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=10
        )
