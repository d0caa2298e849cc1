"""A converter gives a node's outputs, or raises Inexpressible to keep the node as it is."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from eqsat_fusion.frontends.onnx.importer.scope import Inexpressible, Site
from eqsat_fusion.ir.tensor import Tensor

Converter: TypeAlias = Callable[[Site], Tensor | Sequence[Tensor | None]]
CONVERTERS: dict[str, Converter] = {}


def converts(*ops: str, any_type: bool = False) -> Callable[[Converter], Converter]:
    """Unless `any_type`, the converter sees only inputs of known rank and an ordinary dtype."""

    def register(converter: Converter) -> Converter:
        def on_regular_types(site: Site) -> Tensor | Sequence[Tensor | None]:
            for tensor in site.operands:
                if not tensor.type.is_regular:
                    raise Inexpressible(f"the op table takes no operand of the type {tensor.type}")
            return converter(site)

        CONVERTERS.update(dict.fromkeys(ops, converter if any_type else on_regular_types))
        return converter

    return register
