"""Each file of tests/reports goes through `optimize -o`. Its first line says what must hold.

The output passes onnx's full checker, keeps its inputs and outputs, hardly grows, and matches the
input under ONNX Runtime, and under OpenVINO wherever that runs the input correctly. Comments add:

    # flags: --opset 12          for the command
    # refusal: allowed           exit status 2 also holds
    # weights: w b               these inputs become random initializers first
    # feed: x=2x3 m=[1,0]        one run a line, with shapes or JSON; other inputs are random
    # tolerance: 0.01            relative and absolute, in place of 1e-4
    # runtimes: reference        those beside ONNX Runtime, in place of OpenVINO
    # also: Result.run           the fused program in numpy must match too
    # products: integer          ONNX Runtime runs no more products in floating point than before
    # since: wrap 19             no attribute has this value below that opset
    # at most: 2 Transpose       the output has no more of these nodes
"""

import json
import re
from pathlib import Path

import numpy as np
import onnx
import pytest

import eqsat_fusion as ef
from eqsat_fusion.cli import main
from tests import runtimes
from tests.onnx_io.support import opset_of

CASES = sorted(Path(__file__).parent.parent.glob("reports/*.onnxtxt"))


class Report:
    def __init__(self, path):
        self.text, self.random = path.read_text(encoding="utf-8"), np.random.default_rng(0)
        self.model = onnx.parser.parse_model(self.text)
        graph = self.model.graph
        for value in [value for value in graph.input if value.name in self.words("weights")]:
            weight = self.sample(value, spread=0.1)
            graph.initializer.append(onnx.numpy_helper.from_array(weight, value.name))
            graph.input.remove(value)

    def lines(self, key):
        return [line.split() for line in re.findall(rf"^# {key}: (.*)", self.text, re.MULTILINE)]

    def words(self, key):
        return [word for line in self.lines(key) for word in line]

    def sample(self, value, given="", spread=1):
        declared = value.type.tensor_type
        dtype = onnx.helper.tensor_dtype_to_np_dtype(declared.elem_type)
        if given and not given[0].isdigit():
            return np.array(json.loads(given), dtype)
        shape = given.split("x") if given else [dim.dim_value for dim in declared.shape.dim]
        values = self.random.normal(0, spread if dtype.kind == "f" else 20, list(map(int, shape)))
        return (values if dtype.kind == "f" else values.astype(int)).astype(dtype)

    def feeds(self):
        for line in self.lines("feed") or [[]]:
            given = dict(word.split("=") for word in line)
            yield {v.name: self.sample(v, given.get(v.name, "")) for v in self.model.graph.input}

    def assert_close(self, found, expected):
        tolerance = float([*self.words("tolerance"), "1e-4"][0])
        for a, e in zip(found, expected, strict=True):
            np.testing.assert_allclose(
                a.astype(float), e.astype(float), tolerance, tolerance, False, strict=True
            )

    def is_right_on(self, runtime, feed, expected):
        try:
            self.assert_close(runtime(self.model)(feed), expected)
        except Exception:  # the runtimes' errors have no common base class
            return False
        return True


def _interface(model):
    return [
        (v.name, v.type.tensor_type.elem_type) for v in (*model.graph.input, *model.graph.output)
    ]


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_a_reported_model_comes_out_right(path, tmp_path):
    case, source, output = Report(path), tmp_path / "in.onnx", tmp_path / "out.onnx"
    onnx.save(case.model, source)
    status = main(["optimize", str(source), "-o", str(output), *case.words("flags")])
    if status == 2 and case.words("refusal") == ["allowed"]:
        assert not output.exists()
        return
    assert status == 0
    onnx.checker.check_model(output, full_check=True)
    new = onnx.load(output)
    assert _interface(new) == _interface(case.model)
    assert output.stat().st_size <= 1.02 * source.stat().st_size + 40_000
    for feed in case.feeds():
        expected = runtimes.onnxruntime(case.model)(feed)
        case.assert_close(runtimes.onnxruntime(new)(feed), expected)
        for name in case.words("runtimes") or ["openvino"]:
            if case.is_right_on(runtime := getattr(runtimes, name), feed, expected):
                case.assert_close(runtime(new)(feed), expected)
        if case.words("also") == ["Result.run"]:
            case.assert_close(ef.optimize(source).run(feed).values(), expected)
    if case.words("products") == ["integer"]:
        before, after = (runtimes.float_products(m, tmp_path) for m in (case.model, new))
        assert after <= before
    for word, since in case.lines("since"):
        is_used = any(a.s == word.encode() for node in new.graph.node for a in node.attribute)
        assert opset_of(new) >= int(since) or not is_used
    for most, op in case.lines("at most"):
        assert sum(node.op_type == op for node in new.graph.node) <= int(most)
