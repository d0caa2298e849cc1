"""The constants of a listing. Small ones are written into it, large ones in a file beside it."""

from __future__ import annotations

import zlib
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from eqsat_fusion.errors import Error
from eqsat_fusion.files import PathLike
from eqsat_fusion.ir.constants import Constant
from eqsat_fusion.targets.npu.listing.encoding import (
    dump_array,
    read_array,
    read_static_type,
)
from eqsat_fusion.targets.saved_types import dump_type, natural

INLINE_ELEMENTS = 256


def weights_path(listing: PathLike) -> Path:
    return Path(f"{Path(listing)}.weights")


def is_inline(constant: Constant) -> bool:
    return constant.type.size <= INLINE_ELEMENTS or constant.type.dtype.kind in "OSU"


def dump_constant(constant: Constant, weights: BinaryIO | None) -> dict[str, Any]:
    if is_inline(constant) and not constant.absence:
        return dump_array(constant.value())
    data: dict[str, Any] = {"type": dump_type(constant.type)}
    if weights is not None and not constant.absence:
        content = constant.value().tobytes()
        data |= {"offset": weights.tell(), "crc32": zlib.crc32(content)}
        weights.write(content)
    return data


def read_constant(data: Any, listing: PathLike) -> Constant:
    """Large ones are read when they are used, so timing does not need their file."""
    if "bytes" in data or "strings" in data:
        return Constant.of(read_array(data))
    tensor_type, path = read_static_type(data["type"]), weights_path(listing).absolute()
    offset, checksum = natural(data.get("offset", 0)), data.get("crc32")

    def load() -> np.ndarray:
        if checksum is None:
            raise Error(f"{listing} was saved without its weights; it can be timed, but not run")
        try:
            with path.open("rb") as file:
                file.seek(offset)
                content = file.read(tensor_type.size * tensor_type.dtype.itemsize)
        except OSError as error:
            raise Error(
                f"{path}: cannot read it ({error.strerror}); keep it beside {listing}"
            ) from None
        if zlib.crc32(content) != checksum:
            raise Error(f"{path}: these are not the weights of {listing}; save the program again")
        return np.frombuffer(content, tensor_type.dtype).reshape(tensor_type.sizes)

    return Constant(tensor_type, load)
