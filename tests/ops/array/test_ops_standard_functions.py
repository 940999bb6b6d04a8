"""The rarer elementwise functions of the Array API standard, against NumPy in a wider type."""

import numpy as np
import pytest
from op_harness import ALL, FLOATS, check, draw

import brograph as bg

UNARY = ["sinh", "cosh", "asinh", "acosh", "atanh", "asin", "acos", "atan", "log2", "log10", "reciprocal"]
SPECIAL = [0.0, -0.0, 0.5, -0.5, 1.0, -1.0, 2.0, -2.0, np.inf, -np.inf, np.nan]


def spread(dtype, seed=0):
    """Floats of every magnitude, with more where formulas change, cancel or overflow."""
    generator, limits = np.random.default_rng(seed), np.finfo(dtype)
    patterns = generator.integers(0, np.array(limits.max).view(f"u{limits.bits // 8}"), 20_000)
    near = np.geomspace(limits.eps / 2, 1, 2000)
    parts = [patterns.astype(f"u{limits.bits // 8}").view(dtype), 1 - near, 1 + near, generator.uniform(0, 4, 20_000)]
    parts += [np.linspace(0, np.log(limits.max) + 1, 5000), [limits.max, limits.smallest_subnormal]]
    sizes = np.concatenate(parts).astype(dtype)
    return generator.permutation(np.concatenate([sizes, -sizes, np.array(SPECIAL, dtype)]))


def assert_within_ulps(name, operands, ulps):
    before = bg.stats().eager_ops
    actual = getattr(bg, name)(*operands).numpy()
    assert bg.stats().eager_ops == before
    with np.errstate(all="ignore"):
        wide = np.float64 if actual.dtype == np.float32 else np.longdouble
        exact = getattr(np, name)(*(each.astype(wide) for each in operands))
        nearest = exact.astype(actual.dtype)
        unit = np.spacing(np.minimum(abs(nearest), np.finfo(actual.dtype).max / 1.5))
    finite, zero = np.isfinite(nearest), exact == 0
    np.testing.assert_array_equal(actual[~finite], nearest[~finite])
    np.testing.assert_array_equal(np.signbit(actual[zero]), np.signbit(nearest[zero]))
    assert (abs(actual[finite] - exact[finite]) / unit[finite]).max() <= ulps


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", UNARY)
def test_accuracy(name, dtype):
    assert_within_ulps(name, [spread(dtype)], 4)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", ["hypot", "logaddexp"])
def test_accuracy_of_pairs(name, dtype):
    if (name, dtype) == ("logaddexp", "float64") and np.finfo(np.longdouble).nmant == 52:
        pytest.skip("needs a long double, without which NumPy's own result is as far off")
    x, y = spread(dtype), spread(dtype, seed=1)
    grid = [each.ravel() for each in np.meshgrid(*[np.array(SPECIAL, dtype)] * 2)]
    x, y = np.concatenate([x, x, x, grid[0]]), np.concatenate([y, x, x * 0.7, grid[1]])
    # Where the exponentials add up to about 1, the logarithm magnifies any rounding without limit.
    conditioned = ~((np.maximum(x, y) > -2) & (np.maximum(x, y) < 0)) | (name == "hypot")
    assert_within_ulps(name, [x[conditioned], y[conditioned]], 4)


def test_logaddexp_that_cancels_has_a_small_absolute_error(eager):
    x, y = draw((999,), low=-2, high=0), draw((999,), low=-4, high=0, seed=1)
    np.testing.assert_allclose(bg.logaddexp(x, y).numpy(), np.logaddexp(x, y, dtype=float), rtol=0, atol=2**-22)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_logarithms_of_powers_are_exact(dtype):
    limits = np.finfo(dtype)
    twos, tens = np.arange(limits.minexp - limits.nmant, limits.maxexp), np.arange(23)
    np.testing.assert_array_equal(bg.log2(np.ldexp(1.0, twos).astype(dtype)).numpy(), twos)
    np.testing.assert_array_equal(bg.log10((10.0**tens).astype(dtype)).numpy(), tens)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "int32"])
@pytest.mark.parametrize("name", [*UNARY, "hypot", "logaddexp", "copysign"])
def test_other_dtypes(eager, name, dtype):
    reference = getattr(np, name)
    operands = [draw((3, 19), dtype), draw((19,), dtype)][: reference.nin]
    result = dtype if dtype in FLOATS else "float32"
    check(getattr(bg, name), lambda *xs: reference(*(x.astype(float) for x in xs)), *operands, dtype=result)


@pytest.mark.parametrize("dtype", ALL[1:])
def test_sign_real_and_conj_keep_the_dtype(eager, dtype):
    x = np.array(SPECIAL, dtype) if dtype in FLOATS else draw((19,), dtype)
    for name in ("sign", "real", "conj"):
        check(getattr(bg, name), getattr(np, name), x)


@pytest.mark.parametrize("dtype", FLOATS)
def test_functions_of_bits(dtype):
    limits = bg.finfo(dtype)
    values = np.array([*SPECIAL, limits.max, limits.min, -limits.smallest_normal * limits.eps], dtype)
    x, y = (each.ravel() for each in np.meshgrid(values, values))
    results = bg.realize(bg.nextafter(x, y), bg.copysign(x, y), bg.signbit(x))
    with np.errstate(all="ignore"):
        # Between equal operands the standard gives the second, which matters for zeros.
        expected = np.where(x == y, y, np.nextafter(x, y)), np.copysign(x, y), np.signbit(x)
    for result, wanted in zip(results, expected, strict=True):
        assert result.dtype == wanted.dtype
        actual, wanted = result.numpy().astype(float), wanted.astype(float)
        np.testing.assert_array_equal(actual, wanted)
        np.testing.assert_array_equal(np.signbit(actual[wanted == 0]), np.signbit(wanted[wanted == 0]))


def test_scalar_operands(eager):
    assert bg.nextafter(bg.ones((), dtype="float16"), 2).item() == 1 + 2**-10
    assert bg.copysign(2, bg.asarray([-0.0, 3.0])).tolist() == [-2, 2]
    assert bg.hypot(bg.asarray(5), 12).item() == 13
