"""Models as PyTorch's exporters write them, and the example that labels a photo."""

import importlib
from pathlib import Path

import numpy as np
import pytest
from onnx_models import assert_close, random

import brograph as bg
import brograph.onnx

pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("ignore")]


def export(forward, module, inputs, axes, path, dynamo=False):
    """`axes` names the dynamic axes of each input. Gives `forward` as a function of arrays."""
    import torch

    class Wrapper(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.module = module

        def forward(self, *tensors):
            return forward(*tensors)

    names = [f"input{number}" for number in range(len(inputs))]
    dynamic = {"dynamic_shapes": (tuple(axes),)} if dynamo else {"dynamic_axes": dict(zip(names, axes, strict=True))}
    tensors = tuple(map(torch.from_numpy, inputs))
    torch.onnx.export(Wrapper().eval(), tensors, path, input_names=names, dynamo=dynamo, **dynamic)
    return torch.no_grad()(lambda *arrays: [each.numpy() for each in forward(*map(torch.from_numpy, arrays))])


@pytest.mark.parametrize("dynamo", [False, True])
def test_one_program_serves_a_decoder_with_a_cache(dynamo, tmp_path):
    import torch
    from transformers import DynamicCache, LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    llama = LlamaForCausalLM(LlamaConfig(vocab_size=50, num_hidden_layers=1, **sizes)).eval()

    def step(ids, mask, keys, values):
        cache = DynamicCache()
        cache.update(keys, values, 0)
        logits = llama(ids, attention_mask=mask, past_key_values=cache).logits
        return logits, cache.layers[0].keys, cache.layers[0].values

    def inputs(batch, new, past):
        ids = np.random.default_rng(0).integers(0, 50, (batch, new))
        return (
            ids,
            np.ones((batch, past + new), np.int64),
            random(batch, 2, past, 16),
            random(batch, 2, past, 16, seed=1),
        )

    axes = [{0: "batch", 1: "new"}, {0: "batch", 1: "total"}, {0: "batch", 2: "past"}, {0: "batch", 2: "past"}]
    expected = export(step, llama, inputs(2, 3, 4), axes, tmp_path / "model.onnx", dynamo)
    program, eager_ops = brograph.onnx.load(tmp_path / "model.onnx").compile(), bg.stats().eager_ops
    for lengths in [(1, 5, 0), (1, 1, 5), (3, 2, 9)]:
        assert_close(program(*inputs(*lengths)), expected(*inputs(*lengths)), 1e-4)
    assert bg.stats().eager_ops == eager_ops


def test_the_example_labels_a_photo_as_transformers_does(tmp_path, capsys, monkeypatch):
    import torch
    from PIL import Image
    from transformers import AutoModelForImageClassification, ConvNextImageProcessorPil

    resnet = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").eval()
    processor = ConvNextImageProcessorPil.from_pretrained("microsoft/resnet-50")
    resnet.config.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    expected = export(
        lambda x: [resnet(x).logits], resnet, [random(1, 3, 224, 224)], [{0: "n"}], tmp_path / "model.onnx"
    )
    photo = Image.effect_mandelbrot((400, 300), (-2, -1.2, 1, 1.2), 60).convert("RGB")
    photo.save(tmp_path / "photo.png")
    [logits] = expected(processor(photo, return_tensors="np").pixel_values)
    chances, classes = torch.from_numpy(logits[0]).softmax(0).topk(3)

    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    example = importlib.import_module("classify")
    capsys.readouterr()
    example.main([str(tmp_path / "photo.png"), "--model", str(tmp_path), "--top", "3"])
    rows = [line.strip().split("%  ") for line in capsys.readouterr().out.splitlines()]
    assert [label for _, label in rows] == [resnet.config.id2label[each] for each in classes.tolist()]
    np.testing.assert_allclose([float(percent) for percent, _ in rows], chances * 100, atol=0.1)
