"""What runs as one kernel, what is compiled and computed only once, and how much memory lies between kernels."""

import dataclasses
import functools
import itertools
import re

import numpy as np
import pytest

import brograph as bg
from brograph.ir.schedule.scheduler import schedule
from brograph.tensor.lazy import pending_graph

ACTIVATIONS = {
    "relu": bg.relu,
    "leaky_relu": bg.leaky_relu,
    "elu": bg.elu,
    "sigmoid": bg.sigmoid,
    "tanh": bg.tanh,
    "silu": bg.silu,
    "softplus": bg.softplus,
    "gelu": bg.gelu,
    "gelu_tanh": lambda x: bg.gelu(x, approximate="tanh"),
    "gelu_sigmoid": lambda x: bg.gelu(x, approximate="sigmoid"),
    "snake": lambda x: bg.snake(x, weight(x.shape[1], dtype=x.dtype.name)),
    "mish": lambda x: x * bg.tanh(bg.softplus(x)),
    "swiglu": bg.swiglu,
    "geglu": bg.geglu,
    "geglu_tanh": lambda x: bg.geglu(x, approximate="tanh"),
    "split_gate": lambda x: (lambda a, b: a * bg.sigmoid(b))(*bg.split(x, [x.shape[-1] // 2] * 2, axis=-1)),
    "interleaved_gate": lambda x: bg.silu(x[..., ::2]) * x[..., 1::2],
    "paired_gate": lambda x: (lambda y: bg.silu(y[..., 0]) * y[..., 1])(x.reshape((*x.shape[:-1], -1, 2))),
}
MODES = ("lazy", "jit", "compile", "symbolic")
TOLERANCES = {"float32": 2e-5, "float16": 2e-3, "bfloat16": 2e-2}


def normal(*shape, dtype="float32", seed=0):
    return np.random.default_rng([seed, *shape]).normal(0, 0.5, shape).astype(getattr(bg, dtype))


def weight(*shape, **options):
    return bg.asarray(normal(*shape, **options))


def counted(run):
    """The result, and by how much each counter grew."""
    before = dataclasses.asdict(bg.stats())
    result = bg.realize(run())
    return result, {name: count - before[name] for name, count in dataclasses.asdict(bg.stats()).items()}


def assert_launches(count, mode, function, *arrays):
    wrapped = {
        "lazy": lambda: lambda *arrays: function(*map(bg.asarray, arrays)),
        "jit": lambda: bg.jit(function),
        "compile": lambda: bg.compile(function, *arrays),
        "symbolic": lambda: bg.compile(function, *(bg.Spec((f"n{len(x)}", *x.shape[1:]), x.dtype) for x in arrays)),
    }[mode]()
    result, grown = counted(lambda: wrapped(*arrays))
    assert (grown["kernel_launches"], grown["eager_ops"]) == (count, 0)
    with bg.options(eager=True):
        expected = function(*map(bg.asarray, arrays)).numpy()
    tolerance = TOLERANCES[expected.dtype.name]
    np.testing.assert_allclose(result.numpy().astype(float), expected.astype(float), tolerance, tolerance)


def layer(activation, leading, dtype):
    matrix, bias, x = weight(64, 24, dtype=dtype), weight(64, dtype=dtype), normal(*leading, 24, dtype=dtype)
    residual = normal(*activation(bg.linear(x, matrix)).shape, dtype=dtype)
    return lambda x, residual: activation(bg.linear(x, matrix, bias)) + residual, x, residual


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_linear_bias_activation_and_residual_are_one_kernel(name, mode):
    assert_launches(1, mode, *layer(ACTIVATIONS[name], (3, 7) if mode in ("lazy", "compile") else (21,), "float32"))


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_so_they_are_for_any_rank_and_precision(name):
    for leading in ((1,), (500,), (1, 1), (4, 300)):
        for dtype in TOLERANCES:
            function, *arrays = layer(ACTIVATIONS[name], leading, dtype)
            assert kinds(function(*map(bg.asarray, arrays))) == ["matmul"], (leading, dtype)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name, dtype", [("gelu", "float16"), ("swiglu", "bfloat16"), ("interleaved_gate", "float16")])
def test_a_layer_of_halves_is_one_kernel(name, dtype, mode):
    assert_launches(1, mode, *layer(ACTIVATIONS[name], (3, 7), dtype))


def kinds(*tensors):
    """The kind of each launch, without compiling any."""
    return [step[0].kind for step in scheduled(*tensors).order.steps]


def scheduled(*tensors):
    return schedule(pending_graph([tensor._node for tensor in tensors])[0])


def norm_by_hand(x, scale, shift):
    centred = x - x.mean(axis=-1, keepdims=True)
    return centred / bg.sqrt((centred**2).mean(axis=-1, keepdims=True) + 1e-5) * scale + shift


NORMS = {
    "named": lambda x, scale, shift: bg.layer_norm(x, x.shape[-1:], scale, shift),
    "by_hand": norm_by_hand,
    "by_var": lambda x, scale, shift: (
        (x - x.mean(axis=-1)[..., None]) * bg.rsqrt(bg.var(x, axis=-1)[..., None] + 1e-5) * scale + shift
    ),
    "rms": lambda x, scale, shift: bg.rms_norm(x, x.shape[-1:], scale) + shift,
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", NORMS)
def test_residual_and_norm_are_one_kernel(name, mode):
    scale, shift = weight(100), weight(100, seed=1)
    arrays = normal(5, 33, 100), normal(5, 33, 100, seed=1)
    assert_launches(1, mode, lambda x, residual: NORMS[name](x + residual, scale, shift), *arrays)


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("shape", [(1, 768), (3, 8), (8, 128, 384)])
def test_the_residual_may_be_kept_as_well(name, dtype, shape):
    total = weight(*shape, dtype=dtype) + weight(*shape, dtype=dtype)
    assert kinds(total, NORMS[name](total, *(weight(shape[-1], dtype=dtype) for _ in range(2)))) == ["rows"]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("axis", [-1, 1, 0])
def test_softmax_by_hand_is_one_kernel(axis, mode):
    def softmax(x):
        powers = bg.exp(x - x.max(axis=axis, keepdims=True))
        return powers / powers.sum(axis=axis, keepdims=True)

    assert_launches(1, mode, softmax, normal(6, 40, 50))


@pytest.mark.parametrize("mode", MODES)
def test_elementwise_work_over_a_chain_of_views_is_one_kernel(mode):
    def function(x, y):
        viewed = bg.permute_dims(x.reshape((-1, 4, 10, 30)), (0, 2, 1, 3))[:, ::-1, 1:, ::2]
        joined = bg.concat([-viewed, viewed * 2], axis=-1).reshape((-1, 10, 90))
        return bg.tanh(joined.mT + y[:, None, :]) - 1

    assert_launches(1, mode, function, normal(7, 40, 30), normal(7, 10))


def encoder_layer(seed, width=48, heads=4):
    query, key, value, mix, up, down = (
        functools.partial(bg.linear, weight=bg.asarray(normal(width, width, seed=n) / 4), bias=weight(width, seed=n))
        for n in range(seed, seed + 6)
    )

    def apply(x):
        split = (bg.permute_dims(f(x).reshape((*x.shape[:2], heads, -1)), (0, 2, 1, 3)) for f in (query, key, value))
        attended = bg.permute_dims(bg.scaled_dot_product_attention(*split), (0, 2, 1, 3)).reshape(x.shape)
        x = bg.layer_norm(x + mix(attended), (width,))
        return bg.layer_norm(x + down(bg.gelu(up(x))), (width,))

    return apply


def encoder(depth):
    layers = [encoder_layer(10 * number) for number in range(depth)]

    def apply(x):
        for each in layers:
            x = each(x)
        return x

    return apply


def test_queries_keys_and_values_are_one_launch_and_heads_cost_no_copy():
    x = normal(2, 9, 48)
    assert kinds(encoder(1)(bg.asarray(x))) == ["matmul", "attention", "matmul", "rows", "matmul", "matmul", "rows"]
    assert_launches(7, "symbolic", encoder(1), x)


@pytest.mark.parametrize(("size", "dtype"), [(16, "float32"), (48, "float64"), (64, "float16"), (48, "int8")])
def test_a_product_stores_its_heads_apart(size, dtype):
    x, w = np.round(normal(2, 9, 5) * 2), np.round(normal(5, 4 * size) * 2)

    def heads(x):
        return bg.permute_dims((x @ w + 1).astype(dtype).reshape((*x.shape[:2], 4, size)), (0, 2, 1, 3))

    assert kinds(heads(bg.asarray(x))) == ["matmul"]
    program = bg.compile(heads, bg.Spec(("batch", "seq", 5), "float32"))
    np.testing.assert_array_equal(program(x), (x @ w + 1).astype(dtype).reshape(2, 9, 4, size).swapaxes(1, 2))


def test_twelve_equal_layers_compile_no_more_than_one(tmp_path):
    def compiled(depth):
        function = encoder(depth)
        with bg.options(cache_dir=tmp_path):
            return counted(lambda: bg.compile(function, bg.Spec(("batch", "seq", 48), "float32")) and None)[1]

    assert 0 < compiled(1)["kernels_compiled"] <= 7
    assert compiled(12)["kernels_compiled"] == 0


def test_the_arena_does_not_grow_with_depth():
    def arena_bytes(depth):
        return sum(map(max, scheduled(encoder(depth)(weight(2, 64, 48))).arena.slots))

    assert arena_bytes(12) == arena_bytes(2) <= 5 * normal(2, 64, 48).nbytes


def test_large_values_of_many_sizes_take_little_more_than_those_alive_at_once():
    widths = [256, 1024, 512, 2048, 256, 1536, 768, 256]
    matrices = [normal(before, after) / 32 for before, after in itertools.pairwise(widths)]

    def network(x, tanh=bg.tanh):
        first = x = tanh(x @ matrices[0][:, :256])
        for matrix in matrices:
            x = tanh(x @ matrix)
        return x + first

    def in_a_loop(x):
        return (
            bg.scan(lambda carry, _: (network(carry), None), bg.sin(x), bg.arange(2))[0]
            + bg.sin(x) @ matrices[4][:, :256]
        )

    x = normal(256, 256)
    arena = scheduled(network(bg.asarray(x))).arena
    assert len(arena.offset_of) == 7 and max(arena.slots[0]) <= 256 * 4 * (256 + 1024 + 512 + 2048)
    expected = network(network(np.sin(x), np.tanh), np.tanh) + np.sin(x) @ matrices[4][:, :256]
    np.testing.assert_allclose(bg.compile(in_a_loop, x)(x).numpy(), expected, atol=1e-4)


def test_a_slot_is_not_shared_with_a_value_that_is_still_needed():
    def function(x):
        first = x @ x.T
        later = first
        for _ in range(6):
            later = bg.tanh(later @ later)
        return later @ first

    slots = re.findall(r"stored in slot (\d+)", bg.dump(bg.compile(function, normal(8, 8)), "kernels"))
    assert (slots.count(slots[0]), len(slots), len(set(slots))) == (1, 7, 3)
    assert_launches(8, "jit", function, normal(8, 8) / 4)


def test_constants_are_folded_once_and_not_counted():
    matrix, scale = weight(32, 16), bg.State(normal(32, 1))
    function = bg.jit(lambda x: bg.linear(x, matrix * bg.exp(scale.value)))
    x = normal(5, 16)

    def folded_values():
        return {id(value) for buffer in buffers() for value in buffer.derived.values()}

    def buffers():
        return [tensor._node.attributes.buffer for tensor in (matrix, scale.value)]

    for values in (scale.value.numpy(), normal(32, 1, seed=1)):
        scale.value = values
        result, grown = counted(lambda: function(x))
        assert (grown["kernel_launches"], grown["eager_ops"]) == (1, 0)
        np.testing.assert_allclose(result.numpy(), x @ (matrix.numpy() * np.exp(values)).T, atol=1e-5)
        folded = folded_values()
        function(x[:3])
        assert folded and folded_values() == folded


def test_attention_widens_a_16_bit_cache_as_it_reads_it():
    def attend(q, k, v):
        return bg.scaled_dot_product_attention(q, k.astype("float32"), v.astype("float32"), enable_gqa=True)

    rng = np.random.default_rng(0)
    q, (k, v) = rng.standard_normal((4, 1, 32), np.float32), rng.standard_normal((2, 2, 70, 32)).astype(np.float16)
    program, before = bg.compile(attend, q, k, v), bg.stats().kernel_launches
    result = program(q, k, v).numpy()
    assert bg.stats().kernel_launches - before == 1
    with bg.options(eager=True):
        np.testing.assert_allclose(result, attend(*map(bg.asarray, (q, k, v))).numpy(), atol=1e-5)
