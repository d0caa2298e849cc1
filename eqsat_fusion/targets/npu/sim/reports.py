"""What the simulator reports of one kernel, or of several together."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from eqsat_fusion.fusion.plan import Cost, Kernel, Role
from eqsat_fusion.targets.npu.hardware import Hardware
from eqsat_fusion.targets.npu.isa.code import Code, Launch, bodies_of
from eqsat_fusion.targets.npu.isa.table import Routine
from eqsat_fusion.targets.npu.isa.uops import printable
from eqsat_fusion.targets.npu.sim.timing import Timeline

_SUMMED = ("launches", "cycles", "dram_bytes", "macs", "energy_pj", "roofline_cycles", "uops")
_LONGEST_LABEL = 44


@dataclass(frozen=True, kw_only=True)
class Report:
    name: str = ""  # the last tensor that the kernel stores
    ops: tuple[str, ...] = ()
    origins: tuple[str, ...] = ()
    on_host: bool = False  # if so, only its bodies are simulated, and the rest is assumed
    start: int = 0
    cycles: int
    launches: int
    dram_bytes: int
    predicted: Cost
    uops: int = 0
    macs: int = 0  # on the array
    utilization: float = 0.0  # of the array's MACs
    busy: Mapping[str, int] = field(default_factory=dict)  # cycles, by engine
    stalls: Mapping[str, int] = field(default_factory=dict)  # of the main engine, by cause
    bound: str = "host"  # what takes most of its cycles
    tiling: Mapping[str, int] = field(default_factory=dict)  # tile sizes by loop, outermost first
    peak_sram_bytes: int = 0
    energy_pj: float = 0.0
    roofline_cycles: int = 0  # the most that the array, vector unit or DRAM needs at its peak rate

    @property
    def roofline_distance(self) -> float:
        """How many times the roofline's cycles it takes."""
        return self.cycles / self.roofline_cycles if self.roofline_cycles else 1.0

    @property
    def macs_per_byte(self) -> float:
        return self.macs / max(1, self.dram_bytes)

    @property
    def macs_per_cycle(self) -> float:
        return self.macs / max(1, self.cycles)

    def to_dict(self) -> dict[str, Any]:
        derived = {"predicted": vars(self.predicted), "roofline_distance": self.roofline_distance}
        return vars(self) | derived


def _bound(timeline: Timeline, hardware: Hardware) -> str:
    busy = Counter(timeline.busy)
    channel = busy["load"] + busy["store"]
    is_at_bandwidth = 2 * timeline.totals.dram_bytes >= channel * hardware.dram.bytes_per_cycle
    cycles = {
        "array": busy["matrix"],
        "vector": busy["vector"],
        "bandwidth" if is_at_bandwidth else "transfers": channel,
    }
    waiting = timeline.cycles - hardware.launch_cycles - max(cycles.values())
    cycles |= {"launch": hardware.launch_cycles, "latency": waiting}
    return max(cycles, key=cycles.__getitem__)


def _launch_report(launch: Launch, timeline: Timeline, hardware: Hardware) -> Report:
    totals = timeline.totals
    roofline = max(
        totals.array_cycles,
        timeline.busy.get("vector", 0),
        totals.dram_bytes / hardware.dram.bytes_per_cycle,
    )
    return Report(
        cycles=timeline.cycles,
        launches=1,
        dram_bytes=totals.dram_bytes,
        predicted=launch.cost,
        uops=len(launch.routine.uops),
        macs=totals.macs,
        utilization=totals.array_cycles / max(1, timeline.cycles),
        busy=timeline.busy,
        stalls=timeline.stalls,
        bound=_bound(timeline, hardware),
        tiling=launch.tiling,
        peak_sram_bytes=timeline.peak_sram_bytes,
        energy_pj=totals.energy_pj,
        roofline_cycles=math.ceil(roofline - 1e-6),
    )


def step_reports(
    code: Code, timelines: Mapping[Routine, Timeline], hardware: Hardware
) -> Iterator[tuple[Kernel, Report]]:
    start = 0
    for step in code.steps:
        if step.role is Role.ALIAS:
            continue
        if isinstance(step, Launch):
            report = _launch_report(step, timelines[step.routine], hardware)
        else:
            parts = [(_host_report(step.own_cost, hardware), 1)]
            for body, trips in zip(bodies_of(step), step.trips, strict=True):
                parts += [(inner, trips) for _, inner in step_reports(body, timelines, hardware)]
            report = replace(total_report(parts), on_host=True)
        name = step.outputs[-1] if step.outputs else ""
        yield step, replace(report, name=name, ops=step.ops, origins=step.origins, start=start)
        start += report.cycles


def _host_report(cost: Cost, hardware: Hardware) -> Report:
    return Report(
        cycles=cost.cycles,
        launches=cost.launches,
        dram_bytes=cost.dram_bytes,
        predicted=cost,
        stalls={"host": cost.cycles},
        energy_pj=cost.dram_bytes * hardware.energy.dram_byte_pj,
        roofline_cycles=math.ceil(cost.dram_bytes / hardware.dram.bytes_per_cycle),
    )


def total_report(parts: Sequence[tuple[Report, int]]) -> Report:
    """Each part is a report and how often it runs."""
    sums: dict[str, Any] = {
        key: sum(getattr(report, key) * times for report, times in parts) for key in _SUMMED
    }
    at_peak = sum(report.utilization * report.cycles * times for report, times in parts)
    return Report(
        predicted=sum((report.predicted * times for report, times in parts), Cost()),
        utilization=at_peak / max(1, sums["cycles"]),
        busy=_added((report.busy, times) for report, times in parts),
        stalls=_added((report.stalls, times) for report, times in parts),
        bound=next(
            iter(_added(({report.bound: report.cycles}, times) for report, times in parts)), "host"
        ),
        peak_sram_bytes=max((report.peak_sram_bytes for report, _ in parts), default=0),
        **sums,
    )


def _added(tables: Iterable[tuple[Mapping[str, int], int]]) -> dict[str, int]:
    total = Counter[str]()
    for table, times in tables:
        total.update({key: cycles * times for key, cycles in table.items()})
    return dict(total.most_common())


def label(report: Report) -> str:
    text = printable("+".join(report.ops))
    return text if len(text) <= _LONGEST_LABEL else text[: _LONGEST_LABEL - 3] + "..."


def table(reports: Sequence[Report], total: Report) -> str:
    """One row for each set of equal kernels, costliest first, and the host's ops apart."""
    header = ("kernel", "launches", "cycles", "DRAM bytes", "peak SRAM", "array", "uJ", "/roofline")
    rows: list[tuple[str, ...]] = [(*header, "bound", "main stall", "layers")]
    for on_host in (False, True):
        groups: dict[Any, list[Report]] = {}
        for report in reports:
            if report.on_host == on_host:
                groups.setdefault((report.ops, report.cycles, report.dram_bytes), []).append(report)
        if groups and on_host:
            rows.append(("on the host, at assumed costs and trips:", *[""] * (len(rows[0]) - 1)))
        for first, *others in sorted(groups.values(), key=lambda g: -len(g) * g[0].cycles):
            rows.append((*_row(label(first), first, 1 + len(others)), _layers(first, *others)))
    rows.append((*_row("total", total, 1), ""))
    lines = aligned(rows, range(1, len(header)))
    stalls = ", ".join(f"{cause} {cycles:,}" for cause, cycles in total.stalls.items())
    return "\n".join([*lines, f"stalled cycles: {stalls or 'none'}"])


def by_kernel(reports: Sequence[Report]) -> str:
    """One row for each kernel in order, with its tiling as --tiling takes it."""
    rows = [("kernel", "cycles", "bound", "tiling", "layers")]
    for report in reports:
        name, layers = printable(report.name), printable(", ".join(report.origins))
        rows.append((name, f"{report.cycles:,}", report.bound, tiling_text(report.tiling), layers))
    return "\n".join(aligned(rows, [1]))


def tiling_text(tiling: Mapping[str, int]) -> str:
    return ",".join(f"{loop}={size}" for loop, size in tiling.items())


def aligned(rows: Sequence[Sequence[str]], figures: Container[int]) -> list[str]:
    """Lines of cells in columns. Those of `figures` are set to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            cell.rjust(widths[n]) if n in figures else cell.ljust(widths[n])
            for n, cell in enumerate(row)
        ).rstrip()
        for row in rows
    ]


def _layers(*reports: Report) -> str:
    first, *others = dict.fromkeys(name for report in reports for name in report.origins) or [""]
    first = printable(
        first if len(first) <= _LONGEST_LABEL else "..." + first[3 - _LONGEST_LABEL :]
    )
    return f"{first} and {len(others)} more" if others else first


def _row(name: str, report: Report, times: int) -> tuple[str, ...]:
    cause = max(report.stalls, key=report.stalls.__getitem__, default=None)
    return (
        name,
        f"{report.launches * times:,}",
        f"{report.cycles * times:,}",
        f"{report.dram_bytes * times:,}",
        f"{report.peak_sram_bytes:,}",
        f"{report.utilization:.0%}",
        f"{report.energy_pj * times / 1e6:,.1f}",
        f"{report.roofline_distance:.2f}",
        report.bound,
        "" if cause is None else f"{cause} {report.stalls[cause] / max(1, report.cycles):.0%}",
    )
