"""`jvp`, Jacobians and Hessians, against derivatives that are known."""

import numpy as np
import pytest

import brograph as bg

RANDOM = np.random.default_rng(1)
WRAPS = pytest.mark.parametrize("wrap", [lambda fn: fn, bg.jit], ids=["lazy", "jit"])
MODES = pytest.mark.parametrize("jacobian", [bg.jacfwd, bg.jacrev])


def assert_close(actual, expected):
    bg.tree_map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-9, atol=1e-12), actual, expected)


def test_jvp_takes_trees_and_gives_zeros_for_what_does_not_vary():
    def fn(given, scale):
        return {"y": bg.sin(given["x"]) * scale, "index": given["x"].argmax(), "fixed": bg.sqrt(scale * 0)}, "aux"

    x, t = RANDOM.normal(size=(2, 3))
    value, tangent, aux = bg.jvp(fn, ({"x": x}, np.float64(2)), ({"x": t}, None), has_aux=True)
    assert_close((value["y"], tangent), (2 * np.sin(x), {"y": 2 * np.cos(x) * t, "index": 0, "fixed": 0}))
    assert aux == "aux"


def test_the_function_may_read_its_values():
    def fn(x):
        y = x * x
        return y * 3 if y.item() > 1 else y

    assert [bg.jvp(fn, (x,), (1.0,))[1].item() for x in (2.0, 0.5)] == [12, 1]


def test_the_tangent_of_a_complex_function_is_its_derivative_times_the_direction():
    z, t = np.complex64(0.3 + 0.4j), np.complex64(1 - 2j)
    np.testing.assert_allclose(bg.jvp(lambda z: bg.exp(z * z), (z,), (t,))[1], 2 * z * np.exp(z * z) * t, rtol=1e-5)


@WRAPS
def test_jvp_goes_through_loops_and_branches(wrap):
    def root(a):
        return bg.while_loop(lambda x: abs(x * x - a) > 1e-13, lambda x: (x + a / x) / 2, np.float64(1))

    def fn(a):
        # The second carry never varies, and its root is infinitely steep.
        (x, _), ys = bg.scan(lambda c, _: ((root(c[0]) + bg.sqrt(c[1]), c[1]), c[0]), (a, np.float64(0)), length=2)
        return bg.cond(x > 1, lambda: x, lambda: ys.sum())

    slope = wrap(lambda a: bg.jvp(fn, (a,), (np.float64(1),))[1])
    assert_close([slope(np.array(16.0)), slope(np.array(0.25))], [1 / 32, 2])


@MODES
@WRAPS
def test_a_jacobian_has_a_block_for_each_result_and_argument(jacobian, wrap):
    w, x = RANDOM.normal(size=(2, 3)), RANDOM.normal(size=3)
    found, aux = wrap(jacobian(lambda p, x: ([p["w"] @ x, x.sum()], x), (0, 1), has_aux=True))({"w": w}, x)
    assert_close(found, [({"w": np.eye(2)[:, :, None] * x}, w), ({"w": np.zeros((2, 3))}, np.ones(3))])
    assert_close(aux, x)


def test_a_hessian_through_a_scan_of_a_symbolic_length():
    def product(x):
        return bg.scan(lambda total, each: (total * each, None), np.float64(1), x)[0]

    program = bg.compile(bg.hessian(product), bg.Spec(("n",), "float64"))
    for count in (1, 4):
        x = RANDOM.uniform(1, 2, count)
        assert_close(program(x), (1 - np.eye(count)) * x.prod() / np.outer(x, x))


def test_a_rule_of_ones_own_gives_the_tangent_if_it_is_linear():
    rounded = bg.custom_vjp(bg.round)
    rounded.defvjp(lambda x: (rounded(x), x), lambda x, g: (g * x,))
    assert bg.jvp(rounded, (2.5,), (2.0,))[1].item() == 5
    rounded.defvjp(lambda x: (rounded(x), x), lambda x, g: (bg.tanh(g),))
    with pytest.raises(TypeError, match="round is not linear"):
        bg.jvp(rounded, (2.5,), (2.0,))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: bg.jvp(bg.exp, 1.0, 1.0), TypeError, "must be tuples"),
        (lambda: bg.jvp(bg.exp, (1.0,), (bg.ones(2),)), ValueError, r"the tangent at '0' must be float32\[\]"),
        (lambda: bg.jvp(bg.exp, (1,), (1,)), TypeError, "only with respect to floats"),
        (lambda: bg.jacrev(bg.argmax)(bg.ones(2)), TypeError, "results must be real floats"),
        (lambda: bg.jacfwd(bg.abs)(1j), TypeError, "arguments must be real floats"),
    ],
)
def test_refusals(call, error, words):
    with pytest.raises(error, match=words):
        call()
