"""Each layer and optimiser against PyTorch's, from PyTorch's own `state_dict`."""

import numpy as np
import pytest

import brograph as bg

pytestmark = pytest.mark.peers


@pytest.fixture
def torch():
    import torch

    torch.manual_seed(0)
    return torch


def draw(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def pair(torch, name, *args, **kwargs):
    ours, theirs = (getattr(library.nn, name)(*args, **kwargs) for library in (bg, torch))
    for parameter in theirs.parameters():
        parameter.data.normal_(0, 0.5)
    ours.load_state_dict(theirs.state_dict())
    assert list(ours.state_dict()) == list(theirs.state_dict())
    return ours, theirs


def compare(torch, ours, theirs, *inputs, **options):
    """The results, the gradients of the first, and the state afterwards."""

    def as_torch(value):
        return torch.from_numpy(value) if isinstance(value, np.ndarray) else value

    def first(results):
        return results[0] if isinstance(results, tuple) else results

    expected = theirs(*map(as_torch, inputs), **{name: as_torch(value) for name, value in options.items()})
    cotangent = draw(*first(expected).shape, seed=9)

    def loss():
        results = ours(*inputs, **options)
        return (first(results) * cotangent).sum(), results

    (_, actual), grads = bg.jit(bg.nn.value_and_grad(ours, loss, has_aux=True))()
    for got, wanted in zip(actual, expected, strict=True) if isinstance(actual, tuple) else [(actual, expected)]:
        assert (got is None) == (wanted is None)
        if got is not None:
            np.testing.assert_allclose(got, wanted.detach(), rtol=1e-4, atol=1e-5, strict=True)
    assert list(grads) == [name for name, _ in theirs.named_parameters()]
    if grads:
        wanted = torch.autograd.grad(first(expected), list(theirs.parameters()), as_torch(cotangent))
        for name, gradient in zip(grads, wanted, strict=True):
            np.testing.assert_allclose(grads[name], gradient, rtol=1e-4, atol=1e-4, err_msg=name)
    for name, value in theirs.state_dict().items():
        np.testing.assert_allclose(ours.state_dict()[name], value, rtol=1e-5, atol=1e-6, err_msg=name)


@pytest.mark.parametrize(
    ("name", "args", "x"),
    [
        ("Linear", (6, 5), draw(2, 3, 6)),
        ("Linear", (6, 5, False), draw(6)),
        ("Embedding", (7, 5, 2), np.array([[2, 0, 6], [0, 2, 1]])),
        ("LayerNorm", ((3, 6), 0.1), draw(2, 3, 6)),
        ("LayerNorm", (6, 1e-5, True, False), draw(2, 3, 6)),
        ("LayerNorm", (6, 1e-5, False), draw(2, 3, 6)),
        ("RMSNorm", (6,), draw(2, 3, 6)),
        ("GroupNorm", (2, 4), draw(2, 4, 3, 3)),
    ],
)
def test_layer(torch, name, args, x):
    compare(torch, *pair(torch, name, *args), x)


@pytest.mark.parametrize("options", [{}, {"momentum": None}, {"affine": False}, {"track_running_stats": False}])
def test_batch_norm(torch, options):
    ours, theirs = pair(torch, "BatchNorm2d", 3, **options)
    for seed, mode in enumerate([True, True, False]):
        compare(torch, ours.train(mode), theirs.train(mode), draw(4, 3, 2, 5, seed=seed) + 2)


@pytest.mark.parametrize(
    ("built", "x", "states"),
    [
        ({}, (4, 2, 3), None),
        ({"num_layers": 2, "bidirectional": True, "batch_first": True}, (2, 4, 3), [(4, 2, 5), (4, 2, 5)]),
        ({"proj_size": 2, "bias": False, "bidirectional": True}, (4, 3), [(2, 2), (2, 5)]),
    ],
)
def test_lstm(torch, built, x, states):
    ours, theirs = pair(torch, "LSTM", 3, 5, **built)
    hx = states and [draw(*shape, seed=seed) for seed, shape in enumerate(states)]

    def loss(results):
        y, (h, c) = results
        return (y * y).sum() + h.sum() + (c * c).sum(), (y, h, c)

    (_, actual), grads = bg.jit(bg.nn.value_and_grad(ours, lambda: loss(ours(draw(*x), hx)), has_aux=True))()
    total, expected = loss(theirs(torch.from_numpy(draw(*x)), hx and tuple(map(torch.from_numpy, hx))))
    expected += torch.autograd.grad(total, list(theirs.parameters()))
    for got, wanted in zip([*actual, *grads.values()], expected, strict=True):
        np.testing.assert_allclose(got, wanted.detach(), rtol=1e-4, atol=1e-5, strict=True)


PADDING = np.array([[False, False, True, True, False], [False] * 5])
FUTURE = ~np.tri(3, 5, dtype=bool)


@pytest.mark.parametrize(
    ("built", "shapes", "options"),
    [
        ({}, [(3, 2, 8), (5, 2, 8), (5, 2, 8)], {"key_padding_mask": PADDING, "attn_mask": FUTURE}),
        ({"batch_first": True, "bias": False}, [(2, 3, 8)], {"need_weights": False}),
        ({"kdim": 6, "vdim": 4}, [(3, 2, 8), (5, 2, 6), (5, 2, 4)], {"attn_mask": draw(4, 3, 5)}),
        ({}, [(3, 8), (5, 8), (5, 8)], {"key_padding_mask": PADDING[0], "average_attn_weights": False}),
        (
            {"add_bias_kv": True, "add_zero_attn": True},
            [(3, 2, 8), (5, 2, 8), (5, 2, 8)],
            {"attn_mask": FUTURE, "is_causal": True},
        ),
        ({"dropout": 1e-9}, [(3, 2, 8)], {"attn_mask": FUTURE[:, :3], "is_causal": True}),
    ],
)
def test_attention(torch, built, shapes, options):
    inputs = [draw(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    compare(torch, *pair(torch, "MultiheadAttention", 8, 2, **built), *(inputs * 3)[:3], **options)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {}),
        ("SGD", {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
        ("SGD", {"momentum": 0.9, "nesterov": True, "maximize": True, "weight_decay": 0.1}),
        ("Adam", {"weight_decay": 0.1, "betas": (0.8, 0.9), "eps": 1e-3}),
        ("Adam", {"amsgrad": True, "maximize": True, "betas": (0.5, 0.5)}),
        ("AdamW", {}),
    ],
)
def test_optimiser(torch, name, options):
    states = {"a": bg.State(draw(5, 3)), "b": bg.State(draw(7))}
    tensors = {key: torch.tensor(state.value.numpy(), requires_grad=True) for key, state in states.items()}
    ours, theirs = getattr(bg.optim, name)(states, **options), getattr(torch.optim, name)(tensors.values(), **options)
    step = bg.jit(lambda grads: ours.step(bg.optim.clip_grad_norm(grads, 4.0)[0]))
    for number in range(12):
        ours.lr = theirs.param_groups[0]["lr"] = 0.1 / (number + 1)
        grads = {key: draw(*state.shape, seed=number) for key, state in states.items() if key == "a" or number % 3}
        step(grads)
        for key, tensor in tensors.items():
            tensor.grad = torch.tensor(grads[key]) if key in grads else None
        torch.nn.utils.clip_grad_norm_(tensors.values(), 4.0)
        theirs.step()
    for key, state in states.items():
        np.testing.assert_allclose(state.value, tensors[key].detach(), rtol=0, atol=2e-6)


@pytest.mark.parametrize(
    ("name", "args", "x"),
    [
        ("BatchNorm1d", (3,), draw(5, 3)),
        ("BatchNorm1d", (3,), draw(5, 3, 4)),
        ("ConvTranspose1d", (4, 6, 3, 2, 1, 1, 2), draw(2, 4, 5)),
        ("ConvTranspose2d", (2, 3, (3, 2), (2, 3), (1, 0), 0, 1, False, 2), draw(2, 4, 5)),
        ("MaxPool1d", (3, 2, 1, 2, True, True), draw(2, 3, 12)),
        ("MaxPool2d", ((3, 2), None, 1, 1, True), draw(3, 7, 8)),
        ("AvgPool1d", (3, 2, 1, True, False), draw(3, 12)),
        ("AvgPool2d", (3, (2, 1), 1), draw(2, 3, 7, 8)),
        ("AdaptiveAvgPool1d", (3,), draw(2, 3, 7)),
        ("AdaptiveAvgPool2d", ((None, 3),), draw(2, 3, 7, 8)),
        ("GRU", (3, 5), draw(4, 3)),
        ("GRU", (3, 5, 2, True, True, 0, True), draw(2, 4, 3)),
        ("TransformerEncoderLayer", (8, 2, 16, 0), draw(5, 2, 8)),
        ("TransformerEncoderLayer", (8, 2, 16, 0, "gelu", 0.01, True, True, False), draw(2, 5, 8)),
    ],
)
def test_a_layer_of_the_kit(torch, name, args, x):
    compare(torch, *pair(torch, name, *args), x)


def test_further_arguments_of_the_kits_layers(torch):
    compare(torch, *pair(torch, "GRU", 3, 5, 2, False), draw(4, 2, 3), draw(2, 2, 5))
    compare(torch, *pair(torch, "ConvTranspose2d", 2, 3, 3, 2), draw(1, 2, 4, 5), output_size=[10, 11])
    masks = {"tgt_mask": ~np.tri(3, dtype=bool), "memory_key_padding_mask": PADDING, "tgt_is_causal": True}
    compare(torch, *pair(torch, "TransformerDecoderLayer", 8, 2, 16, 0), draw(3, 2, 8), draw(5, 2, 8), **masks)


def test_a_state_dict_goes_to_pytorch(torch):
    def network(nn):
        encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2, nn.LayerNorm(8))
        return nn.ModuleList([encoder, nn.BatchNorm1d(5)])

    ours, theirs = network(bg.nn), network(torch.nn)
    ours[0].layers[1].linear1.bias.value = draw(16)
    ours[1](x := draw(2, 5, 8))
    theirs.load_state_dict(ours.state_dict())
    ours.eval(), theirs.eval()
    np.testing.assert_allclose(ours[1](ours[0](x)), theirs[1](theirs[0](torch.from_numpy(x))).detach(), atol=1e-5)


def test_schedules_in_turn_and_together(torch):
    def rates(library, params):
        schedules = library.optim.lr_scheduler
        optimiser = library.optim.SGD([{"params": params[0]}, {"params": params[1], "lr": 0.5}], lr=2)
        parts = [schedules.LinearLR(optimiser, 0.1, total_iters=3), schedules.CosineAnnealingLR(optimiser, 5, 0.1)]
        sequence, seen = schedules.SequentialLR(optimiser, parts, [3]), []
        other = library.optim.SGD(params[0], lr=1)
        together = [schedules.StepLR(other, 2, 0.5), schedules.ExponentialLR(other, 0.9)]
        for _ in range(9):
            seen.append([*sequence.get_last_lr(), other.param_groups[0]["lr"]])
            for each in (sequence, *together):
                each.step()
        return seen

    with pytest.warns(UserWarning, match="before"):
        expected = rates(torch, [[torch.zeros(1)], [torch.zeros(1)]])
    np.testing.assert_allclose(rates(bg, [{"a": bg.State(0.0)}, {"b": bg.State(0.0)}]), expected)
