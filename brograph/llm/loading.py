"""Finds a model, reads it, and quantises it if asked."""

import errno
import os
import re
from pathlib import Path
from typing import Any

import numpy as np

import brograph as bg
from brograph.frontend.gguf_file import is_gguf
from brograph.llm.from_folder import read_config, read_folder
from brograph.llm.from_gguf import read_gguf
from brograph.llm.model import Model, blamed_on, whole_number

# Many models were trained on contexts whose cache would take tens of gigabytes.
DEFAULT_CONTEXT = 8192
_HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:/(\w.*\.gguf))?")
_HUB_FILES = ["*config.json", "tokenizer.json", "chat_template.jinja", "model*.safetensors", "model*.index.json"]


def load(
    path_or_hub_id: str | os.PathLike[str],
    *,
    quantize: str | None = None,
    context: int | None = None,
    int8_activations: bool = True,
) -> Model:
    """A model from a GGUF file, a folder, or the hub (`owner/name` or `owner/name/file.gguf`).

    `quantize` is a format for the matrices that are floats. `context` is the most tokens that the cache holds: by
    default as many as the model was trained on, up to 8192. With `int8_activations`, a quantised model rounds as in
    llama.cpp: its activations to 8 bits and its cache to 16. A damaged or unsupported model raises `FormatError`.
    """
    if context is not None:
        context = whole_number("load", "context", context, 1)
    if quantize is not None:
        # Refuses an unknown format before anything is downloaded.
        bg.quantize(np.zeros((1, 256), np.float32), quantize)
    path = _locate(path_or_hub_id)
    with blamed_on(path):
        checkpoint = read_folder(path) if path.is_dir() else read_gguf(path)
    trained = checkpoint.config.context
    if context is not None and context > trained:
        raise ValueError(f"load: context is {context}, but {path} was trained on at most {trained} tokens")
    if quantize is not None:
        for name, weight in checkpoint.weights.items():
            checkpoint.weights[name] = _quantized(weight, quantize)
    return Model(path, checkpoint, context or min(trained, DEFAULT_CONTEXT), int8_activations)


def _quantized(weight: Any, format: str) -> Any:
    """A matrix whose rows are no whole number of the format's blocks gets "q8_0", or failing that stays as it is."""
    if isinstance(weight, bg.QuantizedTensor) or weight.ndim != 2:
        return weight
    block = 256 if format.endswith("_k") else 32 if format.startswith("q") else 1
    if weight.shape[1] % block == 0:
        return bg.quantize(weight, format)
    return weight if weight.shape[1] % 32 else bg.quantize(weight, "q8_0")


def _locate(source: str | os.PathLike[str]) -> Path:
    """A GGUF file, or a folder that has a `config.json`."""
    path = Path(source).expanduser()
    if not path.exists():
        found = _HUB_NAME.fullmatch(source) if isinstance(source, str) else None
        # `models/missing.gguf` is a mistyped path, and not a repository.
        if found is None or found[1].endswith(".gguf"):
            raise FileNotFoundError(errno.ENOENT, "No such file or folder, and not a name on the hub", str(path))
        path = _download(found[1], found[2])
    if (path / "config.json").exists():
        return path
    if path.is_dir():
        files = sorted(path.glob("*.gguf"))
        if len(files) != 1:
            held = f"but {len(files)} GGUF files: name one" if files else "and no GGUF file"
            raise bg.FormatError(f"{path}: holds no config.json {held}")
        path = files[0]
    if not is_gguf(path):
        raise bg.FormatError(f"{path}: not a GGUF file. For safetensors, name the folder that has config.json")
    return path


def _download(repository: str, file: str | None) -> Path:
    from huggingface_hub import errors, hf_hub_download, snapshot_download

    try:
        if file is not None:
            return Path(hf_hub_download(repository, file))
        snapshot = Path(hf_hub_download(repository, "config.json")).parent
        with blamed_on(repository):
            # Gigabytes of weights are not fetched for an architecture that would then be refused.
            read_config(snapshot)
        # The folder is named after its commit. The other files are to be of the one that was checked.
        return Path(snapshot_download(repository, revision=snapshot.name, allow_patterns=_HUB_FILES))
    except (errors.HfHubHTTPError, errors.EntryNotFoundError, errors.HFValidationError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise OSError(
            f"{repository}: not a file or folder, and the hub did not give its {file or 'config.json and weights'} "
            f"(name a GGUF file there as owner/name/file.gguf): {cause}"
        ) from error
