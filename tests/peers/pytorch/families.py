"""Small models with random weights, one of each family. Each gives its module and a maker of its inputs.

A maker takes a batch size and a length, which it may turn into the size of an image or ignore.
"""

import functools
import importlib.machinery
import importlib.util
import sys
from unittest import mock

import torch
import transformers
from torch import nn
from torch.nn import functional

FAMILIES = {}
WORDS = 99


def family(function):
    FAMILIES[function.__name__] = function
    return function


class Picked(nn.Module):
    """A model of transformers, with positional inputs and one result."""

    def __init__(self, model, names, result, **fixed):
        super().__init__()
        self.model, self.names, self.result, self.fixed = model, names, result, fixed

    def forward(self, *inputs):
        return getattr(self.model(**dict(zip(self.names, inputs, strict=True)), **self.fixed), self.result)


def ids(batch, length):
    return torch.randint(3, WORDS, (batch, length))


def padded_text(batch, length):
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[0, -3:] = 0
    return ids(batch, length), mask


def images(batch, _length, size=32):
    return (torch.randn(batch, 3, size, size),)


def images_of_any_size(batch, length):
    return images(batch, length, 4 * length)


def built(kind, name, **settings):
    return getattr(transformers, kind).from_config(transformers.AutoConfig.for_model(name, **settings))


SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
TEXT = {**SMALL, "vocab_size": WORDS, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
GROUPED = {**TEXT, "num_key_value_heads": 2}
EXPERTS = {**GROUPED, "num_hidden_layers": 1, "num_experts_per_tok": 2}


def encoder(name, **settings):
    model = built("AutoModel", name, **settings)
    return Picked(model, ("input_ids", "attention_mask"), "last_hidden_state"), padded_text


def decoder(name, **settings):
    model = built("AutoModelForCausalLM", name, **settings)
    return Picked(model, ("input_ids",), "logits", use_cache=False), lambda batch, length: (ids(batch, length),)


def translator(name, **settings):
    model = built("AutoModelForSeq2SeqLM", name, **settings)
    picked = Picked(model, ("input_ids", "attention_mask", "decoder_input_ids"), "logits", use_cache=False)
    return picked, lambda batch, length: (*padded_text(batch, length), ids(batch, length - 3))


def seer(name, **settings):
    return Picked(built("AutoModel", name, **settings), ("pixel_values",), "last_hidden_state"), images


@functools.cache
def timm():
    """Its models need nothing of torchvision, whose wheels each fit one build of PyTorch."""
    if importlib.util.find_spec("torchvision") is not None:
        return importlib.import_module("timm")
    names = ["", ".ops", ".ops.misc", ".transforms", ".transforms.functional", ".datasets", ".models"]
    stand_ins = {f"torchvision{name}": mock.MagicMock() for name in [*names, ".models.feature_extraction"]}
    stand_ins["torchvision.ops.misc"].FrozenBatchNorm2d = type("FrozenBatchNorm2d", (nn.Module,), {})
    sys.modules.update(stand_ins)
    try:
        return importlib.import_module("timm")
    finally:
        for name in stand_ins:
            del sys.modules[name]


def of_timm(name, make=images, **settings):
    return timm().create_model(name, num_classes=10, **settings), make


def add(name, make, *arguments, **settings):
    FAMILIES[name] = functools.partial(make, *(arguments or [name]), **settings)


add("bert", encoder, **TEXT)
add("distilbert", encoder, vocab_size=WORDS, dim=32, n_layers=2, n_heads=4, hidden_dim=48)
add("deberta-v2", encoder, **TEXT, relative_attention=True, pos_att_type=["p2c", "c2p"], position_buckets=8)
add("modernbert", encoder, **TEXT, cls_token_id=1, sep_token_id=2, local_attention=8)
add("gpt2", decoder, vocab_size=WORDS, n_embd=32, n_layer=2, n_head=4, bos_token_id=1, eos_token_id=2)
add("llama", decoder, **GROUPED)
add("gemma2", decoder, **GROUPED, head_dim=8, sliding_window=6)
add("bloom", decoder, vocab_size=WORDS, hidden_size=32, n_layer=2, n_head=4)
add("mixtral", decoder, **EXPERTS, num_local_experts=4)
add("qwen3_moe", decoder, **EXPERTS, num_experts=4, moe_intermediate_size=16, head_dim=8)
add("t5", translator, vocab_size=WORDS, d_model=32, d_kv=8, d_ff=48, num_layers=1, num_heads=4)
HALVES = {"layers": 1, "attention_heads": 4, "ffn_dim": 48}
BOTH_HALVES = {f"{half}_{name}": value for half in ("encoder", "decoder") for name, value in HALVES.items()}
add("bart", translator, vocab_size=WORDS, d_model=32, **BOTH_HALVES)
add("vit", seer, **SMALL, image_size=32, patch_size=8)
add("dinov2", seer, hidden_size=32, num_hidden_layers=1, num_attention_heads=4, image_size=56, patch_size=8)
add("swin", seer, image_size=32, patch_size=2, embed_dim=16, depths=[2, 1], num_heads=[2, 2], window_size=4)
add("segformer", seer, num_encoder_blocks=2, depths=[1, 1], hidden_sizes=[16, 32], num_attention_heads=[1, 2])
add("resnet", of_timm, "test_resnet", images_of_any_size)
add("efficientnet", of_timm, "test_efficientnet")
add("convnext", of_timm, "test_convnext")
add("nfnet", of_timm, "test_nfnet")
add("mixer", of_timm, "mixer_s16_224", img_size=32)


@family
def whisper():
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    sizes = {"vocab_size": WORDS, "d_model": 32, "num_mel_bins": 8, "max_source_positions": 20}
    model = built("AutoModelForSpeechSeq2Seq", "whisper", **sizes, **BOTH_HALVES, **tokens)
    picked = Picked(model, ("input_features", "decoder_input_ids"), "logits", use_cache=False)
    return picked, lambda batch, length: (torch.randn(batch, 8, 40), ids(batch, length))


@family
def wav2vec2():
    front = {"conv_dim": (16, 16), "conv_stride": (5, 2), "conv_kernel": (10, 3), "num_conv_pos_embeddings": 8}
    model = built("AutoModel", "wav2vec2", **SMALL, **front, num_conv_pos_embedding_groups=2, mask_time_prob=0.0)
    return Picked(model, ("input_values",), "last_hidden_state"), lambda batch, n: (torch.randn(batch, 20 * n),)


class Function(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def sequences(batch, length):
    return (torch.randn(batch, length, 16),)


def recurrent(kind, **settings):
    layers = {"cells": getattr(nn, kind)(16, 24, batch_first=True, **settings), "head": nn.LazyLinear(5)}
    model = Function(lambda self, x: self.head(self.cells(x)[0]), **layers)
    model(*sequences(1, 1))
    return model, sequences if kind == "LSTM" else lambda batch, _: sequences(batch, 4)


add("lstm", recurrent, "LSTM", num_layers=2, bidirectional=True)
add("gru", recurrent, "GRU")


@family
def transformer():
    model = nn.Transformer(16, 4, 1, 1, 32, batch_first=True)
    return model, lambda batch, length: (*sequences(batch, length), *sequences(batch, length - 3))


@family
def unet():
    def forward(self, x):
        skip = self.first(x)
        low = self.middle(functional.max_pool2d(skip, 2))
        wide = functional.interpolate(low, scale_factor=2, mode="bilinear")
        return self.last(torch.cat([skip, self.up(low), wide], 1))

    first = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1, padding_mode="reflect"), nn.GroupNorm(2, 8), nn.SiLU())
    middle = nn.Sequential(nn.Conv2d(8, 16, 3, padding=1), nn.InstanceNorm2d(16, affine=True), nn.LeakyReLU())
    parts = {"first": first, "middle": middle, "up": nn.ConvTranspose2d(16, 8, 2, 2), "last": nn.Conv2d(32, 2, 1)}
    return Function(forward, **parts), images_of_any_size


@family
def video():
    layers = nn.Conv3d(3, 8, 3), nn.BatchNorm3d(8), nn.ReLU(), nn.MaxPool3d(2), nn.AdaptiveAvgPool3d(1), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(8, 4)), lambda batch, length: (torch.randn(batch, 3, length, 8, 8),)


@family
def spectrogram():
    def forward(self, x):
        spectrum = torch.stft(x.float(), 32, 8, window=torch.hann_window(32), return_complex=True)
        return self.layers((spectrum.abs() + 1).log().to(x.dtype))

    layers = nn.Sequential(nn.Conv1d(17, 16, 3, dilation=2), nn.GLU(1), nn.ConvTranspose1d(8, 4, 4, 2))
    return Function(forward, layers=layers), lambda batch, length: (torch.randn(batch, 16 * length),)


def graphs(batch, length):
    return torch.randn(batch * length, 16), torch.randint(batch * length, (2, 7 * length + 1))


@family
def graph_convolution():
    def forward(self, x, edges):
        source, target = edges
        degree = x.new_ones(x.shape[0]).index_add(0, target, x.new_ones(target.shape[0]))
        x = self.layer(x)
        messages = x[source] * (degree[source] * degree[target]).rsqrt()[:, None]
        return torch.relu(x.index_add(0, target, messages))

    return Function(forward, layer=nn.Linear(16, 8)), graphs


@family
def graph_attention():
    def forward(self, x, edges):
        (source, target), x = edges, self.layer(x)
        scores = functional.leaky_relu(self.score(torch.cat([x[source], x[target]], 1)))[:, 0]
        peaks = scores.new_zeros(x.shape[0]).scatter_reduce(0, target, scores.detach(), "amax", include_self=False)
        weights = (scores - peaks[target]).exp()
        weights = weights / torch.zeros_like(peaks).scatter_add(0, target, weights)[target]
        return torch.zeros_like(x).scatter_add(0, target[:, None].expand(-1, 8), weights[:, None] * x[source])

    return Function(forward, layer=nn.Linear(16, 8), score=nn.Linear(16, 1)), graphs


@family
def dlrm():
    def forward(self, dense, items, offsets):
        features = torch.stack([self.bottom(dense), *(bag(items, offsets) for bag in self.bags)], 1)
        rows, columns = torch.triu_indices(4, 4, 1)
        return torch.sigmoid(self.top((features @ features.mT)[:, rows, columns]))

    def inputs(batch, length):
        return torch.randn(batch, 5), torch.randint(WORDS, (batch * length + 1,)), torch.arange(batch) * length

    bags = nn.ModuleList(nn.EmbeddingBag(WORDS, 8, mode=mode) for mode in ("sum", "mean", "max"))
    return Function(forward, bottom=nn.Linear(5, 8), bags=bags, top=nn.Linear(6, 1)), inputs


@family
def two_towers():
    def forward(self, users, items):
        users, items = self.users(users).mean(1), self.items(items).amax(1)
        return functional.log_softmax(functional.normalize(users) @ functional.normalize(items).T / 0.5, 1)

    towers = {name: nn.Sequential(nn.Embedding(WORDS, 16, 0), nn.Linear(16, 8)) for name in ("users", "items")}
    return Function(forward, **towers), lambda batch, length: (ids(batch, length), ids(batch, length))
