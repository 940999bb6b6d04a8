"""Nodes with their right values, worked out in NumPy. The peers' tests hold ONNX Runtime to the same values."""

import ml_dtypes
import numpy as np
import pytest
from onnx_models import one_node, random

MS, ML = "com.microsoft.", "ai.onnx.ml."
F32 = np.float32


def case(op, inputs, expected, symbolic=(0,), **attributes):
    expected = expected if isinstance(expected, list) else [expected]
    model, x = one_node(op, inputs, len(expected), symbolic=symbolic, **attributes)
    return pytest.param(model, x, expected, id=op.rpartition(".")[2])


def codes(*shape, dtype=np.uint8, seed=0):
    info = ml_dtypes.iinfo(dtype)
    return np.random.default_rng([seed, *shape]).integers(info.min, info.max + 1, shape).astype(dtype)


def decoded(x, scale, zero):
    return (x.astype(F32) - np.asarray(zero).astype(F32)) * scale


def encoded(y, scale, zero):
    info = np.iinfo(zero.dtype)
    return np.clip(np.round(y / scale) + zero, info.min, info.max).astype(zero.dtype)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x, axis=-1):
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def linear_cases(dtype):
    x, other = codes(2, 3, 4, 6, dtype=dtype), codes(2, 3, 4, 6, dtype=dtype, seed=1)
    lowest = np.iinfo(dtype).min
    a, b, out = ((F32(scale), dtype(lowest + zero)) for scale, zero in ((0.0313, 120), (0.0171, 99), (0.0237, 131)))
    unit = F32(1 / 256), dtype(lowest)
    u, v = decoded(x, *a), decoded(other, *b)
    yield case(MS + "QLinearAdd", [x, *a, other[:1], *b, *out], encoded(u + v[:1], *out))
    yield case(MS + "QLinearSigmoid", [x, *a, *unit], encoded(sigmoid(u), *unit))
    no_zero = encoded(sigmoid(x * a[0]), unit[0], dtype(0))
    yield case(MS + "QLinearSigmoid", [x, a[0], None, unit[0], None], no_zero)
    yield case(MS + "QLinearLeakyRelu", [x, *a, *out], encoded(np.maximum(u, u * 0.2), *out), alpha=0.2)
    for opset, axes in (13, 2), (11, (2, 3)):
        node = case(MS + "QLinearSoftmax", [x, *a, *unit], encoded(softmax(u, axes), *unit), axis=2)
        yield with_attribute(node, "opset", opset)
    node = case(MS + "QLinearSoftmax", [x, *a, F32(0.0095), unit[1]], encoded(softmax(u), F32(1 / 105), unit[1]))
    yield with_attribute(node, "opset", 13)
    flags = random(2, 3, 4, 6) > 0
    yield case(MS + "QLinearWhere", [flags, x, *a, other, *b, *out], encoded(np.where(flags, u, v), *out), ())
    joined = encoded(np.concatenate([u, v], -1), *out)
    yield case(MS + "QLinearConcat", [np.asarray(out[0]), out[1], x, *a, other, *b], joined, axis=-1)
    means, window = encoded(u.reshape(2, 3, 2, 2, 2, 3).mean((3, 5)), *out), {"kernel_shape": [2, 3], "strides": [2, 3]}
    yield case(MS + "QLinearAveragePool", [x, *a, *out], means, **window)
    sums = np.pad(u, [(0, 0), (0, 0), (1, 1), (0, 0)]).reshape(2, 3, 2, 3, 2, 3)
    beyond = {"kernel_shape": [3, 3], "strides": [3, 3], "pads": [1, 0, 0, 0], "ceil_mode": 1, "count_include_pad": 1}
    yield case(MS + "QLinearAveragePool", [x, *a, *out], encoded(sums.mean((3, 5)), *out), **beyond)
    last = [np.moveaxis(x, 1, -1), *a, *out]
    yield case(MS + "QLinearAveragePool", last, np.moveaxis(means, 1, -1), channels_last=1, **window)

    rows, weight, bias = codes(5, 32, dtype=dtype), codes(7, 32, dtype=np.int8), np.arange(7, dtype=np.int32) * 999
    scales, zeros = abs(random(7)) / 500, np.zeros(7, np.int8)
    y = (decoded(rows, 1, a[1]) @ weight.T + bias.astype(F32)) * a[0] * scales
    yield case(MS + "QGemm", [rows, *a, weight, scales, zeros, bias, *out], encoded(y, *out), transB=1)
    y = 0.5 * decoded(rows, *a) @ decoded(weight.T, scales[0], 3)
    yield case(MS + "QGemm", [rows.T, *a, weight.T, scales[0], np.int8(3)], y, (1,), transA=1, alpha=0.5)


def with_attribute(param, name, value):
    """For a name that `one_node` takes for itself."""
    param.values[0].graph.node[0].attribute.add(name=name, i=value, type="INT")
    return param


def lstm_case(columns):
    def product(rows, weight):
        low, high = min(rows.min(), 0), max(rows.max(), 0)
        scale = (high - low) / 255 or F32(1)
        zero = np.uint8(np.round(-low / scale))
        return decoded(encoded(rows, scale, zero), scale, zero) @ weight

    x, w, r, b = random(4, 1, 5), codes(2, 5, 12, dtype=np.int8), codes(2, 3, 12, dtype=np.int8), random(2, 24)
    scales = [abs(random(2, *columns, seed=seed)) / 99 for seed in (1, 2)]
    zeros, y, last = np.zeros((2, *columns), np.int8), np.zeros((4, 2, 1, 3), F32), []
    for way, times in enumerate([range(4), reversed(range(4))]):
        h = c = np.zeros((1, 3), F32)
        gates = product(x, w[way] * scales[0][way]) + b[way, :12] + b[way, 12:]
        for time in times:
            i, o, f, g = np.split(gates[time] + product(h, r[way] * scales[1][way]), 4, axis=1)
            c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
            y[time, way] = h = sigmoid(o) * np.tanh(c)
        last.append(h)
    inputs = [x, w, r, b, None, None, None, None, scales[0], zeros, scales[1], zeros]
    return case(MS + "DynamicQuantizeLSTM", inputs, [y, np.stack(last)], hidden_size=3, direction="bidirectional")


def gather_cases():
    def gathered(table, scales, zeros, expected, **attributes):
        model, _ = one_node(MS + "GatherBlockQuantized", [ids, table, scales, zeros], symbolic=[0], **attributes)
        names = model.graph.node[0].input
        names[0], names[1] = names[1], names[0]
        return pytest.param(model, ids, [expected], id=f"GatherBlockQuantized-{table.dtype}")

    def packed(x, bits):
        x = np.pad(x, [(0, 0), (0, -x.shape[1] % (8 // bits))]).reshape(len(x), -1, 8 // bits)
        return (x << np.arange(0, 8, bits)).sum(-1).astype(np.uint8)

    ids, scales = np.array([[3, -1], [0, 17], [3, 9]]), random(20, 3)
    for dtype in ml_dtypes.int4, ml_dtypes.uint4:
        table, zeros = codes(20, 40, dtype=dtype), codes(20, 3, dtype=dtype)
        steps, middles = (each.repeat(16, 1)[:, :40] for each in (scales, zeros))
        yield gathered(table, scales, zeros, decoded(table, steps, middles)[ids], block_size=16)
        yield gathered(table, scales, None, decoded(table, steps, 0)[ids], block_size=16)
        yield gathered(table, scales, zeros, decoded(table, steps, middles)[:, ids], block_size=16, gather_axis=1)
        expected = decoded(table, steps, middles).T[:, ids]
        yield gathered(table.T, scales.T, zeros.T, expected, block_size=16, gather_axis=1, quantize_axis=0)
    for bits in 2, 4, 8:
        table, zeros, steps = codes(20, 48) >> 8 - bits, codes(20, 3) >> 8 - bits, scales.repeat(16, 1)
        for given, middles in (packed(zeros, bits), zeros.repeat(16, 1)), (None, 2 ** (bits - 1)):
            expected = decoded(table, steps, middles)[ids]
            yield gathered(packed(table, bits), scales, given, expected, block_size=16, bits=bits)


def sink_case(sinks, past, new, window=-1, **attributes):
    q, k, v = random(1, 4, new, 8), random(1, 2, past + new, 8), random(1, 2, past + new, 8, seed=1)
    behind = past + np.arange(new)[:, None] - np.arange(past + new)
    is_seen = (behind >= 0) & ((behind < window) | (window < 0))
    scores = np.where(is_seen, q @ k.repeat(2, 1).swapaxes(2, 3) / F32(8**0.5), -np.inf)
    extra = np.broadcast_to(F32(0) if sinks is None else sinks[:, None, None], (1, 4, new, 1))
    y = softmax(np.concatenate([scores, extra], -1))[..., :-1] @ v.repeat(2, 1)
    q, keys, values, y = (each.swapaxes(1, 2).reshape(1, new, -1) for each in (q, k[:, :, past:], v[:, :, past:], y))
    cache = [k[:, :, :past], v[:, :, :past]] if past else [None, None]
    inputs = [q, keys, values, *cache, np.int32([past + new - 1]), np.int32(past + new), None, None, None, None, sinks]
    heads = {"num_heads": 4, "kv_num_heads": 2, "local_window_size": window}
    return case(MS + "GroupQueryAttention", inputs, [y, k, v], (), **heads, **attributes)


def scatter_cases():
    targets = np.array([2, 0, 2, -1, 2, 2, 3, 2, 0])
    for name, combine in {"mul": np.multiply, "max": np.maximum, "min": np.minimum}.items():
        for x, updates in (random(4, 3), random(9, 3)), (np.int32(random(4, 3) * 4), np.int32(random(9, 3) * 4)):
            combine.at(expected := x.copy(), targets, updates)
            yield case("ScatterND", [x, targets[:, None], updates], expected, reduction=name)
        x, indices, updates = random(4, 3), np.stack([targets, targets[::-1]], 1), random(9, 2)
        combine.at(expected := x.copy(), (indices, np.arange(2)), updates)
        yield case("ScatterElements", [x, indices, updates], expected, reduction=name)
    yield case("ScatterElements", [x, indices[:0], updates[:0]], x, reduction="max")
    flags = [np.array([False, True, False]), np.array([0, 0, 1]), np.array([True, False, False])]
    yield case("ScatterElements", flags, np.array([True, True, False]), reduction="add")
    yield case("ScatterElements", flags, np.array([False, False, False]), reduction="mul")


def forest(kind, targets, weights, mode="BRANCH_LEQ", **attributes):
    """Two trees. The first asks `x[0]` about 1 and, if that is false, `x[1]` about 0. The second is one leaf."""
    return attributes | {
        "nodes_treeids": [0, 0, 0, 0, 0, 7],
        "nodes_nodeids": [0, 1, 2, 3, 4, 0],
        "nodes_modes": [mode, "LEAF", "BRANCH_LEQ", "LEAF", "LEAF", "LEAF"],
        "nodes_featureids": [0, 0, 1, 0, 0, 0],
        "nodes_values": [1.0, 0.0, 0.0, 0.0, 0.0, 0.0],
        "nodes_truenodeids": [1, 0, 3, 0, 0, 0],
        "nodes_falsenodeids": [2, 0, 4, 0, 0, 0],
        f"{kind}_treeids": [0, 0, 0, 7],
        f"{kind}_nodeids": [1, 3, 4, 0],
        f"{kind}_ids": targets,
        f"{kind}_weights": [float(each) for each in weights],
    }


def tree_cases():
    x = F32([[0, 0], [1, 0], [2, -1], [np.nan, 1]])

    def regression(expected, targets=(0, 0, 0, 0), **attributes):
        attributes = forest("target", targets, [1, 2, 4, 3], n_targets=max(targets) + 1, **attributes)
        return case(ML + "TreeEnsembleRegressor", [x], F32(expected).reshape(4, -1), **attributes)

    def classes(labels, scores, *leaves, **attributes):
        attributes = forest("class", *leaves, classlabels_int64s=[5, 7, 9][: len(scores[0])], **attributes)
        return case(ML + "TreeEnsembleClassifier", [x], [np.int64(labels), F32(scores)], **attributes)

    modes = {"LEQ": [4, 4, 5, 7], "LT": [4, 5, 5, 7], "GTE": [5, 4, 4, 7], "GT": [5, 5, 4, 7], "EQ": [5, 4, 5, 7]}
    for mode, expected in (modes | {"NEQ": [4, 5, 4, 4]}).items():
        yield regression(expected, mode=f"BRANCH_{mode}")
    yield regression([4, 4, 5, 4], nodes_missing_value_tracks_true=[1, 0, 0, 0, 0, 0])
    yield regression([12, 12, 12.5, 13.5], aggregate_function="AVERAGE", base_values=[10.0])
    yield regression([3, 3, 3, 4], aggregate_function="MAX")
    yield regression([[1, 0], [1, 0], [3, 2], [3, 0]], (0, 1, 0, 0), aggregate_function="MIN")
    scores = F32([[4, 0, 1], [4, 0, 1], [0, 3, 1], [0, 0, 3]])
    for name, expected in {"NONE": scores, "SOFTMAX": softmax(scores), "LOGISTIC": sigmoid(scores)}.items():
        yield classes([5, 5, 7, 9], expected, [0, 1, 2, 2], [4, 3, 2, 1], post_transform=name)
    expected = softmax(np.where(scores, scores, -np.inf))
    yield classes([5, 5, 7, 9], expected, [0, 1, 2, 2], [4, 3, 2, 1], post_transform="SOFTMAX_ZERO")
    chance = F32([0.25, 0.25, 0.5, 0.75])
    yield classes([5, 5, 5, 7], np.stack([1 - chance, chance], 1), [0] * 4, [0, 0.25, 0.5, 0.25])
    both = sigmoid(np.stack([-chance, chance], 1))
    yield classes([5, 5, 5, 7], both, [0] * 4, [0, 0.25, 0.5, 0.25], post_transform="LOGISTIC")
    margins = F32([[1, -1], [1, -1], [-2, 2], [-3, 3]])
    leaves = [0] * 4, [-3, 0, 1, 1]
    yield classes([5, 5, 7, 7], sigmoid(margins), *leaves, base_values=[1.0], post_transform="LOGISTIC")


def feature_cases():
    x, weight, bias = F32([[3, -4], [0, 0], [-1, 2]]), random(3, 2), random(3)
    scores, linear = x @ weight.T + bias, {"coefficients": weight.ravel().tolist(), "intercepts": bias.tolist()}
    yield case(ML + "LinearRegressor", [x], scores, targets=3, **linear)
    yield case(ML + "LinearRegressor", [x[0]], F32([[-5]]), (), coefficients=[1.0, 2.0])
    expected = [np.int64([5, 7, 9])[scores.argmax(1)], softmax(scores)]
    yield case(ML + "LinearClassifier", [x], expected, classlabels_ints=[5, 7, 9], post_transform="SOFTMAX", **linear)
    expected = [np.int64([7, 5, 5]), F32([[-2, 3], [1, 0], [2, -1]])]
    yield case(ML + "LinearClassifier", [x], expected, classlabels_ints=[5, 7], coefficients=[1.0, 0], intercepts=[0.0])
    yield case(ML + "Scaler", [np.int64(x)], (x - F32([1, 2])) * F32([2, 3]), offset=[1.0, 2.0], scale=[2.0, 3.0])
    for norm, sizes in {"MAX": [3, 1, 2], "L1": [7, 1, 3], "L2": [5, 1, 5**0.5]}.items():
        yield case(ML + "Normalizer", [x], x / F32(sizes)[:, None], norm=norm)
    yield case(ML + "Binarizer", [x], F32(x > 2), threshold=2.0)
    missing = {"imputed_value_floats": [8.0, 9.0], "replaced_value_float": np.nan}
    yield case(ML + "Imputer", [F32([[np.nan, 1], [2, np.nan]])], F32([[8, 1], [2, 9]]), **missing)
    yield case(ML + "ArrayFeatureExtractor", [x, [1, 1, 0]], x[:, [1, 1, 0]])
    yield case(ML + "ArrayFeatureExtractor", [x[0], [[1], [0]]], F32([[-4, 3]]))
    keys = {"keys_floats": [3.0, 0.5, -1.0], "values_int64s": [5, 6, 7], "default_int64": 9}
    yield case(ML + "LabelEncoder", [F32([-1, 0.5, np.nan, 3, 4])], np.int64([7, 6, 9, 5, 9]), **keys)
    yield case(ML + "LabelEncoder", [np.int64([[2, 1]])], F32([[0.5, 0]]), keys_int64s=[2], values_floats=[0.5])
    yield case(ML + "OneHotEncoder", [F32([4, 1, 2])], F32([[1, 0], [0, 0], [0, 1]]), cats_int64s=[4, 2])
    yield case(ML + "OneHotEncoder", [np.int64([2, 4])], F32([[0, 1], [1, 0]]), cats_int64s=[4, 2], zeros=0)
    yield case(ML + "FeatureVectorizer", [x[:1], x[2:]], F32([[3, -1, 2, 0]]), (), inputdimensions=[1, 3])


CASES = [
    *tree_cases(),
    *feature_cases(),
    *linear_cases(np.uint8),
    *linear_cases(np.int8),
    lstm_case(()),
    lstm_case((12,)),
    *gather_cases(),
    sink_case(random(4), 0, 5),
    sink_case(random(4), 6, 1, window=3),
    sink_case(random(4), 2, 4, window=2),
    sink_case(None, 3, 1, smooth_softmax=1),
    case("STFT", [F32([[1, 2, 3, 4]]), np.int64(1), np.ones(4, F32)], F32([[[[10, 0], [-2, 2], [-2, 0]]]]), (0, 1)),
    *scatter_cases(),
]
