"""Graphs as exporters write them for one line of a model."""

import numpy as np
import pytest
from onnx_models import assert_close, parse, random, run_saved

from brograph.onnx import load


def test_repeat_interleave_as_pytorch_writes_it(tmp_path):
    text = """g (float[n, 2] x, int64[n] counts) => (y) <int64[1] one = {1}, int64[2] rows = {-1, 2}> {
        n = Shape(counts)  ones = ConstantOfShape<value = int64[1] {1}>(n)
        each = SplitToSequence(counts, ones)  parts = SplitToSequence(x, ones)  none = SequenceEmpty()
        all = Loop(n, "", none) <body = b (int64 i, bool go, seq(float) old) => (bool on, seq(float) new) {
            count = SequenceAt(each, i)  part = SequenceAt(parts, i)  to = Concat<axis = 0>(one, count, one)
            wide = Expand(part, to)  flat = Reshape(wide, rows)  new = SequenceInsert(old, flat)  on = Identity(go)
        }>
        y = ConcatFromSequence<axis = 0>(all)
    }"""
    x, counts = random(4, 2), np.int64([2, 0, 1, 3])
    assert_close(run_saved(load(parse(text)).compile(), tmp_path, x, counts), [np.repeat(x, counts, axis=0)])


@pytest.mark.parametrize("length", [3, "n"])
@pytest.mark.parametrize(("size", "rows"), [(1, 1), (2, slice(2, None))])
def test_a_piece_of_a_split_keeps_its_other_lengths_and_unbind_drops_the_axis(length, size, rows):
    text = f"""g (float[{length}, 5] x) => (y) <int64 size = {{{size}}}, int64 second = {{1}}> {{
        parts = SplitToSequence<keepdims = 0>(x, size)  y = SequenceAt(parts, second)
    }}"""
    program, x = load(parse(text)).compile(), random(3, 5)
    assert program.outputs[0].shape[-1] == 5
    assert_close(program(x), [x[rows]])


def scaled_length(factor, divisor):
    text = """g (float[n, 0] x) => (y) {
        n = Shape<end = 1>(x)  f = Cast<to = 1>(n)  p = Mul(f, factor)  q = Div(p, divisor)  c = Ceil(q)
        length = Cast<to = 7>(c)  zero = Sub(length, length)  to = Concat<axis = 0>(length, zero)
        y = ConstantOfShape(to)
    }"""
    return load(parse(text, factor=np.float32(factor), divisor=np.float32(divisor)))


def test_a_resampled_length_is_rounded_as_float32_does():
    program, n = scaled_length(160, 441).compile(), 441 * 40000 + 1
    expected = int(np.ceil(np.float32(n) * np.float32(160) / np.float32(441)))
    assert expected != -(-n * 160 // 441)
    assert program(np.zeros((n, 0), np.float32))[0].shape == (expected, 0)


@pytest.mark.parametrize(("factor", "n"), [(1, 2**24 + 1), (3, 2**23 + 3)])
def test_a_symbolic_length_that_float32_would_round_is_refused_or_fixed(factor, n):
    model, x = scaled_length(factor, 2), np.zeros((n, 0), np.float32)
    program = model.compile()
    assert program(x[: 2**22 + 1])[0].shape[0] == -(-(2**22 + 1) * factor // 2)
    with pytest.raises(ValueError, match="float32 would round"):
        program(x)
    assert model(x)[0].shape[0] == np.ceil(np.float32(n) * np.float32(factor) / 2)
