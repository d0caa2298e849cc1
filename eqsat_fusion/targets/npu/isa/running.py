"""The verifier's part for the online softmax, whose maximum is read before it is complete.

Weights belong to the chunk that the maximum had last taken. A sum or a product may take them only
as that same chunk, and after it has been rescaled for that chunk, once.
"""

from dataclasses import dataclass

from eqsat_fusion.ir.ops import OPS, Kind
from eqsat_fusion.ir.ops.online_softmax import RESCALE, RUNNING_MAXIMUM, WEIGHTS
from eqsat_fusion.targets.npu.isa.faults import Fault
from eqsat_fusion.targets.npu.isa.uops import Tile, Uop
from eqsat_fusion.targets.npu.tiling.bands import kept_keys


@dataclass(eq=False, slots=True)
class _Stage:
    """A maximum after one of its chunks."""

    number: int
    of: int
    keys: tuple[int, int]


class RunningSoftmax:
    """Each table goes by SRAM address. The verifier proves that the right tile lies there."""

    def __init__(self) -> None:
        self.maxima: dict[int, _Stage] = {}
        self.weights: dict[int, _Stage] = {}
        self.rescaled: dict[int, _Stage] = {}

    def owed(self, uop: Uop, tile: Tile) -> int:
        """The chunks that a tile must still lack when the uOp reads it."""
        if uop.operation is None or not (stage := self.maxima.get(uop.tiles[-1].address)):
            return 0
        if tile is not uop.tiles[-1]:
            return stage.of - stage.number if uop.operation.op == RESCALE else 0
        is_weighted = any(self.weights.get(other.address) is stage for other in uop.tiles)
        is_early = is_weighted or uop.operation.op in (WEIGHTS, RESCALE)
        return stage.of - stage.number - 1 if is_early else 0

    def rescale(self, uop: Uop) -> None:
        stage = self.maxima.get(uop.tiles[-1].address) if uop.tiles else None
        if stage is None or uop.tiles[0] != uop.target or uop.target.box != uop.target.held:
            raise Fault("it does not rescale a whole tile in place, by a running maximum")
        if self.rescaled.get(uop.target.address) is stage:
            raise Fault("it rescales its tile twice for one chunk")
        self.rescaled[uop.target.address] = stage

    def follow(self, uop: Uop, target: Tile) -> bool:
        """Whether the uOp reduces a chunk of keys, whose place among the others is then proven."""
        op = uop.operation and uop.operation.op
        weighted = [tile for tile in uop.tiles if tile.address in self.weights]
        stage = self.weights[weighted[0].address] if weighted else None
        if op == WEIGHTS and uop.tiles:
            stage = self.maxima.get(uop.tiles[-1].address)
            if stage is None or stage.keys != target.box[-1]:
                raise Fault("its scores are not those that the maximum took last")
        earlier = self.maxima.pop(target.address, None)
        self.weights.pop(target.address, None)
        if op == RUNNING_MAXIMUM:
            self.maxima[target.address] = _next_stage(uop, earlier)
            return True
        if stage is None or op is None:
            return False
        if OPS[op].kind is Kind.ELEMENTWISE:
            self.weights[target.address] = stage
            return False
        if (*uop.chunk[:2], weighted[0].box[-1]) != (stage.number, stage.of, stage.keys):
            raise Fault("its chunk is not the one that its weights belong to")
        if stage.number and self.rescaled.get(target.address) is not stage:
            raise Fault(f"it adds chunk {stage.number} to a tile that was not rescaled for it")
        return True


def _next_stage(uop: Uop, earlier: _Stage | None) -> _Stage:
    assert uop.operation is not None
    (number, of, _), (_, attrs, (_, shape)) = uop.chunk, uop.operation
    if not uop.tiles or len(shape) < 2 or len(attrs["band"]) not in (0, 2):
        raise Fault("it has no rows of scores, or its band is not a pair of diagonals")
    (*_, rows, keys), (below, above) = uop.tiles[0].box, attrs["band"] or (-shape[-2], shape[-1])
    low, high = kept_keys(rows, below, above, shape[-1])
    follows = earlier is not None and earlier.keys[1] == keys[0] if number else keys[0] <= low
    if not follows or (number == of - 1 and keys[1] < high):
        raise Fault("its chunks leave out or repeat keys that the mask keeps")
    return _Stage(number, of, keys)
