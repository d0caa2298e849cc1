"""What the commands that check values share: their arguments, and the verdict in words."""

import argparse
import math
from typing import Any

from eqsat_fusion.check.comparison import Comparison
from eqsat_fusion.errors import Error


def add_check_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--inputs", metavar="FILE.npz", help="use these arrays, named after the inputs, as samples"
    )
    parser.add_argument(
        "--tolerance",
        type=float,
        metavar="T",
        help="let a float differ by T * (1 + its size); default: what rounding can explain",
    )


def require_check(arguments: argparse.Namespace) -> None:
    """Refuse a flag that would be ignored, or a tolerance under which nothing could fail."""
    tolerance, is_checked = arguments.tolerance, getattr(arguments, "check", True)
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise Error(f"--tolerance is {tolerance}; give a finite number, 0 or more, such as 1e-3")
    if tolerance is not None and not is_checked:
        raise Error("--tolerance is for the check; add --check")
    if arguments.inputs is not None and not (is_checked or getattr(arguments, "time", False)):
        raise Error("--inputs is for the check; add --check")


def check_data(comparison: Comparison) -> dict[str, Any]:
    error = comparison.max_error if math.isfinite(comparison.max_error) else None
    verdict = "passed" if comparison.ok else "failed" if comparison.is_judged else "inconclusive"
    return {
        "ok": comparison.ok,
        "verdict": verdict,
        "max_error": error,
        "message": comparison.message,
    }


def check_line(comparison: Comparison) -> str:
    verdict = check_data(comparison)["verdict"]
    return f"check {verdict if comparison.ok else verdict.upper()}: {comparison.message}"
