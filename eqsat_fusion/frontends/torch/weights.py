"""Notices when the weights that a program was compiled with are no longer a module's."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from eqsat_fusion.frontends.torch.arrays import as_array


def _stamp(x: torch.Tensor) -> tuple[int, int]:
    return x.data_ptr(), x._version


class Watch:
    """Of the arguments at `places`. It keeps none of them alive, and says when one is freed."""

    def __init__(self, args: Sequence[Any], places: list[int], on_free: Callable[..., Any]) -> None:
        self._seen = [(at, weakref.ref(args[at], on_free), _stamp(args[at])) for at in places]
        # BatchNorm updates its statistics without counting a version, so those are compared.
        vectors = {at: args[at] for at in places if not isinstance(args[at], torch.nn.Parameter)}
        views = {at: as_array(x) for at, x in vectors.items() if x.ndim == 1}
        self._values = [(at, view, view.tobytes()) for at, view in views.items()]

    def is_of(self, args: Sequence[Any]) -> bool:
        """Dynamo runs one graph for all instances of a module."""
        return all(args[at] is tensor() for at, tensor, _ in self._seen)

    def changed(self) -> set[int]:
        """The places of those that were written to or freed."""
        found = {at for at, view, values in self._values if view.tobytes() != values}
        return found | {
            at for at, tensor, stamp in self._seen if (x := tensor()) is None or _stamp(x) != stamp
        }
