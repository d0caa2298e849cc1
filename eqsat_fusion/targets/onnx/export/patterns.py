"""Last changes to the extracted graph. They concern single nodes of ONNX, known by their names."""

from eqsat_fusion.frontends.onnx.protos import ORT_DOMAIN
from eqsat_fusion.ir.dims import nominal, product
from eqsat_fusion.ir.graph import Graph, Node
from eqsat_fusion.ir.tensor import Tensor
from eqsat_fusion.ir.types import FLOAT32, HALVES
from eqsat_fusion.targets.onnx.export.building import NodeBuilder
from eqsat_fusion.targets.onnx.export.rewriter import Rewriter
from eqsat_fusion.targets.onnx.write.opsets import Target
from eqsat_fusion.targets.onnx.write.spellings import window_attributes

# The activations that ONNX Runtime applies inside a product, each with its parameters.
_ACTIVATIONS = {
    "Relu": (),
    "Sigmoid": (),
    "Tanh": (),
    "LeakyRelu": ("alpha",),
    "HardSigmoid": ("alpha", "beta"),
    "Clip": ("min", "max"),
}
_FEWEST_NORMALIZED = 1024  # elements; for fewer, new Reshapes may cost what they save


def apply_patterns(graph: Graph, target: Target) -> None:
    of_dialect = [_product_with_activation] if target.dialect == "onnxruntime" else []
    Rewriter(graph, target).run([*of_dialect, _variadic, _one_view, _tied_weight, _norm_of_rows])


def _one_view(rewriter: Rewriter, node: Node) -> Tensor | None:
    """A Reshape of a Reshape, as where two chosen forms meet."""
    first = node.inputs[0].producer
    if node.op != "Reshape" or first is None or first.foreign or first.op != "Reshape":
        return None
    x, shape = first.inputs[0], node.output.shape
    is_safe = rewriter.can_reshape(x.shape, shape)
    return rewriter.builder([first, node]).reshaped(x, shape) if is_safe else None


def _tied_weight(rewriter: Rewriter, node: Node) -> Tensor | None:
    """A product with the transpose of a weight that is also read as it is stored."""
    if node.op not in ("MatMul", "Gemm") or node.attrs.get("transB") or rewriter.target.opset < 11:
        return None
    x, w, *bias = node.inputs
    recipe = w.constant and w.constant.recipe
    if (
        not recipe
        or recipe.attrs.get("perm") != (1, 0)
        or x.ndim < 2
        or x.dtype not in (FLOAT32, HALVES[0])
    ):
        return None
    stored = rewriter.stored.get(recipe.inputs[0])
    if stored is None or 0 in x.shape + w.shape:
        return None
    if x.ndim > 2 and not rewriter.can_reshape((), node.output.shape):
        return None
    build = rewriter.builder([node])
    rows = build.reshaped(x, (product(x.shape[:-1]), x.shape[-1]))
    result = build.add("Gemm", rows, stored, *bias, **{**node.attrs, "transB": True})
    return build.reshaped(result, node.output.shape)


def _norm_of_rows(rewriter: Rewriter, node: Node) -> Tensor | None:
    """A LayerNormalization of a residual sum, on matrices.

    At rank 3 ONNX Runtime makes the two a SkipLayerNormalization, which is several times slower.
    """
    if node.op != "LayerNormalization" or node.output.ndim != 3 or node.attrs["axes"] != (2,):
        return None
    (x, *parameters), shape = node.inputs, node.output.shape
    add = rewriter.inner(x, "Add")
    if add is None or any(operand.shape != shape for operand in add.inputs):
        return None
    if not isinstance(shape[2], int) or any(parameter.ndim > 1 for parameter in parameters):
        return None
    is_large = nominal(product(shape), rewriter.graph.nominal_sizes) >= _FEWEST_NORMALIZED
    if not is_large or not rewriter.can_reshape((), shape):
        return None
    build = rewriter.builder([add])
    total = build.add("Add", *(_as_rows(build, operand) for operand in add.inputs))
    build = rewriter.builder([node])
    result = build.add(node.op, total, *parameters, **node.attrs.replace(axes=(1,)))
    result.producer.source = node.source
    return build.reshaped(result, shape)


def _as_rows(build: NodeBuilder, x: Tensor) -> Tensor:
    rows, view = (product(x.shape[:-1]), x.shape[-1]), x.producer
    is_view = view is not None and view.foreign is None and view.op == "Reshape"
    return build.reshaped(view.inputs[0] if is_view else x, rows)


def _variadic(rewriter: Rewriter, node: Node) -> Tensor | None:
    """A Sum, Min or Max of the input, whose parts no rule has touched."""
    source = node.source
    if source is None or source.op_type not in ("Sum", "Min", "Max") or len(source.input) < 3:
        return None
    if node.op == "Cast":  # to and from float32, for a Sum in half precision
        return None
    if rewriter.last_part.get((id(source), node.op)) is not node:
        return None
    first, others = node, [node.inputs[1]]
    while (inner := rewriter.inner(first.inputs[0], node.op)) and inner.source is source:
        first = inner
        others.append(first.inputs[1])
    if len(others) + 1 != len(source.input):
        return None
    build = rewriter.builder([node])
    operands, opset = [first.inputs[0], *others[::-1]], min(rewriter.target.opset, 8)
    (result,) = build.foreign(source.op_type, operands, [node.output.type], opset)
    result.producer.name, result.producer.source = node.origins[0], source
    return result


def _product_with_activation(rewriter: Rewriter, node: Node) -> Tensor | None:
    if node.op not in _ACTIVATIONS or node.output.dtype != FLOAT32 or 0 in node.output.shape:
        return None
    view = rewriter.inner(node.inputs[0], "Reshape")
    anchor = rewriter.inner((view or node).inputs[0], "Conv", "Gemm")
    values = [node.attrs[key] for key in _ACTIVATIONS[node.op]]
    if anchor is None or None in values or (anchor.op, node.op) == ("Gemm", "Clip"):
        return None
    values = [float(value) for value in values]
    if anchor.op == "Conv":
        attrs = window_attributes(anchor) | {"activation_params": values or None}
    else:
        attrs = {key: type(anchor.spec.defaults[key])(v) for key, v in anchor.attrs.items()}
        attrs |= dict(zip(("activation_alpha", "activation_beta"), values, strict=False))
    build, types = rewriter.builder([anchor, node]), [anchor.output.type]
    op = f"Fused{anchor.op}"
    (result,) = build.foreign(op, anchor.inputs, types, 1, ORT_DOMAIN, activation=node.op, **attrs)
    return build.reshaped(result, node.output.shape)
