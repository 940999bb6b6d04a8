"""`bg.linalg` against NumPy, and its derivatives against finite differences."""

import pickle

import numpy as np
import pytest

import brograph as bg
from brograph import linalg

RANDOM = np.random.default_rng(1)


def draw(*shape, dtype="float64"):
    values = RANDOM.normal(size=shape) + (1j * RANDOM.normal(size=shape) if dtype == "complex64" else 0)
    return values.astype(dtype)


def assert_close(actual, expected, dtype="float64"):
    tolerance = 1e-9 if dtype == "float64" else 2e-3
    bg.tree_map(lambda a, b: np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance), actual, expected)


def gram(xp, x):
    return x @ xp.conj(x.mT) + xp.eye(x.shape[-2], dtype=x.dtype)


def rebuilt(xp, x):
    u, s, vh = xp.linalg.svd(x, full_matrices=False)
    return (u * xp.sqrt(s)[..., None, :]) @ vh, abs(u), abs(vh)


# None depends on the signs or phases that a factorisation is free to choose.
OF_SQUARES = {
    "solve": lambda xp, x: xp.linalg.solve(x, x[0, :, :2] ** 2),
    "solve a vector": lambda xp, x: xp.linalg.solve(x, x[1, 0]),
    "inv": lambda xp, x: xp.linalg.inv(x),
    "det": lambda xp, x: xp.linalg.det(x / 2),
    "slogdet": lambda xp, x: tuple(xp.linalg.slogdet(x)),
    "cholesky": lambda xp, x: xp.linalg.cholesky(gram(xp, x)),
    "cholesky above": lambda xp, x: xp.linalg.cholesky(gram(xp, x), upper=True),
}
OF_ANY = {
    "eigh": lambda xp, x: tuple(map(abs, xp.linalg.eigh(gram(xp, x[..., :3, :])))),
    "eigvalsh": lambda xp, x: xp.linalg.eigvalsh(gram(xp, x)),
    "qr": lambda xp, x: tuple(xp.linalg.qr(x)),
    "svd": rebuilt,
    "svdvals": lambda xp, x: xp.linalg.svdvals(x),
    "pinv": lambda xp, x: xp.linalg.pinv(x),
    "power": lambda xp, x: tuple(xp.linalg.matrix_power(x[..., :3, :3], n) for n in (-2, 0, 5)),
    "diagonals": lambda xp, x: (xp.linalg.diagonal(x, offset=1), xp.linalg.trace(x, offset=-1)),
    "products": lambda xp, x: (xp.linalg.cross(x[:, :3], x[0, -3:], axis=-2), xp.linalg.outer(x[0, 0], x[1, :, 0])),
    "vector norms": lambda xp, x: tuple(
        xp.linalg.vector_norm(x, axis=(0, 2), ord=p) for p in (0, 1, 2, 3.5, -1, np.inf, -np.inf)
    ),
    "matrix norms": lambda xp, x: tuple(xp.linalg.matrix_norm(x, ord=p) for p in ("fro", "nuc", 1, -1, 2, -2, np.inf)),
}
CASES = [
    *((name, (3, rows, rows)) for name in OF_SQUARES for rows in (4, 17)),
    *((name, (2, *shape)) for name in OF_ANY for shape in ((5, 3), (3, 5))),
]


@pytest.mark.parametrize("dtype", ["float64", "complex64"])
@pytest.mark.parametrize(("name", "shape"), CASES, ids=str)
def test_values_and_derivatives(name, shape, dtype):
    fn, x, direction = (OF_SQUARES | OF_ANY)[name], draw(*shape, dtype=dtype), draw(*shape, dtype=dtype)
    exact = x.astype(np.result_type(x, np.float64))
    ahead, behind = (fn(np, exact + step * direction.astype(exact.dtype)) for step in (1e-6, -1e-6))
    with bg.options(eager=True):
        value, tangent = bg.jvp(lambda x: fn(bg, x), (x,), (direction,))
        assert_close(value, fn(np, exact), dtype)
        scale = 1e-5 if dtype == "float64" else 2e-3

        def compare(actual, high, low):
            expected = (high - low) / 2e-6
            np.testing.assert_allclose(actual, expected, atol=scale * (1 + np.abs(expected).max()))

        # Forward mode is the transpose of the gradient rules, so this checks those.
        bg.tree_map(compare, tangent, ahead, behind)


@pytest.mark.parametrize("name", OF_SQUARES)
def test_small_matrices_compile_save_and_take_any_batch(name):
    fn = bg.value_and_grad(
        lambda x: (
            sum(part.sum() for part in OF_SQUARES[name](bg, x)) if name == "slogdet" else OF_SQUARES[name](bg, x).sum()
        )
    )

    program = pickle.loads(pickle.dumps(bg.compile(fn, bg.Spec(("n", 5, 5), "float64"))))
    for count in (2, 19):
        x, before = draw(count, 5, 5), bg.stats().eager_ops
        actual = program(x)
        assert bg.stats().eager_ops == before
        with bg.options(eager=True):
            assert_close(actual, bg.realize(fn(x)))


@pytest.mark.parametrize("rows", [3, 17])
def test_a_bad_matrix_spoils_only_its_own_results(rows):
    x = np.stack([np.eye(rows)[::-1] * 2, np.zeros((rows, rows)), np.full((rows, rows), np.nan), -np.eye(rows)]).astype(
        "float32"
    )

    def is_finite(results):
        return np.isfinite(np.asarray(results)).reshape(4, -1).all(1).tolist()

    assert is_finite(linalg.inv(x)) == [True, False, False, True]
    assert is_finite(linalg.cholesky(abs(x) @ abs(x) * x[:, :1].sum(-1, keepdims=True))) == [True, False, False, False]
    assert is_finite(linalg.svdvals(x)) == [True, True, False, True]
    np.testing.assert_allclose(linalg.det(x), [np.linalg.det(x[0]), 0, np.nan, -1])
    assert [each[1].item() for each in linalg.slogdet(x)] == [0, -np.inf]


def test_gradients_where_singular_values_repeat_or_vanish():
    assert_close(bg.grad(linalg.det)(np.array([[0.0, 2], [0, 3]])), np.array([[3, 0], [-2, 0]]), "float32")
    identity = np.eye(3)
    assert_close(bg.grad(lambda x: linalg.svd(x).S.sum() + linalg.eigh(x)[0].sum())(identity), 2 * identity)
    assert_close(bg.grad(lambda x: linalg.trace(linalg.pinv(x)))(identity), -identity)
    assert bg.grad(linalg.vector_norm)(np.zeros(2)).tolist() == [0, 0]
    assert_close(bg.hessian(linalg.det)(np.eye(2)).reshape(4, 4), np.fliplr(np.diag([1, -1, -1, 1])))


def test_a_basis_is_completed_but_has_no_gradient_there():
    x = draw(2, 5, 3)
    q, r = linalg.qr(x, mode="complete")
    u, _, vh = linalg.svd(x.mT)
    assert_close([q @ r, q.mT @ q, vh @ vh.mT, u.shape], [x, *[np.eye(5)[None].repeat(2, 0)] * 2, (2, 3, 3)])
    with pytest.raises(TypeError, match="full_matrices=False"):
        bg.grad(lambda x: linalg.svd(x).U.sum())(x)


def test_factorisations_run_in_maps_and_loops():
    x = draw(3, 2, 4, 4)
    found = bg.jit(bg.vmap(lambda xs: bg.scan(lambda c, m: (c, (linalg.svdvals(m), linalg.det(m))), 0, xs)[1]))(x)
    assert_close(found, (np.linalg.svdvals(x), np.linalg.det(x)))


def test_ranks_norms_and_dtypes():
    assert linalg.matrix_rank(np.float32([[[1, 2], [2, 4]], [[1, 0], [0, 0.1]]])).tolist() == [1, 2]
    assert linalg.matrix_rank(np.diag([1, 0.1]), rtol=0.5).item() == 1
    assert linalg.vector_norm(np.float32([3e30, 4e30])).item() == pytest.approx(5e30)
    assert (
        linalg.inv(bg.eye(2, dtype="bfloat16")).dtype == bg.bfloat16
        and linalg.det(np.eye(2, dtype=int)).dtype == bg.float32
    )
    assert linalg.matrix_power(np.array([[1, 1], [1, 0]]), 50)[0, 1].item() == 12586269025
    with pytest.raises(ValueError, match=r"linalg.inv: needs square matrices, but got shape \(2, 3\)"):
        linalg.inv(draw(2, 3))
    with pytest.raises(ValueError, match="as many rows"):
        linalg.solve(draw(2, 2), draw(3))
