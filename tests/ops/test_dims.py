"""What is proven of symbolic sizes holds at every size."""

import random

from eqsat_fusion.ir.dims import call, is_nonnegative, substitute, symbol


def test_a_remainder_is_bounded():
    n = symbol("n")
    rest = n - n // 4 * 4
    assert call("max", 3 - rest, 0) == 3 - rest and is_nonnegative(rest)
    assert not is_nonnegative(2 - rest) and not is_nonnegative(rest - 1)


def test_sums_of_quotients_that_are_proven_nonnegative_are():
    draw, n, proven = random.Random(0).randint, symbol("n"), 0
    for _ in range(1000):
        dim = draw(-2, 2) * n + draw(-3, 4)
        for _ in range(2):
            dim += draw(-3, 3) * ((dim if draw(0, 1) else n + draw(-2, 2)) // draw(2, 4))
        if is_nonnegative(dim):
            proven += 1
            assert min(substitute(dim, {"n": size}) for size in range(14)) >= 0, dim
    assert proven > 100
