"""Notices when the weights that a program was compiled with are no longer a module's."""

import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from eqsat_fusion.frontends.torch.arrays import as_array

_version = operator.attrgetter("_version")
_watches: weakref.WeakSet["Watch"] = weakref.WeakSet()


class Watch:
    """Of the arguments at `places`. It keeps none of them alive, and says when one is freed.

    Each call checks hundreds of tensors, so that goes by `map` and not by Python's loops.
    """

    def __init__(self, args: Sequence[Any], places: list[int], on_free: Callable[..., Any]) -> None:
        tensors = [args[at] for at in places]
        self._places, self._tensors = places, [weakref.ref(x, on_free) for x in tensors]
        # BatchNorm updates its statistics without counting a version, so their values are compared.
        self._views = [
            as_array(x) if x.ndim == 1 and not isinstance(x, torch.nn.Parameter) else np.empty(0)
            for x in tensors
        ]
        self._stamps = _stamps(tensors, self._views)
        _watches.add(self)

    def is_of(self, args: Sequence[Any]) -> bool:
        """Dynamo runs one graph for all instances of a module."""
        given = map(args.__getitem__, self._places)
        return all(map(operator.is_, given, map(operator.call, self._tensors)))

    def holds(self, args: Sequence[Any]) -> bool:
        given = list(map(args.__getitem__, self._places))
        return self.is_of(args) and _stamps(given, self._views) == self._stamps

    def changed(self) -> set[int]:
        """The places of those that were written to or freed."""
        seen = zip(self._places, self._tensors, self._views, self._stamps, strict=True)
        return {
            at
            for at, tensor, view, stamp in seen
            if (x := tensor()) is None or _stamps([x], [view]) != [stamp]
        }

    def outdate(self, ids: set[int]) -> None:
        for at, tensor in enumerate(self._tensors):
            if id(tensor()) in ids:
                self._stamps[at] = (0, -1, b"")


def _after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """Fused optimizers count no versions."""
    ids = {id(x) for group in optimizer.param_groups for x in group["params"]}
    for watch in list(_watches):
        watch.outdate(ids)


register_optimizer_step_post_hook(_after_step)


def _stamps(tensors: list[torch.Tensor], views: list[np.ndarray]) -> list[tuple[int, int, bytes]]:
    addresses, values = map(torch.Tensor.data_ptr, tensors), map(np.ndarray.tobytes, views)
    return list(zip(addresses, map(_version, tensors), values, strict=True))
