"""How a reduction's state lies in SRAM between two chunks of its reduced axes."""

from collections.abc import Sequence

import numpy as np

from eqsat_fusion.ir.graph import Node
from eqsat_fusion.ir.types import FLOAT32, FLOAT64, widened

FIELD_BYTES = 8


def record(dtypes: Sequence[np.dtype]) -> np.dtype:
    """A result, then the state that it is finished from."""
    places = range(0, len(dtypes) * FIELD_BYTES, FIELD_BYTES)
    fields = {"names": [*map(str, places)], "formats": dtypes, "offsets": places}
    return np.dtype({**fields, "itemsize": places.stop})  # type: ignore[call-overload]


def fields(dtype: np.dtype) -> list[np.dtype]:
    return [dtype[name] for name in dtype.names] if dtype.names else [dtype]


def accumulator_dtype(node: Node) -> np.dtype:
    """The state takes the result's place if it fits. float32 would drift from chunk to chunk."""
    description = node.description
    reducer, result = description.reducer, node.output.dtype
    assert reducer is not None
    operands = (x.dtype if reducer.selects else widened(x.dtype) for x in node.inputs)
    state = reducer.dtypes(*operands, in_float64=True)[reducer.is_weighted :]
    stacked = description.alignment[0] if description.alignment else 1
    if state == (FLOAT64 if result == FLOAT32 else result,) * stacked:
        return state[0]
    return record([result, *map(widened, state)])
