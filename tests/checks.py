"""What many tests ask of a result."""

import onnx.parser

from eqsat_fusion.check import reference_outputs
from eqsat_fusion.check.comparison import compare
from eqsat_fusion.check.samples import sample_inputs


def kernel_ops(result):
    return [kernel.ops for kernel in result.kernels]


def stored(result):
    return {name for kernel in result.kernels for name in kernel.outputs}


def assert_right(result, model, inputs=None):
    """`run` and the simulator give ONNX Runtime's values. Returns the simulation."""
    inputs = sample_inputs(model) if inputs is None else inputs
    expected = reference_outputs(model, inputs)
    simulation = result.simulate(inputs)
    for outputs in (result.run(inputs), simulation.outputs):
        comparison = compare(outputs, expected)
        assert comparison.ok, comparison.message
    return simulation


def parsed(text, opset=21):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}]>\n{text}')
