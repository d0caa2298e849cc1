"""A model in a saturated e-graph, from which plans are extracted and which can be asked."""

from __future__ import annotations

import copy
import logging
from collections.abc import Iterable
from pathlib import Path

from eqsat_fusion import explore
from eqsat_fusion.api.arguments import checked_count, names
from eqsat_fusion.api.result import Result, target_for
from eqsat_fusion.api.saturation import Saturation
from eqsat_fusion.display import Drawable
from eqsat_fusion.egraph import Step, prove
from eqsat_fusion.egraph.snapshot import ENode
from eqsat_fusion.errors import Error, checked_seconds, unknown
from eqsat_fusion.files import PathLike
from eqsat_fusion.frontends.onnx.load import load_graph
from eqsat_fusion.fusion.candidates import DEFAULT_CUTS
from eqsat_fusion.fusion.names import class_names, locate, tensor_named
from eqsat_fusion.fusion.objective import CostFunction, Objective
from eqsat_fusion.fusion.plan import Kernel
from eqsat_fusion.fusion.planner import Extractor, Planner, Request
from eqsat_fusion.fusion.target import Target
from eqsat_fusion.ir.graph import Graph
from eqsat_fusion.ir.tensor import Tensor
from eqsat_fusion.targets.npu.hardware import Hardware

log = logging.getLogger("eqsat_fusion")


class Saturated(Saturation, Drawable):
    """Made by `ef.saturate`."""

    _target: tuple[Hardware, Target] | None = None

    def extract(
        self,
        hardware: PathLike | Hardware = "npu",
        extractor: Extractor = "auto",
        keep: Iterable[str] = (),
        inline: Iterable[str] = (),
        time_limit: float = 10.0,
        *,
        cost: CostFunction | None = None,
        cuts: int | None = None,
        objective: str = "cycles",
    ) -> Result:
        """The cheapest plan for one machine. The arguments are those of `ef.optimize`."""
        machine = Hardware.load(hardware)
        request = Request(
            self._target_for(machine),
            Objective(objective, cost),
            extractor,
            names("keep", keep),
            names("inline", inline),
            DEFAULT_CUTS if cuts is None else checked_count("cuts", cuts),
            checked_seconds(time_limit),
        )
        log.info("choosing kernels among %s e-nodes", f"{self.node_count:,}")
        sources = dict(self._sources)
        if not isinstance(hardware, Hardware):
            sources[Path(hardware).absolute()] = "the hardware file"
        return Result(self, machine, request, sources)

    def tensor(self, name: str) -> Tensor:
        """A tensor of the model, from which to build expressions for `equal`."""
        return _tensor_in(self.graph, name)

    def forms(self, name: str) -> list[str]:
        """The equal ways to compute a tensor, each as one op on other tensors."""
        snapshot, eclass = locate(self.snapshot, name)
        labels = class_names(snapshot)

        def operand(child: int) -> str:
            constant = snapshot.classes[child].constant
            is_number = constant is not None and constant.type.size == 1 and not constant.absence
            return str(constant.value().reshape(())) if constant and is_number else labels[child]

        def written(node: ENode) -> str:
            arguments = [*map(operand, node.children), *[repr(node.attrs)] * bool(node.attrs)]
            return f"{node.op}({', '.join(arguments)})"

        return [written(node) for node in snapshot.classes[eclass].nodes] or [operand(eclass)]

    def candidates(self, name: str, hardware: PathLike | Hardware = "npu") -> list[Kernel]:
        """The kernels that could store a tensor, cheapest first."""
        snapshot, eclass = locate(self.snapshot, name)
        planner = Planner(self.snapshot, Request(self._target_for(Hardware.load(hardware))))
        enumeration = planner.enumerate(snapshot, also=(eclass,))
        enumeration.pricer.names = class_names(snapshot, [name])
        found = map(enumeration.pricer.kernel, enumeration.candidates.get(eclass, []))
        return sorted(found, key=lambda kernel: kernel.cost.cycles)

    def equal(self, one: str | Tensor, other: str | Tensor) -> bool:
        """Whether the rules prove two tensors equal. Each is a name, or an expression."""
        return self.prove(one, other) is not None

    def prove(self, one: str | Tensor, other: str | Tensor) -> list[Step] | None:
        """The steps from one tensor to the other, or None if the rules do not connect them."""
        graphs = {side.graph for side in (one, other) if isinstance(side, Tensor)} or {self.graph}
        if len(graphs) > 1:
            raise Error("the two expressions belong to different graphs; build both in one")
        question = copy.copy(graphs.pop())
        sides = [s if isinstance(s, Tensor) else _tensor_in(question, s) for s in (one, other)]
        if all(side in self.snapshot.class_of for side in sides):
            steps = prove(self.snapshot, *sides)
            if steps is not None or sides[0].type != sides[1].type:
                return steps
        question.outputs = [(side.name, side) for side in sides]
        answer = self.settings.saturate(load_graph(question), fusion=False, is_question=True)
        return prove(answer, *(tensor for _, tensor in answer.graph.outputs))

    def show(
        self,
        around: str | None = None,
        size: int | None = None,
        hardware: PathLike | Hardware | None = "npu",
    ) -> explore.View:
        """The `size` e-classes nearest to `around`, with what `hardware` extracts highlighted."""
        if hardware is None:
            return explore.egraph_view(self.snapshot, around=around, size=size)
        return self.extract(hardware).show_egraph(around, size)

    def _target_for(self, hardware: Hardware) -> Target:
        """Only the last machine's prices are kept: a sweep visits hundreds."""
        if self._target is None or self._target[0] != hardware:
            self._target = hardware, target_for(hardware)
        return self._target[1]

    def __repr__(self) -> str:
        return (
            f"<Saturated: {len(self.snapshot.classes):,} e-classes, {self.node_count:,} e-nodes, "
            f"{len(self.snapshot.iterations)} iterations, stop reason {self.stop_reason}>"
        )


def _tensor_in(graph: Graph, name: str) -> Tensor:
    tensor = tensor_named(graph, name) if isinstance(name, str) else None
    if tensor is None:
        raise unknown("tensor or node", name, graph.tensors)
    return tensor
