"""The options of a generation, checked and completed from the model's own."""

import math
import numbers
import secrets
from collections.abc import Iterable, Mapping
from typing import Any, TypedDict

import numpy as np

from brograph.llm.checkpoint import Defaults
from brograph.llm.engine.sampler import MOST_LOGPROBS, Sampling

# Of a penalty or a bias. Far beyond it, sums would overflow.
_LARGEST = 1e6


class Options(TypedDict, total=False):
    """One that is None is as the model's files say. docs/language-models.md has their meanings."""

    max_tokens: int | None
    temperature: float
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    seed: int | None
    stop: str | Iterable[int | str] | None
    logprobs: int | None
    response_format: Mapping[str, Any] | None


NAMES = frozenset(Options.__annotations__)


def most_tokens(options: Options, defaults: Defaults, prompt_length: int, context: int) -> int:
    room = context - prompt_length + 1
    if (given := options.get("max_tokens")) is not None:
        return min(room, whole_number("generate", "max_tokens", given, 0))
    if defaults.max_tokens:
        return min(room, defaults.max_tokens)
    if defaults.max_length and defaults.max_length > prompt_length:
        return min(room, defaults.max_length - prompt_length)
    return room


def sampling_of(options: Options, defaults: Defaults, vocabulary: int) -> Sampling:
    def number(name: str, default: Any, least: float, most: float) -> Any:
        return default if (value := options.get(name)) is None else _number(name, value, least, most)

    def whole(name: str, default: Any, least: float) -> Any:
        return default if (value := options.get(name)) is None else whole_number("generate", name, value, least)

    penalty = number("repetition_penalty", defaults.repetition_penalty or 1, 0, math.inf)
    if not penalty:
        raise ValueError("generate: repetition_penalty must be above 0. For none it is 1")
    if (logprobs := whole("logprobs", None, 0)) is not None and logprobs > MOST_LOGPROBS:
        raise ValueError(f"generate: logprobs must be at most {MOST_LOGPROBS}, but got {logprobs}")
    if not isinstance(biases := options.get("logit_bias") or {}, Mapping):
        raise TypeError(f"generate: logit_bias must map token ids to numbers, but got {biases!r:.60}")
    values = [
        each if each == -math.inf else _number("logit_bias", each, -_LARGEST, _LARGEST) for each in biases.values()
    ]
    biases = dict(zip(token_ids("generate: logit_bias", list(biases), vocabulary), values, strict=True))
    return Sampling(
        temperature=number("temperature", 0.0, 0, math.inf),
        top_k=whole("top_k", defaults.top_k, 1),
        top_p=number("top_p", defaults.top_p, 0, 1),
        min_p=number("min_p", defaults.min_p, 0, 1),
        seed=whole("seed", secrets.randbits(64), -math.inf),
        repetition_penalty=penalty,
        penalty_window=defaults.penalty_window,
        presence_penalty=number("presence_penalty", 0.0, -_LARGEST, _LARGEST),
        frequency_penalty=number("frequency_penalty", 0.0, -_LARGEST, _LARGEST),
        logit_bias=biases | {token: -math.inf for token in defaults.suppressed if 0 <= token < vocabulary},
        logprobs=logprobs,
    )


def stops_of(options: Options, defaults: Defaults, vocabulary: int) -> tuple[frozenset[int] | None, list[str]]:
    """The end tokens, or None for the model's, and the strings."""
    stop: Any = options.get("stop")
    if stop is None:
        return None, list(defaults.stop_strings)
    stop = stop.tolist() if hasattr(stop, "tolist") else stop
    if not isinstance(stop, Iterable) or isinstance(stop, bytes):
        raise TypeError(f"generate: stop must be a string, or a sequence of strings or ids, but got {stop!r:.60}")
    items = [stop] if isinstance(stop, str) else list(stop)
    strings = [each for each in items if isinstance(each, str)]
    ids = token_ids("generate: stop", [each for each in items if not isinstance(each, str)], vocabulary)
    if "" in strings:
        raise ValueError("generate: a string in stop cannot be empty")
    return (None, [*strings, *defaults.stop_strings]) if strings and not ids else (frozenset(ids), strings)


def token_ids(caller: str, ids: Any, vocabulary: int) -> list[int]:
    values = ids.tolist() if hasattr(ids, "tolist") else ids
    if not isinstance(values, Iterable) or isinstance(values, str | bytes):
        raise TypeError(f"{caller}: needs a sequence of token ids, but got {values!r:.60}")
    tokens = [whole_number(caller, "a token id", each, -math.inf) for each in values]
    for token in tokens:
        if not 0 <= token < vocabulary:
            raise IndexError(f"{caller}: token id {token} is out of range for a vocabulary of {vocabulary}")
    return tokens


def whole_number(caller: str, name: str, value: Any, least: float) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"{caller}: {name} must be an int, but got {value!r:.60}")
    if value < least:
        raise ValueError(f"{caller}: {name} must be at least {least}, but got {value}")
    return int(value)


def _number(name: str, value: Any, least: float, most: float) -> float:
    if not isinstance(value, numbers.Real):
        raise TypeError(f"generate: {name} must be a number, but got {value!r:.60}")
    if not least <= float(value) <= most:
        raise ValueError(f"generate: {name} must be in [{least:g}, {most:g}], but got {value}")
    return float(value)
