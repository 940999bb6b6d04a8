"""Real ONNX files, downloaded or exported once and then kept in the user's cache folder.

`python -m benchmarks.onnx_models` makes them all and prints their paths.
"""

import tempfile
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs

Inputs = dict[str, np.ndarray]

VOCABULARY = 30522
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def token_inputs(batch: int, seq: int) -> Inputs:
    return {
        "input_ids": np.random.default_rng(0).integers(VOCABULARY, size=(batch, seq), dtype=np.int64),
        "attention_mask": np.ones((batch, seq), np.int64),
        "token_type_ids": np.zeros((batch, seq), np.int64),
    }


def prompt_inputs(length: int) -> Inputs:
    return {"input_ids": token_inputs(1, length)["input_ids"]}


def image_inputs(batch: int) -> Inputs:
    return {"pixel_values": np.random.default_rng(0).standard_normal((batch, 3, 224, 224), np.float32)}


def audio_inputs(batch: int) -> Inputs:
    """Thirty seconds as a mel spectrogram, the only length that Whisper takes."""
    return {"input_features": np.random.default_rng(0).uniform(-1, 1, (batch, 80, 3000)).astype(np.float32)}


def export(
    model: Any,
    inputs: Inputs,
    axes: Mapping[str, Mapping[int, str]],
    file: Path,
    *,
    dynamo: bool,
    forward: Callable[..., Any] = lambda model, **inputs: model(**inputs)[0],
) -> None:
    """Exports `forward(model, **inputs)` with PyTorch's new exporter or its old one. `axes` names the dynamic axes."""
    import torch

    class Positional(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, *tensors: Any) -> Any:
            return forward(self.model, **dict(zip(inputs, tensors, strict=True)))

    tensors = tuple(map(torch.from_numpy, inputs.values()))
    options: dict[str, Any] = {"dynamic_axes": axes, "opset_version": 17}
    if dynamo:
        options = {"dynamic_shapes": (tuple(axes.get(name) for name in inputs),), "external_data": False}
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(
            Positional().eval(), tensors, file, input_names=list(inputs), dynamo=dynamo, verbose=False, **options
        )


def cached(make: Callable[[Path], None]) -> Callable[[], Path]:
    """Turns a function that writes a file into one that returns its path, and writes it only the first time."""

    def path() -> Path:
        folder = platformdirs.user_cache_path("brograph-benchmarks", ensure_exists=True)
        file = folder / f"{make.__name__}.onnx"
        if not file.exists():
            # Renamed into place, so that an export that is interrupted leaves nothing.
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                make(Path(scratch, file.name))
                Path(scratch, file.name).replace(file)
        return file

    return path


def _xenova(name: str) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{name}.onnx"))


def minilm_xenova() -> Path:
    return _xenova("model")


def minilm_quantized() -> Path:
    return _xenova("model_quantized")


@cached
def minilm_exported(file: Path) -> None:
    from transformers import BertModel

    model = BertModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2", add_pooling_layer=False)
    inputs = token_inputs(2, 16)
    export(model, inputs, {name: {0: "batch", 1: "seq"} for name in inputs}, file, dynamo=True)


@cached
def minilm_optimized(file: Path) -> None:
    """The Xenova file after ONNX Runtime's transformer optimiser, which leaves `com.microsoft` ops."""
    from onnxruntime.transformers.optimizer import optimize_model

    optimize_model(str(minilm_xenova()), "bert", num_heads=12, hidden_size=384).save_model_to_file(str(file))


@cached
def resnet_50(file: Path) -> None:
    from transformers import ResNetForImageClassification

    model = ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    export(model, image_inputs(2), {"pixel_values": {0: "batch"}}, file, dynamo=False)


@cached
def whisper_encoder(file: Path) -> None:
    from transformers import WhisperModel

    model = WhisperModel.from_pretrained("openai/whisper-tiny").encoder
    export(model, audio_inputs(2), {"input_features": {0: "batch"}}, file, dynamo=False)


@cached
def dinov2_small(file: Path) -> None:
    from transformers import Dinov2Model

    model = Dinov2Model.from_pretrained("facebook/dinov2-small")
    export(model, image_inputs(2), {"pixel_values": {0: "batch"}}, file, dynamo=False)


@cached
def smollm2(file: Path) -> None:
    """The logits of a prompt, with no cache."""
    import torch
    from transformers import LlamaForCausalLM

    model = LlamaForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32, use_cache=False)
    export(model, prompt_inputs(16), {"input_ids": {1: "seq"}}, file, dynamo=True)


if __name__ == "__main__":
    for each in (
        minilm_xenova,
        minilm_quantized,
        minilm_optimized,
        minilm_exported,
        resnet_50,
        whisper_encoder,
        dinov2_small,
        smollm2,
    ):
        print(each())
