"""The back end of `torch.compile`, which finds it through the package's entry point."""

import functools
import threading
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from eqsat_fusion.api import optimize
from eqsat_fusion.errors import Error, import_extra, unknown
from eqsat_fusion.frontends.torch.arrays import as_array, as_tensor
from eqsat_fusion.frontends.torch.dynamo import Traced, size_test
from eqsat_fusion.frontends.torch.weights import Watch

OPTIONS = ("math", "rules", "without", "time_limit")
MOST_VARIANTS = 8  # programs of one graph and its weights, for other numbers or sizes
MOST_PROGRAMS = 128  # of one graph
# A weight that changes so many times, each within so few calls, becomes an input.
MOST_CHANGES, FEW_CALLS = 2, 10

_building = threading.RLock()  # torch.export changes global state
_warned: set[str] = set()  # a model may be many graphs, with one reason


def compile_graph(
    module: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    mode: str | None = None,  # the modes are Inductor's
    options: Mapping[str, Any] | None = None,
) -> "_Compiled":
    for name in options or ():
        if name not in OPTIONS:
            raise unknown("option", name, OPTIONS)
    import_extra("halide", "torch")
    return _Compiled(Traced(module), options or {})


compile_graph.reset = _warned.clear  # type: ignore[attr-defined]


class _Program:
    """Native code for a graph at some weights and numbers."""

    def __init__(
        self, traced: Traced, args: Sequence[Any], weights: list[int], options: Mapping[str, Any]
    ) -> None:
        self._traced, self._numbers, self.calls = traced, traced.numbers_in(args), 0
        self._inputs = [at for at in traced.tensors if at not in weights]
        translation = traced.export(args, self._inputs)
        if translation.writes_inputs:
            raise Error("it writes to an input in place")
        result = optimize(translation.model, "cpu", **options)
        if any(n.foreign and n.foreign.is_random for n in result.saturated.graph.live_nodes()):
            raise Error("it draws random numbers; for Dropout, call the module's eval()")
        self._native = native = [result.compile(torch.get_num_threads())]
        self._names = list(native[0].inputs)
        self._takes = functools.lru_cache(1 << 12)(size_test(translation.program))
        self.weights = Watch(args, weights, on_free=lambda _: native.clear())

    def serves(self, args: Sequence[Any]) -> bool:
        return (
            self.weights.holds(args)
            and self._traced.numbers_in(args) == self._numbers
            and self._takes(tuple([args[at].shape for at in self._inputs]))
        )

    def __call__(self, args: Sequence[Any]) -> list[Any]:
        self.calls += 1
        arrays = (as_array(args[at]) for at in self._inputs)
        outputs = self._native[0](dict(zip(self._names, arrays, strict=True)))
        results = list(map(_laid_out, outputs.values(), self._traced.layouts))
        return self._traced.aliases.restored(results, args)


def _laid_out(array: Any, order: list[int] | None) -> Any:
    """With its axes in PyTorch's order in memory, on which a later `view` may rely."""
    if order is None:
        return int(array)
    if order == sorted(order):
        return as_tensor(array)
    return as_tensor(array).permute(order).contiguous().movedim(sorted(order), order)


class _Compiled:
    """Compiles at its first call, when Dynamo's own tracing is over."""

    def __init__(self, traced: Traced, options: Mapping[str, Any]) -> None:
        self._traced, self._options, self._refusal = traced, options, traced.refusal
        self._programs: list[_Program] = []
        self._changes = Counter[int]()

    def __call__(self, *args: Any) -> Any:
        try:
            return (self._found(args) or self._built(args))(args)
        except Error as error:
            reason = str(error)
        results = self._traced.module(*args)  # if the inputs are at fault, PyTorch says so
        if reason not in _warned:
            warnings.warn(f"eqsat_fusion leaves a graph to eager PyTorch: {reason}", stacklevel=1)
            _warned.add(reason)
        return results

    def _found(self, args: Sequence[Any]) -> _Program | None:
        return next((program for program in self._programs if program.serves(args)), None)

    def _built(self, args: Sequence[Any]) -> _Program:
        if self._refusal:
            raise Error(self._refusal)
        with _building:
            if program := self._found(args):  # by another thread, meanwhile
                return program
            self._drop_stale()
            variants = sum(program.weights.is_of(args) for program in self._programs)
            if variants >= MOST_VARIANTS or len(self._programs) >= MOST_PROGRAMS:
                raise Error("its numbers or weights keep changing; pass them as tensors")
            # A tensor from inference mode counts no versions, so a write to it would be missed.
            weights = [
                at
                for at in self._traced.weights
                if self._changes[at] < MOST_CHANGES and not args[at].is_inference()
            ]
            try:
                program = _Program(self._traced, args, weights, self._options)
            except Exception as error:  # the model can run, whatever went wrong here
                self._refusal = str(error) if isinstance(error, Error) else repr(error)
                raise Error(self._refusal) from error
            self._programs = [*self._programs, program]
            return program

    def _drop_stale(self) -> None:
        changes = {program: program.weights.changed() for program in self._programs}
        self._programs = [program for program, changed in changes.items() if not changed]
        self._changes.update(
            {at for p, found in changes.items() if p.calls < FEW_CALLS for at in found}
        )
