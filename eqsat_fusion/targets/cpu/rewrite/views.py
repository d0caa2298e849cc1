"""Chains of views: what they read, and moving them past element-wise ops."""

from collections.abc import Sequence

from eqsat_fusion.ir.dims import Shape
from eqsat_fusion.ir.graph import Graph, Node
from eqsat_fusion.ir.ops import Kind
from eqsat_fusion.ir.passes.copying import repeated
from eqsat_fusion.ir.strided import Strided
from eqsat_fusion.ir.tensor import Tensor
from eqsat_fusion.targets.cpu.rewrite.basics import rewritten
from eqsat_fusion.targets.cpu.rewrite.forms import permutation


def is_view(tensor: Tensor) -> bool:
    return tensor.producer is not None and tensor.producer.spec.kind is Kind.VIEW


def base_of(tensor: Tensor) -> Tensor:
    """The input, constant or computed tensor behind any views."""
    while is_view(tensor):
        tensor = tensor.producer.inputs[0]
    return tensor


def is_computed(tensor: Tensor) -> bool:
    return base_of(tensor).producer is not None


def restrided(tensor: Tensor, base: Strided) -> Strided | None:
    """Where the tensor lies if its base lies at `base`. None if no strides describe that."""
    if not is_view(tensor):
        return base
    node = tensor.producer
    source = restrided(node.inputs[0], base)
    return source and node.spec.restride(node.attrs, source)


def coordinates(tensor: Tensor) -> list[Strided] | None:
    """Each index of the base, from the tensor's own. None if a Reshape merges axes."""
    sizes = base_of(tensor).type.sizes
    axes = range(len(sizes))
    found = [restrided(tensor, Strided(sizes, tuple(int(a == b) for a in axes))) for b in axes]
    return None if None in found else [view for view in found if view]


def with_views_last(graph: Graph) -> Graph:
    """f(reshape(x)) becomes reshape(f(x)), so that f can run in the loops that compute x."""

    def visit(node: Node, *operands: Tensor) -> Tensor:
        if node.spec.kind is Kind.ELEMENTWISE:
            return _elementwise(node, operands, node.output.shape)
        return repeated(node, *operands)

    return rewritten(graph, visit)


def _elementwise(node: Node, operands: Sequence[Tensor], shape: Shape) -> Tensor:
    view = next((x.producer for x in operands if x.shape == shape and is_computed(x)), None)
    if view is not None and (view.spec.keeps_order or permutation(view)):
        earlier = [x for operand in operands if (x := _before(view, operand)) is not None]
        if len(earlier) == len(operands):
            return repeated(view, _elementwise(node, earlier, view.inputs[0].shape))
    return repeated(node, *operands)


def _before(view: Node, operand: Tensor) -> Tensor | None:
    """The operand in the shape of the view's input, if that takes no copy."""
    source, own = view.inputs[0], operand.producer
    if own and (own.op, own.attrs, own.inputs[0].shape) == (view.op, view.attrs, source.shape):
        return own.inputs[0]
    if operand.type.size == 1:
        return operand.reshape(())
    whole = operand.apply("Expand", shape=view.output.shape)
    undone = whole.transpose(order) if (order := permutation(view)) else whole.reshape(source.shape)
    if is_computed(operand):
        return undone if coordinates(undone) is not None else None
    return undone if restrided(undone, Strided.dense(base_of(operand).type.sizes)) else None
