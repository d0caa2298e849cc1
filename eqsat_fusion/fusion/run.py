"""Runs a plan in numpy, one kernel at a time."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from eqsat_fusion.fusion.plan import Kernel, Plan, Role
from eqsat_fusion.ir.evaluate import bind_sizes, evaluate_in_order, evaluate_node, ordered_inputs


def run_plan(plan: Plan, inputs: Mapping[str, Any]) -> dict[str, Any]:
    given = ordered_inputs({name: plan.types[name] for name in plan.inputs}, plan.defaults, inputs)
    results = _run(plan, given, {})
    # Copies, so that writing to an output changes no input, weight or other output.
    return {
        name: np.array(value, order="C") if isinstance(value, np.ndarray | np.generic) else value
        for (name, _), value in zip(plan.outputs, results, strict=True)
    }


def _run(plan: Plan, inputs: Sequence[Any], outer_sizes: Mapping[str, int]) -> list[Any]:
    values, sizes = dict(zip(plan.inputs, inputs, strict=True)), dict(outer_sizes)
    for name, value in values.items():
        bind_sizes(plan.types[name], value, sizes)
    last_reader = {name: step for step in plan.steps for name in step.inputs}
    kept = {name for _, name in plan.outputs}

    def read(name: str) -> Any:
        return plan.constants[name].value() if name in plan.constants else values[name]

    for step in plan.steps:
        outputs = _outputs(plan, step, [read(name) for name in step.inputs], sizes)
        values.update(zip(step.outputs, outputs, strict=True))
        for name in step.inputs:
            if last_reader[name] is step and name not in kept:
                values.pop(name, None)
    return [read(name) for _, name in plan.outputs]


def _outputs(plan: Plan, step: Kernel, operands: list[Any], sizes: dict[str, int]) -> Sequence[Any]:
    if step.role is Role.ALIAS:
        return [np.reshape(operands[0], plan.types[step.outputs[0]].sizes)]
    if step.graph is not None:
        return evaluate_in_order(step.graph, operands)
    assert step.node is not None
    return evaluate_node(
        step.node,
        operands,
        sizes,
        lambda body, arguments: _run(step.bodies[body], arguments, sizes),
    )
