"""Compares two sets of outputs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from eqsat_fusion.ir.graph import Graph
from eqsat_fusion.ir.types import FLOAT32, FLOAT64, FLOATS, HALVES

# A share of the value and of the tensor's usual size, and what is left where terms near 1 cancel.
_Tolerance: TypeAlias = tuple[float, float]
_TOLERANCES: dict[np.dtype, _Tolerance] = {
    FLOAT64: (1e-6, 1e-8),
    FLOAT32: (1e-4, 2e-6),
    HALVES[0]: (1e-2, 4e-3),
    HALVES[1]: (6e-2, 3e-2),
}
_QUANTISERS = ("QuantizeLinear", "DynamicQuantizeLinear", "DynamicQuantizeMatMul")
_CHUNK = 1 << 20


@dataclass(frozen=True)
class Comparison:
    ok: bool
    max_error: float  # the largest absolute difference; infinite where shapes or NaNs differ
    message: str


def coarsest_float(graph: Graph) -> np.dtype:
    """The least precise floating-point type that the graph computes in.

    Quantised values count as bfloat16: the slightest rounding can move one by a whole step.
    """
    if any(node.op in _QUANTISERS for node in graph.nodes):
        return HALVES[1]
    dtypes = [tensor.type.known_dtype for node in graph.nodes for tensor in node.outputs]
    dtypes += [coarsest_float(body) for node in graph.nodes for body in node.bodies]
    floats = [dtype for dtype in dtypes if dtype is not None and dtype in FLOATS]
    return max(floats, key=_TOLERANCES.__getitem__, default=FLOAT64)


def compare(
    actual: Mapping[str, Any], expected: Mapping[str, Any], precision: np.dtype = FLOAT64
) -> Comparison:
    """Floats may differ by the rounding of their type, or of `precision` if that is coarser."""
    if actual.keys() != expected.keys():
        return Comparison(False, np.inf, f"the outputs are {list(actual)}, not {list(expected)}")
    worst = 0.0
    for name, wanted in expected.items():
        error, fault = _compared(actual[name], wanted, _TOLERANCES[np.dtype(precision)])
        worst = max(worst, error)
        if fault:
            return Comparison(False, worst, f"the output {name!r} {fault}")
    return Comparison(True, worst, f"the largest difference is {worst:.2g}")


def _compared(actual: Any, expected: Any, tolerance: _Tolerance) -> tuple[float, str]:
    if isinstance(expected, list | dict):
        if type(actual) is not type(expected) or len(actual) != len(expected):
            return np.inf, f"is not a {type(expected).__name__} of {len(expected)}"
        if isinstance(actual, dict) and actual.keys() != set(expected):
            return np.inf, "has other keys"
        keys = expected if isinstance(expected, dict) else range(len(expected))
        results = [_compared(actual[key], expected[key], tolerance) for key in keys]
        return max(results, key=lambda result: (bool(result[1]), result[0]), default=(0.0, ""))
    actual, expected = np.asarray(actual), np.asarray(expected)
    if actual.shape != expected.shape:
        return np.inf, f"has the shape {list(actual.shape)}, not {list(expected.shape)}"
    if actual.dtype != expected.dtype and not {actual.dtype.kind, expected.dtype.kind} <= {*"OU"}:
        return np.inf, f"is {actual.dtype}, not {expected.dtype}"
    if expected.dtype not in FLOATS:
        wrong = (actual != expected) & ((actual == actual) | (expected == expected))
        if not np.any(wrong):
            return 0.0, ""
        is_number = expected.dtype.kind in "iub"
        error = np.abs(actual.astype(float) - expected).max() if is_number else np.inf
        return float(error), _difference(actual, expected, int(np.argmax(wrong)))
    return _compared_floats(actual, expected, max(tolerance, _TOLERANCES[expected.dtype]))


def _compared_floats(
    actual: np.ndarray, expected: np.ndarray, tolerance: _Tolerance
) -> tuple[float, str]:
    flat_actual, flat_expected = actual.reshape(-1), expected.reshape(-1)
    # Rounding errors follow the tensor's usual size; a few huge values must not excuse the rest.
    sizes = np.abs(flat_expected[:: expected.size // _CHUNK + 1].astype(FLOAT64))
    sizes = sizes[np.isfinite(sizes)]
    usual = min(sizes.max(), max(1, 10 * np.quantile(sizes, 0.25))) if sizes.size else 0
    worst, fault = 0.0, ""
    for start in range(0, expected.size, _CHUNK):
        a, e = (v[start : start + _CHUNK].astype(FLOAT64) for v in (flat_actual, flat_expected))
        with np.errstate(all="ignore"):
            same = (a == e) | (np.isnan(a) & np.isnan(e))
            error = np.where(same, 0, np.where(np.isfinite(a - e), np.abs(a - e), np.inf))
            wrong = np.isinf(error) | (error > tolerance[0] * (np.abs(e) + usual) + tolerance[1])
        worst = max(worst, float(error.max()))
        if not fault and wrong.any():
            fault = _difference(actual, expected, start + int(np.argmax(error * wrong)))
    return worst, fault


def _difference(actual: np.ndarray, expected: np.ndarray, position: int) -> str:
    index = [int(i) for i in np.unravel_index(position, expected.shape)]
    return f"is {actual.flat[position]!s} at {index}, where {expected.flat[position]!s} is expected"
