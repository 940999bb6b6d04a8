"""PyTorch's modules under `torch.compile`: our back end against the default one and against eager PyTorch."""

import itertools
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks import onnx_models, peers
from benchmarks.onnx_models import SMOLLM2, Inputs, image_inputs, prompt_inputs, token_inputs
from benchmarks.row import OURS, Metric, Row, Run, Setup
from benchmarks.rows import training
from benchmarks.rows.onnx import brograph_run

EAGER, DEFAULT = "torch", "torch.compile"


class Model(NamedTuple):
    kind: str
    name: str
    inputs: Callable[[], Inputs]
    onnx_file: Callable[[], Path]
    settings: tuple[tuple[str, Any], ...] = ()


MODELS = {
    "minilm": Model(
        "BertModel", "sentence-transformers/all-MiniLM-L6-v2", partial(token_inputs, 8, 128), onnx_models.minilm_xenova
    ),
    "resnet-50": Model(
        "ResNetForImageClassification", "microsoft/resnet-50", partial(image_inputs, 1), onnx_models.resnet_50
    ),
    "dinov2-small": Model("Dinov2Model", "facebook/dinov2-small", partial(image_inputs, 1), onnx_models.dinov2_small),
    "smollm2-prefill": Model(
        "LlamaForCausalLM", SMOLLM2, partial(prompt_inputs, 128), onnx_models.smollm2, (("use_cache", False),)
    ),
}


def _compiled(function: Any, side: str, freeze: bool = False) -> Any:
    import torch

    if side == DEFAULT:
        import torch._inductor.config

        torch._inductor.config.freezing = freeze
        return torch.compile(function)
    return function if side == EAGER else torch.compile(function, backend=OURS, options={"freeze": freeze})


def _at_its_best(module: Any, side: str) -> Any:
    """The peers' convolutions are faster with the channels last. Ours get the module as it comes."""
    import torch

    return module if side == OURS else module.to(memory_format=torch.channels_last)


def _inference(side: str, name: str, freeze: bool, threads: int) -> Run:
    import transformers

    torch, model = peers.torch_for_inference(threads), MODELS[name]
    transformers.logging.disable_progress_bar()
    module = getattr(transformers, model.kind).from_pretrained(model.name, dtype=torch.float32, **dict(model.settings))
    module = _compiled(_at_its_best(module, side), side, freeze)
    inputs = {key: torch.from_numpy(array) for key, array in model.inputs().items()}
    return lambda: module(**inputs)[0].numpy()


def _gpt(size: training.Size) -> tuple[Any, list[tuple[np.ndarray, np.ndarray]]]:
    from benchmarks.torch_gpt import GPT

    batches = list(itertools.islice(training._batches(size), training.BATCHES))
    return GPT(size.words, size.context, size.layers, size.width, size.heads), batches


def _resnet_18() -> tuple[Any, list[tuple[np.ndarray, np.ndarray]]]:
    import torch
    from transformers import ResNetConfig, ResNetModel

    class Classifier(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            config = ResNetConfig(layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512])
            self.body, self.head = ResNetModel(config), torch.nn.Linear(512, 100)

        def forward(self, images: Any) -> Any:
            return self.head(self.body(images).pooler_output.flatten(1))

    random = np.random.default_rng(0)
    batches = [(random.standard_normal((16, 3, 128, 128), np.float32), random.integers(100, size=16)) for _ in range(8)]
    return Classifier(), batches


TRAINED = {size.name: partial(_gpt, size) for size in (training.MAIN, training.LARGE)} | {"resnet-18": _resnet_18}


def _training(side: str, name: str, threads: int) -> Run:
    """The forward and backward passes are compiled, and every side has PyTorch's fused AdamW."""
    import torch

    torch.set_num_threads(threads)
    torch.manual_seed(0)
    module, batches = TRAINED[name]()
    module, turns = _at_its_best(module, side), itertools.cycle(batches)
    optimiser = torch.optim.AdamW(module.parameters(), 1e-5, fused=True)
    loss_of = _compiled(lambda x, y: torch.nn.functional.cross_entropy(module(x).flatten(0, -2), y.flatten()), side)

    def step() -> np.ndarray:
        loss = loss_of(*map(torch.from_numpy, next(turns)))
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        return loss.detach().numpy()

    return step


def _sides(setup: Callable[..., Run], *given: Any, names: tuple[str, ...] = (OURS, EAGER, DEFAULT)) -> dict[str, Setup]:
    return {side: partial(setup, side, *given) for side in names}


def _against_import(name: str) -> dict[str, Setup]:
    return {
        OURS: partial(_inference, OURS, name, True),
        "our ONNX import": partial(brograph_run, MODELS[name].onnx_file(), MODELS[name].inputs()),
    }


def _trained_a_little(name: str) -> dict[str, Setup]:
    return {side: partial(training._after_three_steps, setup) for side, setup in _sides(_training, name).items()}


def _inference_rows(name: str) -> list[Row]:
    row = partial(Row, tolerance=1e-3)
    first_calls = partial(_sides, _inference, name, False, names=(OURS, DEFAULT))
    return [
        row(f"torch/default/{name}", partial(_sides, _inference, name, False), goal=1.1),
        row(f"torch/frozen/{name}", partial(_sides, _inference, name, True), goal=1.25),
        row(f"torch/frozen-or-onnx/{name}", partial(_against_import, name), goal=1 / 1.1),
        row(f"torch/first-call/{name}", first_calls, goal=4, metric=Metric.FIRST_CALL),
    ]


def _training_rows(name: str) -> list[Row]:
    row = partial(Row, tolerance=1e-3)
    return [
        row(f"torch/train/{name}", partial(_trained_a_little, name), goal=1.3),
        row(f"torch/train-memory/{name}", partial(_sides, _training, name), metric=Metric.PEAK_MEMORY, rounds=1),
    ]


ROWS = [
    *(row for name in MODELS for row in _inference_rows(name)),
    *(row for name in TRAINED for row in _training_rows(name)),
]
