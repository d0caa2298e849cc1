"""A kernel as a loop nest, before tile sizes are chosen.

Walking back from the output tile through each op's regions gives every step its access: what is
loaded, what is recomputed (halos, pre-ops) and what must sit in SRAM. A step runs again only when
a loop that it depends on moves, so a tile that is still resident is never reloaded.
"""

from __future__ import annotations

import enum
import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy as np

from eqsat_fusion.fusion.extensions import extending, storage_sizes
from eqsat_fusion.fusion.target import Unschedulable, is_weight
from eqsat_fusion.ir.dims import ceil_div
from eqsat_fusion.ir.graph import Graph, Node
from eqsat_fusion.ir.ops.online_softmax import RESCALE, RUNNING_MAXIMUM, RUNNING_SUM, WEIGHTS
from eqsat_fusion.ir.ops.spec import Kind
from eqsat_fusion.ir.strided import Strided, whole
from eqsat_fusion.ir.tensor import Tensor
from eqsat_fusion.ir.types import widened
from eqsat_fusion.kernel.description import AccessMap, Product
from eqsat_fusion.targets.npu.hardware import Hardware
from eqsat_fusion.targets.npu.hardware.rates import Layout, Usage, itemsize
from eqsat_fusion.targets.npu.tiling import intervals
from eqsat_fusion.targets.npu.tiling.accumulators import accumulator_dtype
from eqsat_fusion.targets.npu.tiling.bands import Band
from eqsat_fusion.targets.npu.tiling.intervals import NO_LOOP, Access, Interval, Split


class Engine(enum.Enum):
    LOAD = "load"
    MATRIX = "matrix"
    VECTOR = "vector"
    STORE = "store"

    __hash__ = object.__hash__  # Enum's own is slow, and the search hashes these all the time


class LoopKind(enum.Enum):
    GRID = "grid"  # over the output's tiles
    REDUCTION = "reduction"  # over the chunks of a reduced axis
    DEPTH = "depth"  # over the chunks of a contraction's summed axis
    STRIP = "strip"  # over strips of the output's tile, once its products are done
    # Over a product's columns inside its depth loop, or along a held row.
    MICRO_PANEL = "micro_panel"


class Rows(enum.Enum):
    """How a reduction gets its rows, where the kernel needs their values again."""

    HELD = "held"  # whole, as is all that they are computed from
    FILLED = "filled"  # whole, but computed a micro-panel at a time
    STREAMED = "streamed"  # in chunks, and computed again for each reader: the least to hold


@dataclass(eq=False, slots=True)
class TileLoop:
    kind: LoopKind
    interval: Interval
    owner: Step | None = None  # the step whose own loop this is
    refines: int = NO_LOOP  # for micro-panels and strips: the loop whose tiles they cut

    @property
    def cuts_tiles(self) -> bool:
        """Whether it cuts a tile into parts of one width, and not its range into equal pieces."""
        return self.kind in (LoopKind.MICRO_PANEL, LoopKind.STRIP)

    def longest_tile(self, outer: Split) -> int:
        """Of those that it cuts, if the loop that it refines is split as `outer`."""
        return max(1, intervals.measure(self.interval.sources[0], outer)[1])

    def parts_of(self, width: int, outer: Split) -> Split:
        longest = self.longest_tile(outer)
        return Split(ceil_div(longest, width), min(width, longest), outer)


@dataclass(eq=False, slots=True)
class Operand:
    """What one op reads of another's tile. A one-element constant has no step."""

    tensor: Tensor
    access: Access
    step: Step | None = None


@dataclass(eq=False, slots=True)
class Step:
    """One access of one tensor: loaded, computed, or stored."""

    engine: Engine
    tensor: Tensor
    access: Access
    loops: frozenset[int]
    dtype: np.dtype
    node: Node | None = None  # what it computes; on a store, the activation
    operands: list[Operand] = field(default_factory=list)
    own_loops: list[int] = field(default_factory=list)  # outermost first
    written: Access = ()  # the part of `access` that one iteration of its own loops updates
    product: Product | None = None
    port: int = -1  # a transfer's tensor: the kernel's inputs, then its outputs
    view: Strided | None = None  # of that tensor's storage
    store: Step | None = None  # where an inner value is an output too
    usage: Usage = Usage.ACTIVATION
    itemsize: float = 0  # of its tile; for a store, of what it writes
    layout: Layout = Layout.STRIDED
    # The loop over its chunks. A product owns it, unless its sums are spilled.
    depth: int = NO_LOOP
    rescales: Step | None = None  # the step in whose tile it works, before each later chunk
    sums: Step | None = None  # a product's load of its tile of the output, which it starts from
    is_in_place: bool = False  # a load of what lies densely in SRAM already, which moves nothing
    sources: list[Step] = field(default_factory=list)  # the steps of its operands, and `sums`

    @property
    def operand_dtypes(self) -> list[np.dtype]:
        return [(operand.step or operand.tensor).dtype for operand in self.operands]

    @property
    def batch(self) -> Access:
        """Of a product, the axes along which it is several."""
        assert self.product is not None
        named = (*self.product.rows, self.product.columns)
        return tuple(interval for axis, interval in enumerate(self.access) if axis not in named)


@dataclass(frozen=True, eq=False)
class Banking:
    """The steps and loops of a banked product (see banking.py)."""

    step: Step
    held: Step | None  # the load of the left operand, if the array alone reads it
    columns: int
    depth: int
    micro_panels: int
    strips: int


@dataclass(frozen=True, eq=False)
class Online:
    """An online softmax, whose maximum and sum run in the depth loop of its product."""

    product: Step
    keys: int
    band: Band | None  # if chunks of keys are skipped


@dataclass(eq=False)
class Nest:
    loops: list[TileLoop]
    steps: list[Step]  # in the order in which they first run; the last is the output's store
    banking: Banking | None = None
    spilled: Step | None = None  # a product whose depth loop is in the grid (see sums.py)
    online: Online | None = None

    @property
    def band(self) -> Band | None:
        return self.online.band if self.online else None

    @property
    def grid(self) -> list[int]:
        """The loops around the output's store."""
        return [index for index, loop in enumerate(self.loops) if loop.owner is None]


def build_nest(
    graph: Graph,
    hardware: Hardware,
    rows: Rows = Rows.HELD,
    on_chip: frozenset[int] = frozenset(),
    strip_axis: int | None = None,
) -> Nest:
    """The nest of a graph of primitives.

    The ports `on_chip` are kept in SRAM between kernels. With a `strip_axis`, what follows the
    products runs in strips along that axis of the output.
    """
    nest = _Builder(graph, rows, on_chip).build(strip_axis)
    sizes: dict[tuple[np.dtype, Usage], float] = {}
    for step in nest.steps:
        kind = step.dtype, Usage.RESULT if step.engine is Engine.STORE else step.usage
        step.itemsize = sizes.get(kind) or sizes.setdefault(kind, itemsize(hardware, *kind))
    if hardware.dram.packed_weights or hardware.dram.channels_last:
        _lay_out(nest, hardware)
    return nest


def _lay_out(nest: Nest, hardware: Hardware) -> None:
    dram, image_ranks = hardware.dram, set()
    if dram.channels_last:
        nodes = [step.node for step in nest.steps if step.node]
        image_ranks = {node.output.type.rank for node in nodes if node.description.windows}
    for step in nest.steps:
        if step.view is None or (step.engine is Engine.LOAD and step.node):
            continue
        if step.usage is Usage.WEIGHT:
            step.layout = Layout.PACKED if dram.packed_weights else Layout.STRIDED
        elif len(step.access) in image_ranks and len(step.access) > 2:
            step.layout = Layout.PIXELS


def weights_of(graph: Graph) -> set[Tensor]:
    """A kernel's weights, and what it computes from them alone."""
    weights = set(filter(is_weight, graph.inputs))
    for node in graph.nodes if weights else ():
        if all(x in weights or x.constant is not None for x in node.inputs):
            weights.add(node.output)
    return weights


def stored_part(graph: Graph, output: int) -> tuple[Tensor, Strided]:
    """What is written of an output, and where: all of it, or the tail of an extension."""
    tensor = graph.outputs[output][1]
    view = Strided.dense(tensor.type.sizes)
    if (concat := extending(graph, output)) is None:
        return tensor, view
    (head, tail), axis = concat.inputs, concat.attrs["axis"]
    return tail, Strided(tail.type.sizes, view.strides, head.type.sizes[axis] * view.strides[axis])


class _Builder:
    def __init__(self, graph: Graph, rows: Rows, on_chip: frozenset[int]) -> None:
        self.graph = graph
        self.frugal = rows is Rows.STREAMED
        self.fills_rows = rows is Rows.FILLED
        self.row_axes: dict[Tensor, int] = {}  # of the tensors that are reduced whole
        self.on_chip = on_chip
        self.strips = NO_LOOP
        self.weights = weights_of(graph)
        self.loops: list[TileLoop] = []
        self.requests: dict[Tensor, list[Operand]] = defaultdict(list)
        self.steps: dict[Tensor, list[Step]] = {}
        # Views of an input become the strides of a load.
        self.stored = {
            tensor: (port, Strided.dense(storage_sizes(tensor)).crop(whole(tensor.type.sizes)))
            for port, tensor in enumerate(graph.inputs)
        }
        readers = Counter(tensor for node in graph.nodes for tensor in set(node.inputs))
        self.reread = {tensor for tensor, count in readers.items() if count > 1}
        for node in graph.nodes:
            if node.spec.restride and node.inputs[0] in self.stored:
                port, view = self.stored[node.inputs[0]]
                if restrided := node.spec.restride(node.attrs, view):
                    self.stored[node.output] = (port, restrided)
            if not self.reread.isdisjoint(node.inputs):
                self.reread.add(node.output)
        self.online = _online_product(graph)
        if self.online:  # no sum over the keys holds them whole
            keys = self.online.inputs[0].shape[-1]
            self.reread -= {n.output for n in graph.nodes if n.description.extents == (keys,)}

    def build(self, strip_axis: int | None) -> Nest:
        root = self._root_store(strip_axis)
        for tensor in [node.output for node in reversed(self.graph.nodes)] + self.graph.inputs:
            self.steps[tensor] = self._steps_for(tensor, root)
        for index in range(len(self.graph.outputs) - 1):
            self._store_inner(*stored_part(self.graph, index), len(self.graph.inputs) + index)
        order: dict[Step, None] = {}
        _visit(root, order)
        nest = Nest(self.loops, list(order))
        if self.online:
            _run_online(nest, self.steps[self.online.output][0])
        return nest

    def _root_store(self, strip_axis: int | None) -> Step:
        """Trailing views become the store's strides, and a cheap activation rides on it."""
        output, view = stored_part(self.graph, -1)
        tensor = output
        while tensor not in self.stored and (undone := _undo(tensor.producer, view)):
            tensor, view = tensor.producer.inputs[0], undone
        activation = None
        if tensor.producer and tensor.producer.spec.on_store:
            activation, tensor = tensor.producer, tensor.producer.inputs[0]
        # An axis that its op computes whole, such as a pair of statistics, is not looped over.
        alignment = (tensor not in self.stored and _alignment(tensor)) or (1,) * len(view.shape)
        access = tuple(
            self._loop(LoopKind.GRID, size) if unit < size else intervals.fixed(0, size)
            for size, unit in zip(view.shape, alignment, strict=True)
        )
        if strip_axis is not None:
            self.strips = len(self.loops)
            access = self._sliced(access, strip_axis, LoopKind.STRIP)
        port = len(self.graph.inputs) + len(self.graph.outputs) - 1
        step = Step(Engine.STORE, output, access, self._loops_of(access), output.dtype, activation)
        step.port, step.view, step.operands = port, view, [self._request(tensor, access)]
        return step

    def _store_inner(self, tensor: Tensor, view: Strided, port: int) -> None:
        sizes = tensor.type.sizes
        for step in self.steps.get(tensor, ()):
            if all(map(intervals.covers, step.access, sizes)):
                step.store = Step(Engine.STORE, tensor, step.access, step.loops, tensor.dtype)
                step.store.port, step.store.view = port, view
                step.store.operands = [Operand(tensor, step.access, step)]
                return
        raise Unschedulable(f"the kernel does not compute all of {tensor.name}")

    def _loop(self, kind: LoopKind, size: int, owner: Step | None = None) -> Interval:
        if size == 1:
            return intervals.fixed(0, 1)
        return self._add_loop(TileLoop(kind, Interval(len(self.loops), 0, size), owner))

    def _add_loop(self, loop: TileLoop) -> Interval:
        if loop.owner is not None:
            loop.owner.own_loops.append(len(self.loops))
        self.loops.append(loop)
        return loop.interval

    def _loops_of(self, access: Access) -> frozenset[int]:
        direct = {interval.loop for interval in access} - {NO_LOOP}
        return frozenset((direct | {self.loops[loop].refines for loop in direct}) - {NO_LOOP})

    def _request(self, tensor: Tensor, access: Access) -> Operand:
        operand = Operand(tensor, access)
        if tensor.constant is None:
            self.requests[tensor].append(operand)
        return operand

    def _steps_for(self, tensor: Tensor, root: Step) -> list[Step]:
        """One step for each group of readers that can share a tile."""
        node = None if tensor in self.stored else tensor.producer
        sizes = tensor.type.sizes
        alignment = node and _alignment(tensor)
        is_in_place = node is None and self._lies_densely_on_chip(tensor)
        groups: list[tuple[Access, list[Operand]]] = []
        for operand in sorted(self.requests[tensor], key=_moving_axes):
            access = tuple(intervals.fixed(0, n) for n in sizes) if is_in_place else operand.access
            if node and self.strips != NO_LOOP and node.spec.kind is Kind.CONTRACTION:
                access = self._without_strips(access)
            if alignment:
                access = tuple(map(intervals.widened, access, alignment, sizes))
            for index, (held, readers) in enumerate(groups):
                shared: Access | None = held
                if not intervals.contains(held, access):
                    shared = None if self.frugal or alignment else intervals.joined(held, access)
                if shared is not None:
                    groups[index] = (shared, [*readers, operand])
                    break
            else:
                groups.append((access, [operand]))
        steps = []
        for access, readers in groups:
            step = Step(Engine.LOAD, tensor, access, self._loops_of(access), tensor.dtype, node)
            step.written = access
            if tensor in self.weights:
                step.usage = Usage.WEIGHT
            if node is None:
                (step.port, step.view), step.is_in_place = self.stored[tensor], is_in_place
            else:
                self._compute(step, node, is_root=tensor is root.operands[0].tensor)
            for operand in readers:
                operand.step = step
            steps.append(step)
        return steps

    def _lies_densely_on_chip(self, tensor: Tensor) -> bool:
        port, view = self.stored[tensor]
        if port not in self.on_chip or tensor.type.size != self.graph.inputs[port].type.size:
            return False
        return view.reshape([tensor.type.size]) == Strided.dense([tensor.type.size])

    def _compute(self, step: Step, node: Node, is_root: bool) -> None:
        spec, shapes, regions = node.spec, node.shapes, node.regions
        step.product = spec.product(node.attrs, *shapes)
        step.engine = Engine.MATRIX if step.product else Engine.VECTOR
        kind = LoopKind.REDUCTION
        if spec.kind is Kind.CONTRACTION:
            kind, step.dtype, step.usage = LoopKind.DEPTH, widened(step.dtype), Usage.ACCUMULATOR
        # A reduction of values that the kernel needs again takes whole rows, to read them once.
        streams = kind is LoopKind.DEPTH or self.frugal or is_root or node.output not in self.reread
        chunks: dict[int, Interval] = {}
        if self.online and node.op in (RUNNING_MAXIMUM, RUNNING_SUM):
            step.depth, step.usage = self.steps[self.online.output][0].depth, Usage.ACCUMULATOR
            step.loops, chunks[0] = step.loops | {step.depth}, self.loops[step.depth].interval
            step.dtype = accumulator_dtype(node) if node.op == RUNNING_SUM else step.dtype
        for maps, operand in zip(regions, node.inputs, strict=True):
            for axis, (region, size) in enumerate(zip(maps, operand.type.sizes, strict=True)):
                if streams and region.reduced is not None and region.reduced not in chunks:
                    chunks[region.reduced] = self._loop(kind, size, step)
                elif self.fills_rows and not streams and region.reduced is not None:
                    self.row_axes[operand] = axis
        if kind is LoopKind.REDUCTION and step.own_loops:
            step.dtype, step.usage = accumulator_dtype(node), Usage.ACCUMULATOR
        if step.product and step.own_loops:
            step.depth = step.own_loops[0]
        if step.product and step.own_loops and step.product.columns is not None:
            # The right operand streams a few columns at a time past a held left operand.
            self._cut_into_micro_panels(step, step.product.columns)
        row = self.row_axes.get(node.output)
        if row is not None and spec.kind is Kind.ELEMENTWISE and step.access[row].loop == NO_LOOP:
            self._cut_into_micro_panels(step, row)

        def needed(region: AccessMap, size: int) -> Interval:
            if region.axis is not None:
                return intervals.through(step.written[region.axis], region, size)
            return chunks.get(
                -1 if region.reduced is None else region.reduced, intervals.fixed(0, size)
            )

        accesses = [tuple(map(needed, *pair)) for pair in zip(regions, shapes[1:], strict=True)]
        if spec.kind is Kind.GATHER:
            if node.inputs[0] not in self.stored:
                raise Unschedulable("a gather reads its data from DRAM")
            step.engine, (step.port, step.view) = Engine.LOAD, self.stored[node.inputs[0]]
            if node.inputs[0] in self.weights:
                step.usage = Usage.WEIGHT
            step.operands.append(Operand(node.inputs[0], accesses[0]))
        first = len(step.operands)
        step.operands += map(self._request, node.inputs[first:], accesses[first:])

    def _cut_into_micro_panels(self, step: Step, axis: int) -> None:
        columns = step.access[axis]
        outer = None if columns.loop == NO_LOOP else self.loops[columns.loop].kind
        if columns.high - columns.low > 1 and outer not in (LoopKind.DEPTH, LoopKind.MICRO_PANEL):
            step.written = self._sliced(step.access, axis, LoopKind.MICRO_PANEL, step)

    def _sliced(
        self, access: Access, axis: int, kind: LoopKind, owner: Step | None = None
    ) -> Access:
        interval = intervals.micro_panels(access[axis], len(self.loops))
        self._add_loop(TileLoop(kind, interval, owner, access[axis].loop))
        return (*access[:axis], interval, *access[axis + 1 :])

    def _without_strips(self, access: Access) -> Access:
        whole = tuple(
            filter(None, (intervals.unsliced(interval, self.strips) for interval in access))
        )
        if len(whole) < len(access):
            raise Unschedulable("a stencil cannot read a product in strips")
        return whole


def _online_product(graph: Graph) -> Node | None:
    weights: set[Tensor] = set()
    for node in graph.nodes:
        if node.op == WEIGHTS or (weights and not weights.isdisjoint(node.inputs)):
            if node.spec.kind is Kind.CONTRACTION:
                return node
            if node.op != RUNNING_SUM:
                weights.add(node.output)
    return None


def _run_online(nest: Nest, product: Step) -> None:
    """For each chunk of keys, the product and the sum are rescaled and then take its weights."""
    ops = RUNNING_MAXIMUM, WEIGHTS, RUNNING_SUM
    parts = [step for step in nest.steps if step.node and step.node.op in ops]
    if len(parts) != len(ops) or sum(step.node is product.node for step in nest.steps) > 1:
        raise Unschedulable("its readers need different tiles of an online softmax")
    top, weights, total = parts
    assert top.node is not None
    added = [_rescaling(product, top), _rescaling(total, top), total]
    product.sources += added
    nest.steps.remove(total)
    place = nest.steps.index(product)
    nest.steps[place:place] = added
    (rows, keys), band = weights.access[-2:], top.node.attrs["band"]
    stores_keys = any(step.store and keys.loop in step.loops for step in nest.steps)
    is_plain = rows.loop == NO_LOOP or (
        nest.loops[rows.loop].kind is LoopKind.GRID
        and all(loop.refines != rows.loop for loop in nest.loops)
    )
    skips = band and is_plain and not stores_keys
    nest.online = Online(product, keys.loop, Band(rows, keys, *band) if skips else None)


def _rescaling(step: Step, top: Step) -> Step:
    scratch = Graph()
    x, maximum = (scratch.add_input("x", each.tensor.type) for each in (step, top))
    node = x.apply(RESCALE, maximum).producer
    result = Step(Engine.VECTOR, step.tensor, step.access, step.loops | top.loops, step.dtype, node)
    result.operands = [Operand(each.tensor, each.access, each) for each in (step, top)]
    result.written, result.usage, result.rescales = step.access, step.usage, step
    result.sources = [top]
    return result


def _alignment(tensor: Tensor) -> tuple[int, ...] | None:
    node = tensor.producer
    return node and node.description.alignment


def _moving_axes(operand: Operand) -> tuple[int, int]:
    """Sorts the larger tiles first, so that the smaller can be found inside them."""
    moving = sum(
        (interval.loop != NO_LOOP) + intervals.is_micro_panel(interval)
        for interval in operand.access
    )
    return moving, -math.prod(interval.high - interval.low for interval in operand.access)


def _undo(node: Node | None, view: Strided) -> Strided | None:
    """Where a view's input goes when its output goes to `view`, if it only reorders elements."""
    if node is None or node.spec.kind is not Kind.VIEW:
        return None
    if node.spec.keeps_order:
        return view.reshape(node.inputs[0].type.sizes)
    order = node.description.permutation(*node.shapes)
    return None if order is None else view.transpose(order)


def _visit(step: Step, order: dict[Step, None]) -> None:
    if step not in order:
        step.sources = [operand.step for operand in step.operands if operand.step is not None]
        for source in step.sources:
            _visit(source, order)
        order[step] = None
        if step.store is not None:
            step.store.sources, order[step.store] = [step], None
