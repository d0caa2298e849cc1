"""Instructions and registers of the machine, and symbolic sizes as its arithmetic."""

from collections import ChainMap
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from eqsat_fusion.errors import Error
from eqsat_fusion.ir.dims import Call, Dim, Factor, Shape, Symbolic, symbol, terms
from eqsat_fusion.targets.cpu.runtime.image import (
    DISCARD,
    FIXED_REGISTERS,
    NEXT,
    STATUS,
    Failure,
    HostStep,
)

LARGEST_WORD = 2**63 - 1
T = TypeVar("T")


class Assembler:
    """Unless they are dimensions, the numbers that its methods take and give name registers."""

    def __init__(self) -> None:
        self.code: list[list[int]] = []
        self.registers = [0] * FIXED_REGISTERS
        self.in_frame: list[int] = []
        self.functions: dict[str, int] = {}
        self.symbols: dict[str, int] = {}
        self.stops: dict[int, HostStep | Failure] = {}
        self._numbers: dict[int, int] = {}
        # What is computed, revealed or checked on every path to the next instruction.
        self._known: ChainMap[Hashable, Any] = ChainMap()

    @property
    def position(self) -> int:
        return len(self.code)

    def allocate(self, *values: int) -> int:
        """Registers in a row, with their first values."""
        self.registers += values
        return len(self.registers) - len(values)

    def number(self, value: int) -> int:
        if value not in self._numbers:
            self._numbers[value] = self.allocate(max(-LARGEST_WORD, min(value, LARGEST_WORD)))
        return self._numbers[value]

    def point(self, pointer: int, register: int) -> int:
        """Have `pointer` start as the address of `register`."""
        self.registers[pointer] = 8 * register
        self.in_frame.append(pointer)
        return pointer

    def address(self, register: int) -> int:
        return self.point(self.allocate(0), register)

    def function(self, name: str) -> int:
        if name not in self.functions:
            self.functions[name] = self.allocate(0)
        return self.functions[name]

    def emit(self, function: str, *operands: int, to: int | None = None) -> int:
        to = self.allocate(0) if to is None else to
        self.code.append([self.function(function), to, *(*operands, DISCARD, DISCARD)[:3]])
        return to

    def move(self, source: int, to: int | None = None) -> int:
        return self.emit("max", source, source, to=to)

    def scale(self, register: int, dim: Dim, plus: int | None = None, to: int | None = None) -> int:
        plus = self.number(0) if plus is None else plus
        return self.emit("multiply_add", register, self.size(dim), plus, to=to)

    def stop_if(self, condition: int, why: HostStep | Failure | None = None) -> None:
        if why is not None:
            self.stops[self.position] = why
        self.move(condition, STATUS)

    def is_new(self, fact: Hashable) -> bool:
        """True the first time on a path, when the caller must establish the fact."""
        is_new = fact not in self._known
        self._known[fact] = DISCARD
        return is_new

    def once(self, key: Hashable, emit: Callable[[], T]) -> T:
        """What `emit` gave for this key earlier on the path, or gives now."""
        if key not in self._known:
            self._known[key] = emit()
        return self._known[key]

    def require_zero(self, dim: Dim, failure: Failure) -> None:
        if dim != 0 and self.is_new(("zero", dim)):
            self.stop_if(self.size(dim), failure)

    def knows(self, name: str) -> bool:
        return name in self._known

    def known_symbols(self) -> list[str]:
        return [name for name in self.symbols if self.knows(name)]

    def reveal(self, name: str) -> int:
        """The symbol's register, which the caller fills."""
        if name not in self.symbols:
            self.symbols[name] = self.allocate(0)
        self._known[name] = self.symbols[name]
        return self.symbols[name]

    def new_symbol(self) -> tuple[Symbolic, int]:
        name = f"\0{len(self.symbols)}"  # no model's name
        return symbol(name), self.reveal(name)

    def revealed_by(self, shape: Shape) -> list[tuple[int, int]]:
        """The axes that are new symbols, each with its register."""
        names = (dim.name if isinstance(dim, Symbolic) else None for dim in shape)
        return [(at, self.reveal(n)) for at, n in enumerate(names) if n and not self.knows(n)]

    def size(self, dim: Dim) -> int:
        if not isinstance(dim, Symbolic):
            return self.number(dim)
        if dim not in self._known:
            total = None
            for factors, coefficient in terms(dim):
                registers = [*map(self._factor, factors)]
                if coefficient != 1 or not registers:
                    registers.append(self.number(coefficient))
                total = self._product(registers, total)
            assert total is not None
            self._known[dim] = total
        return self._known[dim]

    def _product(self, factors: Sequence[int], plus: int | None) -> int:
        *others, last = factors
        if not others and plus is None:
            return last
        first = self._product(others, None) if others else self.number(1)
        return self.emit("multiply_add", first, last, self.number(0) if plus is None else plus)

    def _factor(self, factor: Factor) -> int:
        if isinstance(factor, Call) and factor not in self._known:
            left, right = self.size(factor.left), self.size(factor.right)
            self._known[factor] = (
                self.emit("select", self.size(factor.left - 1), left, right)
                if factor.function == "broadcast"
                else self.emit(factor.function, left, right)
            )
        if factor not in self._known:
            raise Error(f"no axis has the size {factor!r} alone; bind it with --dim or dims=")
        return self._known[factor]

    @contextmanager
    def only_if(self, condition: int, holds: bool = True) -> Iterator[None]:
        """The block runs if the register is not zero; or, without `holds`, if it is."""
        targets = [self.number(self.position + 1), end := self.allocate(0)]
        self.emit("select", condition, *targets[:: 1 if holds else -1], to=NEXT)
        self._known = self._known.new_child()
        yield
        self._known = self._known.parents
        self.registers[end] = self.position

    def jump(self, position: int) -> None:
        self.move(self.number(position), NEXT)
