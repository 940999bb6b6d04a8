"""ONNX ops at their edges. Where the specification leaves room, the expected values are ONNX Runtime's."""

import numpy as np
import pytest
from onnx import AttributeProto, helper
from onnx_models import assert_close, one_node, parse, random

import brograph as bg
from brograph.onnx import load

END, LARGEST = 2**63 - 1, np.finfo(np.float32).max
NO_AXES = np.zeros(0, np.int64)


@pytest.fixture
def eager(request):
    with bg.options(eager=getattr(request, "param", True)):
        yield


# Most of these are about the graph that is built, which NumPy runs sooner.
pytestmark = pytest.mark.usefixtures("eager")
also_compiled = pytest.mark.parametrize("eager", [True, False], indirect=True)


def floats(*values):
    return np.array(values, np.float32)


def both_ways(op, inputs, outputs=1, symbolic=None, **attributes):
    """The node's results when it is called, which must also be those of a program with symbolic lengths."""
    axes = range(inputs[0].ndim) if symbolic is None else symbolic
    proto, x = one_node(op, inputs, outputs, symbolic=axes, **attributes)
    model = load(proto)
    called = [each.numpy() for each in model(x)]
    for result, expected in zip(model.compile()(x), called, strict=True):
        np.testing.assert_allclose(result.numpy(), expected, rtol=1e-5, atol=1e-6, strict=True)
    return called


@pytest.mark.parametrize(
    ("op", "attributes", "expected"),
    [
        ("ReduceL2", {"opset": 13, "axes": [1]}, [0.6, 0.8]),
        ("LpNormalization", {}, [0.032, -0.024]),
        ("LpNormalization", {"p": 1}, [0, 0]),
    ],
)
def test_the_gradient_of_a_norm_of_zeros_is_zero(op, attributes, expected):
    proto, x = one_node(op, [floats([0, 0], [3, 4])], **attributes)
    gradient = bg.grad(lambda x: load(proto)(x)[0].sum())(x)
    np.testing.assert_allclose(gradient.numpy(), [[0, 0], expected], atol=1e-6)


def test_standardising_survives_a_large_mean_and_a_constant_row():
    proto, x = one_node("MeanVarianceNormalization", [floats([10000, 10001], [5, 5])], axes=[1])
    assert load(proto)(x)[0].tolist() == [[-1, 1], [0, 0]]
    assert np.isfinite(bg.grad(lambda x: load(proto)(x)[0].sum())(x).numpy()).all()


@also_compiled
def test_nearest_positions_are_computed_in_float32():
    inputs = [np.arange(12, dtype=np.float32), None, floats(1 / 3)]
    (y,) = both_ways("Resize", inputs, coordinate_transformation_mode="asymmetric", nearest_mode="floor")
    assert y.tolist() == [0, 3, 6, 9]


@pytest.mark.parametrize("scale", [1.3, 0.7, 1 / 3, 0.53, 2**0.5, 123.456])
def test_a_symbolic_length_is_scaled_in_float32(scale):
    program = load(one_node("Resize", [random(1), None, floats(scale)], symbolic=[0])[0]).compile()
    lengths = [*range(4, 200), 1182, 1307]
    expected = [int(np.float32(length) * np.float32(scale)) for length in lengths]
    assert [program(random(length))[0].size for length in lengths] == expected


@also_compiled
def test_ninety_times_one_point_three_is_116():
    assert both_ways("Resize", [random(90), None, floats(1.3)])[0].shape == (116,)


def test_a_resize_that_keeps_the_shape_copies():
    assert_close(both_ways("Resize", [x := random(3, 7), None, floats(1, 1.05)], mode="linear"), [x])


def test_a_sample_outside_the_image_is_zero_whatever_the_image_holds():
    image, grid = floats([[np.nan, 1], [2, 3]]), floats([[[9, 0]]])
    assert both_ways("GridSample", [image[None], grid], symbolic=())[0].item() == 0


def test_a_nearest_sample_is_rounded_before_it_is_reflected():
    inputs = [floats([[1, 2]])[None], floats([[[-2, 0]]])]
    assert both_ways("GridSample", inputs, symbolic=(), mode="nearest", padding_mode="reflection")[0].item() == 2


def test_an_affine_grid_may_be_for_one_image():
    (grid,) = both_ways("AffineGrid", [floats([[2, 0, 1], [0, 1, 0]]), [1, 1, 1, 2]], symbolic=[0])
    assert grid.tolist() == [[[[0, 0], [2, 0]]]]


LAYER_NORM = """g (float16[n, 256] x) => (float16[n, 256] y) {
    mean = ReduceMean <axes = [-1]> (x)
    centred = Sub(x, mean)
    squares = Pow(centred, two)
    variance = ReduceMean <axes = [-1]> (squares)
    spread = Sqrt(variance)
    y = Div(centred, spread)
}"""


@also_compiled
def test_a_float16_layer_norm_in_nodes_does_not_overflow():
    x = random(2, 256).astype(np.float16)
    x[:, 5] = 700
    centred = x - x.mean(-1, np.float64, keepdims=True)
    expected = (centred / centred.std(-1, keepdims=True)).astype(np.float16)
    model = load(parse(LAYER_NORM, 13, two=np.float16(2)))
    assert_close([*model(x), *model.compile()(x)], [expected] * 2, 1e-3)


@pytest.mark.parametrize("source", ["x", "constant"])
@pytest.mark.parametrize(
    ("between", "expected"),
    [
        ("b = Identity(a)", 700),
        ("t = Transpose(a) b = Concat <axis = 0> (t)", 700),
        ("b = local.Same(a)", 700),
        ("b = Mish(a)", 700),
        ("w = Cast <to = 1> (a) r = Sqrt(w) n = Cast <to = 10> (r) b = Mul(n, n)", 700),
        ("b = Cast <to = 10> (a)", np.inf),
        ("b = CastLike(a, x)", np.inf),
        ("i = IsInf(a) b = Cast <to = 10> (i)", 1),
    ],
)
def test_only_a_cast_rounds_float16(source, between, expected):
    text = f"""g (float16[1] x) => (float16[1] y, float16[1] a) {{ a = Mul({source}, {source}) {between} y = Sqrt(b) }}
        <domain: "local", opset_import: ["": 21]> Same (x) => (y) {{ y = Abs(x) }}"""
    y, square = load(parse(text, constant=np.float16([700])))(np.float16([700]))
    assert (y.dtype, y.item(), square.dtype, square.item()) == (bg.float16, expected, bg.float16, np.inf)


def test_float16_passes_through_loops_and_stages():
    proto = parse(
        """g (float16[n] x) => (float16[m] y) {
            twice = Add(x, x)
            sum = Loop(count, "", twice) <body = b (int64 i, bool go, float16[n] old) => (bool on, float16[n] new) {
                new = Add(old, twice)
                on = Identity(go)
            }>
            less = Sub(sum, x)
            chosen = Greater(less, x)
            kept = Compress(less, chosen)
            y = Neg(kept)
        }""",
        count=np.int64(4),
    )
    assert_close(load(proto)(np.float16([1, -2, 3])), [np.float16([-9, -27])])


def test_a_float16_table_is_not_widened():
    proto = parse("g (int64[n] i) => (float16[n, 9] y) { y = Gather(w, i) }", w=random(99, 9).astype(np.float16))
    assert "float32" not in bg.dump(load(proto).compile())


@pytest.mark.parametrize(
    ("op", "shapes", "attributes"),
    [
        ("MatMul", [(3, 200), (200, 200)], {}),
        ("Gemm", [(3, 200), (200, 200)], {"transB": 1}),
        ("Einsum", [(3, 200), (200, 200)], {"equation": "ij,jk"}),
        ("com.microsoft.FusedMatMul", [(3, 200), (200, 200)], {}),
    ],
)
def test_a_float16_weight_is_not_copied_at_each_call(op, shapes, attributes):
    proto, _ = one_node(op, [random(*shape).astype(np.float16) for shape in shapes], **attributes)
    with bg.options(eager=False):
        assert "float32[200, 200]" not in bg.dump(load(proto).compile(), "kernels")


def test_a_squeeze_with_no_axes_refuses_a_symbolic_length_of_one():
    model = load(parse("g (float[n, 3] x) => (float y) { [drop] s = Squeeze(x) y = Softmax <axis = 0> (s) }"))
    program, x = model.compile(), random(2, 3)
    assert_close([*program(x), *model(x[:1])], [np.exp(x) / np.exp(x).sum(0), np.exp(x[0]) / np.exp(x[0]).sum()])
    assert program(x[:0])[0].shape == (0, 3)
    with pytest.raises(ValueError, match=r"Squeeze node 'drop': it names no axes.*give that length as 1.*n = 1"):
        program(x[:1])


def test_a_squeeze_with_empty_axes_drops_every_one():
    assert both_ways("Squeeze", [random(1, 3, 1), NO_AXES], symbolic=[1])[0].shape == (3,)
    proto, x = one_node("Squeeze", [random(1, 3, 1)], opset=11)
    proto.graph.node[0].attribute.append(helper.make_attribute("axes", [], attr_type=AttributeProto.INTS))
    assert load(proto)(x)[0].shape == (3,)


@pytest.mark.parametrize(("end", "expected"), [(END, [2, 1, 0]), (2**31 - 1, [2, 1, 0]), (END - 1, [])])
def test_a_backward_slice_to_the_largest_integer_reaches_the_start(end, expected):
    proto, x = one_node("Slice", [floats(0, 1, 2, 3), [2], [end], [0], [-1]], symbolic=[0])
    assert load(proto)(x)[0].tolist() == expected
    assert not expected or load(proto).compile()(x)[0].tolist() == expected


@also_compiled
@pytest.mark.parametrize(("op", "expected"), [("Softmax", [0, 1]), ("LogSoftmax", [-np.inf, 0])])
def test_a_softmax_of_nothing_but_minus_infinity_is_nan(op, expected):
    (y,) = both_ways(op, [floats([-np.inf, -np.inf], [-np.inf, 3])])
    np.testing.assert_array_equal(y, [[np.nan, np.nan], expected])


@also_compiled
@pytest.mark.parametrize("keys", [0, 1, 5, 300])
@pytest.mark.parametrize(("guard", "blind"), [("w = Identity(p)", np.nan), ("n = IsNaN(p) w = Where(n, zero, p)", 0)])
def test_attention_in_nodes_is_one_kernel_and_keeps_that_nan(guard, blind, keys):
    text = f"""g (float[2, 4] q, float[4, n] k, float[n, 3] v, float[2, n] mask) => (float[2, 3] y) {{
        s = MatMul(q, k) masked = Add(s, mask) p = Softmax(masked) {guard} y = MatMul(w, v)
    }}"""
    program = load(parse(text, zero=np.float32(0))).compile()
    q, k, v, mask = random(2, 4), random(4, keys), random(keys, 3), floats([-np.inf], [0]).repeat(keys, 1)
    weights = np.exp(q[1] @ k)
    expected = [[blind if keys else 0] * 3, weights / weights.sum() @ v]
    np.testing.assert_allclose(program(q, k, v, mask)[0].numpy(), expected, atol=1e-5)
    assert "attention(" in bg.dump(program, "patterns")


def test_a_softmax_is_one_kernel():
    with bg.options(eager=False):
        program = load(one_node("Softmax", [x := random(3, 40)], symbolic=[0, 1])[0]).compile()
        launches = bg.stats().kernel_launches
        program(x)
    assert bg.stats().kernel_launches == launches + 1


DRAWS = [
    "y = RandomNormalLike {} (x)",
    "y = RandomUniformLike {} (x)",
    "y = RandomNormalLike {} (constant)",
    "y = Bernoulli {} (x)",
]


@also_compiled
@pytest.mark.parametrize(
    ("body", "is_seeded"),
    [
        *((each.format("<seed = 3.0>"), True) for each in DRAWS),
        *((each.format(""), False) for each in DRAWS),
        ("y = RandomNormal <seed = 3.0, shape = [99]> ()", True),
        ("r = RandomUniform <seed = -3.0, shape = [99]> () y = Add(r, constant)", True),
        ('y = Dropout <seed = 3> (x, "", yes)', True),
    ],
)
def test_a_random_op_draws_anew_at_each_call(body, is_seeded):
    x = np.full(99, 0.5, np.float32)
    proto = parse(f"g (float[n] x) => (float[m] y) {{ {body} }}", constant=x, yes=np.array(True))
    model = load(proto)
    draws = [run(x)[0].numpy().tobytes() for run in (model, model.compile()) for _ in range(3)]
    assert len(set(draws)) == 6
    assert (load(proto)(x)[0].numpy().tobytes() == draws[0]) == is_seeded


def test_each_step_of_a_loop_draws_anew():
    proto = parse(
        """g (float[2] x) => (float[5, 2] y) {
            y = Loop(count, "") <body = b (int64 i, bool go) => (bool on, float[2] row) {
                row = RandomNormalLike <seed = 1.0> (x)
                on = Identity(go)
            }>
        }""",
        count=np.int64(5),
    )
    assert np.unique(load(proto)(random(2))[0].numpy()).size == 10


@pytest.mark.parametrize(
    ("op", "attributes", "mean", "deviation"),
    [
        ("Bernoulli", {}, 0.9, 0.3),
        ("RandomNormalLike", {"mean": 2.0, "scale": 0.5}, 2, 0.5),
        ("RandomUniformLike", {"low": 1.0, "high": 3.0}, 2, 3**-0.5),
    ],
)
def test_a_random_op_has_its_distribution(op, attributes, mean, deviation):
    proto, x = one_node(op, [np.full(10_000, 0.9, np.float32)], seed=0.0, **attributes)
    y = load(proto)(x)[0].numpy()
    assert y.dtype == np.float32 and (y.mean(), y.std()) == pytest.approx((mean, deviation), abs=0.02)


@pytest.mark.parametrize(("op", "gates", "states"), [("RNN", 1, 1), ("GRU", 3, 1), ("LSTM", 4, 2)])
def test_an_empty_sequence_ends_in_zeros(op, gates, states):
    def run(x, lengths):
        inputs = [x, random(1, gates * 2, 5), random(1, gates * 2, 2), None, lengths, *[random(1, 2, 2)] * states]
        return both_ways(op, inputs, 1 + states, symbolic=[0], hidden_size=2)[1:]

    x = random(3, 2, 5)
    for state, whole in zip(run(x, np.int32([0, 3])), run(x, None), strict=True):
        assert not state[0, 0].any() and state[0, 1].tolist() == whole[0, 1].tolist()
    assert not np.any(run(x[:0], None))
    for length in (-1, 4):
        with pytest.raises(IndexError, match=f"{length} is out of range"):
            run(x, np.int32([length, 3]))


@pytest.mark.parametrize(
    ("queries", "new", "past", "seen"),
    [(3, 5, 0, [1, 2, 5]), (1, 5, 0, [5]), (3, 2, 0, [1, 2, 2]), (2, 4, 2, [3, 6]), (2, 2, 2, [3, 4])],
)
def test_unidirectional_queries_follow_the_cache(queries, new, past, seen):
    # With equal scores each query gives the mean of the values that it sees, which are 1, 2, 3 and so on.
    values = np.arange(1, past + new + 1, dtype=np.float32).reshape(1, -1, 1)
    cache = [values[None, :, :past]] * 2 if past else []
    inputs = [np.zeros((1, queries, 1), np.float32), values[:, past:], values[:, past:], None, None, None, *cache]
    (y,) = both_ways("com.microsoft.MultiHeadAttention", inputs, symbolic=[1], num_heads=1, unidirectional=1)
    assert y.ravel() == pytest.approx([(count + 1) / 2 for count in seen])


def test_a_grouped_cache_with_room_keeps_its_length():
    new, cache = np.full((1, 1, 1), 9, np.float32), floats(1, 2, 7, 7).reshape(1, 1, 4, 1)
    inputs = [new * 0, new, new, cache, cache, np.int32([2]), np.int32(3)]
    y, keys, _ = both_ways("com.microsoft.GroupQueryAttention", inputs, 3, symbolic=(), num_heads=1, kv_num_heads=1)
    assert (y.item(), keys.ravel().tolist()) == (pytest.approx(4), [1, 2, 9, 0])


def test_a_first_prompt_counts_on_from_its_first_position():
    def keys(positions):
        x, angles = random(1, 3, 2), random(9, 1)
        inputs = [x, x, x, None, None, np.int32([2]), np.int32(3), np.cos(angles), np.sin(angles), [positions]]
        options = {"num_heads": 1, "kv_num_heads": 1, "do_rotary": 1}
        return both_ways("com.microsoft.GroupQueryAttention", inputs, 3, symbolic=(), **options)[1].tolist()

    assert keys([2, 0, 7]) == keys([2, 3, 4]) != keys([0, 1, 2])


def test_a_loop_with_no_first_condition_heeds_that_of_its_body():
    proto = parse(
        """g (float[1] x) => (float[1] y) {
            y = Loop(count, "", x) <body = b (int64 i, bool go, float[1] old) => (bool on, float[1] new) {
                new = Add(old, old)
                on = Less(i, two)
            }>
        }""",
        count=np.int64(9),
        two=np.int64(2),
    )
    assert load(proto).compile()(floats(1))[0].item() == 8


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "expected"),
    [
        ("Clip", [floats(np.inf, -np.inf)], {}, floats(LARGEST, -LARGEST)),
        ("Clip", [floats(np.inf, -np.inf)], {"opset": 7, "min": 0.0}, floats(LARGEST, 0)),
        ("Clip", [np.float32(1), floats(2)], {}, np.float32(2)),
        ("Pow", [floats(-1), np.int64(2**24 + 1)], {}, floats(-1)),
        ("Pow", [floats(-1, -1), [2**24 + 1, 2]], {}, floats(-1, 1)),
        ("Pow", [np.int32([0]), [2**32]], {}, np.int32([0])),
        ("Celu", [floats(-1, 1)], {"alpha": -1.0}, floats(1 - np.e, 1)),
        ("Shrink", [np.int32([-3, 1, 3])], {"bias": 1.5, "lambd": 1.5}, np.int32([-1, 0, 1])),
        ("ReduceMean", [random(2, 0), [1]], {}, floats([0], [0])),
        ("BatchNormalization", [floats(1, 3), *floats([1], [0], [9], [9])], {"training_mode": 1}, floats(-1, 1)),
        (
            "BatchNormalization",
            [floats([1], [3]), *floats([1], [0], [9], [9])],
            {"opset": 9, "outputs": ["y", "", "", "", ""]},
            floats([-1], [1]),
        ),
    ],
)
def test_a_value_at_the_edge(op, inputs, attributes, expected):
    assert_close(both_ways(op, inputs, **attributes), [expected])


IMAGE = random(1, 4, 4, 4)


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "cause"),
    [
        ("BitShift", [np.uint8([1])] * 2, {"direction": "left"}, "direction must be one of"),
        ("Conv", [IMAGE, random(1, 4, 2, 2)], {"auto_pad": "SAME"}, "auto_pad must be one of"),
        ("Conv", [IMAGE, random(1, 4, 2, 2)], {"kernel_shape": [3, 3]}, "kernel_shape is"),
        ("ConvTranspose", [IMAGE, random(4, 1, 2, 2)], {"auto_pad": "SAME"}, "auto_pad must be one of"),
        ("DepthToSpace", [IMAGE], {"blocksize": 2, "mode": "dcr"}, "mode must be one of"),
        ("Flatten", [IMAGE], {"axis": 5}, "axis 5 is out of range"),
        ("GatherND", [IMAGE, np.zeros((2, 0), np.int64)], {}, "0 coordinates"),
        ("Gemm", [random(1, 2), random(2, 3), random(3, 3)], {}, "must broadcast"),
        ("GridSample", [IMAGE, random(1, 2, 2, 2)], {"mode": "area"}, "mode must be one of"),
        ("GridSample", [IMAGE, random(1, 2, 2, 2)], {"padding_mode": "wrap"}, "padding_mode must be one of"),
        ("LpNormalization", [IMAGE], {"p": 3}, "p must be one of"),
        ("MatMul", [np.int64([[1], [2]])] * 2, {}, "reshape"),
        ("Relu", [IMAGE], {"alpha": 0.1}, "Relu with the attribute 'alpha'"),
        ("Resize", [IMAGE, None, None, [1, 4, 2, 2]], {"keep_aspect_ratio_policy": "fit"}, "policy must be one of"),
        ("ReverseSequence", [random(2, 1), [-1]], {}, "-1 is out of range"),
        ("RNN", [random(1, 1, 1)] * 3, {"direction": "backward"}, "direction must be one of"),
        ("Slice", [IMAGE, [0, 1], [2, 3], [1, -3]], {}, "each axis may be given once"),
        ("Split", [random(5)], {"opset": 13, "outputs": 2}, "cannot cut 5 into 2 equal parts"),
        ("TensorScatter", [IMAGE, IMAGE, [-1]], {"opset": 24}, "-1 is out of range"),
        ("TensorScatter", [IMAGE, IMAGE], {"opset": 24, "mode": "ring"}, "mode must be one of"),
    ],
)
def test_a_node_with_no_meaning_is_refused(op, inputs, attributes, cause):
    proto, x = one_node(op, inputs, **attributes)
    with pytest.raises((ValueError, IndexError), match=cause):
        load(proto)(x)[0].numpy()


@pytest.mark.parametrize(
    ("op", "given", "attributes", "missing"),
    [
        ("QLinearAdd", "xx  x x", {}, "b"),
        ("QLinearSigmoid", "xxx x", {}, "scale"),
        ("EmbedLayerNormalization", "x  x xx", {}, "words"),
        ("GroupQueryAttention", "x     x", {"num_heads": 1, "kv_num_heads": 1}, "last_keys"),
    ],
)
def test_a_required_input_after_an_optional_one_is_asked_for_by_name(op, given, attributes, missing):
    model, x = one_node(f"com.microsoft.{op}", [floats(1) if each == "x" else None for each in given], **attributes)
    with pytest.raises((ValueError, NotImplementedError), match=f"missing a required argument: '{missing}'"):
        load(model)(x)
