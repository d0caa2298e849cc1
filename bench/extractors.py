"""What the search buys: by extractor, by the number of cuts kept, and by when algebra is chosen."""

from statistics import geometric_mean

from matplotlib.figure import Figure

import eqsat_fusion as ef
from bench.common import PAGE, ROOT, arguments, model_paths, publish, table
from eqsat_fusion.extract import EXTRACTORS
from eqsat_fusion.targets.onnx.export import runtime_graph

CUTS = (1, 2, 4, 8, 16)
ALGEBRA = [path.stem for path in (ROOT / "rules").glob("*.egg") if "fuse_" not in path.name]
NO_LIMIT = 600.0
BY_EXTRACTOR = """## Extractors on real models

On `npu`, from the same candidates. A cell is the predicted cycles, then the simulated cycles, each
as a ratio to `auto`'s, then the seconds of extraction."""
BY_CUTS = """### Cuts kept for each tensor

Predicted cycles as a ratio to those at the default, 8.
Seconds are for enumerating and extracting, over all the models."""
BY_ORDER = """### What saturation buys

Predicted cycles as a ratio to choosing algebra and kernels together, which `optimize` does.
"Algebra first" extracts the program that the ONNX export would choose, but with no
Attention op, and then only fuses it. Below 1, the few cuts that are kept served it better."""


def _fresh(saturated: ef.Saturated, cuts: int) -> ef.Result:
    """Under another name the machine is tiled afresh, so the seconds are comparable."""
    machine = ef.Hardware.load("npu").with_values({"name": f"npu, {cuts} cuts"})
    return saturated.extract(machine, time_limit=NO_LIMIT, cuts=cuts)


def _ratios(columns: list[str], by_model: dict[str, list[float]], *more: list[str]) -> str:
    means = [geometric_mean(column) for column in zip(*by_model.values(), strict=True)]
    rows = [
        [name, *(f"{ratio:.3f}" for ratio in ratios)]
        for name, ratios in {**by_model, "geometric mean": means}.items()
    ]
    return table(["model", *columns], [*rows, *more])


def _plot(points: dict[str, list[tuple[float, float]]]) -> None:
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    for (extractor, pairs), marker in zip(points.items(), "o^sx+", strict=True):
        axes.scatter(*zip(*pairs, strict=True), label=extractor, marker=marker, alpha=0.75)
    axes.set(xscale="log", xlabel="seconds of extraction", ylabel="predicted cycles / auto's")
    axes.legend(title="a point is a model")
    figure.savefig(PAGE.with_name("extractors.png"), dpi=90)


def main() -> None:
    rows, by_cuts, by_order = [], {}, {}
    points: dict[str, list[tuple[float, float]]] = {extractor: [] for extractor in EXTRACTORS}
    seconds = dict.fromkeys(CUTS, 0.0)
    for name, path in model_paths(arguments(__doc__)).items():
        saturated = ef.saturate(path, time_limit=NO_LIMIT)
        results = {cuts: _fresh(saturated, cuts) for cuts in CUTS}
        best = saturated.extract(results[CUTS[-1]].hardware, time_limit=NO_LIMIT)
        by_cuts[name] = [result.cost.cycles / best.cost.cycles for result in results.values()]
        for cuts, result in results.items():
            seconds[cuts] += result.seconds["candidates"] + result.seconds["extract"]
        simulated, cells = best.simulate().cycles, []
        for extractor in EXTRACTORS:
            result = saturated.extract(best.hardware, extractor)
            ratio, taken = result.cost.cycles / best.cost.cycles, result.seconds["extract"]
            points[extractor].append((taken, ratio))
            is_same = result.cost == best.cost
            cycles = simulated if is_same else result.simulate().cycles
            cells.append(f"{ratio:.3f} / {cycles / simulated:.3f} / {taken:.2f}")
        rows.append([name, *cells])
        staged = (
            ef.optimize(graph, without=ALGEBRA, time_limit=NO_LIMIT)
            for graph in (saturated.graph, runtime_graph(saturated.snapshot, patterns=False))
        )
        by_order[name] = [result.cost.cycles / best.cost.cycles for result in staged]
        print(*rows[-1], by_cuts[name], by_order[name], flush=True)
    _plot(points)
    parts = [
        BY_EXTRACTOR,
        table(["model", *EXTRACTORS], rows),
        "![Cost against time for each extractor](extractors.png)",
        BY_CUTS,
        _ratios(
            list(map(str, CUTS)), by_cuts, ["seconds", *(f"{s:.0f}" for s in seconds.values())]
        ),
        BY_ORDER,
        _ratios(["no algebra", "algebra first"], by_order),
    ]
    publish("extractors", "\n\n".join(parts))


if __name__ == "__main__":
    main()
