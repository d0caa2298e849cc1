"""LSTM, as a loop over one cell of table ops."""

from collections.abc import Sequence

from eqsat_fusion import ops
from eqsat_fusion.frontends.onnx.convert.registry import converts
from eqsat_fusion.frontends.onnx.foreign import Lstm
from eqsat_fusion.frontends.onnx.importer.opaque import add_foreign, foreign_for, output_types
from eqsat_fusion.frontends.onnx.importer.scope import Site
from eqsat_fusion.frontends.onnx.limits import ASSUMED_TRIPS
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
