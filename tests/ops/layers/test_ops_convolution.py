"""The convolutions, their gradients and their layers."""

import itertools
from functools import partial

import image_references as references
import numpy as np
import pytest
from image_references import assert_gradients
from op_harness import assert_matches, check, draw

import brograph as bg


def small(shape, dtype="float32", seed=0):
    return draw(shape, dtype, -1, 1, seed)


def forward(x_shape, weight_shape, options, dtype="float32", transposed=False):
    """The op, its reference and its operands."""
    outputs = weight_shape[1] * options.get("groups", 1) if transposed else weight_shape[0]
    op = getattr(bg, f"conv{'_transpose' * transposed}{len(x_shape) - 2}d")
    reference = references.conv_transpose if transposed else references.conv
    operands = (small(shape, dtype, seed) for seed, shape in enumerate((x_shape, weight_shape, (outputs,))))
    return partial(op, **options), partial(reference, **options), *operands


# One for each way that a convolution is computed.
FORMS = {
    "product": ((2, 5, 9, 8), (19, 5, 3, 2), {"stride": (2, 1), "padding": (1, 2), "dilation": (1, 2)}),
    "pointwise": ((2, 5, 4, 7), (3, 5, 1, 1), {"stride": 2}),
    "groups": ((1, 6, 11), (10, 3, 3), {"groups": 2, "padding": 1}),
    "one output": ((2, 1, 30), (1, 1, 7), {}),
    "volume": ((1, 2, 4, 5, 4), (3, 2, 2, 3, 2), {"padding": 1, "stride": (2, 1, 3)}),
    "depthwise": ((2, 19, 6, 21), (19, 1, 3, 3), {"groups": 19, "padding": 1}),
    "depthwise blocks": ((1, 300, 5, 4), (300, 1, 7, 5), {"groups": 300, "padding": (6, 3), "stride": 2}),
    "depthwise signal": ((2, 5, 23), (10, 1, 4), {"groups": 5, "padding": 4, "dilation": 3}),
    "depthwise long": ((1, 3, 70), (3, 1, 65), {"groups": 3}),
    "depthwise volume": ((1, 3, 3, 4, 5), (3, 1, 2, 2, 3), {"groups": 3, "padding": 1}),
    "narrow groups": ((1, 24, 5, 9), (24, 8, 2, 3), {"groups": 3, "padding": 1, "dilation": (2, 1)}),
}
TRANSPOSED = {
    "vocoder": ((2, 3, 5), (3, 2, 16), {"stride": 8, "padding": 4}),
    "patches": ((1, 3, 3, 4), (3, 5, 2, 2), {"stride": 2}),
    "uneven phases": ((1, 4, 3, 4), (4, 3, 3, 3), {"stride": 2, "padding": 1, "output_padding": 1, "groups": 2}),
    "dilated": ((1, 3, 6), (3, 1, 4), {"stride": 3, "dilation": 2, "groups": 3}),
}


@pytest.mark.parametrize("name", FORMS)
def test_compiled_convolution(name):
    check(*forward(*FORMS[name]))


@pytest.mark.parametrize("name", TRANSPOSED)
def test_compiled_transposed_convolution(name):
    check(*forward(*TRANSPOSED[name], transposed=True))


@pytest.mark.parametrize("name", ["product", "groups", "depthwise"])
def test_compiled_gradients(name):
    assert_gradients(*forward(*FORMS[name], "float64"))


@pytest.mark.parametrize("name", FORMS)
def test_gradients(name, eager):
    assert_gradients(*forward(*FORMS[name], "float64"))


@pytest.mark.parametrize(("size", "stride", "dilation"), list(itertools.product((1, 2, 3, 5), (1, 2, 3, 4), (1, 2, 3))))
def test_every_phase_of_a_transposed_convolution(size, stride, dilation, eager):
    for padding, extra in ((0, 0), (1, max(stride, dilation) - 1), (3, 0)):
        options = {"stride": stride, "dilation": dilation, "padding": padding, "groups": 2}
        check(*forward((1, 4, 7), (4, 3, size), options | {"output_padding": extra}, transposed=True))
        assert_gradients(*forward((1, 4, 14), (6, 2, size), options, "float64"))


@pytest.mark.parametrize("name", TRANSPOSED)
def test_gradients_of_transposed_convolution(name, eager):
    assert_gradients(*forward(*TRANSPOSED[name], "float64", transposed=True))


def test_second_derivative(eager):
    x, weight = small((1, 2, 7, 6), "float64"), small((3, 2, 3, 2), "float64")

    def slope(x, weight):
        return bg.grad(lambda x: (bg.conv2d(x, weight, stride=2) ** 2).sum())(x)

    def reference(x, weight):
        return references.conv_transpose(2 * references.conv(x, weight, stride=2), weight, stride=2)

    assert_gradients(slope, reference, x, weight)


def test_an_infinity_reaches_only_the_outputs_that_its_taps_meet():
    x = np.zeros((1, 1, 4), np.float32)
    x[0, 0, 1] = np.inf
    y = bg.conv_transpose1d(x, np.ones((1, 1, 3), np.float32), stride=2)
    assert y.tolist() == [[[0, 0, np.inf, np.inf, np.inf, 0, 0, 0, 0]]]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", ["product", "depthwise"])
def test_halves_are_rounded_once(name, dtype):
    check(*forward(*FORMS[name], dtype))


def test_same_padding_puts_the_odd_zero_last_and_the_batch_axis_is_optional(eager):
    x, weight = small((3, 6, 7)), small((2, 3, 2, 4))
    padded = np.pad(x, [(0, 0), (0, 1), (4, 5)])[None]
    y = bg.conv2d(x, weight, padding="same", dilation=(1, 3))
    assert_matches(y, references.conv(padded, weight, dilation=(1, 3))[0], "float32")
    assert_matches(bg.conv2d(x, weight, padding="valid"), references.conv(x[None], weight)[0], "float32")


@pytest.mark.parametrize("groups", [1, 4])
def test_empty_batch_and_an_image_that_is_all_padding(groups):
    for shape in ((0, 4, 5), (2, 4, 0)):
        check(*forward(shape, (4, 4 // groups, 2), {"groups": groups, "padding": 1}))


def test_depthwise_convolution_takes_its_epilogue_and_no_copy():
    weight, bias = bg.asarray(small((32, 1, 3, 3))), bg.asarray(small((32,)))

    def layer(x):
        image = bg.moveaxis(x, -1, 1)
        return bg.moveaxis(bg.relu(bg.conv2d(image, weight, bias, padding=1, groups=32)), 1, -1) + x

    x = small((1, 9, 9, 32))
    program = bg.compile(layer, x)
    before = bg.stats().kernel_launches
    y = program(x)
    assert bg.stats().kernel_launches - before == 1
    expected = references.conv(np.moveaxis(x, -1, 1), weight.numpy(), bias.numpy(), padding=1, groups=32)
    assert_matches(y, np.moveaxis(np.maximum(expected, 0), 1, -1) + x, "float32")


@pytest.mark.parametrize("target", ["x86-64-v2", "x86-64-v3", "aarch64"])
def test_the_depthwise_kernel_compiles_for_other_targets(target):
    op, _, *operands = forward(*FORMS["narrow groups"])
    with bg.options(target=target):
        assert "bg_depthwise" in bg.dump(op(*operands), "asm")


@pytest.mark.parametrize("name", ["product", "depthwise", "uneven phases"])
def test_one_program_serves_every_image_size(name):
    op, reference, x, *weights = forward(*(FORMS | TRANSPOSED)[name], transposed=name in TRANSPOSED)
    program = bg.compile(lambda x: op(x, *weights), bg.Spec(("n", x.shape[1], "h", "w"), "float32"))
    for samples, height, width in ((1, 1, 1), (2, 6, 19), (1, 7, 4)):
        check(program, lambda x: reference(x, *weights), small((samples, x.shape[1], height, width)))


@pytest.mark.parametrize(("size", "stride", "dilation", "padding"), [(3, 2, 1, 1), (4, 3, 2, 5), (1, 2, 1, 0)])
def test_gradients_with_a_symbolic_length(size, stride, dilation, padding):
    options = {"stride": stride, "dilation": dilation, "padding": padding}
    weight = small((3, 2, size))
    gradients = bg.grad(lambda x, weight: (bg.conv1d(x, weight, **options) ** 2).sum(), (0, 1))
    program = bg.compile(gradients, bg.Spec((1, 2, "length"), "float32"), weight)
    for length in range(1, 8):
        x = small((1, 2, length))
        with bg.options(eager=True):
            expected = [each.numpy() for each in gradients(bg.asarray(x), bg.asarray(weight))]
        for actual, wanted in zip(program(x, weight), expected, strict=True):
            assert_matches(actual, wanted, "float32")


def test_a_symbolic_length_that_is_too_short_is_refused_at_the_call(eager):
    program = bg.compile(lambda x: bg.conv1d(x, small((1, 1, 5))), bg.Spec((1, 1, "samples"), "float32"))
    with pytest.raises(ValueError, match=r"conv1d: a kernel that spans 5 .* samples = 4"):
        program(small((1, 1, 4)))


@pytest.mark.parametrize(("size", "stride", "dilation"), [(4, 1, 1), (3, 2, 2), (1, 1, 1)])
def test_a_stream_in_chunks_is_the_whole_signal(size, stride, dilation, eager):
    x, weight, bias = small((2, 4, 13)), small((6, 2, size)), small((6,))
    options = {"stride": stride, "dilation": dilation, "groups": 2}
    line = np.pad(x, [(0, 0), (0, 0), (dilation * (size - 1), 0)])
    state, pieces = None, []
    for chunk in np.split(x, [2, 4, 10], -1):
        y, state = bg.causal_conv1d(chunk, weight, bias, state=state, **options)
        pieces.append(y)
    assert_matches(bg.concat(pieces, axis=-1), references.conv(line, weight, bias, **options), "float32")
    assert_matches(state, line[..., 13:], "float32")


def test_deformable_convolution():
    options = {"stride": (2, 1), "padding": (1, 0), "dilation": (1, 2)}
    x, weight, bias = small((2, 6, 4, 5), "float64"), small((4, 3, 2, 2), "float64"), small((4,), "float64")
    offset, mask = draw((2, 24, 3, 3), "float64"), small((2, 12, 3, 3), "float64")

    def bound(function):
        return lambda *operands: function(*operands[:4], mask=operands[4], **options)

    check(bound(bg.deform_conv2d), bound(references.deform_conv2d), x, offset, weight, bias, mask)
    with bg.options(eager=True):
        assert_gradients(bound(bg.deform_conv2d), bound(references.deform_conv2d), x, offset, weight, bias, mask)


def test_shifts_that_are_huge_whole_or_nan():
    x, weight = np.array([[[[1, 3, 7, 15]]]], np.float32), np.ones((1, 1, 1, 1), np.float32)
    offset = bg.asarray([[[[0, 0, 0, 0]], [[1, 1e30, -np.inf, np.nan]]]])
    np.testing.assert_array_equal(bg.deform_conv2d(x, offset, weight), [[[[3, 0, 0, np.nan]]]])
    assert bg.grad(lambda offset: bg.deform_conv2d(x, offset, weight)[0, 0, 0, 0])(offset)[0, 1, 0, 0].item() == 7 - 3


IMAGE, FILTERS = small((1, 4, 5, 5)), small((6, 2, 3, 3))


@pytest.mark.parametrize(
    ("error", "words", "call"),
    [
        (ValueError, "needs 2 channels, but x has 4", lambda: bg.conv2d(IMAGE, FILTERS)),
        (ValueError, "groups must be a positive divisor", lambda: bg.conv2d(IMAGE, FILTERS, groups=4)),
        (ValueError, "groups must be a positive divisor", lambda: bg.conv2d(IMAGE, FILTERS, groups=0)),
        (ValueError, "stride must be at least 1", lambda: bg.conv2d(IMAGE, FILTERS, stride=(1, 0))),
        (ValueError, "dilation must be at least 1", lambda: bg.conv2d(IMAGE, FILTERS, dilation=0)),
        (ValueError, "padding must be at least 0", lambda: bg.conv2d(IMAGE, FILTERS, padding=-1)),
        (ValueError, "one for each of 2", lambda: bg.conv2d(IMAGE, FILTERS, stride=(1, 1, 1))),
        (ValueError, "'valid', 'same'", lambda: bg.conv2d(IMAGE, FILTERS, padding="full")),
        (ValueError, "needs a stride of 1", lambda: bg.conv2d(IMAGE, FILTERS, padding="same", stride=2)),
        (ValueError, "spans 7 does not fit", lambda: bg.conv2d(IMAGE, FILTERS, groups=2, dilation=3)),
        (ValueError, "bias must have shape", lambda: bg.conv2d(IMAGE, FILTERS, small((4,)), groups=2)),
        (ValueError, "weight must be 3-d", lambda: bg.conv1d(IMAGE[0], FILTERS)),
        (ValueError, "x must be", lambda: bg.conv2d(IMAGE[0, 0], FILTERS)),
        (ValueError, "at least 1, but weight", lambda: bg.conv2d(IMAGE, FILTERS[:, :, :0], groups=2)),
        (TypeError, "x must be a float", lambda: bg.conv2d(IMAGE.astype(int), FILTERS)),
        (TypeError, "stride must be an int", lambda: bg.conv2d(IMAGE, FILTERS, stride=1.5)),
        (ValueError, "needs 6 channels", lambda: bg.conv_transpose2d(IMAGE, FILTERS)),
        (ValueError, "output_padding must be below", lambda: bg.conv_transpose2d(IMAGE, FILTERS, output_padding=1)),
        (ValueError, "output length of -1", lambda: bg.conv_transpose2d(IMAGE, FILTERS[:4], padding=4)),
        (ValueError, "at least one sample", lambda: bg.causal_conv1d(IMAGE[:, :2, 0, :0], FILTERS[..., 0])),
        (ValueError, "state must have", lambda: bg.causal_conv1d(IMAGE[:, :2, 0], FILTERS[..., 0], state=IMAGE[0])),
        (ValueError, "channels of offset", lambda: bg.deform_conv2d(IMAGE, small((1, 9, 3, 3)), FILTERS)),
        (ValueError, "offset fields", lambda: bg.deform_conv2d(IMAGE, small((1, 54, 3, 3)), FILTERS)),
        (ValueError, "offset must have shape", lambda: bg.deform_conv2d(IMAGE, small((1, 18, 5, 5)), FILTERS)),
        (ValueError, "groups must divide", lambda: bg.nn.Conv2d(4, 6, 3, groups=4)),
        (ValueError, "padding_mode must be", lambda: bg.nn.Conv1d(4, 6, 3, padding_mode="mirror")),
    ],
)
def test_refusals(error, words, call):
    with pytest.raises(error, match=words):
        call()


@pytest.mark.parametrize(("mode", "theirs"), [("zeros", "constant"), ("reflect", "reflect"), ("circular", "wrap")])
def test_layer(mode, theirs, eager):
    layer = bg.nn.Conv2d(4, 6, (3, 2), stride=2, padding=(2, 1), groups=2, padding_mode=mode)
    weight, bias = (layer.state_dict()[key].numpy() for key in ("weight", "bias"))
    assert weight.shape == (6, 2, 3, 2)
    assert 0.5 < abs(weight).max() * 12**0.5 <= 1
    padded = np.pad(IMAGE, [(0, 0), (0, 0), (2, 2), (1, 1)], theirs)
    assert_matches(layer(IMAGE), references.conv(padded, weight, bias, stride=2, groups=2), "float32")


def test_a_layer_learns_a_filter():
    bg.nn.seed(0)
    layer, x, wanted = bg.nn.Conv1d(2, 1, 3, bias=False), small((8, 2, 20)), small((1, 2, 3))
    y = references.conv(x, wanted).astype(np.float32)
    optimiser = bg.optim.SGD(layer.parameters(), lr=0.5)

    @bg.jit
    def step():
        optimiser.step(bg.nn.value_and_grad(layer, lambda: bg.mse_loss(layer(x), y))()[1])

    for _ in range(60):
        step()
    np.testing.assert_allclose(layer.weight.value, wanted, atol=1e-4)
