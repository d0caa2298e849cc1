"""The names and the constants of one model, shared by all its graphs."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from eqsat_fusion.frontends.onnx.file.weights import Sparse, Stored, bytes_of, packed_bytes
from eqsat_fusion.ir.constants import CACHED_ELEMENTS, Constant

_SMALL_BYTES = 1 << 10
# Folding may add this many bytes to a file, and this share of its weights.
_SPARE_BYTES, _SPARE_SHARE = 1 << 15, 0.02
_MAX_DEPTH = 100


class Names:
    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = {"", *taken}
        self._suffixes: dict[str, int] = {}

    def fresh(self, stem: str) -> str:
        name = stem
        while name in self._taken:
            self._suffixes[stem] = self._suffixes.get(stem, 0) + 1
            name = f"{stem}_{self._suffixes[stem]}"
        self._taken.add(name)
        return name


def byte_size(constant: Constant) -> int:
    """Its size in a file."""
    if isinstance(constant.source, Sparse):
        return constant.source.proto.ByteSize()
    return packed_bytes(constant.type)


class Pool:
    """Each constant once, under one name."""

    def __init__(self, names: Names) -> None:
        self.constants: dict[str, Constant] = {}
        self._names = names
        self._named: dict[Constant, str] = {}
        self._first: dict[Constant, Constant] = {}
        self._by_recipe: dict[Any, Constant] = {}
        self._alike: dict[Any, list[Constant]] = {}
        self._leaves: dict[Constant, frozenset[Constant]] = {}

    def name(self, constant: Constant, stem: str) -> str:
        constant = self.first_equal(constant)
        if constant not in self._named:
            self._named[constant] = self._names.fresh(stem)
            self.constants[self._named[constant]] = constant
        return self._named[constant]

    def first_equal(self, constant: Constant) -> Constant:
        """The constant that stands for all that are known to equal this one."""
        if constant not in self._first:
            self._first[constant] = self._twin(constant)
        return self._first[constant]

    def private(self, array: np.ndarray, stem: str) -> str:
        """A constant that nothing else will share."""
        name = self._names.fresh(stem)
        self.constants[name] = Constant.of(array)
        return name

    def _twin(self, constant: Constant) -> Constant:
        """The first constant with the same bytes or, if it may be written as one, recipe.

        By its bytes, a symmetric matrix would stand for the operand of its own Transpose.
        """
        if (recipe := constant.recipe) and byte_size(constant) > _SMALL_BYTES:
            settings = recipe.attrs if recipe.foreign is None else recipe.foreign.settings()
            key = (recipe.op, settings, *map(self.first_equal, recipe.inputs))
            return self._by_recipe.setdefault(key, constant)
        is_cheap = constant.type.size <= CACHED_ELEMENTS or (
            isinstance(constant.source, Stored) and constant.source.raw is not None
        )
        if not constant.type.is_regular or not is_cheap or isinstance(constant.source, Sparse):
            return constant
        data = bytes_of(constant)
        sample = data[:: len(data) // 1021 + 1].tobytes()
        alike = self._alike.setdefault((constant.type, sample), [])
        for other in alike:
            if data.data == bytes_of(other).data:
                return other
        alike.append(constant)
        return constant

    def too_large(self, needed: Iterable[Constant]) -> set[Constant]:
        """Those constants, and those behind them, that are better written as their recipes."""
        stored = dict.fromkeys(needed)
        computed: set[Constant] = set()
        while rejected := self._over_budget(list(stored)):
            computed.update(rejected)
            for constant in rejected:
                assert constant.recipe is not None
                del stored[constant]
                parts = map(self.first_equal, constant.recipe.inputs)
                stored.update((part, None) for part in parts if part not in computed)
        return computed

    def _over_budget(self, stored: list[Constant]) -> list[Constant]:
        # Each constant is charged to the file's own tensors behind it, by their sizes. What is
        # charged to a tensor beyond its own size is growth: an Expand, or a second copy.
        shares, demand = {}, dict[Constant, float]()
        for constant in stored:
            leaves = self._leaves_of(constant, 0)
            ratio = byte_size(constant) / (sum(byte_size(leaf) + 1 for leaf in leaves) or 1)
            shares[constant] = {leaf: (byte_size(leaf) + 1) * ratio for leaf in leaves}
            for leaf, share in shares[constant].items():
                demand[leaf] = demand.get(leaf, 0) + share
        growth = {
            constant: sum(
                share * max(0, 1 - byte_size(leaf) / demand[leaf]) for leaf, share in parts.items()
            )
            for constant, parts in shares.items()
            if constant not in parts
        }
        spare = _SPARE_BYTES + _SPARE_SHARE * sum(map(byte_size, demand))
        rejected = []
        for constant in sorted(growth, key=growth.__getitem__):
            spare -= growth[constant]
            if spare < 0 and growth[constant] > max(_SMALL_BYTES, byte_size(constant) / 8):
                rejected.append(constant)
        return rejected

    def _leaves_of(self, constant: Constant, depth: int) -> frozenset[Constant]:
        if constant not in self._leaves:
            leaves = frozenset([constant])
            is_folded = byte_size(constant) > _SMALL_BYTES and not constant.is_merged
            if constant.recipe and is_folded and depth < _MAX_DEPTH:
                parts = [self._leaves_of(part, depth + 1) for part in constant.recipe.inputs]
                leaves = frozenset().union(*parts)
            self._leaves[constant] = leaves
        return self._leaves[constant]
