"""Small models of several families with random weights, each with what its export needs."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from onnx_models import random


class Architecture(NamedTuple):
    model: object
    # Takes the symbolic lengths.
    inputs: Callable
    axes: dict
    # Those to export with, and then those to run with.
    lengths: list
    forward: Callable = lambda model, **inputs: model(**inputs)[0]


def _ids(*shape):
    return np.random.default_rng(0).integers(0, 100, shape)


def _padding_mask(batch, length):
    mask = np.ones((batch, length), np.int64)
    mask[1:, length // 2 + 1 :] = 0
    return mask


def mobilenet(size=64, depth_multiplier=0.35):
    import torch
    from transformers import MobileNetV2Config, MobileNetV2ForImageClassification

    model = MobileNetV2ForImageClassification(MobileNetV2Config(depth_multiplier=depth_multiplier, num_labels=100))
    # Without real statistics, the signal dies out in the first few layers.
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = None
    model.train()(torch.from_numpy(random(4, 3, size, size)))
    axes = {"pixel_values": {0: "batch"}}
    return Architecture(model, lambda batch: {"pixel_values": random(batch, 3, size, size)}, axes, [(2,), (1,), (3,)])


def vit(size=64, width=64):
    from transformers import ViTConfig, ViTForImageClassification

    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": width // 32}
    model = ViTForImageClassification(ViTConfig(image_size=size, num_hidden_layers=2, num_labels=100, **sizes))
    axes = {"pixel_values": {0: "batch"}}
    return Architecture(model, lambda batch: {"pixel_values": random(batch, 3, size, size)}, axes, [(2,), (1,), (3,)])


def t5(width=64):
    from transformers import T5Config, T5ForConditionalGeneration

    sizes = {"d_model": width, "d_ff": 2 * width, "d_kv": 32, "num_heads": width // 32, "num_layers": 2}
    model = T5ForConditionalGeneration(T5Config(vocab_size=100, feed_forward_proj="gated-gelu", **sizes))

    def inputs(batch, source, target):
        return {
            "input_ids": _ids(batch, source),
            "attention_mask": _padding_mask(batch, source),
            "decoder_input_ids": _ids(batch, target),
        }

    source = {0: "batch", 1: "source"}
    axes = {"input_ids": source, "attention_mask": source, "decoder_input_ids": {0: "batch", 1: "target"}}
    lengths = [(2, 7, 5), (1, 64, 32), (3, 9, 1)]
    return Architecture(model, inputs, axes, lengths, lambda model, **inputs: model(**inputs, use_cache=False).logits)


def qwen_with_cache(width=128):
    from transformers import DynamicCache, Qwen2Config, Qwen2ForCausalLM

    heads = {"num_attention_heads": width // 32, "num_key_value_heads": 2}
    model = Qwen2ForCausalLM(
        Qwen2Config(vocab_size=100, num_hidden_layers=2, hidden_size=width, intermediate_size=3 * width, **heads)
    )
    names = ["keys0", "values0", "keys1", "values1"]

    def inputs(batch, new, past):
        cache = {name: random(batch, 2, past, 32, seed=seed) for seed, name in enumerate(names)}
        return {"ids": _ids(batch, new), "mask": _padding_mask(batch, past + new), **cache}

    def step(model, ids, mask, **past):
        cache = DynamicCache()
        for layer in range(2):
            cache.update(past[f"keys{layer}"], past[f"values{layer}"], layer)
        logits = model(ids, attention_mask=mask, past_key_values=cache).logits
        return logits, *(each for layer in cache.layers for each in (layer.keys, layer.values))

    axes = {"ids": {0: "batch", 1: "new"}, "mask": {0: "batch", 1: "total"}}
    axes |= {name: {0: "batch", 2: "past"} for name in names}
    return Architecture(model, inputs, axes, [(2, 3, 4), (1, 1, 200), (1, 5, 0), (3, 2, 9)], step)
