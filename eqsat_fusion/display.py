"""The hook by which objects of any layer draw themselves in a notebook."""

import importlib
from typing import Any


def explore() -> Any:
    """The package of views. It stands above what it draws, so it is found by name, on use."""
    return importlib.import_module("eqsat_fusion.explore")


class Drawable:
    """A notebook shows whatever `show()` returns."""

    __slots__ = ()

    def show(self) -> Any:
        raise NotImplementedError

    def _repr_html_(self) -> str:
        return str(self.show()._repr_html_())

    def _repr_mimebundle_(self, include: Any = None, exclude: Any = None) -> dict[str, Any]:
        return dict(self.show()._repr_mimebundle_())
