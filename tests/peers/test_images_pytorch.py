"""Convolution and the spatial ops with random options, and their gradients, against PyTorch in float64."""

import random

import numpy as np
import pytest

import brograph as bg

pytestmark = pytest.mark.peers


def several(choose, count, low, high):
    return tuple(choose.randint(low, high) for _ in range(count))


def convolution(choose):
    rank, groups = choose.randint(1, 3), choose.choice([1, 2, 5])
    inputs, outputs = choose.choice([(1, 1), (1, 2), (4, 4), (3, 7)])
    shapes = [
        (2, inputs * groups, *several(choose, rank, 7, 11)),
        (outputs * groups, inputs, *several(choose, rank, 1, 4)),
    ]
    ranges = {"stride": (1, 3), "padding": (0, 4), "dilation": (1, 2)}
    options = {name: several(choose, rank, *bounds) for name, bounds in ranges.items()}
    return f"conv{rank}d", [*shapes, (outputs * groups,)], options | {"groups": groups}


def transposed(choose):
    rank, groups = choose.randint(1, 2), choose.choice([1, 3])
    inputs, outputs = choose.choice([(1, 1), (2, 2), (3, 5)])
    shapes = [
        (2, inputs * groups, *several(choose, rank, 5, 7)),
        (inputs * groups, outputs, *several(choose, rank, 1, 9)),
    ]
    ranges = {"stride": (1, 6), "padding": (0, 2), "dilation": (1, 4)}
    options = {name: several(choose, rank, *bounds) for name, bounds in ranges.items()}
    options["output_padding"] = tuple(choose.randrange(stride) for stride in options["stride"])
    return f"conv_transpose{rank}d", [*shapes, (outputs * groups,)], options | {"groups": groups}


def image(choose):
    return [(2, 3, *several(choose, 2, 9, 14))]


def pool(choose):
    sizes = several(choose, 2, 1, 5)
    options = {"kernel_size": sizes, "stride": several(choose, 2, 1, 4), "ceil_mode": choose.random() < 0.5}
    options["padding"] = tuple(choose.randint(0, size // 2) for size in sizes)
    if choose.random() < 0.5:
        return "max_pool2d", image(choose), options | {"dilation": several(choose, 2, 1, 2)}
    return "avg_pool2d", image(choose), options | {"count_include_pad": choose.random() < 0.5}


def adaptive_pool(choose):
    return "adaptive_avg_pool2d", image(choose), {"output_size": several(choose, 2, 1, 16)}


def resampling(choose):
    mode = choose.choice(["nearest", "nearest-exact", "bilinear", "bicubic"])
    options = choose.choice([{"size": several(choose, 2, 1, 30)}, {"scale_factor": choose.choice([0.5, 0.7, 1.5, 2])}])
    corners = {} if mode.startswith("nearest") else {"align_corners": choose.random() < 0.5}
    return "interpolate", image(choose), options | corners | {"mode": mode}


def padding(choose):
    mode = choose.choice(["constant", "reflect", "replicate", "circular"])
    return "pad", image(choose), {"pad": several(choose, 4, -3 if mode == "constant" else 0, 6), "mode": mode}


def patches(choose):
    ranges = {"kernel_size": (1, 4), "stride": (1, 4), "padding": (0, 2), "dilation": (1, 2)}
    return "unfold", image(choose), {name: several(choose, 2, *bounds) for name, bounds in ranges.items()}


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.parametrize("case", [convolution, transposed, pool, adaptive_pool, resampling, padding, patches])
def test_values_and_gradients_agree_with_pytorch(case, seed):
    import torch

    name, shapes, options = case(random.Random(seed))
    generator = np.random.default_rng(seed)
    operands = [generator.standard_normal(shape) for shape in shapes]
    leaves = [torch.tensor(operand, requires_grad=True) for operand in operands]
    expected = getattr(torch.nn.functional, name)(*leaves, **options)
    cotangent = generator.standard_normal(expected.shape)
    gradients = torch.autograd.grad(expected, leaves, torch.tensor(cotangent))

    # Compiling takes far longer than checking, and both modes share the compositions.
    with bg.options(eager=seed >= 8):
        result, pullback = bg.vjp(lambda *xs: getattr(bg, name)(*xs, **options), *map(bg.asarray, operands))
        for ours, theirs in zip((result, *pullback(bg.asarray(cotangent))), (expected, *gradients), strict=True):
            assert ours.shape == theirs.shape
            np.testing.assert_allclose(ours.numpy(), theirs.detach().numpy(), rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
def test_the_layer_takes_pytorchs_weights(mode):
    import torch

    options = {"padding": "same", "dilation": (1, 2), "groups": 2, "padding_mode": mode}
    theirs, ours = torch.nn.Conv2d(4, 6, (3, 4), **options), bg.nn.Conv2d(4, 6, (3, 4), **options)
    ours.load_state_dict({key: value.numpy() for key, value in theirs.state_dict().items()})
    x = np.random.default_rng(0).standard_normal((2, 4, 7, 9), np.float32)
    np.testing.assert_allclose(ours(x).numpy(), theirs(torch.tensor(x)).detach().numpy(), rtol=1e-5, atol=1e-5)
