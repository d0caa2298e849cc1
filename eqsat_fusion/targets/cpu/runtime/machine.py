"""Links machine.ll and the kernels into this process, and keeps its teams of threads."""

import ctypes
import functools
import itertools
import os
import re
import sys
import threading
from collections import defaultdict
from collections.abc import Mapping
from importlib import resources
from typing import Any

from eqsat_fusion.errors import Error, import_extra

FUNCTIONS = (
    "multiply_add", "floordiv", "min", "max", "select", "launch", "copy", "outside", "reserve",
)  # fmt: skip
_FOR_KERNELS = ("halide_malloc", "halide_free", "halide_do_par_for")
_TEAM_WORDS, _WORKER_WORDS = 7, 3
_POINTER = ctypes.c_void_p
_starting = threading.Lock()


class Machine:
    """One for each process. It is never unloaded, since workers wait in it."""

    def __init__(self) -> None:
        self.llvm = llvm = import_extra("llvmlite.binding", "load")
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        self._jit, self._numbers = (
            llvm.create_lljit_compiler(suppress_errors=True),
            itertools.count(),
        )
        source = resources.files(__package__).joinpath("machine.ll").read_text("utf-8")
        builder = llvm.JITLibraryBuilder().add_ir(source).add_current_process()
        system = ctypes.CDLL("kernel32" if os.name == "nt" else None)
        pause = system.SwitchToThread if os.name == "nt" else system.sched_yield
        builder.import_symbol("yield", _address(pause))
        builder.import_symbol(
            "advise", _address(system.madvise if sys.platform == "linux" else pause)
        )
        names = (*FUNCTIONS, *_FOR_KERNELS, "failure", "run", "work")
        for name in names:
            builder.export_symbol(name)
        library = builder.link(self._jit, "machine")
        self.addresses: dict[str, int] = {name: library[name] for name in names}
        library.detach()
        self.run = ctypes.CFUNCTYPE(None, _POINTER, _POINTER, ctypes.c_bool)(self.addresses["run"])
        self._malloc = ctypes.PYFUNCTYPE(_POINTER, _POINTER, ctypes.c_int64)(
            self.addresses["halide_malloc"]
        )
        self.free = functools.partial(
            ctypes.PYFUNCTYPE(None, _POINTER, _POINTER)(self.addresses["halide_free"]), None
        )
        self.idle_teams: dict[int, list[int]] = defaultdict(list)  # by their number of threads
        if hasattr(os, "register_at_fork"):  # a child has none of the workers
            os.register_at_fork(after_in_child=self.idle_teams.clear)

    def link(self, kernels: Mapping[str, bytes]) -> Any:
        """The library gives each kernel's address by `entry_of` its name, while it is held."""
        builder = self.llvm.JITLibraryBuilder().add_current_process()
        for name in _FOR_KERNELS:
            builder.import_symbol(name, self.addresses[name])
        for name, code in kernels.items():
            builder.add_object_img(code).export_symbol(entry_of(name))
            for handler in re.findall(rb"halide_error\w*", code):
                builder.import_symbol(handler.decode(), self.addresses["failure"])
        try:
            return builder.link(self._jit, f"kernels {next(self._numbers)}")
        except RuntimeError as error:
            raise Error(f"the kernels cannot be linked here ({error}); compile them here") from None

    def team(self, threads: int) -> int:
        """For one caller, who gives it back to `idle_teams`. All programs share these."""
        try:
            return self.idle_teams[threads].pop()
        except IndexError:
            pass
        words = _TEAM_WORDS + _WORKER_WORDS * (threads - 1)
        team = self._malloc(None, 8 * words)
        fields: Any = (ctypes.c_uint64 * words).from_address(team)
        fields[:_TEAM_WORDS] = [0] * (_TEAM_WORDS - 1) + [threads - 1]
        for at in range(_TEAM_WORDS, words, _WORKER_WORDS):
            lock = _python("PyThread_allocate_lock", _POINTER)()
            _python("PyThread_acquire_lock", ctypes.c_int, _POINTER, ctypes.c_int)(lock, 1)
            fields[at : at + _WORKER_WORDS] = [team, 0, lock]
            # If the system has no thread to give, the caller does that worker's tasks.
            start = _python("PyThread_start_new_thread", ctypes.c_ulong, _POINTER, _POINTER)
            start(self.addresses["work"], team + 8 * at)
        return team


def entry_of(kernel: str) -> str:
    """Halide's wrapper, which takes the addresses of the arguments."""
    return f"{kernel}_argv"


def _python(name: str, *types: Any) -> Any:
    """The interpreter's portable threads and locks, which need no GIL once they exist."""
    return ctypes.PYFUNCTYPE(*types)((name, ctypes.pythonapi))


def _address(function: Any) -> int | None:
    return ctypes.cast(function, _POINTER).value


_machine = functools.cache(Machine)


def machine() -> Machine:
    with _starting:
        return _machine()
