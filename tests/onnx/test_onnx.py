"""Calling and compiling ONNX models."""

import itertools
import warnings

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from onnx_models import assert_close, one_node, parse, random

import brograph as bg
from brograph.onnx import backend, load

LAYER = """
layer (float[batch, 4] x, float[batch, 1] gain) => (float[batch, 3] y, float[batch, 3] before) {
    before = Gemm <transB = 1> (x, w, b)
    active = Relu(before)
    y = Mul(active, gain)
}"""
W, B = random(3, 4), random(3)
END = 2**63 - 1


def reference(proto, *inputs):
    return ReferenceEvaluator(proto).run(
        None, dict(zip((each.name for each in proto.graph.input), inputs, strict=True))
    )


@pytest.fixture
def eager():
    with bg.options(eager=True):
        yield


@pytest.fixture(scope="module")
def layer():
    return load(parse(LAYER, w=W, b=B))


def test_a_model_and_its_program_give_the_outputs_in_order(layer):
    assert layer.inputs == (bg.Spec(("batch", 4), "float32", "x"), bg.Spec(("batch", 1), "float32", "gain"))
    assert [spec.name for spec in layer.outputs] == ["y", "before"]
    program = layer.compile()
    for batch in (2, 5):
        x, gain = random(batch, 4), random(batch, 1)
        expected = np.maximum(x @ W.T + B, 0) * gain, x @ W.T + B
        assert_close(program(x, gain=gain), expected)
    assert_close(layer(gain=gain, x=bg.asarray(x)), expected)


def test_jit_and_grad_apply(layer, eager):
    x, gain = random(2, 4), random(2, 1)
    gradient = bg.grad(lambda x: layer(x, gain)[0].sum())
    assert_close([gradient(x), bg.jit(gradient)(x)], [((x @ W.T + B > 0) * gain) @ W] * 2)


def test_compile_takes_shapes_by_name(layer, eager):
    assert layer.compile(x=(7, 4), gain=(7, 1)).outputs[0].shape == (7, 3)
    with pytest.raises(ValueError, match=r"'x' must have shape \('batch', 4\), but got \(7, 5\)"):
        layer.compile(x=(7, 5))
    with pytest.raises(TypeError, match="no input 'z'"):
        layer.compile(z=(1,))


@pytest.mark.parametrize(
    ("inputs", "named", "message"),
    [
        ([random(2, 4)], {}, "no value for 'gain'"),
        ([random(2, 4)], {"x": 1}, "two values for 'x'"),
        ([1, 2, 3], {}, "got 3 arguments"),
        ([np.ones((2, 4)), random(2, 1)], {}, "'x' must be float32, but got float64"),
        ([random(4), random(2, 1)], {}, "'x' must have shape"),
        ([random(2, 4), random(3, 1)], {}, "Mul node 'y'.* do not broadcast"),
    ],
)
def test_a_wrong_call_is_refused_by_name(layer, inputs, named, message):
    with pytest.raises((TypeError, ValueError), match=message):
        layer(*inputs, **named)


def test_initialisers_are_shared_by_every_program():
    weight = random(256, 512)
    model = load(parse("g (float[n, 256] x) => (float[n, 512] y) { y = MatMul(x, w) }", w=weight))
    programs = [model.compile(), model.compile()]
    [first], [second] = (program.parts.runnable.traced.constants for program in programs)
    assert first is second
    assert_close(programs[1](x := random(3, 256)), [x @ weight])
    assert first.packed and first._array is None


def test_shape_arithmetic_makes_no_kernel():
    proto = parse(
        """g (float[b, n, 6] x) => (float[b, m, 3] y) {
            shape = Shape(x)
            n = Gather(shape, one)
            real = Cast <to = 1> (n)
            scaled = Mul(real, factor)
            floor = Floor(scaled)
            twice = Cast <to = 7> (floor)
            middle = Unsqueeze(twice, zeros)
            first = Slice(shape, zeros, ones)
            wanted = Concat <axis = 0> (first, middle, rest)
            unknown = Equal(wanted, rest)
            target = Where(unknown, three, wanted)
            moved = Reshape(x, target)
            y = Neg(moved)
        }""",
        one=np.int64(1), three=np.int64(3), factor=np.float32(2), zeros=[0], ones=[1], rest=[-1],
    )  # fmt: skip
    program = load(proto).compile()
    assert program.outputs[0].shape == ("b", "2*n", 3)
    launches = bg.stats().kernel_launches
    assert_close(program(x := random(2, 5, 6)), [-x.reshape(2, 10, 3)])
    assert bg.stats().kernel_launches == launches + 1


@pytest.mark.parametrize(
    "body",
    [
        "d = Sub(n, seven) y = Div(d, three)",
        "d = Sub(n, seven) m = Neg(three) y = Div(d, m)",
        "d = Sub(n, seven) y = Mod <fmod = 1> (d, three)",
        "d = Sub(n, seven) y = Mod(d, three)",
        "d = Sub(n, seven) a = Abs(d) y = Min(a, three)",
        "f = Cast <to = 1> (n) t = Cast <to = 1> (three) q = Div(f, t) c = Ceil(q) y = Cast <to = 7> (c)",
        "f = Cast <to = 1> (n) p = Mul(f, inexact) y = Cast <to = 7> (p)",
        "big = Greater(n, seven) y = Where(big, n, three)",
    ],
)
def test_arithmetic_on_a_symbolic_length_is_that_of_onnx(body, eager):
    constants = {"three": np.int64(3), "seven": np.int64(7), "inexact": np.float32(0.7)}
    proto = parse(f"g (float[n] x) => (int64[1] y) {{ n = Shape(x) {body} }}", **constants)
    program = load(proto).compile()
    for length in range(12):
        assert_close(program(random(length)), reference(proto, random(length)))


@pytest.mark.parametrize("step", [1, 2, -1, -2])
def test_a_slice_of_a_symbolic_axis_is_clamped(step, eager):
    for start, end in itertools.product([-END - 1, -9, -3, -1, 0, 1, 3, 9, END], repeat=2):
        x = random(6)
        model = load(one_node("Slice", [x, [start], [end], [0], [step]], symbolic=[0])[0])
        expected = x[max(start, -6) : None if end == END else end : step]
        assert_close(model(x), [expected])
        program = model.compile()
        for length in (0, 1, 2, 6):
            expected = x[:length][max(start, -length) : None if end == END else end : step]
            assert_close(program(x[:length]), [expected])


def test_a_value_may_decide_a_shape(eager):
    model = load(parse("g (float[6] x, int64[2] shape) => (float[a, b] y) { [view] y = Reshape(x, shape) }"))
    assert [model(random(6), shape)[0].shape for shape in ([2, 3], [-1, 2])] == [(2, 3), (3, 2)]
    assert bg.grad(lambda x: model(x, [2, 3])[0][1].sum())(random(6)).tolist() == [0, 0, 0, 1, 1, 1]


def test_lengths_from_data_mix_with_those_of_inputs(eager):
    proto = parse("""g (float[n] x) => (float[m] y, int64[1] size, float[k] joined) {
        joined = Concat <axis = 0> (x, x)
        size = Shape(joined)
        positive = Greater(x, zero)
        first = Compress(x, positive)
        more = Concat <axis = 0> (first, joined)
        large = Greater(more, one)
        second = Compress(more, large)
        again = Reshape(joined, size)
        y = Concat <axis = 0> (second, again, first)
    }""", zero=np.float32(0), one=np.float32(1))  # fmt: skip
    model, traces = load(proto), []
    for length in [*range(30), *range(30, 50)]:
        assert_close(model(x := random(length)), reference(proto, x))
        traces.append(bg.stats().traces)
    assert traces[-1] == traces[0]


def test_functions_take_attributes_defaults_and_optional_inputs(eager):
    proto = parse("""
        g (float[n] x) => (float[n] y) { a = local.Twice <slope = 0.5> (x) b = local.Leaky(a) y = Mish(b) }
        <domain: "local", opset_import: ["": 21]>
        Leaky <slope: float = 0.1> (x, low) => (y) { z = LeakyRelu <alpha: float = @slope> (x) y = Clip(z, low) }
        <domain: "local", opset_import: ["": 21, "local": 1]>
        Twice <slope> (x) => (y) { z = local.Leaky <slope: float = @slope> (x) y = Add(z, z) }
    """)
    x = random(9)
    b = np.where(x > 0, 2 * x, x * np.float32(0.1))
    assert_close(load(proto).compile()(x), [b * np.tanh(np.log1p(np.exp(b)))])


def test_a_node_with_no_converter_warns_once_and_shows_in_dumps():
    model = load(parse("g (float[n, 2, 2] x) => (float[n] y) { m = Neg(x) [volume] d = Det(m) y = Abs(d) }"))
    x = random(3, 2, 2)
    with pytest.warns(RuntimeWarning, match="Det node 'volume'.*reference evaluator") as caught:
        program = model.compile()
        eager_ops = bg.stats().eager_ops
        assert_close(program(x), [abs(np.linalg.det(x))])
        assert bg.stats().eager_ops > eager_ops
        model(x)
    assert len(caught) == 1
    assert "Det node" in bg.dump(program)


BRANCH = """g (float[n] x, bool flag) => (float[m] y) {{
    y = If(flag) <then_branch = t () => (float[m] a) {{ a = Neg(x) }}, else_branch = e () => (float[m] b) {{ b = {} }}>
}}"""
LOOP = """g (float[2] x, int64 limit, bool start) => (float[2] y {outputs}) {{
    y, rows = Loop({limit}, start, x)
    <body = b (int64 i, bool go, float[2] old) => (bool on, float[2] new, float[2] row) {{
        new = Add(old, old)
        row = Neg(old)
        top = ReduceMax <keepdims = 0> (new)
        on = {condition}
    }}>
}}"""


def test_a_branch_on_a_tensor_compiles():
    program = load(parse(BRANCH.format("Abs(x)"))).compile()
    x = random(5)
    assert_close([*program(x, True), *program(x, False)], [-x, abs(x)])


def test_a_loop_that_stops_on_data_compiles():
    proto = parse(LOOP.format(outputs="", limit="limit", condition="Less(top, bound)"), bound=np.float32(100))
    program, x = load(proto).compile(), np.array([1, 3], np.float32)
    results = [program(x, *arguments)[0].tolist() for arguments in ((50, True), (2, True), (50, False))]
    assert results == [[64, 192], [4, 12], [1, 3]]


@pytest.mark.parametrize("limit", [0, 1, 7])
def test_a_loop_gives_as_many_rows_as_it_ran(limit, eager):
    proto = parse(
        LOOP.format(outputs=", float[k, 2] rows", limit="limit", condition="Less(top, bound)"), bound=np.float32(9)
    )
    x, steps = np.array([1, 3], np.float32), min(limit, 2)
    assert_close(load(proto)(x, limit, True), [x * 2**steps, -x * 2 ** np.arange(steps, dtype=np.float32)[:, None]])


def test_a_counted_loop_is_not_unrolled(eager):
    text = LOOP.format(outputs=", float[k, 2] rows", limit="count", condition="Identity(go)").replace(
        "start, x", '"", x'
    )
    program = load(parse(text, count=np.int64(100))).compile()
    y, rows = program(np.array([0, 1], np.float32), 0, True)
    assert (y.tolist(), rows.shape) == ([0, 2.0**100], (100, 2))
    assert len(bg.dump(program).splitlines()) < 40


def test_a_loop_whose_value_grows_is_written_out(eager):
    proto = parse("""g (float[n] x) => (float[m] y) {
        y = Loop(count, "", x) <body = b (int64 i, bool go, float[k] old) => (bool on, float[j] new) {
            new = Concat <axis = 0> (old, x)
            on = Identity(go)
        }>
    }""", count=np.int64(4))  # fmt: skip
    assert_close(load(proto).compile()(x := random(3)), [np.tile(x, 5)])


def test_a_sequence_may_grow_in_a_loop(eager):
    proto = parse(
        """g (float[4, 2] x) => (float[2, 4] y) {
            parts = SplitToSequence <keepdims = 0> (x)
            count = SequenceLength(parts)
            none = SequenceEmpty()
            all = Loop(count, "", none) <body = b (int64 i, bool go, seq(float) old) => (bool on, seq(float) new) {
                part = SequenceAt(parts, i)
                new = SequenceInsert(old, part, zero)
                on = Identity(go)
            }>
            y = ConcatFromSequence <axis = 1, new_axis = 1> (all)
        }""",
        zero=np.int64(0),
    )
    assert_close(load(proto).compile()(x := random(4, 2)), [x[::-1].T])


def test_four_bit_weights_are_dequantised(eager):
    proto = parse(
        "g (float[2] x) => (float[2] y) { w = DequantizeLinear(q, scale) y = Add(x, w) }", scale=np.float32(0.5)
    )
    proto.graph.initializer.append(onnx.helper.make_tensor("q", onnx.TensorProto.INT4, [2], [-8, 7]))
    assert load(proto)(np.zeros(2, np.float32))[0].tolist() == [-4, 3.5]


IMAGE = random(2, 4, 7, 6)


@pytest.mark.parametrize(
    ("op", "others", "attributes"),
    [
        ("Conv", [random(6, 2, 3, 2), random(6)], {"group": 2, "pads": [1, 0, 0, 2], "strides": [2, 1]}),
        ("ConvTranspose", [random(4, 3, 3, 3)], {"strides": [2, 2], "pads": [1, 0, 0, 1], "output_padding": [1, 0]}),
        ("MaxPool", [], {"kernel_shape": [3, 2], "strides": [2, 2], "ceil_mode": 1}),
        ("AveragePool", [], {"kernel_shape": [2, 3], "pads": [0, 1, 1, 0]}),
        ("Resize", [None, np.array([1, 1, 2, 0.5], np.float32)], {"mode": "cubic"}),
        ("Resize", [None, np.array([1, 1, 2, 3], np.float32)], {}),
        ("GridSample", [random(2, 3, 5, 2)], {"padding_mode": "reflection"}),
        ("BatchNormalization", [random(4), random(4), random(4), abs(random(4))], {}),
        ("LayerNormalization", [random(7, 6)], {"axis": 2}),
        ("Pad", [[0, 0, 1, 2, 0, 0, 3, 0]], {"mode": "wrap"}),
        ("GatherND", [[[[3, -1]], [[0, 2]]]], {"batch_dims": 1}),
        ("ScatterND", [[[1, 0], [1, 0]], random(2, 7, 6)], {"reduction": "add"}),
        ("ReduceLogSumExp", [[1, 3]], {"keepdims": 0}),
        ("CumSum", [np.int64(2)], {"exclusive": 1, "reverse": 1}),
        ("QuantizeLinear", [abs(random(4)) / 9, np.arange(4, dtype=np.int8)], {}),
        ("Attention", [random(2, 2, 5, 6), random(2, 2, 5, 3)], {"is_causal": 1, "opset": 23}),
    ],
)
def test_an_op_of_each_family_takes_symbolic_lengths(op, others, attributes, eager):
    proto, x = one_node(op, [IMAGE, *others], symbolic=(0, 2), **attributes)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_close(load(proto).compile()(x), reference(proto, x))


def test_an_index_out_of_range_never_reaches_another_row(eager):
    proto, x = one_node("ScatterND", [random(3, 3), [[0, 4]], random(1)])
    with pytest.raises(IndexError):
        load(proto)(x)[0].numpy()


def test_the_backend_runs_models_and_nodes(eager):
    x, gain = random(2, 4), random(2, 1)
    proto = parse(LAYER, w=W, b=B)
    assert_close([backend.prepare(proto).run([x, gain])["before"]], [x @ W.T + B])
    assert_close(backend.run_model(proto, {"x": x, "gain": gain}), reference(proto, x, gain))
    assert_close(backend.run_node(onnx.helper.make_node("Mul", ["a", "b"], ["c"]), [x, gain]), [x * gain])
    assert backend.is_compatible(proto) and not backend.supports_device("CUDA")


def test_outputs_that_the_file_leaves_untyped_are_inferred():
    assert load(one_node("ArgMax", [IMAGE], symbolic=[2])[0]).outputs == (bg.Spec((1, 4, "n2", 6), "int64", "y0"),)
