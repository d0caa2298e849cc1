"""Faults that an optimizer could make. Each function gives every place for its kind of fault.

A place is a function that damages the model there, in place.
"""

from functools import partial

import numpy as np
from onnx import helper, numpy_helper

from eqsat_fusion.frontends.onnx.load import load_graph
from eqsat_fusion.ir.types import FLOATS

BIAS_SLOTS = {"Add": (0, 1), "Conv": (2,), "Gemm": (2,), "LayerNormalization": (2,), "LSTM": (3,)}
PRODUCTS = ("Conv", "Gemm", "MatMul", "MatMulNBits", "LSTM")
SCALE = 1.05


def _stored(model):
    """The initializers by name, and by that of their dequantised values."""
    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    nodes = (n for n in model.graph.node if n.op_type == "DequantizeLinear")
    return stored | {n.output[0]: stored[n.input[0]] for n in nodes if n.input[0] in stored}


def _change(tensor, function):
    values = np.ascontiguousarray(function(numpy_helper.to_array(tensor)))
    tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))


def dropped_bias(model):
    stored, places = _stored(model), []
    for node in model.graph.node:
        for slot in BIAS_SLOTS.get(node.op_type, ()):
            tensor = stored.get(node.input[slot]) if slot < len(node.input) else None
            is_vector = tensor is not None and 4 < max(tensor.dims or [0]) == np.prod(tensor.dims)
            if is_vector and numpy_helper.to_array(tensor).any():
                places.append(partial(_change, tensor, np.zeros_like))
    return places


def wrong_scale(model):
    def scale(place, dtype):
        node = model.graph.node[place]
        name, node.output[0] = node.output[0], "unscaled"
        model.graph.initializer.append(numpy_helper.from_array(np.array(SCALE, dtype), "wrong"))
        model.graph.node.insert(place + 1, helper.make_node("Mul", ["unscaled", "wrong"], [name]))

    tensors = load_graph(model).tensors
    sums = {node.output[0] for node in model.graph.node if node.op_type == "MatMulInteger"}
    return [
        partial(scale, place, tensors[node.output[0]].dtype)
        for place, node in enumerate(model.graph.node)
        if (node.op_type in PRODUCTS or (node.op_type == "Cast" and node.input[0] in sums))
        and node.output[0] in tensors
        and tensors[node.output[0]].dtype in FLOATS
    ]


def wrong_axis(model):
    """A Softmax over the axis before its last, or a Conv whose window is transposed."""

    def turn(node):
        del node.attribute[:]
        node.attribute.append(helper.make_attribute("axis", -2))

    stored, places = _stored(model), []
    for node in model.graph.node:
        weight = stored.get(node.input[1]) if node.op_type == "Conv" else None
        if node.op_type == "Softmax":
            places.append(partial(turn, node))
        elif weight is not None and len(weight.dims) == 4 and weight.dims[2] == weight.dims[3] > 1:
            places.append(partial(_change, weight, lambda values: values.swapaxes(2, 3)))
    return places


FAULTS = (dropped_bias, wrong_scale, wrong_axis)
