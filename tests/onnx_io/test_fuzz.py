import pytest

from tests.differential import Case, faults


@pytest.mark.parametrize("first", range(0, 100, 25))
def test_random_models_give_onnx_runtimes_values(first):
    found = {seed: faults(Case(seed)) for seed in range(first, first + 25)}
    assert {seed: stages for seed, stages in found.items() if stages} == {}


def test_the_sign_of_an_integer_constant_is_read():
    assert faults(Case(20426)) == {}


def test_a_quantised_product_with_folded_biases_stays_quantised():
    assert faults(Case(7114)) == {}
