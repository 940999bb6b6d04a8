"""What `torch.compile(backend="brograph")` keeps of PyTorch's meaning."""

import copy
import gc
import runpy
import subprocess
import sys
import threading
import weakref
from pathlib import Path

import pytest

import brograph as bg

torch = pytest.importorskip("torch")
nn, functional = torch.nn, torch.nn.functional

pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("error:brograph")]
assert_close = torch.testing.assert_close


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


def compiled(function, dynamic=None, fullgraph=True, **options):
    return torch.compile(function, backend="brograph", dynamic=dynamic, fullgraph=fullgraph, options=options)


def network():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 6 * 6, 32))


def images(batch=4):
    return torch.randn(batch, 3, 8, 8)


def test_it_is_found_with_no_import_and_brograph_imports_no_pytorch():
    script = "import torch; assert torch.compile(lambda x: x + 1, backend='brograph')(torch.ones(2)).sum() == 4"
    subprocess.run([sys.executable, "-c", script], check=True)
    subprocess.run([sys.executable, "-c", "import sys, brograph.cli; assert 'torch' not in sys.modules"], check=True)


def fused_step(model):
    for each in model.parameters():
        each.grad = torch.ones_like(each)
    torch.optim.AdamW(model.parameters(), 0.1, fused=True).step()


CHANGES = {
    "data": lambda model: model[0].weight.data.mul_(2),
    "numpy": lambda model: model[4].weight.detach().numpy().fill(0.5),
    "fused optimiser": fused_step,
    "statistics": lambda model: (model.train()(images()), model.eval()),
    "new parameter": lambda model: setattr(model[4], "weight", nn.Parameter(torch.randn(32, 288))),
    "new layout": lambda model: model.to(memory_format=torch.channels_last),
    "state dict": lambda model: model.load_state_dict(network().state_dict()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_next_call_sees_any_change_of_weights(change):
    model, x = network().eval(), images()
    with torch.no_grad():
        (function := compiled(model))(x)
        CHANGES[change](model)
        assert_close(function(x), model(x))


def test_frozen_instances_of_a_class_keep_their_own_weights_and_no_others_alive():
    models, x = [network().eval() for _ in range(2)], images()
    with torch.inference_mode():
        for model in models * 2:
            assert_close(compiled(model, freeze=True)(x), model(x))
    last = weakref.ref(models.pop()[4].weight)
    del model
    gc.collect()
    assert last() is None


def test_options_reach_the_compiler():
    model, x = nn.Linear(256, 256).requires_grad_(False), torch.randn(4, 256)
    assert 1e-4 < (compiled(model, freeze=True, quantize="q8_0")(x) - model(x)).norm() / model(x).norm() < 2e-2
    for options, message in (({"quantize": "q8_0"}, "freeze"), ({"frieze": True}, "frieze")):
        torch.compiler.reset()
        with pytest.raises(Exception, match=message):
            compiled(model, **options)(x)


VIEWS = {
    "transposed": lambda x: [(x + 1).mT],
    "follows its input": lambda x: [x.permute(2, 0, 1).sin()],
    "expanded": lambda x: [(x * 2)[:, :1].expand(-1, 3, -1)],
    "of the input": lambda x: [x[1:, ::2], x, x + 1],
    "of each other": lambda x: [(y := x * 2), y[1], y.mT[..., 1:], y],
    "parts": lambda x: list((x * 2).split(2, -1)),
    "equal but apart": lambda x: [x + 1, x + 1, x.clone()],
    "another dtype": lambda x: [(y := x * 2), y.view(torch.int32)[1:], torch.view_as_complex(y[..., :2])],
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", VIEWS)
def test_strides_and_aliasing(name, dynamic):
    def described(function):
        x = torch.arange(60.0).reshape(3, 5, 4)
        tensors = [x, *function(x)]
        storages = [each.untyped_storage().data_ptr() for each in tensors]
        return [
            (each.tolist(), each.stride(), storages.index(own)) for each, own in zip(tensors, storages, strict=True)
        ]

    for ours, theirs in zip(described(compiled(VIEWS[name], dynamic)), described(VIEWS[name]), strict=True):
        assert_close(ours[0], theirs[0])
        assert ours[1:] == theirs[1:]


def test_a_view_of_an_input_at_an_offset_from_data():
    x, narrow = torch.randn(3, 5), compiled(lambda x, start: torch.narrow(x, 1, start, 2))
    for start in (1, -2):
        assert torch.equal(narrow(x, torch.tensor(start)), x.narrow(1, start, 2))


@pytest.mark.parametrize("part", [lambda x: x, lambda x: x.mT, lambda x: x[::2, 1:]])
def test_inputs_are_written_to(part):
    def write(cache, rows, values):
        cache.index_copy_(0, rows, values)
        return cache.mul_(2).sum(0)

    ours, rows = torch.randn(8, 8), torch.tensor([1, 3])
    theirs, values = ours.clone(), torch.randn(2, part(ours).shape[1])
    assert_close(compiled(write)(part(ours), rows, values), write(part(theirs), rows, values))
    assert_close(ours, theirs)


def test_one_tensor_as_two_inputs_of_which_one_is_written_to():
    def function(x, y):
        return x.add_(y.flip(0)) * y

    ours, theirs = torch.arange(6.0), torch.arange(6.0)
    assert_close(compiled(function)(ours, ours.view(6)), function(theirs, theirs.view(6)))
    assert_close(ours, theirs)


def test_results_and_inputs_can_still_be_resized():
    x = torch.ones(4)
    assert compiled(lambda x: x + 1)(x).resize_(100)[:4].tolist() == [2] * 4
    assert x.resize_(100).shape == (100,)


@pytest.mark.parametrize(
    ("function", "index"),
    [
        (lambda x, i: x[i], 5),
        (lambda x, i: functional.embedding(i, x), -1),
        (lambda x, i: x.gather(0, i[None]), -1),
        (lambda x, i: x.index_select(0, i), 5),
        (lambda x, i: functional.cross_entropy(x[:1], i), 3),
    ],
)
def test_a_bad_index_raises_what_pytorch_does_and_names_the_line(function, index):
    x, index = torch.randn(5, 3), torch.tensor([index])
    with pytest.raises((IndexError, RuntimeError)) as theirs:
        function(x, index)
    with pytest.raises(theirs.type, match=r"test_backend\.py:\d+"):
        compiled(function)(x, index)


def test_tensors_with_no_memory():
    x = torch.ones(3, requires_grad=True)
    compiled(lambda x: x * 2)(x).backward(torch._efficientzerotensor(3))
    assert x.grad.tolist() == [0, 0, 0]
    double, x = compiled(lambda x: x * 2), torch.ones(3)
    double(x)
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="has no memory"):
        double(x)


def test_another_device_is_refused():
    with pytest.raises(Exception, match="runs on the CPU, but a tensor is on meta"):
        compiled(lambda x: x + 1)(torch.ones(2, device="meta"))


def test_dynamic_shapes_compile_once_and_slices_clamp():
    def function(x):
        return x[:4].softmax(0).sum(0) * x.shape[0]

    dynamic = compiled(function, dynamic=True)
    dynamic(torch.randn(7, 9))
    before = bg.stats().traces
    for shape in [(5, 2), (300, 17)]:
        assert_close(dynamic(x := torch.randn(shape)), function(x))
    assert bg.stats().traces == before
    assert_close(dynamic(x := torch.randn(3, 5)), function(x))


def test_lengths_from_data():
    def function(x):
        return x[x > 0].cumsum(0), x.nonzero(), torch.arange((x > 0).sum().item())

    whole = compiled(function)
    for x in (torch.randn(9), -torch.ones(9)):
        assert_close(whole(x), function(x))


@pytest.mark.parametrize("optimiser", [torch.optim.SGD, torch.optim.RMSprop])
def test_training_follows_eager_pytorch(optimiser):
    ours, batches = network(), [(images(size), torch.randint(32, (size,))) for size in (4, 4, 6, 7)]
    theirs = copy.deepcopy(ours)
    for model, function in ((ours, compiled(ours)), (theirs, theirs)):
        # A bias before batch norm has a gradient of rounding errors alone.
        stepper = optimiser([each for each in model.parameters() if each is not model[0].bias], lr=1e-3)
        for x, y in batches:
            functional.cross_entropy(function(x), y).backward()
            stepper.step()
            stepper.zero_grad()
    assert_close(ours.state_dict(), theirs.state_dict(), rtol=1e-3, atol=1e-4)


def test_several_forward_passes_and_a_retained_graph():
    def gradients(function, model):
        first, second = function(x), function(2 * x)
        first.sum().backward(retain_graph=True)
        (first * second).sum().backward()
        with pytest.raises(RuntimeError, match="second time"):
            first.sum().backward()
        return [each.grad for each in model.parameters()]

    model, x = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4)), torch.randn(5, 8)
    reference = copy.deepcopy(model)
    assert_close(gradients(compiled(model), model), gradients(reference, reference))


def test_a_weight_that_changed_before_the_backward_pass_is_noticed():
    model = nn.Linear(8, 8)
    result = compiled(model)(torch.randn(2, 8, requires_grad=True))
    with torch.no_grad():
        model.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_dropout_follows_the_seed_and_its_gradient_the_same_elements():
    drop, x = (
        compiled(lambda x: [functional.dropout(x, 0.25) for _ in range(2)]),
        torch.ones(20_000, requires_grad=True),
    )
    torch.manual_seed(1)
    (first, second), (later, _) = drop(x), drop(x)
    torch.manual_seed(1)
    assert torch.equal(drop(x)[0], first) and not torch.equal(first, second) and not torch.equal(first, later)
    assert abs((first == 0).float().mean() - 0.25) < 0.02 and abs(first.mean() - 1) < 0.02
    first.sum().backward()
    assert torch.equal(x.grad, first)


def test_autocast():
    model, x = nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.Linear(16, 4)), torch.randn(5, 8)
    with torch.autocast("cpu", torch.bfloat16):
        ours, theirs = compiled(model)(x), model(x)
    assert_close(ours, theirs, rtol=0, atol=2e-2)
    assert_close(*(torch.autograd.grad(y.sum(), model[0].weight) for y in (ours, theirs)), rtol=0, atol=5e-2)


def test_an_op_that_we_lack_runs_in_pytorch_with_one_warning():
    def function(x):
        return torch.lgamma(torch.lgamma(x * 2) + 3).sin()

    x, whole, before = torch.rand(6) + 1, compiled(function), bg.stats()
    with pytest.warns(UserWarning, match=r"aten\.lgamma\.default at test_backend\.py:\d+") as caught:
        assert_close(whole(x), function(x))
        assert_close(whole(x + 1), function(x + 1))
    assert len(caught) == 1
    assert bg.stats().eager_ops == before.eager_ops + 4 and bg.stats().kernel_launches > before.kernel_launches


def test_a_gradient_through_an_op_that_we_lack():
    def function(x):
        return torch.linalg.inv(x * 2 + 9 * torch.eye(3)).square().sum()

    x = torch.randn(3, 3, requires_grad=True)
    with pytest.warns(UserWarning, match="linalg"):
        ours = compiled(function)(x)
    assert_close(torch.autograd.grad(ours, x), torch.autograd.grad(function(x), x))
    with pytest.raises(torch.linalg.LinAlgError):
        compiled(function)((-4.5 * torch.eye(3)).requires_grad_())


def test_programs_run_on_pytorchs_threads_and_start_none():
    script = """
import os, torch
torch.set_num_threads(2)
x = torch.randn(512, 512)
function = torch.compile(lambda x: (x @ x).relu(), backend="brograph")
torch.testing.assert_close(function(x), (x @ x).relu(), rtol=0, atol=1e-3)
from brograph.runtime.counters import counters
from brograph.torch.threads import threads
assert counters.kernel_launches and threads(None) == 2 and threads(None).parallel
before = len(os.listdir("/proc/self/task"))
import brograph as bg
with bg.options(threads=2):
    (bg.asarray(x.numpy()) @ x.numpy()).realize()
assert len(os.listdir("/proc/self/task")) == before + 1, "brograph's own worker had been started"
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_threads_share_a_function():
    function, x = compiled(lambda x: (x @ x).relu()), torch.randn(256, 256)
    expected, results = function(x), []
    threads = [threading.Thread(target=lambda: results.extend(function(x) for _ in range(20))) for _ in range(4)]
    for each in threads:
        each.start()
    for each in threads:
        each.join()
    assert len(results) == 80 and all(torch.equal(each, expected) for each in results)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate(cache):
    from families import GROUPED, built

    model, prompt = built("AutoModelForCausalLM", "llama", **GROUPED).eval(), torch.tensor([[1, 5, 9, 7]])
    settings = {"max_new_tokens": 8, "min_new_tokens": 8, "do_sample": False, "cache_implementation": cache}
    expected, before = model.generate(prompt, **settings), bg.stats()
    model.forward = compiled(model.forward, fullgraph=False)
    assert torch.equal(model.generate(prompt, **settings), expected)
    assert bg.stats().kernel_launches > before.kernel_launches and bg.stats().eager_ops == before.eager_ops


def test_the_example(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["from_pytorch.py", str(tmp_path / "model.bgx")])
    runpy.run_path(str(Path(__file__).parents[3] / "examples/from_pytorch.py"), run_name="__main__")
    assert int(capsys.readouterr().out.split("labels ")[1].split("%")[0]) >= 95


def test_a_write_between_the_passes_to_what_eager_does_not_keep_changes_no_gradient():
    """At this size, the backward pass computes the activations again."""
    first, second, x = nn.Linear(16, 128), nn.Linear(128, 128), torch.randn(32768, 16)

    def loss(shift):
        y = first(x)
        for _ in range(2):
            y = second(functional.layer_norm(y, (128,)) + shift)
        return y.sin().mean()

    def gradients(function):
        shift = torch.ones(128)
        result = function(shift)
        shift.data.add_(1)
        return torch.autograd.grad(result, [first.weight, second.weight])

    assert_close(gradients(compiled(loss)), gradients(loss), atol=1e-5, rtol=1e-3)
