"""Kernels at the edges of their tiles and blocks, for every target, and in memory that lies between guard pages."""

import ctypes
import dataclasses
import itertools
import platform
import re

import numpy as np
import pytest
from guards import guarded, guarded_runtime

import brograph as bg
from brograph.codegen import llvm
from brograph.codegen.kernels.products.dots import choose_dot
from brograph.codegen.kernels.products.tiles import Multiply, choose_tile
from brograph.codegen.target import parse_target
from brograph.compiler import driver
from brograph.compiler.planner import make_plan
from brograph.ir import dtypes
from brograph.system.recent import Recent
from brograph.tensor.lazy import pending_graph

LEVELS = ("x86-64-v4", "x86-64-v3", "x86-64-v2", "aarch64")
HOST = parse_target("host")


@pytest.fixture(params=LEVELS)
def target(request, monkeypatch):
    """Compiles for a level if this CPU has it, and otherwise for this CPU with that level's vectors and tiles."""
    level = parse_target(request.param)
    if not level.runs_here():
        level = dataclasses.replace(HOST, vector_bytes=level.vector_bytes, registers=level.registers)
    monkeypatch.setattr(driver, "parse_target", lambda name: level)
    return level


def whole(*shape, dtype="float32"):
    """Small whole numbers, whose products and sums are exact in any order."""
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(getattr(bg, dtype))


def around(*edges):
    return sorted({length for edge in edges for length in (edge - 1, edge, edge + 1)})


def assert_gives(program, arrays, expected, tolerance=0):
    for at_end, threads in ((True, 3), (False, 1)):
        with guarded_runtime(at_end), bg.options(threads=threads):
            result = program(*(guarded(array, at_end) for array in arrays)).numpy()
        shapes = str([array.shape for array in arrays])
        np.testing.assert_allclose(result.astype(float), expected.astype(float), tolerance, tolerance, err_msg=shapes)


def one_at_a_time(usual, *choices):
    """`usual` with each of its lengths in turn replaced by each of the choices for it."""
    return [(*usual[:axis], each, *usual[axis + 1 :]) for axis, lengths in enumerate(choices) for each in lengths]


ROWS = [*range(19), *around(48, 128, 256)]
DEPTHS = [0, *around(2, 4, 8, 16, 512, 1024)]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_product_at_each_edge(target, dtype):
    program = bg.compile(lambda a, b: a @ b, bg.Spec(("m", "k"), dtype), bg.Spec(("k", "n"), dtype))
    shapes = one_at_a_time((9, 5, 70), ROWS, DEPTHS, [0, *around(2, 4, 8, 12, 16, 32, 48, 64, 128)])
    for m, k, n in [*shapes, (129, 513, 65)]:
        a, b = whole(m, k, dtype=dtype), whole(k, n, dtype=dtype)
        assert_gives(program, (a, b), a @ b)


@pytest.mark.parametrize("depth, columns", [(1, 2), (7, 15), (16, 16), (33, 31), (511, 47), (512, 48), (513, 65)])
def test_a_packed_weight_at_each_edge(target, depth, columns):
    weight = whole(columns, depth)
    packed = bg.asarray(weight)
    program = bg.compile(lambda x: bg.linear(x, packed), bg.Spec(("m", depth), "float32"))
    for rows in ROWS:
        assert_gives(program, [whole(rows, depth)], whole(rows, depth) @ weight.T)


@pytest.mark.parametrize("rows, depth", [(1, 513), (5, 1), (6, 130), (17, 300)])
def test_few_rows_read_a_right_side_where_it_lies(target, rows, depth):
    a, b = whole(2, rows, depth), whole(2, depth, 200)
    program = bg.compile(lambda a, b: a @ b[:, ::-1, 3:195], a, b)
    assert_gives(program, (a, b), a @ b[:, ::-1, 3:195])


@pytest.mark.parametrize("depth, dtype", [(19, "float32"), (600, "float32"), (70, "float16")])
def test_few_rows_read_a_transposed_right_side_where_it_lies(target, depth, dtype):
    b = whole(2, 77, depth, dtype=dtype)
    program = bg.compile(lambda a, b: a @ b.mT, bg.Spec((2, "rows", depth), "float32"), b)
    for rows in (1, 6, 7):
        a = whole(2, rows, depth)
        assert_gives(program, (a, b), a @ b.mT.astype(a.dtype))


VIEWS = {
    "transposed": (lambda x: x.mT, lambda rows, columns: (2, columns, rows)),
    "strided": (lambda x: x[:, ::-1, ::2], lambda rows, columns: (2, rows, 2 * columns)),
    "shared": (lambda x: x[1:, 1:, 2:], lambda rows, columns: (2, rows + 1, columns + 2)),
}


@pytest.mark.parametrize(
    "view, dtype", [*((view, "float32") for view in VIEWS), ("transposed", "bfloat16"), ("strided", "float16")]
)
def test_a_product_of_views(target, view, dtype):
    viewed, stored = VIEWS[view]
    specs = bg.Spec(stored(11, 37), "float32"), bg.Spec(stored(37, 53), dtype)
    a, b = (whole(*spec.shape, dtype=spec.dtype.name) for spec in specs)
    assert_gives(bg.compile(lambda a, b: viewed(a) @ viewed(b), *specs), (a, b), viewed(a) @ viewed(b).astype(a.dtype))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_product_of_halves_is_summed_in_float32(target, dtype):
    program = bg.compile(lambda a, b: a @ b, bg.Spec(("m", "k"), dtype), bg.Spec(("k", "n"), dtype))
    for m, k, n in one_at_a_time((9, 5, 70), [1, 129], DEPTHS, [1, 63]):
        a, b = whole(m, k, dtype=dtype), whole(k, n, dtype=dtype)
        assert_gives(program, (a, b), (a.astype(float) @ b.astype(float)).astype(a.dtype))


@pytest.mark.parametrize("depth", [0, "k"])
def test_a_product_of_depth_zero_clears_a_reused_buffer(depth):
    def function(a, b, x):
        used = bg.tanh(x @ x) @ x
        return (a @ b) @ used

    program = bg.compile(function, bg.Spec((3, depth), "float32"), bg.Spec((depth, 3), "float32"), whole(3, 3))
    assert_gives(program, (whole(3, 0), whole(0, 3), whole(3, 3)), np.zeros((3, 3)))


def attention(q, k, v, visible):
    q, k, v = (each.astype(float) for each in (q, k, v))
    weights = np.where(visible, np.exp(q @ k.mT / 16), 0)
    return weights @ v / np.maximum(weights.sum(-1, keepdims=True), 1e-300)


@pytest.mark.parametrize("causal", [False, True])
def test_attention_at_each_edge(target, causal):
    def function(q, k, v):
        return bg.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=1 / 16)

    program = bg.compile(function, *(bg.Spec((2, *names), "float32") for names in ("qd", "kd", "ke")))
    queries, keys = [*range(10), *around(16, 64, 128, 256)], [0, *around(2, 8, 16, 48, 64, 128, 240, 256, 512)]
    shapes = one_at_a_time((20, 70, 9, 20), queries, keys, around(2, 8, 16, 64), [0, *around(2, 8, 16, 48, 64)])
    for rows, count, depth, columns in [*shapes, (300, 300, 17, 65), (1, 2049, 64, 64)]:
        arrays = whole(2, rows, depth), whole(2, count, depth), whole(2, count, columns)
        assert_gives(program, arrays, attention(*arrays, np.tri(rows, count, dtype=bool) if causal else True), 2e-5)


@pytest.mark.parametrize("view, dtype", [("transposed", "float32"), ("strided", "float32"), ("shared", "bfloat16")])
def test_attention_over_views(target, view, dtype):
    viewed, stored = VIEWS[view]
    arrays = [whole(*stored(*shape), dtype=dtype) for shape in ((11, 19), (270, 19), (270, 21))]
    program = bg.compile(lambda *each: bg.scaled_dot_product_attention(*map(viewed, each), scale=1 / 16), *arrays)
    assert_gives(program, arrays, attention(*map(viewed, arrays), True), 2e-5 if dtype == "float32" else 2**-8)


def test_attention_where_only_the_last_key_is_visible():
    q, k, v = whole(1, 3, 8), whole(1, 2048, 8), whole(1, 2048, 5)
    result = bg.scaled_dot_product_attention(q, k, v, np.arange(2048) == 2047)
    np.testing.assert_array_equal(result.numpy(), np.broadcast_to(v[:, -1:], (1, 3, 5)))


LOOPS = {
    "map": lambda xp, x: x * x[::-1] - x[:, ::-1],
    "transpose": lambda xp, x: x.T + x.T,
    "concat": lambda xp, x: xp.concat([x, x[:, ::2]], axis=1),
    "rows": lambda xp, x: x - x.max(axis=1, keepdims=True),
    "columns": lambda xp, x: x.sum(axis=0),
    "gather": lambda xp, x: xp.take_along_axis(x, (x > 0).astype("int64") - 1, axis=1),
}


@pytest.mark.parametrize("dtype", ["float32", "int8", "float16", "int64"])
def test_a_partial_vector_touches_nothing_outside(target, dtype):
    for name, function in LOOPS.items():
        if dtype == "float32" or name in ("map", "rows"):
            program = bg.compile(lambda x, function=function: function(bg, x), bg.Spec(("m", "n"), dtype))
            for shape in one_at_a_time((3, 5), [1, 17], [1, *around(4, 8, 16, 32, 64), 1031]):
                assert_gives(program, [whole(*shape, dtype=dtype)], function(np, whole(*shape, dtype=dtype)))


def every_kind_of_kernel():
    x, index = bg.asarray(whole(2, 19, 37)), bg.asarray([1, 0, 1])
    halves, wide = bg.asarray(whole(2, 19, 37, dtype="float16")), bg.asarray(whole(19, 37, dtype="float64"))
    return [
        bg.softmax(bg.take(x, index, axis=1)),
        bg.sin(x).sum(axis=1).astype("bfloat16"),
        bg.topk(x, 3)[1],
        bg.index_add(x, 0, index, bg.ones((3, 19, 37))),
        *(bg.gelu(bg.linear(halves, whole(columns, 37, dtype="float16"))) for columns in (50, 51)),
        wide[:, ::2] @ wide[:, ::2],
        bg.scaled_dot_product_attention(x, x, x, is_causal=True, softcap=3.0),
    ]


@pytest.mark.parametrize("level", LEVELS)
def test_every_kind_of_kernel_compiles_for_every_target(level):
    target = parse_target(level)
    graph, _, _ = pending_graph([tensor._node for tensor in every_kind_of_kernel()])
    units = make_plan(graph, target, Recent(99)).units.values()
    labels = {"columns", "rows", "top", "matmul", "attention", "joined", "multiply", "pack"}
    assert {unit.label for unit in units} >= labels
    for unit in units:
        assert unit.symbol.encode() in llvm.object_code(unit.source(target), target)


def innermost_loops(assembly):
    """The text of each block that jumps back to its own start."""
    blocks = re.split(r"^(\.?LBB\w+):", assembly, flags=re.MULTILINE)[1:]
    ends = (
        re.search(rf"\s{re.escape(label)}$", text, re.MULTILINE)
        for label, text in zip(blocks[::2], blocks[1::2], strict=True)
    )
    return [end.string[: end.end()] for end in ends if end]


@pytest.mark.parametrize("level", LEVELS)
def test_the_accumulators_of_a_tile_stay_in_registers(level):
    target = parse_target(level)
    spill = re.compile(r"[xyz]mm\d+, -?\d*\(%rsp\)|\(%rsp\), %[xyz]mm|\bq\d+, \[sp")
    dot = choose_dot(dtypes.float32, target)
    for tile in {choose_tile(columns, dot, target) for columns in range(2, 200)}:
        assembly = llvm.assembly(Multiply(dot, tile, "rows", True, "packed", tile.dtype).source(target), target)
        loops = [loop for loop in innermost_loops(assembly) if re.search("fmadd|fmla|mulps", loop)]
        assert max(len(re.findall("fmadd|fmla|mulps", loop)) for loop in loops) >= tile.rows * tile.vectors
        assert not [line for loop in loops for line in loop.splitlines() if spill.search(line)], tile


@pytest.mark.parametrize("channels_last", [False, True])
def test_a_max_pools_gradient_finds_its_winners_outside_the_scatter(target, channels_last):
    def total(x):
        return bg.max_pool2d(bg.moveaxis(x, -1, 1) if channels_last else x, 3, stride=2, padding=1).sum()

    x = whole(2, 19, 9, 10)
    x[:, :, :3, :3] = -np.inf  # These tie with the padding, which must not win.
    expected = np.zeros_like(x)
    for plane in np.ndindex(2, 19):
        for row, column in itertools.product(range(-1, 8, 2), repeat=2):
            window = (*plane, slice(max(row, 0), row + 3), slice(max(column, 0), column + 3))
            expected[window][np.unravel_index(x[window].argmax(), x[window].shape)] += 1
    x, expected = (np.moveaxis(each, 1, -1).copy() if channels_last else each for each in (x, expected))
    program = bg.compile(bg.grad(total), x)
    assert_gives(program, [x], expected)
    (scatter,) = (kernel for kernel in bg.dump(program, stage="kernels").split("\n\n") if "scatter(" in kernel)
    assert "equal(" not in scatter


def test_a_bad_index_on_several_threads_and_the_next_call_works():
    table = whole(4, 100_000)
    program = bg.compile(lambda table, rows: bg.take(table, rows, axis=0), table, bg.Spec((8,), "int64"))
    for bad, place in itertools.product((4, -5, 2**62), (0, 7)):
        rows = np.arange(8) % 4
        rows[place] = bad
        with bg.options(threads=3), pytest.raises(IndexError, match=f"index {bad} is out of range .* length 4"):
            program(guarded(table), rows)
        assert_gives(program, (table, rows % 4), table[rows % 4])


def test_more_elements_than_32_bits_can_count():
    x = np.zeros(2**31 + 8, np.uint8)
    x[-1] = 41
    result = (bg.asarray(x, copy=False) + 1).numpy()
    assert (result[0], result[2**31], result[-1]) == (1, 1, 42)


@pytest.mark.parametrize("threads", [1, 3])
def test_only_products_flush_subnormals(threads):
    tiny = np.full((256, 256), 1e-40, np.float32)
    program = bg.compile(lambda x: (x @ x, (x @ x).sum(axis=0) + x[::-1] * 2), tiny)
    with bg.options(threads=threads):
        np.testing.assert_array_equal(program(tiny)[1].numpy().view(np.int32), 2 * tiny.view(np.int32))
        bg.realize(bg.asarray(tiny) @ tiny)
    np.testing.assert_array_equal((tiny * 2).view(np.int32), 2 * tiny.view(np.int32))


@pytest.mark.skipif(HOST.arch != "x86_64" or platform.libc_ver()[0] != "glibc", reason="knows the layout of fenv_t")
def test_a_caller_that_flushes_subnormals_still_does_afterwards():
    libm, flush_to_zero = ctypes.CDLL("libm.so.6"), 0x8040
    before, changed, after = ((ctypes.c_uint32 * 8)() for _ in range(3))
    program = bg.compile(lambda x: bg.softmax(x @ x), whole(64, 64))
    libm.fegetenv(before)
    changed[:] = [*before[:7], before[7] | flush_to_zero]
    libm.fesetenv(changed)
    try:
        program(whole(64, 64))
        libm.fegetenv(after)
    finally:
        libm.fesetenv(before)
    assert after[7] & flush_to_zero == flush_to_zero


@pytest.mark.parametrize("rows", [1, 2, 5])
def test_single_rows_of_an_indexed_product_stay_inside_the_scratch_memory(target, rows):
    stack, x, indices = whole(4, 19, 256), whole(256, rows), np.arange(rows) % 4
    specs = bg.Spec((256, "rows"), "float32"), bg.Spec(("rows",), "int64")
    weight = bg.asarray(stack)
    program = bg.compile(lambda x, indices: bg.indexed_linear(x.mT, weight, indices), *specs)
    assert_gives(program, [x, indices], np.einsum("ir,roi->ro", x, stack[indices]))
