"""Merges a LoRA adapter, as PEFT saves it, into a model's weights."""

import dataclasses
import functools
import math
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import numpy as np

import brograph as bg
from brograph.llm import known_keys
from brograph.llm.checkpoint import Checkpoint
from brograph.llm.families.decoder import Decoder
from brograph.llm.settings import Settings, read_json
from brograph.llm.weights import with_pairs_together

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
# The other ways of starting an adapter, such as PiSSA, also change the base model.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
_FACTOR = re.compile(r"(.+)\.lora_(?:([AB])\.weight|embedding_([AB]))")


def merged(checkpoint: Checkpoint, folder: Path, ignore: Collection[str]) -> Checkpoint:
    """The matrices that the adapter changes become `float32`, so that no small change is rounded away.

    Those of a layer that are quantised stay as they are, and the adapter's factors are applied beside them.
    """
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

    decoder, weights = checkpoint.decoder, dict(checkpoint.decoder.weights)
    # Tied matrices part when either is adapted.
    weights.setdefault("output.weight", weights["token_embd.weight"])
    factors: dict[str, dict[str, np.ndarray]] = {}
    for stored, tensor in bg.load_weights(folder / WEIGHTS_FILE).items():
        name = stored.removeprefix("base_model.model.")
        if found := _FACTOR.fullmatch(name):
            factors.setdefault(found[1], {})[found[2] or found[3]] = tensor.numpy().astype(np.float32)
            continue
        # Any other tensor replaces the model's.
        name = decoder.name_of(name.replace(".base_layer.", "."))
        for part, value in as_held(decoder, name, decoder.converted(name, bg.asarray(tensor.numpy()))).items():
            if part not in weights or value.shape[1:] != weights[part].shape[1:]:
                raise ValueError(f"has the tensor {stored!r}, which fits no part of the model")
            weights[part] = value
    additions: dict[str, Callable[[bg.Tensor], bg.Tensor]] = {}
    for module, pair in factors.items():
        name, down, up = decoder.name_of(f"{module}.weight"), pair.get("A"), pair.get("B")
        if down is None or up is None or not up.ndim == down.ndim == 2 or not 0 < len(down) == up.shape[1]:
            raise ValueError(f"its factors for {module!r} fit no part of the model")
        own = next((alphas.get(key, int | float) for key in alphas if re.fullmatch(rf"(.*\.)?({key})", module)), alpha)
        scale = own / (math.sqrt(len(down)) if is_stabilised else len(down))
        if expert := re.fullmatch(r"(.*)\.(\d+)\.weight", name):
            raise ValueError(f"its factors for {module!r} are those of expert {expert[2]}: merge it with PEFT first")
        up, down = (down.T, up.T) if name.endswith("_embd.weight") else (up, down)
        for part, rows in as_held(decoder, name, bg.asarray(up)).items():
            if (base := weights.get(part)) is None:
                raise ValueError(f"its factors for {module!r} fit no part of the model")
            if (shape := (rows.shape[0], down.shape[1])) != base.shape:
                raise ValueError(f"its factors for {module!r} make a matrix of {shape}, but the model has {base.shape}")
            if isinstance(base, bg.Tensor):
                weights[part] = (base.astype(bg.float32) + rows.numpy() @ down * np.float32(scale)).realize()
            elif part.startswith("blk."):
                additions[part] = functools.partial(_low_rank, bg.asarray(down), (rows * scale).realize())
            else:
                raise ValueError(
                    f"cannot be merged into the quantised {part}: load a float model, with quantize if wanted"
                )
    if weights["output.weight"] is weights["token_embd.weight"]:
        del weights["output.weight"]
    return dataclasses.replace(checkpoint, decoder=dataclasses.replace(decoder, weights=weights, additions=additions))


def _low_rank(down: bg.Tensor, up: bg.Tensor, x: bg.Tensor) -> bg.Tensor:
    return bg.linear(bg.linear(x, down), up)


def as_held(decoder: Decoder, name: str, tensor: bg.Tensor) -> dict[str, bg.Tensor]:
    """A tensor whose rows are in a folder's order, in the parts and the order that the model has it."""
    parts: dict[str, Any] = decoder.separated({name: tensor})
    for part, value in parts.items():
        is_turned = decoder.has_pairs_together and re.search(r"\.attn_[qk]\.", part)
        if is_turned and part in decoder.weights and value.shape[:1] == decoder.weights[part].shape[:1]:
            parts[part] = with_pairs_together(value, decoder.head_size)
    return parts
