"""egglog's compiled module, without the Python front end that takes a quarter second to import."""

import importlib
import os
import struct
import sys
import tempfile
import threading
from functools import cache
from importlib.machinery import PathFinder
from importlib.metadata import version
from importlib.util import LazyLoader, find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

from eqsat_fusion.errors import Error

_PACKAGE, _COMPILED = "egglog", "egglog.bindings"
_lock = threading.Lock()  # the compiled module panics if it is started twice
_is_inherited = False  # whether it was started by the process that this one is a fork of


def bindings() -> Any:
    with _lock:
        if _PACKAGE not in sys.modules:
            _import_lazily()
        if _is_inherited and is_version_13():
            return _own_copy()
        return sys.modules.get(_COMPILED) or importlib.import_module(_COMPILED)


@cache
def is_version_13() -> bool:
    """The last that Python 3.11 can install."""
    return version(_PACKAGE).startswith("13.")


def _import_lazily() -> None:
    """The package's own code then runs when somebody first uses it."""
    outer = find_spec(_PACKAGE)
    inner = outer and PathFinder.find_spec(_COMPILED, outer.submodule_search_locations)
    if not (outer and outer.loader and inner and inner.loader):
        return
    compiled = module_from_spec(inner)
    inner.loader.exec_module(compiled)
    outer.loader = LazyLoader(outer.loader)
    package: Any = module_from_spec(outer)
    package.bindings = compiled
    sys.modules.update({_PACKAGE: package, _COMPILED: compiled})
    outer.loader.exec_module(package)


@cache
def _own_copy() -> Any:
    """The compiled module, started afresh.

    To free an e-graph, egglog 13 waits for a thread that a fork does not inherit. It starts that
    thread when it is loaded, and the system loads one file only once.
    """
    original = Path(sys.modules[_COMPILED].__file__ or "")
    try:
        with tempfile.TemporaryDirectory(prefix="eqsat-fusion-") as folder:
            copy = Path(folder, original.name)
            copy.write_bytes(_loadable_part(original))
            spec = spec_from_file_location(f"{__name__}.bindings", copy)
            assert spec is not None and spec.loader is not None
            compiled = module_from_spec(spec)
            spec.loader.exec_module(compiled)
    except (ImportError, OSError) as error:
        raise Error(
            f"egglog 13 cannot be restarted in this forked process ({error}); "
            'start workers with multiprocessing.get_context("spawn")'
        ) from None
    return compiled


def _loadable_part(library: Path) -> bytes:
    """An ELF file up to the end of its last segment: 200 MB of debugging data follow."""
    with library.open("rb") as file:
        header, end = file.read(64), -1
        if header.startswith(b"\x7fELF\x02\x01"):
            table, entry, count = struct.unpack_from("<Q14xHH", header, 32)
            file.seek(table)
            end = max(sum(struct.unpack_from("<8xQ16xQ", file.read(entry))) for _ in range(count))
        file.seek(0)
        return file.read(end)


def _after_fork() -> None:
    global _lock, _is_inherited
    _lock, _is_inherited = threading.Lock(), _COMPILED in sys.modules
    _own_copy.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
