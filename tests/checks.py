"""What many tests ask of a result."""

import onnx.parser

from eqsat_fusion import onnx_io


def kernel_ops(result):
    return [kernel.ops for kernel in result.kernels]


def stored(result):
    return {name for kernel in result.kernels for name in kernel.outputs}


def assert_right(result, model, inputs=None):
    """`run` and the simulator give ONNX Runtime's values. Returns the simulation."""
    inputs = onnx_io.sample_inputs(model) if inputs is None else inputs
    expected = onnx_io.reference_outputs(model, inputs)
    simulation = result.simulate(inputs)
    for outputs in (result.run(inputs), simulation.outputs):
        comparison = onnx_io.compare(outputs, expected)
        assert comparison.ok, comparison.message
    return simulation


def parsed(text, opset=21):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}]>\n{text}')
