"""Trains a low-rank adapter on a loaded model, and saves it as PEFT does."""

import dataclasses
import functools
import json
import math
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

import brograph as bg
from brograph import Tensor, nn
from brograph.llm.adapter import CONFIG_FILE, WEIGHTS_FILE, as_held
from brograph.llm.families.decoder import ATTENTION, FEED_FORWARD, Batch, Decoder
from brograph.llm.model import Model
from brograph.llm.options import whole_number
from brograph.system.files import replacing


class _Factors(nn.Module):
    """It starts as no change."""

    def __init__(self, inputs: int, outputs: int, rank: int) -> None:
        self.lora_A = nn.Linear(inputs, rank, bias=False)
        self.lora_B = nn.Linear(rank, outputs, bias=False)
        self.lora_B.weight.value = np.zeros((outputs, rank), np.float32)


class LoRA(nn.Module):
    """`model` with a trainable change of low rank to its matrices, which stay as they are, quantised or not.

    `targets` are the last parts of the matrices' names in transformers, such as `"q_proj"`. By default they are all
    those of attention and of the feed-forward layers, but for experts. The change is scaled by `alpha / rank`. With
    `checkpoint`, each layer is computed again for its gradient, which takes less memory and more time.
    """

    def __init__(
        self,
        model: Model,
        rank: int = 8,
        alpha: float = 16,
        targets: str | Iterable[str] | None = None,
        dropout: float = 0.0,
        *,
        checkpoint: bool = False,
    ) -> None:
        if not isinstance(model, Model):
            raise TypeError(f"LoRA: takes what llm.load returns, but got {type(model).__name__}")
        if not 0 < alpha < math.inf:
            raise ValueError(f"LoRA: alpha must be positive, but got {alpha}")
        self._decoder = decoder = model._decoder
        self.rank, self.alpha, self.checkpoint = whole_number("LoRA", "rank", rank, 1), alpha, checkpoint
        self.dropout = nn.Dropout(dropout)
        # What a sequence of each length that the context holds is read under.
        self._regimes = bg.asarray([decoder.regime(length) for length in range(model.context + 1)])
        factors = {}
        for module, parts in _chosen(_matrices(decoder), targets).items():
            shapes = [decoder.weights[part].shape for part in parts]
            factors[module] = _Factors(shapes[0][1], sum(shape[0] for shape in shapes), self.rank)
        # So the keys of `state_dict` are those of PEFT's file.
        self.base_model = {"model": factors}

    def forward(self, ids: Any) -> Tensor:
        """The logits `(sequences, tokens, vocabulary)` of the token after each of `ids`, `(sequences, tokens)`.

        A token sees only those before it, so padding at the end needs no mask.
        """
        ids = bg.asarray(ids)
        if ids.ndim != 2:
            raise ValueError(f"LoRA: ids must be (sequences, tokens), but got shape {ids.shape}")
        (count, tokens), context = ids.shape, len(self._regimes) - 1
        if isinstance(tokens, int) and tokens > context:
            raise ValueError(f"LoRA: a sequence has {tokens} tokens, but the context holds {context}")
        positions, regimes = (
            bg.broadcast_to(bg.arange(tokens), ids.shape),
            bg.broadcast_to(self._regimes[tokens], (count,)),
        )
        decoder = dataclasses.replace(self._decoder, additions=self._additions())
        return decoder.logits(decoder.hidden_states(Batch(ids, positions, regimes, _attend), self.checkpoint))

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes the two files that `llm.load(..., adapter=folder)` and PEFT read. It makes the folder if need be."""
        config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": self.rank, "lora_alpha": self.alpha}
        config |= {"lora_dropout": self.dropout.p, "bias": "none", "target_modules": list(self.base_model["model"])}
        config |= {"fan_in_fan_out": self._decoder.is_stored_transposed}
        path = Path(folder)
        path.mkdir(parents=True, exist_ok=True)
        with replacing(path / CONFIG_FILE) as draft:
            draft.write_text(json.dumps(config, indent=2) + "\n", "utf-8")
            bg.save_weights(path / WEIGHTS_FILE, self.state_dict())

    def _additions(self) -> dict[str, Callable[[Tensor], Tensor]]:
        additions = dict(self._decoder.additions)
        for module, factors in self.base_model["model"].items():
            narrowed = functools.partial(self._narrowed, factors)
            name = self._decoder.name_of(f"{module}.weight")
            for part, up in as_held(self._decoder, name, factors.lora_B.weight.value).items():
                additions[part] = functools.partial(_added, narrowed, up, additions.get(part))
        return additions

    def _narrowed(self, factors: _Factors, x: Tensor) -> Tensor:
        result: Tensor = factors.lora_A(self.dropout(x)) * (self.alpha / self.rank)
        return result


def _added(
    narrowed: Callable[[Tensor], Tensor], up: Tensor, earlier: Callable[[Tensor], Tensor] | None, x: Tensor
) -> Tensor:
    change = bg.linear(narrowed(x), up)
    return change if earlier is None else change + earlier(x)


def _attend(layer: int, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    return bg.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True, **options)


def _matrices(decoder: Decoder) -> dict[str, list[str]]:
    """The layers' matrices by their names in transformers, each with the weights that it is held as."""
    stacks = decoder.stacks if decoder.is_saved_stacked else {}
    # A family's own names come after the usual ones, and replace them.
    modules = {part: module for module, name in decoder.names.items() for part in stacks.get(name, [name])}
    matrices: dict[str, list[str]] = {}
    for layer in range(decoder.layers):
        for part in (*ATTENTION, *FEED_FORWARD):
            if (weight := f"blk.{layer}.{part}.weight") in decoder.weights:
                matrices.setdefault(f"{decoder.layers_name}.{layer}.{modules[part]}", []).append(weight)
    return matrices


def _chosen(matrices: dict[str, list[str]], targets: str | Iterable[str] | None) -> dict[str, list[str]]:
    if targets is None:
        return matrices
    endings = tuple(f".{target}" for target in ([targets] if isinstance(targets, str) else targets))
    unknown = [ending[1:] for ending in endings if not any(f".{name}".endswith(ending) for name in matrices)]
    if unknown or not endings:
        known = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in matrices))
        raise ValueError(f"LoRA: targets must be some of {known}, but got {unknown}")
    return {name: parts for name, parts in matrices.items() if f".{name}".endswith(endings)}
