"""What the families share. Each is a subclass that says how its settings, weights and forward pass differ.

The defaults are Llama's. Weights go by the names that GGUF gives them, whichever kind of file they came from.
"""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np

import brograph as bg
from brograph import Tensor, limits
from brograph.llm.rope import Rope, folder_parameters, folder_rope, gguf_rope
from brograph.llm.settings import Settings
from brograph.llm.weights import Weight, cut

# The values of a family's fields, by name.
Fields: TypeAlias = dict[str, Any]
Shapes: TypeAlias = dict[str, tuple[int, ...]]
# For each tensor of a layer that stacks others, their names and rows.
Stacks: TypeAlias = dict[str, dict[str, int]]
ATTENTION = ("attn_q", "attn_k", "attn_v", "attn_output")
FEED_FORWARD = ("ffn_gate", "ffn_up", "ffn_down")
_STORED_NAME = re.compile(
    r"(?:(?:model|transformer|language_model)\.)*(?:(?:layers|h)\.(\d+)\.)?(.+?)(\.weight|\.bias)?"
)


class Batch(NamedTuple):
    """Equally many new tokens of some sequences."""

    # Both are (sequences, tokens).
    ids: Tensor
    positions: Tensor
    # (sequences,), as `Decoder.regime` gives them.
    regimes: Tensor
    # (layer, q, k, v, **options of attention), each (sequences, heads, tokens, features). It adds to the cache.
    attend: Callable[..., Tensor]


@dataclass(frozen=True, kw_only=True, eq=False)
class Decoder:
    # The `model_type` of a folder, how its classes in transformers start, and the architecture of a GGUF file.
    model_type: ClassVar[str]
    class_name: ClassVar[str]
    architecture: ClassVar[str]
    # Whether its GGUF files have the rows of Q and K as `with_pairs_together` leaves them, and may have `rope_freqs`.
    is_like_llama_in_gguf: ClassVar[bool] = False
    # What transformers takes for a key that is absent, where that is not what it takes for null.
    absent: ClassVar[Mapping[str, Any]] = {}
    # Patterns of a folder's keys that change nothing in this family, and of its tensors that are no weights.
    harmless: ClassVar[str] = ""
    unused_tensors: ClassVar[str] = r".*rotary_emb\.(inv_freq|cos_cached|sin_cached)"
    names: ClassVar[Mapping[str, str]] = {
        "embed_tokens": "token_embd",
        "norm": "output_norm",
        "lm_head": "output",
        "input_layernorm": "attn_norm",
        "post_attention_layernorm": "ffn_norm",
        "self_attn.o_proj": "attn_output",
        **{f"self_attn.{name}_proj": f"attn_{name}" for name in "qkv"},
        **{f"self_attn.{name}_norm": f"attn_{name}_norm" for name in "qk"},
        **{f"mlp.{name}_proj": f"ffn_{name}" for name in ("gate", "up", "down")},
    }
    # What comes before a layer's number in transformers, and whether its matrices lie transposed there.
    layers_name: ClassVar[str] = "model.layers"
    is_stored_transposed: ClassVar[bool] = False
    has_head_norms: ClassVar[bool] = False
    # Whether llama.cpp wants the tensors of `stacks` whole.
    is_saved_stacked: ClassVar[bool] = False

    layers: int
    width: int
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    # The most tokens that the model is meant for.
    context: int
    eps: float
    rope: Rope | None
    # For each layer that has a limit, how many of the last tokens it attends to.
    windows: Mapping[int, int]
    has_pairs_together: bool = False
    weights: dict[str, Weight] = field(default_factory=dict, repr=False)
    # For some of the layers' matrices, what an adapter that is not merged adds to the product.
    additions: Mapping[str, Callable[[Tensor], Tensor]] = field(default_factory=dict, repr=False)

    # Settings.

    @classmethod
    def text_settings(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Those of the language model, from all of `config.json`."""
        return values

    @classmethod
    def from_folder(cls, settings: Settings) -> Fields:
        width, heads = settings.count("hidden_size"), settings.count("num_attention_heads")
        head_size, context = settings.count("head_dim", width // heads), settings.count("max_position_embeddings")
        layers = settings.count("num_hidden_layers", most=limits.MAX_LAYERS)
        cls.require_activation(settings)
        rope = cls.folder_rope(settings, head_size, context)
        sizes = {"layers": layers, "width": width, "hidden": settings.count("intermediate_size"), "heads": heads}
        return sizes | {
            "kv_heads": settings.count("num_key_value_heads", heads),
            "head_size": head_size,
            "context": max(context, rope.context),
            "eps": settings.number("rms_norm_eps", 1e-6),
            "rope": rope,
            "windows": _folder_windows(settings, layers, *cls.usual_windows(settings, layers)),
        }

    @classmethod
    def require_activation(cls, settings: Settings) -> None:
        if (activation := settings.get("hidden_act", str, "silu")) not in ("silu", "swish"):
            raise ValueError(f"its activation, {activation!r}, is not silu")

    @classmethod
    def folder_rope(cls, settings: Settings, head_size: int, context: int) -> Rope:
        return folder_rope(folder_parameters(settings), settings, head_size, head_size, context)

    @classmethod
    def usual_windows(cls, settings: Settings, layers: int) -> tuple[int | None, Iterable[int]]:
        """The size of a folder's window, and the layers that have it unless `layer_types` says otherwise."""
        return None, ()

    @classmethod
    def folder_biases(cls, settings: Settings) -> Collection[str]:
        """The matrices of each layer that have one."""
        return ()

    @classmethod
    def from_gguf(cls, settings: Settings, tensors: dict[str, Weight]) -> Fields:
        """Takes out of `tensors` those that are settings."""
        width, heads = settings.count("embedding_length"), settings.count("attention.head_count")
        head_size, context = settings.count("attention.key_length", width // heads), settings.count("context_length")
        if settings.count("attention.value_length", head_size) != head_size:
            settings.refuse("attention.value_length", f"but its keys have the length {head_size}")
        layers = settings.count("block_count", most=limits.MAX_LAYERS)
        rope = gguf_rope(settings, tensors, head_size, context)
        sizes = {"layers": layers, "width": width, "hidden": settings.count("feed_forward_length"), "heads": heads}
        return sizes | {
            "kv_heads": settings.count("attention.head_count_kv", heads),
            "head_size": head_size,
            "context": max(context, rope.context),
            "eps": settings.number(cls.gguf_eps_key()),
            "rope": rope,
            "windows": gguf_windows(settings, layers),
            "has_pairs_together": cls.is_like_llama_in_gguf,
        }

    @classmethod
    def gguf_eps_key(cls) -> str:
        return "attention.layer_norm_rms_epsilon"

    def to_gguf(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """The keys and tensors from which `from_gguf` gives its fields again, as far as the format has them."""
        keys: dict[str, Any] = {"block_count": self.layers, "embedding_length": self.width}
        keys |= {"feed_forward_length": self.hidden, "context_length": self.context}
        keys |= {"attention.head_count": self.heads, "attention.head_count_kv": self.kv_heads}
        keys |= {"attention.key_length": self.head_size, "attention.value_length": self.head_size}
        keys |= {self.gguf_eps_key(): float(self.eps), "vocab_size": self.vocabulary}
        if self.windows:
            keys["attention.sliding_window"] = max(self.windows.values())
            keys["attention.sliding_window_pattern"] = np.isin(range(self.layers), list(self.windows))
        if self.rope is None:
            return keys, {}
        keys |= self.rope.gguf_settings()
        written = gguf_rope(Settings(keys), {}, self.head_size, self.context)
        needs_divisors = self.is_like_llama_in_gguf and not written.turns_as(self.rope)
        return keys, {"rope_freqs.weight": self.rope.divisors(written)} if needs_divisors else {}

    # Weights.

    @classmethod
    def name_of(cls, stored: str) -> str:
        """Ours for a tensor in a folder. One that is not known keeps its name."""
        found = _STORED_NAME.fullmatch(stored)
        if found is None or (part := cls.part_named(found[2])) is None:
            return stored
        return (f"blk.{found[1]}." if found[1] else "") + part + (found[3] or ".weight")

    @classmethod
    def part_named(cls, module: str) -> str | None:
        return cls.names.get(module)

    @classmethod
    def converted(cls, name: str, weight: Tensor) -> Tensor:
        """A tensor from a folder, as a GGUF file would have it but for the order of its rows."""
        return weight.mT if cls.is_stored_transposed and name.startswith("blk.") and weight.ndim == 2 else weight

    @property
    def stacks(self) -> Stacks:
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        return {"attn_qkv": {"attn_q": queries, "attn_k": keys, "attn_v": keys}}

    def separated(self, tensors: Mapping[str, Weight]) -> dict[str, Weight]:
        """With each of `stacks` cut into its parts. One beside any of those is left, to be refused."""
        result, stacks = dict(tensors), self.stacks
        for name, whole in tensors.items():
            found = re.fullmatch(r"(blk\.\d+\.)(\w+)(\.\w+)", name)
            if found is None or found[2] not in stacks:
                continue
            parts = {found[1] + part + found[3]: rows for part, rows in stacks[found[2]].items()}
            if any(each in tensors for each in parts if each != name):
                continue
            if whole.shape[:1] != (rows := sum(parts.values()),):
                raise ValueError(f"the tensor {name} must have {rows} rows, but has the shape {whole.shape}")
            del result[name]
            result |= dict(zip(parts, cut(whole, list(parts.values())), strict=True))
        return result

    @property
    def vocabulary(self) -> int:
        return next(iter(np.shape(self.weights.get("token_embd.weight", 0))), 0)

    def outer_shapes(self) -> Shapes:
        return {"token_embd.weight": (self.vocabulary, self.width), "output_norm.weight": (self.width,)}

    def layer_shapes(self, layer: int) -> Shapes:
        width, queries, keys = self.width, self.heads * self.head_size, self.kv_heads * self.head_size
        shapes: Shapes = {"attn_norm": (width,), "ffn_norm": (width,)}
        shapes |= dict.fromkeys(["attn_q_norm", "attn_k_norm"] if self.has_head_norms else [], (self.head_size,))
        shapes |= {"attn_q": (queries, width), "attn_k": (keys, width), "attn_v": (keys, width)}
        shapes |= {"attn_output": (width, queries), **self.feed_forward_shapes(layer)}
        return {f"{name}.weight": shape for name, shape in shapes.items()}

    def feed_forward_shapes(self, layer: int) -> Shapes:
        inward = self.hidden, self.width
        return {"ffn_down": inward[::-1], "ffn_gate": inward, "ffn_up": inward}

    # The forward pass.

    def regime(self, length: int) -> int:
        """Sequences of these lengths have the same keys for the same tokens only if this is the same."""
        return 0

    def hidden_states(self, batch: Batch, recomputes: bool = False) -> Tensor:
        """With `recomputes`, a gradient keeps only each layer's input."""
        x, turns = self.embedded(batch), self.turns(batch)
        through_layer = bg.checkpoint(self.through_layer) if recomputes else self.through_layer
        for layer in range(self.layers):
            x = through_layer(layer, x, batch, turns)
        return x

    def through_layer(self, layer: int, x: Tensor, batch: Batch, turns: list[tuple[Tensor, Tensor] | None]) -> Tensor:
        attended = self.attention(layer, self.norm(x, f"blk.{layer}.attn_norm"), batch, turns)
        x = self.added(x, attended, layer, "attention")
        return self.added(x, self.feed_forward(layer, self.norm(x, f"blk.{layer}.ffn_norm")), layer, "ffw")

    def logits(self, hidden_states: Tensor) -> Tensor:
        matrix = self.weights.get("output.weight", self.weights["token_embd.weight"])
        return bg.linear(self.norm(hidden_states, "output_norm"), matrix, self.weights.get("output.bias"))

    def embedded(self, batch: Batch) -> Tensor:
        return bg.embedding(batch.ids, self.weights["token_embd.weight"]).astype(bg.float32)

    def turns(self, batch: Batch) -> list[tuple[Tensor, Tensor] | None]:
        """For each layer, the cosines and sines by which its queries and keys turn."""
        return [self.rope and turn_of(batch, self.rope.frequencies, self.rope.magnitude)] * self.layers

    def added(self, x: Tensor, change: Tensor, layer: int, branch: str) -> Tensor:
        return x + change

    def attention(self, layer: int, x: Tensor, batch: Batch, turns: list[tuple[Tensor, Tensor] | None]) -> Tensor:
        def heads(name: str, count: int) -> Tensor:
            y = self.linear(x, f"blk.{layer}.attn_{name}").reshape(*x.shape[:2], count, self.head_size)
            if self.has_head_norms and name != "v":
                y = self.norm(y, f"blk.{layer}.attn_{name}_norm")
            y, turn = bg.permute_dims(y, (0, 2, 1, 3)), turns[layer]
            return y if name == "v" or turn is None else bg.apply_rope(y, *turn, interleaved=self.has_pairs_together)

        q, k, v = heads("q", self.heads), heads("k", self.kv_heads), heads("v", self.kv_heads)
        y = batch.attend(layer, q, k, v, window_size=(self.windows.get(layer, 0) - 1, -1), **self.scoring(layer))
        merged = bg.permute_dims(y, (0, 2, 1, 3)).reshape(*x.shape[:2], self.heads * self.head_size)
        return self.linear(merged, f"blk.{layer}.attn_output")

    def scoring(self, layer: int) -> dict[str, Any]:
        """Attention's `scale` and `softcap`, where they are not the usual."""
        return {}

    def feed_forward(self, layer: int, x: Tensor) -> Tensor:
        gated = self.activation(self.linear(x, f"blk.{layer}.ffn_gate")) * self.linear(x, f"blk.{layer}.ffn_up")
        return self.linear(gated, f"blk.{layer}.ffn_down")

    def activation(self, x: Tensor) -> Tensor:
        return bg.silu(x)

    def linear(self, x: Tensor, name: str) -> Tensor:
        y = bg.linear(x, self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias"))
        return y + self.additions[f"{name}.weight"](x) if f"{name}.weight" in self.additions else y

    def norm(self, x: Tensor, name: str) -> Tensor:
        return bg.rms_norm(x, x.shape[-1:], self.vector(f"{name}.weight"), eps=self.eps)

    def vector(self, name: str) -> Tensor:
        return bg.asarray(self.weights[name]).astype(bg.float32)


def turn_of(batch: Batch, frequencies: Any, magnitude: float) -> tuple[Tensor, Tensor]:
    """`frequencies` broadcast to `(sequences, 1, 1, pairs)`."""
    angles = batch.positions.astype(bg.float32)[:, None, :, None] * bg.asarray(frequencies, dtype=bg.float32)
    return bg.cos(angles) * magnitude, bg.sin(angles) * magnitude


def switched_biases(settings: Settings, **parts: Collection[str]) -> list[str]:
    """The matrices under each setting that is true."""
    return [name for key, names in parts.items() if settings.get(key, bool, False) for name in names]


def _folder_windows(settings: Settings, layers: int, window: int | None, usual: Iterable[int]) -> dict[int, int]:
    kinds = settings.get("layer_types", list, None)
    if kinds is None:
        return dict.fromkeys(usual, window) if window else {}
    allowed = ["full_attention", "sliding_attention"] if window else ["full_attention"]
    if len(kinds) != layers or not all(kind in allowed for kind in kinds):
        settings.refuse("layer_types", f"but needs {' or '.join(allowed)} for each of {layers} layers")
    return {layer: window for layer, kind in enumerate(kinds) if window and kind == "sliding_attention"}


def gguf_windows(settings: Settings, layers: int, window: int = 0, period: int = 0) -> dict[int, int]:
    """`window` and `period` are for a file that does not say."""
    # Either a flag for each layer, or a period whose last layer has no window.
    pattern = settings.get("attention.sliding_window_pattern", int | np.ndarray, period)
    if not settings.get("attention.sliding_window", int, window):
        return {}
    if isinstance(pattern, int):
        pattern = [not pattern or (layer + 1) % pattern != 0 for layer in range(layers)]
    if len(pattern) != layers:
        settings.refuse("attention.sliding_window_pattern", f"but has {layers} layers")
    return {layer: settings.count("attention.sliding_window", window) for layer in range(layers) if pattern[layer]}
