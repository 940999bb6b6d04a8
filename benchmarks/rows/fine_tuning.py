"""What a way of training costs: the memory of fine-tuning DistilBERT, a step in two functions, and `checkpoint`."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.row import OURS, Metric, Row, Run, Setup
from benchmarks.rows import training

DISTILBERT = "distilbert/distilbert-base-uncased"
LEARNING_RATE = 2e-5
_IDS, _LABELS = np.random.default_rng(0).integers(1000, 30000, (16, 128)), np.arange(16) % 2
_HEAD = np.random.default_rng(0).standard_normal((2, 768), np.float32) * 0.02


def _distilbert_in_brograph(folder: Path, threads: int) -> Run:
    import brograph as bg
    from brograph import nn

    stored = bg.load_weights(folder / "model.safetensors")
    params = {
        name.removeprefix("distilbert."): bg.State(each)
        for name, each in stored.items()
        if name.startswith("distilbert.")
    }
    del stored
    model = nn.Module()
    model.body, model.head = params, bg.State(_HEAD)
    optimiser = bg.optim.AdamW(model.parameters(), LEARNING_RATE)

    def affine(name: str) -> list[Any]:
        return [params[f"{name}.{kind}"].value for kind in ("weight", "bias")]

    def loss(ids: Any, labels: Any) -> Any:
        x = bg.embedding(ids, params["embeddings.word_embeddings.weight"].value)
        x = x + params["embeddings.position_embeddings.weight"].value[: ids.shape[1]]
        x = bg.layer_norm(x, 768, *affine("embeddings.LayerNorm"), eps=1e-12)
        for layer in (f"transformer.layer.{number}" for number in range(6)):
            weights, biases = zip(
                *(affine(f"{layer}.attention.{part}_lin") for part in ("q", "k", "v", "out")), strict=True
            )
            named = dict(zip(("q_bias", "k_bias", "v_bias", "out_bias"), biases, strict=True))
            x = x + bg.multi_head_attention(x, *weights, num_heads=12, **named)
            x = bg.layer_norm(x, 768, *affine(f"{layer}.sa_layer_norm"), eps=1e-12)
            x = x + bg.linear(bg.gelu(bg.linear(x, *affine(f"{layer}.ffn.lin1"))), *affine(f"{layer}.ffn.lin2"))
            x = bg.layer_norm(x, 768, *affine(f"{layer}.output_layer_norm"), eps=1e-12)
        return bg.cross_entropy(bg.linear(x[:, 0], model.head.value), labels)

    @bg.jit
    def step(ids: Any, labels: Any) -> Any:
        value, grads = nn.value_and_grad(model, loss)(ids, labels)
        optimiser.step(bg.optim.clip_grad_norm(grads, 1.0)[0])
        return value

    return lambda: step(_IDS, _LABELS).numpy()


def _distilbert_in_torch(folder: Path, threads: int) -> Run:
    import torch
    import transformers

    torch.set_num_threads(threads)
    body, head = transformers.AutoModel.from_pretrained(folder).eval(), torch.tensor(_HEAD, requires_grad=True)
    params = [*body.parameters(), head]
    optimiser = torch.optim.AdamW(params, LEARNING_RATE, fused=True)

    def step() -> Any:
        logits = body(torch.from_numpy(_IDS)).last_hidden_state[:, 0] @ head.T
        (loss := torch.nn.functional.cross_entropy(logits, torch.from_numpy(_LABELS))).backward()
        torch.nn.utils.clip_grad_norm_(params, 1.0)
        optimiser.step()
        optimiser.zero_grad()
        return loss.detach().numpy()

    return step


def _distilbert_sides() -> dict[str, Setup]:
    from huggingface_hub import snapshot_download

    folder = Path(snapshot_download(DISTILBERT, allow_patterns=["config.json", "model.safetensors"]))
    return {OURS: partial(_distilbert_in_brograph, folder), "torch": partial(_distilbert_in_torch, folder)}


def _perceptron_step(in_two: bool, threads: int) -> Run:
    """With few rows and large weights, so that what is done to the weights counts most."""
    import brograph as bg
    from brograph import nn

    model = nn.Sequential(nn.Linear(784, 1024), bg.gelu, nn.Linear(1024, 1024), bg.gelu, nn.Linear(1024, 10))
    x = np.random.default_rng(0).standard_normal((64, 784), np.float32)
    return _stepper(model, lambda: bg.cross_entropy(model(x), np.arange(64) % 10), in_two, LEARNING_RATE)


def _gpt_step(in_two: bool, threads: int) -> Run:
    import brograph as bg
    from examples.gpt import GPT

    size = training.MAIN
    model = GPT(size.words, size.context, size.layers, size.width, size.heads)
    ids, labels = np.random.default_rng(0).integers(size.words, size=(2, size.batch, size.context))
    return _stepper(model, lambda: bg.cross_entropy(model(ids).flatten(0, 1), labels.flatten()), in_two, LEARNING_RATE)


def _stepper(model: Any, loss: Any, in_two: bool, rate: float) -> Run:
    import brograph as bg

    find, update = bg.nn.value_and_grad(model, loss), bg.optim.AdamW(model.parameters(), rate).step
    find, update = map(bg.jit, (find, update)) if in_two else (find, update)

    def step() -> Any:
        value, grads = find()
        update(grads)
        return value

    whole = step if in_two else bg.jit(step)
    return lambda: whole().numpy()


def _twelve_layers(recomputes: bool, threads: int) -> Run:
    import brograph as bg
    from brograph import nn

    layers = nn.ModuleList(nn.TransformerEncoderLayer(256, 4, 1024, 0, "gelu", batch_first=True) for _ in range(12))
    first = bg.asarray(np.random.default_rng(0).standard_normal((16, 256, 256), np.float32))

    def loss() -> Any:
        x = first
        for layer in layers:
            x = (bg.checkpoint(layer) if recomputes else layer)(x)
        return (x * first).mean()

    return _stepper(layers, loss, False, LEARNING_RATE)


def _both(setup: Any, other: str) -> dict[str, Setup]:
    return {OURS: partial(setup, True), other: partial(setup, False)}


ROWS = [
    Row("tuning/distilbert-memory", _distilbert_sides, metric=Metric.PEAK_MEMORY, tolerance=1e-3, rounds=1),
    Row("tuning/in-two/perceptron", partial(_both, _perceptron_step, "in one"), goal=1 / 1.3),
    Row(f"tuning/in-two/{training.MAIN.name}", partial(_both, _gpt_step, "in one"), goal=1 / 1.3),
    Row("tuning/checkpoint", partial(_both, _twelve_layers, "without"), goal=1 / 1.4, tolerance=1e-4, rounds=5),
    Row(
        "tuning/checkpoint-memory",
        partial(_both, _twelve_layers, "without"),
        metric=Metric.PEAK_MEMORY,
        tolerance=1e-4,
        rounds=1,
    ),
]
