"""Checks a caller's arrays against a program's inputs, and reads the symbolic sizes off them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from eqsat_fusion.errors import Error
from eqsat_fusion.ir.constants import Constant
from eqsat_fusion.ir.dims import Symbolic, substitute
from eqsat_fusion.ir.tensor_type import TensorType


def bind_sizes(tensor_type: TensorType, value: Any, sizes: dict[str, int]) -> None:
    """Note the size of each symbol that names an axis of `value`."""
    if isinstance(value, np.ndarray) and not tensor_type.is_static:
        for dim, size in zip(tensor_type.known_shape or (), value.shape, strict=False):
            if isinstance(dim, Symbolic) and dim.name is not None:
                sizes[dim.name] = size


def ordered_inputs(
    types: Mapping[str, TensorType], defaults: Mapping[str, Constant], given: Mapping[str, Any]
) -> list[Any]:
    """A caller's inputs in the order of `types`, checked against them, with defaults filled in."""
    if not isinstance(given, Mapping):
        raise Error(f"inputs must be a dict of arrays with the keys {list(types)}")
    for name in given:
        if name not in types:
            raise Error(f"there is no input {name!r}; the inputs are {list(types)}")
    values = []
    sizes: dict[str, int] = {}
    for name, expected in types.items():
        if name not in given and name not in defaults:
            raise Error(f"the input {name!r} is missing; give it as {expected}")
        value = given[name] if name in given else defaults[name].value()
        if expected.is_regular:
            try:
                value = np.asarray(value)
            except (ValueError, TypeError, RuntimeError):
                raise Error(f"the input {name!r} is no array; give it as {expected}") from None
            earlier = dict(sizes)
            bind_sizes(expected, value, sizes)
            shape = substitute(expected.shape, sizes | earlier)
            if value.dtype != expected.dtype or value.shape != shape:
                actual = TensorType(value.shape, value.dtype)
                wanted = TensorType(substitute(expected.shape, earlier), expected.dtype)
                raise Error(f"the input {name!r} is {actual}; give it as {wanted}")
        values.append(value)
    return values
