"""Compares two sets of outputs."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from eqsat_fusion.ir.graph import Graph
from eqsat_fusion.ir.types import FLOAT32, FLOAT64, FLOATS, HALVES

# By ONNX's names, since a file is searched for them too.
QUANTISERS = (
    "QuantizeLinear", "DynamicQuantizeLinear", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM",
)  # fmt: skip
_SAMPLED = 1 << 20

# An output's name, followed by indices if it is a sequence or a map.
Key: TypeAlias = tuple[Any, ...]


class Tolerance(NamedTuple):
    """A float may differ by a share of itself, by one of its tensor's usual size, and a floor."""

    own: float
    usual: float
    floor: float  # what is left where terms near 1 cancel


TOLERANCES = {
    FLOAT64: Tolerance(1e-6, 1e-6, 1e-8),
    FLOAT32: Tolerance(1e-4, 1e-4, 2e-6),
    HALVES[0]: Tolerance(1e-2, 1e-2, 4e-3),
    HALVES[1]: Tolerance(6e-2, 6e-2, 3e-2),
}


@dataclass(frozen=True)
class Comparison:
    ok: bool
    max_error: float  # the largest absolute difference; infinite where shapes or NaNs differ
    message: str
    is_judged: bool = True  # or else it is not ok because nothing could be told


class Difference(NamedTuple):
    """How one tensor differs from the expected one."""

    expected: Any
    error: float
    fault: str = ""  # empty if it is within the tolerance
    excess: np.ndarray | None = None  # of each element over the tolerance, if they are numbers


def coarsest_float(graph: Graph) -> np.dtype:
    """The least precise floating-point type that the graph computes in.

    Quantised values count as bfloat16: the slightest rounding can move one by a whole step.
    """
    if any(node.op in QUANTISERS for node in graph.nodes):
        return HALVES[1]
    dtypes = [tensor.type.known_dtype for node in graph.nodes for tensor in node.outputs]
    dtypes += [coarsest_float(body) for node in graph.nodes for body in node.bodies]
    floats = [dtype for dtype in dtypes if dtype is not None and dtype in FLOATS]
    return max(floats, key=TOLERANCES.__getitem__, default=FLOAT64)


def compare(
    actual: Mapping[str, Any], expected: Mapping[str, Any], precision: np.dtype = FLOAT64
) -> Comparison:
    """Floats may differ by the rounding of their type, or of `precision` if that is coarser."""

    def tolerance(_: Key, dtype: np.dtype) -> Tolerance:
        return max(TOLERANCES[dtype], TOLERANCES[np.dtype(precision)])

    worst = 0.0
    for key, difference in differences(actual, expected, tolerance):
        worst = max(worst, difference.error)
        if difference.fault:
            return Comparison(False, worst, f"{title(key)} {difference.fault}")
    return Comparison(True, worst, f"the largest difference is {worst:.2g}")


def title(key: Key) -> str:
    indices = "".join(f"[{index!r}]" for index in key[1:])
    return f"the output {key[0]!r}{indices}" if key else "the set of outputs"


def tensors(value: Any, key: Key = ()) -> Iterator[tuple[Key, np.ndarray]]:
    """The tensors among outputs, with those inside sequences and maps."""
    if isinstance(value, list | Mapping):
        for index in _indices(value):
            yield from tensors(value[index], (*key, index))
    else:
        yield key, np.asarray(value)


def is_blank(value: Any) -> bool:
    """Whether it is NaN throughout, and so would match nearly any model."""
    is_float = isinstance(value, np.ndarray) and value.dtype in FLOATS
    return is_float and value.size > 0 and bool(np.isnan(value).all())


def is_empty(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.size == 0


def differences(
    actual: Any, expected: Any, tolerance: Callable[[Key, np.dtype], Tolerance], key: Key = ()
) -> Iterator[tuple[Key, Difference]]:
    """One for each tensor, or for a sequence or a map that has other members."""
    if isinstance(expected, list | Mapping):
        is_list = isinstance(expected, list)
        if not isinstance(actual, list if is_list else Mapping) or (
            set(_indices(actual)) != set(_indices(expected))
        ):
            wanted = f"a list of {len(expected)}" if is_list else list(expected)
            yield key, Difference(expected, np.inf, f"is not {wanted}")
        else:
            for index in _indices(expected):
                yield from differences(actual[index], expected[index], tolerance, (*key, index))
    else:
        expected = np.asarray(expected)
        allowed = tolerance(key, expected.dtype) if expected.dtype in FLOATS else None
        yield key, _difference(np.asarray(actual), expected, allowed)


def _indices(value: Any) -> Any:
    return range(len(value)) if isinstance(value, list) else value


def distances(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Zero between equal values, NaNs included, and infinite if only one of two is finite."""
    dtype = FLOAT32 if expected.dtype in (*HALVES, FLOAT32) else FLOAT64
    a, e = actual.astype(dtype, copy=False), expected.astype(dtype, copy=False)
    with np.errstate(all="ignore"):
        apart = np.nan_to_num(np.abs(np.subtract(a, e)), nan=np.inf, posinf=np.inf)
    return np.where((a == e) | (np.isnan(a) & np.isnan(e)), 0, apart)


def _difference(
    actual: np.ndarray, expected: np.ndarray, tolerance: Tolerance | None
) -> Difference:
    if actual.shape != expected.shape:
        fault = f"has the shape {list(actual.shape)}, not {list(expected.shape)}"
        return Difference(expected, np.inf, fault)
    if actual.dtype != expected.dtype and not {actual.dtype.kind, expected.dtype.kind} <= {*"OU"}:
        return Difference(expected, np.inf, f"is {actual.dtype}, not {expected.dtype}")
    wrong = (actual != expected) & ((actual == actual) | (expected == expected))
    if not np.any(wrong):
        return Difference(expected, 0.0)
    if expected.dtype.kind in "OUc":
        return Difference(expected, np.inf, _fault(actual, expected, wrong))
    error = distances(actual, expected)
    if tolerance is None:  # large integers that differ may be equal as floats
        excess = np.where(wrong, np.where(error > 0, error, 1), 0)
    else:
        excess = np.asarray(np.maximum(error - _allowance(expected, tolerance, error.dtype), 0))
    if not excess.any():
        return Difference(expected, float(error.max()))
    return Difference(expected, float(error.max()), _fault(actual, expected, excess), excess)


def _allowance(expected: np.ndarray, tolerance: Tolerance, dtype: np.dtype) -> np.ndarray:
    sizes = np.abs(expected.astype(dtype, copy=False))
    is_finite = np.isfinite(sizes)
    # Rounding errors follow the tensor's usual size; a few huge values must not excuse the rest.
    some = sizes[is_finite][:: sizes.size // _SAMPLED + 1]
    largest = float(some.max(initial=0))
    others = some[some < largest / 2]  # masked values may be most of a tensor
    typical = float(np.quantile(others, 0.25)) if others.size else largest
    usual = min(largest, max(1, 10 * typical))
    with np.errstate(all="ignore"):
        allowed = tolerance.own * sizes + (tolerance.usual * usual + tolerance.floor)
    return np.where(is_finite, np.minimum(allowed, np.finfo(dtype).max), 0)


def _fault(actual: np.ndarray, expected: np.ndarray, excess: np.ndarray) -> str:
    position = int(np.argmax(excess))
    index = [int(i) for i in np.unravel_index(position, expected.shape)]
    return f"is {actual.flat[position]!s} at {index}, where {expected.flat[position]!s} is expected"
