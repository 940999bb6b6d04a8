"""`complex64`: its arithmetic, its gradients, and its way through the rest of the library."""

import inspect
import operator

import numpy as np
import pytest
from complex_harness import assert_gradients, assert_near, draw_complex
from op_harness import draw

import brograph as bg
from brograph.ops.support.operands import TAKES_COMPLEX, TensorLike

Z, W, X = draw_complex((3, 19)), draw_complex((19,), seed=1), draw((3, 19), seed=2)
ORDER = np.array([2, 0, 2, 1])
# Each takes NumPy or brograph, and then Z, W and X.
FORMULAS = {
    "sums": lambda xp, z, w, x: -(z + w) - (x - z) + 2 - 1j + np.complex128(2j),
    "products": lambda xp, z, w, x: z * w * x * 0.5j + xp.square(z) + x * w,
    "quotients": lambda xp, z, w, x: z / w + x / w + z / (x * x + 1) + 1 / w,
    "parts": lambda xp, z, w, x: xp.real(z) * xp.imag(xp.conj(w)) + xp.real(x) * xp.conj(x),
    "magnitude_and_angle": lambda xp, z, w, x: abs(z) + xp.angle(w) * xp.angle(x),
    "reductions": lambda xp, z, w, x: xp.sum(z, axis=0) * xp.mean(w),
    "views": lambda xp, z, w, x: xp.concat([z.T[::-2], xp.reshape(w[1:], (6, 3)), x[:, :3]]),
    "gathers": lambda xp, z, w, x: xp.where(X[0] > 0, z[ORDER], xp.roll(w, 3)),
    "many_pieces": lambda xp, z, w, x: xp.stack([w, z[0], xp.zeros_like(w), x[1], xp.full_like(w, 2 - 1j), w]),
    "conversions": lambda xp, z, w, x: xp.tril(x.astype("complex64") * xp.ones((3, 19), dtype="complex64") + z),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_values_are_numpys(name):
    result = FORMULAS[name](bg, *map(bg.asarray, (Z, W, X)))
    assert_near(result, FORMULAS[name](np, Z, W, X))


@pytest.mark.parametrize("name", [name for name in FORMULAS if name != "conversions"])
def test_gradients_match_finite_differences(name, eager):
    assert_gradients(lambda *xs: FORMULAS[name](bg, *xs), lambda *xs: FORMULAS[name](np, *xs), Z, W, X)


def test_complex_and_polar_broadcast_real_tensors():
    a, b = draw((3, 1), "float64"), draw((19,))
    for op, formula in ((bg.complex, lambda a, b: a + 1j * b), (bg.polar, lambda a, b: a * np.exp(1j * b))):
        assert_near(op(a, b), formula(a, b))
        assert_gradients(op, formula, a, b)
    assert bg.complex(1, np.arange(2)).tolist() == [1, 1 + 1j]


def test_parts_keep_their_bits():
    special = np.array([np.nan, np.inf, -np.inf, -0.0, 1e-45], np.float32)
    z = bg.complex(special, special[::-1]).realize()
    assert bg.real(z).numpy().tobytes() == special.tobytes()
    assert bg.imag(z).numpy().tobytes() == special[::-1].tobytes()


def test_magnitudes_and_quotients_neither_overflow_nor_underflow():
    z = np.array([3e30 + 4e30j, 3e-30 - 4e-30j], np.complex64)
    np.testing.assert_allclose(bg.abs(z), [5e30, 5e-30], rtol=1e-6)
    np.testing.assert_allclose(bg.divide(z, z.conj()), [-0.28 + 0.96j, -0.28 - 0.96j], rtol=1e-6)


@pytest.mark.parametrize("op", [bg.abs, bg.angle])
def test_at_zero_the_value_and_the_gradient_are_zero(op):
    value, gradient = bg.value_and_grad(lambda z: op(z).sum())(np.array([0j, complex(-0.0, 0)], np.complex64))
    assert (value.item(), gradient.tolist()) == (0, [0, 0])


def test_equality_and_truth_look_at_both_parts():
    z = bg.asarray([0j, 1j, 1, complex(0, np.nan)])
    assert ((z == 1j).tolist(), (z != 1).tolist()) == ([False, True, False, False], [True, True, False, True])
    assert z.astype("bool").tolist() == [False, True, True, True]


def test_complex_is_the_highest_kind():
    assert {bg.result_type(bg.complex64, other) for other in ("bool", "int64", "float64", 1.5)} == {bg.complex64}
    assert bg.result_type("float16", 1j) == (bg.ones(2, dtype="int8") * 1j).dtype == bg.complex64
    assert bg.isdtype(bg.complex64, "complex floating")
    assert bg.finfo(bg.complex64) == bg.finfo(bg.float32)


def test_numpy_in_and_out():
    assert bg.asarray(Z.astype(np.complex128), dtype="complex64").tolist() == Z.tolist()
    assert np.from_dlpack(bg.asarray(Z.astype(">c8"))).tolist() == Z.tolist()
    assert complex(bg.asarray(1 - 2j)) == 1 - 2j
    assert repr(bg.asarray([1, 2j])) == "Tensor([1.+0.j, 0.+2.j], dtype=complex64)"


def test_states_and_symbolic_lengths_survive_an_artifact(tmp_path):
    total = bg.State(bg.zeros(19, dtype="complex64"))

    def step(z):
        total.value = total.value + z.sum(axis=0) * 1j
        return z * total.value + z.shape[0]

    bg.compile(step, bg.Spec(("rows", 19), "complex64")).save(tmp_path / "step.bgx")
    program, expected = bg.load(tmp_path / "step.bgx"), 0
    for rows in (3, 0, 1):
        expected = expected + Z[:rows].sum(0) * 1j
        assert_near(program(Z[:rows]), Z[:rows] * expected + rows)
    assert "complex64[rows, 19]" in bg.dump(program)


def test_jit_takes_complex_scalars():
    scaled = bg.jit(operator.mul)
    for factor in (2j, 1 - 1j):
        assert_near(scaled(Z, factor), Z * factor)


def test_a_scan_of_complex_values_has_a_gradient():
    def ours(z, w):
        return bg.scan(lambda state, row: (state * w + row, None), w, z)[0]

    assert_gradients(ours, lambda z, w: ((w * w + z[0]) * w + z[1]) * w + z[2], Z, W)


def test_a_custom_gradient_takes_complex_values():
    doubled = bg.custom_vjp(lambda z: z * 2)
    doubled.defvjp(lambda z: (z * 2, None), lambda _, g: (g * 1j,))
    assert_near(bg.vjp(doubled, Z)[1](Z)[0], Z * 1j)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bg.imag(X), "imag: x must be a complex tensor"),
        (lambda: bg.complex(Z, X), "complex: does not take complex64"),
        (lambda: bg.polar(X, 1j), "polar: does not take complex64"),
        (lambda: bg.asarray(Z) < 1, "less: does not take complex64"),
        (lambda: bg.astype(Z, "float32"), "does not convert to float32"),
        (lambda: bg.asarray(Z, dtype="float32"), "do not convert to float32"),
        (lambda: bg.pad(X, (1, 1), value=1j), "does not convert to float32"),
        (lambda: bg.asarray(Z.astype(np.complex128)), "unsupported dtype"),
        (lambda: bg.grad(lambda z: z.sum())(Z), "must return a float scalar"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(TypeError, match=message):
        call()


def test_every_other_op_refuses_complex_by_name():
    z, tried = bg.asarray(Z), 0
    for name in set(bg.__all__) - TAKES_COMPLEX - {"from_dlpack", "einsum", "result_type"}:
        op = getattr(bg, name)
        if not inspect.isfunction(op) or not inspect.unwrap(op).__globals__["__name__"].startswith("brograph.ops"):
            continue
        needed = [each for each in inspect.signature(op).parameters.values() if each.default is each.empty]
        if needed and all(each.annotation is TensorLike for each in needed):
            named = {each.name: z for each in needed if each.kind is each.KEYWORD_ONLY}
            with pytest.raises(TypeError, match=f"{name}: .*complex64"):
                op(*[z for each in needed if each.name not in named], **named)
            tried += 1
    assert tried > 80
