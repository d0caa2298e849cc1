"""A converter gives a node's outputs, or raises Inexpressible to keep the node as it is."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from eqsat_fusion.frontends.onnx.importer.scope import NOT_IN_TABLE, Inexpressible, Site
from eqsat_fusion.ir.tensor import Tensor
from eqsat_fusion.ir.types import DTYPES

Converter: TypeAlias = Callable[[Site], Tensor | Sequence[Tensor | None]]
CONVERTERS: dict[str, Converter] = {}  # outside the standard domain, by domain.op

# These may take the narrow dtypes, since they compute nothing in them.
_CARRYING = frozenset({
    "Cast", "Concat", "Expand", "Flatten", "Gather", "Reshape", "Slice", "Split", "Squeeze",
    "Transpose", "Unsqueeze",
})  # fmt: skip


def converts(
    *ops: str, any_type: bool = False, is_quantised: bool = False
) -> Callable[[Converter], Converter]:
    """Unless `any_type`, the converter sees only inputs of known rank and a dtype that it takes."""

    def register(converter: Converter) -> Converter:
        def on_regular_types(site: Site) -> Tensor | Sequence[Tensor | None]:
            site.require(
                not (is_quantised and site.run.is_export), "runtimes match it as it stands"
            )
            takes_narrow = is_quantised or (site.op in _CARRYING and not site.run.is_export)
            for tensor in site.operands:
                if not tensor.type.is_regular or not (takes_narrow or tensor.dtype in DTYPES):
                    raise Inexpressible(f"the op table takes no operand of the type {tensor.type}")
            return converter(site)

        CONVERTERS.update(dict.fromkeys(ops, converter if any_type else on_regular_types))
        return converter

    return register


def converts_natively(*ops: str) -> Callable[[Converter], Converter]:
    """For ops that an export keeps whole, and native code computes in parts."""

    def register(converter: Converter) -> Converter:
        def if_native(site: Site) -> Tensor | Sequence[Tensor | None]:
            types = [tensor.type for tensor in site.operands]
            is_plain = all(each.is_regular and each.dtype in DTYPES for each in types)
            is_folded = all(tensor.constant is not None for tensor in site.operands)
            site.require(site.run.is_native and is_plain and not is_folded, NOT_IN_TABLE)
            return converter(site)

        CONVERTERS.update(dict.fromkeys(ops, if_native))
        return converter

    return register


def converts_quantised(*ops: str) -> Callable[[Converter], Converter]:
    return converts(*ops, is_quantised=True)
