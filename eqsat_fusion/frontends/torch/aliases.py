"""Results that are views of one tensor. After a graph break, a write to one shows in the others."""

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch


def storage_id(x: torch.Tensor) -> int:
    return x.untyped_storage()._cdata


def symbol_of(size: Any) -> Any:
    """The expression of a symbolic size, and None for anything else."""
    is_open = isinstance(size, torch.SymInt) and size.node.expr.free_symbols
    return size.node.expr if is_open else None


class Aliases:
    """`places` has each symbol of the inputs as an argument and its axis, or None for a number."""

    def __init__(self, returned: Sequence[Any], places: Mapping[Any, tuple[int, Any]]) -> None:
        groups = defaultdict(list)
        for at, x in enumerate(returned):
            if isinstance(x, torch.Tensor):
                groups[storage_id(x)].append(at)
        self._groups = [group for group in groups.values() if group[1:]]
        # Of each: its offset, and then its strides.
        self._views = {
            at: [symbol_of(n) or int(n) for n in (x.storage_offset(), *x.stride())]
            for group in self._groups
            for at, x in zip(group, map(returned.__getitem__, group), strict=True)
        }
        numbers = (n for view in self._views.values() for n in view if not isinstance(n, int))
        symbols = {symbol for n in numbers for symbol in n.free_symbols}
        self._places = {symbol: places[symbol] for symbol in symbols & places.keys()}
        self.can_restore = symbols <= places.keys() and all(
            len({returned[at].dtype for at in group}) == 1 for group in self._groups
        )
        self._views_at = functools.lru_cache(1 << 8)(self._evaluated)

    def restored(self, results: list[Any], args: Sequence[Any]) -> list[Any]:
        """The results, each of which has memory of its own, sharing it as they do in PyTorch."""
        if not self._groups:
            return results
        given = self._places.values()
        views = self._views_at(*[args[at] if i is None else args[at].shape[i] for at, i in given])
        for group in self._groups:
            members = [at for at in group if results[at].numel()]
            size = max((_end(results[at].shape, *views[at]) for at in members), default=0)
            memory = results[group[0]].new_empty(size)
            for at in members:
                offset, *strides = views[at]
                view = memory.as_strided(results[at].shape, strides, offset)
                once = tuple(slice(None if stride else 1) for stride in strides)  # if expanded
                view[once] = results[at][once]
                results[at] = view
        return results

    def _evaluated(self, *sizes: int) -> dict[int, list[int]]:
        values = dict(zip(self._places, sizes, strict=True))
        return {
            at: [n if isinstance(n, int) else int(n.subs(values)) for n in view]
            for at, view in self._views.items()
        }


def _end(shape: Sequence[int], offset: int, *strides: int) -> int:
    return 1 + offset + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
