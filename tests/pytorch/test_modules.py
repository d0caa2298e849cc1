"""`ef.optimize` on modules and exported programs gives eager PyTorch's values."""

import subprocess
import sys

import pytest
import torch
from torch import nn

import eqsat_fusion as ef
from eqsat_fusion.frontends.onnx.runtimes import onnxruntime_runner


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(16)
        self.mlp = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 32))

    def forward(self, Tokens, gates, shift=0.0):
        value, gate = self.mlp(self.norm(Tokens)).split(16, -1)
        y = value * gate.sigmoid() * gates[0] - gates[1] + shift
        return {"hidden": y, "both": (y, Tokens), "none": None}


def assert_close(found, expected):
    torch.testing.assert_close(torch.from_numpy(found), expected.detach(), rtol=1e-4, atol=1e-4)


def assert_block(run, block, length, shift=0.0):
    x, *gates = torch.randn(3, 2, length, 16)
    outputs = run({"Tokens": x.numpy(), "gates.0": gates[0].numpy(), "gates.1": gates[1].numpy()})
    assert list(outputs) == ["hidden", "both.0", "both.1"]
    assert_close(outputs["hidden"], block(x, gates, shift)["hidden"])
    assert_close(outputs["both.1"], x)


@pytest.fixture(scope="module")
def optimized():
    block, x = Block().eval(), torch.randn(2, 5, 16)
    return block, ef.optimize(block, inputs={"gates": (x, x), "Tokens": x, "shift": 2.0})


def test_a_module_runs_simulates_compiles_and_exports(optimized):
    block, result = optimized
    program = result.compile(1)
    assert program.fallbacks == ()
    exported = onnxruntime_runner(result.to_onnx())
    for run in (result.run, lambda given: result.simulate(given).outputs, program, exported):
        assert_block(run, block, 5, shift=2.0)


def test_kernels_and_explain_name_modules(optimized):
    _, result = optimized
    modules = {name.partition("/")[0] for kernel in result.kernels for name in kernel.origins}
    assert {"norm", "mlp.0", "mlp.1", "mlp.2"} <= modules
    assert "Gelu" in result.explain("mlp.1")


def test_an_exported_program_keeps_its_sizes_open():
    block, examples = Block().eval(), list(torch.randn(3, 2, 5, 16))
    axes = {1: torch.export.Dim("length")}
    given = (examples[0].clone(), [each.clone() for each in examples[1:]])
    exported = torch.export.export(block, given, dynamic_shapes=(axes, [axes, axes]))
    saturated = ef.saturate(exported)
    assert saturated.nominal_sizes == {"Tokens:1": 5}
    program = saturated.extract("cpu").compile(1)
    for length in (1, 5, 40):
        assert_block(program, block, length)


def test_a_result_keeps_the_weights_that_it_was_made_with():
    layer, x = nn.Linear(300, 300), torch.randn(2, 300)
    result, expected = ef.optimize(layer, inputs=(x,)), layer(x)
    nn.init.zeros_(layer.weight)
    assert_close(result.run({"input": x.numpy()})["output"], expected)


def test_a_module_on_the_meta_device_is_planned():
    with torch.device("meta"):
        large = nn.Sequential(nn.Linear(1 << 15, 1 << 15), nn.ReLU())
    result = ef.optimize(large, inputs=(torch.zeros(1, 1 << 15),))
    assert len(result.kernels) == 1 and result.cost.dram_bytes > 1 << 32
    with pytest.raises(ef.Error, match=r"'0\.(weight|bias)'.*meta device"):
        result.compile()


def test_other_models_do_not_import_torch():
    code = "import sys, eqsat_fusion as ef; ef.saturate(ef.examples.load('mlp'))"
    code += "; print(*sys.modules)"
    assert "torch" not in subprocess.check_output([sys.executable, "-c", code], text=True).split()


class Branching(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


@pytest.mark.parametrize(
    ("module", "inputs", "message"),
    [
        (nn.ReLU(), None, "needs example inputs"),
        (nn.ReLU(), {"x": torch.ones(2)}, "cannot trace"),
        (Branching(), (torch.ones(2),), "cannot trace"),
        (nn.BatchNorm1d(3), (torch.ones(2, 3),), r"eval\(\)"),
    ],
)
def test_errors(module, inputs, message):
    with pytest.raises(ef.Error, match=message):
        ef.optimize(module, inputs=inputs)


def test_a_weight_may_be_called_as_an_input_or_an_output():
    class Namesakes(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mask", torch.randn(4))
            self.bias, self.scale = nn.Parameter(torch.randn(4)), nn.Parameter(torch.randn(4))

        def forward(self, mask, bias, val_0):  # the last as the exporter calls a constant
            y = (self.mask * bias + mask - self.bias).clamp(-9, 9) * val_0
            return {"y": y, "scale": self.scale * bias}

    module, given = Namesakes(), torch.randn(3, 4)
    result = ef.optimize(module, inputs=tuple(given))
    outputs = result.run(dict(zip(("mask", "bias", "val_0"), given.numpy(), strict=True)))
    for name, expected in module(*given).items():
        assert_close(outputs[name], expected)
