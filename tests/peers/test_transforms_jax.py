"""Seeded stacks of transforms against JAX's."""

import functools
import random
import types

import numpy as np
import pytest

import brograph as bg

pytestmark = pytest.mark.peers

W = np.random.default_rng(0).normal(size=(4, 4))
OURS = types.SimpleNamespace(
    xp=bg, t=bg, control=bg, extra=bg, gelu=bg.gelu, conv=lambda x, w: bg.conv1d(x, w, padding=1)
)


@pytest.fixture(scope="module")
def theirs():
    import jax

    with jax.enable_x64():
        yield types.SimpleNamespace(
            xp=jax.numpy,
            t=jax,
            control=jax.lax,
            extra=jax.nn,
            gelu=functools.partial(jax.nn.gelu, approximate=False),
            conv=lambda x, w: jax.lax.conv(x, w, (1,), "SAME"),
        )


def halving(m, x):
    """Its number of steps depends on the data, so it has only forward derivatives."""
    return m.control.while_loop(lambda y: abs(y).sum() > 1, lambda y: m.xp.sin(y) / 2, x)


# Each takes a matrix of 3 x 4.
FUNCTIONS = [
    lambda m, x: m.gelu(x @ W) * x.mean(axis=0),
    lambda m, x: m.extra.softmax(x @ x.T, axis=-1) @ x,
    lambda m, x: m.extra.logsumexp(x * x[::-1], axis=0),
    lambda m, x: m.xp.sort(x, axis=1)[:, 1:] ** 3 + x.max(),
    lambda m, x: x.at[x[0].argmax() % 3].add(m.xp.exp(x[1])).at[:, ::2].multiply(x[:, 1::2]),
    lambda m, x: m.xp.cumulative_prod(m.xp.tanh(x), axis=1),
    lambda m, x: m.conv(x[None], m.xp.stack([x[:, :3], x[:, 1:] ** 2]))[0],
    lambda m, x: m.control.scan(lambda h, row: (m.xp.tanh(h @ W + row), h * row), x[0], x, reverse=True)[1],
    lambda m, x: m.control.cond(x[0, 0] > x[1, 1], lambda: m.xp.cos(x @ W), lambda: x**2),
    lambda m, x: m.xp.linalg.solve(x[:, :3] + 3 * np.eye(3), x[:, 3]) * m.xp.linalg.det(x[:, 1:]),
    lambda m, x: m.xp.linalg.cholesky(x @ x.T + np.eye(3)) * m.xp.linalg.svdvals(x),
    lambda m, x: m.xp.linalg.eigvalsh(x @ x.T) + m.xp.linalg.slogdet(x[:, :3])[1],
    halving,
]


def shifted(m, x, axis=0):
    return m.xp.stack([x, m.xp.flip(x) * 0.7], axis=axis)


# Each makes a function of such a matrix from another.
FORWARD = {
    "vmap": lambda m, f: lambda x: m.t.vmap(f)(shifted(m, x)),
    "vmap along": lambda m, f: lambda x: m.t.vmap(f, 1, -1)(shifted(m, x, 1)),
    "vmap a share": lambda m, f: lambda x: m.t.vmap(lambda s, y: f(y) * s, (0, None))(x[0, :2], x),
    "jvp": lambda m, f: lambda x: m.t.jvp(f, (x,), (m.xp.cos(x),))[1],
    "jacfwd": lambda m, f: lambda x: m.t.jacfwd(lambda row: f(x + row))(x[0] / 4),
    "checkpoint": lambda m, f: m.t.checkpoint(f),
    "jit": lambda m, f: m.t.jit(f),
    "scan": lambda m, f: lambda x: m.control.scan(lambda y, _: (y * 0.8, f(y)), x, length=2)[1],
    "cond": lambda m, f: lambda x: m.control.cond(x[0, 1] > x[2, 2], f, lambda y: f(y / 2), x),
}
BACKWARD = {
    "grad": lambda m, f: m.t.grad(lambda x: m.xp.sin(f(x)).sum()),
    "jacrev": lambda m, f: m.t.jacrev(lambda x: f(x).reshape(-1)[-2:]),
    "hessian": lambda m, f: lambda x: m.t.hessian(lambda row: f(x + row).sum())(x[0] / 4),
}


@pytest.mark.parametrize("seed", range(78))
def test_a_stack_of_transforms(seed, theirs):
    function = FUNCTIONS[seed % len(FUNCTIONS)]
    transforms = FORWARD if function is halving else FORWARD | BACKWARD
    names = random.Random(seed).sample(list(transforms), 2 + seed % 2)
    x = np.random.default_rng(seed).normal(size=(3, 4))

    def built(m):
        return functools.reduce(lambda f, name: transforms[name](m, f), names, functools.partial(function, m))

    expected = np.asarray(theirs.t.jit(built(theirs))(x))
    actual = [built(OURS), bg.jit(built(OURS)), bg.compile(built(OURS), x)][seed % 3](bg.asarray(x))
    np.testing.assert_allclose(actual, expected, rtol=1e-7, atol=1e-9, err_msg=str(names), strict=True)
