"""`torch.compile` with our back end gives eager PyTorch's values, natively where it can."""

import copy
import gc
import warnings
import weakref

import pytest
import torch
from torch import nn

from eqsat_fusion.api import Result, backend


@pytest.fixture(autouse=True)
def programs(monkeypatch):
    """A weak reference to each native program that is made. To fall back is an error."""
    made, compile_result = [], Result.compile

    def counted(result, threads):
        made.append(weakref.ref(program := compile_result(result, threads)))
        return program

    monkeypatch.setattr(Result, "compile", counted)
    torch.compiler.reset()
    with warnings.catch_warnings(), torch.no_grad():
        warnings.filterwarnings("error", "eqsat_fusion")
        yield made


def compiled(model, **settings):
    return torch.compile(model, backend="eqsat_fusion", **settings)


def assert_same(fast, model, *args):
    torch.testing.assert_close(fast(*args), model(*args), rtol=1e-4, atol=1e-4)


def small():
    return nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Tanh()).eval()


def test_all_later_shapes_share_one_program(programs):
    model = small()
    fast = compiled(model)
    for rows in (4, 4, 7, 30, 2):
        assert_same(fast, model, torch.randn(rows, 8))
    assert len(programs) == 2


def test_changed_weights_are_noticed(programs, monkeypatch):
    monkeypatch.setattr(backend, "FEW_CALLS", 0)
    model, x = small(), torch.randn(4, 8)
    fast = compiled(model)
    model[0].weight.grad = torch.ones(8, 8)
    changes = [
        lambda: None,
        lambda: model[0].weight.mul_(2),
        lambda: torch.optim.Adam([model[0].weight], 0.5, fused=True).step(),
        lambda: model.load_state_dict(small().state_dict()),
        lambda: setattr(model[0], "bias", nn.Parameter(torch.randn(8))),
        lambda: (model.train()(x), model.eval()),
    ]
    for count, change in enumerate(changes, 1):
        change()
        assert_same(fast, model, x)
        assert_same(fast, model, x)
        assert len(programs) == count


def test_a_weight_that_keeps_changing_becomes_an_input(programs):
    model, x = nn.Sequential(nn.Linear(8, 8)), torch.randn(4, 8)
    fast = compiled(model)
    for _ in range(6):
        model[0].bias.add_(1)
        assert_same(fast, model, x)
    assert len(programs) == 1 + backend.MOST_CHANGES


def test_each_instance_has_a_program_that_goes_with_it(programs):
    models, x = [small(), small()], torch.randn(4, 8)
    for at in (0, 1, 0, 1):
        assert_same(compiled(models[at]), models[at], x)
    assert len(programs) == 2
    models.pop()
    gc.collect()
    assert [each() is None for each in programs] == [False, True]


def test_numbers_and_sizes_as_arguments_and_results():
    def function(x, scale, count):
        return (x[:count] * scale).T.sin(), x.shape[0] * 2

    fast = compiled(function, dynamic=True)
    for rows, scale, count in ((5, 0.5, 2), (6, 0.5, 2), (6, 1.5, 3)):
        assert_same(fast, function, x := torch.randn(rows, 4), scale, count)
    assert fast(x, scale, count)[0].stride() == function(x, scale, count)[0].stride()


def test_bfloat16_in_inference_mode():
    model, x = nn.Sequential(nn.Linear(8, 8)).bfloat16(), torch.randn(4, 8).bfloat16()
    with torch.inference_mode():
        torch.testing.assert_close(compiled(model)(x), model(x), rtol=0.02, atol=0.02)


def test_tensors_pass_without_copies(programs, monkeypatch):
    x, seen = torch.randn(300, 300), []
    fast = compiled(lambda x: x.relu() + 1)
    fast(x)
    kind = type(programs[0]())
    call = kind.__call__
    monkeypatch.setattr(kind, "__call__", lambda p, i: seen.append((i, call(p, i))) or seen[0][1])
    y = fast(x)
    assert [a.ctypes.data for side in seen[0] for a in side.values()] == [
        x.data_ptr(),
        y.data_ptr(),
    ]


def test_a_bad_index_is_pytorchs_own_error():
    fast = compiled(nn.Sequential(nn.Embedding(5, 4)))
    with pytest.raises(IndexError):
        fast(torch.tensor([1, 5]))


def test_gradients_flow_in_eager_pytorch():
    model, x = small(), torch.randn(4, 8)
    twin, fast = copy.deepcopy(model), compiled(model)
    with torch.enable_grad(), pytest.warns(UserWarning, match="needs gradients") as caught:
        for rows in (4, 4, 3):
            for each in (fast, twin):
                each(x[:rows]).sum().backward()
    assert len(caught) == 1
    torch.testing.assert_close(model[0].weight.grad, twin[0].weight.grad)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x.add_(1) * 2, "writes to an input"),
        (lambda x: (x[1:], x * 2), "view of an input"),
        (lambda x: nn.functional.dropout(x), "random numbers"),
        (lambda x: torch.special.bessel_j0(x), "bessel_j0"),
        (lambda x: torch.fft.fft(x), "dense, real"),
    ],
)
def test_what_cannot_be_taken_runs_in_eager_pytorch(function, reason):
    def outcome(run):
        torch.manual_seed(0)
        x = torch.randn(4, 4)
        return run(x), run(x), x

    with pytest.warns(UserWarning, match=reason) as caught:
        torch.testing.assert_close(outcome(compiled(function)), outcome(function))
    assert len(caught) == 1


def test_outputs_that_are_views_of_one_tensor_share_its_memory():
    def views(x):
        y = x * 2
        return y[1], y, y.t()[1:], y[:, :1].expand(-1, 3), y[0, 0], y[:0], x + 1

    fast = compiled(views)
    for shape in ((2, 4), (3, 5), (6, 2)):
        x = torch.randn(shape)
        found, expected = fast(x), views(x)
        for results in (found, expected):
            results[0].add_(1)
            results[4].zero_()
        torch.testing.assert_close(found, expected)
