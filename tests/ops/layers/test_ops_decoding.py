"""Rotary embedding and the cache, and the kernels that a decode step makes of them."""

import numpy as np
import pytest
from op_harness import FLOATS, assert_matches, draw

import brograph as bg


def turned(x, cos, sin, interleaved=False):
    pairs = cos.shape[-1]
    first = np.arange(pairs) * (2 if interleaved else 1)
    second = first + (1 if interleaved else pairs)
    x, result = x.astype(float), x.astype(float)
    result[..., first] = x[..., first] * cos - x[..., second] * sin
    result[..., second] = x[..., first] * sin + x[..., second] * cos
    return result


def rope(x, offset=0, base=10000.0, rotary_dim=None, inv_freq=None, interleaved=False):
    pairs = (rotary_dim or x.shape[-1]) // 2
    frequencies = base ** (-np.arange(pairs) / pairs) if inv_freq is None else inv_freq
    start = np.reshape(offset, (-1, 1, 1, 1)) if np.ndim(offset) else offset
    angles = (start + np.arange(x.shape[-2])[:, None]) * frequencies.astype(float)
    return turned(x, np.cos(angles), np.sin(angles), interleaved)


ROPE_OPTIONS = [
    {},
    {"offset": -3, "base": 500.0, "rotary_dim": 6},
    {"offset": np.int32([5, 1_000_000])},
    {"offset": 7, "inv_freq": draw((3,))},
    {"inv_freq": draw((0,))},
]


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("options", ROPE_OPTIONS, ids=" ".join)
def test_rope(options, interleaved):
    options = options | {"interleaved": interleaved}
    x = draw((2, 3, 5, 38))
    assert_matches(bg.rope(x, **options), rope(x, **options), "float32")
    with bg.options(eager=True):
        for x in [draw((2, 3, 0, 10)), *(draw((2, 1, 5, 10), dtype) for dtype in FLOATS if dtype != "float64")]:
            assert_matches(bg.rope(x, **options), rope(x, **options), x.dtype.name)


def test_rope_in_float64_and_without_heads(eager):
    x = draw((5, 10), "float64")
    assert_matches(bg.rope(x, 11), rope(x, 11), "float64")


@pytest.mark.parametrize("interleaved", [False, True])
def test_apply_rope_and_its_gradients(interleaved):
    x, g, cos, sin = draw((2, 5, 9)), draw((2, 5, 9), seed=1), draw((5, 3)), draw((5, 3), seed=1)
    result, pullback = bg.vjp(lambda *each: bg.apply_rope(*each, interleaved=interleaved), x, cos, sin)
    assert_matches(result, turned(x, cos, sin, interleaved), "float32")
    by_x, by_cos, by_sin = pullback(bg.asarray(g))
    assert_matches(by_x, turned(g, cos, -sin, interleaved), "float32")
    for gradient, tables in ((by_cos, (cos * 0 + 1, sin * 0)), (by_sin, (cos * 0, sin * 0 + 1))):
        terms = (turned(x, *tables, interleaved) * g).sum(0)[:, :6]
        assert_matches(
            gradient, terms.reshape(5, 3, 2).sum(2) if interleaved else terms.reshape(5, 2, 3).sum(1), "float32"
        )


def updated(cache, new, offset):
    result = cache.copy()
    for entry, start in enumerate(np.broadcast_to(offset, len(cache))):
        result[entry, :, start : start + new.shape[2]] = new[entry]
    return result


@pytest.mark.parametrize(("rows", "offset"), [(3, 4), (3, np.array(2, "int32")), (2, np.int64([0, 5])), (0, [7, 7])])
def test_cache_update_and_its_gradients(rows, offset):
    cache, new, g = draw((2, 3, 7, 19)), draw((2, 3, rows, 19)), draw((2, 3, 7, 19), seed=1)
    result, pullback = bg.vjp(lambda cache, new: bg.kv_cache_update(cache, new, offset), cache, new)
    assert_matches(result, updated(cache, new, offset), "float32")
    by_cache, by_new = pullback(bg.asarray(g))
    assert_matches(by_cache, updated(g, new * 0, offset), "float32")
    starts = np.broadcast_to(offset, 2)
    assert_matches(by_new, [g[entry, :, start : start + rows] for entry, start in enumerate(starts)], "float32")


@pytest.mark.parametrize("offset", [-1, 5, 2**63 - 1])
def test_rows_that_do_not_fit(offset):
    cache, new = draw((3, 7, 4)), draw((3, 3, 4))
    with pytest.raises(IndexError, match=f"^kv_cache_update: .*0 to 4, but got {offset}"):
        bg.kv_cache_update(cache, new, offset)
    pending = bg.kv_cache_update(cache, new, np.array(offset))
    with pytest.raises(IndexError, match=f"^kv_cache_update: .*0 to 4, but got {offset}"):
        pending.realize()


@pytest.mark.parametrize("interleaved", [False, True])
def test_layers_share_tables_and_write_their_caches_in_place(interleaved):
    caches = [bg.State(bg.zeros((1, 2, 9, 32), dtype="float16")) for _ in range(3)]

    def step(x, position):
        for layer, cache in enumerate(caches):
            keys = bg.rope(x[layer], position, interleaved=interleaved)
            cache.value = bg.kv_cache_update(cache.value, keys.astype("float16"), position)
        return bg.rope(bg.concat([x[0], x[1]], axis=1), position, interleaved=interleaved)

    program = bg.compile(step, bg.Spec((3, 1, 2, "n", 32), "float32"), bg.Spec((), "int64"))
    kernels = bg.dump(program, "kernels")
    assert [kernels.count(text) for text in ("= cos(", "= sin(", "= check(", "= copy(")] == [1, 1, 1, 0]
    assert kernels.count("= scatter(") == kernels.count("stored in place of %state") == 3

    x = draw((3, 1, 2, 9, 32))
    for start, stop in ((0, 5), (5, 5), (5, 6), (6, 9)):
        queries = program(x[..., start:stop, :], np.array(start))
    assert_matches(queries, rope(np.concatenate(x[:2], 1), interleaved=interleaved)[:, :, 6:], "float32")
    with pytest.raises(IndexError, match="kv_cache_update"):
        program(x[..., :2, :], np.array(8))
    for cache, keys in zip(caches, x, strict=True):
        assert_matches(cache.value, rope(keys, interleaved=interleaved), "float16")


def test_symbolic_offsets_and_widths(eager):
    def step(cache, new):
        start = cache.shape[2] - new.shape[2]
        return bg.kv_cache_update(cache, bg.rope(new, start), start)

    program = bg.compile(step, *(bg.Spec(("batch", 2, length, "depth"), "float32") for length in ("capacity", "n")))
    cache, new = draw((3, 2, 7, 6)), draw((3, 2, 2, 6))
    assert_matches(program(cache, new), updated(cache, rope(new, 5), 5), "float32")
    with pytest.raises(ValueError, match="even and positive"):
        program(cache[..., :5], new[..., :5])
