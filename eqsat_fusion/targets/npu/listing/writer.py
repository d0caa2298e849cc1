"""Writes a program as text. docs/hardware.md describes the format."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, BinaryIO

from eqsat_fusion.files import PathLike, copy_permissions, is_stream, replacing
from eqsat_fusion.fusion.plan import Role
from eqsat_fusion.ir.strided import Box
from eqsat_fusion.targets.npu.hardware import Hardware
from eqsat_fusion.targets.npu.isa.code import Code, Launch, bodies_of
from eqsat_fusion.targets.npu.isa.table import Routine
from eqsat_fusion.targets.npu.isa.uops import Tile, line_end, line_start
from eqsat_fusion.targets.npu.listing.encoding import dump_form
from eqsat_fusion.targets.npu.listing.weights import dump_constant, is_inline, weights_path
from eqsat_fusion.targets.saved_nodes import dump_node
from eqsat_fusion.targets.saved_types import dump_type

MAGIC = "eqsat-fusion listing"
VERSION = 3


def write_listing(
    path: PathLike, code: Code, hardware: Hardware, schedule: str, with_weights: bool
) -> None:
    with ExitStack() as stack:
        temporary = stack.enter_context(replacing(path))
        file = stack.enter_context(temporary.open("w", encoding="utf-8", newline="\n"))
        weights = None
        if with_weights and not is_stream(path) and _has_weights(code):
            temporary = stack.enter_context(replacing(weights_path(path)))
            weights = stack.enter_context(temporary.open("wb"))
            copy_permissions(path, temporary)
        head = [f"{MAGIC} {VERSION}", _line("hardware", hardware.to_dict())]
        for lines in ([*head, _line("schedule", schedule)], _Writer(hardware, weights).lines(code)):
            file.writelines(f"{line}\n" for line in lines)


def _has_weights(code: Code) -> bool:
    bodies = [body for step in code.steps for body in bodies_of(step)]
    constants = [*code.constants.values(), *code.defaults.values()]
    return not all(map(is_inline, constants)) or any(map(_has_weights, bodies))


def _line(keyword: str, data: Any) -> str:
    return f"{keyword} {json.dumps(data)}"


class _Writer:
    def __init__(self, hardware: Hardware, weights: BinaryIO | None) -> None:
        self.hardware = hardware
        self.weights = weights
        self.line_ends: dict[Routine, list[str]] = {}

    def lines(self, code: Code) -> Iterator[str]:
        for name, tensor_type in code.types.items():
            data: dict[str, Any] = {"name": name, "type": dump_type(tensor_type)}
            if name in code.addresses:
                data["address"] = code.addresses[name]
            if name in code.extensions:
                data["head_of"] = code.extensions[name]
            for key, constants in (("constant", code.constants), ("default", code.defaults)):
                if name in constants:
                    data[key] = dump_constant(constants[name], self.weights)
            yield _line("tensor", data)
        yield _line("inputs", code.inputs)
        for step in code.steps:
            if step.role is Role.ALIAS:
                yield _line("alias", [*step.inputs, *step.outputs])
                continue
            data = {"ops": step.ops, "origins": step.origins, "cost": vars(step.own_cost)}
            if isinstance(step, Launch):
                yield from self._launch(step, data)
                continue
            assert step.node is not None
            data |= {"inputs": step.inputs, "outputs": step.outputs, "bodies": len(step.bodies)}
            yield _line("host", data | {"node": dump_node(step.node)})
            for body in bodies_of(step):
                yield from self.lines(body)
        yield _line("outputs", code.outputs)

    def _launch(self, launch: Launch, data: dict[str, Any]) -> Iterator[str]:
        routine = launch.routine
        if routine not in self.line_ends:
            self.line_ends[routine] = _line_ends(routine)
        forms, ends = [form.columns for form in routine.uops.forms], self.line_ends[routine]
        data |= {
            "tensors": launch.tensors,
            "outputs": [routine.outputs.start, routine.outputs.stop],
            "tiling": dict(launch.tiling),
        }
        if routine.reserved or routine.on_chip:
            data |= {"reserved": routine.reserved, "resident": list(routine.on_chip.items())}
        if routine.heads:
            data["heads"] = list(routine.heads.items())
        yield _line("launch", data)
        for form in forms:
            yield _line("form", dump_form(form, self.hardware))
        starts = [line_start(form, launch.tensors) for form in forms]
        for number, end in zip(routine.uops.form_numbers.tolist(), ends, strict=True):
            yield starts[number] + end


def _line_ends(routine: Routine) -> list[str]:
    """For every uOp, the part of its line that holds no name."""
    ends = []
    for number, uop in zip(routine.uops.form_numbers.tolist(), routine.uops, strict=True):
        words = [str(number), *map(_tile, [*uop.tiles, *filter(None, [uop.target])])]
        if uop.remote is not None:
            words.append(_box(uop.remote.box))
        if uop.chunk.of > 1:
            words.append("{}/{}@{!r}".format(*uop.chunk))
        ends.append(f"{line_end(uop, True)} ; {' '.join(words)}")
    return ends


def _box(box: Box) -> str:
    return f"[{','.join([f'{low}:{high}' for low, high in box])}]"


def _tile(tile: Tile) -> str:
    return _box(tile.box) if tile.box == tile.held else f"{_box(tile.box)}of{_box(tile.held)}"
