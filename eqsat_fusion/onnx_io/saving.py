"""Writes a model file whole or not at all, holding one weight at a time."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from onnx import TensorProto, printer

from eqsat_fusion.errors import Error
from eqsat_fusion.files import PathLike
from eqsat_fusion.ir.graph import Graph
from eqsat_fusion.onnx_io import limits, wire
from eqsat_fusion.onnx_io.export import Draft, draft, serialized, to_model
from eqsat_fusion.onnx_io.model import TEXT_SUFFIXES
from eqsat_fusion.onnx_io.write.pool import byte_size

_EXTERNAL_BYTES = 1 << 10  # smaller tensors stay in the model, where shape inference finds them
_ALIGNMENT = 1 << 12


def save_model(
    graph: Graph,
    path: PathLike,
    opset: int | None = None,
    dialect: str = "standard",
    verify: Callable[[Path], object] | None = None,
) -> None:
    """Write the graph to `path`, and weights too large for one file to `path` + ".data".

    `verify` is given the finished model under a temporary path. If it raises, nothing is left.
    """
    target = Path(path)
    if target.is_dir():
        raise Error(f"{path}: this is a folder; give the name of a file")
    try:
        # In a folder of its own, the model finds its data under the final name.
        with tempfile.TemporaryDirectory(prefix=".eqsat-fusion-", dir=target.parent) as folder:
            model = Path(folder, target.name)
            data = model.with_name(f"{model.name}.data")
            if target.suffix.lower() in TEXT_SUFFIXES:
                model.write_text(printer.to_text(to_model(graph, opset, dialect)), encoding="utf-8")
            else:
                _write(draft(graph, opset, dialect), model, data)
            if verify is not None:
                verify(model)
            if data.exists():
                data.replace(target.with_name(data.name))
            model.replace(target)
    except OSError as error:
        raise Error(f"{path}: cannot write it ({error.strerror}); choose another path") from None


def _write(content: Draft, model: Path, data: Path) -> None:
    proto = content.proto
    weights = sum(
        byte_size(constant) + len(name) + 64 for name, constant in content.constants.items()
    )
    is_split = weights + proto.ByteSize() > limits.MAX_PROTO_BYTES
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
            if is_split and raw is not None and len(raw) >= _EXTERNAL_BYTES:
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
