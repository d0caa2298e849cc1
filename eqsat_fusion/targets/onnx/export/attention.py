"""softmax(q @ kᵀ · scale + mask) @ v as Attention, with the views around it taken in.

Attention gives zeros for a row that is masked throughout, where Softmax gives NaN for -inf and
equal weights for a finite mask. The match keeps whichever of these the model had.
"""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from eqsat_fusion.ir.dims import Shape, symbols
from eqsat_fusion.ir.graph import Node
from eqsat_fusion.ir.tensor import Tensor
from eqsat_fusion.ir.types import FLOATS, TensorType
from eqsat_fusion.targets.onnx.export.building import NodeBuilder, is_op, may_be_equal, scalar
from eqsat_fusion.targets.onnx.export.rewriter import Rewriter
from eqsat_fusion.targets.onnx.export.rotary import DTYPES, HEADS_FIRST, OPSET

_AS_IT_IS, _SWAPPED = (0, 1, 2, 3), (0, 1, 3, 2)
_MAX_MASK_NODES = 64
_ARITHMETIC = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply}
_CHOOSING = ("Where", "Cast", "Reshape", "Expand", "Transpose", "Slice", "Gather", "Concat")


@dataclass
class _Operand:
    """`base` transposed by `perm` and times `scale`; each head stands for `repeats` in a row."""

    base: Tensor
    perm: tuple[int, ...] = _AS_IT_IS
    scale: float = 1.0
    repeats: int = 1
    covered: list[Node] = field(default_factory=list)

    def arranged(self, build: NodeBuilder, order: tuple[int, ...]) -> Tensor:
        return build.transposed(self.base, [self.perm[axis] for axis in order])


def attention(rewriter: Rewriter, node: Node) -> Tensor | None:
    y = node.output
    if node.op != "MatMul" or y.ndim != 4 or y.dtype not in DTYPES:
        return None
    guard = _nan_guard(rewriter, node.inputs[0])
    weights = guard[0].inputs[0] if guard else node.inputs[0]
    softmax = rewriter.inner(weights, "Softmax", uses=2 if guard else 1)
    if softmax is None or softmax.attrs["axes"] != (3,):
        return None
    add = rewriter.inner(softmax.inputs[0], "Add")
    for scores, mask in (add.inputs, add.inputs[::-1]) if add else [(softmax.inputs[0], None)]:
        scaled = _Operand(scores)
        while rewriter.uses[scaled.base] == 1 and _take_scale(scaled):
            pass
        product = rewriter.inner(scaled.base, "MatMul")
        # The values' length fixes the last axis, though a mask's may have a name of its own.
        shape = (*weights.shape[:3], *node.inputs[1].shape[-2:-1])
        if product is not None and may_be_equal(scores.shape, shape):
            scaled.covered += [product, softmax, node, *guard, *([add] if add else [])]
            return _fused(rewriter, product, node, scaled, mask, bool(guard))
    return None


def _nan_guard(rewriter: Rewriter, x: Tensor) -> list[Node]:
    """The IsNaN and the Where of where(isnan(p), 0, p)."""
    where = rewriter.inner(x, "Where")
    test = where and rewriter.inner(where.inputs[0], "IsNaN")
    if where and test and scalar(where.inputs[1]) == 0 and where.inputs[2] is test.inputs[0]:
        return [test, where]
    return []


def _take_scale(operand: _Operand) -> bool:
    if not is_op(operand.base, "Mul", "Div"):
        return False
    node = operand.base.producer
    for x, factor in (node.inputs, node.inputs[::-1])[: 2 if node.op == "Mul" else 1]:
        value = scalar(factor)
        if value is not None and 0 < value < math.inf and x.ndim == 4:
            operand.base = x
            operand.scale *= value if node.op == "Mul" else 1 / value
            operand.covered.append(node)
            return True
    return False


def _take_view(operand: _Operand, takes_repeats: bool) -> bool:
    chain, x = list[Node](), operand.base
    while len(chain) < 5 and is_op(x, "Transpose", "Reshape", "Expand"):
        chain.append(x.producer)
        x = x.producer.inputs[0]
        if x.ndim == 4:
            break
    if x.ndim != 4 or not chain:
        return False
    ops, shape, perm, rest = [node.op for node in chain], operand.base.shape, operand.perm, chain
    if ops == ["Transpose"]:
        perm, rest = tuple(chain[0].attrs["perm"][axis] for axis in perm), []
    elif ops[:3] == ["Reshape", "Transpose", "Reshape"]:  # with the batch and the heads as one axis
        shape, perm = tuple(shape[a] for a in _SWAPPED), tuple(_SWAPPED[a] for a in perm)
        if chain[1].attrs["perm"] != (0, 2, 1) or chain[2].output.shape[1:] != shape[2:]:
            return False
        rest = [] if len(chain) == 3 and x.shape == shape else chain[2:]
    repeats = _repeats(rest, shape) if rest else 1
    if repeats is None or (rest and not (takes_repeats and perm[1] == 1)):
        return False
    operand.base, operand.perm = x, perm
    operand.repeats *= repeats
    operand.covered += chain
    return True


def _repeats(chain: list[Node], shape: Shape) -> int | None:
    """How often these views, last first, repeat each head to give the elements of `shape`."""
    if [node.op for node in chain] != ["Reshape", "Expand", "Reshape"]:
        return None
    (batch, heads, *rest), wide = chain[2].inputs[0].shape, chain[1].output.shape
    if len(wide) != 5 or not isinstance(count := wide[2], int):
        return None
    middles = ((heads, 1), (heads, count), (heads * count,))
    expected = tuple((batch, *middle, *rest) for middle in middles)
    return count if (chain[2].output.shape, wide, shape) == expected else None


def _traced(x: Tensor, perm: tuple[int, ...], takes_scale: bool, takes_repeats: bool) -> _Operand:
    operand = _Operand(x, perm)
    while (takes_scale and _take_scale(operand)) or _take_view(operand, takes_repeats):
        pass
    return operand


def _extremes(x: Tensor, known: dict[Tensor, np.ndarray | None]) -> np.ndarray | None:
    """A mask's least and greatest values, finite and not; None if it may hold anything."""
    if x in known or len(known) > _MAX_MASK_NODES:
        return known.get(x)
    known[x] = None
    if x.dtype not in FLOATS:
        values = np.array([0.0, 1.0])
    elif x.constant is not None:
        values = x.constant.value().ravel()
    elif is_op(x, *_ARITHMETIC, *_CHOOSING):
        node = x.producer
        operands = [t for t in node.inputs if t.dtype in FLOATS or node.op == "Cast"]
        parts = [part for t in operands if (part := _extremes(t, known)) is not None]
        if len(parts) < len(operands):
            return None
        combine = _ARITHMETIC.get(node.op)
        with np.errstate(all="ignore"):
            values = combine.outer(*parts).ravel() if combine else np.concatenate(parts)
            values = values.astype(x.dtype)
    else:
        return None
    groups = (group for group in (values, values[np.isfinite(values)]) if group.size)
    known[x] = np.array([end for group in groups for end in (group.min(), group.max())], float)
    return known[x]


class _Mask(NamedTuple):
    bias: Tensor
    empty_rows: Tensor | None  # where it is -inf throughout, which older runtimes turn into NaN


def _usable_mask(build: NodeBuilder, mask: Tensor, sizes: Shape, is_guarded: bool) -> _Mask | None:
    ends, lowest = _extremes(mask, {}), ml_dtypes.finfo(mask.dtype).min
    has_no_empty_row = ends is not None and np.isfinite(ends).all()
    if mask.constant is not None and mask.ndim:
        has_no_empty_row = np.isfinite(mask.constant.value().max(-1)).all()
    if not is_guarded and not has_no_empty_row:
        return None
    if ends is None or np.any(np.isfinite(ends) & (ends < lowest / 4)):
        # ONNX Runtime takes the lowest number for -inf. The next one swamps a score just as well.
        above = mask.lift(np.nextafter(lowest, lowest.dtype.type(0)))
        mask = build.add("Where", build.add("Equal", mask, mask.lift(lowest)), above, mask)
    shape = (1,) * (4 - mask.ndim) + mask.shape
    mask, empty_rows = build.reshaped(mask, shape), None
    if not has_no_empty_row:
        empty_rows = build.add("Equal", build.add("ReduceMax", mask, axes=(3,)), mask.lift(-np.inf))
    return _Mask(build.expanded(mask, shape[:2] + sizes), empty_rows)


def _fused(
    rewriter: Rewriter,
    first: Node,
    second: Node,
    scores: _Operand,
    mask: Tensor | None,
    is_guarded: bool,
) -> Tensor | None:
    given, y = (*first.inputs, second.inputs[1]), second.output
    batch, heads, length, width = y.shape
    if any(
        x.ndim != 4 or not may_be_equal(x.shape[:2], (batch, heads)) or 0 in x.shape for x in given
    ):
        return None
    if not all(isinstance(dim, int) for dim in (heads, width, given[0].shape[3])):
        return None
    q = _traced(given[0], _AS_IT_IS, takes_scale=True, takes_repeats=False)
    for takes_repeats in (True, False):
        k = _traced(given[1], _SWAPPED, True, takes_repeats)
        v = _traced(given[2], _AS_IT_IS, False, takes_repeats)
        if k.repeats == v.repeats:
            break
    scale = scores.scale * q.scale * k.scale
    if not 1e-6 < scale < 1e6:
        return None
    build = rewriter.builder(node for each in (scores, q, k, v) for node in each.covered)
    masks, empty_rows = [], None
    if mask is not None:
        sizes = (given[0].shape[2], given[2].shape[2])
        key = (mask, sizes, is_guarded)
        if key not in rewriter.shared:
            rewriter.shared[key] = _usable_mask(build, mask, sizes, is_guarded)
        if rewriter.shared[key] is None:
            return None
        *masks, empty_rows = rewriter.shared[key]
    is_flat = sum(each.perm == HEADS_FIRST for each in (q, k, v)) >= 2
    operands = [each.arranged(build, HEADS_FIRST if is_flat else _AS_IT_IS) for each in (q, k, v)]
    if not set.intersection(*(symbols(x.shape[0]) for x in operands)):
        # Their batches come from different inputs, and one may serve all of another.
        operands = [build.expanded(x, (batch, *x.shape[1:])) for x in operands]

    def guarded(z: Tensor, order: tuple[int, ...]) -> Tensor:
        if empty_rows is None:
            return z
        if (empty_rows, order) not in rewriter.shared:
            shape = [empty_rows.shape[axis] for axis in order]
            rewriter.shared[empty_rows, order] = (
                build.reshaped(empty_rows, shape)
                if 1 in shape[1:3]
                else build.transposed(empty_rows, order)
            )
        return build.add("Where", rewriter.shared[empty_rows, order], z.lift(0), z)

    if not is_flat:
        (z,) = build.foreign("Attention", [*operands, *masks], [y.type], OPSET, scale=scale)
        return guarded(z, _AS_IT_IS)
    # With the heads side by side on the last axis, no Transpose is left.
    flat = [build.reshaped(x, (*x.shape[:2], x.shape[2] * x.shape[3])) for x in operands]
    result = TensorType((batch, length, heads * width), y.dtype)
    counts: dict[str, Any] = {"q_num_heads": heads, "kv_num_heads": heads // k.repeats}
    (z,) = build.foreign("Attention", [*flat, *masks], [result], OPSET, scale=scale, **counts)
    z = guarded(build.reshaped(z, (batch, length, heads, width)), HEADS_FIRST)
    return build.transposed(z, HEADS_FIRST)
