"""For each public op: a call, its value in NumPy, and operands whose shapes hold the lengths "n" and "m".

The ops of the Array API standard and the simple layers are here, and those of whole models in `model_size_cases`.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from op_harness import log_softmax, softmax
from test_ops_elementwise import GELUS, erf, sigmoid

import brograph as bg


class Operand(NamedTuple):
    shape: tuple
    dtype: str = "float32"
    low: float = -1
    high: float = 1


class Case(NamedTuple):
    name: str
    function: Callable
    reference: Callable
    operands: tuple
    # The lengths that the op refuses when they are 0.
    never_empty: str
    # Whether the op reads its operands when it is called, and so cannot be traced.
    realizes: bool


def public_op(name):
    return functools.reduce(getattr, name.split("."), bg)


def case(name, reference, *operands, call=None, never_empty="", realizes=False, **options):
    """An operand may be just a shape. `call` takes the op and the operands, for one that needs more than those."""
    op = functools.partial(public_op(name), **options)
    operands = tuple(each if isinstance(each, Operand) else Operand(each) for each in operands)
    return Case(name, functools.partial(call, op) if call else op, reference, operands, never_empty, realizes)


def as_numpy(name, *operands, call=None, never_empty="", realizes=False, **options):
    """For an op that NumPy has under the same name."""
    theirs = functools.partial(getattr(np, name), **options)
    reference = functools.partial(call, theirs) if call else theirs
    return case(name, reference, *operands, call=call, never_empty=never_empty, realizes=realizes, **options)


def then(*arguments):
    """A `call` that passes these after the operands."""
    return lambda op, *operands: op(*operands, *arguments)


def of_shape(op, x):
    return op(x.shape)


def doubled(op, x):
    return op(bg.concat([x, x * x], axis=-1))


X, ROW, COLUMN = ("n", "m"), ("m",), ("n", 1)
POSITIVE, FLAGS, INTS = Operand(X, low=1.1, high=3), Operand(X, "bool"), Operand(X, "int32", -9, 9)
TIES, SHIFTS = Operand(X, "int32", 0, 2), Operand(ROW, "int32", 0, 7)
UNARY = """abs acos asin asinh atan atanh ceil conj cos cosh exp expm1 floor isfinite isinf isnan log1p negative
positive real round sign signbit sin sinh square tan tanh trunc"""
BINARY = "add atan2 copysign divide hypot logaddexp maximum minimum multiply nextafter subtract"
OF_INTEGERS = "bitwise_and bitwise_or bitwise_xor equal greater greater_equal less less_equal not_equal"

ELEMENTWISE = [
    *(as_numpy(name, X) for name in UNARY.split()),
    *(as_numpy(name, POSITIVE) for name in ("acosh", "log", "log2", "log10", "reciprocal", "sqrt")),
    *(as_numpy(name, X, ROW) for name in BINARY.split()),
    *(as_numpy(name, INTS, SHIFTS) for name in [*OF_INTEGERS.split(), "bitwise_left_shift", "bitwise_right_shift"]),
    *(as_numpy(name, INTS, Operand(ROW, "int32", 1, 4)) for name in ("floor_divide", "remainder")),
    *(as_numpy(f"logical_{name}", FLAGS, Operand(ROW, "bool")) for name in ("and", "or", "xor")),
    as_numpy("logical_not", FLAGS),
    as_numpy("bitwise_invert", INTS),
    as_numpy("pow", POSITIVE, ROW),
    as_numpy("where", FLAGS, ROW, COLUMN),
    as_numpy("clip", X, ROW, COLUMN),
    as_numpy("astype", POSITIVE, call=then("int16")),
    case("bitcast", lambda x: x.astype(np.float32).view(np.int32), X, call=then("int32")),
    case("rsqrt", lambda x: x**-0.5, POSITIVE),
    case("erf", erf, X),
    case("stop_gradient", lambda x: x, X),
    case("relu", lambda x: np.maximum(x, 0), X),
    case("leaky_relu", lambda x: np.maximum(x, 0.01 * x), X),
    case("elu", lambda x: np.where(x > 0, x, np.expm1(x)), X),
    case("gelu", GELUS["none"], X),
    case("sigmoid", sigmoid, X),
    case("silu", lambda x: x * sigmoid(x), X),
    case("softplus", lambda x: np.logaddexp(0, x), X),
    case("snake", lambda x, a: x + np.sin(a * x) ** 2 / a, X, Operand(ROW, low=0.5, high=2)),
    case("geglu", lambda x: x * GELUS["none"](x * x), X, call=doubled),
    case("swiglu", lambda x: x * sigmoid(x) * x * x, X, call=doubled),
]

CREATION = [
    *(as_numpy(name, X, call=of_shape) for name in ("zeros", "ones")),
    *(as_numpy(name, INTS) for name in ("zeros_like", "ones_like")),
    # What these two hold is unspecified.
    as_numpy("empty", X, call=lambda op, x: op(x.shape, dtype="int32") * 0),
    as_numpy("empty_like", INTS, call=lambda op, x: op(x) * 0),
    as_numpy("full", X, call=lambda op, x: op(x.shape, x.shape[0])),
    as_numpy("full_like", X, call=then(2.5)),
    as_numpy("arange", X, call=lambda op, x: op(x.shape[0], x.shape[1], 3)),
    as_numpy("linspace", X, call=lambda op, x: op(-1, 2, x.shape[1])),
    as_numpy("eye", X, call=lambda op, x: op(*x.shape), k=1),
    as_numpy("meshgrid", ("n",), ROW),
    case("from_dlpack", lambda x: x, X, call=lambda op, x: op(np.array(x)), realizes=True),
]

SHAPES = [
    as_numpy("reshape", X, call=lambda op, x: op(x, x.shape[::-1])),
    case("flatten", np.ravel, X),
    as_numpy("permute_dims", ("n", 3, "m"), call=then((2, 0, 1))),
    as_numpy("moveaxis", ("n", 3, "m"), call=then(0, -1)),
    as_numpy("matrix_transpose", X),
    as_numpy("expand_dims", X, axis=1),
    as_numpy("squeeze", ("n", 1, "m"), axis=1),
    as_numpy("broadcast_to", ROW, X, call=lambda op, row, x: op(row, x.shape)),
    as_numpy("broadcast_arrays", ROW, COLUMN),
    *(as_numpy(name, X, X, call=lambda op, *parts: op(parts), axis=1) for name in ("concat", "stack")),
    case(
        "split",
        lambda x: (x[:, :1], x[:, 1:]),
        X,
        call=lambda op, x: op(x, [1, x.shape[1] - 1], axis=1),
        never_empty="m",
    ),
    as_numpy("unstack", ("n", 3, "m"), axis=1),
    as_numpy("flip", X),
    as_numpy("roll", X, call=then(-7), axis=1),
    as_numpy("tile", X, call=then((2, 3))),
    as_numpy("repeat", X, call=then(3), axis=1),
    *(as_numpy(name, X, k=1) for name in ("tril", "triu")),
]


def replaced(x, key, values):
    x = x.copy()
    x[key] = values
    return x


def added(x, index, source):
    x = x.copy()
    np.add.at(x, index, source)
    return x


def top_two(x):
    order = np.argsort(-x, kind="stable")[:, :2]
    return np.take_along_axis(x, order, 1), order


INDICES = Operand(("n",), "int64", -7, 6)
INDEXING = [
    as_numpy("take", (7, "m"), INDICES, axis=0),
    as_numpy("take_along_axis", (7, "m"), Operand(X, "int32", -7, 6), axis=0),
    case("embedding", lambda ids, table: table[ids], Operand(("n",), "int64", 0, 6), (7, "m")),
    case("index_add", added, (7, "m"), INDICES, X, call=lambda op, x, index, rows: op(x, 0, index, rows)),
    case(
        "index_copy",
        lambda _, rows: rows[::-1],
        X,
        X,
        call=lambda op, x, rows: op(x, 0, -1 - bg.arange(x.shape[0]), rows),
    ),
    case(
        "scatter",
        lambda x, y: np.maximum(x, y[::-1]),
        X,
        X,
        call=lambda op, x, y: op(x, 0, bg.broadcast_to(-1 - bg.arange(x.shape[0])[:, None], x.shape), y, reduce="amax"),
    ),
    case(
        "slice_scatter",
        lambda x, y: replaced(x, np.s_[:, ::2], y[:, ::2]),
        X,
        X,
        call=lambda op, x, y: op(x, y[:, ::2], axis=1, step=2),
    ),
    *(as_numpy(name, TIES) for name in ("nonzero", "unique_all", "unique_counts", "unique_inverse")),
    case("unique_values", np.unique, TIES),
    case("measure", lambda x: np.ones((x > 0).sum() + 1), X, call=lambda op, x: bg.ones(op((x > 0).sum()) + 1)),
    as_numpy("sort", X),
    as_numpy("argsort", TIES, stable=True),
    case(
        "searchsorted",
        lambda a, v: np.searchsorted(np.sort(a), v),
        ROW,
        ("n",),
        call=lambda op, a, v: op(bg.sort(a), v),
    ),
    case("topk", top_two, TIES, call=then(2), never_empty="m"),
]

REDUCTIONS = [
    *(as_numpy(name, X, axis=1) for name in ("sum", "prod", "mean", "var", "std")),
    *(as_numpy(name, X, axis=1, never_empty="m") for name in ("max", "min", "argmax", "argmin")),
    *(as_numpy(name, FLAGS, axis=0) for name in ("any", "all", "count_nonzero")),
    *(as_numpy(name, X, axis=1, include_initial=True) for name in ("cumulative_sum", "cumulative_prod")),
    as_numpy("diff", X),
    case("masked_mean", lambda x, mask: (x * mask).sum(1) / np.maximum(mask.sum(1), 1), X, FLAGS, axis=1),
    as_numpy("matmul", X, ("m", "n")),
    as_numpy("tensordot", X, ("m", 3), axes=1),
    as_numpy("vecdot", X, ROW),
    as_numpy("einsum", X, ("m", 3), call=lambda op, *operands: op("ij,jk->ki", *operands)),
    case("indexed_linear", lambda x, w: x @ w[1].T, X, (2, 7, "m"), call=then(1)),
    case("linear", lambda x, w, b: x @ w.T + b, X, (7, "m"), (7,)),
]


def standardized(x, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)


def batch_norm_train(x, mean, variance):
    return standardized(x, 0), 0.9 * mean + 0.1 * x.mean(0), 0.9 * variance + 0.1 * x.var(0, ddof=1)


def group_norm(x):
    return standardized(x.reshape(len(x), 3, 3, x.shape[2]), (2, 3)).reshape(x.shape)


def segment_stats(x):
    if not x.size:
        return (np.zeros(len(x)),) * 3
    p = np.sort(softmax(x))
    return p[:, -1], p[:, -1] - p[:, -2], -(p * np.log(p)).sum(1) / np.log(x.shape[1])


def over_rows(op, x, *parameters):
    return op(x, x.shape[1:], *parameters)


VARIANCES, CHANCES = Operand(ROW, low=0.5, high=2), Operand(X, low=0)
LAYERS = [
    case("layer_norm", lambda x, w, b: standardized(x, 1) * w + b, X, ROW, ROW, call=over_rows),
    case("rms_norm", lambda x, w: x / np.sqrt((x * x).mean(1, keepdims=True) + 2**-23) * w, X, ROW, call=over_rows),
    case("group_norm", group_norm, ("n", 9, "m"), call=then(3)),
    case("batch_norm", lambda x, mean, variance: (x - mean) / np.sqrt(variance + 1e-5), X, ROW, VARIANCES),
    case("batch_norm_train", batch_norm_train, X, ROW, VARIANCES, never_empty="n"),
    case("normalize", lambda x: x / np.linalg.norm(x, axis=1, keepdims=True), X),
    case("softmax", softmax, X),
    case("logsumexp", lambda x: np.logaddexp.reduce(x, axis=-1), X, axis=-1),
    case("one_hot", lambda x: np.eye(3, dtype=np.int64)[x], TIES, num_classes=3),
    case("log_softmax", log_softmax, X),
    case("cross_entropy", lambda x, target: -(target * log_softmax(x)).sum(1).mean(), X, CHANCES),
    case("mse_loss", lambda x, target: ((x - target) ** 2).mean(), X, X),
    case("binary_cross_entropy_with_logits", lambda x, y: (np.logaddexp(0, x) - x * y).mean(), X, CHANCES),
    case(
        "segment_softmax_stats",
        segment_stats,
        X,
        call=lambda op, x: op(x.flatten(), bg.arange(x.shape[0] + 1) * x.shape[1]),
    ),
]

CASES = [*ELEMENTWISE, *CREATION, *SHAPES, *INDEXING, *REDUCTIONS, *LAYERS]
