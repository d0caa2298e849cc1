"""LSTM and CumSum, as loops over one cell of table ops."""

from collections.abc import Sequence

from onnx import helper

from eqsat_fusion import ops
from eqsat_fusion.frontends.onnx.convert.registry import converts, converts_natively
from eqsat_fusion.frontends.onnx.foreign import Lstm, Scan
from eqsat_fusion.frontends.onnx.importer.opaque import add_foreign, foreign_for, output_types
from eqsat_fusion.frontends.onnx.importer.scope import NOT_IN_TABLE, Site
from eqsat_fusion.frontends.onnx.limits import ASSUMED_TRIPS
from eqsat_fusion.frontends.onnx.protos import onnx_dtype
from eqsat_fusion.ir.constants import Constant
from eqsat_fusion.ir.dims import Dim, Symbolic
from eqsat_fusion.ir.evaluate import fold
from eqsat_fusion.ir.graph import Graph
from eqsat_fusion.ir.tensor import Tensor
from eqsat_fusion.ir.types import HALVES, Attrs, TensorType


def _of_direction(stacked: Constant, side: int, start: int, count: int) -> Constant:
    """`count` rows of one direction's weights or biases."""
    rest = stacked.type.sizes[2:]
    starts, sizes = (side, start, *[0] * len(rest)), (1, count, *rest)
    rows = fold("Slice", Attrs(starts=starts, sizes=sizes, steps=(1,) * len(sizes)), [stacked])
    return fold("Reshape", Attrs(shape=sizes[1:]), [rows])


def _cell(name: str, batch: Dim, parameters: Sequence[Constant], side: int) -> Graph:
    cell, (w, r, *biases) = Graph(name), parameters
    dtype, hidden = w.type.dtype, r.type.sizes[2]
    x = cell.add_input("x", TensorType((batch, w.type.sizes[2]), dtype))
    h, c = (cell.add_input(state, TensorType((batch, hidden), dtype)) for state in "hc")

    def matrix(label: str, stacked: Constant) -> Tensor:
        rows = _of_direction(stacked, side, 0, 4 * hidden)
        return cell.add_constant(label, fold("Transpose", Attrs(perm=(1, 0)), [rows]))

    gates = x @ matrix("w", w) + h @ matrix("r", r)
    for bias in biases:
        halves = [_of_direction(bias, side, start, 4 * hidden) for start in (0, 4 * hidden)]
        gates += cell.add_constant("bias", fold("Add", Attrs(), halves))
    entering, leaving, keeping, candidate = ops.split(gates, 4, axis=1)
    memory = ops.sigmoid(keeping) * c + ops.sigmoid(entering) * ops.tanh(candidate)
    cell.output("next_h", ops.sigmoid(leaving) * ops.tanh(memory))
    cell.output("next_c", memory)
    for node in cell.nodes:
        node.origins = (name,)
    return cell


@converts("LSTM")
def _lstm(site: Site) -> Sequence[Tensor | None]:
    types, _ = output_types(site)
    sides = 2 if site.attrs.get("direction") == "bidirectional" else 1
    usual = (b"Sigmoid", b"Tanh", b"Tanh") * sides
    site.require(
        site.attrs.get("activations", usual) == usual and "clip" not in site.attrs,
        "it clips, or has other activations",
    )
    site.require(
        not site.attrs.get("input_forget") and site.x.ndim == 3,
        "it couples its input and forget gates",
    )
    site.require(
        site.input(4) is None and site.input(7) is None, "it has sequence lengths or peepholes"
    )
    site.require(site.x.dtype not in HALVES, "in half precision, its parts would each round")
    given = [tensor for tensor in site.inputs[1:4] if tensor is not None]
    parameters = [tensor.constant for tensor in given if tensor.constant is not None]
    site.require(
        len(parameters) == len(given) and given[1].ndim == 3, "its weights are not constants"
    )
    hidden = given[1].type.sizes[2]
    expected = [(4 * hidden, site.x.shape[2]), (4 * hidden, hidden), (8 * hidden,)]
    site.require(
        all(t.shape == (sides, *shape) for t, shape in zip(given, expected, strict=False)),
        "its weights do not match its input",
    )
    steps, batch = site.x.shape[:2][:: -1 if site.attrs.get("layout") else 1]
    trips = ASSUMED_TRIPS if isinstance(steps, Symbolic) else steps
    bodies = [_cell(site.name, batch, parameters, side) for side in range(sides)]
    foreign = foreign_for(site, Lstm, body_trips=(trips,) * sides)
    return add_foreign(site, foreign, site.operands, types, bodies)


@converts_natively("CumSum")
def _cumulative_sum(site: Site) -> Tensor:
    """A Scan adds in the order that runtimes do, and is linear in the length as no mask is."""
    x = site.x
    site.require(x.dtype not in HALVES and x.ndim and 0 not in x.shape, NOT_IN_TABLE)
    (axis,) = site.axes([site.number(1)])
    perm = (axis, *(other for other in range(x.ndim) if other != axis))
    rows = site.add("Transpose", x, perm=perm) if axis else x
    row = TensorType(rows.shape[1:], x.dtype)
    cell = Graph(site.name)
    before = cell.add_input("total", row)
    after = cell.add("Add", [before, cell.add_input("x", row)], origins=(site.name,))
    cell.output("next_total", after)
    cell.output("y", before if site.attrs.get("exclusive") else after)
    way = [int(bool(site.attrs.get("reverse")))]
    directions = {"scan_input_directions": way, "scan_output_directions": way}
    names = [site.tensor_name() + suffix for suffix in (":total", ":sums")]
    proto = helper.make_node("Scan", ["total", "x"], names, num_scan_inputs=1, **directions)  # type: ignore[arg-type]
    scan = Scan(proto, site.run.model.opsets)
    scan.body_trips = (
        ASSUMED_TRIPS if isinstance(x.shape[axis], Symbolic) else x.type.sizes[axis],
    )
    scan.stacked = [(onnx_dtype(x.dtype), [d if isinstance(d, int) else None for d in row.shape])]
    zeros = site.add("Expand", site.scalar(0, x.dtype), shape=row.shape)
    _, sums = add_foreign(site, scan, [zeros, rows], [row, rows.type], [cell])
    assert sums is not None
    back = tuple(map(perm.index, range(x.ndim)))
    return site.add("Transpose", sums, perm=back) if axis else sums
