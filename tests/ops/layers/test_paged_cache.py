"""Attention over a cache in pages, against the same keys in one run."""

import mmap
from pathlib import Path

import numpy as np
import pytest

import brograph as bg

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def in_sequence(pool, table):
    return pool[table].swapaxes(1, 2).reshape(len(table), pool.shape[1], -1, pool.shape[-1])


@pytest.mark.parametrize(("length", "kv_heads", "dtype"), [(5, 2, "float32"), (256, 1, "float16"), (300, 4, "float32")])
@pytest.mark.parametrize("turned", [lambda x: x, lambda x: x.mT], ids=["rows", "transposed"])
def test_writing_and_attending(length, kv_heads, dtype, turned):
    start = normal(2, 7, kv_heads, length, 16).astype(dtype)
    keys, values = bg.State(turned(start[0])), bg.State(start[1])
    options = {"is_causal": True, "enable_gqa": True, "window_size": (length + 3, -1)}

    def step(q, k, v, offsets, table):
        keys.value = turned(bg.kv_cache_update(turned(keys.value), k, offsets, page_table=table))
        values.value = bg.kv_cache_update(values.value, v, offsets, page_table=table)
        pools = (each.astype("float32") for each in (turned(keys.value), values.value))
        return bg.scaled_dot_product_attention(q, *pools, kv_len=offsets + q.shape[2], page_table=table, **options)

    new = bg.Spec(("batch", kv_heads, "count", 16), dtype)
    specs = bg.Spec(("batch", 4, "count", 16), "float32"), new, new, bg.Spec(("batch",), "int64")
    program = bg.compile(step, *specs, bg.Spec(("batch", "pages"), "int64"))
    table = np.array([[5, 0, 3], [5, 6, 1]])
    for count in (1, 3, length + 2):
        program.reset()
        q, (k, v) = normal(2, 4, count, 16), normal(2, 2, kv_heads, count, 16).astype(dtype)
        offsets = np.array([length, 3 * length - count])
        got = program(q, k, v, offsets, table)
        with bg.options(eager=True):
            whole = [
                bg.kv_cache_update(in_sequence(pool, table), each, offsets)
                for pool, each in zip(start, (k, v), strict=True)
            ]
            wide = (each.astype("float32") for each in whole)
            want = bg.scaled_dot_product_attention(q, *wide, kv_len=offsets + count, **options).numpy()
        np.testing.assert_allclose(got, want, atol=1e-5)
        np.testing.assert_array_equal(in_sequence(turned(keys.value.numpy()), table), whole[0])
        np.testing.assert_array_equal(turned(keys.value.numpy())[[2, 4, 5]], start[0, [2, 4, 5]])


def test_refusals():
    pool, new = normal(3, 2, 4, 8), normal(1, 2, 2, 8)
    with pytest.raises(IndexError, match="index 3 is out of range"):
        bg.scaled_dot_product_attention(new, pool, pool, page_table=[[0, 3]]).realize()
    with pytest.raises(IndexError, match="offsets 0 to 6, but got 7"):
        bg.kv_cache_update(pool, new, 7, page_table=[[0, 1]]).realize()
    with pytest.raises(ValueError, match=r"a cache must be \(pages, H, page length, D\)"):
        bg.kv_cache_update(pool[0], new, 0, page_table=[[0]])


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="reads Linux's count of resident pages")
def test_a_pool_of_zeros_takes_memory_only_where_it_is_written():
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    pool = bg.State(bg.zeros((1024, 4, 256, 256)))

    def write(new):
        pool.value = bg.kv_cache_update(pool.value, new, 0, page_table=[900])
        return pool.value[900, 0, :2, 0]

    program, before = bg.compile(write, normal(4, 1, 256)), resident()
    assert program(np.ones((4, 1, 256), np.float32)).tolist() == [1, 0]
    assert resident() - before < 2**30 // 8
