"""Plans a graph of symbolic sizes, under a request that was made for the graph at fixed ones."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace

from eqsat_fusion.egraph.snapshot import Snapshot
from eqsat_fusion.errors import Error
from eqsat_fusion.fusion.names import places
from eqsat_fusion.fusion.objective import CostFunction
from eqsat_fusion.fusion.plan import Kernel, Plan
from eqsat_fusion.fusion.planner import Planner, Request
from eqsat_fusion.ir.dims import Shape, nominal


def symbolic_plan(snapshot: Snapshot, request: Request) -> Plan:
    request = replace(
        request, keep=_present(snapshot, request.keep), inline=_present(snapshot, request.inline)
    )
    if function := request.objective.function:
        sized = _at_sizes(function, snapshot.graph.nominal_sizes)
        request = replace(request, objective=replace(request.objective, function=sized))
    if request.inline:
        with suppress(Error):  # a reader that was folded at fixed sizes may need the tensor stored
            return Planner(snapshot, request).select(snapshot).plan
    return Planner(snapshot, replace(request, inline=())).select(snapshot).plan


def _present(snapshot: Snapshot, names: Iterable[str]) -> tuple[str, ...]:
    found = []
    for name in names:
        with suppress(Error):
            places(snapshot, name)
            found.append(name)
    return tuple(found)


def _at_sizes(function: CostFunction, sizes: Mapping[str, int]) -> CostFunction:
    """A user's cost function computes with numbers."""

    def sized(shapes: Iterable[Shape | None]) -> tuple[Shape | None, ...]:
        return tuple(shape and tuple(nominal(dim, sizes) for dim in shape) for shape in shapes)

    def cost(kernel: Kernel) -> float:
        inputs, outputs = sized(kernel.input_shapes), sized(kernel.output_shapes)
        return function(replace(kernel, input_shapes=inputs, output_shapes=outputs))

    return cost
