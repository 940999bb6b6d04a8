import itertools
import sys

import numpy as np
import pytest
from op_harness import FLOATS, assert_matches, draw, softmax

import brograph as bg

pytestmark = pytest.mark.usefixtures("eager")
attend = bg.scaled_dot_product_attention


def one_head(q, k, v, mask, kv_len, q_offset, is_causal=False, window_size=(-1, -1), scale=None, softcap=None):
    filled = len(k) if kv_len is None else min(max(kv_len, 0), len(k))
    if q_offset is None:
        q_offset = 0 if kv_len is None else filled - len(q)
    left, right = (np.inf if side == -1 else side for side in window_size)
    result = np.zeros((len(q), v.shape[1]))
    for i, query in enumerate(q):
        p = q_offset + i
        seen = [j for j in range(filled) if p - left <= j <= p + right and not (is_causal and j > p)]
        scores = k[seen] @ query * (len(query) ** -0.5 if scale is None else scale)
        scores = scores if softcap is None else softcap * np.tanh(scores / softcap)
        result[i] = softmax(scores + mask[i, seen]) @ v[seen]
    return result


def reference(q, k, v, attn_mask=None, kv_len=None, q_offset=None, enable_gqa=False, **options):
    """For (B, H, L, D) operands."""
    q, k, v = (each.astype(float) for each in (q, k, v))
    batch, heads, length, _ = q.shape
    mask = np.zeros(()) if attn_mask is None else attn_mask
    mask = np.where(mask, 0, -np.inf) if mask.dtype == bool else mask.astype(float)
    mask = np.broadcast_to(mask, (batch, heads, length, k.shape[2]))
    kv_len, q_offset = (np.broadcast_to(each, batch).tolist() for each in (kv_len, q_offset))
    result = np.zeros((batch, heads, length, v.shape[3]))
    for b, h in np.ndindex(batch, heads):
        shared = h // (heads // k.shape[1])
        result[b, h] = one_head(q[b, h], k[b, shared], v[b, shared], mask[b, h], kv_len[b], q_offset[b], **options)
    return result


def operands(dtype="float32", kv_heads=4, queries=5, keys=7):
    shapes = [(2, 4, queries, 6), (2, kv_heads, keys, 6), (2, kv_heads, keys, 3)]
    return [draw(shape, dtype, seed=seed) for seed, shape in enumerate(shapes)]


OPTIONS = [
    {},
    {"is_causal": True},
    {"scale": 0.8, "softcap": 1.5, "attn_mask": draw((4, 5, 7))},
    {"attn_mask": draw((7,), "bool"), "is_causal": True},
    {"attn_mask": draw((2, 1, 5, 1), "bool")},
    {"attn_mask": np.where(draw((2, 4, 5, 7), "bool"), np.float32(1), -np.inf)},
    {"window_size": (1, 2)},
    {"window_size": (0, 3), "is_causal": True, "q_offset": 2},
    {"window_size": (sys.maxsize, sys.maxsize), "q_offset": 1},
    {"kv_len": 4, "is_causal": True},
    {"kv_len": np.int32([-2, 99]), "is_causal": True},
    {"kv_len": np.int64([3, 6]), "q_offset": 0, "window_size": (-1, 1)},
    {"q_offset": np.int64([-3, sys.maxsize]), "is_causal": True},
]


@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: " ".join(options))
def test_options(options):
    for dtype, kv_heads in [*((dtype, 2) for dtype in FLOATS), ("float32", 4), ("float32", 1)]:
        tensors = operands(dtype, kv_heads)
        assert_matches(attend(*tensors, enable_gqa=True, **options), reference(*tensors, **options), dtype)


def test_leading_axes_broadcast():
    q, k, v = operands()
    assert_matches(attend(q[0, 0], k[0, 0], v[0, 0], kv_len=4), reference(q, k, v, kv_len=4)[0, 0], "float32")
    whole = np.broadcast_to(q[0, 0], q.shape), np.broadcast_to(k[0], k.shape), np.broadcast_to(v[:, :1], v.shape)
    assert_matches(attend(q[0, 0], k[0], v[:, :1]), reference(*whole), "float32")


@pytest.mark.parametrize(("queries", "keys"), [(0, 7), (5, 0)])
def test_empty_lengths(queries, keys):
    assert_matches(attend(*operands(queries=queries, keys=keys)), np.zeros((2, 4, queries, 3)), "float32")


def test_unfilled_rows_may_hold_nan():
    q, k, v = operands()
    expected = reference(q, k, v, kv_len=[2, 6])
    for cache in (k, v):
        cache[0, :, 2:] = cache[1, :, 6:] = np.nan
    assert_matches(attend(q, k, v, kv_len=[2, 6]), expected, "float32")


@pytest.mark.parametrize("options", [{}, {"is_causal": True}, {"window_size": (1, 0)}])
@pytest.mark.parametrize(
    ("query_cuts", "key_cuts"), [([0, 3, 3, 8, 9], [0, 2, 4, 10, 10]), ([0, 4, 11], None), ([0], None)]
)
def test_packed_sequences_attend_apart(query_cuts, key_cuts, options):
    q, k, v = operands(kv_heads=2, queries=11, keys=12)
    mask = draw((11, 12))
    expected = np.zeros((2, 4, 11, 3))
    for rows, columns in zip(itertools.pairwise(query_cuts), itertools.pairwise(key_cuts or query_cuts), strict=True):
        i, j = slice(*rows), slice(*columns)
        expected[:, :, i] = reference(q[:, :, i], k[:, :, j], v[:, :, j], mask[i, j], j.stop - j.start, **options)
    result = attend(q, k, v, mask, enable_gqa=True, cu_seqlens_q=query_cuts, cu_seqlens_k=key_cuts, **options)
    assert_matches(result, expected, "float32")
