"""Whisper, from samples of sound to tokens, written with brograph's public ops."""

import json
import warnings
from collections.abc import Iterator
from enum import IntEnum
from pathlib import Path
from typing import Any

import numpy as np

import brograph as bg

# Every Whisper model hears 30 seconds at 16 kHz, as frames of 25 ms that are 10 ms apart.
SAMPLE_RATE = 16000
WINDOW_SAMPLES = 30 * SAMPLE_RATE
FRAME_SAMPLES, HOP_SAMPLES = 400, 160


def mel_filters(count: int) -> np.ndarray:
    """`(count, bins)` triangles of equal area, evenly spaced on Slaney's scale."""
    # The scale is linear up to 15 mels, which is 1 kHz. Above that, 27 mels multiply the frequency by 6.4.
    mels = np.linspace(0, 15 + 27 * np.log(SAMPLE_RATE / 2000) / np.log(6.4), count + 2)
    corners = np.where(mels < 15, mels / 15, 6.4 ** ((mels - 15) / 27)) * 1000
    bins = np.fft.rfftfreq(FRAME_SAMPLES, 1 / SAMPLE_RATE)
    triangles = np.lib.stride_tricks.sliding_window_view(corners, 3)
    return np.array([np.interp(bins, each, [0, 2 / (each[2] - each[0]), 0]) for each in triangles], np.float32)


def log_mel(samples: bg.Tensor, bands: int) -> bg.Tensor:
    """The `(bands, frames)` features of mono samples, with a range of 80 dB."""
    hann = np.hanning(FRAME_SAMPLES + 1)[:-1].astype(np.float32)
    spectrum = bg.stft(samples, FRAME_SAMPLES, hop_length=HOP_SAMPLES, window=hann)[:, :-1]
    power = bg.square(bg.real(spectrum)) + bg.square(bg.imag(spectrum))
    levels = bg.log10(bg.maximum(mel_filters(bands) @ power, 1e-10))
    return (bg.maximum(levels, levels.max() - 8) + 4) / 4


class Whisper:
    """The network. `listen` fills the states that cross-attention reads, and `next_logits` extends the others."""

    def __init__(self, config: dict[str, Any], weights: dict[str, bg.Tensor]) -> None:
        self.config, self.weights = config, weights
        heads = config["decoder_attention_heads"]

        def caches(length: int) -> list[list[bg.State]]:
            blank = bg.zeros((heads, length, config["d_model"] // heads)).realize()
            return [[bg.State(blank), bg.State(blank)] for _ in range(config["decoder_layers"])]

        # The keys and values of each layer.
        self._heard, self._written = caches(config["max_source_positions"]), caches(config["max_target_positions"])

    def encode(self, features: bg.Tensor) -> bg.Tensor:
        """A vector for every second one of the `(bands, frames)` features."""
        x = bg.gelu(bg.conv1d(features, *self._parameters("encoder.conv1"), padding=1))
        x = bg.gelu(bg.conv1d(x, *self._parameters("encoder.conv2"), stride=2, padding=1))
        x = x.mT + self.weights["encoder.embed_positions.weight"]
        for index in range(self.config["encoder_layers"]):
            name = f"encoder.layers.{index}"
            normed = self._norm(x, f"{name}.self_attn_layer_norm")
            q, k, v = (self._heads(normed, f"{name}.self_attn.{part}_proj") for part in "qkv")
            x = x + self._merged(bg.scaled_dot_product_attention(q, k, v), f"{name}.self_attn")
            x = x + self._feed_forward(x, name)
        return self._norm(x, "encoder.layer_norm")

    def listen(self, samples: bg.Tensor) -> None:
        """Encodes a window of sound, and projects its keys and values once for all the tokens to come."""
        encoded = self.encode(log_mel(samples, self.config["num_mel_bins"]))
        for index, states in enumerate(self._heard):
            for part, state in zip("kv", states, strict=True):
                state.value = self._heads(encoded, f"decoder.layers.{index}.encoder_attn.{part}_proj")

    def next_logits(self, ids: bg.Tensor, position: bg.Tensor) -> bg.Tensor:
        """The scores of the token after `ids`, which follow the first `position` tokens in the cache."""
        table, positions = self.weights["decoder.embed_tokens.weight"], position + bg.arange(ids.shape[0])
        x = bg.embedding(ids, table) + bg.embedding(positions, self.weights["decoder.embed_positions.weight"])
        for index in range(self.config["decoder_layers"]):
            name = f"decoder.layers.{index}"
            x = x + self._attend_to_text(x, position, self._written[index], f"{name}.self_attn")
            x = x + self._attend_to_sound(x, self._heard[index], f"{name}.encoder_attn")
            x = x + self._feed_forward(x, name)
        return bg.linear(self._norm(x[-1], "decoder.layer_norm"), table)

    def _attend_to_text(self, x: bg.Tensor, position: bg.Tensor, cache: list[bg.State], name: str) -> bg.Tensor:
        normed = self._norm(x, f"{name}_layer_norm")
        q, k, v = (self._heads(normed, f"{name}.{part}_proj") for part in "qkv")
        keys, values = cache
        keys.value = bg.kv_cache_update(keys.value, k, position)
        values.value = bg.kv_cache_update(values.value, v, position)
        y = bg.scaled_dot_product_attention(q, keys.value, values.value, is_causal=True, kv_len=position + x.shape[0])
        return self._merged(y, name)

    def _attend_to_sound(self, x: bg.Tensor, cache: list[bg.State], name: str) -> bg.Tensor:
        q = self._heads(self._norm(x, f"{name}_layer_norm"), f"{name}.q_proj")
        keys, values = cache
        return self._merged(bg.scaled_dot_product_attention(q, keys.value, values.value), name)

    def _feed_forward(self, x: bg.Tensor, name: str) -> bg.Tensor:
        inner = bg.gelu(self._linear(self._norm(x, f"{name}.final_layer_norm"), f"{name}.fc1"))
        return self._linear(inner, f"{name}.fc2")

    def _heads(self, x: bg.Tensor, name: str) -> bg.Tensor:
        """A projection of `(length, width)`, as `(heads, length, width / heads)`."""
        heads = self.config[f"{name.partition('.')[0]}_attention_heads"]
        return bg.moveaxis(self._linear(x, name).reshape(x.shape[0], heads, x.shape[1] // heads), 1, 0)

    def _merged(self, heads: bg.Tensor, name: str) -> bg.Tensor:
        return self._linear(bg.flatten(bg.moveaxis(heads, 0, 1), 1), f"{name}.out_proj")

    def _linear(self, x: bg.Tensor, name: str) -> bg.Tensor:
        # A bias of the keys would cancel in the softmax, so they have none.
        weight = self.weights[f"{name}.weight"]
        return bg.linear(x, weight, None if name.endswith("k_proj") else self.weights[f"{name}.bias"])

    def _norm(self, x: bg.Tensor, name: str) -> bg.Tensor:
        return bg.layer_norm(x, x.shape[-1], *self._parameters(name))

    def _parameters(self, name: str) -> tuple[bg.Tensor, bg.Tensor]:
        return self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]


class Choice(IntEnum):
    """What the next token is, which limits what it may be."""

    LANGUAGE = 0
    FIRST_WORD = 1
    LATER_WORD = 2


class Recognizer:
    """Greedy decoding, with one compiled call for a window of sound and one for each token."""

    def __init__(self, folder: Path) -> None:
        """Reads `config.json`, `generation_config.json` and `model.safetensors`, as transformers saves them."""
        config, settings = _read_json(folder / "config.json"), _read_json(folder / "generation_config.json")
        if (config.get("model_type"), config.get("activation_function")) != ("whisper", "gelu"):
            raise ValueError(f'{folder / "config.json"} must have the model_type "whisper" and the activation "gelu"')
        weights = bg.load_weights(folder / "model.safetensors")
        model = Whisper(config, {name.removeprefix("model."): w.astype(bg.float32) for name, w in weights.items()})
        # By code, such as "en". A model for English alone has none.
        self.languages = {token.strip("<|>"): number for token, number in settings.get("lang_to_id", {}).items()}
        self._start, self._end = settings["decoder_start_token_id"], settings["eos_token_id"]
        self._task = [settings["task_to_id"]["transcribe"]] if self.languages else []
        self._no_timestamps, self._capacity = settings["no_timestamps_token_id"], config["max_target_positions"]

        allowed = np.zeros((len(Choice), config["vocab_size"]), bool)
        allowed[Choice.LANGUAGE, list(self.languages.values())] = True
        allowed[Choice.FIRST_WORD :, : self._end + 1] = True  # The special tokens follow the end token.
        allowed[Choice.FIRST_WORD :, settings["suppress_tokens"]] = False
        allowed[Choice.FIRST_WORD, settings["begin_suppress_tokens"]] = False

        def likeliest(ids: bg.Tensor, position: bg.Tensor, choice: bg.Tensor) -> bg.Tensor:
            return bg.where(bg.asarray(allowed)[choice], model.next_logits(ids, position), -bg.inf).argmax()

        integer = bg.Spec((), "int64")
        self._listen = bg.compile(model.listen, bg.Spec((WINDOW_SAMPLES,), "float32"))
        self._likeliest = bg.compile(likeliest, bg.Spec(("tokens",), "int64"), integer, integer)

    def tokens(self, samples: np.ndarray, language: str | None = None) -> Iterator[int]:
        """The words in at most `WINDOW_SAMPLES` mono samples. The language is detected unless it is given."""
        if language not in (None, *(self.languages or ["en"])):
            raise ValueError(f"the model has no language {language!r}, only {', '.join(self.languages or ['en'])}")
        self._listen(np.pad(samples, (0, WINDOW_SAMPLES - len(samples))))
        ids, position = [self._start], 0
        if self.languages and language:
            ids.append(self.languages[language])
        elif self.languages:
            ids, position = [self._next(ids, position, Choice.LANGUAGE)], 1
        ids, choice = [*ids, *self._task, self._no_timestamps], Choice.FIRST_WORD
        while position + len(ids) <= self._capacity:
            token = self._next(ids, position, choice)
            if token == self._end:
                return
            yield token
            ids, position, choice = [token], position + len(ids), Choice.LATER_WORD
        warnings.warn(f"the model stopped at its limit of {self._capacity} tokens: words may be missing", stacklevel=2)

    def _next(self, ids: list[int], position: int, choice: Choice) -> int:
        return self._likeliest(*(np.array(each, np.int64) for each in (ids, position, choice))).item()


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path} is not a JSON object: {error}") from None
