"""egglog's compiled module, without the Python front end that takes a quarter second to import."""

import importlib
import sys
import threading
from importlib.machinery import PathFinder
from importlib.util import LazyLoader, find_spec, module_from_spec
from typing import Any

_PACKAGE, _COMPILED = "egglog", "egglog.bindings"
_LOCK = threading.Lock()  # the compiled module panics if it is started twice


def bindings() -> Any:
    with _LOCK:
        if _PACKAGE not in sys.modules:
            _import_lazily()
        return sys.modules.get(_COMPILED) or importlib.import_module(_COMPILED)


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
