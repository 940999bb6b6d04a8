"""Finds a model, reads it, and quantises it if asked."""

import dataclasses
import errno
import functools
import os
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import numpy as np

import brograph as bg
from brograph.formats.gguf_file import is_gguf
from brograph.llm import adapter as peft
from brograph.llm.checkpoint import Checkpoint
from brograph.llm.from_folder import read_config, read_folder
from brograph.llm.from_gguf import part_names, read_gguf
from brograph.llm.model import Model
from brograph.llm.options import whole_number
from brograph.llm.settings import blamed_on
from brograph.llm.text.folder import read_text
from brograph.llm.weights import Weight, is_kept_exact
from brograph.system.interrupts import uninterrupted
from brograph.system.mapping import refuse_lfs_pointer

# Many models were trained on contexts whose cache would take tens of gigabytes.
DEFAULT_CONTEXT = 8192
DEFAULT_PARALLEL = 8
_HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:/(\w.*\.gguf))?")
_HUB_FILES = ["*config.json", "tokenizer.json", "special_tokens_map.json", "added_tokens.json", "*.jinja"]
_HUB_FILES += ["model*.safetensors", "model*.index.json", peft.WEIGHTS_FILE]


def load(
    path_or_hub_id: str | os.PathLike[str],
    *,
    quantize: str | None = None,
    context: int | None = None,
    int8_activations: bool = True,
    adapter: str | os.PathLike[str] | None = None,
    ignore: str | Iterable[str] = (),
    parallel: int = DEFAULT_PARALLEL,
) -> Model:
    """A model from a GGUF file, a folder, or the hub (`owner/name` or `owner/name/file.gguf`).

    `quantize` is a format for the matrices of a float model. `context` is the most tokens of a sequence: by default as
    many as the model is meant for, up to 8192. Up to `parallel` generations run at once. With `int8_activations`, a
    quantised model rounds as in llama.cpp: its activations to 8 bits and its cache to 16. `adapter` is a PEFT LoRA
    folder to merge, by default one in the model's own folder. A damaged or unsupported model raises `FormatError`, as
    does a setting that is not known, unless `ignore` names it.
    """
    if context is not None:
        context = whole_number("load", "context", context, 1)
    parallel = whole_number("load", "parallel", parallel, 1)
    if quantize is not None:
        # Refuses an unknown format before anything is downloaded.
        bg.quantize(np.zeros((1, 256), np.float32), quantize)
    ignore = frozenset([ignore] if isinstance(ignore, str) else ignore)
    found = _locate(path_or_hub_id, "config.json", ignore)
    path = _model_in(found)
    # Each weight is rearranged once, which NumPy does sooner than a kernel is compiled.
    with bg.options(eager=True):
        with blamed_on(path):
            checkpoint = read_folder(path, ignore) if path.is_dir() else read_gguf(path, ignore)
        if adapter is not None:
            checkpoint = _adapted(checkpoint, _locate(adapter, peft.CONFIG_FILE, ignore), ignore)
        elif (found / peft.CONFIG_FILE).exists():
            checkpoint = _adapted(checkpoint, found, ignore)
        trained, weights = checkpoint.decoder.context, checkpoint.decoder.weights
        if context is not None and context > trained:
            raise ValueError(f"load: context is {context}, but {path} was trained on at most {trained} tokens")
        formats = {each.format for each in weights.values() if isinstance(each, bg.QuantizedTensor)}
        if quantize is not None and formats - {quantize}:
            held = ", ".join(sorted(formats))
            raise ValueError(f"load: quantize is {quantize!r}, but {path} is quantised already ({held}): leave it out")
        for name in weights:
            weights[name] = _finished(weights[name], None if is_kept_exact(name) else quantize)
    return Model(path, checkpoint, context or min(trained, DEFAULT_CONTEXT), int8_activations, parallel)


def _adapted(checkpoint: Checkpoint, folder: Path, ignore: Collection[str]) -> Checkpoint:
    with blamed_on(folder):
        checkpoint = peft.merged(checkpoint, folder, ignore)
    if not (folder / "tokenizer.json").exists():
        return checkpoint
    # It was trained with the tokenizer and the template that were saved with it.
    text = functools.partial(read_text, folder, checkpoint.decoder.model_type, ignore)
    return dataclasses.replace(checkpoint, read_text=text, has_tokenizer=True, text_has_ends=True)


def _finished(weight: Weight, format: str | None) -> Weight:
    """A matrix whose rows are no whole number of the format's blocks gets "q8_0", or failing that stays as it is."""
    if isinstance(weight, bg.QuantizedTensor):
        return weight
    if format is None or weight.ndim == 1:
        return weight.realize()
    block = 256 if format.endswith("_k") else 32 if format.startswith(("q", "iq")) else 1
    # A stack of experts needs blocks.
    if weight.shape[-1] % block == 0 and (block > 1 or weight.ndim == 2):
        return bg.quantize(weight, format)
    return weight.realize() if weight.shape[-1] % 32 else bg.quantize(weight, "q8_0")


def _locate(source: str | os.PathLike[str], settings_file: str, ignore: Collection[str]) -> Path:
    """A local file or folder. One on the hub is known by its `settings_file`."""
    path = Path(source).expanduser()
    if path.exists():
        return path
    found = _HUB_NAME.fullmatch(source) if isinstance(source, str) else None
    # `models/missing.gguf` is a mistyped path, and not a repository.
    if found is None or found[1].endswith(".gguf"):
        raise FileNotFoundError(errno.ENOENT, "No such file or folder, and not a name on the hub", str(path))
    return _download(found[1], found[2] or settings_file, ignore)


def _model_in(path: Path) -> Path:
    """A GGUF file, or a folder that has a `config.json`."""
    if (path / "config.json").exists():
        return path
    if path.is_dir():
        files = sorted({part_names(file.name)[0]: file for file in path.glob("*.gguf")}.values())
        if not files and (path / peft.CONFIG_FILE).exists():
            raise bg.FormatError(
                f"{path}: holds only a LoRA adapter: load its base model, and give this as the adapter"
            )
        if len(files) != 1:
            held = f"but {len(files)} GGUF files: name one" if files else "and no GGUF file"
            raise bg.FormatError(f"{path}: holds no config.json {held}")
        path = files[0]
    if not is_gguf(path):
        if path.is_file():
            refuse_lfs_pointer(path)
        raise bg.FormatError(f"{path}: not a GGUF file. For safetensors, name the folder that has config.json")
    return path


def _download(repository: str, file: str, ignore: Collection[str]) -> Path:
    """A GGUF file, or the folder that holds any other."""
    with uninterrupted():
        from huggingface_hub import errors, hf_hub_download, snapshot_download
        from huggingface_hub.utils.tqdm import tqdm

    class LateBar(tqdm):
        """Shows nothing if the files are in the cache."""

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs | {"delay": 1})

    try:
        path = Path(hf_hub_download(repository, file))
        if file.endswith(".gguf"):
            for part in part_names(file):
                hf_hub_download(repository, part)
            return path
        if file == "config.json":
            with blamed_on(repository):
                # Gigabytes of weights are not fetched for an architecture that would then be refused.
                read_config(path.parent, ignore)
        # The folder is named after its commit. The other files are to be of the one that was checked.
        commit = path.parent.name
        return Path(snapshot_download(repository, revision=commit, allow_patterns=_HUB_FILES, tqdm_class=LateBar))
    except errors.GatedRepoError as error:
        raise OSError(
            f"{repository}: is a gated repository. Ask for access on its page on the hub, and then log in with "
            "`hf auth login` or set HF_TOKEN"
        ) from error
    except (errors.HfHubHTTPError, errors.EntryNotFoundError, errors.HFValidationError) as error:
        cause = str(error).strip().partition("\n")[0]
        wanted = file if file.endswith(".gguf") else f"{file} and weights"
        raise OSError(
            f"{repository}: not a file or folder, and the hub did not give its {wanted} (name a GGUF file there as "
            f"owner/name/file.gguf, and for a private repository set HF_TOKEN): {cause}"
        ) from error
