"""Reads the user's own inputs from a .npz file."""

import zipfile
import zlib
from typing import Any

import numpy as np

from eqsat_fusion.errors import Error, unknown
from eqsat_fusion.files import PathLike
from eqsat_fusion.frontends.onnx.file.model import Dims, Model, Shapes
from eqsat_fusion.frontends.onnx.protos import first_line
from eqsat_fusion.ir.types import TensorType

_ADVICE = "write it with numpy.savez(FILE, name=array, ...), with one array for each input"


def read_inputs(
    path: PathLike, model: Model, dims: Dims = None, shapes: Shapes = None
) -> dict[str, np.ndarray]:
    """The file's arrays, if they fit the model's inputs. One with a default may be left out."""
    types = model.bound_types(model.sizes(dims, shapes), shapes)
    try:
        arrays = _arrays(path)
        for name in (name for name in arrays if name not in types):
            hint = f"; {_ADVICE}" if name == "arr_0" else ""
            raise Error(f"{unknown('input', name, types)}{hint}")
        if missing := [name for name in types if name not in (*arrays, *model.defaults)]:
            more = f" and {len(missing) - 1} more" if missing[1:] else ""
            raise Error(f"it has no array for the input {missing[0]!r}{more}; {_ADVICE}")
        return {name: _fitted(name, array, types[name]) for name, array in arrays.items()}
    except Error as error:
        raise Error(f"{path}: {error}") from None


def _arrays(path: PathLike) -> dict[str, np.ndarray]:
    arrays = {}
    try:
        with zipfile.ZipFile(path) as archive:
            for member in archive.namelist():
                name = member.removesuffix(".npy")
                with archive.open(member) as file:
                    arrays[name] = _array(name, file)
    except OSError as error:
        raise Error(f"cannot read it ({error.strerror or error}); check the path") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise Error(f"this is no whole .npz file ({first_line(error)}); {_ADVICE}") from None
    return arrays


def _array(name: str, file: Any) -> np.ndarray:
    try:
        return np.lib.format.read_array(file, allow_pickle=False)
    except (ValueError, MemoryError, OverflowError) as error:
        if "allow_pickle" in str(error):
            raise Error(
                f"{name!r} holds pickled objects, which could run code and are never read; "
                "save an array of numbers or of str"
            ) from None
        raise Error(f"{name!r} is no whole array ({first_line(error)}); {_ADVICE}") from None


def _fitted(name: str, array: np.ndarray, declared: TensorType) -> np.ndarray:
    dtype, shape = declared.known_dtype, declared.known_shape
    if dtype is None:
        raise Error(f"the input {name!r} is no tensor, so it cannot be given; leave out --inputs")
    # A .npy file keeps only the width of a type that numpy lacks, such as bfloat16.
    if dtype.type.__module__ == "ml_dtypes" and array.dtype == f"V{dtype.itemsize}":
        array = array.view(dtype)
    if dtype.kind == "O" and array.dtype.kind == "U":
        array = array.astype(dtype)
    if array.dtype.name != dtype.name:
        wanted = "str" if dtype.kind == "O" else dtype.name
        raise Error(
            f"{name!r} is {array.dtype.name}, but the model takes {wanted}; "
            f"convert it with .astype({wanted!r})"
        )
    if shape is not None and (
        len(shape) != array.ndim
        or any(
            isinstance(dim, int) and dim != size
            for dim, size in zip(shape, array.shape, strict=True)
        )
    ):
        raise Error(
            f"{name!r} has the shape {list(array.shape)}, but the model takes {list(shape)}; "
            "save an array of that shape"
        )
    return np.asarray(array, dtype, order="C")
