"""Symbolic lengths as exporters mean them: slices clamp, a 1 broadcasts, and a name may be shared loosely."""

import itertools

import numpy as np
import pytest
from onnx_models import assert_close, parse, random

import brograph as bg
from brograph.onnx import load

WEIGHT = random(2, 2, seed=1)


def ints(*values):
    return np.array(values, np.int64)


def traced(text, **constants):
    with bg.options(eager=True):
        return load(parse(text, **constants)).compile()


@pytest.mark.parametrize(("start", "end"), [(0, 512), (-4, 2**63 - 1), (2, -2), (-1, 2**63 - 1)])
def test_a_slice_clamps(deployed, start, end):
    program = deployed("g (float[n] x) => (float[m] y) { y = Slice(x, start, end) }", start=[start], end=[end])
    for length in (0, 1, 3, 5, 600):
        assert_close(program(random(length)), [random(length)[start:end]])


@pytest.mark.parametrize("step", [1, -2])
def test_a_symbolic_bound_clamps_and_may_have_either_sign(step):
    program = traced(
        """g (float[n] x, float[a] p, float[b] q) => (float[m] y) {
            i = Shape(p) j = Shape(q) start = Sub(i, five) end = Sub(j, five) y = Slice(x, start, end, zero, step)
        }""",
        five=ints(5),
        zero=ints(0),
        step=ints(step),
    )
    for n, a, b in itertools.product((0, 1, 3), range(10), range(10)):
        assert_close(program(random(n), random(a), random(b)), [random(n)[max(a - 5, -n) : b - 5 : step]])


def test_the_pieces_of_an_axis_add_up_to_it():
    program = traced(
        "g (float[n] x) => (float[m] y) { a = Slice(x, zero, one) b = Slice(x, one, end) y = Concat <axis=0> (b, a) }",
        zero=ints(0),
        one=ints(1),
        end=ints(2**63 - 1),
    )
    assert program.outputs[0].shape == ("n",) and program(random(0))[0].size == 0


@pytest.mark.parametrize("second", ["b", "a"])
def test_a_length_of_one_broadcasts(deployed, second):
    program = deployed(f"g (float[a, 2] x, float[{second}, 2] y) => (float[c, 2] z) {{ z = Add(x, y) }}")
    for a, b in ((3, 3), (3, 1), (1, 40), (1, 1), (0, 1), (1, 0)):
        assert_close(program(random(a, 2), random(b, 2, seed=1)), [random(a, 2) + random(b, 2, seed=1)])
    for a, b in ((3, 2), (0, 2)):
        with pytest.raises(ValueError, match=r"Add node 'z'.*do not broadcast"):
            program(random(a, 2), random(b, 2))


@pytest.mark.parametrize(
    ("shapes", "body", "expected"),
    [
        (["a", "b", "c"], "t = Greater(x, y) out = Where(t, z, x)", lambda x, y, z: np.where(x > y, z, x)),
        (["a", "b", "c"], "t = Sum(x, y, z) u = Mul(t, y) out = Sub(x, u)", lambda x, y, z: x - (x + y + z) * y),
        (["a, 2", "b, 2"], "s = Shape(y) out = Expand(x, s)", lambda x, y: x + 0 * y),
        (["a, 3, 2", "b, 2, 2"], "out = MatMul(x, y)", np.matmul),
        (["a, 2", "b, 2"], "t = MatMul(x, w) out = Add(t, y)", lambda x, y: x @ WEIGHT + y),
        (["a, 2", "b, 2"], "t = MatMul(x, w) u = MatMul(y, w) out = Mul(t, u)", lambda x, y: x @ WEIGHT * (y @ WEIGHT)),
        (["a", "3"], "out = Add(x, y)", np.add),
    ],
)
def test_every_operand_may_be_the_one_that_is_stretched(deployed, shapes, body, expected):
    inputs = ", ".join(f"float[{shape}] {name}" for shape, name in zip(shapes, "xyz", strict=False))
    program = deployed(f"g ({inputs}) => (float out) {{ {body} }}", w=WEIGHT)
    for lengths in itertools.product((1, 3), repeat=len(shapes)):
        values = dict(zip("abc", lengths, strict=False))
        wanted = ([values.get(each) or int(each) for each in shape.split(", ")] for shape in shapes)
        arrays = [random(*shape, seed=seed) for seed, shape in enumerate(wanted)]
        assert_close(program(*arrays), [expected(*arrays)])


ATTENTION = """g (float[b, s, 2] x, float[{}] mask) => (float[b, s, 2] y) {{
    q = MatMul(x, w) k = Transpose <perm = [0, 2, 1]> (q) scores = MatMul(q, k)
    masked = Add(scores, mask) weights = Softmax(masked) y = MatMul(weights, x)
}}"""


def test_a_mask_broadcasts_and_attention_is_still_found(deployed):
    program = deployed(ATTENTION.format("c, 1, t"), w=WEIGHT)
    assert "attention(" in bg.dump(program, "patterns") and program.outputs[0].shape == ("b", "s", 2)
    x = random(3, 20, 2)
    for mask in (random(3, 1, 20), random(1, 1, 20), random(3, 1, 1)):
        weights = np.exp(x @ WEIGHT @ (x @ WEIGHT).mT + mask)
        assert_close(program(x, mask), [weights / weights.sum(-1, keepdims=True) @ x])


def test_axes_of_one_name_that_meet_in_a_network_are_one_length():
    program = traced(ATTENTION.format("b, 1, s"), w=WEIGHT)
    assert [spec.shape for spec in program.inputs] == [("b", "s", 2), ("b", 1, "s")]
    assert "stretch" not in bg.dump(program) and not program.graph.requirements


def test_axes_that_share_a_name_may_differ(deployed):
    program = deployed("g (float[n, m] x, float[n, m] y) => (float[k, m] z) { z = Concat <axis = 0> (x, y) }")
    assert [spec.shape for spec in program.inputs] == [("n", "m"), ("y_0", "m")]
    assert_close(program(random(2, 4), random(1, 4)), [np.concatenate([random(2, 4), random(1, 4)])])


def test_one_name_for_every_axis_does_not_make_an_image_square():
    program = traced("g (float[n, n] x, float[n, n] y) => (float[n, n] z) { t = Softmax(x) z = MatMul(t, y) }")
    assert program(random(2, 3), random(3, 4))[0].shape == (2, 4)


def test_the_layers_of_a_cache_share_their_lengths():
    inputs = ", ".join(f"float[1, n, 2] past_{layer}" for layer in range(4))
    outputs = ", ".join(f"float[1, m, 2] present_{layer}" for layer in range(4))
    body = " ".join(f"present_{layer} = Concat <axis = 1> (past_{layer}, x)" for layer in range(4))
    program = traced(f"g (float[1, n, 2] x, {inputs}) => ({outputs}) {{ {body} }}")
    assert [spec.shape[1] for spec in program.inputs] == ["n", *["past_0_1"] * 4]


def test_a_table_of_positions_keeps_the_length_of_the_tokens():
    text = "g (float[n] x) => (float[n] y) { n = Shape(x) rows = Slice(table, zero, n) y = Add(rows, x) }"
    program = traced(text, table=random(100), zero=ints(0))
    assert program.outputs[0].shape == ("n",) and "stretch" not in bg.dump(program)
    with pytest.raises(ValueError, match="do not broadcast, with n = 101"):
        program(random(101))


def test_expand_as_pytorch_writes_it(deployed):
    program = deployed(
        """g (float[n] x) => (float[m, 2] y) {
            n = Shape(x) fewer = Sub(n, one) shape = Concat <axis = 0> (fewer, kept)
            is_kept = Equal(shape, kept) target = Where(is_kept, one, shape) y = Expand(row, target)
        }""",
        one=ints(1),
        kept=ints(-1),
        row=WEIGHT[:1],
    )
    for n in (1, 2, 7):
        assert_close(program(random(n)), [np.broadcast_to(WEIGHT[:1], (n - 1, 2))])


@pytest.mark.parametrize(
    ("pool", "expected"),
    [
        ("MaxPool <kernel_shape = [3]>", {2: [], 3: [3], 4: [3, 4]}),
        ("MaxPool <kernel_shape = [2], strides = [2]>", {1: [1], 5: [2, 4]}),
        ("MaxPool <kernel_shape = [5], strides = [2], ceil_mode = 1>", {2: [], 4: [4], 6: [5, 6]}),
        ("MaxPool <kernel_shape = [3], strides = [2], dilations = [2]>", {2: [], 3: [], 4: [3], 7: [5, 7]}),
        ("AveragePool <kernel_shape = [5], strides = [2]>", {2: [], 3: [], 4: [2.5], 7: [3, 5]}),
        ("AveragePool <kernel_shape = [5], strides = [3], pads = [1, 1]>", {1: [1], 2: [1.5], 6: [2.5, 4.5]}),
    ],
)
def test_a_window_may_be_longer_than_its_input(deployed, pool, expected):
    """The values are ONNX Runtime's."""
    text = f"g (float[1, 1, n] x) => (float[1, 1, m] y) {{ y = {pool} (x) }}"
    inputs = [np.arange(1, length + 1, dtype=np.float32)[None, None] for length in expected]
    wanted = [np.float32([[values]]) for values in expected.values()]
    with bg.options(eager=True):
        assert_close([load(parse(text))(x)[0] for x in inputs], wanted)
    program = deployed(text)
    assert_close([program(x)[0] for x in inputs], wanted)


def test_a_length_that_a_weight_fixes_becomes_that_number(deployed):
    program = deployed("g (float[n, k] x) => (float[n, 2] y) { t = Tanh(x) y = MatMul(t, w) }", w=WEIGHT)
    assert "tanh(%0) : float32[n, 2]" in bg.dump(program, "equalities")
    assert_close(program(random(5, 2)), [np.tanh(random(5, 2)) @ WEIGHT])
    with pytest.raises(ValueError, match="with k = 3"):
        program(random(5, 3))


def test_a_length_that_a_reshape_fixes_becomes_that_number(deployed):
    text = "g (float[n, k] x) => (float[n, k] y, float[n, 2, 3] z) { y = Softmax(x) z = Reshape(y, shape) }"
    program = deployed(text, shape=ints(0, 2, 3))
    assert "axis=1) : float32[n, 6]" in bg.dump(program, "equalities")
    y = np.exp(random(4, 6)) / np.exp(random(4, 6)).sum(1, keepdims=True)
    assert_close(program(random(4, 6)), [y, y.reshape(4, 2, 3)])


def test_a_length_that_may_broadcast_is_not_taken_to_be_one(deployed):
    text = "g (float[a] x, float[b] past) => (float[c] y) { all = Concat <axis = 0> (past, x) y = Add(all, x) }"
    program = deployed(text)
    assert_close(program(random(3), random(0)), [2 * random(3)])
    assert_close(program(random(1), random(2)), [np.concatenate([random(2), random(1)]) + random(1)])


def test_a_resize_to_a_share_of_a_length(deployed):
    program = deployed(
        """g (float[n] x) => (float[m] y) {
            n = Shape(x) real = Cast <to = 1> (n) scaled = Mul(real, share) size = Cast <to = 7> (scaled)
            y = Resize(x, "", "", size)
        }""",
        share=np.float32(0.7),
    )
    for n in (2, 10, 30, 90, 171):
        assert program(random(n))[0].shape == (int(np.float32(n) * np.float32(0.7)),)


GROUPED = """g (float[b, s, 32] q, float[b, s, 16] k, float[b, s, 16] v,
    float[b, 2, p, d] keys, float[b, 2, p, d] values, int32[b] last, int32 total)
    => (float[b, s, 32] y, float[b, 2, t, d] new_keys, float[b, 2, t, d] new_values) {{
    y, new_keys, new_values = com.microsoft.GroupQueryAttention <num_heads = 4, kv_num_heads = 2> (
        q, k, v, keys, values, last, total {})
}}"""


@pytest.mark.parametrize("sinks", [None, np.float32([-1, 0, 1, 3])], ids=["plain", "sinks"])
def test_grouped_attention_with_a_cache_that_grows_or_has_room(deployed, sinks):
    if sinks is None:
        program = deployed(GROUPED.format(""))
    else:
        program = deployed(GROUPED.format(', "", "", "", "", sinks'), sinks=sinks)
    for room, used, new in ((8, 3, 1), (5, 5, 1), (0, 0, 6), (300, 300, 2)):
        total = used + new
        q, (k, v) = random(1, 4, new, 8), random(2, 1, 2, total, 8)
        scores = q @ k.repeat(2, 1).mT / np.float32(8**0.5)
        weights = np.exp(scores) * (np.arange(total) <= used + np.arange(new)[:, None])
        mass = weights.sum(-1, keepdims=True) + (0 if sinks is None else np.exp(sinks)[:, None, None])
        y = weights / mass @ v.repeat(2, 1)
        *fresh, y = (each.swapaxes(1, 2).reshape(1, new, -1) for each in (q, k[:, :, used:], v[:, :, used:], y))
        past = [np.pad(x[:, :, :used], [(0, 0), (0, 0), (0, room - used), (0, 0)], constant_values=7) for x in (k, v)]
        present = [np.pad(x, [(0, 0), (0, 0), (0, max(room - total, 0)), (0, 0)]) for x in (k, v)]
        assert_close(program(*fresh, *past, np.int32([total - 1]), np.int32(total)), [y, *present])


def test_a_name_that_reads_as_an_expression_is_only_a_name():
    proto = parse("g (float[past] x, float[m] y, float[k] z) => (float[a] out) { out = Concat <axis = 0> (x, y, z) }")
    for info, name in zip(proto.graph.input[1:], ("past + 1", "floor(past/2)"), strict=True):
        info.type.tensor_type.shape.dim[0].dim_param = name
    program = load(proto).compile()
    assert program.inputs[1].shape == ("past + 1",) and program(random(2), random(9), random(5))[0].size == 16


def test_the_gradient_of_a_stretched_axis_is_summed():
    def slope(x, y):
        with bg.loose_lengths():
            return bg.grad(lambda x: (x * y).sum())(x)

    program = bg.compile(slope, bg.Spec(("a", 2), "float32"), bg.Spec(("b", 2), "float32"))
    y = random(3, 2)
    assert_close([program(random(3, 2), y), program(random(1, 2), y)], [y, y.sum(0, keepdims=True)])
    assert program(random(0, 2), y[:1]).shape == (0, 2)


def test_axes_get_typical_values():
    model = load(parse("g (float[n, 3, h, w] x, int64[n, s] ids) => (float y) { y = Neg(x) }"))
    assert [length.typical for spec in model.inputs for length in spec.shape if length != 3] == [1, 384, 384, 1, 64]
