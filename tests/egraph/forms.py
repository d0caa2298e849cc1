"""Looks into a snapshot: which forms a tensor has, and whether all forms agree."""

import numpy as np

from eqsat_fusion.check.comparison import coarsest_float, compare
from eqsat_fusion.ir.evaluate import (
    evaluate_in_order,
    evaluate_node,
    evaluate_op,
    ordered_inputs,
    value_of,
)


def output_nodes(snapshot, index=0):
    return snapshot.classes[snapshot.class_of[snapshot.graph.outputs[index][1]]].nodes


def output_ops(snapshot, index=0):
    return {node.op for node in output_nodes(snapshot, index)}


def all_ops(snapshot):
    return {node.op for eclass in snapshot.classes for node in eclass.nodes}


def smallest_choice(snapshot):
    """For each class that the outputs need, the e-node at the top of its smallest tree."""
    size = {i: 0 for i, eclass in enumerate(snapshot.classes) if not eclass.nodes}
    best, is_changing = {}, True
    while is_changing:
        is_changing = False
        for node in (node for eclass in snapshot.classes for node in eclass.nodes):
            total = 1 + sum(size.get(child, np.inf) for child in node.children)
            if total < size.get(node.eclass, np.inf):
                size[node.eclass], best[node.eclass], is_changing = total, node, True
    chosen, stack = {}, [snapshot.class_of[tensor] for _, tensor in snapshot.graph.outputs]
    while stack:
        eclass = stack.pop()
        if eclass in best and eclass not in chosen:
            chosen[eclass] = best[eclass]
            stack += best[eclass].children
    return chosen


def smallest_ops(snapshot):
    return sorted(node.op for node in smallest_choice(snapshot).values())


def tensor_values(graph, inputs):
    types = {tensor.name: tensor.type for tensor in graph.inputs}
    values = dict(zip(graph.inputs, ordered_inputs(types, graph.defaults, inputs), strict=True))
    for node in graph.live_nodes():
        outputs = evaluate_node(
            node,
            [value_of(tensor, values) for tensor in node.inputs],
            {},
            lambda index, arguments, node=node: evaluate_in_order(node.bodies[index], arguments),
        )
        values.update(zip(node.outputs, outputs, strict=True))
    return values


def assert_forms_agree(snapshot, inputs):
    """Every tensor, constant and e-node of each class gives the class's value. Returns those."""
    precision = coarsest_float(snapshot.graph)
    of_tensor = tensor_values(snapshot.graph, inputs)
    values = {}

    def record(eclass, value, what):
        expected = values.setdefault(eclass, value)
        if snapshot.classes[eclass].type.is_regular:
            comparison = compare({"y": value}, {"y": expected}, precision)
            assert comparison.ok, f"{what}: {comparison.message}"

    for tensor, eclass in snapshot.class_of.items():
        record(eclass, value_of(tensor, of_tensor), tensor)
    for number, eclass in enumerate(snapshot.classes):
        if eclass.constant is not None:
            record(number, eclass.constant.value(), eclass.tensors)
    waiting = [
        node
        for eclass in snapshot.classes
        for node in eclass.nodes
        if not node.is_foreign and node.op != "Output"
    ]
    while waiting:
        ready = [node for node in waiting if all(child in values for child in node.children)]
        assert ready, "some e-nodes can never be computed"
        waiting = [node for node in waiting if node not in ready]
        for node in ready:
            value = evaluate_op(node.op, node.attrs, [np.asarray(values[c]) for c in node.children])
            wanted = snapshot.classes[node.eclass].type
            assert (value.shape, value.dtype) == (wanted.shape, wanted.dtype)
            record(node.eclass, value, f"{node.op} by {node.rules}")
    return {name: values[snapshot.class_of[tensor]] for name, tensor in snapshot.graph.outputs}
