"""What is minimised, in the choice of kernels and of their schedules alike."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from numbers import Real

from eqsat_fusion.errors import Error, unknown
from eqsat_fusion.fusion.plan import Cost, Kernel

CostFunction = Callable[[Kernel], float]
# By name: the field of a Cost, and its unit.
OBJECTIVES = {
    "cycles": ("cycles", "cycles"),
    "dram_bytes": ("dram_bytes", "bytes"),
    "energy": ("energy_pj", "pJ"),
}
# Cycles break ties in bytes or energy. Otherwise recomputing anything on chip would be free.
CYCLE_WEIGHT = 2**-16


@dataclass(frozen=True)
class Objective:
    """A user's `function` has the last word. The `name` then only ranks the cuts to be priced."""

    name: str = "cycles"
    function: CostFunction | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or self.name not in OBJECTIVES:
            raise unknown("objective", self.name, OBJECTIVES)
        if self.function is not None and not callable(self.function):
            raise Error(f"cost is {self.function!r}; give a function from a kernel to a number")

    @property
    def is_speed(self) -> bool:
        return self.name == "cycles" and self.function is None

    def measure(self, cost: Cost) -> float:
        """The named quantity."""
        if self.name == "cycles":
            return cost.cycles
        return getattr(cost, OBJECTIVES[self.name][0]) + CYCLE_WEIGHT * cost.cycles

    def of(self, kernel: Kernel, cost: Cost) -> float:
        """The kernel's value under a schedule of that cost."""
        if self.function is None:
            return self.measure(cost)
        value = self.function(replace(kernel, cost=cost))
        if not isinstance(value, Real) or not float(value) >= 0:
            raise Error(
                f"the cost function gave {value!r} for the kernel {'+'.join(kernel.ops)}; "
                "it must give a number, 0 or more, or infinity to forbid the kernel"
            )
        return float(value)

    def best(self, kernel: Kernel, costs: Sequence[Cost]) -> Cost:
        """The first of the kernel's cheapest schedules."""
        return min(costs, key=lambda cost: self.of(kernel, cost))


SPEED = Objective()
