"""Finds where two models part, among the tensors whose names they share."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, ValueInfoProto

from eqsat_fusion.check.comparison import compare
from eqsat_fusion.check.subject import Subject
from eqsat_fusion.errors import Error
from eqsat_fusion.frontends.onnx.protos import captured_names, describe

_AT_ONCE = 32  # tensors kept from one run; all of a large model's would not fit in memory


def first_difference(
    original: Subject, exported: Subject, inputs: Mapping[str, Any], precision: np.dtype
) -> str:
    """A clause that names a tensor which differs though those that it comes from do not."""
    makers = {name: node for node in original.proto.graph.node for name in node.output if name}
    kept = {name for node in exported.proto.graph.node for name in node.output}
    suspects, found = [name for name in makers if name in kept], ""
    while suspects:
        probed = suspects[:: -(len(suspects) // _AT_ONCE + 1)][::-1]
        try:
            before, after = (_values(each, probed, inputs) for each in (original, exported))
        except Error:
            break
        wrong = [n for n in probed if not compare({n: after[n]}, {n: before[n]}, precision).ok]
        left = _ancestors(wrong[:1], makers) if wrong else set(suspects)
        left -= {*wrong, *_ancestors({*probed} - {*wrong}, makers)}
        suspects, found = [name for name in suspects if name in left], [*wrong, found][0]
    return found and f"; the first tensor that differs is {found!r}, from {describe(makers[found])}"


def _values(subject: Subject, names: list[str], inputs: Mapping[str, Any]) -> dict[str, Any]:
    def expose(model: ModelProto) -> None:
        del model.graph.output[:]
        model.graph.output.extend(ValueInfoProto(name=name) for name in names)

    return subject.edited(expose).run(inputs)


def _ancestors(names: Iterable[str], makers: Mapping[str, NodeProto]) -> set[str]:
    """The names, and those of all that they are computed from."""
    found, pending = set[str](), list(names)
    while pending:
        name = pending.pop()
        if name in makers and name not in found:
            found.add(name)
            pending += [*makers[name].input, *captured_names(makers[name])]
    return found
