"""Groups, settings that change, schedules and accumulation, inside compiled steps."""

import math
import pickle

import numpy as np
import pytest

import brograph as bg
from brograph import nn, optim
from brograph.optim import lr_scheduler

X = np.sin(np.arange(24, dtype=np.float32)).reshape(8, 3)


def perceptron():
    nn.seed(0)
    return nn.Sequential(nn.Linear(3, 4), bg.tanh, nn.Linear(4, 1))


def gradients(model, x=X):
    return nn.value_and_grad(model, lambda: (model(x) ** 2).mean())()[1]


def assert_same_weights(first, second):
    bg.tree_map(
        lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-7), first.state_dict(), second.state_dict()
    )


def by_kind(model):
    return [
        {name: each for name, each in model.parameters().items() if name.endswith(kind)} for kind in ("weight", "bias")
    ]


def test_groups_train_as_optimisers_of_their_own_do(tmp_path):
    model, twin = perceptron(), perceptron()
    weights, biases = by_kind(model)
    grouped = optim.AdamW([{"params": weights}, {"params": biases, "lr": 0.3, "weight_decay": 0}], lr=0.1)
    apart = optim.AdamW(by_kind(twin)[0], 0.1), optim.AdamW(by_kind(twin)[1], 0.3, weight_decay=0)
    step = bg.jit(lambda: grouped.step(gradients(model)))
    for _ in range(3):
        step()
        grads = gradients(twin)
        for optimiser in apart:
            optimiser.step({name: grads[name] for name in optimiser.param_groups[0]["params"]})
    assert_same_weights(model, twin)
    assert grouped.eps == 1e-8 and grouped.param_groups[1]["betas"] == (0.9, 0.999)
    with pytest.raises(ValueError, match=r"read param_groups\[i\]\['lr'\]"):
        grouped.lr *= 0.5
    nn.save_checkpoint(tmp_path / "run.safetensors", model, grouped)
    grouped.lr = 0
    nn.load_checkpoint(tmp_path / "run.safetensors", model, grouped)
    assert [group["lr"] for group in pickle.loads(pickle.dumps(grouped)).param_groups] == [0.1, 0.3]


def test_bad_groups_are_refused():
    weights, _ = by_kind(perceptron())
    with pytest.raises(ValueError, match="is in two groups"):
        optim.SGD([{"params": weights}, {"params": weights}])
    with pytest.raises(ValueError, match="a group must have the key 'params', and any of lr"):
        optim.SGD([{"params": weights, "betas": (0, 0)}])
    with pytest.raises(KeyError, match="rate cannot be set"):
        optim.SGD(weights).param_groups[0]["rate"] = 1


@pytest.mark.parametrize(
    ("kind", "first", "changes"),
    [
        (optim.Adam, {}, {"lr": 0.1, "betas": (0.5, 0), "eps": 0.1, "weight_decay": 0.2, "maximize": True}),
        (optim.SGD, {"momentum": 0.9}, {"lr": 0.1, "momentum": 0.5, "nesterov": True, "weight_decay": 0.2}),
        (optim.SGD, {"momentum": 0.9}, {"lr": 0.1, "momentum": 0, "dampening": 0.5, "maximize": True}),
    ],
)
def test_every_setting_changes_with_no_new_trace(kind, first, changes):
    model, twin = perceptron(), perceptron()
    optimiser, fresh = kind(model.parameters(), **first), kind(twin.parameters(), **changes)
    program = bg.compile(lambda: optimiser.step(gradients(model)))
    for name, value in changes.items():
        setattr(optimiser, name, value)
        assert getattr(optimiser, name) == value
    step, before = bg.jit(lambda: optimiser.step(gradients(model))), bg.stats().traces
    for run in (step, program, step):
        run()
        fresh.step(gradients(twin))
        optimiser.weight_decay = fresh.weight_decay = 0.05
    assert bg.stats().traces == before + 1
    assert_same_weights(model, twin)


def test_sgd_begins_to_keep_velocities_when_it_gets_a_momentum():
    x = bg.State(0.0)
    optimiser = optim.SGD({"x": x}, lr=1)
    step = bg.jit(lambda: optimiser.step({"x": 1.0}))
    step()
    assert list(optimiser.state_dict()) == ["lr", "steps"]
    optimiser.momentum = 0.5
    step()
    step()
    assert x.value.item() == -3.5


def warm_then_cosine(optimiser):
    parts = [lr_scheduler.LinearLR(optimiser, 0.25, total_iters=3), lr_scheduler.CosineAnnealingLR(optimiser, 4, 0.5)]
    return lr_scheduler.SequentialLR(optimiser, parts, [3])


@pytest.mark.parametrize("wrap", [lambda fn: fn, bg.jit])
@pytest.mark.parametrize(
    ("make", "rates"),
    [
        (warm_then_cosine, [0.5, 1, 1.5, 2, 1.25 + 0.75 * math.sqrt(0.5), 1.25]),
        (lambda each: lr_scheduler.StepLR(each, 2, 0.5), [2, 2, 1, 1, 0.5]),
        (lambda each: lr_scheduler.MultiStepLR(each, [1, 3, 3], 0.5), [2, 1, 1, 0.25]),
        (lambda each: lr_scheduler.ExponentialLR(each, 0.5), [2, 1, 0.5]),
        (lambda each: lr_scheduler.ConstantLR(each, 0.5, 2), [1, 1, 2]),
        (lambda each: lr_scheduler.LambdaLR(each, lambda steps: 1 / (steps + 1)), [2, 1, 2 / 3]),
    ],
)
def test_schedules(make, rates, wrap):
    x = bg.State(np.float64(0))
    optimiser = optim.SGD({"x": x}, lr=2)
    schedule, before = make(optimiser), bg.stats().traces

    @wrap
    def step():
        optimiser.step({"x": -1.0})
        schedule.step()

    for total in np.cumsum(rates):
        step()
        assert x.value.item() == pytest.approx(total)
    assert bg.stats().traces <= before + 1 and schedule.last_epoch == len(rates)


def test_a_checkpoint_resumes_a_schedule(tmp_path):
    optimisers = [optim.SGD((model := perceptron()).parameters(), lr=2) for _ in range(2)]
    first, second = map(warm_then_cosine, optimisers)
    first.step()
    nn.save_checkpoint(tmp_path / "run.safetensors", model, optimisers[0])
    nn.load_checkpoint(tmp_path / "run.safetensors", model, optimisers[1])
    second.step()
    assert second.get_last_lr() == [1.5]
    with pytest.raises(RuntimeError, match="part of a SequentialLR"):
        first.schedulers[0].step()


def test_accumulated_batches_make_the_step_of_a_whole_one():
    model, twin = perceptron(), perceptron()
    optimiser, whole = optim.Adam(model.parameters(), 0.1), optim.Adam(twin.parameters(), 0.1)
    sums = optim.Accumulator(model.parameters())

    def step(x):
        sums.add(gradients(model, x), weight=x.shape[0])
        bg.cond(sums.count == 2, lambda: optimiser.step(sums.take()), lambda: None)

    program = bg.compile(step, bg.Spec(("rows", 3), "float32"))
    for _ in range(2):
        program(X[:3])
        assert sums.count == 1
        program(X[3:])
        whole.step(gradients(twin))
    assert (optimiser.steps, sums.count) == (2, 0)
    assert_same_weights(model, twin)


def test_gradients_apart_from_their_update_neither_copy_nor_pack_a_parameter():
    model = perceptron()
    optimiser = optim.SGD(model.parameters(), 0.1)
    find, update = bg.compile(lambda: gradients(model)), bg.jit(optimiser.step)
    update(find())
    places = [id(each._tensor._value) for each in model.parameters().values()]
    model.eval()
    update(find())
    assert places == [id(each._tensor._value) for each in model.parameters().values()]
    assert not any(node.attributes.weight and node.attributes.name.startswith("state") for node in find.graph.inputs)
