"""The tensors stored in a model, as constants that are decoded when they are read, and back."""

import copy
import math
import mmap
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from onnx import (
    GraphProto,
    ModelProto,
    NodeProto,
    SparseTensorProto,
    TensorProto,
    helper,
    numpy_helper,
)

from eqsat_fusion.errors import Error
from eqsat_fusion.frontends.onnx.limits import MAX_FOLDED_ELEMENTS, MAX_RANK
from eqsat_fusion.frontends.onnx.protos import first_line, numpy_dtype, onnx_dtype, stored_tensors
from eqsat_fusion.ir.constants import CACHED_ELEMENTS, Constant
from eqsat_fusion.ir.dims import ceil_div
from eqsat_fusion.ir.types import DTYPES, TensorType


@dataclass(frozen=True)
class Stored:
    """A constant's source. `raw` gives its bytes where the message does not hold them."""

    proto: TensorProto
    raw: Callable[[], Any] | None = None

    def whole(self) -> TensorProto:
        """A message that holds its own data."""
        if self.raw is None:
            return self.proto
        proto = self.proto
        return TensorProto(
            name=proto.name, dims=proto.dims, data_type=proto.data_type, raw_data=bytes(self.raw())
        )


@dataclass(frozen=True)
class Sparse:
    """The source of a constant that is stored sparsely, as an initializer or in a Constant node."""

    proto: SparseTensorProto
    is_node: bool


def packed_bytes(of: TensorType) -> int:
    """The size of a tensor's raw data, in which narrow elements share their bytes."""
    bits = 8 * of.dtype.itemsize
    if of.dtype.type.__module__ == "ml_dtypes":
        bits = (ml_dtypes.iinfo if "int" in of.dtype.name else ml_dtypes.finfo)(of.dtype).bits
    return ceil_div(of.size * bits, 8)


class _NoData(Error):
    """A tensor's data is not at hand. Where it is a weight, the model can still be planned."""


class _DataFile:
    """A file of external data. Its map outlives a rename; a change in place is an error."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._status = path.stat()
        self.size = self._status.st_size
        with path.open("rb") as file:
            self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if self.size else b""

    def view(self, offset: int, length: int) -> memoryview:
        now = self._path.stat() if self._path.exists() else self._status
        if os.path.samestat(now, self._status) and now.st_mtime_ns != self._status.st_mtime_ns:
            raise Error(f"{self._path} has changed since the model was read; read it again")
        return memoryview(self._map)[offset : offset + length]


class Weights:
    """Makes a model's constants.

    External data is read only from inside the folder of the model's path, or of its real path:
    in a hub's cache both the model and its data are links into one folder of blobs.
    """

    def __init__(
        self, model: Path | None, detached: dict[str, bytes] | None = None, absence: str = ""
    ) -> None:
        self._absence = absence  # why a tensor may have no data, if that is known
        self._folders = [] if model is None else [model.parent.resolve(), model.resolve().parent]
        self._detached = detached or {}
        self._files: dict[str, _DataFile] = {}

    def files_of(self, model: ModelProto) -> list[Path]:
        """Where the model's external data may be, that of unused tensors included."""
        holders: list[GraphProto | NodeProto] = [model.graph]
        for function in model.functions:
            holders += [*function.node, NodeProto(attribute=function.attribute_proto)]
        holders += [
            g for info in model.training_info for g in (info.initialization, info.algorithm)
        ]
        locations = {
            entry.value
            for holder in holders
            for tensor in stored_tensors(holder)
            for entry in tensor.external_data
            if entry.key == "location" and isinstance(entry.value, str)
        }
        return [folder / location for folder in self._folders for location in locations]

    def embed(self, tensors: Iterable[TensorProto]) -> None:
        """Bring external data into messages that will be written away from the model's folder."""
        for tensor in tensors:
            if tensor.data_location == TensorProto.EXTERNAL:
                tensor.CopyFrom(self.stored(tensor).whole())

    def stored(self, proto: TensorProto) -> Stored:
        if proto.data_location == TensorProto.EXTERNAL:
            return Stored(proto, self._external(proto))
        if proto.name in self._detached and _field_count(proto) == 0 and math.prod(proto.dims):
            data = self._detached[proto.name]
            return Stored(proto, None if proto.HasField("raw_data") else lambda: data)
        return Stored(proto)

    def constant(self, proto: TensorProto | SparseTensorProto) -> Constant:
        if isinstance(proto, SparseTensorProto):
            return self.sparse(proto)
        try:
            result = _declared_type(proto.dims, proto.data_type)
            stored = self.stored(proto)
            if result.dtype in DTYPES:
                _check_length(stored, result)
            elif stored.raw is not None and len(stored.raw()) != packed_bytes(result):
                raise Error(f"it is declared as {result}, but holds {len(stored.raw())} bytes")
        except _NoData as error:
            return Constant.absent(result, f"the tensor {proto.name!r}: {self._absence or error}")
        except Error as error:
            raise Error(f"the tensor {proto.name!r}: {error}") from None
        return Constant(result, lambda: _decode(stored, result), source=stored)

    def sparse(self, proto: SparseTensorProto, is_node: bool = False) -> Constant:
        result = _declared_type(proto.dims, proto.values.data_type)
        values, indices = self.constant(proto.values).value(), self.constant(proto.indices).value()
        if result.size > MAX_FOLDED_ELEMENTS:
            raise Error(f"the sparse tensor {result} is over the limit of {MAX_FOLDED_ELEMENTS:,}")
        dense = np.zeros(result.sizes, result.dtype)
        try:
            if indices.ndim == 1:
                dense.flat[indices] = values
            else:
                dense[tuple(indices.T)] = values
        except (IndexError, ValueError) as error:
            raise Error(f"the sparse tensor {proto.values.name!r} is damaged: {error}") from None
        whole = copy.deepcopy(proto)
        self.embed((whole.values, whole.indices))
        return Constant(result, lambda: dense, source=Sparse(whole, is_node))

    def _external(self, proto: TensorProto) -> Callable[[], memoryview]:
        entries = {entry.key: entry.value for entry in proto.external_data}
        location = entries.get("location", "")
        if location not in self._files:
            self._files[location] = self._open(location)
        file = self._files[location]
        try:
            offset = int(entries.get("offset", 0))
            length = int(
                entries.get("length", packed_bytes(_declared_type(proto.dims, proto.data_type)))
            )
        except ValueError:
            raise Error("the offset or length of its external data is not a number") from None
        if min(offset, length) < 0 or offset + length > file.size:
            raise Error(
                f"it needs bytes {offset} to {offset + length} of {location}, which has "
                f"{file.size}; copy that file again"
            )
        return lambda: file.view(offset, length)

    def _open(self, location: str) -> _DataFile:
        if not self._folders:
            raise _NoData(f"its data is in the file {location!r}; pass the model's path instead")
        try:
            paths = [Path(os.path.realpath(folder / location)) for folder in self._folders]
            path = next(filter(Path.exists, paths), paths[0])
            if not any(map(path.is_relative_to, self._folders)):
                raise Error(
                    f"its data is in {location!r}, which leads outside the model's folder; "
                    "copy the model and its data into one folder"
                )
            if not path.is_file():
                raise _NoData(f"its data file {location!r} is missing; put it beside the model")
            return _DataFile(path)
        except (OSError, ValueError) as error:
            raise Error(f"its data file {location!r} cannot be read ({error})") from None


def bytes_of(constant: Constant) -> np.ndarray:
    return np.ascontiguousarray(constant.value()).reshape(-1).view(np.uint8)


def serialized(name: str, constant: Constant) -> tuple[TensorProto, Any]:
    """An initializer without its raw data, and a buffer of that data if it has any."""
    stored, dtype = constant.source, constant.type.dtype
    header = TensorProto(name=name, dims=constant.type.sizes, data_type=onnx_dtype(dtype))
    if isinstance(stored, Stored):
        header.metadata_props.extend(stored.proto.metadata_props)
        if stored.proto.doc_string:
            header.doc_string = stored.proto.doc_string
        if stored.raw is not None:
            return header, stored.raw()
    if dtype in DTYPES:
        return header, bytes_of(constant).data
    is_stored = isinstance(stored, Stored)
    header.CopyFrom(stored.proto if is_stored else numpy_helper.from_array(constant.value()))
    header.name = name
    return header, None


def add_initializer(graph: GraphProto, name: str, constant: Constant) -> None:
    header, data = serialized(name, constant)
    graph.initializer.append(header)
    if data is not None:
        graph.initializer[-1].raw_data = bytes(data)


def _declared_type(dims: Any, code: int) -> TensorType:
    if len(dims) > MAX_RANK or min(dims, default=0) < 0:
        raise Error(f"{list(dims)} is no shape: at most {MAX_RANK} sizes, and none negative")
    return TensorType(tuple(dims), numpy_dtype(code))


def _field_count(proto: TensorProto) -> int:
    return len(getattr(proto, helper.tensor_dtype_to_field(proto.data_type)))


def _check_length(stored: Stored, expected: TensorType) -> None:
    count: float
    if stored.raw is not None:
        count = len(stored.raw()) / expected.dtype.itemsize
    elif not stored.proto.HasField("raw_data"):
        count = _field_count(stored.proto)
    elif expected.size <= CACHED_ELEMENTS:
        count = len(stored.proto.raw_data) / expected.dtype.itemsize
    else:
        return  # measuring would copy it; `_decode` reports a wrong length
    if count != expected.size:
        is_stripped = stored.raw is None and not count
        raise (_NoData if is_stripped else Error)(
            f"it is declared as {expected}, but holds {count:g} values"
        )


def _decode(stored: Stored, expected: TensorType) -> np.ndarray:
    try:
        if stored.raw is None or expected.dtype not in DTYPES:
            return numpy_helper.to_array(stored.whole())
        array = np.frombuffer(stored.raw(), expected.dtype).reshape(expected.sizes)
    except (ValueError, TypeError) as error:
        raise Error(f"the tensor {stored.proto.name!r} is damaged: {first_line(error)}") from None
    return array.copy() if array.size <= CACHED_ELEMENTS or not array.flags.aligned else array
