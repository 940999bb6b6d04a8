"""The optimisers. `tests/peers/test_nn_pytorch.py` compares their options with PyTorch's."""

import gc
import math
import tracemalloc

import numpy as np
import pytest

import brograph as bg
from brograph import optim


def parameters(dtype=np.float32):
    return {"w": bg.State(np.linspace(-1, 1, 40).astype(dtype)), "b": bg.State(np.ones((2, 3), dtype))}


def gradients(seed):
    generator = np.random.default_rng(seed)
    return {"w": generator.standard_normal(40, np.float32), "b": generator.standard_normal((2, 3), np.float32)}


def adamw(value, grads, rates):
    m = v = 0
    for step, (grad, lr) in enumerate(zip(grads, rates, strict=True), 1):
        m, v = 0.9 * m + 0.1 * grad.astype(float), 0.999 * v + 0.001 * grad.astype(float) ** 2
        value = value * (1 - lr * 0.01) - lr * m / (1 - 0.9**step) / (np.sqrt(v / (1 - 0.999**step)) + 1e-8)
    return value


@pytest.mark.parametrize("wrap", [bg.jit, lambda step: step], ids=["jit", "lazy"])
def test_adamw_follows_its_rate_and_counts_each_parameters_steps(wrap):
    params = parameters()
    first = {name: state.value.numpy() for name, state in params.items()}
    optimiser = optim.AdamW(params)
    step, rates = wrap(optimiser.step), [0.1, 0.03, 0.2, 0.07]
    for number, lr in enumerate(rates):
        optimiser.lr = lr
        step({"w": gradients(number)["w"]} if number < 2 else gradients(number))
    assert (optimiser.lr, optimiser.steps) == (0.07, 4)
    for name, start in [("w", 0), ("b", 2)]:
        expected = adamw(first[name], [gradients(number)[name] for number in range(start, 4)], rates[start:])
        np.testing.assert_allclose(params[name].value, expected, atol=1e-6)


def test_a_thousand_steps_with_a_changing_rate_trace_once_and_keep_no_memory():
    model = bg.nn.Linear(8, 8)
    optimiser = optim.AdamW(model.parameters())
    x = np.random.default_rng(0).standard_normal((16, 8), np.float32)

    @bg.jit
    def step(x):
        loss, grads = bg.nn.value_and_grad(model, lambda: bg.mse_loss(model(x), x))()
        optimiser.step(grads)
        return loss

    def held_after(numbers):
        for number in numbers:
            optimiser.lr = 0.02 * (1 - number / 1001)
            step(x)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    traces = bg.stats().traces
    first = step(x).item()
    before = bg.stats()
    tracemalloc.start()
    try:
        early, late = held_after(range(100)), held_after(range(100, 1000))
    finally:
        tracemalloc.stop()
    assert late - early < 900 * 8  # Not even a pointer a step.
    after = bg.stats()
    assert (after.traces, after.kernels_compiled) == (traces + 1, before.kernels_compiled)
    assert (after.cache_hits, after.eager_ops) == (before.cache_hits, before.eager_ops)
    assert step(x).item() < first * 1e-3


def test_each_update_is_one_kernel_in_place():
    def launches(count):
        params = {f"p{number}": bg.State(np.ones(5000, np.float32)) for number in range(count)}
        step, grads = bg.jit(optim.AdamW(params).step), {name: np.ones(5000, np.float32) for name in params}
        step(grads)
        address, before = params["p0"]._tensor._value.ctypes.data, bg.stats().kernel_launches
        step(grads)
        assert params["p0"].value.numpy().ctypes.data == address
        return bg.stats().kernel_launches - before

    assert launches(7) - launches(3) == 4


def test_a_schedule_may_be_part_of_the_step():
    params = {"w": bg.State(0.0)}
    optimiser = optim.SGD(params, lr=1.0)

    @bg.jit
    def step():
        optimiser.step({"w": -1.0})
        optimiser.lr *= 0.5

    for _ in range(3):
        step()
    assert (params["w"].value.item(), optimiser.lr) == (1.75, 0.125)


def test_a_schedule_in_the_step_may_count_the_steps():
    params = {"w": bg.State(0.0)}
    optimiser = optim.SGD(params)

    @bg.jit
    def step():
        optimiser.lr = 1 / (optimiser.steps + 1)
        optimiser.step({"w": -12.0})

    for _ in range(3):
        step()
    assert (params["w"].value.item(), optimiser.steps) == (12 + 6 + 4, 3)


def test_clipping_zeros_has_a_gradient():
    assert bg.grad(lambda x: optim.clip_grad_norm([x], 1.0)[0][0].sum())(np.float32([0, 0])).tolist() == [1, 1]


def test_other_options_take_effect_in_a_jitted_step():
    params = {"w": bg.State(8.0)}
    optimiser = optim.SGD(params, lr=0.5)
    step = bg.jit(lambda: optimiser.step({"w": 0.0}))
    step()
    optimiser.weight_decay = 0.5
    step()
    assert params["w"].value.item() == 6


@pytest.mark.parametrize(
    ("kind", "option", "value"),
    [
        *[(optim.Adam, *each) for each in (("betas", (0.5, 0.5)), ("eps", 1.0), ("maximize", True))],
        *[(optim.SGD, *each) for each in (("momentum", 0.5), ("dampening", 0.5), ("nesterov", True))],
    ],
)
def test_a_jitted_step_follows_each_option_and_a_captured_gradient(kind, option, value):
    def trained(wrap, changes):
        params, grads = {"w": bg.State(1.0)}, {"w": np.array(1, np.float32)}
        optimiser = kind(params, 0.5, **({"momentum": 0.9} if kind is optim.SGD else {}))
        step = wrap(lambda: optimiser.step(grads))
        step(), step()
        grads["w"][...] = 3
        step()
        for name in changes:
            setattr(optimiser, name, value)
        step()
        return params["w"].value.item()

    with bg.options(eager=True):
        assert trained(bg.jit, [option]) == trained(lambda step: step, [option]) != trained(bg.jit, [])


def test_sgd_with_momentum_and_dampening():
    params = {"w": bg.State(0.0)}
    optimiser = optim.SGD(params, lr=1, momentum=0.5, dampening=0.75)
    for _ in range(2):
        optimiser.step({"w": 4.0})
    assert params["w"].value.item() == -4 - (0.5 * 4 + 0.25 * 4)
    assert set(optimiser.state_dict()) == {"lr", "steps", "w.momentum_buffer"}


def test_half_parameters_have_float32_moments():
    params = parameters(bg.bfloat16)
    optimiser = optim.Adam(params, lr=0.5)
    with bg.options(eager=True):
        optimiser.step(gradients(0))
    assert optimiser.state_dict()["b.exp_avg_sq"].dtype == bg.float32
    expected = (1 - 0.5 * np.sign(gradients(0)["b"])).astype(bg.bfloat16)
    np.testing.assert_array_equal(params["b"].value, expected, strict=True)


@pytest.mark.parametrize(("order", "norm"), [(2, 5), (1, 7), (math.inf, 4)])
def test_clip_grad_norm(order, norm):
    grads = {"a": np.array([3, 0], np.float32), "b": np.array(-4, np.float32)}
    with bg.options(eager=True):
        clipped, found = optim.clip_grad_norm(grads, 2, order)
        assert found.item() == pytest.approx(norm)
        assert [*clipped["a"].tolist(), clipped["b"].item()] == pytest.approx([6 / norm, 0, -8 / norm])
        assert optim.clip_grad_norm(grads, 10, order)[0]["b"].item() == -4


@pytest.mark.parametrize(
    ("grads", "error", "words"),
    [
        ({**gradients(0), "c": 1.0}, ValueError, "'c', which is not among"),
        ({**gradients(0), "b": np.ones(3, np.float32)}, ValueError, "gradient of 'b' must have shape"),
        ({**gradients(0), "b": np.ones((2, 3), int)}, TypeError, "gradient of 'b' must be a float"),
        ({}, ValueError, "no gradients"),
        ((gradients(0), 1.0), TypeError, "takes a dict"),
    ],
)
def test_a_refused_step_changes_nothing(grads, error, words):
    params = parameters()
    optimiser = optim.Adam(params)
    with pytest.raises(error, match=words):
        optimiser.step(grads)
    assert optimiser.steps == 0
    np.testing.assert_array_equal(params["w"].value, parameters()["w"].value)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: optim.Adam(list(parameters().values())), TypeError, "must be a dict"),
        (lambda: optim.Adam({}), ValueError, "empty"),
        (lambda: optim.Adam({"w": bg.ones(2)}), TypeError, "'w' must be a float State"),
        (lambda: optim.Adam(dict.fromkeys("ab", bg.State(1.0))), ValueError, "'a' and 'b' are one parameter"),
        (lambda: optim.AdamW(parameters(), lr=-1), ValueError, "AdamW: lr must not be negative"),
        (lambda: setattr(optim.SGD(parameters()), "lr", math.nan), ValueError, "lr must not be negative"),
        (lambda: optim.AdamW(parameters(), betas=(1, 0.9)), ValueError, "betas"),
        (lambda: optim.SGD(parameters(), nesterov=True), ValueError, "nesterov needs a momentum"),
        (lambda: optim.clip_grad_norm(gradients(0), -1), ValueError, "max_norm"),
    ],
)
def test_refusals(call, error, words):
    with pytest.raises(error, match=words):
        call()
