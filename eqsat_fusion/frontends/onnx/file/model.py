"""A model as it was given: parsed and checked once, and imported at any sizes."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx
import onnx.parser
from google.protobuf.message import DecodeError
from onnx import ModelProto, ValueInfoProto

from eqsat_fusion.errors import Error, unknown
from eqsat_fusion.files import PathLike, Sources, read_text
from eqsat_fusion.frontends.onnx import limits
from eqsat_fusion.frontends.onnx.file.functions import inlined
from eqsat_fusion.frontends.onnx.file.structure import check_limits, opsets_of
from eqsat_fusion.frontends.onnx.file.weights import Weights
from eqsat_fusion.frontends.onnx.file.wire import read_detached
from eqsat_fusion.frontends.onnx.fitting import mask_lengths
from eqsat_fusion.frontends.onnx.protos import first_line, initializers, nested_nodes, tensor_type
from eqsat_fusion.ir.constants import Constant
from eqsat_fusion.ir.dims import NOMINAL_SIZE, Dim, Symbolic, substitute, symbol, symbols
from eqsat_fusion.ir.graph import Graph
from eqsat_fusion.ir.types import TensorType

Dims: TypeAlias = Mapping[str, int] | None
Shapes: TypeAlias = Mapping[str, Sequence[int]] | None
TEXT_SUFFIXES = (".onnxtxt", ".onnxtext")
THE_MODEL = "the model"  # among a run's sources, the one that its output may replace
# What exporters write for a dimension that has no name. Two of these need not be equal.
_NO_NAMES = ("", "?", "none", "-1", "*", "unk", "unknown", "dynamic")


@dataclass(eq=False, repr=False)
class Model:
    """`content` is a builder's graph, or a message whose large data `weights` may hold."""

    content: ModelProto | Graph
    input_types: dict[str, TensorType]
    defaults: dict[str, Constant]
    path: Path | None = None
    opsets: dict[str, int] = field(default_factory=dict)
    weights: Weights = field(default_factory=lambda: Weights(None))
    # The whole message, with its functions and data, unless it is a binary file at `path`.
    original: ModelProto | None = None
    sources: Sources = field(default_factory=dict)  # its file, and every file that it refers to
    example_sizes: dict[str, int] = field(default_factory=dict)  # nominal ones, if it has its own

    def sizes(self, dims: Dims = None, shapes: Shapes = None) -> dict[str, int]:
        """The size of each symbol that `dims` or `shapes` binds."""
        for argument, value in (("dims", dims), ("shapes", shapes)):
            if value is not None and not isinstance(value, Mapping):
                raise Error(f"{argument} is {value!r}; give a dict with names as its keys")
        known, sizes = self._nominal_sizes(), {}
        for name, size in (dims or {}).items():
            if name not in known:
                raise unknown("dimension", name, known)
            sizes[name] = _size(size, f"the dimension {name!r}")
        for name, given in (shapes or {}).items():
            if name not in self.input_types:
                raise unknown("input", name, self.input_types)
            shape, declared = _shape(name, given), self.input_types[name]
            if declared.known_shape is None:
                continue
            wanted = TensorType(substitute(declared.shape, sizes), declared.dtype)
            for dim, size in zip(declared.shape, shape, strict=False):
                if isinstance(dim, Symbolic) and dim.name is not None:
                    sizes.setdefault(dim.name, size)
            if substitute(declared.shape, sizes) != shape:
                raise Error(f"the shape {list(shape)} does not fit the input {name!r}, {wanted}")
        return sizes

    def unbound(
        self, dims: Dims = None, shapes: Shapes = None, instead: Dims = None
    ) -> dict[str, int]:
        """The symbols that are left, each with its nominal size or the one in `instead`."""
        bound = self.sizes(dims, shapes)
        sizes = self._nominal_sizes() | dict(instead or {}) | bound
        sizes |= {name: substitute(dim, sizes) for name, dim in mask_lengths(self.input_types)}
        return {name: size for name, size in sizes.items() if name not in bound}

    def bound_types(self, sizes: Mapping[str, int], shapes: Shapes) -> dict[str, TensorType]:
        types = {}
        for name, declared in self.input_types.items():
            shape = substitute(declared.known_shape, sizes)
            if shapes and name in shapes:
                shape = _shape(name, shapes[name])
            types[name] = TensorType(shape, declared.known_dtype)
        return types

    def has_name(self, name: str) -> bool:
        """Whether a node or its output is called so, even one that import folds or drops."""
        if isinstance(self.content, Graph):
            return name in self.content.tensors or any(n.name == name for n in self.content.nodes)
        return any(name in (n.name, *n.output) for n in nested_nodes(self.content.graph.node))

    def _nominal_sizes(self) -> dict[str, int]:
        nominal: dict[str, int] = {}
        for input_name, declared in self.input_types.items():
            default = self.defaults.get(input_name)
            for axis, dim in enumerate(declared.known_shape or ()):
                for name in sorted(symbols(dim)):
                    if default is not None and default.type.rank == declared.rank:
                        nominal[name] = default.type.sizes[axis]
                    nominal.setdefault(name, NOMINAL_SIZE if axis else limits.NOMINAL_LEADING)
        return nominal | self.example_sizes


Source: TypeAlias = PathLike | ModelProto | Graph | Model


def _size(size: Any, what: str) -> int:
    if isinstance(size, bool) or not isinstance(size, int | np.integer) or not 0 <= size < 1 << 63:
        raise Error(f"{what} is given as {size!r}; use a whole number, zero or more")
    return int(size)


def _shape(name: str, given: Any) -> tuple[int, ...]:
    if not isinstance(given, tuple | list | np.ndarray):
        raise Error(f"the shape of {name!r} is given as {given!r}; use a tuple of sizes")
    return tuple(_size(size, f"a size of {name!r}") for size in given)


def read_model(source: Source) -> Model:
    """Parse and check a path (.onnx or .onnxtxt), a ModelProto or a builder's graph."""
    if isinstance(source, Model):
        return source
    if isinstance(source, Graph):
        if not source.outputs:
            raise Error("the graph has no outputs; name one with graph.output(name, tensor)")
        types = {tensor.name: tensor.type for tensor in source.inputs}
        return Model(source, types, dict(source.defaults))
    if isinstance(source, ModelProto):
        return checked_model(source, None, Weights(None), source)
    if not isinstance(source, str | os.PathLike):
        raise Error(
            f"a {type(source).__name__} is no model; pass a path, an onnx.ModelProto, a Graph "
            "or a torch.nn.Module"
        )
    path = Path(source)
    is_text = path.suffix.lower() in TEXT_SUFFIXES
    proto, detached = (_parse_text(path), {}) if is_text else _parse_binary(path)
    try:
        return checked_model(proto, path, Weights(path, detached), proto if is_text else None)
    except Error as error:
        raise Error(f"{path}: {error}") from None


def _parse_text(path: Path) -> ModelProto:
    text = read_text(path)
    code = re.sub(r'"(?:[^"\\]|\\.)*"|#.*', "", text)
    if not code.strip():
        raise Error(f"{path}: the file is empty; expected a model in ONNX's text syntax")
    # The parser recurses, and would overflow the stack.
    steps = (1 if bracket in "{(" else -1 for bracket in re.findall(r"[{}()]", code))
    if max(itertools.accumulate(steps, initial=0)) > limits.MAX_NESTING + 4:
        raise Error(f"{path}: it nests more than {limits.MAX_NESTING} deep, which is the limit")
    try:
        return onnx.parser.parse_model(text)
    except (onnx.parser.ParseError, RuntimeError, ValueError, IndexError, DecodeError) as error:
        detail = error.args[0]
        message = detail.decode(errors="replace") if isinstance(detail, bytes) else str(detail)
        line = re.search(r"line: (\d+)", message)
        where = f"{path}:{line[1]}" if line else path
        reason = message.strip().splitlines()[-1][:200]
        raise Error(f"{where}: this is not valid ONNX text: {reason}") from None


def _parse_binary(path: Path) -> tuple[ModelProto, dict[str, bytes]]:
    try:
        size = path.stat().st_size
        if not path.is_file():
            raise Error(f"{path}: this is not a file; give the path of a .onnx or .onnxtxt file")
        if not size:
            raise Error(f"{path}: the file is empty; export or download the model again")
        with path.open("rb") as file:
            if file.read(24) == b"version https://git-lfs.":
                raise Error(f"{path}: this is a Git LFS pointer; fetch the model with git lfs pull")
            file.seek(0)
            message, detached = read_detached(file, size)
        proto = ModelProto.FromString(memoryview(message))  # type: ignore[arg-type]
    except OSError as error:
        raise Error(f"{path}: cannot read it ({error.strerror}); check the path") from None
    except DecodeError as error:
        raise Error(
            f"{path}: this is not an ONNX model, or it is truncated ({first_line(error)}); "
            "export or download it again (ONNX text needs the suffix .onnxtxt)"
        ) from None
    return proto, {proto.graph.initializer[at].name: data for at, data in detached.items()}


def checked_model(
    proto: ModelProto, path: Path | None, weights: Weights, original: ModelProto | None
) -> Model:
    if not proto.graph.output:
        raise Error("this is not a whole ONNX model: it has no graph, or the graph has no outputs")
    opsets_of(proto)
    check_limits(proto)
    sources = dict.fromkeys(weights.files_of(proto), "the model's weights")
    if path is not None:
        sources[path.absolute()] = THE_MODEL
    proto = inlined(proto)
    stored = initializers(proto.graph)
    types: dict[str, TensorType] = {}
    defaults = {}
    for value in proto.graph.input:
        if value.name in types or not value.name or not isinstance(value.name, str):
            raise Error(f"the input name {value.name!r} is empty, damaged or used twice")
        if value.name in stored:
            if proto.ir_version < 4:
                continue  # then every initializer had to be listed, and was still a constant
            defaults[value.name] = weights.constant(stored[value.name])
        types[value.name] = _input_type(value)
    return Model(proto, types, defaults, path, opsets_of(proto), weights, original, sources)


def _input_type(value: ValueInfoProto) -> TensorType:
    def named(axis: int, name: str) -> Dim:
        is_unnamed = str(name).strip().lower() in _NO_NAMES
        return symbol(f"{value.name}:{axis}" if is_unnamed else str(name))

    if len(value.type.tensor_type.shape.dim) > limits.MAX_RANK:
        raise Error(f"the input {value.name!r} has more than {limits.MAX_RANK} axes, the limit")
    return tensor_type(value.type, named)
