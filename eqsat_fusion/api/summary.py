"""A result in figures: the before-and-after table, and the same as plain data."""

from __future__ import annotations

from collections import Counter
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from eqsat_fusion.fusion.plan import Plan, Role

if TYPE_CHECKING:
    from eqsat_fusion.api.result import Result


def op_count(plan: Plan) -> int:
    return sum(len(step.ops) + sum(map(op_count, step.bodies)) for step in plan.steps)


def rows(result: Result) -> list[tuple[str, int, int]]:
    """(what, before, after)"""
    before, after = result.baseline, result.cost
    return [
        ("ops", op_count(result.baseline_plan), op_count(result.plan)),
        ("launches", before.launches, after.launches),
        ("DRAM bytes", before.dram_bytes, after.dram_bytes),
        ("cycles", before.cycles, after.cycles),
    ]


def _opaque(result: Result) -> Counter[str]:
    return Counter(kernel.ops[0] for kernel in result.kernels if kernel.role is Role.HOST)


def notes(result: Result) -> list[tuple[str, str]]:
    """(topic, text), for below the table."""
    saturated = result.saturated
    sizes = ", ".join(f"{name}={size}" for name, size in saturated.nominal_sizes.items())
    by_label: dict[str, list[str]] = {}
    for rule, label in result.rules.items():
        by_label.setdefault(label, []).append(rule)
    gap = "" if result.gap is None else f", gap {result.gap:.2%}"
    found = [
        ("nominal sizes", sizes and f"{sizes} (assumed for costs; bind them with --dim or dims=)"),
        ("recognised", ", ".join(f"{count} {op}" for op, count in result.recognised.items())),
        ("opaque", ", ".join(f"{count} {op}" for op, count in _opaque(result).items())),
        *((f"{label} rules", ", ".join(rules)) for label, rules in sorted(by_label.items())),
        ("saturation", f"{saturated.stop_reason}, {saturated.node_count:,} e-nodes"),
        ("extraction", result.method + gap),
        ("changed", "" if result.changed else "no: there was nothing to rewrite or fuse"),
    ]
    return [(topic, text) for topic, text in found if text]


def as_text(result: Result) -> str:
    cells = [(f"on {result.hardware.name}", "before", "after", "ratio")] + [
        (what, f"{before:,}", f"{after:,}", f"{after / before:.2f}" if before else "")
        for what, before, after in rows(result)
    ]
    first, *widths = (max(len(row[column]) for row in cells) for column in range(4))
    lines = ["  ".join([what.ljust(first), *map(str.rjust, rest, widths)]) for what, *rest in cells]
    return "\n".join([*lines, "", *(f"{topic}: {text}" for topic, text in notes(result))])


def as_data(result: Result) -> dict[str, Any]:
    saturated = result.saturated
    return {
        "hardware": result.hardware.name,
        "baseline": {"ops": op_count(result.baseline_plan), **asdict(result.baseline)},
        "cost": {"ops": op_count(result.plan), **asdict(result.cost)},
        "changed": result.changed,
        "gap": result.gap,
        "method": result.method,
        "stop_reason": saturated.stop_reason,
        "e_nodes": saturated.node_count,
        "nominal_sizes": saturated.nominal_sizes,
        "recognised": result.recognised,
        "opaque": dict(_opaque(result)),
        "rules": result.rules,
        "seconds": result.seconds,
        "kernels": [
            {
                "ops": kernel.ops,
                "origins": kernel.origins,
                "inputs": kernel.inputs,
                "outputs": kernel.outputs,
                "cost": asdict(kernel.cost),
            }
            for kernel in result.kernels
        ],
    }
