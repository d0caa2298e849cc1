"""A result in figures: the before-and-after table, and the same as plain data."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict
from typing import Any

from eqsat_fusion.api.outcome import Outcome, op_count
from eqsat_fusion.fusion.plan import Role, host_reason

GROWTH_RULE = "allow-larger-weights"


def rows(result: Outcome) -> list[tuple[str, int, int]]:
    """(what, before, after)"""
    before, after = result.baseline, result.cost
    found = [
        ("ops", op_count(result.baseline_plan), op_count(result.plan)),
        ("launches", before.launches, after.launches),
        ("DRAM bytes", before.dram_bytes, after.dram_bytes),
        ("cycles", before.cycles, after.cycles),
    ]
    if result.objective == "energy":
        found.append(("energy, pJ", before.energy_pj, after.energy_pj))
    return found


def _opaque(result: Outcome) -> Counter[str]:
    return Counter(kernel.ops[0] for kernel in result.kernels if kernel.role is Role.HOST)


def _opaque_by_reason(result: Outcome) -> dict[str, Counter[str]]:
    found: dict[str, Counter[str]] = {}
    for kernel in result.kernels:
        if kernel.role is Role.HOST:
            found.setdefault(host_reason(kernel.node), Counter())[kernel.ops[0]] += 1
    return found


def _counted(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count} {op}" for op, count in counts.items())


def _out_of_time(result: Outcome, is_exported: bool) -> list[str]:
    """The searches that the time limit ended."""
    saturated = result.saturated
    snapshots = [saturated.snapshot, *([saturated.symbolic_snapshot] if is_exported else [])]
    stages = {
        "saturation": any(snapshot.stop_reason == "time_limit" for snapshot in snapshots),
        "extraction": result.is_out_of_time,
    }
    return [stage for stage, is_late in stages.items() if is_late]


def _law_notes(result: Outcome, is_exported: bool) -> Iterator[tuple[str, str]]:
    """An export chooses its own forms, so any law that found one counts."""
    saturated = result.saturated
    snapshot = saturated.symbolic_snapshot if is_exported else saturated.snapshot
    used = {*result.rules, *(snapshot.matches if is_exported else ())}
    laws = sorted(({*used, *snapshot.matches} & snapshot.terms.law_rules) - {GROWTH_RULE})
    if unused := [law for law in laws if law not in result.rules]:
        yield (
            "other forms",
            f"those of {', '.join(unused)} are not in this plan, but may be exported",
        )
    if laws and saturated.nominal_sizes:
        caveat = "they are right at every size, but at others may be slower"
        yield "sizes decide", f"the forms of {', '.join(laws)} suit the nominal sizes; {caveat}"
    if GROWTH_RULE in used:
        before, after = result.weight_bytes
        growth = (
            f"{before:,} bytes become {after:,} ({after / max(before, 1) - 1:+.1%}) in the plan"
        )
        yield "weights", f"{growth}, to save time; --without {GROWTH_RULE} keeps them from growing"


def _users_rules(result: Outcome) -> dict[str, dict[str, Any]]:
    snapshot = result.saturated.snapshot
    drops = result.saturated.rule_drops
    return {
        name: {"applied": snapshot.matches[name], "dropped": drops.get(name, {})}
        for name in snapshot.users_rules
    }


def _matches(applied: int, dropped: Mapping[str, int]) -> str:
    total = applied + sum(dropped.values())
    text = f"matched {total:,} time{'s' * (total != 1)}" if total else "never matched"
    return "; ".join([text, *(f"{count:,} dropped, as {why}" for why, count in dropped.items())])


def notes(result: Outcome, is_exported: bool = False) -> list[tuple[str, str]]:
    """(topic, text), for below the table."""
    saturated = result.saturated
    sizes = ", ".join(f"{name}={size}" for name, size in saturated.nominal_sizes.items())
    by_label: dict[str, list[str]] = {}
    for rule, label in result.rules.items():
        by_label.setdefault(label, []).append(rule)
    absence = saturated.graph.absence()
    gap = "" if result.gap is None else f", gap {result.gap:.2%}"
    late = " and ".join(_out_of_time(result, is_exported))
    advice = "the result is valid, but a higher --time-limit or time_limit= may find a better one"
    is_plain = not result.changed and not is_exported  # a file can shrink where the plan does not
    found = [
        ("nominal sizes", sizes and f"{sizes} (assumed for costs; bind them with --dim or dims=)"),
        ("no values", absence and f"it can be timed, but not run or written ({absence})"),
        *_law_notes(result, is_exported),
        ("recognised", _counted(result.recognised)),
        *(("opaque", f"{_counted(ops)} ({why})") for why, ops in _opaque_by_reason(result).items()),
        *((f"{label} rules", ", ".join(rules)) for label, rules in sorted(by_label.items())),
        *((f"rule {name}", _matches(**counts)) for name, counts in _users_rules(result).items()),
        ("saturation", f"{saturated.stop_reason}, {saturated.node_count:,} e-nodes"),
        ("objective", "" if result.objective == "cycles" else result.objective),
        ("extraction", result.method + gap),
        ("time limit", late and f"{late} ran out of time; {advice}"),
        ("changed", "no: there was nothing to rewrite or fuse" if is_plain and not late else ""),
    ]
    return [(topic, text) for topic, text in found if text]


def compared(what: str, before: int, after: int) -> tuple[str, ...]:
    return what, f"{before:,}", f"{after:,}", f"{after / before:.2f}" if before else ""


def table(title: str, lines: Iterable[tuple[str, ...]]) -> str:
    """Each line has a label, and its cells for before, after and the ratio."""
    cells = [(title, "before", "after", "ratio"), *lines]
    first, *widths = (max(len(row[column]) for row in cells) for column in range(4))
    joined = (
        "  ".join([what.ljust(first), *map(str.rjust, rest, widths)]) for what, *rest in cells
    )
    return "\n".join(map(str.rstrip, joined))


def as_text(result: Outcome, is_exported: bool = False) -> str:
    """If the result `is_exported`, the table follows that of the file."""
    title = f"{'plan on' if is_exported else 'on'} {result.hardware.name}"
    lines = (f"{topic}: {text}" for topic, text in notes(result, is_exported))
    return "\n".join([table(title, (compared(*row) for row in rows(result))), "", *lines])


def as_data(result: Outcome, is_exported: bool = False) -> dict[str, Any]:
    reasons: dict[str, list[str]] = {}
    for reason, ops in _opaque_by_reason(result).items():
        for op in ops:
            reasons.setdefault(op, []).append(reason)
    saturated = result.saturated
    return {
        "hardware": result.hardware.name,
        "objective": result.objective,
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
        "opaque_reasons": reasons,
        "out_of_time": _out_of_time(result, is_exported),
        "rules": result.rules,
        "your_rules": _users_rules(result),
        "weight_bytes": dict(zip(("before", "after"), result.weight_bytes, strict=True)),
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
