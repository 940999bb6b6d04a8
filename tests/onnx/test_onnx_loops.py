"""Loops that are written as `while i < n`, as tf2onnx writes recurrent layers."""

import numpy as np
import pytest
from onnx_models import assert_close, parse, random

import brograph as bg
import brograph.onnx
from brograph.compiler.listing import kernel_summaries

W, U = random(3, 4), random(4, 4)
RECURRENT = """g (float[n, 2, 3] x, float[2, 4] initial) => (last, rows, same)
<int32 start = {{{start}}}, float from = {{{tested}}}, int64 most = {{{most}}}, int64 axis = {{0}}> {{
    shape = Shape(x)  long = Gather(shape, axis)  n = Cast<to = 6>(long)  end = Cast<to = 1>(n)  runs = Less(from, end)
    count, last, unused, same, other, rows = Loop(most, runs, start, initial, n, w, u) <body = step (
        int64 number, bool ran, int32 i, float[2, 4] h, int32 bound, float[3, 4] w_in, float[4, 4] u_in
    ) => (goes_on, j, new, bound, w_out, u_in, row) <int32 stride = {{{stride}}}> {{
        j = Add(i, stride)  picked = Gather(x, i)  a = MatMul(picked, w_in)  b = MatMul(h, u_in)  c = Add(a, b)
        new = Tanh(c)  row = Identity(new)  w_out = Identity(w_in)
        left = Cast<to = 1>(j)  right = Cast<to = 1>(bound)  goes_on = Less(left, right)
    }}>
}}"""


def recurrent(start=0, tested=None, stride=1, most=2**63 - 1):
    text = RECURRENT.format(start=start, tested=start if tested is None else tested, stride=stride, most=most)
    return brograph.onnx.load(parse(text, w=W, u=U))


def expected(x, h):
    rows = [h := np.tanh(row @ W + h @ U) for row in x]
    return h, np.float32(rows).reshape(-1, 2, 4), W


def test_a_counted_loop_compiles_and_multiplies_its_inputs_beforehand(tmp_path):
    program, initial = recurrent().compile(), random(2, 4)
    assert str(program.outputs[1].shape[0]) == "n"
    assert any(each.kind == "matmul" for each in kernel_summaries(program.graph))
    program.save(tmp_path / "loop.bgx")
    for length in 0, 1, 5:
        x = random(length, 2, 3)
        assert_close(bg.load(tmp_path / "loop.bgx")(x, initial), expected(x, initial))


@pytest.mark.parametrize(
    ("options", "visited"),
    [
        ({"start": 2}, slice(2, None)),
        ({"start": 7}, slice(0)),
        ({"most": 3}, slice(3)),
        ({"stride": 2}, slice(None, None, 2)),
        ({"tested": 9}, slice(0)),
    ],
)
def test_the_number_of_steps_is_the_loops_own(options, visited):
    x, initial = random(5, 2, 3), random(2, 4)
    assert_close(recurrent(**options)(x, initial), expected(x[visited], initial))
