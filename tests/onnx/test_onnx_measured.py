"""Lengths that depend on data, branches and loops whose shapes differ, and sequences: each is one program."""

import itertools
import pickle

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from onnx_models import assert_close, parse, random

import brograph as bg
from brograph.onnx import load

END = 2**63 - 1
ZERO = np.float32(0)


def ints(*values):
    return np.array(values, np.int64)


def floats(*values):
    return np.array(values, np.float32)


def reference(proto, *inputs):
    names = (each.name for each in proto.graph.input)
    return ReferenceEvaluator(proto).run(None, dict(zip(names, map(np.asarray, inputs), strict=True)))


def traced(proto):
    """The one program, which NumPy runs."""
    with bg.options(eager=True):
        return load(proto).compile()


def test_what_is_not_zero_is_gathered_and_scattered_back(deployed):
    program = deployed(
        """g (float[n] x) => (float[n] y) {
            positive = Greater(x, zero) found = NonZero(positive) places = Transpose(found)
            picked = GatherND(x, places) negated = Neg(picked) y = ScatterND(x, places, negated)
        }""",
        zero=ZERO,
    )
    for x in (floats(1, -2, 3), floats(), floats(-1), random(100)):
        assert_close(program(x), [-abs(x)])


def test_a_range_ends_at_a_sum(deployed):
    program = deployed(
        "g (int64[n] d) => (int64[m] y) { total = ReduceSum <keepdims = 0> (d) y = Range(zero, total, one) }",
        zero=np.int64(0),
        one=np.int64(1),
    )
    for d in (ints(1, 2), ints(), ints(-4), ints(50, 60, 7)):
        assert_close(program(d), [np.arange(d.sum())])


def test_the_top_is_at_most_all(deployed):
    program = deployed(
        "g (float[n] x) => (float[k] y) { n = Shape(x) k = Min(n, most) y, _at = TopK(x, k) }", most=[300]
    )
    for x in (floats(1, 3, 2), floats(), random(400)):
        assert_close(program(x), [np.sort(x)[::-1][:300]])


def test_a_cache_is_joined_only_if_there_is_one(deployed):
    program = deployed("""g (bool flag, float[p] past, float[n] x) => (float[m] y) {
        y = If(flag) <then_branch = t () => (float[m] a) { a = Concat <axis = 0> (past, x) },
                      else_branch = e () => (float[m] b) { b = Identity(x) }>
    }""")
    for past, x in ((floats(1, 2), floats(3)), (floats(), random(4)), (random(9), random(20))):
        assert_close([*program(True, past, x), *program(False, past, x)], [np.concatenate([past, x]), x])


SUPPRESSION = """g (float[b, n, 4] boxes, float[b, c, n] scores, int64[1] most, float overlap, float threshold)
    => (int64[k, 3] y) {{ y = NonMaxSuppression <center_point_box = {}> (boxes, scores, most, overlap, {}) }}"""


@pytest.mark.parametrize(("centred", "threshold"), [(0, "threshold"), (1, '""')])
def test_boxes_are_suppressed(deployed, centred, threshold):
    text = SUPPRESSION.format(centred, threshold)
    program, options = deployed(text), (np.float32(0.5), np.float32(0.1))
    boxes = (
        floats([0.5, 0.5, 1, 1], [0.5, 0.6, 1, 1], [5, 5, 1, 1])
        if centred
        else floats([0, 0, 1, 1], [0, 0.1, 1, 1.1], [5, 5, 4, 4])
    )
    assert program(boxes[None], floats(0.9, 0.8, 0.7)[None, None], ints(9), *options)[0].tolist() == [
        [0, 0, 0],
        [0, 0, 2],
    ]
    for (images, classes, count), most in itertools.product([(2, 3, 40), (1, 1, 1), (1, 2, 0)], (0, 3, END)):
        inputs = abs(random(images, count, 4)), random(images, classes, count), ints(most), *options
        assert_close(program(*inputs), [reference(parse(text), *inputs)[0].reshape(-1, 3)])
    with pytest.raises(ValueError, match="iou_threshold must be from 0 to 1"):
        program(*inputs[:3], np.float32(2), ZERO)


@pytest.mark.parametrize(("axis", "ordered"), [(None, 1), (None, 0), (0, 0), (-1, 1)])
def test_unique(deployed, axis, ordered):
    attributes = f"sorted = {ordered}" + ("" if axis is None else f", axis = {axis}")
    program = deployed(
        f"g (float[a, b] x) => (y, first, inverse, counts) {{ y, first, inverse, counts = Unique <{attributes}> (x) }}"
    )
    for shape in ((9, 2), (2, 30), (1, 1)):
        x = np.round(random(*shape))
        _, first, inverse, counts = np.unique(x, True, True, True, axis)
        order = np.arange(first.size) if ordered else np.argsort(first)
        assert_close(
            program(x),
            [np.take(x, first[order], axis), first[order], np.argsort(order)[inverse.ravel()], counts[order]],
        )


IMAGE = random(1, 2, 4, 6)
FED = {
    "Reshape(x, p)": (IMAGE, ints(8, 6, 1), ints(0, -1, 3), ints(-1, 0, 0)),
    "Expand(x, p)": (random(3, 1), ints(2, 1, 5), ints(1, 3, 1), ints(0, 3, 0)),
    "Tile(x, p)": (random(2, 3), ints(2, 3), ints(0, 1)),
    "ConstantOfShape(p)": (IMAGE, ints(2, 3), ints(0, 1)),
    "Pad(x, p)": (random(2, 3), ints(1, 0, 2, 3), ints(0, 0, 0, 0)),
    'Pad <mode = "reflect"> (x, p)': (random(3, 4), ints(1, 0, 2, 3)),
    "TopK(x, p)": (random(3, 5), ints(2), ints(5)),
    "Split(x, p)": (random(5, 2), ints(2, 3), ints(0, 5)),
    "Compress <axis = 1> (x, p)": (random(2, 3), np.array([True, False]), np.array([False, False])),
    "OneHot(x, p, pair)": (ints(0, 2, -1), np.float32(3), np.float32(5)),
    "Range(x, p, half)": (np.float32(1), np.float32(3.2), np.float32(-1)),
    'Resize <mode = "linear"> (x, "", "", p)': (IMAGE, ints(1, 2, 7, 3), ints(1, 2, 4, 6)),
    'Resize(x, "", p)': (IMAGE, floats(1, 1, 2, 0.6), floats(1, 1, 1, 1)),
    'Resize <axes = [2, 3], keep_aspect_ratio_policy = "not_larger"> (x, "", "", p)': (IMAGE, ints(9, 9), ints(2, 5)),
    'Resize <coordinate_transformation_mode = "tf_crop_and_resize", mode = "linear"> (x, p, "", sizes)': (
        IMAGE,
        floats(0, 0, 0.2, 0.4, 1, 1, 0.9, 0.8),
    ),
    "CenterCropPad(x, p)": (random(4, 5), ints(2, 8), ints(4, 5)),
    "AffineGrid(x, p)": (random(1, 2, 3), ints(1, 1, 4, 3)),
    "Col2Im(x, p, two_by_two)": (random(1, 4, 6), ints(3, 4), ints(4, 3)),
    "STFT(x, p, pair)": (random(1, 9, 1), np.int64(1), np.int64(3)),
    "HannWindow(p)": (IMAGE, np.int64(4), np.int64(9)),
    "MelWeightMatrix(p, sixteen, rate, half, top)": (IMAGE, np.int64(8), np.int64(3)),
}
CONSTANTS = {
    **{"pair": floats(2, 3), "half": np.float32(0.5), "sizes": ints(1, 2, 3, 3), "two_by_two": ints(2, 2)},
    **{"sixteen": np.int64(16), "rate": np.int64(8192), "top": np.float32(4096)},
}


def declared(name, array):
    kind = {"float32": "float"}.get(array.dtype.name, array.dtype.name)
    return f"{kind}{list(array.shape) or ''} {name}"


@pytest.mark.parametrize("call", FED)
def test_an_input_may_give_lengths(call):
    x, *values = FED[call]
    outputs = "y, z" if call.startswith(("TopK", "Split")) else "y"
    inputs = f"{declared('x', x)}, {declared('p', values[0])}"
    proto = parse(f"g ({inputs}) => ({outputs}) {{ {outputs} = {call} }}", **CONSTANTS)
    program = traced(proto)
    for value in values:
        assert_close(program(x, value), reference(proto, x, value))


def test_a_slice_may_take_all_but_its_axes_from_data():
    text = """g (float[n] x, int64[1] a, int64[1] b, int64[1] s) => (y, z) {
        y = Slice(x, a, b, zero, s) z = Slice(x, a, b)
    }"""
    program = traced(parse(text, zero=[0]))
    bounds = [-END - 1, -9, -2, 0, 1, 9, END]
    for length, start, end, step in itertools.product((0, 5), bounds, bounds, (2, -1)):
        x = random(length)
        expected = x[max(start, -length) : None if end == END else end : step], x[start:end]
        assert_close(program(x, ints(start), ints(end), ints(step)), expected)
    with pytest.raises(ValueError, match="step must not be 0"):
        program(x, ints(0), ints(1), ints(0))


def test_a_shape_keeps_what_does_not_depend_on_data():
    program = traced(
        parse(
            """g (float[n, 3, 4, 4] x, int64[1] k, float[2] zoom) => (y, z) {
                n = Shape <end = 1> (x) shape = Concat <axis = 0> (n, three, k, rest) y = Reshape(x, shape)
                scales = Concat <axis = 0> (ones, zoom) z = Resize(x, "", scales)
            }""",
            three=[3], rest=[-1], ones=floats(1, 1),
        )
    )  # fmt: skip
    assert [spec.shape[:2] for spec in program.outputs] == [("n", 3)] * 2


@pytest.mark.parametrize(
    ("call", "value", "message"),
    [
        ("Reshape(x, p)", ints(4, -1), "cannot turn shape"),
        ("Reshape(x, p)", ints(-2, -3), "must not be negative"),
        ("Tile(x, p)", ints(1, -1), "must not be negative"),
        ("Expand(x, p)", ints(2, 2), "do not broadcast"),
    ],
)
def test_a_bad_length_names_its_node(call, value, message):
    program = traced(parse(f"g (float[2, 3] x, int64[2] p) => (y) {{ [culprit] y = {call} }}"))
    with pytest.raises(ValueError, match=f"(?s)(?=.*culprit)(?=.*{message})"):
        program(random(2, 3), value)


BRANCH = """g (float[{}] x, bool flag) => (y) {{
    y = If(flag) <then_branch = t () => (a) {{ a = {} }}, else_branch = e () => (b) {{ b = Neg(x) }}>
}}"""


def test_a_branch_that_does_not_fit_is_an_error_only_if_taken():
    for length in ("5", "n"):
        program = traced(parse(BRANCH.format(length, "Reshape(x, four)"), four=[4]))
        assert_close(program(random(5), False), [-random(5)])
        with pytest.raises(ValueError, match="cannot turn shape"):
            program(random(5), True)


def test_where_a_rank_or_an_axis_depends_on_data_the_model_can_still_be_called():
    model = load(parse(BRANCH.format("n", "Unsqueeze(x, zero)"), zero=[0]))
    assert [model(random(5), flag)[0].shape for flag in (True, False)] == [(1, 5), (5,)]
    with pytest.raises(ValueError, match="If node 'y': its branches differ in rank"):
        model.compile()
    model = load(parse("g (float[2, 3] x, int64[1] axes) => (y) { y = ReduceSum(x, axes) }"))
    assert [model(random(2, 3), [axis])[0].shape for axis in (0, 1)] == [(1, 3), (2, 1)]
    with pytest.raises(ValueError, match="ReduceSum node 'y': the rank or the axes"):
        model.compile()


@pytest.mark.parametrize("body", ["s = Squeeze(x) y = Exp(s)", "m = Cast <to = 9> (x) s = NonZero(m) y = Neg(s)"])
def test_calls_at_new_sizes_compile_nothing(body):
    proto = parse(f"g (float[b, n] x) => (y) {{ {body} }}")
    model, work = pickle.loads(pickle.dumps(load(proto))), []
    for length in range(2, 12):
        assert_close(model(x := np.round(random(1, length))), reference(proto, x))
        work.append((bg.stats().traces, bg.stats().kernels_compiled))
    assert work[-1] == work[0]


def test_a_gradient_goes_through_what_is_picked():
    model = load(parse("g (float[n] x) => (y) { m = Greater(x, zero) c = Compress(x, m) y = Mul(c, c) }", zero=ZERO))
    gradient = bg.grad(lambda x: model(x)[0].sum())
    assert_close([gradient(x := random(6)), bg.jit(gradient)(x)], [2 * np.maximum(x, 0)] * 2)


def test_a_loop_may_grow_a_value_and_emit_rows_until_data_stops_it(deployed):
    program = deployed(
        """g (float[n] x, int64 limit, bool start) => (y, grown, rows) {
            y, grown, rows = Loop(limit, start, x, x)
            <body = b (int64 i, bool go, float[n] old, float[k] all) => (bool on, new, more, row) {
                new = Add(old, one) more = Concat <axis = 0> (all, new) row = Neg(old)
                top = ReduceMax <keepdims = 0> (new) on = Less(top, bound)
            }>
        }""",
        one=np.float32(1),
        bound=np.float32(20),
    )
    for x, limit in itertools.product((floats(0, 1), floats(17, 2, 3)), (1, 2, 3, 8, 9, 100)):
        values = x + np.arange(min(limit, 20 - x.max()) + 1, dtype=np.float32)[:, None]
        assert_close(program(x, limit, True), [values[-1], values.ravel(), -values[:-1]])
    for limit, start in ((0, True), (5, False)):
        y, grown, rows = program(x, limit, start)
        assert (y.tolist(), grown.tolist(), rows.shape[0]) == (x.tolist(), x.tolist(), 0)


COLLECTING = """g (float[n, 3] x) => (y, last, count) {{
    n = Shape <end = 1> (x) steps = Squeeze(n, zero) none = SequenceEmpty()
    all = Loop(steps, "", none) <body = b (int64 i, bool go, seq(float) old) => (bool on, seq(float) new) {{
        at = Unsqueeze(i, zero) end = Add(at, one) part = Slice(x, {}, end)
        new = SequenceInsert(old, part) on = Identity(go)
    }}>
    y = ConcatFromSequence <axis = {}, new_axis = {}> (all) last = SequenceAt(all, back) count = SequenceLength(all)
}}"""


@pytest.mark.parametrize(("start", "axis", "new_axis"), [("zero", 0, 0), ("at", 1, 0), ("at", -1, 1)])
def test_a_loop_of_any_length_collects_a_sequence(deployed, start, axis, new_axis):
    program = deployed(COLLECTING.format(start, axis, new_axis), zero=[0], one=[1], back=np.int64(-1))
    for x in (random(1, 3), random(2, 3), random(7, 3)):
        parts = [x[i if start == "at" else 0 : i + 1] for i in range(len(x))]
        assert_close(program(x), [(np.stack if new_axis else np.concatenate)(parts, axis), parts[-1], np.int64(len(x))])


@pytest.mark.parametrize("split", ["<axis = 1> (x)", "<axis = 1> (x, two)", "<axis = 1> (x, sizes)"])
def test_a_sequence_is_changed_at_positions_from_data(split):
    proto = parse(
        f"""g (float[2, n] x, int64[k] sizes, int64 at) => (y, picked) {{
            parts = SplitToSequence {split} fewer = SequenceErase(parts, at) picked = SequenceAt(parts, at)
            more = SequenceInsert(fewer, x, at) y = ConcatFromSequence <axis = 1> (more)
        }}""",
        two=np.int64(2),
    )
    program, x, sizes = traced(proto), random(2, 5), ints(1, 4, 0)
    for at in (0, 1, -1):
        parts = np.split(x, [1, 5] if "sizes" in split else [2, 4] if "two" in split else 5, axis=1)
        picked = parts.pop(at)
        parts.insert(at, x)
        assert_close(program(x, sizes, at), [np.concatenate(parts, 1), picked])
    with pytest.raises((ValueError, IndexError), match="out of range"):
        program(x, sizes, 9)
