"""PyTorch cannot change a tensor, and `jit` follows what a function reads of PyTorch's."""

import numpy as np
import pytest

import brograph as bg

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.peers


@pytest.mark.parametrize("convert", ["from_dlpack", "as_tensor", "asarray", "tensor"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_writing_into_a_converted_tensor_changes_nothing(convert, dtype, tmp_path):
    bg.save_weights(tmp_path / "w.safetensors", {"w": bg.ones(2**20, dtype=dtype)})
    layer = bg.nn.LayerNorm(3, dtype=dtype)
    for tensor in (bg.load_weights(tmp_path / "w.safetensors")["w"], layer.state_dict()["weight"]):
        assert getattr(torch, convert)(tensor).add_(1)[0] == 2
        assert tensor.numpy()[0] == 1


def test_a_captured_pytorch_tensor_is_read_at_each_call():
    weight = torch.nn.Parameter(torch.ones(2))
    function = bg.jit(lambda x: x * bg.asarray(weight.detach()))
    function(np.ones(2, np.float32))
    with torch.no_grad():
        weight.mul_(3)
    assert function(np.ones(2, np.float32)).tolist() == [3, 3]


def test_pytorchs_random_numbers_are_drawn_at_each_call():
    function = bg.jit(lambda: bg.asarray(torch.rand(2)))
    torch.manual_seed(0)
    drawn = [function().tolist() for _ in range(3)]
    torch.manual_seed(0)
    assert drawn == [torch.rand(2).tolist() for _ in range(3)]
