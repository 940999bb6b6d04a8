"""Rearranging weights, float or quantised. Floats stay lazy, so that a model is converted a matrix at a time."""

import itertools
from collections.abc import Callable, Sequence
from typing import TypeAlias

import brograph as bg

Weight: TypeAlias = bg.Tensor | bg.QuantizedTensor


def is_kept_exact(name: str) -> bool:
    """As in llama.cpp, two small matrices are never quantised. An error in a router changes the choice of experts."""
    return name.endswith(("ffn_gate_inp.weight", "position_embd.weight"))


def rearranged(weights: Sequence[Weight], arrange: Callable[[list[bg.Tensor]], bg.Tensor]) -> Weight:
    """`arrange` must keep rows whole, since of quantised weights it is given their bytes."""
    floats = [each for each in weights if isinstance(each, bg.Tensor)]
    encoded = [each for each in weights if isinstance(each, bg.QuantizedTensor)]
    if not encoded:
        return arrange(floats)
    if floats or len({each.format for each in encoded}) > 1:
        raise ValueError("the parts of one tensor are in different formats")
    rows = arrange([bg.to_blocks(each) for each in encoded])
    return bg.from_blocks(rows, encoded[0].format, (*rows.shape[:-1], encoded[0].shape[-1]))


def cut(weight: Weight, counts: Sequence[int], axis: int = 0) -> list[Weight]:
    """Into runs of so many rows."""

    def run(start: int, stop: int) -> Weight:
        return rearranged([weight], lambda rows: rows[0][(slice(None),) * axis + (slice(start, stop),)])

    return list(itertools.starmap(run, itertools.pairwise(itertools.accumulate(counts, initial=0))))


def with_pairs_together(weight: Weight, head_size: int) -> Weight:
    """Puts side by side the two rows of each head that RoPE turns together, which were half a head apart."""

    def arrange(rows: list[bg.Tensor]) -> bg.Tensor:
        halves = rows[0].reshape(-1, 2, head_size // 2, rows[0].size // rows[0].shape[0])
        return bg.permute_dims(halves, (0, 2, 1, 3)).reshape(rows[0].shape)

    return rearranged([weight], arrange)
