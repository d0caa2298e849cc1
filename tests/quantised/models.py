"""Small quantised models, written op by op."""

import ml_dtypes
import numpy as np
import onnx
from onnx import helper, numpy_helper

from eqsat_fusion.frontends.onnx.protos import ORT_DOMAIN

DTYPES = {"int4": ml_dtypes.int4, "uint4": ml_dtypes.uint4}


class Model:
    """Arrays among a node's operands become initializers, and `feed` has a value for each input."""

    def __init__(self, opset=21, seed=0):
        self.opset, self.random = opset, np.random.default_rng(seed)
        self.nodes, self.weights, self.feed = [], [], {}

    def levels(self, dtype, *shape):
        limits = ml_dtypes.iinfo(DTYPES.get(dtype, dtype))
        return self.random.integers(limits.min, limits.max + 1, shape).astype(limits.dtype)

    def scales(self, *shape, size=0.02):
        return np.asarray(self.random.uniform(size / 2, size, shape), "float32")

    def reals(self, *shape):
        return self.random.standard_normal(shape, "float32")

    def input(self, value):
        self.feed[name := f"x{len(self.feed)}"] = value
        return name

    def __call__(self, op, *operands, outputs=1, **attrs):
        names = [x if isinstance(x, str) else self._weight(x) for x in operands]
        domain, _, op = op.rpartition(".")
        name = f"n{len(self.nodes)}"
        results = [f"{name}_{at}" for at in range(outputs)]
        domain = ORT_DOMAIN if domain else ""
        self.nodes.append(helper.make_node(op, names, results, name, domain=domain, **attrs))
        return results[0] if outputs == 1 else results

    def _weight(self, value):
        self.weights.append(numpy_helper.from_array(np.asarray(value), f"w{len(self.weights)}"))
        return self.weights[-1].name

    def requantised(self, x, scale, zero):
        """x after a QuantizeLinear and a DequantizeLinear."""
        parameters = self._weight(np.float32(scale)), self._weight(zero)
        return self("DequantizeLinear", self("QuantizeLinear", x, *parameters), *parameters)

    def conv(self, x, x_scale, channels, window=1, **attrs):
        """As a static quantiser writes one: int8 filters by channel, and an int32 bias."""
        scales = self.scales(channels[1], size=0.02 / window / channels[0] ** 0.5)
        levels = self.levels("int8", channels[1], channels[0], window, window)
        w = self("DequantizeLinear", levels, scales, np.zeros(channels[1], "int8"), axis=0)
        steps = self.random.integers(-999, 999, channels[1], "int32")
        b = self("DequantizeLinear", steps, scales * np.float32(x_scale), axis=0)
        return self("Conv", x, w, b, pads=[window // 2] * 4, **attrs)

    def proto(self, *outputs):
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in self.feed.items()
        ]
        results = [onnx.ValueInfoProto(name=name) for name in outputs]
        graph = helper.make_graph(self.nodes, "g", inputs, results, self.weights)
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid(ORT_DOMAIN, 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def residual_block(m):
    """A stem, a pool, an inverted bottleneck with its shortcut, and a classifier."""
    x = m.requantised(m.input(m.reals(1, 3, 16, 16)), 0.03, np.uint8(128))
    x = m.requantised(m.conv(x, 0.03, (3, 8), 3), 0.02, np.uint8(0))
    x = m("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    x = m.requantised(x, 0.02, np.uint8(0))
    y = m.requantised(m.conv(x, 0.02, (8, 24)), 0.02, np.uint8(0))
    y = m.requantised(m.conv(y, 0.02, (1, 24), 3, group=24), 0.02, np.uint8(5))
    y = m.requantised(m.conv(y, 0.02, (24, 8)), 0.04, np.uint8(120))
    x = m.requantised(m("Add", x, y), 0.05, np.uint8(100))
    x = m.requantised(m("Flatten", m("GlobalAveragePool", x)), 0.05, np.uint8(100))
    w = m("DequantizeLinear", m.levels("int8", 5, 8), m.scales(5), axis=0)
    return m("Gemm", x, w, m.reals(5), transB=1)
