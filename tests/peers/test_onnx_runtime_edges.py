"""Edge inputs against ONNX Runtime, both called and compiled with symbolic lengths."""

import itertools

import numpy as np
import pytest
from onnx_models import one_node, parse, random

import brograph as bg
from brograph.onnx import load

pytestmark = pytest.mark.peers

END = 2**63 - 1
SPECIAL = np.float32([0, -0.0, 0.5, -1, 2.5, -2.5, 90, -200, 1e-30, -1e20, 3e38, np.inf, -np.inf, np.nan])
NO_AXES = np.zeros(0, np.int64)


def assert_same(proto, x, may_refuse=False, tolerance=1e-4):
    """With `may_refuse`, the program may raise for its symbolic lengths. It may never give another result."""
    import onnxruntime

    session = onnxruntime.InferenceSession(proto.SerializeToString())
    expected = session.run(None, {proto.graph.input[0].name: x})
    with bg.options(eager=True):
        model = load(proto)
        runs = [model(x)]
        try:
            runs.append(model.compile()(x))
        except ValueError:
            assert may_refuse
        for result, wanted in (pair for results in runs for pair in zip(results, expected, strict=True)):
            np.testing.assert_allclose(result.numpy(), wanted, tolerance, tolerance, strict=True)


def check(op, inputs, outputs=1, may_refuse=False, symbolic=None, **attributes):
    axes = range(inputs[0].ndim) if symbolic is None else symbolic
    assert_same(*one_node(op, inputs, outputs, symbolic=axes, **attributes), may_refuse)


UNARY = "Abs Acosh Asinh Atanh Ceil Celu Clip Elu Erf Exp HardSigmoid IsInf Log Mish Relu Round Selu Sign Softplus Tanh"


@pytest.mark.parametrize("op", UNARY.split())
def test_special_values(op):
    check(op, [SPECIAL])


@pytest.mark.parametrize("op", ["Add", "Div", "Max", "Min", "Pow", "Less"])
def test_pairs_of_special_values(op):
    check(op, [SPECIAL[:, None], SPECIAL], symbolic=[0])


@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax"])
@pytest.mark.parametrize("axis", [0, 1])
def test_rows_of_infinities(op, axis):
    check(op, [np.float32([[-np.inf] * 3, [-np.inf, 0, 1], [-np.inf, 1, np.inf], [-np.inf, np.nan, 1]])], axis=axis)


@pytest.mark.parametrize("name", ["Sum", "Prod", "Max", "Min", "Mean", "L1", "L2", "LogSumExp", "SumSquare"])
def test_reductions_of_nothing(name):
    for shape, axes, noop in itertools.product([(2, 0), (0, 2), (2, 3)], [None, NO_AXES, [1]], [0, 1]):
        check(f"Reduce{name}", [random(*shape), axes], may_refuse=0 in shape, noop_with_empty_axes=noop)


@pytest.mark.parametrize("step", [1, 2, -1, -2, END, -END - 1])
def test_slices(step):
    bounds = [-END - 1, -9, -3, -1, 0, 1, 3, 9, 2**31 - 1, 2**31, END]
    for length, start, end in itertools.product([1, 6], bounds, bounds):
        check("Slice", [random(length), [start], [end], [0], [step]], may_refuse=True)


@pytest.mark.parametrize("axes", [[], [NO_AXES]])
@pytest.mark.parametrize("shape", [(1, 3), (2, 3), (0, 1)])
def test_squeezes(shape, axes):
    check("Squeeze", [random(*shape), *axes], symbolic=[0], may_refuse=shape[0] == 1)


COORDINATES = "half_pixel half_pixel_symmetric pytorch_half_pixel asymmetric align_corners tf_half_pixel_for_nn"


@pytest.mark.parametrize("coordinates", COORDINATES.split())
@pytest.mark.parametrize(
    "method",
    [
        *({"nearest_mode": each} for each in ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")),
        *({"mode": mode, "antialias": antialias} for mode in ("linear", "cubic") for antialias in (0, 1)),
    ],
    ids=str,
)
def test_resizes(coordinates, method):
    targets = [[np.float32([1, 1, 1, scale])] for scale in (1 / 3, 0.3, 0.7, 1.05, 1.3, 3)]
    for length, target in itertools.product([6, 12, 90], [*targets, [None, [1, 1, 2, 14]]]):
        options = {"symbolic": [2, 3], "may_refuse": "antialias" in method and target[0] is None}
        inputs = [random(1, 1, 2, length), None, *target]
        check("Resize", inputs, coordinate_transformation_mode=coordinates, **options, **method)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_samples_on_ties(mode, padding):
    grid = np.stack(np.meshgrid(*[np.linspace(-2, 2, 17, dtype=np.float32)] * 2), -1)[None]
    for corners in (0, 1):
        check("GridSample", [random(1, 2, 4, 5), grid], mode=mode, padding_mode=padding, align_corners=corners)


@pytest.mark.parametrize("size", [[2, 1, 3, 4], [1, 1, 1, 4], [1, 1, 2, 3, 4]])
@pytest.mark.parametrize("corners", [0, 1])
def test_affine_grids(size, corners):
    check("AffineGrid", [random(size[0], len(size) - 2, len(size) - 1), size], symbolic=[0], align_corners=corners)


@pytest.mark.parametrize(("op", "gates", "states"), [("RNN", 1, 1), ("GRU", 3, 1), ("LSTM", 4, 2)])
@pytest.mark.parametrize("lengths", [[0, 2, 4], [0, 0, 0]])
def test_empty_sequences(op, gates, states, lengths):
    weights = [random(2, gates * 2, 5), random(2, gates * 2, 2), random(2, gates * 4)]
    inputs = [random(4, 3, 5), *weights, np.int32(lengths), *[random(2, 3, 2)] * states]
    check(op, inputs, 1 + states, symbolic=[0], hidden_size=2, direction="bidirectional")


@pytest.mark.parametrize(("queries", "new", "past"), [*itertools.product([1, 3], [1, 3, 5], [0, 2])])
def test_unidirectional_attention(queries, new, past):
    cache = [random(2, 2, past, 4, seed=seed) for seed in (1, 2)] if past else []
    for mask, bias in [(None, None), (np.int32(random(2, past + new) > 0), random(1, 2, queries, past + new))]:
        inputs = [random(2, queries, 8), random(2, new, 8, seed=1), random(2, new, 8, seed=2), None, mask, bias, *cache]
        options = {"symbolic": [0, 1], "num_heads": 2, "unidirectional": 1}
        check("com.microsoft.MultiHeadAttention", inputs, 3 if past else 1, **options)


@pytest.mark.parametrize(
    ("count", "cached", "last", "total"), [(3, 8, [2, 1], 3), (1, 8, [4, 2], 5), (1, 4, [4, 2], 5)]
)
def test_grouped_attention_with_room_in_its_cache(count, cached, last, total):
    new = [random(2, count, width, seed=seed) for seed, width in enumerate((64, 32, 32))]
    cache, angles = [random(2, 2, cached, 16, seed=seed) for seed in (1, 2)], random(12, 8)
    positions = np.arange(2, 2 + 2 * count).reshape(2, count)
    inputs = [*new, *cache, np.int32(last), np.int32(total), np.cos(angles), np.sin(angles), positions]
    check("com.microsoft.GroupQueryAttention", inputs, 3, symbolic=[0], num_heads=4, kv_num_heads=2, do_rotary=1)


@pytest.mark.parametrize(
    "body",
    [
        "m = ReduceMean <axes = [1]> (x) c = Sub(x, m) s = Mul(c, c) v = ReduceMean <axes = [1]> (s) r = Sqrt(v) "
        "y = Div(c, r)",
        "t = Transpose(x) p = MatMul(x, t) w = Softmax(p) y = MatMul(w, x)",
        "s = Mul(x, x) k = Greater(s, x) w = Where(k, s, x) y = Log(w)",
    ],
)
def test_float16_between_nodes(body):
    x = abs(random(3, 256)).astype(np.float16)
    x[:, 5] = 700
    assert_same(parse(f"g (float16[n, 256] x) => (float16[n, 256] y) {{ {body} }}", 13), x, tolerance=2e-3)
