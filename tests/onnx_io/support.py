from collections import Counter

import onnx

from eqsat_fusion.check import check_export
from eqsat_fusion.frontends.onnx.protos import nested_nodes
from tests.differential import exported_alone


def ops_of(model):
    """How often each op occurs, bodies included and free views left out."""
    views = ("Identity", "Reshape", "Squeeze", "Unsqueeze")
    return Counter(
        node.op_type for node in nested_nodes(model.graph.node) if node.op_type not in views
    )


def opset_of(model):
    return next(entry.version for entry in model.opset_import if not entry.domain)


def assert_same(model, exported, **sizes):
    onnx.checker.check_model(exported, full_check=True)
    comparison = check_export(model, exported, **sizes)
    assert comparison.ok, comparison.message
    return comparison


def optimized(model, **options):
    """The optimized model, which is valid and gives the input model's values."""
    exported = exported_alone(model, **options)
    assert_same(model, exported)
    return exported
