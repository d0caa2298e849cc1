"""Writes a model file whole or not at all, holding one weight at a time."""

import itertools
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from onnx import ModelProto, TensorProto, numpy_helper, parser, printer

from eqsat_fusion.errors import Error
from eqsat_fusion.files import (
    PathLike,
    Sources,
    copy_permissions,
    is_same_file,
    is_stream,
    replacing,
    require_unread,
)
from eqsat_fusion.frontends.onnx import limits, protos
from eqsat_fusion.frontends.onnx.file import wire
from eqsat_fusion.frontends.onnx.file.model import TEXT_SUFFIXES, THE_MODEL
from eqsat_fusion.frontends.onnx.file.weights import serialized
from eqsat_fusion.ir.graph import Graph
from eqsat_fusion.targets.onnx.write.model import Draft, draft, to_model
from eqsat_fusion.targets.onnx.write.opsets import Opset
from eqsat_fusion.targets.onnx.write.pool import byte_size

_EXTERNAL_BYTES = 1 << 10  # smaller tensors stay in the model, where shape inference finds them
_ALIGNMENT = 1 << 12


def save_model(
    graph: Graph,
    path: PathLike,
    opset: Opset = None,
    dialect: str = "standard",
    verify: Callable[[Path], object] | None = None,
    sources: Sources | None = None,
) -> None:
    """Write the graph to `path`, and weights too large for one file to `data_path`.

    `verify` is given the finished model under a temporary path. If it raises, nothing is left.
    Of `sources`, only the model itself may be replaced.
    """
    sources = sources or {}
    require_unread(path, {file: what for file, what in sources.items() if what != THE_MODEL})
    with replacing(path) as model:
        data = data_path(path, sources)
        beside = model.with_name(data.name)
        if model.suffix.lower() in TEXT_SUFFIXES:
            model.write_text(_as_text(to_model(graph, opset, dialect), path), encoding="utf-8")
        else:
            content = draft(graph, opset, dialect)
            _write(content, model, beside if _is_split(content, path) else None)
        if verify is not None:
            verify(model)
        if beside.exists():
            with replacing(data) as moved:
                shutil.move(beside, moved)
                copy_permissions(path, moved)


def data_path(path: PathLike, sources: Sources) -> Path:
    """`path` + ".data", or a name that is not taken if the input needs that file.

    A model that is written over itself always gets a new one, so that its one rename does it all.
    """
    usual = Path(f"{os.fspath(path)}.data")
    is_needed = any(is_same_file(file, source) for file in (path, usual) for source in sources)
    if not (is_needed or usual.is_symlink() or is_stream(usual)):  # onnx reads only a plain file
        return usual
    numbered = (Path(f"{os.fspath(path)}.{number}.data") for number in itertools.count(1))
    return next(file for file in itertools.chain([usual], numbered) if not os.path.lexists(file))


def _as_text(model: ModelProto, path: PathLike) -> str:
    """ONNX's text syntax does not hold every tensor, and its printer leaves those out silently."""

    def tensors(of: ModelProto) -> list[tuple[object, ...]]:
        arrays = map(numpy_helper.to_array, protos.stored_tensors(of.graph))
        return [
            (a.dtype, a.shape, a.tolist() if a.dtype == object else a.tobytes()) for a in arrays
        ]

    text = printer.to_text(model)
    with suppress(parser.ParseError, RuntimeError, ValueError, TypeError, IndexError):
        if tensors(parser.parse_model(text)) == tensors(model):
            return text
    raise Error(f"{path}: ONNX's text syntax cannot hold this model's tensors; write a .onnx file")


def _is_split(content: Draft, path: PathLike) -> bool:
    sizes = (byte_size(constant) + len(name) + 64 for name, constant in content.constants.items())
    if sum(sizes) + content.proto.ByteSize() <= limits.MAX_PROTO_BYTES:
        return False
    if is_stream(path) or Path(path).resolve().parent != Path(path).parent.resolve():
        raise Error(
            f"{path}: the weights need a second file beside the model, which a pipe or a link "
            "into another folder cannot have; give the path of a plain file"
        )
    return True


def _write(content: Draft, model: Path, data: Path | None) -> None:
    proto = content.proto
    nodes = proto.graph.SerializeToString()
    proto.ClearField("graph")
    with model.open("wb") as file:
        file.write(proto.SerializeToString())
        start = file.tell()
        file.write(wire.header(wire.GRAPH, 0, wire.LENGTH_BYTES))
        first = file.tell()
        file.write(nodes)
        for name, constant in content.constants.items():
            tensor, raw = serialized(name, constant)
            if data is not None and raw is not None and len(raw) >= _EXTERNAL_BYTES:
                _append_external(tensor, raw, data)
                raw = None
            _write_initializer(file, tensor, raw)
        length = file.tell() - first
        file.seek(start)
        file.write(wire.header(wire.GRAPH, length, wire.LENGTH_BYTES))


def _write_initializer(file: BinaryIO, tensor: TensorProto, raw: memoryview | None) -> None:
    head = tensor.SerializeToString()
    head += b"" if raw is None else wire.header(wire.RAW_DATA, len(raw))
    file.write(wire.header(wire.INITIALIZER, len(head) + len(raw or b"")) + head)
    file.write(raw or b"")


def _append_external(tensor: TensorProto, raw: memoryview, path: Path) -> None:
    with path.open("ab") as file:
        file.write(bytes(-file.tell() % _ALIGNMENT))
        place = {"location": path.name, "offset": file.tell(), "length": len(raw)}
        file.write(raw)
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in place.items():
        tensor.external_data.add(key=key, value=str(value))
