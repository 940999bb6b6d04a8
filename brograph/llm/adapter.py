"""Merges a LoRA adapter, as PEFT saves it, into a model's weights."""

import dataclasses
import math
import re
from collections.abc import Collection
from pathlib import Path

import numpy as np

import brograph as bg
from brograph.llm import known_keys
from brograph.llm.checkpoint import Checkpoint, Config
from brograph.llm.from_folder import gguf_name
from brograph.llm.settings import Settings, read_json

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
# The other ways of starting an adapter, such as PiSSA, also change the base model.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
_FACTOR = re.compile(r"(.+)\.lora_(?:([AB])\.weight|embedding_([AB]))")


def merged(checkpoint: Checkpoint, folder: Path, ignore: Collection[str]) -> Checkpoint:
    """The matrices that the adapter changes become `float32`, so that no small change is rounded away."""
    for name in (CONFIG_FILE, WEIGHTS_FILE):
        if not (folder / name).exists():
            raise ValueError(f"a LoRA adapter needs {name}, which is missing")
    settings = Settings(read_json(folder / CONFIG_FILE), ignore=ignore)
    alpha, alphas = settings.get("lora_alpha", int | float, 8), Settings(settings.get("alpha_pattern", dict, {}))
    is_stabilised = settings.get("use_rslora", bool, False)
    if settings.get("init_lora_weights", bool | str, True) not in _PLAIN_STARTS:
        settings.refuse("init_lora_weights", "which needs a changed base model")
    if not all(re.fullmatch(r"\^?[\w.\\]+", pattern) for pattern in alphas):
        settings.refuse("alpha_pattern", "whose keys are not all plain names")
    settings.refuse_unread(known_keys.ADAPTER, known_keys.NEUTRAL_ADAPTER)

    config, weights = checkpoint.config, dict(checkpoint.weights)
    # Tied matrices part when either is adapted.
    weights.setdefault("output.weight", weights["token_embd.weight"])
    factors: dict[str, dict[str, np.ndarray]] = {}
    for stored, tensor in bg.load_weights(folder / WEIGHTS_FILE).items():
        name = stored.removeprefix("base_model.model.")
        if found := _FACTOR.fullmatch(name):
            factors.setdefault(found[1], {})[found[2] or found[3]] = tensor.numpy().astype(np.float32)
            continue
        # Any other tensor replaces the model's.
        name = gguf_name(name.replace(".base_layer.", "."))
        if name not in weights or tensor.shape[1:] != weights[name].shape[1:]:
            raise ValueError(f"has the tensor {stored!r}, which fits no part of the model")
        weights[name] = bg.asarray(_in_file_order(tensor.numpy(), name, config))
    for module, pair in factors.items():
        name = gguf_name(f"{module}.weight")
        base, down, up = weights.get(name), pair.get("A"), pair.get("B")
        if isinstance(base, bg.QuantizedTensor):
            raise ValueError(f"cannot be merged into the quantised {name}: load a float model, with quantize if wanted")
        if (
            base is None
            or down is None
            or up is None
            or not up.ndim == down.ndim == 2
            or not 0 < len(down) == up.shape[1]
        ):
            raise ValueError(f"its factors for {module!r} fit no part of the model")
        change = (up @ down).T if name == "token_embd.weight" else up @ down
        if change.shape != base.shape:
            raise ValueError(
                f"its factors for {module!r} make a matrix of {change.shape}, but the model has {base.shape}"
            )
        own = next((alphas.get(key, int | float) for key in alphas if re.fullmatch(rf"(.*\.)?({key})", module)), alpha)
        change *= own / (math.sqrt(len(down)) if is_stabilised else len(down))
        weights[name] = bg.asarray(base.numpy().astype(np.float32) + _in_file_order(change, name, config))
    if weights["output.weight"] is weights["token_embd.weight"]:
        del weights["output.weight"]
    return dataclasses.replace(checkpoint, weights=weights)


def _in_file_order(rows: np.ndarray, name: str, config: Config) -> np.ndarray:
    """A Llama's GGUF file has side by side the two rows of Q or K that RoPE turns together."""
    if not config.interleaved_rope or not re.search(r"\.attn_[qk]\.", name):
        return rows
    return rows.reshape(-1, 2, config.head_size // 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)
