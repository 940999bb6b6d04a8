"""`matmul_precision="high"`: the bound that is promised, each way in which an operand can lie, and what stays exact."""

import argparse
import pickle
from pathlib import Path

import numpy as np
import pytest
from guards import guarded, guarded_runtime

import brograph as bg
from brograph.codegen import llvm
from brograph.codegen.target import parse_target
from brograph.compiler import planner
from examples.gpt import GPT, training_step

WIDTHS = {"16": (16,), "24": (24,), "64": (64, 48, 32)}


@pytest.fixture(autouse=True)
def high(monkeypatch):
    """On any CPU, whether or not it gains."""
    monkeypatch.setattr(planner, "short_widths", lambda target: (16,))
    with bg.options(matmul_precision="high"):
        yield


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def compiled(function, *specs):
    program = bg.compile(function, *specs)
    assert "short" in bg.dump(program, "shorts")
    return program


def run(program, *arrays):
    results = []
    for at_end, threads in ((True, 3), (False, 1)):
        with guarded_runtime(at_end), bg.options(threads=threads):
            results.append(program(*(guarded(array, at_end) for array in arrays)).numpy())
    np.testing.assert_array_equal(*results)
    return results[0]


def assert_within_bound(result, left, right):
    """That of docs/guarantees.md."""
    left, right = left.astype(float), right.astype(float)
    rows, columns = np.linalg.norm(left, axis=-1, keepdims=True), np.linalg.norm(right, axis=-2, keepdims=True)
    bound = 3.2e-5 * min(left.shape[-1], 512) ** 0.5 * rows * columns + 1e-34 * (1 + rows + columns)
    assert (np.abs(result - left @ right) <= bound).all()


def relative_error(result, exact):
    return np.linalg.norm(result - exact) / np.linalg.norm(exact)


def awkward(rng, count, depth, exponents):
    """Rows of each scale: even ones, whose sums are the largest, and those with outliers, zeros or a single value."""
    rows = rng.standard_normal((count, depth))
    rows[0::6] = rng.choice([-1, 1], depth)
    rows[1::6] *= 10.0 ** rng.uniform(-8, 0, rows[1::6].shape)
    rows[2::6] *= rng.random(rows[2::6].shape) < 0.02
    rows[3::6] = np.eye(depth)[rng.integers(depth)]
    rows[4::12] = 0
    rows /= np.maximum(np.abs(rows).max(-1, keepdims=True), 1e-9)
    return (rows * 10.0 ** rng.uniform(*exponents, (count, 1))).astype(np.float32)


@pytest.mark.parametrize("exponents", [((-40, 38.5), (-6, -4)), ((-6, -4), (-40, 38.5)), ((-17, 17), (-17, 17))])
@pytest.mark.parametrize("transposed", [False, True])
def test_the_bound_holds_on_rows_of_every_scale(exponents, transposed):
    specs = bg.Spec(("k", "m") if transposed else ("m", "k"), "float32"), bg.Spec(("n", "k"), "float32")
    program = compiled(lambda a, b: (a.mT if transposed else a) @ b.mT, *specs)
    for seed, depth in enumerate([1, 2, 31, 64, 511, 512, 513, 1500]):
        rng = np.random.default_rng(seed)
        left, right = (awkward(rng, count, depth, each) for count, each in zip((150, 77), exponents, strict=True))
        right[0] = np.sign(left[0]) * np.abs(right[0])
        assert_within_bound(run(program, left.T.copy() if transposed else left, right), left, right.T)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_what_is_not_finite_makes_its_row_or_column_nan_and_no_other(bad):
    left, right = normal(60, 700), normal(700, 50)
    left[3, 600], left[7], right[5, 9], right[:, 11] = bad, 0, bad, 0
    result = run(compiled(bg.matmul, left, right), left, right)
    expected = np.zeros(result.shape, bool)
    expected[3] = expected[:, 9] = True
    np.testing.assert_array_equal(np.isnan(result), expected)
    assert not result[7][~expected[7]].any() and not result[:, 11][~expected[:, 11]].any()


@pytest.mark.parametrize("widths", WIDTHS.values(), ids=WIDTHS)
def test_a_weight_at_each_edge(widths, monkeypatch):
    if widths[0] % parse_target("host").lanes(bg.float32):
        pytest.skip("this CPU's vectors are too wide")
    monkeypatch.setattr(planner, "short_widths", lambda target: widths)
    weights = [normal(columns, 600) for columns in (49, 128, 300)]
    # Plans are cached by the graph, which the name makes another for each width.
    spec = bg.Spec((f"rows{widths[0]}", 600), "float32")
    program = compiled(lambda x: bg.concat([bg.linear(x, each) for each in weights], axis=1), spec)
    for rows in (0, 1, 2, 3, 5, 6, 7, 13, 129, 300):
        assert_within_bound(run(program, normal(rows, 600)), normal(rows, 600), np.concatenate(weights).T)


def test_empty_lengths():
    program = compiled(bg.matmul, bg.Spec(("m", "k"), "float32"), bg.Spec(("k", "n"), "float32"))
    for rows, depth, columns in [(5, 40, 20), (5, 0, 20), (0, 40, 20), (5, 40, 0)]:
        left, right = normal(rows, depth), normal(depth, columns)
        assert_within_bound(run(program, left, right), left, right)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_operands_of_16_bit_floats(dtype):
    left, right = (normal(*shape).astype(getattr(bg, dtype)) for shape in ((2, 70, 45), (2, 45, 50)))
    program = compiled(lambda a, b: a.astype("float32") @ b.astype("float32"), left, right)
    assert_within_bound(run(program, left, right), left, right)


def exactly(function, *arrays):
    with bg.options(eager=True):
        return function(*map(bg.asarray, arrays)).numpy()


CONVOLUTIONS = {
    "strided": ((2, 64, 9, 11), (96, 64, 3, 3), {"stride": 2, "padding": 1}),
    "pointwise": ((1, 200, 7, 7), (256, 200, 1, 1), {"stride": 2}),
    "dilated": ((1, 100, 6, 5), (256, 100, 2, 3), {"dilation": 2, "padding": 2}),
    "in tiles": ((1, 128, 28, 28), (128, 128, 3, 3), {"padding": 1}),
}


@pytest.mark.parametrize("case", CONVOLUTIONS)
def test_convolutions(case):
    image, filters, options = CONVOLUTIONS[case]

    def layer(x):
        return bg.moveaxis(bg.conv2d(bg.moveaxis(x, 3, 1), normal(*filters), **options), 1, 3)

    x = normal(*image).transpose(0, 2, 3, 1).copy()
    assert 0 < relative_error(run(compiled(layer, x), x), exactly(layer, x)) < (1e-3 if case == "in tiles" else 3e-4)


@pytest.mark.parametrize("causal", [False, True])
def test_attention(causal):
    def attend(q, k, v):
        return bg.scaled_dot_product_attention(q, k, v, is_causal=causal)

    q, k = (bg.Symbol(name, typical=500) for name in "qk")
    shapes = (2, q, 65), (2, k, 65), (2, k, 72)
    program = compiled(attend, *(bg.Spec(shape, "float32") for shape in shapes))
    for queries, keys in [(150, 301), (1, 70), (3, 1), (5, 9), (64, 600)]:
        arrays = normal(2, queries, 65), normal(2, keys, 65) + 0.1, normal(2, keys, 72)
        assert relative_error(run(program, *arrays), exactly(attend, *arrays)) < 4e-4
    arrays[0][1, 7, 3] = np.nan
    np.testing.assert_array_equal(np.isnan(run(program, *arrays)), np.isnan(exactly(attend, *arrays)))


def test_gradients_a_gate_and_a_loop():
    def gradient(x, w):
        def loss(w):
            gated = bg.scan(lambda h, _: (bg.silu(h @ w[0]) * (h @ w[1]), None), x, bg.arange(2))[0]
            return bg.sum(gated * x)

        return bg.grad(loss)(w)

    x, w = normal(70, 64), normal(2, 64, 64) / 8
    program = bg.compile(gradient, x, w)
    assert bg.dump(program, "kernels").count("short_matmul") >= 6 and " matmul(" not in bg.dump(program, "kernels")
    assert 0 < relative_error(run(program, x, w), exactly(gradient, x, w)) < 1e-3


def test_only_float32_under_the_option_is_rounded():
    x, w = (np.random.default_rng(n).integers(-99, 99, (64, 64)).astype(np.float32) for n in range(2))
    jitted = bg.jit(bg.matmul)
    for function in (jitted, bg.matmul):
        assert (function(x, w).numpy() != x @ w).any()
        np.testing.assert_array_equal(function(x.astype(float), w.astype(float)), x @ w)
        with bg.options(matmul_precision="highest"):
            np.testing.assert_array_equal(function(x, w), x @ w)
    with pytest.raises(ValueError, match="matmul_precision: must be one of 'highest', 'high', but got 'medium'"):
        bg.options(matmul_precision="medium")


def test_a_program_keeps_its_precision(tmp_path):
    x, w = normal(64, 64), normal(64, 80)
    program = compiled(lambda x: x @ w, x)
    with bg.options(matmul_precision="highest"):
        program.save(tmp_path / "high.bgx")
        for other in (bg.load(tmp_path / "high.bgx", compile=False), pickle.loads(pickle.dumps(program))):
            np.testing.assert_array_equal(other(x), program(x))
            assert "precision high\n" in bg.dump(other)


INSTRUCTIONS = {
    "x86-64-v4+avx512vnni": "vpdpwssd",
    "x86-64-v3+avxvnni": "vpdpwssd",
    "x86-64-v3": "vpmaddwd",
    "x86-64-v2": "pmaddwd",
    "x86-64-v4": None,
    "aarch64+dotprod": None,
}


@pytest.mark.parametrize("name", INSTRUCTIONS)
def test_each_target_takes_its_instruction_or_keeps_floats(name, monkeypatch):
    monkeypatch.undo()
    x, target = normal(1, 256, 64), parse_target(name)
    with bg.options(eager=True):
        graph = bg.compile(lambda x: bg.scaled_dot_product_attention(x, x, x) @ normal(64, 192), x).graph
    units = [unit for unit in planner.make_plan(graph, target).units.values() if unit.label == "multiply"]
    assert {unit.is_scaled for unit in units} == {INSTRUCTIONS[name] is not None}
    for unit in units if INSTRUCTIONS[name] else ():
        assert INSTRUCTIONS[name] in llvm.assembly(unit.source(target), target.using(unit.extras(target)))


@pytest.mark.slow
def test_five_hundred_steps_of_training_end_at_the_same_loss():
    text = np.frombuffer(Path(argparse.__file__).read_bytes(), np.uint8).astype(np.int64)

    def last_losses(precision):
        bg.nn.seed(0)
        model, rng = GPT(256, 64, 2, 128, 4), np.random.default_rng(0)
        step = training_step(model, bg.optim.AdamW(model.parameters(), 1e-3))
        batches = (text[rng.integers(len(text) - 65, size=(8, 1)) + np.arange(65)] for _ in range(500))
        with bg.options(matmul_precision=precision):
            return np.mean([step(batch[:, :-1].copy(), batch[:, 1:].copy()).item() for batch in batches][-50:])

    exact, rounded = map(last_losses, ("highest", "high"))
    assert exact < 2.5 and 0 < abs(rounded - exact) < 0.01 * exact
