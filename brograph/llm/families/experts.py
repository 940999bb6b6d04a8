"""A mixture of experts in the place of a family's feed-forward layers."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

import brograph as bg
from brograph import Tensor, limits
from brograph.llm.families.decoder import Decoder, Fields, Shapes
from brograph.llm.settings import Settings
from brograph.llm.weights import Weight, cut, rearranged

_PARTS = {"w1": "gate", "w3": "up", "w2": "down", "gate_proj": "gate", "up_proj": "up", "down_proj": "down"}
# Within the block of experts. Each family's own names, and those that transformers has for all.
_NAMES = dict.fromkeys(["gate", "router", "router.layer"], "ffn_gate_inp")
_NAMES |= dict.fromkeys(["experts.gate_up_proj", "input_linear"], "ffn_gate_up_exps")
_NAMES |= dict.fromkeys(["experts.down_proj", "output_linear"], "ffn_down_exps")


@dataclass(frozen=True, kw_only=True, eq=False)
class Experts(Decoder):
    experts: int
    # How many each token takes.
    chosen: int
    expert_hidden: int
    # Whether the router's softmax is over the chosen alone.
    shares_add_to_one: bool = True
    dense_layers: frozenset[int] = frozenset()

    def __post_init__(self) -> None:
        if self.chosen > self.experts:
            raise ValueError(f"a token cannot take {self.chosen} of its {self.experts} experts")

    @classmethod
    def from_folder(cls, settings: Settings) -> Fields:
        fields, most = super().from_folder(settings), limits.MAX_EXPERTS
        experts = settings.count("num_local_experts", settings.count("num_experts", 8, most), most)
        chosen = settings.count("num_experts_per_tok", 2)
        return fields | {"experts": experts, "chosen": chosen, "expert_hidden": fields["hidden"]}

    @classmethod
    def from_gguf(cls, settings: Settings, tensors: dict[str, Weight]) -> Fields:
        fields, experts = super().from_gguf(settings, tensors), settings.count("expert_count", most=limits.MAX_EXPERTS)
        chosen = settings.count("expert_used_count")
        return fields | {"experts": experts, "chosen": chosen, "expert_hidden": fields["hidden"]}

    def to_gguf(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        keys, tensors = super().to_gguf()
        return keys | {"expert_count": self.experts, "expert_used_count": self.chosen}, tensors

    @classmethod
    def part_named(cls, module: str) -> str | None:
        block, _, inner = module.partition(".")
        if block in ("mlp", "block_sparse_moe"):
            if (one := re.fullmatch(r"experts\.(\d+)\.(\w+)", inner)) and one[2] in _PARTS:
                return f"ffn_{_PARTS[one[2]]}.{one[1]}"
            if inner in _NAMES:
                return _NAMES[inner]
        return super().part_named(module)

    def separated(self, tensors: Mapping[str, Weight]) -> dict[str, Weight]:
        """Also makes one stack of the experts for each of gate, up and down."""
        result = super().separated(tensors)
        for name in tensors:
            if name.endswith(".ffn_gate_up_exps.weight") and name.replace("gate_up", "up") not in tensors:
                both, rows = result.pop(name), self.expert_hidden
                if both.ndim != 3 or both.shape[1] != 2 * rows:
                    raise ValueError(f"the tensor {name} must have {2 * rows} rows, but has the shape {both.shape}")
                names = (name.replace("gate_up", part) for part in ("gate", "up"))
                result |= dict(zip(names, cut(both, [rows, rows], axis=1), strict=True))
            elif first := re.fullmatch(r"(blk\.\d+\.ffn_\w+)\.0\.weight", name):
                parts = [f"{first[1]}.{number}.weight" for number in range(self.experts)]
                if missing := [part for part in parts if part not in result]:
                    raise ValueError(f"lacks the tensor {missing[0]}")
                result[f"{first[1]}_exps.weight"] = rearranged([result.pop(part) for part in parts], bg.stack)
        return result

    def feed_forward_shapes(self, layer: int) -> Shapes:
        if layer in self.dense_layers:
            return super().feed_forward_shapes(layer)
        inward, outward = (self.experts, self.expert_hidden, self.width), (self.experts, self.width, self.expert_hidden)
        return {
            "ffn_gate_inp": (self.experts, self.width),
            "ffn_down_exps": outward,
            "ffn_gate_exps": inward,
            "ffn_up_exps": inward,
        }

    def feed_forward(self, layer: int, x: Tensor) -> Tensor:
        if layer in self.dense_layers:
            return super().feed_forward(layer, x)
        count = x.shape[0] * x.shape[1]
        tokens = x.reshape(count, self.width)
        scores = self.linear(tokens, f"blk.{layer}.ffn_gate_inp")
        best, chosen = bg.topk(scores, self.chosen)
        shares = bg.softmax(best) if self.shares_add_to_one else bg.take_along_axis(bg.softmax(scores), chosen)
        # Sorted by expert, so that each is read once for all its tokens.
        choices = chosen.reshape(count * self.chosen)
        order = bg.argsort(choices)
        experts = choices[order]

        def applied(rows: Tensor, part: str) -> Tensor:
            return bg.indexed_linear(rows, self.weights[f"blk.{layer}.ffn_{part}_exps.weight"], experts)

        rows = tokens[order // self.chosen]
        results = applied(self.activation(applied(rows, "gate")) * applied(rows, "up"), "down")
        results = results[bg.argsort(order)].reshape(count, self.chosen, self.width)
        return (results * shares[:, :, None]).sum(axis=1).reshape(x.shape)
