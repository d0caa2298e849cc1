"""A sweep from its arguments to its table and files."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from eqsat_fusion.errors import Error
from eqsat_fusion.files import PathLike, replacing
from eqsat_fusion.fusion.objective import CostFunction
from eqsat_fusion.fusion.planner import Extractor
from eqsat_fusion.sweeps.grid import Point, grid_points
from eqsat_fusion.sweeps.journal import Journal
from eqsat_fusion.sweeps.runner import Runner
from eqsat_fusion.sweeps.spec import read_spec
from eqsat_fusion.sweeps.table import CSV_NAME, SweepTable, row_of
from eqsat_fusion.sweeps.tasks import Figures
from eqsat_fusion.sweeps.workers import Cluster, Processes

MAX_WORKERS = 1024


def sweep(
    models: Any,
    *,
    extractors: Iterable[Extractor] | None = None,
    rule_sets: Mapping[str, Mapping[str, Any]] | None = None,
    hardware: Any = None,
    vary: Mapping[str, Any] | None = None,
    time_limit: float | None = None,
    simulate: bool | None = None,
    schedule: str | Iterable[str] | None = None,
    objective: str | Iterable[str] | None = None,
    cost: CostFunction | Iterable[CostFunction | None] | None = None,
    out: PathLike | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    retry_failed: bool = False,
    progress: bool = True,
) -> SweepTable:
    """Optimize each model under each rule set, for each machine, with each extractor.

    `models` is a list of models, or the path of a sweep's TOML file, whose values the other
    arguments replace. `vary` gives lists of hardware values by dotted key, and of sizes by
    "dims.NAME". With `out`, each point is saved there as it finishes, and points that are already
    there are not run again.
    """
    axes = {
        "extractors": extractors,
        "rule_sets": rule_sets,
        "hardware": hardware,
        "vary": vary,
        "time_limit": time_limit,
        "simulate": simulate,
        "schedule": schedule,
        "objective": objective,
        "cost": cost,
    }
    given = {name: value for name, value in axes.items() if value is not None}
    is_file = isinstance(models, str | Path) and Path(models).suffix.lower() == ".toml"
    points = file_points(models, given) if is_file else grid_points(models, **given)
    folder = None if out is None else Path(out)
    return run_points(points, folder, workers, scheduler, retry_failed, progress)


def file_points(path: PathLike, replacements: Mapping[str, Any]) -> list[Point]:
    spec = read_spec(path)
    try:
        return grid_points(**{**spec, **replacements})
    except Error as error:
        raise Error(f"{path}: {error}") from None


def run_points(
    points: list[Point],
    folder: Path | None,
    workers: int | None,
    scheduler: str | None,
    retry_failed: bool,
    progress: bool,
) -> SweepTable:
    if workers is not None and (type(workers) is not int or not 1 <= workers <= MAX_WORKERS):
        raise Error(f"workers is {workers!r}; give a number of processes, 1 to {MAX_WORKERS}")
    journal = Journal(folder)
    known = journal.figures
    done = {key for key in known if known[key]["status"] == "ok" or not retry_failed}
    owed = {point.key: point for point in points if point.key not in done}
    table = SweepTable([], computed=len(owed))
    try:
        with ExitStack() as stack:
            local = stack.enter_context(closing(Processes(workers)))
            is_remote = scheduler is not None and bool(owed)
            pool = stack.enter_context(closing(Cluster(str(scheduler)))) if is_remote else local
            total = len({point.key for point in points})
            advance = stack.enter_context(_bar(total, total - len(owed), progress))
            table.saturations = Runner(owed.values(), journal, local, pool, advance).run()
    finally:
        table.rows = [row_of(p.settings(), known[p.key]) for p in points if p.key in known]
        if folder is not None and table.rows:
            table.save(folder / CSV_NAME)
    if folder is not None:
        plots = {"extraction.png": table.plot_extraction(), "hardware.png": table.plot_hardware()}
        for name, figure in plots.items():
            save_plot(figure, folder / name)
    return table


def save_plot(figure: Any, path: Path) -> None:
    with replacing(path) as temporary:
        figure.savefig(temporary, dpi=120)


@contextmanager
def _bar(total: int, completed: int, is_shown: bool) -> Iterator[Callable[[Figures], None]]:
    """A bar in a terminal or a notebook. A log gets a line for each tenth."""
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True)
    is_live = is_shown and (console.is_terminal or console.is_jupyter)
    columns = *progress.Progress.get_default_columns(), progress.MofNCompleteColumn()
    failed = 0
    with progress.Progress(*columns, console=console, disable=not is_live) as bar:
        task = bar.add_task("sweep", total=total, completed=completed)

        def advance(figures: Figures) -> None:
            nonlocal completed, failed
            completed, failed = completed + 1, failed + (figures["status"] != "ok")
            label = f"sweep ({failed:,} failed)" if failed else "sweep"
            bar.update(task, completed=completed, description=label)
            if is_shown and not is_live and completed * 10 // total > (completed - 1) * 10 // total:
                console.out(f"{label}: {completed:,} of {total:,} points", highlight=False)

        yield advance
        bar.refresh()  # in a notebook, rich leaves the last frame undrawn
