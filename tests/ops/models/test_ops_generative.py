"""The ops of diffusion models and of StyleGAN."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from op_harness import FLOATS, assert_matches, check, draw

import brograph as bg


@pytest.mark.parametrize("width", [1, 2, 7, 38])
def test_timestep_embedding(width):
    for t in (draw((2, 3), "int32", 0, 1000), draw((), high=1000), draw((0,))):
        angles = t[..., None] * 500.0 ** (-np.arange(width // 2) / max(width // 2, 1))
        expected = np.concatenate([np.cos(angles), np.sin(angles), np.zeros((*t.shape, width % 2))], -1)
        with bg.options(eager=t.ndim < 2):
            assert_matches(bg.timestep_embedding(t, width, max_period=500), expected, "float32")


def column(*values):
    return np.float32(values)[:, None]


def ddim(x, eps, noise, alpha, following):
    denoised = np.where(alpha == 0, 0, (x - np.sqrt(1 - alpha) * eps) / np.sqrt(alpha))
    return np.sqrt(following) * denoised + np.sqrt(np.maximum(0.75 - following, 0)) * eps + 0.5 * noise


def dpmpp(x, eps, previous, before, sigma, following):
    denoised, ratio = x - sigma * eps, following / sigma
    k = np.where((before == sigma) | (following == 0), 0, np.log(sigma / following) / (2 * np.log(before / sigma)))
    return ratio * x + (1 - ratio) * (denoised + k * (denoised - previous)), denoised


STEPS = {
    "ddim": (
        lambda x, eps, noise, *alphas: bg.ddim_step(x, eps, *alphas, sigma=0.5, noise=noise),
        ddim,
        [column(0, 0.25, 1), column(0.5, 0.875, 1)],
    ),
    "euler": (
        lambda x, eps, _, sigma: bg.euler_step(x, eps, sigma, 0.1),
        lambda x, eps, _, sigma: x + (0.1 - sigma) * eps,
        [column(1, 2, 3)],
    ),
    "dpmpp": (
        lambda x, eps, old, before, *sigmas: bg.dpmpp_2m_step(x, eps, *sigmas, denoised_prev=old, sigma_prev=before),
        dpmpp,
        [column(3, 2, 3), column(2, 2, 2), column(1, 1, 0)],
    ),
}


@pytest.mark.parametrize(("step", "reference", "schedule"), STEPS.values(), ids=STEPS)
def test_sampler_steps(step, reference, schedule):
    for dtype in FLOATS:
        with bg.options(eager=dtype != "float32"):
            check(step, reference, *(draw((3, 19), dtype, seed=seed) for seed in range(3)), *schedule)

    def total(*operands):
        result = step(*operands)
        return (result[0] if isinstance(result, tuple) else result).sum()

    with bg.options(eager=True):
        operands = [draw((3, 19))] * 3 + schedule
        gradients = [each.numpy() for each in bg.grad(total, tuple(range(len(operands))))(*operands)]
    assert all(np.isfinite(each).all() for each in gradients[:3])
    assert not np.any(gradients[3:])


def conv(x, weight, padding=0):
    padded = np.pad(x, [(0, 0), (0, 0), (padding, padding), (padding, padding)])
    return np.einsum("nchwab,ocab->nohw", sliding_window_view(padded, weight.shape[2:], (2, 3)), weight.astype(float))


@pytest.mark.parametrize("outputs", [4, 6])
def test_resblock(outputs, eager):
    shapes = {"norm1_weight": (4,), "norm1_bias": (4,), "conv1_weight": (outputs, 4, 3, 3)}
    shapes |= {"norm2_weight": (outputs,), "norm2_bias": (outputs,), "conv2_weight": (outputs, outputs, 3, 3)}
    shapes |= {"conv2_bias": (outputs,)} | ({} if outputs == 4 else {"skip_weight": (6, 4, 1, 1)})
    given = {name: draw(shape, seed=seed) / 4 for seed, (name, shape) in enumerate(shapes.items())}

    def layer(x, number):
        groups = x.reshape(len(x), 2, -1).astype(float)
        x = ((groups - groups.mean(2, keepdims=True)) / np.sqrt(groups.var(2, keepdims=True) + 1e-5)).reshape(x.shape)
        x = x * given[f"norm{number}_weight"][:, None, None] + given[f"norm{number}_bias"][:, None, None]
        return conv(x / (1 + np.exp(-x)), given[f"conv{number}_weight"], 1)

    specs = bg.Spec(("batch", 4, "height", 5), "float32"), bg.Spec(("batch", outputs), "float32")
    program = bg.compile(lambda x, emb: bg.resblock(x, emb, num_groups=2, **given), *specs)
    x, emb = draw((2, 4, 3, 5)), draw((2, outputs))
    h = layer(layer(x, 1) + emb[..., None, None], 2) + given["conv2_bias"][:, None, None]
    assert_matches(program(x, emb), h + (x if outputs == 4 else conv(x, given["skip_weight"])), "float32")


def test_bias_act_and_its_gradient_on_the_edges():
    check(
        lambda x, bias: bg.bias_act(x, bias, axis=-2, activation="leaky_relu", clamp=2),
        lambda x, bias: np.clip(np.maximum(x + bias[:, None], 0.2 * (x + bias[:, None])) * 2**0.5, -2, 2),
        draw((2, 3, 19), "float16"),
        draw((3,)),
    )
    gradient = bg.grad(lambda x: bg.bias_act(x, activation="leaky_relu", negative_slope=0.5, gain=2, clamp=2).sum())
    assert_matches(gradient(np.float32([-3, -2, 0, 1, 1.5])), [0, 1, 1, 2, 0], "float32")


def upfirdn(x, kernel, up=(1, 1), down=(1, 1), padding=(0, 0, 0, 0), flip_filter=False, gain=1.0):
    kernel = np.outer(kernel, kernel) if kernel.ndim == 1 else kernel
    (left, right, top, bottom), (*leading, height, width), margin = padding, x.shape, 20
    plane = np.zeros((*leading, height * up[0] + 2 * margin, width * up[1] + 2 * margin))
    plane[..., margin : -margin : up[0], margin : -margin : up[1]] = x
    plane = plane[..., margin - top : bottom - margin, margin - left : right - margin]
    windows = sliding_window_view(plane, kernel.shape, (-2, -1))[..., :: down[0], :: down[1], :, :]
    return gain * (windows * (kernel if flip_filter else kernel[::-1, ::-1])).sum((-2, -1))


FILTERINGS = [
    {},
    {"up": (2, 3), "padding": (2, 1, 0, 3), "gain": 4.0},
    {"down": (3, 2), "padding": (1, 1, 1, 1), "flip_filter": True},
    {"up": (2, 2), "down": (1, 3), "padding": (-2, 1, 2, -3)},
    {"padding": (-9, 8, 0, 0)},
]


@pytest.mark.parametrize("options", FILTERINGS, ids=" ".join)
def test_upfirdn2d(options, eager):
    for kernel in (draw((2, 3)) / 4, draw((4,)) / 4):
        for x in (draw((5, 7)), draw((2, 3, 5, 7), "float16"), draw((2, 0, 5, 7))):
            assert_matches(bg.upfirdn2d(x, kernel, **options), upfirdn(x, kernel, **options), x.dtype.name)


def test_upfirdn2d_compiles_for_any_size():
    kernel, options = draw((4,)) / 4, FILTERINGS[3]
    program = bg.compile(lambda x: bg.upfirdn2d(x, kernel, **options), bg.Spec(("n", 3, "h", "w"), "float32"))
    for x in (draw((2, 3, 5, 7)), draw((1, 3, 3, 19))):
        assert_matches(program(x), upfirdn(x, kernel, **options), "float32")


@pytest.mark.parametrize("demodulate", [False, True])
def test_modulated_conv2d(demodulate):
    x, weight, styles = draw((2, 3, 5, 7)), draw((5, 3, 3, 2)) / 4, draw((2, 3)) / 4
    scaled = weight.astype(float) * styles[:, None, :, None, None]
    if demodulate:
        scaled /= np.sqrt((scaled**2).sum((2, 3, 4), keepdims=True) + 0.01)
    expected = np.concatenate([conv(x[n : n + 1], scaled[n], 1) for n in range(2)])
    specs = [bg.Spec(shape, "float32") for shape in [("n", "c", "h", 7), (5, 3, 3, 2), ("n", "c")]]
    program = bg.compile(lambda *each: bg.modulated_conv2d(*each, padding=1, demodulate=demodulate, eps=0.01), *specs)
    assert_matches(program(x, weight, styles), expected, "float32")
