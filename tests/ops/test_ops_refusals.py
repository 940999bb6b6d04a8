"""A bad argument raises at the call, naming the op and the actual values."""

import re

import numpy as np
import pytest

import brograph as bg

x, vector, scalar = bg.ones((2, 3)), bg.ones(4), bg.ones(())
ints, flags, heads = bg.ones((2, 3), dtype="int8"), bg.ones((2, 3), dtype="bool"), bg.ones((4, 2, 3))
attend = bg.scaled_dot_product_attention
binary_loss = bg.binary_cross_entropy_with_logits

# (op, arguments, options, what the message must show)
BAD_VALUES = [
    (bg.add, (x, vector), {}, "(2, 3) and (4,)"),
    (bg.add, (ints, 128), {}, "128 does not fit int8"),
    (bg.multiply, (x, 10**400), {}, "does not fit float32"),
    (bg.where, (flags, x, vector), {}, "(4,)"),
    (bg.gelu, (x,), {"approximate": "fast"}, "'fast'"),
    (bg.swiglu, (x,), {}, "(2, 3)"),
    (bg.geglu, (x,), {"axis": 2}, "axis 2"),
    (bg.snake, (x, vector), {}, "(4,)"),
    (bg.snake, (vector, vector), {}, "(4,)"),
    (bg.sum, (x,), {"axis": -3}, "axis -3"),
    (bg.mean, (x,), {"axis": (1, -1)}, "(1, -1)"),
    (bg.max, (x[:0],), {}, "(0, 3)"),
    (bg.argmin, (x[:0],), {"axis": 0}, "(0, 3)"),
    (bg.masked_mean, (x[0], flags), {}, "(2, 3)"),
    (bg.topk, (x, 4), {}, "got 4"),
    (bg.topk, (x, -1), {}, "got -1"),
    (bg.zeros, ((2, -1),), {}, "got -1"),
    (bg.full, (2, -1), {"dtype": "uint8"}, "-1 does not fit"),
    (bg.full, (2, np.nan), {"dtype": "int32"}, "nan"),
    (bg.full, (4, vector), {}, "(4,)"),
    (bg.arange, (0, 5, 0), {}, "step"),
    (bg.arange, (np.inf,), {}, "inf"),
    (bg.arange, (257,), {"dtype": "uint8"}, "256"),
    (bg.tril, (vector,), {}, "(4,)"),
    (bg.reshape, (x, (4, -1)), {}, "(4, -1)"),
    (bg.reshape, (x, (-1, -1)), {}, "(-1, -1)"),
    (bg.reshape, (x, (-2, -3)), {}, "(-2, -3)"),
    (bg.reshape, (x[:0], (0, -1)), {}, "(0, -1)"),
    (bg.flatten, (x, 1, 0), {}, "1 and 0"),
    (bg.permute_dims, (x, (0,)), {}, "(0,)"),
    (bg.matrix_transpose, (vector,), {}, "(4,)"),
    (bg.expand_dims, (x, 3), {}, "axis 3"),
    (bg.squeeze, (x, 0), {}, "(2, 3)"),
    (bg.broadcast_to, (x, (1, 3)), {}, "(1, 3)"),
    (bg.repeat, (x, -1), {}, "got -1"),
    (bg.concat, ([],), {}, "none"),
    (bg.concat, ([x, x.T],), {}, "(3, 2)"),
    (bg.concat, ([x, vector],), {"axis": 1}, "(4,)"),
    (bg.stack, ([x, x[:1]],), {}, "(1, 3)"),
    (bg.split, (vector, [1, 2]), {}, "[1, 2]"),
    (bg.split, (vector, 0), {}, "got 0"),
    (bg.take, (x, [0]), {}, "(2, 3)"),
    (bg.take_along_axis, (x, [0]), {}, "(1,)"),
    (bg.embedding, ([0], vector), {}, "(4,)"),
    (bg.nonzero, (scalar,), {}, "()"),
    (bg.index_add, (x, 0, [[0]], x), {}, "(1, 1)"),
    (bg.index_copy, (x, 0, [0], x), {}, "(1, 3)"),
    (bg.slice_scatter, (x, x), {"start": 1}, "(1, 3)"),
    (bg.slice_scatter, (x, x), {"step": -1}, "got -1"),
    (bg.matmul, (x, x), {}, "(2, 3) and (2, 3)"),
    (bg.matmul, (x, scalar), {}, "()"),
    (bg.matmul, (heads, heads[:3].mT), {}, "(4,) and (3,)"),
    (bg.linear, (x, x.T), {}, "(2, 3) and (3, 2)"),
    (bg.linear, (x, x, vector), {}, "(4,)"),
    (bg.layer_norm, (x, 2), {}, "(2,)"),
    (bg.layer_norm, (x, ()), {}, "()"),
    (bg.rms_norm, (x, 3, vector[:1]), {}, "(1,)"),
    (bg.group_norm, (x, 2), {}, "got 2"),
    (bg.group_norm, (x, 0), {}, "got 0"),
    (bg.batch_norm, (x, vector, vector), {}, "(4,)"),
    (bg.batch_norm_train, (x[:0], x[0], x[0]), {}, "(0, 3)"),
    (bg.normalize, (x,), {"p": 0.5}, "0.5"),
    (bg.normalize, (x,), {"p": np.inf}, "inf"),
    (bg.softmax, (x[:1],), {"mask": flags}, "(2, 3)"),
    (bg.cross_entropy, (x, [0, 0, 0]), {}, "(3,)"),
    (bg.cross_entropy, (x, x[0]), {}, "(3,)"),
    (bg.cross_entropy, (x, x, vector), {}, "(4,)"),
    (bg.cross_entropy, (x, x), {"label_smoothing": 1.5}, "1.5"),
    (bg.mse_loss, (x, x[0]), {}, "(3,)"),
    (bg.mse_loss, (x, x), {"reduction": "max"}, "'max'"),
    (binary_loss, (x, x), {"pos_weight": vector}, "(4,)"),
    (bg.segment_softmax_stats, (x, [0]), {}, "(2, 3)"),
    (bg.segment_softmax_stats, (vector, np.int64([])), {}, "(0,)"),
    (attend, (vector, x, x), {}, "(4,)"),
    (attend, (x, x.T, x.T), {}, "(3, 2)"),
    (attend, (x, x, x[:1]), {}, "(1, 3)"),
    (attend, (x[:, :0], x[:, :0], x), {}, "(2, 0)"),
    (attend, (heads, heads[:2], heads[:2]), {}, "(4,) and (2,)"),
    (attend, (heads, heads[:3], heads[:3]), {"enable_gqa": True}, "3 key"),
    (attend, (x, x, x), {"enable_gqa": True}, "(2, 3)"),
    (attend, (x, x, x, flags), {}, "(2, 3)"),
    (attend, (x, x, x), {"softcap": 0}, "got 0"),
    (attend, (x, x, x), {"window_size": (-2, 0)}, "(-2, 0)"),
    (attend, (heads, heads, heads), {"kv_len": [1, 1, 1, 1]}, "(4,)"),
    (attend, (x, x, x), {"cu_seqlens_k": [0, 2]}, "cu_seqlens_q"),
    (attend, (x, x, x), {"cu_seqlens_q": [0, 2], "q_offset": 0}, "q_offset"),
    (attend, (x, x, x), {"cu_seqlens_q": [0, 2], "cu_seqlens_k": [0, 1, 2]}, "(2, 3)"),
]
BAD_TYPES = [
    (bg.add, (x, "1"), {}, "str"),
    (bg.add, (ints, np.uint64([1])), {}, "uint64"),
    (bg.subtract, (flags, flags), {}, "bool"),
    (bg.logical_and, (flags, ints), {}, "int8"),
    (bg.bitwise_or, (ints, 1.0), {}, "float32"),
    (bg.where, (x, x, x), {}, "float32"),
    (bg.astype, (x, "float8"), {}, "float8"),
    (bg.relu, (ints,), {}, "int8"),
    (bg.elu, (x,), {"alpha": "1"}, "'1'"),
    (bg.sum, (x,), {"axis": 1.0}, "1.0"),
    (bg.argmax, (x,), {"axis": (0, 1)}, "(0, 1)"),
    (bg.masked_mean, (x, ints), {}, "int8"),
    (bg.zeros, ((2.0,),), {}, "2.0"),
    (bg.concat, (x,), {}, "Tensor"),
    (bg.take, (vector, x), {}, "float32"),
    (bg.index_copy, (x, 0, [0, 1], ints), {}, "int8"),
    (bg.index_add, (ints, 0, [0, 1], ints), {"alpha": 0.5}, "0.5"),
    (bg.matmul, (flags, flags.T), {}, "bool"),
    (bg.linear, (x, ints), {}, "int8"),
    (bg.layer_norm, (ints, 3), {}, "int8"),
    (bg.softmax, (x,), {"mask": x}, "float32"),
    (bg.cross_entropy, (x, flags), {}, "bool"),
    (attend, (x, x.astype("float16"), x), {}, "float16"),
    (attend, (x, x, x, ints[:, :2]), {}, "int8"),
    (attend, (x, x, x), {"kv_len": 1.0}, "float32"),
]
CASES = [(ValueError, *case) for case in BAD_VALUES] + [(TypeError, *case) for case in BAD_TYPES]


@pytest.mark.parametrize(("error", "op", "arguments", "options", "shown"), CASES, ids=[c[1].__name__ for c in CASES])
def test_refusal(error, op, arguments, options, shown):
    with pytest.raises(error, match=f"^{op.__name__}: .*{re.escape(shown)}"):
        op(*arguments, **options)


@pytest.mark.parametrize(
    "key", [1.5, "a", x, slice(0.5, None), slice(None, None, 1.0)], ids=lambda key: type(key).__name__
)
def test_a_key_of_the_wrong_type(key):
    with pytest.raises(TypeError, match=r"^indexing: "):
        x[key]


def test_a_scalar_cannot_be_iterated():
    with pytest.raises(TypeError, match="first axis"):
        iter(scalar)


@pytest.mark.parametrize("kind", [ValueError, IndexError])
def test_an_axis_out_of_range_is_both_kinds_of_error(kind):
    with pytest.raises(kind, match=r"^expand_dims: axis 2 is out of range for 2 axes$"):
        bg.expand_dims(bg.zeros(3), axis=2)
