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


@pytest.mark.parametrize("options", [*OPTIONS, {"cu_seqlens_q": np.int32([0, 2, 5])}], ids=" ".join)
def test_every_variant_runs_in_the_tiled_kernel(options):
    with bg.options(eager=False):
        kernels = bg.dump(attend(*operands(kv_heads=2), enable_gqa=True, **options), "kernels")
    assert kernels.count("attention kernel") == 1 and "matmul" not in kernels


@pytest.mark.parametrize("is_eager", [True, False])
def test_a_sink_is_one_more_key_whose_value_is_zeros(is_eager):
    q, k, v = operands(kv_heads=2, keys=300)
    sinks = np.float32([-np.inf, 0.5, 4, 200])

    def by_padding(q, sinks):
        bias = bg.where(bg.arange(301) == 0, sinks[:, None, None], 0)
        keys, values = (bg.pad(each, (0, 0, 1, 0)) for each in (k, v))
        return attend(q, keys, values, bias, enable_gqa=True, kv_len=[1, 291])

    def with_sinks(q, sinks):
        return attend(q, k, v, enable_gqa=True, kv_len=[0, 290], sinks=sinks)

    def values_and_slopes(function):
        slopes = bg.grad(lambda *given: bg.sin(function(*given)).sum(), (0, 1))(q, np.float32([-1, 0.5, 4, 9]))
        return [each.numpy() for each in (function(q, bg.asarray(sinks)), *slopes)]

    expected = values_and_slopes(by_padding)
    with bg.options(eager=is_eager):
        for found, wanted in zip(values_and_slopes(with_sinks), expected, strict=True):
            np.testing.assert_allclose(found, wanted, atol=1e-5)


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


@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: " ".join(options))
def test_weights_are_what_attention_makes_of_unit_values(options):
    for dtype, kv_heads in [("float16", 2), ("float32", 4), ("float64", 1)]:
        q, k, _ = operands(dtype, kv_heads)
        units = np.broadcast_to(np.eye(7), (2, kv_heads, 7, 7))
        assert_matches(bg.attention_weights(q, k, enable_gqa=True, **options), reference(q, k, units, **options), dtype)


@pytest.mark.parametrize(("queries", "keys"), [(0, 7), (5, 0)])
def test_weights_at_empty_lengths(queries, keys):
    q, k, _ = operands(queries=queries, keys=keys)
    assert_matches(bg.attention_weights(q, k, kv_len=3), np.zeros((2, 4, queries, keys)), "float32")


@pytest.mark.parametrize("options", [{"kv_len": [0, 6], "softcap": 2.0}, {"cu_seqlens_q": [0, 1, 4]}], ids=" ".join)
def test_weights_have_the_gradients_of_attention(options):
    q, k, v = operands(kv_heads=2)
    if "kv_len" in options:
        k[0] = k[1, :, 6:] = np.nan
    options = options | {"enable_gqa": True, "is_causal": True}
    expected = bg.grad(lambda q, k: bg.sin(attend(q, k, v, **options)).sum(), (0, 1))(q, k)
    with bg.options(eager=False):
        found = bg.grad(lambda q, k: bg.sin(bg.attention_weights(q, k, **options) @ v.repeat(2, 1)).sum(), (0, 1))(q, k)
        for gradient, wanted in zip(found, expected, strict=True):
            assert np.isfinite(gradient.numpy()).all()
            assert_matches(gradient, wanted.numpy(), "float32")


@pytest.mark.parametrize("quantised", [False, True])
def test_multi_head_attention_runs_in_the_tiled_kernel(quantised):
    weights = [draw(shape) / 16 for shape in [(32, 32), (16, 64), (16, 64), (5, 32)]]
    weights[2] = -weights[2][::-1]
    given = [bg.quantize(each, "q8_0") if quantised else each for each in weights]
    wq, wk, wv, wo = (bg.dequantize(each).numpy() if quantised else each for each in given)
    bq, bo = draw((32,)), draw((5,))

    def layer(x, context):
        return bg.multi_head_attention(x, *given, num_heads=4, context=context, q_bias=bq, out_bias=bo, is_causal=True)

    def heads(x):
        return x.reshape(2, x.shape[1], x.shape[2] // 8, 8).swapaxes(1, 2)

    with bg.options(eager=False):
        program = bg.compile(layer, bg.Spec((2, "queries", 32), "float32"), bg.Spec((2, "keys", 64), "float32"))
        assert bg.dump(program, "kernels").count("= attention(") == 1
        for queries, keys in [(5, 7), (3, 0), (0, 2)]:
            x, context = draw((2, queries, 32)), draw((2, keys, 64))
            y = reference(heads(x @ wq.T + bq), heads(context @ wk.T), heads(context @ wv.T), is_causal=True)
            assert_matches(program(x, context), y.swapaxes(1, 2).reshape(x.shape) @ wo.T + bo, "float32")


def test_relative_positions_in_one_dimension():
    with bg.options(eager=False):
        program = bg.compile(bg.rel_pos_bias_1d, bg.Spec((2, 3, "n", 4), "float32"), bg.Spec((3, "r", 4), "float32"))
        for count, rows in [(5, 9), (3, 3), (1, 20), (0, 2)]:
            q, table = draw((2, 3, count, 4)), draw((3, rows, 4))
            i, j = np.ogrid[:count, : rows - count + 1]
            assert_matches(program(q, table), np.einsum("bhid,hijd->bhij", q, table[:, count - 1 - i + j]), "float32")


def test_relative_positions_on_a_grid():
    with bg.options(eager=False):
        specs = [bg.Spec(shape, "float32") for shape in [(2, "n", 4), ("h", 4), ("w", 4)]]
        program = bg.compile(bg.rel_pos_bias_2d, *specs)
        for height, width in [(3, 5), (1, 1), (4, 1)]:
            q, by_row, by_column = draw((2, height * width, 4)), draw((2 * height - 1, 4)), draw((2 * width - 1, 4))
            y, x = np.divmod(np.arange(height * width), width)
            table = by_row[y[:, None] - y + height - 1] + by_column[x[:, None] - x + width - 1]
            assert_matches(program(q, by_row, by_column), np.einsum("bid,ijd->bij", q, table), "float32")


def test_moments_of_a_faint_key_are_zero_and_pass_no_gradient():
    attn = draw((2, 3, 5, 4), "float16", 0, 1)
    attn[..., 1] = 0
    mass, centroid = bg.attention_moments(attn)
    total = attn.astype(float).sum((1, 2))
    moments = np.einsum("byxk,cyx->bkc", attn.astype(float), np.indices((3, 5)))
    assert_matches(mass, total, "float32")
    assert_matches(centroid, moments / np.where(total, total, 1)[..., None], "float32")
    gradient = bg.grad(lambda attn: bg.attention_moments(attn)[1].sum())(attn).numpy()
    assert gradient[..., 0].any()
    assert not gradient[..., 1].any()
