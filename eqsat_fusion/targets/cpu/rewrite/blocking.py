"""Gives tall products an axis for blocks of rows, along which a kernel's stages can run in step."""

from eqsat_fusion.ir.graph import Graph, Node
from eqsat_fusion.ir.ops import Kind
from eqsat_fusion.ir.tensor import Tensor
from eqsat_fusion.targets.cpu.hints import is_fixed
from eqsat_fusion.targets.cpu.rewrite.basics import rewritten
from eqsat_fusion.targets.cpu.rewrite.forms import is_matmul

TALL = 512
# Each block reads the weights again.
BLOCK_ROWS = range(48, 129)


def in_row_blocks(graph: Graph) -> Graph:
    """(…, rows, columns) becomes (…, blocks, rows, columns), for the ops that go row by row."""
    products = [node for node in graph.live_nodes() if is_matmul(node)]
    rows = max(
        (node.output.type.sizes[-2] for node in products if is_fixed(node.output.shape[-2])),
        default=0,
    )
    # Register tiles have four or six rows.
    heights = [n for n in BLOCK_ROWS if rows % n == 0]
    if rows < TALL or not heights:
        return graph
    height = min(heights, key=lambda n: (n % 4 > 0, n % 6 > 0, n))
    blocked: dict[Tensor, Tensor] = {}

    def split(x: Tensor) -> Tensor:
        if x.ndim < 2 or x in blocked:
            return blocked.get(x, x)
        *batch, length, width = x.shape
        return x.reshape(*batch, *((1, 1) if length == 1 else (rows // height, height)), width)

    def visit(node: Node, x: Tensor, *others: Tensor) -> Tensor:
        if not _goes_by_rows(node, rows):
            return x.apply(node.op, *others, **node.attrs)
        if is_matmul(node):
            result = split(x).apply(node.op, others[0][..., None, :, :])
        elif node.spec.kind is Kind.REDUCTION:
            result = split(x).apply(
                node.op, *map(split, others), **node.attrs.replace(axes=(node.output.ndim,))
            )
        else:
            result = split(x).apply(node.op, *map(split, others), **node.attrs)
        whole = result.reshape(node.output.shape)
        blocked[whole] = result
        return whole

    return rewritten(graph, visit)


def _goes_by_rows(node: Node, rows: int) -> bool:
    if node.output.shape[-2:-1] != (rows,):
        return False
    if node.spec.kind is Kind.REDUCTION:
        return node.attrs["keepdims"] and node.attrs["axes"] == (node.output.ndim - 1,)
    return is_matmul(node) or node.spec.kind is Kind.ELEMENTWISE
