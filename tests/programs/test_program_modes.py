"""A program is fixed, so one that trains refuses to run once its module no longer should."""

import pickle

import numpy as np
import pytest

import brograph as bg
from brograph import nn

X = np.ones((4, 2, 1, 2), np.float32).cumsum(0)


@pytest.fixture(autouse=True)
def eager():
    with bg.options(eager=True):
        yield


class OwnMode(nn.Module):
    def forward(self, x):
        return x * 2 if self.training else x


@pytest.mark.parametrize("make", [nn.Dropout, lambda: nn.BatchNorm2d(2), OwnMode])
def test_a_program_that_was_compiled_for_training_raises_in_evaluation_mode(make):
    model = nn.Sequential(make())
    program = bg.compile(model, X)
    outer = bg.jit(lambda x: program(x))
    callers = [program, program.clone(), outer, bg.compile(lambda x: program(x), X)]
    outer(X)
    before = model.state_dict()
    model.eval()
    for call in callers:
        with pytest.raises(RuntimeError, match=r"now in evaluation mode: call train\(\)"):
            call(X)
    assert all(value is before[name] for name, value in model.state_dict().items())
    model.train()
    assert all(call(X).shape == X.shape for call in callers)


def test_a_program_that_was_compiled_for_evaluation_stays_as_it_is():
    model = nn.Dropout().eval()
    program = bg.compile(model, X)
    model.train()
    np.testing.assert_array_equal(program(X), X)


def test_a_program_that_no_mode_bears_on_runs_in_either():
    model = nn.Sequential(nn.Linear(2, 2), nn.Dropout(0))
    model.cache = bg.State(bg.zeros(X.shape))

    def run(x):
        model.cache.value = model(x)
        return model.cache.value

    program = bg.compile(run, X)
    expected = program(X)
    model.eval().freeze()
    np.testing.assert_array_equal(program(X), expected)


def test_a_program_that_sets_the_mode_itself_runs_in_either():
    model = OwnMode()
    program = bg.compile(lambda x: model.train()(x), X)
    model.eval()
    np.testing.assert_array_equal(program(X), X * 2)


def by_optimiser(model):
    optimiser = bg.optim.SGD(model.parameters())
    return lambda x: optimiser.step(nn.value_and_grad(model, lambda: model(x).sum())()[1])


def by_hand(model):
    def step(x):
        for name, grad in nn.value_and_grad(model, lambda: model(x).sum())()[1].items():
            model.parameters()[name].value -= grad

    return step


def from_given_gradients(model):
    optimiser = bg.optim.SGD(model.parameters())
    return lambda x: optimiser.step({"1.bias": x[0, 0, 0]})


@pytest.mark.parametrize("make_step", [by_optimiser, by_hand, from_given_gradients])
def test_a_step_raises_while_what_it_updates_is_frozen_or_evaluated(make_step):
    model = pickle.loads(pickle.dumps(nn.Sequential(nn.Linear(2, 2).freeze(), nn.Linear(2, 2))))
    step = bg.compile(make_step(model), X)
    step(X)
    for stop, resume, words in (
        (model.freeze, model[1].unfreeze, "now frozen"),
        (model.eval, model.train, "evaluation"),
    ):
        before = model[1].bias.value.tolist()
        stop()
        with pytest.raises(RuntimeError, match=words):
            step(X)
        assert model[1].bias.value.tolist() == before
        resume()
        step(X)
        assert model[1].bias.value.tolist() != before


def test_a_step_that_was_compiled_in_evaluation_mode_trains_in_it():
    model = nn.Sequential(nn.Dropout(), nn.Linear(2, 2)).eval()
    before = model[1].bias.value.tolist()
    bg.compile(by_optimiser(model), X)(X)
    assert model[1].bias.value.tolist() != before
