"""Compiled gradients, against PyTorch's in float64."""

import numpy as np
import pytest
from test_ops_pytorch import CASES, normal

import brograph as bg

pytestmark = pytest.mark.peers


def is_float(value):
    return isinstance(value, np.ndarray) and value.dtype == np.float32


def as_torch(value, requires_grad=False):
    import torch

    if is_float(value):
        return torch.tensor(value, dtype=torch.float64, requires_grad=requires_grad)
    return torch.from_numpy(value) if isinstance(value, np.ndarray) else value


def first(result):
    return result[0] if isinstance(result, tuple) else result


@pytest.mark.parametrize(("name", "arguments", "options"), CASES, ids=[case[0] for case in CASES])
def test_the_gradient_of_an_op_agrees(name, arguments, options):
    import torch

    # PyTorch has no gradient for class weights or running statistics.
    constant = {"cross_entropy": {2}, "batch_norm": {1, 2}}.get(name, set())
    chosen = [position for position, value in enumerate(arguments) if is_float(value) and position not in constant]
    theirs = [as_torch(value, position in chosen) for position, value in enumerate(arguments)]
    function = getattr(torch.nn.functional, name, None) or getattr(torch, name)
    renamed = {"dim" if key == "axis" else key: as_torch(value) for key, value in options.items()}
    result = first(function(*theirs, **renamed))
    cotangent = np.asarray(normal(*result.shape))
    expected = torch.autograd.grad(result, [theirs[position] for position in chosen], as_torch(cotangent))

    def loss(*arguments):
        return (first(getattr(bg, name)(*arguments, **options)) * cotangent).sum()

    for ours, reference in zip(bg.jit(bg.grad(loss, chosen))(*arguments), expected, strict=True):
        np.testing.assert_allclose(ours.numpy(), reference.numpy(), rtol=1e-4, atol=1e-5)


def decoder_loss(functional, weights, ids):
    """One block with a fused QKV and a tied embedding, in operations that both libraries spell alike."""
    table, norm, qkv, up, down = weights
    h = functional.embedding(ids, table)
    joined = functional.linear(functional.layer_norm(h, (16,), norm), qkv)
    q, k, v = (joined[..., start : start + 16] for start in (0, 16, 32))
    h = h + functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    h = h + functional.linear(functional.gelu(functional.linear(functional.rms_norm(h, (16,), eps=1e-6), up)), down)
    return functional.cross_entropy(functional.linear(h, table)[:, :-1].reshape(-1, 50), ids[:, 1:].reshape(-1))


def test_the_gradient_and_curvature_of_a_decoder_agree():
    import torch

    weights = [0.3 * normal(*shape) for shape in [(50, 16), (16,), (48, 16), (40, 16), (16, 40)]]
    ids = np.random.default_rng(0).integers(0, 50, (3, 21))
    theirs = [as_torch(weight, True) for weight in weights]
    slopes = torch.autograd.grad(decoder_loss(torch.nn.functional, theirs, as_torch(ids)), theirs, create_graph=True)
    curvatures = torch.autograd.grad(sum((slope * slope).sum() for slope in slopes), theirs)

    def penalty(weights, ids):
        found = bg.grad(lambda weights: decoder_loss(bg, weights, ids))(weights)
        return sum((slope * slope).sum() for slope in found), found

    our_curvatures, our_slopes = bg.jit(bg.grad(penalty, has_aux=True))(weights, ids)
    for ours, reference in zip([*our_slopes, *our_curvatures], [*slopes, *curvatures], strict=True):
        np.testing.assert_allclose(ours.numpy(), reference.detach().numpy(), rtol=1e-4, atol=1e-5)
