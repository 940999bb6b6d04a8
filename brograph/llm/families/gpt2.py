"""GPT-2: learned positions, layer norms, and a feed-forward layer with no gate."""

import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import brograph as bg
from brograph import Tensor, limits
from brograph.llm.families.decoder import ATTENTION, Batch, Decoder, Fields, Shapes
from brograph.llm.settings import Settings
from brograph.llm.weights import Weight

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu_new": functools.partial(bg.gelu, approximate="tanh"),
    "gelu": bg.gelu,
    "relu": bg.relu,
}


@dataclass(frozen=True, kw_only=True, eq=False)
class GPT2(Decoder):
    model_type, class_name, architecture = "gpt2", "GPT2", "gpt2"
    absent = {"eos_token_id": 50256, "tie_word_embeddings": True}
    harmless = "n_ctx n_special predict_special_tokens summary_* reorder_and_upcast_attn"
    unused_tensors = r".*\.attn\.(masked_)?bias"
    names = {
        **{"wte": "token_embd", "wpe": "position_embd", "ln_f": "output_norm", "lm_head": "output"},
        **{"ln_1": "attn_norm", "attn.c_attn": "attn_qkv", "attn.c_proj": "attn_output"},
        **{"ln_2": "ffn_norm", "mlp.c_fc": "ffn_up", "mlp.c_proj": "ffn_down"},
    }
    layers_name = "transformer.h"
    is_saved_stacked = is_stored_transposed = True

    activation_function: str = "gelu_new"
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False

    @classmethod
    def from_folder(cls, settings: Settings) -> Fields:
        width, heads = settings.count("n_embd", 768), settings.count("n_head", 12)
        activation = settings.get("activation_function", str, "gelu_new").replace("gelu_pytorch_tanh", "gelu_new")
        if activation not in _ACTIVATIONS:
            raise ValueError(f"its activation, {activation!r}, is not one of {', '.join(_ACTIVATIONS)}")
        return {
            **{
                "layers": settings.count("n_layer", 12, limits.MAX_LAYERS),
                "context": settings.count("n_positions", 1024),
            },
            **{"width": width, "hidden": settings.count("n_inner", 4 * width)},
            **{"heads": heads, "kv_heads": heads, "head_size": width // heads, "rope": None, "windows": {}},
            "eps": settings.number("layer_norm_epsilon", 1e-5),
            "activation_function": activation,
            "scale_attn_weights": settings.get("scale_attn_weights", bool, True),
            "scale_attn_by_inverse_layer_idx": settings.get("scale_attn_by_inverse_layer_idx", bool, False),
        }

    @classmethod
    def folder_biases(cls, settings: Settings) -> Collection[str]:
        return *ATTENTION, "ffn_up", "ffn_down"

    @classmethod
    def from_gguf(cls, settings: Settings, tensors: dict[str, Weight]) -> Fields:
        return super().from_gguf(settings, tensors) | {"rope": None}

    @classmethod
    def gguf_eps_key(cls) -> str:
        return "attention.layer_norm_epsilon"

    def outer_shapes(self) -> Shapes:
        own = {"position_embd.weight": (self.context, self.width), "output_norm.bias": (self.width,)}
        return super().outer_shapes() | own

    def layer_shapes(self, layer: int) -> Shapes:
        return super().layer_shapes(layer) | dict.fromkeys(["attn_norm.bias", "ffn_norm.bias"], (self.width,))

    def feed_forward_shapes(self, layer: int) -> Shapes:
        return {"ffn_down": (self.width, self.hidden), "ffn_up": (self.hidden, self.width)}

    def embedded(self, batch: Batch) -> Tensor:
        places = bg.embedding(batch.positions, self.weights["position_embd.weight"])
        return super().embedded(batch) + places.astype(bg.float32)

    def scoring(self, layer: int) -> dict[str, Any]:
        scale = self.head_size**-0.5 if self.scale_attn_weights else 1.0
        return {"scale": scale / (layer + 1) if self.scale_attn_by_inverse_layer_idx else scale}

    def feed_forward(self, layer: int, x: Tensor) -> Tensor:
        hidden = _ACTIVATIONS[self.activation_function](self.linear(x, f"blk.{layer}.ffn_up"))
        return self.linear(hidden, f"blk.{layer}.ffn_down")

    def norm(self, x: Tensor, name: str) -> Tensor:
        return bg.layer_norm(x, x.shape[-1:], self.vector(f"{name}.weight"), self.vector(f"{name}.bias"), eps=self.eps)
