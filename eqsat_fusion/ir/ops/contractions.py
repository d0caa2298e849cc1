"""Matrix products."""

from typing import Any

from eqsat_fusion.errors import Error
from eqsat_fusion.ir.dims import Shape, conflict
from eqsat_fusion.ir.ops.spec import Kind, aligned, define, rounding_once
from eqsat_fusion.ir.types import Attrs, TensorType, broadcast_shapes, broadcasts_to, common_dtype
from eqsat_fusion.kernel.description import SUM, AccessMap, Description, multiply


def _matmul_type(_: Attrs, a: TensorType, b: TensorType) -> TensorType:
    if not a.rank or not b.rank or conflict(a.shape[-1], b.shape[-min(2, b.rank)]):
        raise Error(f"the shapes {list(a.shape)} and {list(b.shape)} do not match for a product")
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    columns = b.shape[-1:] if b.rank > 1 else ()
    return TensorType(batch + a.shape[-2:-1] + columns, common_dtype(a, b))


def _matmul(_: Attrs, output: Shape, a: Shape, b: Shape) -> Description:
    batch, k = output[: max(len(a), len(b), 2) - 2], AccessMap(reduced=0)
    left = [*aligned(batch, a[:-2]), AccessMap(len(batch)), k] if len(a) > 1 else [k]
    right = [*aligned(batch, b[:-2]), k, AccessMap(len(output) - 1)] if len(b) > 1 else [k]
    return Description([left, right], multiply, a[-1:], SUM)


define("MatMul", Kind.CONTRACTION, 2, infer=_matmul_type, description=_matmul)


def _gemm_type(attrs: Attrs, a: TensorType, b: TensorType, *bias: TensorType) -> TensorType:
    if a.rank != 2 or b.rank != 2:
        raise Error(f"it takes two matrices, not {a} and {b}")
    left = TensorType(a.shape[:: -1 if attrs["transA"] else 1], a.dtype)
    right = TensorType(b.shape[:: -1 if attrs["transB"] else 1], common_dtype(b, *bias))
    result = _matmul_type(attrs, left, right)
    if not broadcasts_to(result.shape, *(operand.shape for operand in bias)):
        raise Error(f"the bias {bias[0]} does not broadcast to the product {result}")
    return result


def _gemm(attrs: Attrs, a: Any, b: Any, bias: Any = None) -> Any:
    y = (a.T if attrs["transA"] else a) @ (b.T if attrs["transB"] else b)
    y = y if attrs["alpha"] == 1 else y * attrs["alpha"]
    if bias is not None and attrs["beta"] != 0:
        y = y + (bias if attrs["beta"] == 1 else bias * attrs["beta"])
    return y.astype(a.dtype)


def _expand_gemm(attrs: Attrs, a: Any, b: Any, *bias: Any) -> Any:
    is_plain = attrs["alpha"] == 1 and not (bias and attrs["beta"])
    return (_gemm if is_plain else rounding_once(_gemm))(attrs, a, b, *bias)


define(
    "Gemm",
    Kind.CONTRACTION,
    (2, 3),
    defaults={"alpha": 1.0, "beta": 1.0, "transA": False, "transB": False},
    infer=_gemm_type,
    expand=_expand_gemm,
)
