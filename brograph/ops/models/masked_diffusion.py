"""The two halves of a masked-diffusion step, on grids `(..., C, T)` of `C` codebooks by `T` frames."""

import numpy as np

from brograph.ir import build, dtypes
from brograph.ir.node import Node, elementwise
from brograph.ir.primitives import composites, reductions
from brograph.ir.primitives.elementwise import log
from brograph.ir.requirements import require_at_most
from brograph.ops.array.reductions import argmax
from brograph.ops.models.sampling import as_temperature, as_top_k, constant_rows
from brograph.ops.support.arguments import as_float, as_int
from brograph.ops.support.broadcasting import shaped_as
from brograph.ops.support.operands import TensorLike, as_node, float_node, integer_node, require_rank
from brograph.ops.support.positions import step_integer
from brograph.ops.support.ranking import leading_positions, pick
from brograph.tensor.tensor import Tensor

_SCORES = "masked_diffusion_scores"


def _needed(name: str, value: TensorLike, reason: str, like: Node) -> Node:
    if value is None:
        raise ValueError(f"{_SCORES}: {reason} needs {name}")
    node = shaped_as(_SCORES, name, float_node(_SCORES, name, value), like.shape)
    return composites.stop_gradient(build.convert(node, like.dtype))


def _gumbel(u: Node) -> Node:
    return -log(-log(u + 1e-10) + 1e-10)


def _log_softmax(rows: Node) -> Node:
    return composites.log_softmax(rows, axis=rows.ndim - 1)


def _no_later_than(rows: Node, last: Node) -> Node:
    """The elements that rank no later than the one at position `last` of their row."""
    bound = pick(rows, last)
    return (rows > bound) | ((rows >= bound) & (build.positions(rows.shape, -1) <= last))


def masked_diffusion_scores(
    logits: TensorLike,
    tokens: TensorLike,
    mask_id: int,
    *,
    uncond_logits: TensorLike = None,
    guidance_scale: float = 0.0,
    layer_penalty: float = 0.0,
    class_temperature: float = 0.0,
    class_top_k: int | None = None,
    class_noise: TensorLike = None,
    position_temperature: float = 0.0,
    position_noise: TensorLike = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """For each cell of `tokens`: a proposed token, a score, and the confidence. `logits` is `(..., C, T, V)`.

    Log-probabilities are moved away from those of `uncond_logits` by `guidance_scale`, and `mask_id` is banned. The
    largest is the confidence, and its token is proposed, unless `class_temperature` has one drawn from the
    `class_top_k` largest. The score is the confidence less `layer_penalty` for each earlier codebook, perturbed under
    `position_temperature`, and `-inf` unless the cell holds `mask_id`. Noise is uniform on `[0, 1)`.
    """
    rows, grid = constant_rows(_SCORES, "logits", logits), as_node(_SCORES, tokens)
    if grid.dtype not in (dtypes.int32, dtypes.int64):
        raise TypeError(f"{_SCORES}: tokens must be int32 or int64, but got {grid.dtype}")
    require_rank(_SCORES, "logits", rows, 3)
    cells, vocabulary = rows.shape[:-1], rows.shape[-1]
    grid, masked = shaped_as(_SCORES, "tokens", grid, cells), as_int(_SCORES, "mask_id", mask_id)
    problem = f"{_SCORES}: mask_id must be in [0, {vocabulary}), but got {masked}"
    require_at_most(0, masked, problem)
    require_at_most(masked + 1, vocabulary, problem)
    class_temperature = as_temperature(_SCORES, "class_temperature", class_temperature, rows.dtype)
    position_temperature = as_temperature(_SCORES, "position_temperature", position_temperature, rows.dtype)
    count = as_top_k(_SCORES, "class_top_k", class_top_k, vocabulary)

    rows = _log_softmax(rows)
    if guidance := as_float(_SCORES, "guidance_scale", guidance_scale):
        unguided = _log_softmax(_needed("uncond_logits", uncond_logits, "guidance_scale", rows))
        rows = _log_softmax(rows + (rows - unguided) * guidance)
    rows = build.where(elementwise("equal", build.positions(rows.shape, -1), masked), -np.inf, rows)
    peak = build.reduce(rows, "maximum", [-1])
    ranks = rows
    if class_temperature:
        noise = _needed("class_noise", class_noise, "class_temperature", rows)
        # Less the peak, so that a low temperature cannot send a whole row to -inf.
        ranks = (rows - peak) / class_temperature + _gumbel(noise)
        if count is not None:
            last = build.narrow(leading_positions(rows, count), -1, count - 1, 1)
            ranks = build.where(_no_later_than(rows, last), ranks, -np.inf)
    proposed = build.convert(argmax(Tensor(ranks), axis=-1)._node, grid.dtype)

    confidence = build.reshape(peak, cells)
    codebook = build.convert(build.positions(cells, -2), rows.dtype)
    scores = confidence - codebook * as_float(_SCORES, "layer_penalty", layer_penalty)
    if position_temperature:
        noise = _needed("position_noise", position_noise, "position_temperature", scores)
        scores = scores / position_temperature + _gumbel(noise)
    return (
        Tensor(proposed),
        Tensor(build.where(elementwise("equal", grid, masked), scores, -np.inf)),
        Tensor(confidence),
    )


def masked_diffusion_commit(
    tokens: TensorLike, pred: TensorLike, scores: TensorLike, count: TensorLike
) -> tuple[Tensor, Tensor]:
    """`tokens` with the `count` best-scoring cells of each grid taken from `pred`, and which those are.

    The earlier of equal cells wins, and one that scores `-inf` never does. `count` is an int, or an integer tensor
    that broadcasts to the axes before `C`.
    """
    op = "masked_diffusion_commit"
    grid, proposed = integer_node(op, "tokens", tokens), integer_node(op, "pred", pred)
    if proposed.dtype != grid.dtype:
        raise TypeError(f"{op}: pred must have the dtype of tokens, {grid.dtype}, but got {proposed.dtype}")
    require_rank(op, "tokens", grid, 2)
    proposed = shaped_as(op, "pred", proposed, grid.shape)
    *leading, codebooks, frames = grid.shape
    cells = codebooks * frames
    rows = build.widen(shaped_as(op, "scores", float_node(op, "scores", scores), grid.shape))
    rows = build.reshape(rows, (*leading, cells))
    wanted = build.broadcast(step_integer(op, "count", count, rows.shape, 1), (*leading, 1))
    order = reductions.top_positions(rows, k=cells, largest=True)
    last = pick(order, elementwise("minimum", wanted, cells) - 1)
    chosen = build.reshape(_no_later_than(rows, last) & (rows > -np.inf) & (wanted > 0), grid.shape)
    return Tensor(build.where(chosen, proposed, grid)), Tensor(chosen)
