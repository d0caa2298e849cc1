"""Protobuf's wire format, so that weights pass between disk and numpy without a parsed copy."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

from google.protobuf.message import DecodeError

# Field numbers in onnx.proto: ModelProto.graph, GraphProto.initializer and TensorProto.raw_data.
GRAPH, INITIALIZER, RAW_DATA = 7, 5, 9
LENGTH_BYTES = 5  # of a length that is filled in last
_VARINT, _SIZED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_DETACHED_BYTES = 1 << 12


def _varint(value: int, width: int = 1) -> bytes:
    encoded = bytearray()
    while value >= 0x80 or len(encoded) + 1 < width:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])


def header(field: int, length: int, width: int = 1) -> bytes:
    """What precedes the bytes of a nested message or a string; `length` is padded to `width`."""
    return _varint(field << 3 | _SIZED) + _varint(length, width)


def _read_varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        byte = file.read(1)
        if not byte:
            break
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
    raise DecodeError("a number is cut short")


def _fields(file: BinaryIO, end: int, wanted: int, others: bytearray) -> Iterator[int]:
    """Stop at the content of each `wanted` field and yield its length; copy the rest."""
    while (start := file.tell()) < end:
        field, kind = divmod(_read_varint(file), 8)
        if field == 0 or kind not in (_VARINT, _SIZED, *_FIXED_BYTES):
            raise DecodeError("there is a field of no known kind")
        length = _FIXED_BYTES.get(kind) or _read_varint(file) * (kind == _SIZED)
        stop = file.tell() + length
        if stop > end:
            raise DecodeError("a field runs past the end")
        if (field, kind) == (wanted, _SIZED):
            yield length
        else:
            file.seek(start)
            others += file.read(stop - start)


@contextmanager
def _nested(message: bytearray, field: int) -> Iterator[None]:
    """What is appended meanwhile becomes the content of one field, with no copy."""
    start = len(message)
    message += header(field, 0, LENGTH_BYTES)
    first = len(message)
    yield
    message[start:first] = header(field, len(message) - first, LENGTH_BYTES)


def read_detached(
    file: BinaryIO, size: int, reads_data: bool = True
) -> tuple[bytearray, dict[int, bytes]]:
    """A serialised model without the data of its large initializers, and that data by position."""
    model, detached, position = bytearray(), {}, 0
    for graph_length in _fields(file, size, GRAPH, model):
        with _nested(model, GRAPH):
            for tensor_length in _fields(file, file.tell() + graph_length, INITIALIZER, model):
                with _nested(model, INITIALIZER):
                    for length in _fields(file, file.tell() + tensor_length, RAW_DATA, model):
                        if not reads_data:
                            file.seek(length, 1)
                        elif length >= _DETACHED_BYTES:
                            detached[position] = file.read(length)
                        else:
                            model += header(RAW_DATA, length) + file.read(length)
                position += 1
    return model, detached
