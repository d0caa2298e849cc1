"""A compiled program, as its users call it."""

import functools
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from eqsat_fusion.errors import Error
from eqsat_fusion.files import PathLike, Sources, require_unread
from eqsat_fusion.ir.arguments import ordered_inputs
from eqsat_fusion.ir.constants import Constant
from eqsat_fusion.ir.dims import Symbolic
from eqsat_fusion.ir.tensor_type import TensorType
from eqsat_fusion.targets.cpu.runtime.file import write_image
from eqsat_fusion.targets.cpu.runtime.frames import Caller, Process, Runner
from eqsat_fusion.targets.cpu.runtime.image import Image, Stored
from eqsat_fusion.targets.cpu.runtime.machine import entry_of, machine
from eqsat_fusion.targets.cpu.runtime.profile import KernelTime, Profile
from eqsat_fusion.targets.cpu.runtime.stateful import Stateful

MOST_SIGNATURES = 1 << 12  # of inputs, remembered as checked


class TensorSpec(NamedTuple):
    """A size that changes from call to call is a string. None stands for what is not known."""

    shape: tuple[int | str, ...] | None
    dtype: np.dtype | None

    def __str__(self) -> str:
        return str(TensorType(self.shape, self.dtype))  # type: ignore[arg-type]


class NativeProgram:
    """Call it with a dict of arrays. Calls from several threads run side by side.

    `fallbacks` names the op of each node that is left to the reference, and so takes the GIL.
    """

    def __init__(self, image: Image, threads: int) -> None:
        self.threads, self.fallbacks = threads, image.fallbacks
        self.scratch_bytes = image.scratch_bytes
        self.sources: Sources = {}
        self._image, self._machine = image, machine()
        self._library = self._machine.link(image.kernels)
        addresses = {name: self._library[entry_of(name)] for name in image.kernels}
        constants = [functools.partial(_array, each, image.weights) for each in image.constants]
        constant = functools.cache(lambda number: constants[number]())
        process = Process(
            self._machine, self._machine.addresses | addresses, image.weights, constant
        )
        self._runner = Runner(image.routine, process)
        self._types = {place.name: place.type for place in image.routine.inputs}
        self._defaults = {name: Constant.of(constant(at)) for name, at in image.defaults.items()}
        self._accepted: set[object] = set()

    @property
    def inputs(self) -> dict[str, TensorSpec]:
        """By name, in order."""
        return {name: _described(each) for name, each in self._types.items()}

    @property
    def outputs(self) -> dict[str, TensorSpec]:
        places = zip(self._image.output_names, self._image.routine.outputs, strict=True)
        return {name: _described(place.type) for name, place in places}

    def __call__(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        return self._run(self._ordered(inputs))

    def stateful(self, carry: Mapping[str, str] | None = None) -> Stateful:
        """A callable that gives each output in `carry` to that input of its next call.

        By default each "present.X" goes to "past_key_values.X". An output that extends its input
        grows in place.
        """
        return Stateful(self._image, self._defaults, self._run, carry)

    def save(self, path: PathLike) -> None:
        """One file with the code and the weights, for `ef.load`."""
        require_unread(path, self.sources)
        write_image(self._image, path)

    def profile(self, inputs: Mapping[str, Any], calls: int = 10) -> list[KernelTime]:
        """Each kernel's median time in a call, in launch order."""
        if not isinstance(calls, Integral) or calls < 1:
            raise Error(f"calls is {calls!r}; expected a whole number, 1 or more")
        profile = Profile(self._image.routine.launches)
        given = self._ordered(inputs)
        self._run(given)
        for _ in range(calls):
            self._run(given, profile.next_call())
        return profile.times()

    def _run(self, given: Sequence[Any], observe: Any = None) -> dict[str, Any]:
        threads = self.threads
        team = self._machine.team(threads)
        try:
            results = self._runner.run(given, {}, Caller(team, threads, observe))
        finally:
            self._machine.idle_teams[threads].append(team)
        return dict(zip(self._image.output_names, results, strict=True))

    def _ordered(self, inputs: Mapping[str, Any]) -> list[Any]:
        """The full check takes longer than a small kernel, so inputs like earlier ones skip it."""
        is_plain = type(inputs) is dict and all(type(x) is np.ndarray for x in inputs.values())
        signature = is_plain and tuple([(name, x.shape, x.dtype) for name, x in inputs.items()])
        if signature in self._accepted:
            return [inputs[name] for name in self._types]
        given = ordered_inputs(self._types, self._defaults, inputs)
        if signature and len(inputs) == len(given) and len(self._accepted) < MOST_SIGNATURES:
            self._accepted.add(signature)
        return given

    def __repr__(self) -> str:
        def listed(ports: Mapping[str, TensorSpec]) -> str:
            return ", ".join(f"{name}: {port}" for name, port in ports.items())

        return f"<NativeProgram ({listed(self.inputs)}) -> ({listed(self.outputs)})>"


def _described(tensor_type: TensorType) -> TensorSpec:
    shape = tensor_type.known_shape
    sizes: Any = shape and tuple(str(dim) if isinstance(dim, Symbolic) else dim for dim in shape)
    return TensorSpec(sizes, tensor_type.known_dtype)


def _array(stored: Stored, weights: np.ndarray) -> np.ndarray:
    shape, dtype = stored.type.sizes, stored.type.dtype
    if dtype.hasobject:
        return np.array(stored.strings, object).reshape(shape)
    return np.ndarray(shape, dtype, weights, stored.offset)
