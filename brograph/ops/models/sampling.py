"""Drawing tokens from logits."""

import numpy as np

from brograph.ir import build, dtypes, lengths
from brograph.ir.lengths import Length
from brograph.ir.node import Node, elementwise
from brograph.ir.primitives import composites, elementwise as pointwise
from brograph.ir.requirements import require_at_most
from brograph.ops.array.random import key_and_blocks
from brograph.ops.array.reductions import argmax
from brograph.ops.support.arguments import as_float, as_int, require_choice
from brograph.ops.support.operands import TensorLike, float_node, require_rank
from brograph.ops.support.ranking import (
    count_of,
    leading_positions,
    level_reaching,
    pick,
    position_of_flag,
    row_sum,
    running_sum,
)
from brograph.ops.support.streams import uniform_at
from brograph.tensor.tensor import Tensor

_OP = "sample_logits"
# A row of up to this length is sorted. A search takes less time, but more kernels.
_SHORT_ROW = 1024


def constant_rows(op: str, name: str, value: TensorLike) -> Node:
    """Logits in the dtype to compute in, which pass no gradient."""
    node = float_node(op, name, value)
    require_rank(op, name, node, 1)
    require_at_most(1, node.shape[-1], f"{op}: the vocabulary must not be empty, but got shape {node.shape}")
    return composites.stop_gradient(build.widen(node))


def as_temperature(op: str, name: str, value: float, dtype: dtypes.DType) -> float:
    """0, or a positive number that is neither 0 nor infinite in `dtype`."""
    if not as_float(op, name, value) >= 0:
        raise ValueError(f"{op}: {name} must not be negative, but got {value}")
    limits = np.finfo(dtype)
    return min(max(float(value), float(limits.tiny)), float(limits.max)) if value else 0.0


def as_top_k(op: str, name: str, value: int | None, vocabulary: Length) -> Length | None:
    """How many to keep, or None for all."""
    if value is None:
        return None
    if as_int(op, name, value) < 1:
        raise ValueError(f"{op}: {name} must be at least 1, but got {value}")
    return None if lengths.at_most(vocabulary, int(value)) else lengths.minimum(int(value), vocabulary)


def _weights(values: Node, peak: Node, temperature: float) -> Node:
    """The probabilities times a common factor."""
    return pointwise.exp_nonpositive((values - peak) / temperature)


def _from_leaders(rows: Node, u: Node, count: Length, temperature: float, top_p: float, joint: bool) -> Node:
    """Draws among the first `count` tokens, which are put in order."""
    tokens = leading_positions(rows, count)
    values = pick(rows, tokens)
    peak = build.narrow(values, -1, 0, 1)
    mass = running_sum(_weights(values, peak, temperature))
    kept = build.narrow(mass, -1, count - 1, 1)
    if top_p < 1:
        whole = row_sum(_weights(rows, peak, temperature)) if joint else kept
        kept = build.reduce(build.where(mass >= whole * top_p, mass, kept), "minimum", [-1])
    return pick(tokens, count_of(mass <= u * kept))


def _from_all(rows: Node, u: Node, temperature: float, top_p: float) -> Node:
    """Draws by searching for the logit at which the running sum passes a mark, then counting along its equals."""
    weights = _weights(rows, build.reduce(rows, "maximum", [-1]), temperature)
    whole = kept = row_sum(weights)
    if top_p < 1:
        # The first token, which is always kept, weighs 1.
        needed = elementwise("maximum", whole * top_p, 1)
        edge = level_reaching(rows, weights, lambda mass: mass >= needed)
        taken = pointwise.ceil((needed - edge.above) / edge.weight)
        taken = elementwise("minimum", taken, build.convert(edge.size, taken.dtype))
        kept = elementwise("minimum", edge.above + taken * edge.weight, whole)
    mark = u * kept
    level = level_reaching(rows, weights, lambda mass: mass > mark)
    skipped = elementwise("minimum", (mark - level.above) / level.weight, build.convert(level.size, mark.dtype))
    return position_of_flag(level.members, elementwise("minimum", build.convert(skipped, dtypes.int64), level.size - 1))


def sample_logits(
    logits: TensorLike,
    key: TensorLike,
    *,
    counter: TensorLike = 0,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    filter_order: str = "top_k_first",
) -> Tensor:
    """One `int64` token for each row of `logits`, `(..., V)`, drawn from `softmax(logits / temperature)`.

    Tokens are ordered by falling logit, and equals by rising index. `top_k` keeps that many, and `top_p` the shortest
    run of those with that much mass: of what `top_k` kept, or with `filter_order="joint"`, of the whole row. Row `n`
    takes the token at which the running sum passes `random.uniform(key, (), counter=counter + n)` of what is kept.
    A logit of `-inf` bans its token, and `temperature=0` gives the argmax.
    """
    rows = constant_rows(_OP, "logits", logits)
    *leading, vocabulary = rows.shape
    temperature = as_temperature(_OP, "temperature", temperature, rows.dtype)
    count = as_top_k(_OP, "top_k", top_k, vocabulary)
    share = 1.0 if top_p is None else as_float(_OP, "top_p", top_p)
    if not 0 <= share <= 1:
        raise ValueError(f"{_OP}: top_p must be in [0, 1], but got {top_p}")
    require_choice(_OP, "filter_order", filter_order, ("top_k_first", "joint"))
    stream, blocks = key_and_blocks(_OP, key, counter, tuple(leading))
    if temperature == 0:
        return argmax(Tensor(rows), axis=-1)

    u = build.reshape(build.convert(uniform_at(stream, blocks), rows.dtype), (*leading, 1))
    if count is None and not lengths.at_most(vocabulary, _SHORT_ROW):
        tokens = _from_all(rows, u, temperature, share)
    else:
        joint = filter_order == "joint" and count is not None
        tokens = _from_leaders(rows, u, vocabulary if count is None else count, temperature, share, joint)
    return Tensor(build.reshape(tokens, leading))
