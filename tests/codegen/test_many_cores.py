"""Work is cut so that many cores have some, and the cuts change no bit."""

import numpy as np
import pytest

import brograph as bg
from brograph import nn
from brograph.codegen.target import parse_target
from brograph.compiler.planner import make_plan
from brograph.ir.lengths import evaluate
from brograph.ir.primitives.attention import attention
from brograph.runtime.plan import KernelStep

RANDOM = np.random.default_rng(0)
attend = bg.scaled_dot_product_attention


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def floats(*shape):
    return bg.Spec(shape, "float32")


@pytest.fixture
def calls(monkeypatch):
    """For each launch of a function, its kind and into how many calls the runner can cut it."""

    def count(function, *specs, target="x86-64-v3", **lengths):
        from brograph.compiler import planner

        counts, lower = [], planner.lower

        def noting(group, target):
            launch = lower(group, target)
            shards = 1 << evaluate(launch.shards, lengths).bit_length() - 1
            counts.append((group.kind, evaluate(launch.tasks, lengths) * shards))
            return launch

        with bg.options(eager=True):
            graph = bg.compile(function, *specs).graph
        monkeypatch.setattr(planner, "lower", noting)
        make_plan(graph, parse_target(target))
        return counts

    return count


def most(counts, kind):
    return max(count for each, count in counts if each == kind)


@pytest.mark.parametrize("target", ["x86-64-v3", "x86-64-v4", "aarch64"])
@pytest.mark.parametrize(
    ("function", "specs", "kind", "least"),
    [
        (lambda x, g: x.T @ g, [floats(65536, 256)] * 2, "matmul", 512),
        (lambda x, g: x.T @ g, [floats(1024, 256)] * 2, "matmul", 64),
        (lambda x, g: x.T @ g, [floats("n", 256)] * 2, "matmul", 64),
        (lambda x, y: x @ y, [floats(4, 100_003), floats(100_003, 16)], "matmul", 48),
        (bg.sum, [floats("n")], "rows", 256),
        (lambda x: x.sum(axis=0), [floats(65536, 256)], "rows", 256),
        (lambda x: x.mean(axis=(0, 2, 3)), [floats(64, 3, 224, 224)], "rows", 192),
        (lambda x: x.argmax(axis=-1), [floats("rows", 152_000)], "rows", 16),
        (
            lambda i, g: bg.index_add(bg.zeros((4096, 768)), 0, i, g),
            [bg.Spec((1024,), "int64"), floats(1024, 768)],
            "update",
            64,
        ),
        (bg.grad(lambda x: attend(x, x, x).sum()), [floats(1, 12, 1024, 64)], "attention_gradient", 48),
        (attend, [floats(1, 4, 1, 64), *[floats(1, 4, 16384, 64)] * 2], "attention", 64),
    ],
)
def test_large_work_has_many_tasks(calls, function, specs, kind, least, target):
    assert most(calls(function, *specs, target=target, n=2**24, rows=1), kind) >= least


def test_each_large_step_of_training_has_a_task_for_each_of_32_cores(calls):
    layers = nn.Sequential(nn.LayerNorm(256), nn.Linear(256, 1024), bg.gelu, nn.Linear(1024, 256))
    counts = calls(nn.value_and_grad(layers, lambda x: (layers(x) ** 2).mean()), floats(1024, 256))
    assert min(count for kind, count in counts if kind == "matmul") >= 64
    # The others finish sums of parts.
    assert sorted(count for kind, count in counts if kind != "matmul")[-5] >= 16


def test_a_softmax_of_a_symbolic_length_stays_one_kernel(calls):
    assert len(calls(bg.softmax, floats(1, "n"), n=10)) == 1


def assert_same_bits_and_right(function, *arrays, specs=(), tolerance=2e-5, **options):
    with bg.options(eager=True):
        expected = bg.compile(function, *arrays)(*arrays).numpy()
    with bg.options(**options):
        program, results = bg.compile(function, *(specs or arrays)), []
    for threads in (1, 3, 16, 64):
        with bg.options(threads=threads):
            results.append(program(*arrays).numpy())
    assert len({each.tobytes() for each in results}) == 1
    np.testing.assert_allclose(results[0], expected, 0, tolerance * np.nanmax(np.abs(expected)))
    return program


@pytest.mark.parametrize(
    ("options", "tolerance"), [({}, 2e-5), ({"matmul_precision": "high"}, 2e-3), ({"quantize": "q8_0"}, 5e-2)]
)
@pytest.mark.parametrize(("rows", "depth", "columns"), [(131, 700, 197), (25, 2048, 70), (3, 2100, 530)])
def test_shards_of_products(rows, depth, columns, options, tolerance):
    w, bias = bg.asarray(normal(columns, depth)), normal(columns)

    def products(x, turned, y):
        return bg.relu(bg.linear(x, w, bias)) + turned.T @ y

    arrays = normal(rows, depth), normal(depth, rows), normal(depth, columns)
    assert_same_bits_and_right(products, *arrays, tolerance=tolerance, **options)


def test_shards_of_a_convolution():
    w = normal(70, 40, 3, 3)
    assert_same_bits_and_right(lambda x: bg.conv2d(x, w, stride=2, padding=1), normal(1, 40, 23, 21))


@pytest.mark.parametrize("depth", [8192, 10_007])
@pytest.mark.parametrize("product", [lambda x, y: x @ y.mT, lambda x, y: x @ (y.mT + 1)])
def test_parts_of_a_depth(depth, product):
    assert_same_bits_and_right(product, normal(2, 5, depth), normal(2, 19, depth))


def test_shards_of_a_scatter_keep_the_order_of_collisions():
    places = RANDOM.integers(0, 21, 3000)
    assert_same_bits_and_right(lambda i, g: bg.index_add(bg.zeros((21, 100)), 0, i, g), places, normal(3000, 100))


@pytest.mark.parametrize("length", [1, 16383, 16384, 100_001])
@pytest.mark.parametrize("function", [bg.sum, bg.max, bg.argmin, lambda x: x.mean(axis=0), lambda x: x.var()])
def test_reductions_of_a_symbolic_length(function, length):
    assert_same_bits_and_right(function, normal(length, 3), specs=[floats("n", 3)])


def test_a_sum_of_no_symbolic_terms_is_zero():
    assert bg.compile(bg.sum, floats("n", "m"))(np.ones((3, 0), np.float32)).item() == 0


@pytest.mark.parametrize(("shape", "axes"), [((1031, 300), 0), ((2, 4099, 40), 1), ((7, 3, 111, 113), (0, 2, 3))])
def test_long_reductions_with_some_results(shape, axes):
    assert_same_bits_and_right(lambda x: (x - x.mean(axis=axes, keepdims=True)).max(axis=axes), normal(*shape))


def test_the_first_extreme_of_a_long_row_wins():
    rows = np.zeros((4, 152_000), np.float32)
    rows[1, [9000, 150_000]], rows[2, [5, 70_000, 140_000]], rows[3] = 1, [9, np.nan, np.nan], -np.inf
    assert bg.argmax(rows, axis=1).tolist() == [0, 9000, 70_000, 0]


@pytest.mark.parametrize("sinks", [False, True])
@pytest.mark.parametrize(("queries", "features"), [(1, 64), (5, 15)])
@pytest.mark.parametrize("rules", [{}, {"drops_nan": True}, {"blind_is_nan": True}])
def test_parts_of_the_keys(queries, features, sinks, rules):
    keys = 5003
    bias = normal(5, queries, keys) * 5
    bias[1, :, :3000], bias[2], bias[3, :, 4000] = -np.inf, -np.inf, np.nan
    first, stop = (np.int64(ends)[:, None].repeat(queries, 1) for ends in ([0, 0, 0, 0, 1500], [keys] * 4 + [2600]))

    def function(*tensors):
        scalars = [bg.asarray(np.float32(0.3))._node] * 2
        nodes = [each._node for each in tensors]
        return bg.Tensor(attention(*nodes[:6], *scalars, *nodes[6:], capped=False, **rules))

    arrays = normal(5, queries, 32), normal(5, keys, 32), normal(5, keys, features), bias, first, stop
    program = assert_same_bits_and_right(function, *arrays, *[normal(5, queries) + 15] * sinks)
    assert "with_masses" in bg.dump(program, "keys")


def test_parts_of_the_queries_in_a_gradient():
    x, weights, hidden = (
        normal(1, 2, 768, 16),
        normal(1, 2, 768, 16),
        np.triu(np.full((768, 768), -np.inf, np.float32), 1),
    )
    gradient = bg.grad(lambda x: (attend(x, x * 2, x + 1, is_causal=True) * weights).sum())
    program = assert_same_bits_and_right(gradient, x)
    with bg.options(eager=True):
        plain = bg.grad(lambda x: (bg.softmax(x @ x.mT / 2 + hidden) @ (x + 1) * weights).sum())(x).numpy()
    np.testing.assert_allclose(program(x).numpy(), plain, atol=1e-4)


@pytest.mark.parametrize("rows", [0, 1, 2000])
def test_small_steps_run_side_by_side(rows):
    def chains(x, y):
        for _ in range(13):
            x, y = bg.softmax(x)[:, ::-1] * 3, bg.softmax(y)[:, ::-1] * 5
            x, y = x + y[:, :1], y + x[:, :1]
        return bg.concat([x, y], axis=1)

    with bg.options(eager=True):
        graph = bg.compile(chains, floats("n", 7), floats("n", 9)).graph
    steps = [step for step in make_plan(graph, parse_target("host")).plan.steps if isinstance(step, KernelStep)]
    assert any("joined" in step.symbol for step in steps)
    program, arrays = bg.compile(chains, floats("n", 7), floats("n", 9)), (normal(rows, 7), normal(rows, 9))
    with bg.options(eager=True):
        expected = chains(*map(bg.asarray, arrays)).numpy()
    np.testing.assert_allclose(program(*arrays).numpy(), expected, atol=1e-3)
