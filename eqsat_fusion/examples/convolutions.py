"""Blocks of convolutional networks."""

from eqsat_fusion import ops
from eqsat_fusion.examples.builder import Builder
from eqsat_fusion.ir.tensor import Tensor


def _conv(g: Builder, name: str, x: Tensor, channels: int, size: int, groups: int = 1) -> Tensor:
    weight = g.random_weight(f"{name}_weight", channels, x.type.sizes[1] // groups, size, size)
    bias = g.bias(f"{name}_bias", channels)
    return ops.conv(x, weight, bias, padding=size // 2, groups=groups).named(name)


def conv_relu(g: Builder) -> None:
    g.output("y", ops.relu(_conv(g, "conv", g.input("x", (1, 32, 28, 28)), 64, 3)))


def conv_add_relu(g: Builder) -> None:
    x, shortcut = g.input("x", (1, 32, 28, 28)), g.input("shortcut", (1, 64, 28, 28))
    g.output("y", ops.relu(_conv(g, "conv", x, 64, 3) + shortcut))


def conv_transpose_relu(g: Builder) -> None:
    x, weight = g.input("x", (1, 32, 14, 14)), g.random_weight("weight", 32, 32, 4, 4)
    g.output("y", ops.relu(ops.conv_transpose(x, weight, stride=2, padding=1).named("up")))


def norm_relu_conv(g: Builder) -> None:
    """A pre-activation block: BatchNorm with stored statistics, Relu, Add and Conv."""
    x, shortcut = (g.input(name, (1, 64, 28, 28)) for name in ("x", "shortcut"))
    statistics = g.bias("mean", 64), g.scale("variance", 64)
    normed = ops.batch_norm(x, g.scale("scale", 64), g.bias("bias", 64), *statistics)
    g.output("y", _conv(g, "conv", (ops.relu(normed) + shortcut).named("h"), 64, 1))


def conv_batch_norm_conv(g: Builder) -> None:
    """The batch's own statistics are gathered by the first Conv, and applied by the second."""
    first = _conv(g, "first", g.input("x", (8, 32, 28, 28)), 64, 1)
    normed = ops.batch_norm(first, g.scale("scale", 64), g.bias("bias", 64))
    g.output("y", _conv(g, "second", ops.relu(normed).named("h"), 32, 1))


def pointwise_depthwise(g: Builder) -> None:
    """The first half of a MobileNet block."""
    h = ops.clip(_conv(g, "expand", g.input("x", (1, 32, 28, 28)), 192, 1), 0, 6).named("h")
    g.output("y", ops.clip(_conv(g, "depthwise", h, 192, 3, groups=192), 0, 6))


def conv_pointwise(g: Builder) -> None:
    """The second half of a ResNet bottleneck."""
    h = ops.relu(_conv(g, "spatial", g.input("x", (1, 64, 28, 28)), 64, 3)).named("h")
    g.output("y", ops.relu(_conv(g, "pointwise", h, 128, 1)))


EXAMPLES = (
    *(conv_relu, conv_add_relu, conv_transpose_relu, norm_relu_conv, conv_batch_norm_conv),
    *(pointwise_depthwise, conv_pointwise),
)
