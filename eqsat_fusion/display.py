"""The hook by which objects of any layer draw themselves in a notebook."""

import functools
import importlib
from typing import Any


@functools.singledispatch
def view_of(subject: object, *options: Any) -> Any:
    """`explore` stands above what it draws, and registers a view here for each type."""
    importlib.import_module("eqsat_fusion.explore")  # the package imports its parts on first use
    if (view := view_of.dispatch(type(subject))) is view_of.dispatch(object):
        raise NotImplementedError(f"a {type(subject).__name__} has no view")
    return view(subject, *options)


class Drawable:
    """A notebook shows whatever `show()` returns."""

    __slots__ = ()

    def show(self) -> Any:
        raise NotImplementedError

    def _repr_html_(self) -> str:
        return str(self.show()._repr_html_())

    def _repr_mimebundle_(self, include: Any = None, exclude: Any = None) -> dict[str, Any]:
        return dict(self.show()._repr_mimebundle_())
