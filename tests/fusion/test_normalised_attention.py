"""Attention whose queries and keys are normalised is one kernel, however the norm is spelled."""

import pytest

import eqsat_fusion as ef
from tests.checks import assert_right, kernel_ops, parsed

# Each makes {0}n from {0}.
NORMS = {
    "RMSNorm": "{0}n = RMSNormalization({0}, gain)",
    "LayerNorm": "{0}n = LayerNormalization({0}, gain, gain)",
    "RMSNorm spelled out": """{0}2 = Pow({0}, two)  {0}m = ReduceMean({0}2, last)
        {0}e = Add({0}m, tiny)  {0}r = Sqrt({0}e)  {0}i = Reciprocal({0}r)  {0}u = Mul({0}, {0}i)
        {0}n = Mul(gain, {0}u)""",
    "LayerNorm spelled out": """{0}a = ReduceMean({0}, last)  {0}c = Sub({0}, {0}a)
        {0}2 = Pow({0}c, two)  {0}m = ReduceMean({0}2, last)  {0}e = Add({0}m, tiny)
        {0}r = Sqrt({0}e)  {0}u = Div({0}c, {0}r)  {0}n = Mul({0}u, gain)""",
    "L2 as PyTorch writes it": """{0}l = ReduceL2({0}, last)  {0}c = Clip({0}l, tiny)
        {0}s = Shape({0})  {0}e = Expand({0}c, {0}s)  {0}n = Div({0}, {0}e)""",
    "L2 spelled out": """{0}2 = Mul({0}, {0})  {0}m = ReduceSum({0}2, last)  {0}r = Sqrt({0}m)
        {0}e = Max({0}r, tiny)  {0}n = Div({0}, {0}e)""",
}
AS_IT_IS = "{0}p = Identity({0}n)"
ROTARY = """{0}x, {0}y = Split<axis = -1, num_outputs = 2>({0}n)  {0}z = Neg({0}y)
    {0}t = Concat<axis = -1>({0}z, {0}x)  {0}f = Mul({0}n, cos)  {0}g = Mul({0}t, sin)
    {0}p = Add({0}f, {0}g)"""
REPEAT = "k5 = Unsqueeze(kp, second)  k6 = Expand(k5, wide)  keys = Reshape(k6, flat)"


def attention(norm, after=AS_IT_IS, groups=4):
    gain = ", ".join(str(1 + index / 64) for index in range(32))
    heads = "float[1,4,128,32]"
    return parsed(
        f"""g ({heads} q, float[1,{groups},128,32] k, {heads} v, float[128,32] cos,
               float[128,32] sin) => ({heads} y)
        <float[32] gain = {{{gain}}}, float two = {{2}}, float tiny = {{1e-6}}, float by = {{0.2}},
         int64[1] last = {{-1}}, int64[1] second = {{2}}, int64[4] flat = {{1, 4, 128, 32}},
         int64[5] wide = {{1, {groups}, {4 // groups}, 128, 32}}> {{
            {" ".join(text.format(x) for x in "qk" for text in (norm, after))}  {REPEAT}
            t = Transpose<perm = [0, 1, 3, 2]>(keys)  s = MatMul(qp, t)  scaled = Mul(s, by)
            p = Softmax(scaled)  y = MatMul(p, v) }}""",
        opset=23,
    )


@pytest.mark.parametrize("math", ["reassociate", "exact"])
@pytest.mark.parametrize("norm", NORMS)
def test_it_is_one_kernel(norm, math):
    model = attention(NORMS[norm])
    result = ef.optimize(model, math=math)
    assert len(result.kernels) == 1, kernel_ops(result)
    apart = ef.optimize(model, math=math, without=["normalised-attention"])
    assert assert_right(result, model).cycles < apart.simulate().cycles


@pytest.mark.parametrize("groups", [4, 2])
@pytest.mark.parametrize("norm", ["RMSNorm", "RMSNorm spelled out"])
def test_a_rotary_embedding_and_repeated_keys_join_it(norm, groups):
    model = attention(NORMS[norm], ROTARY, groups)
    result = ef.optimize(model)
    assert len(result.kernels) == 1, kernel_ops(result)
    assert_right(result, model)
