"""Random ops. Each draws anew whenever it runs."""

import contextvars
import math
from typing import Any

import numpy as np

import brograph as bg
from brograph import Tensor
from brograph.onnx.graph import Node
from brograph.onnx.registry import Call, Raw, converts
from brograph.onnx.tensors import dtype_of
from brograph.onnx.values import as_tensor, scalar_of

# The Mersenne Twister's words of state, and how far ahead the word lies that each is mixed with.
_WORDS, _AHEAD = 624, 397


def _seed(node: Node) -> int | None:
    seed = node.attributes.get("seed", math.nan)
    return int(seed) % 2**32 if math.isfinite(seed) else None


def _series(node: Node, start: Any) -> bg.State:
    if node.series is None:
        # Made in an empty context, since it outlives the trace that first needs it.
        node.series = contextvars.Context().run(bg.State, start, name="seed")
    return node.series


def _next_key(node: Node) -> Tensor:
    if (seed := _seed(node)) is None:
        return bg.random.fresh_key()
    # Spread out, so that the series of one seed does not run into that of the next.
    series = _series(node, np.random.default_rng(seed).integers(2**63))
    key = series.value
    series.value = key + 1
    return key


@converts("RandomNormal")
def normal(
    *, call: Call, shape: list[int], dtype: int = 1, mean: float = 0.0, scale: float = 1.0, seed: float = 0.0
) -> Tensor:
    return _scaled(bg.random.normal(_next_key(call.node), shape), scale, mean, dtype_of(dtype))


@converts("RandomNormalLike")
def normal_like(
    x: Tensor, *, call: Call, dtype: int = 0, mean: float = 0.0, scale: float = 1.0, seed: float = 0.0
) -> Tensor:
    return _scaled(bg.random.normal(_next_key(call.node), x.shape), scale, mean, _dtype_or(dtype, x))


@converts("RandomUniform")
def uniform(
    *, call: Call, shape: list[int], dtype: int = 1, high: float = 1.0, low: float = 0.0, seed: float = 0.0
) -> Tensor:
    return _scaled(bg.random.uniform(_next_key(call.node), shape), high - low, low, dtype_of(dtype))


@converts("RandomUniformLike")
def uniform_like(
    x: Tensor, *, call: Call, dtype: int = 0, high: float = 1.0, low: float = 0.0, seed: float = 0.0
) -> Tensor:
    return _scaled(bg.random.uniform(_next_key(call.node), x.shape), high - low, low, _dtype_or(dtype, x))


def _dtype_or(dtype: int, x: Tensor) -> Any:
    return dtype_of(dtype) if dtype else x.dtype


def _scaled(draws: Tensor, scale: float, offset: float, dtype: Any) -> Tensor:
    wide = draws.astype(dtype) if dtype == bg.float64 else draws
    return (wide * scale + offset).astype(dtype)


@converts("Bernoulli")
def bernoulli(p: Tensor, *, call: Call, dtype: int = 0, seed: float = 0.0) -> Tensor:
    """1 with probability `p`, as the op is described. Its definition as a function gives that for `1 - p`."""
    return bg.random.bernoulli(_next_key(call.node), p).astype(_dtype_or(dtype, p))


@converts("Multinomial")
def multinomial(logits: Tensor, *, call: Call, dtype: int = 6, sample_size: int = 1, seed: float = 0.0) -> Tensor:
    if logits.ndim != 2 or sample_size < 1:
        raise ValueError(f"needs a matrix and a positive sample_size, but got {logits.shape} and {sample_size}")
    wide = logits.astype(bg.float64)
    running = bg.cumulative_sum(bg.exp(wide - bg.max(wide, axis=1, keepdims=True)), axis=1)
    fractions = bg.random.uniform(_next_key(call.node), (logits.shape[0], sample_size)).astype(bg.float64)
    marks = fractions * bg.max(running, axis=1, keepdims=True)
    return bg.count_nonzero(running[:, None, :] <= marks[:, :, None], axis=2).astype(dtype_of(dtype))


@converts("Dropout")
def dropout(x: Tensor, ratio: Raw = None, training_mode: Raw = None, *, call: Call, seed: int = 0) -> tuple[Any, ...]:
    share = 0.5 if ratio is None else scalar_of(ratio)
    if training_mode is None or scalar_of(training_mode) == 0 or share == 0:
        return x, bg.ones(x.shape, dtype=bg.bool if call.node.opset >= 10 else x.dtype)
    if share is not None and not 0 < share < 1:
        raise ValueError(f"the ratio must be in [0, 1), but got {share}")
    given = as_tensor(ratio).reshape(()).astype(bg.float32) if share is None else bg.asarray(share, dtype=bg.float32)
    dropped = bg.where(as_tensor(training_mode).reshape(()), given, 0)
    is_seeded = _seed(call.node) is not None
    fractions = _twisted(call.node, x.size) if is_seeded else bg.random.uniform(_next_key(call.node), (x.size,))
    kept = fractions.reshape(x.shape) >= dropped
    return (x * kept.astype(x.dtype) * (1 / (1 - dropped))).astype(x.dtype), kept


def _twisted(node: Node, count: Any) -> Tensor:
    """Fractions from the Mersenne Twister. ONNX's tests of `Dropout` expect those of NumPy's `RandomState(seed)`."""
    series = _series(node, np.random.RandomState(_seed(node)).get_state(legacy=False)["state"]["key"])
    # A fraction takes two words, of which `float32` has room for the first alone.
    rounds = (2 * count + _WORDS - 1) // _WORDS
    series.value, words = bg.scan(lambda old, _: (new := _twist(old), new[::2]), series.value, length=rounds)
    words = bg.take(words.reshape((rounds * (_WORDS // 2),)), bg.arange(count))
    words ^= words >> 11
    words ^= (words << 7) & 0x9D2C5680
    words ^= (words << 15) & 0xEFC60000
    words ^= words >> 18
    return (words >> 8).astype(bg.float32) * 2.0**-24


def _twist(words: Tensor) -> Tensor:
    """The next state, in runs so short that no word depends on another of its run."""
    for start in range(0, _WORDS, _WORDS - _AHEAD):
        count = min(_WORDS - _AHEAD, _WORDS - start)
        joined = (words[:count] & 0x80000000) | (words[1 : count + 1] & 0x7FFFFFFF)
        new = words[_AHEAD : _AHEAD + count] ^ (joined >> 1) ^ ((joined & 1) * 0x9908B0DF)
        words = bg.concat([words[count:], new])
    return words
