"""The top of the pipeline."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from eqsat_fusion.api.arguments import names
from eqsat_fusion.api.collector import no_full_collections
from eqsat_fusion.api.result import Result
from eqsat_fusion.api.saturated import Saturated
from eqsat_fusion.api.saturation import Settings
from eqsat_fusion.errors import checked_seconds
from eqsat_fusion.files import PathLike
from eqsat_fusion.frontends.onnx.file.model import Dims, Shapes, Source
from eqsat_fusion.frontends.torch import exported
from eqsat_fusion.fusion.objective import CostFunction, Objective
from eqsat_fusion.fusion.planner import Extractor
from eqsat_fusion.targets.npu.hardware import Hardware

if TYPE_CHECKING:
    import torch

__all__ = ["Result", "Saturated", "optimize", "saturate"]

SATURATION_SHARE = 0.6  # of `optimize`'s time limit, so that some is always left to choose kernels

Examples: TypeAlias = Sequence[Any] | Mapping[str, Any] | None


def saturate(
    graph: Source | torch.nn.Module | torch.export.ExportedProgram,
    dims: Dims = None,
    shapes: Shapes = None,
    math: str = "reassociate",
    rules: Iterable[PathLike] = (),
    without: Iterable[str] = (),
    time_limit: float = 10.0,
    *,
    node_limit: int | None = None,
    iteration_limit: int | None = None,
    inputs: Examples = None,
) -> Saturated:
    """Fill an e-graph with the equal forms of `graph`. This half does not depend on hardware."""
    settings = Settings(
        math,
        names("rules", rules),
        names("without", without),
        checked_seconds(time_limit),
        node_limit,
        iteration_limit,
    )
    return Saturated(exported(graph, inputs), dims, shapes, settings)


@no_full_collections()
def optimize(
    graph: Source | torch.nn.Module | torch.export.ExportedProgram,
    hardware: PathLike | Hardware = "npu",
    dims: Dims = None,
    shapes: Shapes = None,
    math: str = "reassociate",
    extractor: Extractor = "auto",
    rules: Iterable[PathLike] = (),
    without: Iterable[str] = (),
    keep: Iterable[str] = (),
    inline: Iterable[str] = (),
    time_limit: float = 10.0,
    *,
    cost: CostFunction | None = None,
    cuts: int | None = None,
    objective: str = "cycles",
    inputs: Examples = None,
) -> Result:
    """The cheapest fused program for `graph`: an ef.Graph, an onnx.ModelProto or a model's path.

    It may also be an ExportedProgram, or a torch.nn.Module with its example `inputs`.
    `dims` and `shapes` bind symbolic sizes. `rules` adds rule files and `without` leaves rules
    out. Tensors in `keep` are stored, and those in `inline` never are. `objective` is what the
    kernels and their tilings minimise: "cycles", "dram_bytes" or "energy"; a `cost` function takes
    its place. `cuts` is how many fused kernels are tried for each tensor.
    """
    Hardware.load(hardware)  # a mistake in these should not wait for saturation
    Objective(objective, cost)
    share = SATURATION_SHARE * checked_seconds(time_limit)
    saturated = saturate(graph, dims, shapes, math, rules, without, share, inputs=inputs)
    left = max(0.0, time_limit - saturated.seconds["saturate"])
    return saturated.extract(
        hardware, extractor, keep, inline, left, cost=cost, cuts=cuts, objective=objective
    )
