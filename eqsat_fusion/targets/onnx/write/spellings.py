"""Writes each op of the table as ONNX nodes. A spelling gives the name of its result."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from onnx import numpy_helper

from eqsat_fusion.errors import Error
from eqsat_fusion.frontends.onnx.protos import (
    ALLOWZERO_OPSET,
    ORT_DOMAIN,
    attribute_kinds,
    attributes,
    onnx_dtype,
)
from eqsat_fusion.ir.constants import Constant
from eqsat_fusion.ir.dims import Dim, Symbolic, symbols
from eqsat_fusion.ir.evaluate import fold
from eqsat_fusion.ir.graph import Graph, Node
from eqsat_fusion.ir.ops.spec import rounding_once
from eqsat_fusion.ir.ops.views import end_count
from eqsat_fusion.ir.tensor import Tensor
from eqsat_fusion.ir.types import FLOAT32, Attrs
from eqsat_fusion.targets.onnx.write import expansions
from eqsat_fusion.targets.onnx.write.attention import write_attention, write_rotary
from eqsat_fusion.targets.onnx.write.emitter import Emitter
from eqsat_fusion.targets.onnx.write.expansions import EXPANSIONS
from eqsat_fusion.targets.onnx.write.opsets import (
    first_to_fill,
    has_exact_scales,
    holds,
    is_native,
    is_upsample,
    is_written_in_parts,
    trailing,
)
from eqsat_fusion.targets.onnx.write.quantised import granularity, laid_out

Spelling: TypeAlias = Callable[[Emitter, Node], str]
_TO_THE_END = 2**63 - 1
_SPELLINGS: dict[str, Spelling] = {}


def _spells(*ops: str) -> Callable[[Spelling], Spelling]:
    def register(spelling: Spelling) -> Spelling:
        _SPELLINGS.update(dict.fromkeys(ops, spelling))
        return spelling

    return register


def spell(out: Emitter, node: Node) -> str:
    if node.spec.decompose is not None:
        return _expanded(out, node, node.spec.decompose)
    if is_ort_op(node, out.target.dialect):
        return out.emit(
            "QuickGelu", *node.inputs, domain=ORT_DOMAIN, alpha=node.attrs["alpha"] * 1.0
        )
    if is_written_in_parts(node, out.target):
        return _expanded(out, node, EXPANSIONS[node.op])
    # The table's Dropout is given its mask, where ONNX's draws one.
    if node.op == "Dropout" or not is_native(node, out.opset):
        if node.op in EXPANSIONS:
            return _expanded(out, node, EXPANSIONS[node.op])
        dtypes = tuple(tensor.dtype for tensor in node.inputs)
        wide = tuple(map(expansions.wider, dtypes))
        wide = (dtypes[0], *wide[1:]) if node.op == "Where" else wide
        if not holds(node.op, dtypes, out.opset):
            if not holds(node.op, wide, out.opset) or node.op == "Cast":
                raise Error(f"that opset has no {node.op} of {', '.join(map(str, dtypes))}")
            return _expanded(out, node, expansions.in_wider_type(node.op))
    if node.op in _SPELLINGS:
        return _SPELLINGS[node.op](out, node)
    defaults = node.spec.defaults
    changed = {key: value for key, value in node.attrs.items() if value != defaults[key]}
    if "axes" in changed and "axis" in attribute_kinds(node.op, out.opset)[0]:
        if len(changed["axes"]) != 1:
            raise Error(f"ONNX's {node.op} takes one axis, not {list(changed['axes'])}")
        (changed["axis"],) = changed.pop("axes")
    elif changed.get("axes") == ():  # which ONNX takes for all axes
        return _expanded(out, node, expansions.over_a_new_axis(node.op))
    return out.emit(node.op, *node.inputs, **changed)


def is_ort_op(node: Node, dialect: str) -> bool:
    """Whether ONNX Runtime's own op stands in for one that it would run in pieces."""
    return dialect == "onnxruntime" and node.op == "Swish" and node.output.dtype == FLOAT32


def _expanded(out: Emitter, node: Node, expand: Callable[..., Tensor]) -> str:
    scratch, operands = Graph(), []
    for tensor in node.inputs:
        operands.append(scratch.add_input(tensor.name, tensor.type))
        operands[-1].constant = tensor.constant
        if tensor.constant is None:
            out.bind(operands[-1], out.name(tensor))
    result = expand(node.attrs, *operands)
    scratch.outputs = [("", result)]
    for step in scratch.live_nodes():
        constants = [tensor.constant for tensor in step.inputs if tensor.constant is not None]
        if len(constants) == len(step.inputs) and step.output.type.is_static:
            step.output.constant = fold(step.op, step.attrs, constants)
            step.output.name = f"{step.inputs[0].name}/{step.op}"
        else:
            out.bind(step.output, spell(out, step))
    return out.name(result)


@_spells("Attention", "RotaryEmbedding")
def _attention(out: Emitter, node: Node) -> str:
    write = write_attention if node.op == "Attention" else write_rotary
    return write(out, node) or _expanded(out, node, EXPANSIONS[node.op])


@_spells("Cast")
def _cast(out: Emitter, node: Node) -> str:
    return out.emit("Cast", *node.inputs, to=onnx_dtype(node.attrs["to"]))


@_spells("QuantizeLinear", "DequantizeLinear")
def _quantisation(out: Emitter, node: Node) -> str:
    shape, attrs = granularity(node)
    parameters = (
        _expanded(out, node, lambda _, *operands, at=at: laid_out(operands[at], shape))
        for at in range(1, len(node.inputs))
    )
    return out.emit(node.op, node.inputs[0], *parameters, **attrs)


@_spells("Max", "Min")
def _extreme(out: Emitter, node: Node) -> str:
    if not is_native(node, out.opset):
        raise Error(f"that opset's {node.op} does not broadcast")
    return out.emit(node.op, *node.inputs)


@_spells("Add", "Sub", "Mul", "Div")
def _arithmetic(out: Emitter, node: Node) -> str:
    """Folding may give a constant leading axes of size 1, which runtimes handle badly."""
    rank, operands = node.output.ndim, list[Tensor | str](node.inputs)
    for at, (x, other) in enumerate((node.inputs, node.inputs[::-1])):
        if x.constant is not None or other.constant is None or other.constant.recipe is None:
            continue
        if x.ndim < rank and other.type.size == 1:  # OpenVINO may take it for a scalar
            operands[at] = out.emit("Unsqueeze", x, axes=list(range(rank - x.ndim)))
        is_bias = node.op == "Add" and x.producer is not None and x.producer.op == "MatMul"
        # ONNX Runtime's quantised products take a bias only as a vector.
        if is_bias and x.ndim == other.ndim == 2 and other.shape[0] == 1:
            operands[1 - at] = out.pool.name(Constant.of(other.constant.value()[0]), other.name)
    return out.emit(node.op, *operands)


@_spells("MatMul")
def _matmul(out: Emitter, node: Node) -> str:
    """ONNX Runtime moves a Transpose into the MatMul after it, wrongly if that takes a vector."""
    a, b = node.inputs
    if not out.has_transposed or (a.ndim == 1) == (b.ndim == 1):
        return out.emit(node.op, a, b)

    def expand(attrs: Attrs, a: Tensor, b: Tensor) -> Tensor:
        product = a.reshape((1, *a.shape)) @ b if a.ndim == 1 else a @ b.reshape((*b.shape, 1))
        return product.reshape(node.output.shape)

    return _expanded(out, node, expand)


@_spells("Clip")
def _clip(out: Emitter, node: Node) -> str:
    low, high = node.attrs["min"], node.attrs["max"]
    if out.opset < 11:  # there, an omitted bound is the largest finite value
        low, high = -np.inf if low is None else low, np.inf if high is None else high
    return out.emit("Clip", *node.inputs, min=low, max=high)


@_spells("Concat")
def _concat(out: Emitter, node: Node) -> str:
    """A last axis that was given as -1 stays so: OpenVINO finds a rotary embedding only then."""
    axis, given = node.attrs["axis"], node.source
    is_last = given is not None and given.op_type == "Concat" and attributes(given)["axis"] == -1
    return out.emit("Concat", *node.inputs, axis=-1 if is_last and out.opset >= 11 else axis)


@_spells("Reshape")
def _reshape(out: Emitter, node: Node) -> str:
    (x,), shape = node.inputs, node.output.shape
    # As it was given: runtimes match the ops of a quantised group by their names.
    given = getattr(node.source, "op_type", "")
    if node.source is not None and given == "Flatten":
        axis = attributes(node.source).get("axis", 1)
        return out.emit(given, x, axis=axis + x.ndim if axis < 0 else axis)
    if given in ("Squeeze", "Unsqueeze") and (name := _with_unit_axes(out, x, shape)):
        return name
    has_allowzero = out.opset >= ALLOWZERO_OPSET
    if 0 in shape:
        if has_allowzero:
            return out.emit("Reshape", x, out.shape(shape), allowzero=1)
        return out.emit("Expand", out.constant(0, x.dtype), out.shape(shape))
    short: list[Dim] = [
        0 if isinstance(dim, Symbolic) and x.shape[axis : axis + 1] == (dim,) else dim
        for axis, dim in enumerate(shape)
    ]
    # Beside a size that can be zero, -1 would be ambiguous.
    if sum(isinstance(dim, Symbolic) for dim in shape) == 1:
        short = [-1 if isinstance(dim, Symbolic) else dim for dim in short]
    if not symbols(tuple(short)):
        return out.emit("Reshape", x, out.constant(short))
    if node.given_shape is not None:  # ambiguous only where the input model is
        return out.emit("Reshape", x, out.constant(node.given_shape))
    if name := _with_unit_axes(out, x, shape):
        return name
    return out.emit("Reshape", x, out.shape(shape), allowzero=1 if has_allowzero else None)


def _with_unit_axes(out: Emitter, x: Tensor, shape: tuple[Dim, ...]) -> str | None:
    for op, small, large in (("Unsqueeze", x.shape, shape), ("Squeeze", shape, x.shape)):
        if (axes := _inserted_ones(small, large)) is not None:
            return out.emit(op, x, axes=axes) if axes else out.name(x)
    return None


def _inserted_ones(small: tuple[Dim, ...], large: tuple[Dim, ...]) -> list[int] | None:
    axes: list[int] = []
    for axis, dim in enumerate(large):
        if small[axis - len(axes) :][:1] != (dim,):
            axes.append(axis)
    fits = len(large) - len(axes) == len(small) and all(large[axis] == 1 for axis in axes)
    return axes if fits else None


@_spells("Expand")
def _expand(out: Emitter, node: Node) -> str:
    (x,), shape = node.inputs, node.output.shape
    if x.constant and x.type.size == 1 and out.opset >= first_to_fill(x.dtype):
        value = numpy_helper.from_array(x.constant.value().reshape(1))
        return out.emit("ConstantOfShape", out.shape(shape), value=value)
    padded = (1,) * (len(shape) - x.ndim) + x.shape
    # A 0 is stated, as OpenVINO may take a 1 to mean that the axis must grow.
    grown = [1 if new == old != 0 else new for new, old in zip(shape, padded, strict=True)]
    return out.emit("Expand", x, out.shape(grown))


@_spells("Slice")
def _slice(out: Emitter, node: Node) -> str:
    (x,), ranges = node.inputs, []
    for axis, dim in enumerate(x.shape):
        start, size, step = (node.attrs[key][axis] for key in ("starts", "sizes", "steps"))
        if step == 1 and (count := end_count(dim, start, size)):
            ranges.append((0, count, axis, 1) if count > 0 else (count, _TO_THE_END, axis, 1))
        elif (start, size, step) != (0, dim, 1):
            # Going backwards, the end counts from the back, as -1 cannot mean "before the first".
            end = start + size * step - (dim if step < 0 else 0)
            ranges.append((0, 0, axis, 1) if size == 0 else (start, end, axis, step))
    if not ranges:
        return out.name(x)
    starts, ends, axes, steps = zip(*ranges, strict=True)
    if symbols((starts, ends)):
        return out.emit("Slice", x, *map(out.shape, (starts, ends, axes, steps)))
    given = steps if set(steps) != {1} else None
    return out.emit("Slice", x, starts=starts, ends=ends, axes=axes, steps=given)


@_spells("Pad")
def _pad(out: Emitter, node: Node) -> str:
    attrs = node.attrs
    value = None if repr(attrs["value"]) in ("0", "0.0") else attrs["value"]
    pads = attrs["before"] + attrs["after"]
    return out.emit("Pad", *node.inputs, pads=pads, value=value, mode=attrs["mode"])


@_spells("Resize")
def _resize(out: Emitter, node: Node) -> str:
    (x,), attrs = node.inputs, node.attrs
    scales = out.constant(attrs["scales"], FLOAT32)
    if out.opset < 11:
        if not is_upsample(node):
            raise Error("that opset's Resize only enlarges, by scales, in asymmetric coordinates")
        if out.opset < 9:
            return out.emit("Upsample", x, scales=attrs["scales"], mode=attrs["mode"])
        return out.emit("Upsample" if out.opset == 9 else "Resize", x, scales, mode=attrs["mode"])
    nothing = out.constant([], FLOAT32) if out.opset < 13 else None
    by_scales = has_exact_scales(node) and (
        symbols(x.shape) or _ratios(x.type.sizes, attrs["sizes"]) != attrs["scales"]
    )
    operands = (scales,) if by_scales else (nothing, out.shape(attrs["sizes"]))
    return out.emit(
        "Resize",
        x,
        nothing,
        *operands,
        mode=attrs["mode"],
        coordinate_transformation_mode=attrs["coordinates"],
        nearest_mode=attrs["rounding"],
    )


def _ratios(old: tuple[int, ...], new: tuple[int, ...]) -> tuple[float, ...]:
    return tuple((np.array(new, FLOAT32) / np.array(old, FLOAT32)).tolist())


def window_attributes(node: Node) -> dict[str, Any]:
    attrs = node.attrs
    kernel = attrs["kernel"] if "kernel" in attrs else node.inputs[1].shape[2:]
    extra = tuple(max(0, -pad) for pad in attrs["after"])
    return {
        "kernel_shape": None if symbols(kernel) else kernel,
        "strides": attrs["strides"],
        "pads": attrs["before"] + tuple(max(0, pad) for pad in attrs["after"]),
        "dilations": attrs["dilations"] if max(attrs["dilations"]) > 1 else None,
        "group": attrs.get("groups"),
        "count_include_pad": 1 if attrs.get("count_include_pad") else None,
        "output_padding": extra if any(extra) else None,
    }


@_spells("Conv", "ConvTranspose", "MaxPool", "AveragePool")
def _window(out: Emitter, node: Node) -> str:
    return out.emit(node.op, *node.inputs, **window_attributes(node))


@_spells("Softmax", "LogSoftmax")
def _softmax(out: Emitter, node: Node) -> str:
    axes = node.attrs["axes"]
    if axes and (out.opset < 13 or len(axes) == 1):
        return out.emit(node.op, *node.inputs, axis=axes[0])
    return _expanded(out, node, EXPANSIONS[node.op])


def _norm_attributes(node: Node) -> dict[str, Any]:
    stash = None
    if node.source is not None and node.source.op_type == node.op:
        stash = attributes(node.source).get("stash_type")
    return {"epsilon": node.attrs["epsilon"], "stash_type": stash}


@_spells("LayerNormalization", "RMSNormalization")
def _layer_norm(out: Emitter, node: Node) -> str:
    (x, *parameters), axes = node.inputs, node.attrs["axes"]
    if not axes:
        return _expanded(out, node, EXPANSIONS[node.op])
    inner = tuple(x.shape[axis] for axis in axes)
    is_as_given = node.source is not None and node.source.op_type == node.op
    is_plain = is_as_given or (parameters and all(p.shape == inner for p in parameters))
    if is_plain and axes == trailing(x.ndim, axes):
        return out.emit(node.op, *node.inputs, axis=-len(axes), **_norm_attributes(node))

    if _is_instance_norm(node):
        return _expanded(out, node, expansions.instance_norm)

    # Runtimes want the axes last, and parameters of just those axes' shape.
    def expand(attrs: Attrs, x: Tensor, *parameters: Tensor) -> Tensor:
        order, absorbed = expansions.moved_last(x, axes), []
        for parameter in parameters:
            if not _varies_only_along(parameter, x, axes):
                break
            shape = (1,) * (x.ndim - parameter.ndim) + parameter.shape
            absorbed.append(parameter.reshape([shape[axis] for axis in axes]))
        full = [p if p.shape == inner else p.apply("Expand", shape=inner) for p in absorbed]
        full = full or [x.lift(1).apply("Expand", shape=inner)]
        last = attrs.replace(axes=trailing(x.ndim, axes))
        y = expansions.transposed(x, order).apply(node.op, *full, **last)
        y = expansions.transposed(y, np.argsort(order))
        for op, parameter in list(zip(("Mul", "Add"), parameters, strict=False))[len(absorbed) :]:
            y = y.apply(op, parameter)
        return y

    is_whole = all(_varies_only_along(p, x, axes) for p in parameters)
    return _expanded(out, node, expand if is_whole else rounding_once(expand))


def _varies_only_along(parameter: Tensor, x: Tensor, axes: tuple[int, ...]) -> bool:
    first = x.ndim - parameter.ndim
    return all(dim == 1 or axis in axes for axis, dim in enumerate(parameter.shape, first))


def _is_instance_norm(node: Node) -> bool:
    """Whether it is one that LayerNormalization fits badly: by channel, or of a symbolic size."""
    (x, *parameters), axes = node.inputs, node.attrs["axes"]
    if node.op != "LayerNormalization" or axes != tuple(range(2, x.ndim)) or x.dtype != FLOAT32:
        return False
    by_channel = (x.shape[1], *[1] * len(axes))
    fits = all(p.shape in (by_channel, (1, *by_channel)) for p in parameters)
    return fits and isinstance(x.shape[1], int) and bool(parameters or symbols(x.shape[2:]))


@_spells("GroupNormalization")
def _group_norm(out: Emitter, node: Node) -> str:
    x, defaults = node.inputs[0], (1, 0)[len(node.inputs) - 1 :]
    if defaults and isinstance(x.shape[1], Symbolic):
        return _expanded(out, node, EXPANSIONS[node.op])
    missing = [out.constant([value] * x.type.sizes[1], x.dtype) for value in defaults]
    groups = node.attrs["groups"]
    return out.emit(node.op, *node.inputs, *missing, num_groups=groups, **_norm_attributes(node))


@_spells("BatchNormalization")
def _batch_norm(out: Emitter, node: Node) -> str:
    if len(node.inputs) == 5:
        return out.emit(node.op, *node.inputs, **node.attrs)
    x = node.inputs[0]
    if isinstance(x.shape[1], Symbolic):
        return _expanded(out, node, EXPANSIONS[node.op])
    # ONNX Runtime updates the running statistics in place, so no other node may read them.
    running = [out.pool.private(np.ones(x.shape[1], x.dtype), f"{out.stem}/running") for _ in "mv"]
    result = out.emit(node.op, *node.inputs, *running, training_mode=1, **node.attrs)
    out.nodes[-1].output.extend(out.names.fresh(f"{result}/{name}") for name in ("mean", "var"))
    return result
