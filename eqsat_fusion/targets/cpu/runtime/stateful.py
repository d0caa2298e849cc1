"""Carries outputs to the inputs of the next call, as a decoder does its cache."""

from __future__ import annotations

import contextlib
import math
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from eqsat_fusion.errors import Error
from eqsat_fusion.ir.arguments import bind_sizes, ordered_inputs
from eqsat_fusion.ir.constants import Constant
from eqsat_fusion.ir.dims import conflict, substitute, symbols
from eqsat_fusion.ir.tensor_type import TensorType
from eqsat_fusion.targets.addresses import ALIGNMENT
from eqsat_fusion.targets.cpu.runtime.frames import Lent, sized
from eqsat_fusion.targets.cpu.runtime.image import Image

PRESENT, PAST = "present.", "past_key_values."
LEAST_CAPACITY = 64


class Stateful:
    """Call it as the program, without the carried inputs. It holds one sequence, for one caller.

    The carried outputs that it returns are read-only. To start from a state of your own, give
    those inputs in a call.
    """

    def __init__(
        self,
        image: Image,
        defaults: Mapping[str, Constant],
        run: Callable[[Sequence[Any]], dict[str, Any]],
        carry: Mapping[str, str] | None,
    ) -> None:
        routine, names = image.routine, image.output_names
        self._types = {place.name: place.type for place in routine.inputs}
        self._outputs = {
            name: place.type for name, place in zip(names, routine.outputs, strict=True)
        }
        self._carry = _checked(carry, self._types, self._outputs)
        self._defaults, self._run = defaults, run
        # By input, the output that grows in its memory, and along which axis.
        self._growing = {
            routine.inputs[each.input].name: (names[each.output], each.axis)
            for each in routine.extensions
            if self._carry.get(names[each.output]) == routine.inputs[each.input].name
        }
        self._calling = threading.Lock()
        self.reset()

    def reset(self) -> None:
        """Start a new sequence. What earlier calls returned stays as it is."""
        self._state: dict[str, np.ndarray] = {}
        self._memory: dict[str, np.ndarray] = {}

    def __copy__(self) -> Stateful:
        """A fork of the sequence. It takes memory of its own at its first call."""
        fork = object.__new__(Stateful)
        fork.__dict__.update(self.__dict__, _memory={}, _calling=threading.Lock())
        return fork

    def __call__(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        if not self._calling.acquire(blocking=False):
            raise Error("this sequence is in a call already; give each thread its own `stateful()`")
        try:
            return self._step(inputs)
        finally:
            self._calling.release()

    def _step(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """A call that fails leaves the state as it was."""
        values, sizes = self._completed(inputs)
        wholes = {self._outputs[output] for output, _ in self._growing.values()}
        shapes = {each: sized(each.shape, sizes) for each in wholes}
        memory, given = {}, dict(values)
        for name, (output, axis) in self._growing.items():
            held = None if name in inputs else self._memory.get(name)
            memory[name] = _holding(held, values[name], axis, shapes[self._outputs[output]][axis])
            given[name] = Lent(values[name].shape, memory[name])
        outputs = self._run([given[name] for name in self._types])
        for name, (output, axis) in self._growing.items():
            outputs[output] = _start(memory[name], axis, shapes[self._outputs[output]][axis])
        for output in self._carry:
            outputs[output].flags.writeable = False
        self._state = {name: outputs[output] for output, name in self._carry.items()}
        self._memory = memory
        return outputs

    def _completed(self, inputs: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, int]]:
        """All inputs and the sizes that they give. Nothing later checks the memory that is lent."""
        if not isinstance(inputs, Mapping):
            raise Error("inputs must be a dict of arrays, without the carried ones")
        state = self._state or self._first_state(inputs)
        kept = {name: state[name] for name in self._types if name in state and name not in inputs}
        # Many layers' caches are alike, and checking the first of them checks all.
        alike = {(self._types[name], kept[name].shape): name for name in reversed(kept)}
        checked = {name: kept[name] for name in alike.values()} | {**inputs}
        types = {n: each for n, each in self._types.items() if n in checked or n not in kept}
        try:
            found = ordered_inputs(types, self._defaults, checked)
        except Error as error:
            if not (self._state and kept):
                raise
            ordered_inputs({n: types[n] for n in types if n not in kept}, self._defaults, inputs)
            raise Error(f"the carried state does not fit ({error}); call `reset` first") from None
        values, sizes = kept | dict(zip(types, found, strict=True)), dict[str, int]()
        for name, each in types.items():
            bind_sizes(each, values[name], sizes)
        return values, sizes

    def _first_state(self, inputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """Defaults, or else zeros, with 0 for each size that no other input gives."""
        given = {name: each.value() for name, each in self._defaults.items()} | {**inputs}
        sizes: dict[str, int] = {}
        for name, each in self._types.items():
            # What is no array of the right rank is refused later, by name.
            with contextlib.suppress(ValueError, TypeError, RuntimeError):
                if name in given and each.is_regular and np.ndim(given[name]) == each.rank:
                    bind_sizes(each, np.asarray(given[name]), sizes)
        state = {}
        for name in self._carry.values():
            each = self._types[name]
            shape = substitute(each.shape, dict.fromkeys(symbols(each.shape), 0) | sizes)
            state[name] = given[name] if name in given else np.zeros(shape, each.dtype)
        return state


def _checked(
    carry: Mapping[str, str] | None,
    inputs: Mapping[str, TensorType],
    outputs: Mapping[str, TensorType],
) -> dict[str, str]:
    if carry is None:
        pairs = {n: PAST + n.removeprefix(PRESENT) for n in outputs if n.startswith(PRESENT)}
        if not (carry := {output: name for output, name in pairs.items() if name in inputs}):
            raise Error(
                f"no output {PRESENT}X has an input {PAST}X; say which to carry, as in "
                "stateful(carry={output: input})"
            )
    if not isinstance(carry, Mapping):
        raise Error(f"carry is {carry!r}; expected a dict from outputs' names to inputs' names")
    for output, name in carry.items():
        for kind, wanted, known in (("output", output, outputs), ("input", name, inputs)):
            if not isinstance(wanted, str) or wanted not in known:
                raise Error(f"there is no {kind} {wanted!r} to carry; the {kind}s are {[*known]}")
        one, other = outputs[output], inputs[name]
        is_alike = (
            one.is_regular
            and other.is_regular
            and (one.dtype, one.rank) == (other.dtype, other.rank)
        )
        if not is_alike or any(map(conflict, one.shape, other.shape)):
            raise Error(
                f"the output {output!r} is {one}, and cannot be the input {name!r}, which is "
                f"{other}; leave the length of a cache unbound"
            )
        if [*carry.values()].count(name) > 1:
            raise Error(f"two outputs are carried to the input {name!r}; carry one")
    return dict(carry)


def _start(memory: np.ndarray, axis: int, length: int) -> np.ndarray:
    return memory[(slice(None),) * axis + (slice(length),)]


def _holding(memory: np.ndarray | None, head: np.ndarray, axis: int, length: int) -> np.ndarray:
    """Memory that starts with `head`, and has room for `length`. Doubling keeps copies few."""
    if memory is not None and memory.shape[axis] >= length:
        return memory
    shape = list(head.shape)
    shape[axis] = max(LEAST_CAPACITY, 2 * length)
    raw = np.empty(math.prod(shape) * head.itemsize + ALIGNMENT, np.uint8)
    memory = np.ndarray(shape, head.dtype, raw, -raw.ctypes.data % ALIGNMENT)
    _start(memory, axis, head.shape[axis])[...] = head
    return memory
