"""Models of many families, through `torch.compile` and through `export`, against eager PyTorch."""

import copy
import re

import pytest

import brograph as bg

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")
from families import FAMILIES  # noqa: E402

pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("error:brograph")]
every_family = pytest.mark.parametrize("name", FAMILIES)
HEAVY = re.compile(r"aten::.*(mm$|matmul|linear|conv(olution|\dd)|attention|rnn|lstm|gru|transformer)")


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch.compiler.reset()
    # Otherwise lengths that happen to be equal share a symbol.
    with torch._dynamo.config.patch(allow_rnn=True), torch.fx.experimental._config.patch(use_duck_shape=False):
        yield


def without_heavy_ops(run):
    run()
    before = bg.stats()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        result = run()
    assert not {event.name for event in profile.events() if HEAVY.match(event.name)}
    assert bg.stats().eager_ops == before.eager_ops and bg.stats().kernel_launches > before.kernel_launches
    return result


def assert_close(ours, theirs, share=1e-4, scale=None):
    scale = theirs.abs().max().item() if scale is None else scale
    torch.testing.assert_close(ours, theirs, rtol=0, atol=share * scale)


def without_chance(model):
    """In training, so that batch norm takes its statistics, but with nothing dropped."""
    model.eval()
    for each in model.modules():
        if isinstance(each, torch.nn.modules.batchnorm._BatchNorm | torch.nn.RNNBase):
            each.train()
    return model


@every_family
def test_inference_with_dynamic_shapes(name):
    model, inputs = FAMILIES[name]()
    compiled, given, others = torch.compile(model.eval(), backend="brograph"), inputs(3, 12), inputs(5, 14)
    for first, second in zip(given, others, strict=True):
        torch._dynamo.maybe_mark_dynamic(first, [n for n in range(first.ndim) if first.shape[n] != second.shape[n]])
    with torch.no_grad():
        assert_close(without_heavy_ops(lambda: compiled(*given)), model(*given))
        traces = bg.stats().traces
        assert_close(compiled(*others), model(*others))
    assert bg.stats().traces == traces


@every_family
def test_gradients(name):
    model, inputs = FAMILIES[name]()
    reference, given = copy.deepcopy(without_chance(model)), inputs(3, 12)
    compiled, cotangent = torch.compile(model, backend="brograph"), torch.randn_like(reference(*given))

    def step(function):
        function.zero_grad()
        (result := function(*given)).backward(cotangent)
        return result

    assert_close(without_heavy_ops(lambda: step(compiled)), step(reference))
    largest = max(each.grad.abs().max().item() for each in reference.parameters() if each.grad is not None)
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        assert (ours.grad is None) == (theirs.grad is None)
        if theirs.grad is not None:
            # Some are zero but for rounding.
            assert_close(ours.grad, theirs.grad, 1e-3, theirs.grad.abs().max().item() + 1e-2 * largest)
    torch.testing.assert_close(model.state_dict(), reference.state_dict())


@every_family
def test_16_bit_floats(name):
    """No further from `float32` than twice PyTorch's own distance, and one rounding."""
    dtype = (torch.bfloat16, torch.float16)[list(FAMILIES).index(name) % 2]
    model, inputs = FAMILIES[name]()
    model = model.eval().to(dtype)
    given = [each.to(dtype) if each.is_floating_point() else each for each in inputs(3, 12)]
    compiled = torch.compile(model, backend="brograph")
    with torch.no_grad():
        ours, theirs = without_heavy_ops(lambda: compiled(*given)), model(*given)
        exact = model.float()(*(each.float() if each.is_floating_point() else each for each in given))
    assert ours.dtype == theirs.dtype
    assert (ours - exact).norm() <= 2 * (theirs - exact).norm() + torch.finfo(dtype).eps * exact.norm()


@every_family
def test_an_artifact(name, tmp_path):
    model, inputs = FAMILIES[name]()
    given = inputs(3, 12)
    shapes = torch.export.AdditionalInputs()
    shapes.add(given)
    # PyTorch fixes the length of what a recurrent layer reads.
    shapes.add(others := inputs(5, 12 if name == "lstm" else 14))
    bg.torch.export(model.eval(), given, dynamic_shapes=shapes).save(tmp_path / "model.bgx")
    program = bg.load(tmp_path / "model.bgx", compile=False)
    with torch.no_grad():
        for each in (given, others):
            assert_close(torch.tensor(program(*(tensor.numpy() for tensor in each)).numpy()), model(*each))
