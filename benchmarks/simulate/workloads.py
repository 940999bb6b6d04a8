"""The programs that are simulated, with their inputs."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import brograph as bg
from benchmarks import gguf_models, onnx_models
from benchmarks.rows import training

Call = tuple[bg.Program, tuple[Any, ...]]


def _bert_base() -> Call:
    from huggingface_hub import snapshot_download

    from examples.minilm import TOKENS, Bert

    folder = snapshot_download("google-bert/bert-base-uncased", allow_patterns=["config.json", "model.safetensors"])
    bert = Bert.load(Path(folder))
    # This checkpoint has older names.
    names = {
        name: name.removeprefix("bert.").replace(".gamma", ".weight").replace(".beta", ".bias") for name in bert.weights
    }
    bert = Bert(bert.config, {names[name]: weight for name, weight in bert.weights.items()})
    return bg.compile(bert.hidden_states, TOKENS, TOKENS, TOKENS), tuple(onnx_models.token_inputs(8, 128).values())


def _training_step(size: training.Size) -> Call:
    from examples.gpt import GPT, training_step

    model = GPT(size.words, size.context, size.layers, size.width, size.heads)
    batch = tuple(np.random.default_rng(0).integers(size.words, size=(2, size.batch, size.context)))
    return bg.compile(training_step(model, bg.optim.AdamW(model.parameters(), training.LEARNING_RATE)), *batch), batch


def _resnet_50() -> Call:
    import brograph.onnx

    return brograph.onnx.load(onnx_models.resnet_50()).compile(), tuple(onnx_models.image_inputs(1).values())


def _token(kind: str, known: int) -> Call:
    from brograph import llm
    from brograph.llm.engine.network import Network
    from brograph.llm.engine.scheduler import PAGE_LENGTH

    pages, decoder = known // PAGE_LENGTH + 1, llm.load(gguf_models.model_file(kind, gguf_models.RANDOM))._decoder
    inputs = [[1000]], [[known, 0, *range(pages)]], [0]
    return Network(decoder, pages, PAGE_LENGTH, int8_activations=True).program, tuple(map(np.int64, inputs))


WORKLOADS: dict[str, Callable[[], Call]] = {
    "bert-base/8x128": _bert_base,
    **{f"train/{size.name}": partial(_training_step, size) for size in (training.MAIN, training.LARGE)},
    "resnet-50/1": _resnet_50,
    "random-1b-q4_k/token": partial(_token, "Q4_K", 128),
    "random-1b-q4_k/token-at-2000": partial(_token, "Q4_K", 2000),
}
