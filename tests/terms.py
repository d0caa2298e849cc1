"""Tensor programs as immutable terms, which are easy to rewrite and to write as ONNX.

Each term has two shapes: at the nominal value of the program's symbolic size, and at a second one.
"""

import math
from dataclasses import dataclass, field

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper, shape_inference

OPSET = 20
SYMBOLS = {"batch": (1, 3), "sequence": (128, 77)}
LAYERS = ("MatMul", "Conv", "ConvTranspose")  # each takes a bias as a third operand
VIEWS = ("Reshape", "Unsqueeze")


@dataclass(eq=False)
class Term:
    op: str
    args: tuple = ()
    attributes: dict = field(default_factory=dict)
    shapes: tuple = ()
    values: tuple | None = None  # at both sizes, where they are known

    @property
    def shape(self):
        return self.shapes[0]

    @property
    def rank(self):
        return len(self.shape)

    @property
    def size(self):
        return math.prod(self.shape)

    @property
    def value(self):
        return self.values[0]

    @property
    def is_constant(self):
        return self.op == "Constant"

    def is_symbolic(self, axis):
        return self.shapes[0][axis] != self.shapes[1][axis]

    def is_unit(self, axis):
        """Whether it broadcasts along an axis, which is counted from the end."""
        return self.rank < -axis or all(shape[axis] == 1 for shape in self.shapes)

    def dim(self, axis):
        """A size, or its symbol."""
        sizes = tuple(shape[axis] for shape in self.shapes)
        return next((name for name, pair in SYMBOLS.items() if pair == sizes), sizes[0])

    def on(self, *args):
        """The same op on other operands; those left out stay."""
        return op(self.op, *args, *self.args[len(args) :], **self.attributes)


def placeholder(name, *dims):
    shapes = tuple(zip(*(SYMBOLS.get(dim, (dim, dim)) for dim in dims), strict=True))
    return Term("Input", (), {"name": name}, shapes)


def constant(value, **notes):
    array = np.asarray(value)
    array = array.astype("float32" if array.dtype.kind == "f" else "int64")
    return Term("Constant", (), notes, (array.shape,) * 2, (array,) * 2)


def op(name, *operands, **attributes):
    args = tuple(x if x is None or isinstance(x, Term) else constant(x) for x in operands)
    given = args[:2] if name == "MatMul" else args
    named = {f"x{index}": x for index, x in enumerate(given) if x}
    inputs = [f"x{index}" if x else "" for index, x in enumerate(given)]
    node, shapes = helper.make_node(name, inputs, ["y"], **attributes), []
    for which in range(2):
        types, data = {}, {}
        for key, x in named.items():
            kind = helper.np_dtype_to_tensor_dtype(x.value.dtype) if x.values else TensorProto.FLOAT
            types[key] = helper.make_tensor_type_proto(kind, x.shapes[which])
            if x.values and x.size < 9:
                data[key] = numpy_helper.from_array(x.values[which])
        schema = onnx.defs.get_schema(name, OPSET)
        found = shape_inference.infer_node_outputs(schema, node, types, data)["y"]
        shapes.append(tuple(dim.dim_value for dim in found.tensor_type.shape.dim))
    return Term(name, args, attributes, tuple(shapes))


def reshape(x, *dims):
    return op("Reshape", x, [-1 if dim in SYMBOLS else dim for dim in dims])


def transpose(x, *perm):
    """By default, of the last two axes."""
    return op("Transpose", x, perm=list(perm) or [*range(x.rank - 2), x.rank - 1, x.rank - 2])


def expand(x, like):
    """Repeat x to another term's shape, on all axes but the last."""
    if like.shapes[0][:-1] == like.shapes[1][:-1]:
        return op("Expand", x, [*like.shape[:-1], 1])
    leading = Term("Shape", (like,), {"end": -1}, ((like.rank - 1,),) * 2)
    values = tuple(np.array([*shape[:-1], 1]) for shape in like.shapes)
    target = Term("Concat", (leading, constant([1])), {"axis": 0}, ((like.rank,),) * 2, values)
    return op("Expand", x, target)


def walk(root):
    """Every term once, operands first."""
    seen = {}

    def visit(term):
        if term and term not in seen:
            for x in term.args:
                visit(x)
            seen[term] = None

    visit(root)
    return list(seen)


def rewritten(root, change):
    """`change(old, new)` gives each term's replacement; `new` already has the new operands."""
    done = {None: None}
    for term in walk(root):
        args = tuple(done[x] for x in term.args)
        same = args == term.args
        new = term if same else Term(term.op, args, term.attributes, term.shapes, term.values)
        done[term] = change(term, new)
        assert done[term].shapes == term.shapes
    return done[root]


def weight_count(root):
    return sum(x.size for x in walk(root) if x.is_constant and x.value.dtype.kind == "f")


def work(root):
    """Multiply-adds, and 32 for each element read or written. It stands for no machine."""
    total = 0
    for term in walk(root):
        if term.args and term.op not in (*VIEWS, "Shape"):
            total += 32 * (term.size + sum(x.size for x in term.args if x))
        if term.op in ("MatMul", "Gemm"):
            total += term.size * term.args[0].shape[-1]
        elif term.op in LAYERS:
            positions = term if term.op == "Conv" else term.args[0]
            total += positions.size * math.prod(term.args[1].shape[1:])
    return total


def to_onnx(root):
    names, nodes, inputs, weights = {None: ""}, [], [], []

    def declared(term):
        dims = [term.dim(axis) for axis in range(term.rank)]
        return helper.make_tensor_value_info(names[term], TensorProto.FLOAT, dims)

    for index, term in enumerate(walk(root)):
        name = names[term] = "y" if term is root else term.attributes.get("name", f"t{index}")
        operands = [names[x] for x in term.args]
        if term.op == "Input":
            inputs.append(declared(term))
        elif term.is_constant:
            weights.append(numpy_helper.from_array(term.value, name))
        elif term.op == "MatMul" and len(operands) == 3:
            nodes.append(helper.make_node("MatMul", operands[:2], [f"{name}_product"]))
            nodes.append(helper.make_node("Add", [f"{name}_product", operands[2]], [name]))
        else:
            nodes.append(helper.make_node(term.op, operands, [name], **term.attributes))
    graph = helper.make_graph(nodes, "program", inputs, [declared(root)], weights)
    return helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", OPSET)])


def listing(root):
    """One line for each op, with its shape. Large constants show as their shapes."""
    names, lines = {None: "_"}, []
    for term in walk(root):
        shape = ",".join(str(term.dim(axis)) for axis in range(term.rank))
        if term.is_constant:
            names[term] = str(term.value.round(3).tolist()) if term.size < 6 else f"w[{shape}]"
            continue
        names[term] = f"t{len(lines)}"
        parts = [names[x] for x in term.args] + [f"{k}={v}" for k, v in term.attributes.items()]
        lines.append(f"{names[term]}[{shape}] = {term.op}({', '.join(parts)})")
    return "\n".join(lines)
