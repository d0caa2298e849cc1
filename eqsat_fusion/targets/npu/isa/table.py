"""A routine's uOps, held as columns: a large kernel has millions, but only a few forms."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from eqsat_fusion.ir.strided import Box
from eqsat_fusion.ir.types import TensorType
from eqsat_fusion.targets.npu.isa.uops import Chunk, Remote, Tile, Uop


class Form(NamedTuple):
    """The uOps that differ only in position, addresses, boxes and chunk.

    Each such number in `columns` is an array with an entry for each uOp, or one that all share.
    """

    columns: Uop
    places: np.ndarray  # in the routine

    def select(self, rows: np.ndarray) -> Form:
        taken: dict[int, np.ndarray] = {}

        def take(column: Any) -> Any:
            if isinstance(column, np.ndarray) and id(column) not in taken:
                taken[id(column)] = column[rows]
            return taken.get(id(column), column)

        return Form(_combined(take, self.columns), self.places[rows])

    def column(self, values: Any) -> np.ndarray:
        array = np.asarray(values)  # np.broadcast_to would take a tenth of a small kernel's time
        return array if array.ndim else np.ndarray(self.places.shape, array.dtype, array, 0, (0,))


class UopTable:
    def __init__(self, forms: Iterable[Form]) -> None:
        """The places need only be in the right order. They are numbered from 0 here."""
        given = [form for form in forms if len(form.places)]
        keys = np.concatenate([np.empty(0), *(form.places for form in given)])
        ranks = np.empty(len(keys), np.int64)
        ranks[np.argsort(keys, kind="stable")] = np.arange(len(keys))
        self.forms: list[Form] = []
        self.form_numbers = np.empty(len(keys), np.int64)  # by uOp
        for number, form in enumerate(given):
            form, ranks = form._replace(places=ranks[: len(form.places)]), ranks[len(form.places) :]
            if (np.diff(form.places) < 0).any():
                form = form.select(np.argsort(form.places))
            self.forms.append(form)
            self.form_numbers[form.places] = number

    @classmethod
    def of(cls, uops: Sequence[Uop]) -> UopTable:
        groups = defaultdict(list)
        for place, uop in enumerate(uops):
            groups[_form_key(uop)].append(place)
        return cls(
            Form(
                _combined(lambda *row: np.array(row), *(uops[p] for p in places)), np.array(places)
            )
            for places in groups.values()
        )

    def __len__(self) -> int:
        return len(self.form_numbers)

    def __iter__(self) -> Iterator[Uop]:
        rows = [_rows(form.columns) for form in self.forms]
        return (next(rows[number]) for number in self.form_numbers.data)


@dataclass(frozen=True, eq=False)
class Routine:
    """A kernel's uOps. Equal kernels share one, and bind its ports to their own tensors."""

    uops: UopTable
    ports: tuple[TensorType, ...]  # the inputs, then the outputs, then what it prefetches
    outputs: range  # among the ports
    # The SRAM address of each port whose tensor stays there between kernels.
    on_chip: Mapping[int, int] = field(default_factory=dict)
    reserved: int = 0  # bytes at the bottom of SRAM that hold such tensors
    # The sizes of the head in a port's storage: all there is of an input, or what an output keeps.
    heads: Mapping[int, tuple[int, ...]] = field(default_factory=dict)


def _form_key(uop: Uop) -> Any:
    operands = [
        (*operand[:3], len(operand.held), len(operand.box))
        if isinstance(operand, Tile)
        else operand is not None and (operand.shape, operand.dtype, operand.tobytes())
        for operand in (uop.target, *uop.sources)
    ]
    remote = uop.remote and (*uop.remote[:-1], len(uop.remote.box))
    return uop.engine, len(uop.position), remote, uop.operation, *operands


def _combined(combine: Callable[..., Any], *uops: Any) -> Uop:
    """The uOp whose every number is `combine` of those of the given ones, which share a form."""

    def numbers(*rows: Any) -> Any:
        return tuple(map(combine, *rows))

    def box(*boxes: Box) -> Box:
        return tuple(map(numbers, *boxes))

    def operand(*tiles: Any) -> Any:
        if not isinstance(tiles[0], Tile):
            return tiles[0]
        *_, addresses, held, boxes = zip(*tiles, strict=True)
        return tiles[0]._replace(address=combine(*addresses), held=box(*held), box=box(*boxes))

    _, positions, targets, sources, remotes, _, chunks, _ = zip(*uops, strict=True)
    return uops[0]._replace(  # type: ignore[no-any-return]
        position=numbers(*positions),
        target=operand(*targets),
        sources=tuple(map(operand, *sources)),
        remote=remotes[0] and remotes[0]._replace(box=box(*(remote.box for remote in remotes))),
        chunk=Chunk(*numbers(*chunks)),
    )


def _rows(columns: Uop) -> Iterator[Uop]:
    same = itertools.repeat

    def number(column: Any) -> Iterator[Any]:
        return iter(column.data) if isinstance(column, np.ndarray) else same(column)

    def together(parts: list[Iterator[Any]]) -> Iterator[Any]:
        return zip(*parts, strict=False) if parts else same(())

    def box(ranges: Box) -> Iterator[Box]:
        return together([together([number(low), number(high)]) for low, high in ranges])

    def operand(tile: Any) -> Iterator[Any]:
        if not isinstance(tile, Tile):
            return same(tile)
        placement = number(tile.address), box(tile.held), box(tile.box)
        return map(Tile, *map(same, tile[:3]), *placement)

    remote = columns.remote
    return map(
        Uop,
        same(columns.engine),
        together(list(map(number, columns.position))),
        operand(columns.target),
        together(list(map(operand, columns.sources))),
        map(Remote, *map(same, remote[:-1]), box(remote.box)) if remote else same(None),
        same(columns.operation),
        map(Chunk, *map(number, columns.chunk)),
        same(columns.product),
    )
