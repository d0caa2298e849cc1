"""Expressions as text, in index notation."""

from collections.abc import Iterable

from eqsat_fusion.egraph.laws.linear.axes import Axis, Slide, flat
from eqsat_fusion.egraph.laws.linear.expressions import (
    Broadcast,
    Concatenation,
    Contraction,
    Expression,
    Mapped,
    Operand,
    Scaled,
    Shared,
    Sum,
)
from eqsat_fusion.egraph.laws.program import Program

LETTERS = "ijklmnpqrstuvwabcdefgh"


class Notation:
    """Axes, and operands that have no name, keep their letters from one expression to the next."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._letters: dict[Axis, str] = {}
        self._unnamed: dict[int, str] = {}

    def text(self, x: Expression) -> str:
        parts = [self.text(child) for child in x.children]
        if isinstance(x, Operand):
            return f"{'1/' if x.is_inverted else ''}{self._name(x)}[{self._axes(flat(x.layout))}]"
        if isinstance(x, Shared):
            return self.text(x.inner)
        if isinstance(x, Scaled):
            return f"{x.factor:.4g} · {parts[0]}"
        if isinstance(x, Sum):
            return f"({' + '.join(parts)})"
        if isinstance(x, Broadcast):
            return f"Repeat[{self._axes(sorted(x.added))}]({parts[0]})"
        if isinstance(x, Concatenation):
            return f"Concat[{self._axes(x.target)}]({', '.join(parts)})"
        if isinstance(x, Mapped):
            sources, targets = (self._axes(flat(each)) for each in (x.sources, x.targets))
            return f"{x.op}[{sources} → {targets}]({parts[0]})"
        if not isinstance(x, Contraction):
            return f"δ[{self._axes(sorted(x.axes))}]"
        if x.slides:
            name = "Window" if any(slide.tap for slide in x.slides) else "Part"
            parts[0] = f"{name}[{'; '.join(map(self._slide, x.slides))}]({parts[0]})"
        text = " · ".join(parts)
        for name, is_averaged in (("Σ", False), ("Mean", True)):
            if axes := sorted(axis for axis in x.summed if axis.is_averaged == is_averaged):
                text = f"{name}[{self._axes(axes)}]({text})"
        return text

    def _slide(self, slide: Slide) -> str:
        return f"{self._axes(slide.source)} → {self._axes(slide.target + slide.taps)}"

    def _axes(self, axes: Iterable[Axis]) -> str:
        for axis in (listed := list(axes)):
            rounds, letter = divmod(len(self._letters), len(LETTERS))
            self._letters.setdefault(axis, LETTERS[letter] + "′" * rounds)
        return ",".join(self._letters[axis] for axis in listed)

    def _name(self, x: Operand) -> str:
        stand_in = f"{'W' if x.is_stored else 'T'}{len(self._unnamed)}"
        return self._program.names.get(x.term) or self._unnamed.setdefault(x.term, stand_in)
