"""A model as a file describes it, whatever the file's format."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

import brograph as bg
from brograph.llm.families.decoder import ATTENTION, FEED_FORWARD, Decoder
from brograph.llm.rope import Rope
from brograph.llm.text.tokens import Text


class Defaults(NamedTuple):
    """What a model's files say of generating, for calls that do not."""

    end_tokens: frozenset[int]
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    # How many of the last tokens are penalised, if not all.
    penalty_window: int | None = None
    suppressed: Sequence[int] = ()
    stop_strings: Sequence[str] = ()
    max_tokens: int | None = None
    # With the prompt.
    max_length: int | None = None


@dataclass(frozen=True)
class Checkpoint:
    decoder: Decoder
    defaults: Defaults
    # Called only if text is wanted: a model can work on token ids without a tokenizer.
    read_text: Callable[[], Text]
    has_tokenizer: bool
    # Whether the tokenizer may know of end tokens that `defaults` lacks.
    text_has_ends: bool = False

    def __post_init__(self) -> None:
        decoder, unused = self.decoder, dict(self.decoder.weights)
        if decoder.heads % decoder.kv_heads:
            raise ValueError(f"its {decoder.heads} heads cannot share {decoder.kv_heads} key and value heads")
        for rope in (each for each in vars(decoder).values() if isinstance(each, Rope)):
            if not np.all(np.abs([*rope.frequencies, rope.magnitude]) <= np.finfo(np.float32).max):
                raise ValueError("its RoPE settings give frequencies that are not finite")

        def take(name: str, shape: tuple[int, ...], required: bool = True) -> None:
            weight = unused.pop(name, None)
            if weight is None and required:
                raise ValueError(f"lacks the tensor {name}")
            if weight is not None and weight.shape != shape:
                raise ValueError(f"the tensor {name} must have shape {shape}, but has {weight.shape}")
            is_float = isinstance(weight, bg.Tensor) and bg.isdtype(weight.dtype, "real floating")
            if weight is not None and not is_float and (isinstance(weight, bg.Tensor) or len(shape) == 1):
                kind = weight.dtype if isinstance(weight, bg.Tensor) else weight.format
                raise ValueError(f"the tensor {name} must be of floats, but is {kind}")

        for name, shape in decoder.outer_shapes().items():
            take(name, shape)
        take("output.weight", (decoder.vocabulary, decoder.width), required=False)
        take("output.bias", (decoder.vocabulary,), required=False)
        for layer in range(decoder.layers):
            for name, shape in decoder.layer_shapes(layer).items():
                take(f"blk.{layer}.{name}", shape)
                if (part := name.removesuffix(".weight")) in (*ATTENTION, *FEED_FORWARD):
                    take(f"blk.{layer}.{part}.bias", shape[:1], required=False)
        # To ignore one would be to compute some other model.
        if unused:
            raise ValueError(f"has the tensor {min(unused)}, which is no part of its architecture")
