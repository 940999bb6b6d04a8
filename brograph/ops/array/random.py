"""The ops of `brograph.random`."""

import functools
import math

import numpy as np

from brograph.ir import build, dtypes, lengths
from brograph.ir.lengths import Length
from brograph.ir.node import Node, elementwise, full, labelled, stretch
from brograph.ir.primitives import elementwise as pointwise, leaves, reductions
from brograph.ops.support.arguments import (
    DTypeLike,
    ShapeLike,
    as_axis,
    as_count,
    as_dtype,
    as_float,
    as_int,
    as_scalar,
    as_shape,
)
from brograph.ops.support.broadcasting import aligned_to
from brograph.ops.support.operands import TensorLike, as_node, float_node, integer_node, rounded
from brograph.ops.support.positions import select
from brograph.ops.support.streams import normal_at, uniform_at, word_argument
from brograph.tensor.dim import Dim
from brograph.tensor.entropy import ENTROPY
from brograph.tensor.tensor import Tensor
from brograph.transforms.mapping import own_part

_ATTEMPTS = 64
# Ranks after every attempt.
_NONE = 2**63
# `truncated_normal` makes its attempts in groups of about this many draws, which bounds its working memory.
_DRAWS_AT_ONCE = 2**20


def _word(op: str, name: str, value: TensorLike) -> Node:
    if as_scalar(value) is not None and not isinstance(value, Dim):
        number = as_int(op, name, value)
        if not -(2**63) <= number < 2**64:
            raise ValueError(f"{op}: {name} must be in [-2**63, 2**64), but got {number}")
        return word_argument(number)
    node = as_node(op, value)
    if node.dtype not in (dtypes.int32, dtypes.int64):
        raise TypeError(f"{op}: {name} must be an int, or an int32 or int64 tensor, but got {node.dtype}")
    if node.shape:
        raise ValueError(f"{op}: {name} must be a scalar, but got shape {node.shape}")
    return build.convert(build.convert(node, dtypes.int64), dtypes.uint64)


def _count_to(length: Length) -> Node:
    return build.convert(leaves.iota(length=length), dtypes.uint64)


def key_and_blocks(op: str, key: TensorLike, counter: TensorLike, shape: lengths.Shape) -> tuple[Node, Node]:
    return _word(op, "key", key), _word(op, "counter", counter) + _count_to(lengths.product(shape))


def fresh_key() -> Tensor:
    """A 0-d `int64` key from the system's entropy. It is new at each call, in compiled and saved programs too."""
    # One call draws once, and its further keys count on from that.
    key, ENTROPY.value = own_part(ENTROPY.value, 1)
    return key


def uniform(key: TensorLike, shape: ShapeLike, *, counter: TensorLike = 0) -> Tensor:
    """`float32` values, uniform on `[0, 1)`, with the same bits on every machine."""
    wanted = as_shape("random.uniform", shape)
    return Tensor(build.reshape(uniform_at(*key_and_blocks("random.uniform", key, counter, wanted)), wanted))


def normal(key: TensorLike, shape: ShapeLike, *, counter: TensorLike = 0) -> Tensor:
    """Standard normal `float32` values, which are always finite."""
    wanted = as_shape("random.normal", shape)
    return Tensor(build.reshape(normal_at(*key_and_blocks("random.normal", key, counter, wanted)), wanted))


def bernoulli(key: TensorLike, p: TensorLike, shape: ShapeLike | None = None, *, counter: TensorLike = 0) -> Tensor:
    """Bools that are True with probability `p`: a number, or a float tensor that broadcasts to `shape`."""
    op = "random.bernoulli"
    if as_scalar(p) is None:
        chance = build.convert(float_node(op, "p", p), dtypes.float32)
    elif 0 <= as_float(op, "p", p) <= 1:
        chance = full(float(p), (), dtypes.float32)
    else:
        raise ValueError(f"{op}: p must be in [0, 1], but got {p}")
    wanted = chance.shape if shape is None else as_shape(op, shape)
    draws = build.reshape(uniform_at(*key_and_blocks(op, key, counter, wanted)), wanted)
    return Tensor(draws < aligned_to(op, "p", chance, wanted))


def _words(op: str, key: TensorLike, counter: TensorLike, shape: lengths.Shape) -> Node:
    """64 random bits for each element."""
    stream, blocks = key_and_blocks(op, key, counter, shape)
    return build.reshape(elementwise("philox", blocks, stream), shape)


def randint(
    key: TensorLike,
    shape: ShapeLike,
    minval: TensorLike,
    maxval: TensorLike,
    dtype: DTypeLike | None = None,
    *,
    counter: TensorLike = 0,
) -> Tensor:
    """Integers, `int64` by default, uniform on `[minval, maxval)`. The bounds may be tensors that broadcast to `shape`.

    Each is the remainder of 64 random bits, so the chances are even to within the range over `2**64`.
    """
    op = "random.randint"
    wanted, chosen = as_shape(op, shape), as_dtype(op, dtype, dtypes.int64)
    if chosen not in dtypes.INTEGERS:
        raise TypeError(f"{op}: dtype must be an integer, but got {chosen}")
    bounds = {"minval": minval, "maxval": maxval}
    low, high = (
        aligned_to(op, name, build.convert(integer_node(op, name, x), dtypes.int64), wanted)
        for name, x in bounds.items()
    )
    lowest, highest = map(int, dtypes.extremes(chosen))
    problem = f"{op}: minval must be below maxval, and the values between them must fit {chosen}"
    if all(type(as_scalar(each)) is int for each in bounds.values()):
        if not lowest <= minval < maxval <= highest + 1:
            raise ValueError(f"{problem}, but got {minval} and {maxval}")
    else:
        is_valid = (low < high) & (low >= lowest) & (high - 1 <= min(highest, 2**63 - 1))
        high = pointwise.check(
            stretch(high, is_valid.shape), is_valid, message=labelled(problem + ", but maxval is {value}")
        )
    offsets = _words(op, key, counter, wanted) % build.convert(high - low, dtypes.uint64)
    return rounded(build.convert(offsets, dtypes.int64) + low, chosen)


def permutation(key: TensorLike, x: TensorLike, axis: int = 0, *, counter: TensorLike = 0) -> Tensor:
    """`x` shuffled along `axis`, or if it is a length `n`, the numbers below that. It uses `n` blocks of the stream."""
    op = "random.permutation"
    node = as_node(op, x)
    if not node.ndim:
        node = leaves.iota(length=as_count(op, "x", x))
    axis = as_axis(op, axis, node.ndim)
    order = reductions.top_positions(_words(op, key, counter, (node.shape[axis],)), k=node.shape[axis], largest=False)
    return Tensor(select(node, order, axis))


def truncated_normal(
    key: TensorLike, lower: float, upper: float, shape: ShapeLike, *, counter: TensorLike = 0
) -> Tensor:
    """Standard normal `float32` values within `[lower, upper]`. It uses `64 * size` blocks of the stream.

    Each element is the first of 64 draws that lies within the bounds, or else the last, clipped. That befalls a share
    `(1 - m) ** 64` of them, where `m` is the interval's probability. Bounds for which that is over half are refused.
    """
    op = "random.truncated_normal"
    with np.errstate(over="ignore"):
        low, high = np.array([as_float(op, "lower", lower), as_float(op, "upper", upper)], np.float32).tolist()
    if not low < high:
        raise ValueError(f"{op}: lower must be below upper in float32, but got {lower} and {upper}")
    mass = (math.erf(high / math.sqrt(2)) - math.erf(low / math.sqrt(2))) / 2
    if (1 - mass) ** _ATTEMPTS > 0.5:
        raise ValueError(
            f"{op}: only {mass:.2g} of normal values lie from {lower} to {upper}, so most results would be a bound: "
            "widen the interval, or transform random.uniform"
        )
    wanted = as_shape(op, shape)
    size = lengths.product(wanted)
    stream, blocks = key_and_blocks(op, key, counter, wanted)
    together = math.gcd(_ATTEMPTS, 1 << (_DRAWS_AT_ONCE // max(lengths.estimate(size), 1)).bit_length())

    def earliest(so_far: Node, start: int) -> Node:
        """For each element, the number of its first good attempt, above the bits of its value."""
        attempt = build.reshape(word_argument(start) + _count_to(together), (together, 1))
        draw = normal_at(stream, build.reshape(blocks, (1, size)) + attempt * size)
        counts = ((draw >= low) & (draw <= high)) | (attempt >= _ATTEMPTS - 1)
        bits = build.convert(pointwise.bitcast(draw, dtype=dtypes.uint32), dtypes.uint64)
        # Operands are computed in order, so one group is finished before the next takes memory.
        found = elementwise("minimum", so_far, build.where(counts, (attempt << 32) | bits, _NONE))
        return build.reduce(found, "minimum", [0])

    first = functools.reduce(earliest, range(0, _ATTEMPTS, together), full(_NONE, (), dtypes.uint64))
    value = pointwise.bitcast(build.convert(first, dtypes.uint32), dtype=dtypes.float32)
    return Tensor(build.reshape(elementwise("minimum", elementwise("maximum", value, low), high), wanted))
