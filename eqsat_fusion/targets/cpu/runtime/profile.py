"""Sums the times of single instructions by kernel."""

import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

from eqsat_fusion.ir.dims import substitute
from eqsat_fusion.targets.cpu.runtime.image import Launch


class KernelTime(NamedTuple):
    """In a loop's body, the figures are of all trips together."""

    ops: tuple[str, ...]
    origins: tuple[str, ...]
    seconds: float
    macs: int

    @property
    def gflops(self) -> float:
        return 2e-9 * self.macs / self.seconds if self.seconds else 0.0


class Profile:
    def __init__(self, launches: Sequence[Launch]) -> None:
        self._launches = launches
        self._owners = {at: number for number, each in enumerate(launches) for at in each.calls}
        self._starts = {each.first: number for number, each in enumerate(launches)}
        self._seconds: list[list[float]] = []
        self._macs: list[int] = []

    def next_call(self) -> Callable[..., None]:
        """The observer for one more call."""
        seconds, self._macs = [0.0] * len(self._launches), [0] * len(self._launches)
        self._seconds.append(seconds)

        def observe(at: int, taken: float, sizes: Callable[[], dict[str, int]]) -> None:
            if (number := self._owners.get(at)) is not None:
                seconds[number] += taken
            if (number := self._starts.get(at)) is not None:
                self._macs[number] += substitute(self._launches[number].macs, sizes())

        return observe

    def times(self) -> list[KernelTime]:
        medians = map(statistics.median, zip(*self._seconds, strict=True))
        rows = zip(self._launches, medians, self._macs, strict=True)
        return [KernelTime(each.ops, each.origins, seconds, macs) for each, seconds, macs in rows]
