"""What a view draws, whatever it stands for: boxes that hold items, and edges into the items."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from eqsat_fusion.errors import unknown
from eqsat_fusion.ir.constants import Constant

MAX_OPERANDS = 8


class Edge(NamedTuple):
    """An edge from the box `source`. It ends above that column of the item's first line."""

    source: int
    column: float


@dataclass(frozen=True)
class Item:
    lines: tuple[str, ...]
    ports: tuple[Edge, ...] = ()
    style: str = ""  # classes of diagram.css
    details: str = ""
    born: int = 0  # the first step that shows it


@dataclass(frozen=True)
class Box:
    items: tuple[Item, ...]
    caption: tuple[str, ...]  # the lines under the items
    names: tuple[str, ...]  # by which it is found; the first is its own
    details: str = ""
    style: str = ""

    @property
    def sources(self) -> list[int]:
        return list(dict.fromkeys(port.source for item in self.items for port in item.ports))

    @property
    def born(self) -> int:
        return min((item.born for item in self.items), default=0)


class Step(NamedTuple):
    summary: str
    rules: dict[str, int]  # matches, by the rules that fired


@dataclass(frozen=True)
class Diagram:
    title: str
    noun: str  # what its boxes are, in the plural
    boxes: dict[int, Box]  # the keys rise from the inputs to the outputs
    start: int | None  # the box that a view opens at, unless it is given a name
    legend: dict[str, str] = field(default_factory=dict)  # the meaning of each style
    steps: tuple[Step, ...] = ()

    def find(self, name: str) -> int:
        """The box with this name. One that owns it goes before one that only mentions it."""
        places = [
            (box.names.index(name), key) for key, box in self.boxes.items() if name in box.names
        ]
        if not places:
            names = {name for box in self.boxes.values() for name in box.names}
            raise unknown("tensor", name, sorted(names))
        return min(places)[1]


def printable(text: str) -> str:
    """XML has no way to write most control characters."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def shortened(name: str, limit: int = 40) -> str:
    """On one line. Exporters put what tells names apart at the end, so that is what stays."""
    text = printable(name).replace("\n", "\\n")
    if len(text) > limit:
        text = text.removesuffix("_output_0")  # PyTorch's, on every tensor
    return text if len(text) <= limit else "…" + text[1 - limit :]


def constant_text(constant: Constant, name: str | None) -> str:
    """A number by its value, and any other constant by its name or shape."""
    if constant.type.size == 1 and constant.type.is_regular and not constant.absence:
        value = constant.value().item()
        return str(value) if isinstance(value, int) else f"{float(value):.4g}"
    return shortened(name, 14) if name else f"[{'×'.join(map(str, constant.type.shape))}]"


def call(op: str, operands: Sequence[int | str]) -> tuple[tuple[str], tuple[Edge, ...]]:
    """`Mul(•, 0.5)` as an item's lines and ports. An operand is a box's key, or text."""
    shown = list(operands[:MAX_OPERANDS])
    if len(operands) > MAX_OPERANDS:
        shown.append(f"{len(operands) - MAX_OPERANDS} more")
    text, ports = shortened(op) + "(", []
    for place, operand in enumerate(shown):
        text += ", " * bool(place)
        if isinstance(operand, int):
            ports.append(Edge(operand, len(text) + 0.5))
        text += "•" if isinstance(operand, int) else operand
    return (text + ")",), tuple(ports)
