"""The online softmax: softmax(s) @ v in one pass over chunks of the keys, which are the last axis.

The state of a row is a maximum, a sum of weights and a product. A chunk may raise the maximum, and
the other two are then scaled down to match before they take that chunk's terms. The parts are
separate ops because the product runs on a matrix unit and the rest do not.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from eqsat_fusion.ir.dims import Shape
from eqsat_fusion.ir.ops.reductions import over_axes, pair_type, reduced_type
from eqsat_fusion.ir.ops.spec import REQUIRED, Kind, aligned, define
from eqsat_fusion.ir.types import Attrs, TensorType, broadcast_shapes, widened
from eqsat_fusion.kernel.description import MAXIMUM, SUM, WHOLE, Description

ONLINE_SOFTMAX = "OnlineSoftmax"
RUNNING_MAXIMUM, RUNNING_SUM = "SoftmaxMaximum", "SoftmaxSum"
WEIGHTS, RESCALE, FINISH = "SoftmaxWeights", "SoftmaxRescale", "SoftmaxFinish"
IF_MASKED = "SoftmaxIfMasked"

# A Softmax that its kernel may compute online. With a `band` (low, high), a mask removes key j from
# row i unless low ≤ j − i ≤ high: its score is then -inf, or too low to count beside a kept one.
# With `masks_rows` that score may be the lowest finite number, in a row that has nothing higher.
# It is then the same in all the rows that lose that key.
define(
    ONLINE_SOFTMAX,
    Kind.REDUCTION,
    1,
    defaults={"axes": REQUIRED, "band": (), "masks_rows": False},
    infer=lambda _, x: x,
    expand=lambda attrs, x: x.apply("Softmax", axes=attrs["axes"]),
    internal=True,
)


def _lowest(x: Any) -> Any:
    return np.finfo(x.dtype).min


def _maximum(attrs: Attrs, _: Shape, x: Shape) -> Description:
    return over_axes(
        attrs,
        x,
        1,
        body=lambda m, x: m.maximum(x, _lowest(x)),  # so that scores of -inf weigh 0, not NaN
        reducer=MAXIMUM._replace(finish=lambda m, state, _: (state[0], 1)),
        alignment=(2, *[1] * len(x)),
    )


# The maximum so far, stacked on the factor by which the last chunk scales earlier weights.
define(
    RUNNING_MAXIMUM,
    Kind.REDUCTION,
    1,
    defaults={"axes": REQUIRED, "band": ()},
    infer=pair_type,
    description=_maximum,
    cycles=0.5,
    internal=True,
)


def raised(earlier: np.ndarray, chunk: np.ndarray) -> np.ndarray:
    """The running maximum and its factor after one more chunk, from those of that chunk alone."""
    top = np.maximum(earlier[0], chunk[0])
    return np.stack([top, np.exp(earlier[0] - top)])


define(
    RUNNING_SUM,
    Kind.REDUCTION,
    1,
    defaults={"axes": REQUIRED},
    infer=lambda attrs, x: TensorType(reduced_type(attrs, x).shape, widened(x.dtype)),
    description=lambda attrs, _, x: over_axes(attrs, x, reducer=SUM),
    internal=True,
)


def _by_row(
    name: str, arity: int, cycles: float, body: Callable[..., Any], **defaults: Any
) -> None:
    """An element-wise op whose last operand is the running maximum with its factor."""

    def infer(_: Attrs, *types: TensorType) -> TensorType:
        shape = broadcast_shapes(*(x.shape for x in types[:-1]), types[-1].shape[1:])
        return TensorType(shape, types[-2].dtype)

    def description(attrs: Attrs, output: Shape, *shapes: Shape) -> Description:
        maps = [aligned(output, shape) for shape in shapes[:-1]]
        maps.append([WHOLE, *aligned(output, shapes[-1][1:])])
        return Description(maps, lambda m, *x: body(m, attrs, *x[:-1], *x[-1]))

    define(
        name,
        Kind.ELEMENTWISE,
        arity,
        defaults=defaults,
        infer=infer,
        description=description,
        cycles=cycles,
        internal=True,
    )


_by_row(WEIGHTS, 2, 5, lambda m, a, x, top, factor: m.exp(x - top))
_by_row(RESCALE, 2, 1, lambda m, a, x, top, factor: x * factor)
# x + sign · term in the rows that are masked throughout so far, and x in the others.
_by_row(
    IF_MASKED,
    3,
    2,
    lambda m, a, term, x, top, factor: m.where(top == _lowest(top), x + a["sign"] * term, x),
    sign=1,
)

# The product over the sum. If `guarded`, a row whose Softmax is NaN gives 0.
define(
    FINISH,
    Kind.ELEMENTWISE,
    2,
    defaults={"guarded": False},
    infer=lambda _, x, total: TensorType(broadcast_shapes(x.shape, total.shape), x.dtype),
    description=lambda attrs, output, *shapes: Description(
        [aligned(output, shape) for shape in shapes],
        lambda m, x, total: m.where(
            total > 0, x * (1 / total), 0 if attrs["guarded"] else math.nan
        ),
    ),
    cycles=2,
    internal=True,
)
