"""Writes a simulation as a Chrome trace: a track of kernels, and one for each engine."""

import json
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from eqsat_fusion.files import PathLike, replacing
from eqsat_fusion.targets.npu.hardware import Hardware
from eqsat_fusion.targets.npu.isa.code import Launch
from eqsat_fusion.targets.npu.isa.hazards import ENGINES
from eqsat_fusion.targets.npu.isa.uops import BoundUop
from eqsat_fusion.targets.npu.sim.reports import Report, label
from eqsat_fusion.targets.npu.sim.timing import Timeline

TRACKS = ("kernels", *(engine.value for engine in ENGINES), "host")


class Run(NamedTuple):
    """A launch with its timeline, or a host op with neither."""

    report: Report
    launch: Launch | None = None
    timeline: Timeline | None = None


def write_trace(path: PathLike, runs: Sequence[Run], hardware: Hardware) -> None:
    header = {"name": "process_name", "ph": "M", "pid": 1, "args": {"name": hardware.name}}
    with replacing(path) as temporary, temporary.open("w", encoding="ascii") as file:
        file.write(f'{{"displayTimeUnit": "ns", "traceEvents": [\n{json.dumps(header)}')
        file.writelines(f",\n{event}" for event in _events(runs, hardware))
        file.write("\n]}\n")


def _events(runs: Sequence[Run], hardware: Hardware) -> Iterator[str]:
    def nanoseconds(cycle: int) -> int:
        return round(cycle * 1000 / hardware.clock_mhz)

    def event(name: str, track: int, start: int, end: int, arguments: str = "") -> str:
        # Viewers keep whole nanoseconds. Rounding both ends keeps neighbours from overlapping.
        first, last = nanoseconds(start), nanoseconds(end)
        times = f'"ts":{first / 1000},"dur":{(last - first) / 1000}'
        return f'{{"name":{json.dumps(name)},"ph":"X","pid":1,"tid":{track},{times}{arguments}}}'

    for track, name in enumerate(TRACKS, 1):
        for key, args in (("name", {"name": name}), ("sort_index", {"sort_index": track})):
            yield json.dumps(
                {"name": f"thread_{key}", "ph": "M", "pid": 1, "tid": track, "args": args}
            )
    for report, launch, timeline in runs:
        track = len(TRACKS) if report.on_host else 1
        arguments = f',"args":{json.dumps(report.to_dict())}'
        yield event(label(report), track, report.start, report.start + report.cycles, arguments)
        if launch is not None and timeline is not None:
            columns = timeline.engines, timeline.starts + report.start, timeline.ends + report.start
            rows = zip(launch.routine.uops, *(column.tolist() for column in columns), strict=True)
            for uop, engine, start, end in rows:
                yield event(str(BoundUop(uop, launch.tensors, True)), engine + 2, start, end)
