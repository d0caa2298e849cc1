"""A `Saturated` as bytes, without its weights: enough to extract from, and small enough to send."""

import functools
import io
import pickle
import zlib
from typing import Any

import cloudpickle
import numpy as np

from eqsat_fusion.api import Saturated
from eqsat_fusion.egraph.language.rulebook import Rulebook
from eqsat_fusion.errors import Error
from eqsat_fusion.frontends.onnx.file.model import Model
from eqsat_fusion.ir.constants import Constant

KEPT_ELEMENTS = 64  # kernels have scalars and short lists of sizes written in


def _no_weights() -> np.ndarray:
    raise Error("a sweep's workers have no weights; run this point with ef.optimize")


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Model | Rulebook):  # only an export reads them
            return type(None), ()
        if isinstance(value, Constant):
            is_kept = value.type.size <= KEPT_ELEMENTS and not value.absence
            data = value.value() if is_kept else None
            return Constant, (
                value.type,
                _no_weights,
                value.recipe,
                None,
                data,
                False,
                value.absence,
            )
        return super().reducer_override(value)


def pack(saturated: Saturated) -> bytes:
    data = io.BytesIO()
    _Pickler(data).dump(saturated)
    return zlib.compress(data.getvalue(), 1)


@functools.lru_cache(maxsize=2)
def unpack(data: bytes) -> Saturated:
    """A worker gets the same bytes with every point, and reads them once."""
    saturated: Saturated = pickle.loads(zlib.decompress(data))
    return saturated
