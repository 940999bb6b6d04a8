"""Products, norms and losses."""

import itertools

import numpy as np
import pytest
from op_harness import FLOATS, assert_matches, check, draw, log_softmax, softmax

import brograph as bg

pytestmark = pytest.mark.usefixtures("eager")
every_float = pytest.mark.parametrize("dtype", FLOATS)


@every_float
def test_matmul(dtype):
    lefts, rights = [(5,), (3, 5), (0, 5), (2, 1, 3, 5)], [(5,), (5, 4), (5, 0), (6, 5, 4)]
    for left, right in [*itertools.product(lefts, rights), ((2, 0), (0, 3))]:
        check(bg.matmul, np.matmul, draw(left, dtype), draw(right, dtype, seed=1))


@pytest.mark.parametrize(("first", "second"), list(itertools.permutations(FLOATS, 2)))
def test_matmul_promotes_and_linear_keeps_the_dtype_of_x(first, second):
    x, weight, bias = draw((2, 3, 5), first), draw((4, 5), second), draw((4,), second)
    promoted = "float64" if "float64" in (first, second) else "float32"
    check(lambda x, w: x @ w.mT, lambda x, w: x @ w.mT, x, weight, dtype=promoted)
    check(bg.linear, lambda x, w, b: x @ w.T + b, x, weight, bias)
    check(bg.linear, lambda x, w: x @ w.T, x[0, 0], weight)


def test_an_array_times_a_tensor_is_a_tensor():
    x, y = draw((2, 3)), draw((3, 4))
    assert_matches(x @ bg.asarray(y), x @ y, "float32")


def standardized(x, axes, eps=1e-5):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + eps)


@every_float
def test_layer_and_rms_norm(dtype):
    x, weight, bias = draw((2, 3, 7), dtype), draw((3, 7), "bfloat16", seed=1), draw((3, 7), "float64", seed=2)
    check(lambda x: bg.layer_norm(x, 7, eps=0.1), lambda x: standardized(x, 2, 0.1), x)
    check(
        lambda x, *wb: bg.layer_norm(x, [3, 7], *wb), lambda x, w, b: standardized(x, (1, 2)) * w + b, x, weight, bias
    )
    check(
        lambda x, w: bg.rms_norm(x, (3, 7), w),
        lambda x, w: x / np.sqrt((x * x).mean((1, 2), keepdims=True) + 2**-23) * w,
        x,
        weight,
    )
    assert_matches(bg.layer_norm(x[:0], 7), x[:0], dtype)
    assert_matches(bg.rms_norm(x[..., :0], 0), x[..., :0], dtype)


@every_float
@pytest.mark.parametrize("shape", [(2, 6), (2, 6, 3, 5)])
def test_group_norm(dtype, shape):
    def reference(x, weight, bias):
        y = standardized(x.reshape(2, 2, -1), 2).reshape(2, 6, -1)
        return (y * weight[:, None] + bias[:, None]).reshape(shape)

    check(lambda x, *wb: bg.group_norm(x, 2, *wb), reference, draw(shape, dtype), draw((6,)), draw((6,), seed=1))


@every_float
def test_batch_norm(dtype):
    x = draw((4, 3, 5), dtype)
    parameters = [draw((3,), dtype, 0.5, 2, seed) for seed in range(4)]

    def inference(x, *parameters):
        mean, variance, weight, bias = (each[:, None] for each in parameters)
        return (x - mean) / np.sqrt(variance + 1e-5) * weight + bias

    def training(x, old_mean, old_variance, weight, bias):
        mean, variance = x.mean((0, 2)), x.var((0, 2))
        unbiased = x.var((0, 2), ddof=1) if x.size > 3 else variance
        return (
            inference(x, mean, variance, weight, bias),
            0.9 * old_mean + 0.1 * mean,
            0.9 * old_variance + 0.1 * unbiased,
        )

    check(bg.batch_norm, inference, x, *parameters)
    check(bg.batch_norm_train, training, x, *parameters)
    check(bg.batch_norm_train, training, x[:1, :, :1], *parameters)


def test_running_statistics_keep_their_dtype():
    results = bg.batch_norm_train(draw((4, 3), "float16"), np.zeros(3, "float64"), np.ones(3, "bfloat16"))
    assert [each.dtype.name for each in results] == ["float16", "float64", "bfloat16"]


@every_float
@pytest.mark.parametrize("p", [1, 2, 3.5])
def test_normalize(dtype, p):
    x = (draw((4, 5)) * np.array([[1], [0], [0.01], [9]])).astype(dtype)
    check(
        lambda x: bg.normalize(x, p=p, eps=0.5),
        lambda x: x / np.maximum(np.linalg.norm(x, p, axis=1, keepdims=True), 0.5),
        x,
    )


@every_float
@pytest.mark.parametrize(("op", "reference"), [(bg.softmax, softmax), (bg.log_softmax, log_softmax)])
def test_softmax(dtype, op, reference):
    x, mask = draw((3, 5, 7), dtype), draw((5, 7), "bool")
    mask[2] = False
    check(lambda x: op(x, axis=1), lambda x: reference(x, 1), x)
    check(
        lambda x: op(x, mask=mask),
        lambda x: reference(np.where(mask, x, -np.inf)),
        np.where(mask, x, x * np.nan).astype(dtype),
    )
    check(op, reference, np.array([[-np.inf] * 3, [2e4, -2e4, -np.inf]], dtype))
    assert_matches(op(x[..., :0]), x[..., :0], dtype)


def cross_entropy(logits, target, weight, mask, smoothing, reduction):
    """One position at a time, for (N, C) logits."""
    losses, count = np.zeros(len(logits)), 0
    for position, (row, goal, exists) in enumerate(zip(logits, target, mask, strict=True)):
        if goal.ndim == 0 and goal == -100:
            continue
        count += 1 if goal.ndim else weight[goal]
        mass = goal if goal.ndim else np.eye(len(row))[goal]
        for t, w, logp in zip(mass[exists], weight[exists], log_softmax(row[exists]), strict=True):
            coefficient = w * ((1 - smoothing) * t + smoothing / exists.sum())
            losses[position] -= coefficient * logp if coefficient else 0
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / count}[reduction]


@every_float
@pytest.mark.parametrize(
    "target", [np.int32([0, 4, -100, 2, 2, 1]), draw((6, 5), low=0, high=1)], ids=["index", "soft"]
)
def test_cross_entropy(dtype, target):
    logits, weight, mask = draw((6, 5), dtype), draw((5,), low=0.5), draw((6, 5), "bool")
    mask[3] = False
    choices = itertools.product([None, weight], [None, mask], [0, 0.2], ["none", "sum", "mean"])
    for weights, exists, smoothing, reduction in choices:
        result = bg.cross_entropy(logits, target, weights, mask=exists, label_smoothing=smoothing, reduction=reduction)
        weights = np.ones(5) if weights is None else weights.astype(float)
        exists = np.ones((6, 5), bool) if exists is None else exists
        goal = target.astype(float) if target.ndim == 2 else target
        assert_matches(result, cross_entropy(logits.astype(float), goal, weights, exists, smoothing, reduction), dtype)


def test_cross_entropy_edges():
    logits, target = draw((2, 3, 4)), draw((2, 3), "int64", 0, 3)
    expected = -np.take_along_axis(log_softmax(logits.astype(float)), target[..., None], -1)[..., 0]
    assert_matches(bg.cross_entropy(logits, target, axis=-1, reduction="none"), expected, "float32")
    assert_matches(bg.cross_entropy(logits.mT, target), expected.mean(), "float32")
    assert_matches(bg.cross_entropy([0.0, -np.inf], 0), 0, "float32")
    assert_matches(bg.cross_entropy([0.0, -np.inf], 1), np.inf, "float32")
    assert_matches(bg.cross_entropy([1e30, -1e30], 1), 2e30, "float32")
    assert_matches(bg.cross_entropy([[1.0, 2.0]], [1], ignore_index=1), np.nan, "float32")
    assert_matches(bg.cross_entropy([[np.nan, 2.0], [0.0, 0.0]], [-100, 0]), np.log(2), "float32")


@every_float
@pytest.mark.parametrize(("reduction", "reduce"), [("mean", np.mean), ("sum", np.sum), ("none", np.asarray)])
def test_elementwise_losses(dtype, reduction, reduce):
    x, target = draw((3, 5), dtype), draw((3, 5), dtype, 0, 1, seed=1)
    check(lambda x, t: bg.mse_loss(x, t, reduction=reduction), lambda x, t: reduce((x - t) ** 2), x, target)
    x[0, :2] = 1e3, -1e3
    for pos_weight in (2.5, draw((5,), low=0)):
        check(
            lambda x, t, w, p: bg.binary_cross_entropy_with_logits(x, t, w, pos_weight=p, reduction=reduction),
            lambda x, t, w, p: reduce(w * (p * t * np.logaddexp(0, -x) + (1 - t) * np.logaddexp(0, x))),
            x,
            target,
            draw((3, 1), low=0),
            pos_weight,
        )


@every_float
@pytest.mark.parametrize("offsets", [[0, 12], [1, 1, 2, 5, 5, 8, 11], [0, 3, 6, 12, 12], [4]])
def test_segment_softmax_stats(dtype, offsets):
    logits = np.array([np.nan if offsets[0] else 1, 2, 3, 3, -1, 1e4, -1e4, -np.inf, 0.5, 0.25, 0, 2], dtype)

    def reference(logits):
        stats = np.zeros((3, len(offsets) - 1))
        for segment, (start, stop) in enumerate(itertools.pairwise(offsets)):
            if stop > start:
                p = np.sort(softmax(logits[start:stop]))[::-1]
                entropy = -(p[p > 0] * np.log(p[p > 0])).sum() / np.log(max(len(p), 2))
                stats[:, segment] = p[0], p[0] - (p[1] if len(p) > 1 else 0), entropy
        return tuple(stats)

    check(lambda logits: bg.segment_softmax_stats(logits, offsets), reference, logits)
