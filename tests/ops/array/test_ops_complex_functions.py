"""Elementary functions, products and further transforms of complex numbers, against NumPy in `complex128`."""

import itertools

import numpy as np
import pytest

import brograph as bg
from brograph.ir.primitives.complex_functions import NAMES

RANDOM = np.random.default_rng(1)
UNARY = [name for name in NAMES if name != "pow"]
PARTS = [0.0, -0.0, 1, -1, 0.5, -2, 1e-20, 30, -1e20, np.inf, -np.inf, np.nan]


def draw(*shape):
    return (RANDOM.normal(size=shape) + 1j * RANDOM.normal(size=shape)).astype(np.complex64)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", [*UNARY, "sign", "reciprocal", "round"])
def test_values_on_both_sides_of_the_cuts(name):
    z = np.concatenate([draw(50), np.complex64([complex(*each) for each in itertools.product(PARTS[:-3], repeat=2)])])
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(z.astype(np.complex128)).astype(np.complex64)
    # NumPy's own log1p loses a small real part.
    kept = np.isfinite(expected) & ((abs(z) > 1e-9) | (name != "log1p"))
    np.testing.assert_allclose(getattr(bg, name)(z).numpy()[kept], expected[kept], rtol=3e-7, atol=1e-37)


@pytest.mark.parametrize("name", ["exp", "log", "sqrt", "sinh", "cosh", "asinh", "acos", "atanh"])
def test_infinities_and_nan_are_c99s(name):
    z = np.complex64([complex(*each) for each in itertools.product(PARTS, repeat=2) if not np.isfinite(each).all()])
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(z)
    # The standard leaves some signs open.
    assert_close(abs(getattr(bg, name)(z).numpy().view(np.float32)), abs(expected.view(np.float32)))


@pytest.mark.parametrize("name", NAMES)
def test_derivatives(name):
    count = 1 + (name == "pow")
    zs, directions = draw(count, 9), draw(count, 9)
    zs[0, 0] = 1.5 if name == "acosh" else 0.5
    ahead, behind = (getattr(np, name)(*(zs + step * directions.astype(np.complex128))) for step in (1e-6, -1e-6))
    with bg.options(eager=True):
        tangent = bg.jvp(getattr(bg, name), tuple(zs), tuple(directions))[1].numpy()
    np.testing.assert_allclose(tangent, (ahead - behind) / 2e-6, rtol=1e-4)


def test_powers_and_questions():
    z = np.complex64([0, 0, 2j, complex(np.inf, np.nan)])
    assert_close(bg.pow(z[:3], np.complex64([0, 2.5, 1 + 1j])), [1, 0, (2j) ** (1 + 1j)])
    assert [op(z)[2:].tolist() for op in (bg.isnan, bg.isinf, bg.isfinite)] == [[False, True]] * 2 + [[True, False]]


@pytest.mark.parametrize(
    "fn",
    [
        lambda xp, z: xp.prod(z, axis=(0, 2), keepdims=True),
        lambda xp, z: xp.cumulative_prod(z, axis=1, include_initial=True),
        lambda xp, z: xp.cumulative_sum(z, axis=-1),
        lambda xp, z: xp.diff(z, n=2),
        lambda xp, z: z @ z[0].mT + xp.real(z) @ z[1].mT,
        lambda xp, z: xp.vecdot(z, z[0]),
        lambda xp, z: xp.einsum("bij,bkj->ik", z, z),
        lambda xp, z: xp.unique_inverse(xp.round(z)).inverse_indices * 0 + xp.unique_values(xp.round(z)).sum(),
        lambda xp, z: xp.linspace(z[0, 0, 0], 1j, 4),
        lambda xp, z: xp.fft.fftn(z, s=(5, -1), axes=(2, 0), norm="ortho"),
        lambda xp, z: xp.fft.ifftn(z),
        lambda xp, z: xp.fft.rfftn(xp.real(z), axes=(2, 1)),
        lambda xp, z: xp.fft.irfftn(z, s=(2, 7), axes=(0, 2)),
        lambda xp, z: xp.fft.hfft(z, n=5, axis=1, norm="forward"),
        lambda xp, z: xp.fft.ihfft(xp.real(z)),
        lambda xp, z: xp.fft.fftshift(z) + xp.fft.ifftshift(z, axes=1),
        lambda xp, z: xp.concat([xp.fft.fftfreq(5, d=0.1), xp.fft.fftfreq(4), xp.fft.rfftfreq(7, d=2)]),
    ],
)
def test_along_axes(fn):
    z = draw(2, 3, 4)
    assert_close(bg.jit(lambda z: fn(bg, z))(z), fn(np, z.astype(np.complex128)))


def test_integers_multiply_exactly():
    left, right = RANDOM.integers(-(2**30), 2**30, (2, 3, 4)), RANDOM.integers(-(2**30), 2**30, (4, 5), np.int32)
    np.testing.assert_array_equal(bg.matmul(left, right), left @ right, strict=True)
