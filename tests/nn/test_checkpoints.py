import numpy as np
import pytest

import brograph as bg
from brograph import nn
from brograph.ops.layers import dropout


class Run:
    """A model with dropout and running statistics, its optimiser, and a schedule that depends on the last rate."""

    def __init__(self, seed):
        nn.seed(seed)
        self.model = nn.Sequential(nn.BatchNorm2d(2), nn.Linear(4, 4), nn.Dropout(0.3))
        self.optimiser = bg.optim.AdamW(self.model.parameters(), lr=0.01)

    @bg.jit
    def step(self, x):
        loss, grads = nn.value_and_grad(self.model, lambda: bg.mse_loss(self.model(x), x))()
        self.optimiser.step(grads)
        return loss

    def train(self, numbers):
        losses = []
        for number in numbers:
            self.optimiser.lr *= 0.9
            losses.append(self.step(np.random.default_rng(number).standard_normal((3, 2, 4, 4), np.float32)).item())
        return losses

    def bits(self):
        stream = {"key": dropout.key.value, "counter": dropout.counter.value}
        tensors = self.model.state_dict() | self.optimiser.state_dict() | stream
        return {name: tensor.numpy().tobytes() for name, tensor in tensors.items()}


@pytest.fixture
def path(tmp_path):
    run = Run(seed=1)
    run.train(range(3))
    nn.save_checkpoint(tmp_path / "run.safetensors", run.model, run.optimiser)
    return tmp_path / "run.safetensors"


@pytest.mark.parametrize("already_jitted", [False, True])
def test_a_resumed_run_has_the_bits_of_one_that_never_stopped(path, already_jitted):
    whole = Run(seed=1)
    losses, bits = whole.train(range(8)), whole.bits()
    resumed = Run(seed=2)
    resumed.train(range(already_jitted))
    nn.load_checkpoint(path, resumed.model, resumed.optimiser)
    path.write_bytes(b"nothing depends on the file any more")
    assert resumed.train(range(3, 8)) == losses[3:]
    assert resumed.bits() == bits


def test_a_model_loads_without_its_optimiser(path):
    run = Run(seed=2)
    nn.load_checkpoint(path, run.model)
    np.testing.assert_array_equal(run.model[1].weight.value, bg.load_weights(path)["model.1.weight"])
    nn.save_checkpoint(path, run.model)
    with pytest.raises(ValueError, match=r"missing 'optimiser\.lr'"):
        nn.load_checkpoint(path, run.model, run.optimiser)


@pytest.mark.parametrize("key", ["model.1.bias", "optimiser.1.bias.exp_avg_sq", "random.counter"])
@pytest.mark.parametrize("fault", ["missing", "must have shape"])
def test_a_refused_checkpoint_names_the_key_and_changes_nothing(path, key, fault):
    saved = bg.load_weights(path)
    removed = saved.pop(key)
    bg.save_weights(path, saved if fault == "missing" else {**saved, key: np.zeros(7, removed.dtype)})
    run = Run(seed=2)
    before = run.bits()
    with pytest.raises(ValueError, match=fault) as refusal:
        nn.load_checkpoint(path, run.model, run.optimiser)
    assert repr(key) in str(refusal.value) and path.name in str(refusal.value)
    assert run.bits() == before


def test_a_cut_checkpoint_is_refused(path):
    path.write_bytes(path.read_bytes()[:-5])
    with pytest.raises(bg.FormatError, match=path.name):
        nn.load_checkpoint(path, Run(seed=2).model)


def test_a_failed_save_leaves_the_last_checkpoint(path, monkeypatch):
    def fail(arrays, draft):
        draft.write_bytes(b"half")
        raise KeyboardInterrupt

    before = path.read_bytes()
    monkeypatch.setattr("safetensors.numpy.save_file", fail)
    with pytest.raises(KeyboardInterrupt):
        nn.save_checkpoint(path, Run(seed=2).model)
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


def test_arguments_in_the_wrong_order_are_refused(tmp_path):
    with pytest.raises(TypeError, match="takes a path, a Module"):
        nn.save_checkpoint(nn.Dropout(), tmp_path / "run")


def test_a_checkpoint_may_have_pytorchs_suffix_but_no_other_formats(tmp_path):
    saved, loaded = bg.nn.Linear(2, 2), bg.nn.Linear(2, 2)
    bg.nn.save_checkpoint(tmp_path / "run.pt", saved)
    bg.nn.load_checkpoint(tmp_path / "run.pt", loaded)
    assert loaded.weight.value.tolist() == saved.weight.value.tolist()
    with pytest.raises(ValueError, match=r"save_checkpoint: .*says a GGUF file"):
        bg.nn.save_checkpoint(tmp_path / "run.gguf", saved)
