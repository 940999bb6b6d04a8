"""What users write out of habit from NumPy and PyTorch either works or says what to write instead."""

import math
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import brograph as bg

X = np.arange(6, dtype="float32").reshape(2, 3)


@pytest.fixture(autouse=True)
def eager():
    with bg.options(eager=True):
        yield


@pytest.mark.parametrize("name", ["sum", "prod", "mean", "var", "std", "max", "min", "any", "all", "argmax", "argmin"])
def test_numpy_reductions_give_tensors(name):
    for options in ({}, {"axis": 1, "keepdims": True}):
        result = getattr(np, name)(bg.asarray(X), **options)
        assert isinstance(result, bg.Tensor)
        assert_allclose(result.numpy(), getattr(np, name)(X, **options), rtol=1e-6)


def test_numpy_keywords_are_followed_or_refused():
    assert np.var(bg.asarray(X), ddof=1).item() == 3.5
    with pytest.raises(TypeError, match="'out'"):
        np.sum(bg.asarray(X), out=np.zeros(()))


def test_in_looks_at_every_element():
    assert 4 in bg.asarray(X) and 4.5 not in bg.asarray(X)


def test_assigning_an_element_points_to_at():
    with pytest.raises(TypeError, match=r"immutable: write `x = x\.at\[key\]\.set"):
        bg.asarray(X)[0] = 1


def test_a_state_in_the_place_of_a_tensor_points_to_its_value():
    with pytest.raises(TypeError, match=r"linear.*name='weight'\) is not a tensor: use its \.value"):
        bg.linear(X, bg.State(bg.asarray(X), name="weight"))


@pytest.mark.parametrize("value", [None, 2**70, [1, None], {"a": 1}])
def test_what_is_not_numbers_is_refused_in_plain_words(value):
    with pytest.raises(TypeError, match="needs an array, or numbers"):
        bg.asarray(value)


@pytest.mark.parametrize("loss", [lambda x: x.sum().item(), lambda x: x.numpy().sum()])
def test_a_loss_that_left_the_graph_is_refused(loss):
    with pytest.raises(TypeError, match="has no gradient: return a tensor"):
        bg.grad(loss)(X)


@pytest.mark.parametrize(
    "leak",
    [
        lambda x: math.exp(x[0, 0]),
        lambda x: float(x[0, 1]) ** 2,
        lambda x: complex(x[0, 1]).real,
        np.linalg.norm,
        lambda x: np.asarray(x * 2).sum(),
        lambda x: np.from_dlpack(x).sum(),
        lambda x: np.array([x[0, 0], x[0, 1]]).sum(),
        lambda x: math.exp(x.realize().sum().realize()),
        lambda x: pickle.loads(pickle.dumps(x)),
    ],
)
def test_a_conversion_that_would_lose_a_gradient_is_refused(leak):
    with pytest.raises(bg.TracerError, match="stop_gradient"):
        bg.grad(lambda x: (x * leak(x)).sum())(X)
    model = bg.nn.Linear(3, 2)
    with pytest.raises(bg.TracerError, match="stop_gradient"):
        bg.nn.value_and_grad(model, lambda: (model(X) * leak(model.weight.value)).sum())()


@pytest.mark.parametrize(
    "read",
    [
        lambda x: x.item(),
        lambda x: x.numpy(),
        lambda x: float(bg.stop_gradient(x)),
        lambda x: float(f"{x:.1f}"),
        lambda x: 3.0 * bool(x),
        lambda x: math.sqrt(bg.asarray(9.0)),
        int,
    ],
)
def test_a_value_that_is_read_on_purpose_is_a_constant(read):
    assert bg.grad(lambda x: x * read(x))(3.0).item() == 3


def test_a_mask_is_not_dropped():
    assert bg.sum(np.ma.masked_less(X, 0)).item() == 15
    for use in (bg.sum, bg.jit(bg.sum), bg.compile(bg.sum, X)):
        with pytest.raises(TypeError, match=r"call its filled\(\)"):
            use(np.ma.masked_less(X, 2))


def test_assignments_that_would_do_nothing_are_refused():
    model = bg.nn.Linear(3, 2)
    with pytest.raises(AttributeError, match=r"freeze\(\)"):
        model.requires_grad = False
    for optimiser in (bg.optim.SGD(model.parameters()), bg.optim.AdamW(model.parameters())):
        for name in ("learning_rate", "amsgrad", "param_groups", "beta1"):
            with pytest.raises(AttributeError, match=f"{name} cannot be set: it has lr"):
                setattr(optimiser, name, 0.1)
    with pytest.raises(AttributeError, match="momentum cannot be set"):
        optimiser.momentum = 0.9


def test_a_module_that_is_added_to_a_sequential_runs():
    model = bg.nn.Sequential(bg.nn.Linear(3, 4))
    model.head = bg.nn.Linear(4, 5)
    assert model(X).shape == (2, 5)


def test_a_constant_branch_has_a_zero_gradient():
    assert bg.grad(lambda x: x * x if x > 0 else 0.0)(-1.0).item() == 0


def test_a_list_of_tensors_does_not_lose_their_gradients():
    with pytest.raises(TypeError, match="join them with stack"):
        bg.grad(lambda x: bg.asarray([[x * x], [x]]).sum())(3.0)
    with pytest.raises(TypeError, match="join them with stack"):
        bg.grad(lambda x: bg.sum([x * x, x]))(3.0)
    constant = bg.asarray(2.0)
    assert bg.grad(lambda x: (x * [constant, constant]).sum())(3.0).item() == 4


def test_a_loss_that_was_computed_beforehand_is_noticed():
    model = bg.nn.Linear(3, 2)
    loss = model(X).sum()
    with pytest.raises(TypeError, match="needs a function, but got Tensor"):
        bg.nn.value_and_grad(model, loss)
    with pytest.warns(RuntimeWarning, match="depends on no parameter"):
        bg.nn.value_and_grad(model, lambda: loss)()
