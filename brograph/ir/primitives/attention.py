"""Attention, and the gradients of its queries, keys and values. Neither kernel stores the scores."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from brograph.ir import autodiff, batching, build, dtypes
from brograph.ir.dtypes import DType
from brograph.ir.lengths import Length, Shape, estimate, product, total
from brograph.ir.node import Array, Backward, Batch, Gradients, Kind, Node, Primitive, full
from brograph.ir.primitives import composites
from brograph.ir.primitives.elementwise import tanh
from brograph.ir.primitives.products import matmul
from brograph.ir.primitives.rules import expect, expect_dtype
from brograph.ir.primitives.views import clamp_positions, gather

HIDING_BIAS = -1e30
# The gradient's queries are cut into parts of at least so many, until there are so many batch entries.
_LEAST_QUERIES, _ENOUGH_ENTRIES = 256, 64


class Attention(NamedTuple):
    capped: bool
    # Whether a bias of at most `HIDING_BIAS` replaces its score, even one that is not finite.
    bias_hides: bool = False
    # Whether a query whose weights are NaN gives zeros, like one that sees no key.
    drops_nan: bool = False
    # Whether a query for which there are keys, but whose scores are all -inf, gives NaN instead of zeros.
    blind_is_nan: bool = False
    # Whether its two products may be done in 16-bit integers.
    in_shorts: bool = False
    # Whether keys and values lie in pages, (..., pages, page length, features), of which the last operand lists some.
    paged: bool = False
    # Whether two more columns give a query's highest score, and the sum of its weights relative to that.
    with_masses: bool = False


class AttentionOperands(NamedTuple):
    """All but the 0-d operands have the same leading axes."""

    queries: Any  # (..., q, d)
    keys: Any  # (..., k, d)
    values: Any  # (..., k, e)
    bias: Any  # (..., q, k), added to the scores; -inf hides a key
    first: Any  # (..., q) int64: a query sees the keys from `first`...
    stop: Any  # (..., q) int64: ...up to `stop`. Keys from the largest `stop` on are never read.
    scale: Any  # 0-d
    cap: Any  # 0-d; if `capped`, a scaled score s becomes cap * tanh(s / cap)
    sinks: Any = None  # (..., q), if given: the score of one more key, whose value is zeros


def _in_sequence(attributes: Attention, operands: tuple[Node, ...]) -> tuple[Node, ...]:
    """The operands without pages. As with `gather`, ops put a `check` in front of their table."""
    if not attributes.paged:
        return operands
    queries, *pools, table = (*operands[:3], operands[-1])
    expect_dtype("attention", [dtypes.int64], table)
    fits = table.ndim > 0 and all(pool.shape[:-3] == table.shape[:-1] and pool.ndim == table.ndim + 2 for pool in pools)
    expect(fits and pools[0].shape[:-1] == pools[1].shape[:-1], "attention", "pages must fit their table", *operands)
    return queries, *(listed_pages(pool, table) for pool in pools), *operands[3:-1]


def listed_pages(pool: Node, table: Node) -> Node:
    """`(..., n * rows, d)`: the pages of `pool`, `(..., pages, rows, d)`, that `table`, `(..., n)`, lists."""
    positions = build.broadcast(build.reshape(table, (*table.shape, 1, 1)), (*table.shape, *pool.shape[-2:]))
    pages = gather(pool, positions, axis=pool.ndim - 3)
    return build.reshape(pages, (*table.shape[:-1], table.shape[-1] * pool.shape[-2], pool.shape[-1]))


def _listed_pages(pool: Array, table: Array) -> Array:
    pages = np.take_along_axis(pool, clamp_positions(table, pool.shape[-3])[..., None, None], -3)
    return pages.reshape(*table.shape[:-1], table.shape[-1] * pool.shape[-2], pool.shape[-1])


def _attention_type(attributes: Attention, *operands: Node) -> tuple[Shape, DType]:
    queries, keys, values, bias, first, stop, scale, cap, *sinks = _in_sequence(attributes, operands)
    expect_dtype("attention", dtypes.WIDE_FLOATS, queries, bias, scale, cap, *sinks)
    for stored in (keys, values):
        if dtypes.computed_in(stored.dtype) != queries.dtype:
            expect_dtype("attention", dtypes.WIDE_FLOATS, queries, stored)
    expect_dtype("attention", [dtypes.int64], first, stop)
    fits = (
        queries.ndim == keys.ndim >= 2
        and keys.shape == (*queries.shape[:-2], keys.shape[-2], queries.shape[-1])
        and values.shape[:-1] == keys.shape[:-1]
        and bias.shape == (*queries.shape[:-1], keys.shape[-2])
        and first.shape == stop.shape == queries.shape[:-1]
        and scale.shape == cap.shape == ()
        and [each.shape for each in sinks] in ([], [first.shape])
    )
    expect(fits, "attention", "shapes must fit together", *operands)
    return (*queries.shape[:-1], values.shape[-1] + 2 * attributes.with_masses), queries.dtype


def _attention(attributes: Attention, *operands: Array) -> Array:
    if attributes.paged:
        operands = (operands[0], *(_listed_pages(pool, operands[-1]) for pool in operands[1:3]), *operands[3:-1])
    queries, keys, values, bias, first, stop, scale, cap, sinks = AttentionOperands(*operands)
    position = np.arange(keys.shape[-2])
    in_range = (first[..., None] <= position) & (position < stop[..., None])
    scores = queries @ keys.astype(queries.dtype).swapaxes(-1, -2) * scale
    if attributes.capped:
        scores = cap * np.tanh(scores / cap)
    if attributes.bias_hides:
        scores = np.where(bias <= HIDING_BIAS, 0, scores)
    scores = np.where(in_range, scores + bias, -np.inf)
    peak = scores.max(-1, keepdims=True, initial=-np.inf)
    weights = np.exp(scores - np.where(peak == -np.inf, 0, peak))
    mass = weights.sum(-1, keepdims=True)
    if sinks is not None:
        mass = mass + np.exp(sinks[..., None] - np.where(peak == -np.inf, np.inf, peak))
    read = np.where(np.expand_dims(in_range.any(-2), -1), values.astype(queries.dtype), 0)
    result = weights / np.where(mass == 0, np.nan if attributes.blind_is_nan else 1, mass) @ read
    result = np.where(np.isnan(mass), 0, result) if attributes.drops_nan else result
    return np.concatenate([result, peak, mass], -1) if attributes.with_masses else result


def attention_from_primitives(
    attributes: Attention, *operands: Node, drop: Callable[[Node], Node] | None = None
) -> Node:
    """Stores the scores. What the kernel never reads is replaced by zeros, since a weight of 0 does not cancel NaN."""
    queries, keys, values, bias, first, stop, scale, cap, sinks = AttentionOperands(*_in_sequence(attributes, operands))
    first, stop = (build.reshape(end, (*end.shape, 1)) for end in (first, stop))
    is_read = build.positions(keys.shape, -2) < build.reduce(stop, "maximum", [-2])
    keys, values = (build.where(is_read, build.widen(stored), 0) for stored in (keys, values))
    sees_keys = first < stop
    scores = matmul(build.where(sees_keys, queries, 0), build.transpose(keys)) * scale
    if attributes.capped:
        scores = cap * tanh(scores / cap)
    if attributes.bias_hides:
        scores = build.where(bias <= HIDING_BIAS, 0, scores)
    position = build.positions(scores.shape, -1)
    scores = build.where((first <= position) & (position < stop), scores + bias, -np.inf)
    if sinks is not None:
        scores = build.concat([scores, build.reshape(sinks, first.shape)], -1)
    weights = build.narrow(composites.softmax(scores, axis=scores.ndim - 1), scores.ndim - 1, 0, keys.shape[-2])
    if attributes.blind_is_nan:
        weights = build.where(build.reduce(weights, "add", [-1]) > 0, weights, np.nan)
    if attributes.drops_nan:
        weights = build.where(weights >= 0, weights, 0)
    return build.where(sees_keys, matmul(drop(weights) if drop else weights, values), 0)


def _attention_rule(step: Backward) -> Gradients:
    queries, keys, values, bias, first, stop, scale, _, *extras = step.operands
    if extras or any(step.attributes) or any(step.wanted[3:]):
        return autodiff.through(attention_from_primitives, step)
    parts = _gradients_in_parts(queries, keys, values, step.cotangent, bias, first, stop, scale)
    return [*(build.convert(part, like.dtype) for part, like in zip(parts, step.operands, strict=False)), *[None] * 5]


def _batch(step: Batch, from_primitives: Callable[..., Node]) -> Node:
    """The kernels take any leading axes, but only one scale and one cap."""
    is_scalar = [not x.shape for x in step.node.operands]
    if any(itertools.compress(step.is_batched, is_scalar)):
        return batching.through(from_primitives, step)
    triples = zip(is_scalar, step.operands, step.all_batched(), strict=True)
    return step.node.primitive.make(tuple(one if stays else each for stays, one, each in triples), step.attributes)


def _attention_samples(draw: Any) -> list[Node]:
    tensors = (draw((2, 11, 5)), draw((2, 70, 5)), draw((2, 70, 19)), draw((2, 11, 70)))
    bounds = (draw((2, 11), "int64", -3, 40), draw((2, 11), "int64", 20, 80))
    scalars = (full(0.4, (), dtypes.float32), full(1.5, (), dtypes.float32))
    one_query = (draw((2, 1, 37)), draw((2, 70, 37), "float16"), draw((2, 70, 64), "float16"), draw((2, 1, 70)))
    its_bounds = (draw((2, 1), "int64", -3, 20), draw((2, 1), "int64", 40, 80))
    pools = (draw((2, 9, 14, 5)), draw((2, 9, 14, 19)))
    return [
        attention(
            tensors[0], *pools, tensors[3], *bounds, *scalars, draw((2, 5), "int64", 0, 8), capped=False, paged=True
        ),
        *(attention(*tensors, *bounds, *scalars, capped=capped) for capped in (False, True)),
        attention(*one_query, *its_bounds, *scalars, capped=False),
        attention(*tensors, *bounds, *scalars, draw((2, 11)), capped=False),
    ]


def _flops(node: Node, by_keys: int, by_values: int) -> Length:
    """As if every query saw every key, in so many products as deep as the keys and so many as deep as the values."""
    queries, keys, values, *others = node.operands
    depth = by_keys * keys.shape[-1] + by_values * values.shape[-1]
    pages = others[-1].shape[-1] if getattr(node.attributes, "paged", False) else 1
    return 2 * product(queries.shape[:-1]) * pages * keys.shape[-2] * depth


# softmax(scores) @ values over the keys that each query sees, and zeros where it sees none.
attention: Primitive = Primitive(
    "attention",
    Kind.KERNEL,
    _attention_type,
    _attention,
    Attention,
    _attention_samples,
    gradient=_attention_rule,
    batch=lambda step: _batch(step, attention_from_primitives),
    flops=lambda node: _flops(node, 1, 1),
    has_epilogue=True,
    strided=(False,) * 3,
    computes_operands=True,
)


def _gradient_type(_: Any, *operands: Node) -> tuple[Shape, DType]:
    queries, keys, values, cotangents, bias, first, stop, scale = operands
    result = attention.infer(Attention(False), queries, keys, values, bias, first, stop, scale, scale)
    expect(result == (cotangents.shape, cotangents.dtype), "attention_gradient", "needs the result's type", cotangents)
    return (*queries.shape[:-2], total(product(each.shape[-2:]) for each in operands[:3])), queries.dtype


def _gradients(_: Any, *operands: Array) -> Array:
    queries, keys, values, cotangents, bias, first, stop, scale = operands
    position = np.arange(keys.shape[-2])
    in_range = (first[..., None] <= position) & (position < stop[..., None])
    keys, values = (
        np.where(np.expand_dims(in_range.any(-2), -1), each.astype(queries.dtype), 0) for each in (keys, values)
    )
    scores = np.where(in_range, queries @ keys.mT * scale + bias, -np.inf)
    peak = scores.max(-1, keepdims=True, initial=-np.inf)
    weights = np.exp(scores - np.where(peak == -np.inf, 0, peak))
    mass = weights.sum(-1, keepdims=True)
    weights /= np.where(mass == 0, 1, mass)
    pulls = cotangents @ values.mT
    slopes = weights * (pulls - (weights * pulls).sum(-1, keepdims=True)) * scale
    parts = (slopes @ keys, slopes.mT @ queries, weights.mT @ cotangents)
    return np.concatenate([part.reshape(*part.shape[:-2], part.shape[-2] * part.shape[-1]) for part in parts], -1)


def _gradients_from_primitives(_: Any, *operands: Node) -> Node:
    queries, keys, values, cotangents, bias, first, stop, scale = operands
    variables = [autodiff.variable(build.widen(each)) for each in (queries, keys, values)]
    result = attention_from_primitives(Attention(False), *variables, bias, first, stop, scale, scale)
    parts = autodiff.gradients([result], variables, [cotangents])
    return build.concat([build.reshape(part, (*part.shape[:-2], product(part.shape[-2:]))) for part in parts], -1)


def _gradient_samples(draw: Any) -> list[Node]:
    tensors = (draw((2, 75, 5)), draw((2, 70, 5)), draw((2, 70, 19)), draw((2, 75, 19)), draw((2, 75, 70)))
    bounds = (draw((2, 75), "int64", 3, 40), draw((2, 75), "int64", 20, 61))
    return [attention_gradient(*tensors, *bounds, full(0.4, (), dtypes.float32))]


# The operands are those of an uncapped `attention`, with the result's cotangent after the values. For each batch entry,
# the result holds the three gradients one after the other.
attention_gradient: Primitive = Primitive(
    "attention_gradient",
    Kind.KERNEL,
    _gradient_type,
    _gradients,
    samples=_gradient_samples,
    gradient=lambda step: autodiff.through(_gradients_from_primitives, step),
    batch=lambda step: _batch(step, _gradients_from_primitives),
    flops=lambda node: _flops(node, 3, 2),
    strided=(False,) * 4,
    computes_operands=True,
)


def _gradients_in_parts(*operands: Node) -> list[Node]:
    """A task takes a whole batch entry. If those are few and long, parts of their queries become entries."""
    queries, keys, values, cotangents, bias, first, stop, scale = operands
    *batch, rows, _ = queries.shape
    entries = max(estimate(product(batch)), 1)
    most = min(rows // _LEAST_QUERIES, _ENOUGH_ENTRIES // entries) if isinstance(rows, int) else 0
    count = next((each for each in range(most, 1, -1) if rows % each == 0), 1)
    if count == 1:
        return _three_gradients(*operands)
    axis = len(batch)

    def cut(x: Node) -> Node:
        return build.reshape(x, (*batch, count, rows // count, *x.shape[axis + 1 :]))

    def shared(x: Node) -> Node:
        return build.broadcast(build.reshape(x, (*batch, 1, *x.shape[axis:])), (*batch, count, *x.shape[axis:]))

    of_queries, *of_shared = _three_gradients(
        cut(queries), shared(keys), shared(values), *map(cut, (cotangents, bias, first, stop)), scale
    )
    parts = of_queries, *(build.reduce(each, "add", [axis]) for each in of_shared)
    return [build.reshape(part, like.shape) for part, like in zip(parts, operands, strict=False)]


def _three_gradients(*operands: Node) -> list[Node]:
    """The result of `attention_gradient`, as views in the shapes of the queries, the keys and the values."""
    joined = attention_gradient(*operands)
    parts = []
    start: Length = 0
    for like in operands[:3]:
        size = product(like.shape[-2:])
        parts.append(build.reshape(build.narrow(joined, joined.ndim - 1, start, size), like.shape))
        start = start + size
    return parts
