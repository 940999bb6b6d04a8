"""The steps of random programs that are layers of networks: convolution, pooling, deep products and attention."""

import math

from brograph.ir import dtypes
from brograph.ir.quantized.encoders import FORMATS
from fuzz.programs import Known, listed, longest, multiplied, need, summed

CHANNELS = (1, 2, 3, 4, 6, 8, 16, 19, 24, 32, 40, 72)
SIDES = (1, 2, 3, 4, 5, 7, 8, 9, 14, 17, 23)
DEPTHS = (1, 7, 64, 96, 130, 512, 513, 530, 1040, 1100)


def _sized(w, *choices):
    length = w.length()
    return w.one_of(*choices) if isinstance(length, int) and length else length


def _limited(w, x):
    """Keeps the values of a deep network small enough for their sums to be exact."""
    return w.let(f"bg.clip({x}, -5, 7)", x.known._replace(bound=7)) if x.known.bound > 200 else x


def _image(w, ranks=(4,)):
    def suits(x):
        is_image = len(x.shape) in ranks and isinstance(x.shape[1], int) and 0 < x.shape[1] <= 130
        return is_image and x.dtype in dtypes.FLOATS and x.known.bound < math.inf

    if w.chance(0.85) and any(map(suits, w.values)):
        return _limited(w, w.pick(suits))
    batch, sides = _sized(w, 1, 1, 2, 3), [_sized(w, *SIDES) for _ in range(w.one_of(*ranks) - 2)]
    if w.chance(0.75):
        return w.leaf((batch, w.one_of(*CHANNELS), *sides), w.float_dtype(), (-3, 3))
    x = w.leaf((batch, *sides, w.one_of(*CHANNELS)), w.float_dtype(), (-3, 3))
    return w.let(f"bg.moveaxis({x}, -1, 1)", x.known)


def convolved(w):
    x = _image(w, (4, 4, 4, 4, 4, 3, 5))
    given, rank, is_transposed = x.shape[1], len(x.shape) - 2, w.chance(0.2)

    def each(*choices):
        return [w.one_of(*choices)] * rank if w.chance(0.6) else [w.one_of(*choices) for _ in range(rank)]

    if w.chance(0.3):
        groups, sizes, strides, dilations = 1, [3] * rank, [1] * rank, [1] * rank
    else:
        groups = w.one_of(1, given, given, w.one_of(*(count for count in range(1, given + 1) if given % count == 0)))
        sizes, strides, dilations = each(1, 1, 2, 3, 3, 4, 5, 7), each(1, 1, 1, 2, 2, 3), each(1, 1, 1, 1, 2, 3)
    made = w.one_of(given, w.one_of(*CHANNELS) if groups == 1 else groups * w.one_of(1, 2, 3, 8, 17))
    pads = [w.one_of(0, 1, *[size // 2 * dilation] * 4) for size, dilation in zip(sizes, dilations, strict=True)]
    channels = (given, made // groups) if is_transposed else (made, given // groups)
    filters = w.operand((*channels, *sizes), x.dtype, tame=True)
    bias = w.operand((made,), x.dtype, tame=True) if w.chance(0.5) else None
    known = summed(multiplied(x.known, filters.known), given // groups * math.prod(sizes))
    if bias:
        known = Known(known.bound + bias.known.bound, known.whole and bias.known.whole, known.error + bias.known.error)
        known = summed(known, 1)
    if sizes[-1] > 1 and (strides[-1] == 1 or is_transposed):
        # Winograd's form, which the phases of a strided transpose also take, is not exact even for whole numbers.
        known = Known(known.bound, False, known.error + 2e-6 * known.bound)
    options = f"stride={strides}, padding={pads}, dilation={dilations}, groups={groups}"
    if is_transposed:
        need(rank < 3)
        options += f", output_padding={[w.below(stride) for stride in strides]}"
    w.let(f"bg.conv{'_transpose' * is_transposed}{rank}d({x}, {filters}, {bias}, {options})", known)


def widely_convolved(w):
    """With enough channels and fixed filters, for Winograd's form."""
    x = _image(w)
    if x.shape[1] < 32 or x.dtype != dtypes.float32:
        sides = [_sized(w, 3, 7, 8, 9, 14, 17) for _ in range(2)]
        x = w.leaf((_sized(w, 1, 2, 3), w.one_of(40, 64, 70, 270), *sides), "float32", (-3, 3))
    filters = w.leaf((w.one_of(x.shape[1], 33, 48, 72), x.shape[1], 3, 3), "float32", (-1, 1), "weight")
    known = summed(multiplied(x.known, filters.known)._replace(whole=False), 9 * x.shape[1])
    w.let(f"bg.conv2d({x}, {filters}, padding={w.one_of(0, 1, 1, 1, (2, 0))})", known)


def pooled(w):
    x = _image(w)
    sizes = [w.one_of(1, 2, 2, 3, 3, 5) for _ in range(2)]
    options = f"{sizes}, stride={w.one_of(None, 1, 2, (3, 1))}, padding={[w.one_of(0, size // 2) for size in sizes]}"
    options += f", ceil_mode={w.chance(0.3)}"
    mean = Known(x.known.bound, False, x.known.error + 1e-5 * x.known.bound)
    if w.chance(0.5):
        w.let(f"bg.max_pool2d({x}, {options})", x.known)
    elif w.chance(0.6):
        w.let(f"bg.avg_pool2d({x}, {options}, count_include_pad={w.chance(0.5)})", mean)
    else:
        w.let(f"bg.adaptive_avg_pool2d({x}, {w.one_of(1, 2, (3, 5))})", mean)


def padded(w):
    x = _image(w, (3, 4)) if w.chance(0.7) else w.pick_any(rank=1)
    pads = [w.one_of(0, 1, 1, 2, 3) for _ in range(2 * w.one_of(1, 2, 2, 3))]
    options = w.one_of("", "", "value=1", "mode='reflect'", "mode='replicate'", "mode='circular'")
    w.let(f"bg.pad({x}, {pads}, {options})", x.known._replace(bound=max(x.known.bound, 1)))


def resized(w):
    x = _image(w)
    size = w.one_of("scale_factor=2", "scale_factor=2", "scale_factor=(0.5, 1.5)", f"size={w.one_of(*SIDES)}")
    if w.chance(0.2):
        w.let(f"bg.pixel_shuffle({x}, 2)", x.known)
    elif w.chance(0.5):
        w.let(f"bg.interpolate({x}, {size})", x.known)
    else:
        known = Known(2 * x.known.bound, False, 2 * x.known.error + 1e-4 * x.known.bound)
        w.let(
            f"bg.interpolate({x}, {size}, mode='{w.one_of('bilinear', 'bicubic')}', align_corners={w.chance(0.5)})",
            known,
        )


def running(w):
    x = w.pick_any(rank=1)
    axis = w.axis(x)
    if w.chance(0.5):
        known = summed(x.known, longest(x.shape[axis]))
        w.let(f"bg.cumulative_sum({x}, axis={axis}, include_initial={w.chance(0.3)})", known)
    else:
        name = w.one_of("sort", "argsort")
        need(x.known.error == 0)
        w.let(f"bg.{name}({x}, axis={axis}, descending={w.chance(0.5)})", x.known if name == "sort" else Known())


def _matrices(w, batch, rows, columns, dtype):
    """Perhaps transposed, a part of larger ones, or with the last batch axis between the rows and the columns."""
    shape, index = [*batch, rows, columns], [":"] * (len(batch) + 2)
    for axis in (-2, -1):
        if isinstance(shape[axis], int) and w.chance(0.25):
            length = shape[axis]
            shape[axis], index[axis] = w.one_of((length + 3, "2:-1"), (2 * length, "::2"), (length, "::-1"))
    axes = list(range(len(shape)))
    if w.chance(0.6):
        axes[-3:] = w.shuffled(axes[-3:])
    x = w.operand([shape[axes.index(axis)] for axis in range(len(shape))], dtype, tame=True)
    return w.let(f"bg.permute_dims({x}, {axes})[{', '.join(index)}]", x.known)


def deep_product(w):
    batch, dtype = [_sized(w, 1, 2, 3) for _ in range(w.one_of(0, 0, 1, 2))], w.float_dtype()
    rows, depth = _sized(w, 1, 2, 5, 13, 70, 129, 270, 530), _sized(w, *DEPTHS)
    left = _matrices(w, batch, rows, depth, dtype)
    if batch and w.chance(0.4):
        batch, shape = batch[:-1], left.lengths()
        shape[-3:-1] = [" * ".join(shape[-3:-1])]
        left = w.let(f"{left}.reshape({listed(shape)})", left.known)
    columns = _sized(w, 1, 3, 16, 33, 70, 130, 330)
    for _ in range(w.one_of(1, 1, 2, 3)):
        right = _matrices(w, batch[w.one_of(0, 2) :], depth, w.one_of(columns, columns, 20), dtype)
        y = w.let(f"{left} @ {right}", summed(multiplied(left.known, right.known), longest(depth)))
        if w.chance(0.4):
            w.let(f"bg.permute_dims({y}, {w.shuffled(range(len(y.shape)))})", y.known)


def product_in_shorts(w):
    batch, rows = [_sized(w, 1, 2, 3) for _ in range(w.one_of(0, 0, 1))], _sized(w, 1, 2, 5, 13, 70, 129, 270)
    depth, columns, width = _sized(w, *DEPTHS), _sized(w, 1, 3, 16, 33, 70, 330), w.one_of(16, 16, 32, 48, 64)
    left = _matrices(w, batch, rows, depth, dtypes.float32)
    for _ in range(w.one_of(1, 1, 2)):
        right = _matrices(w, batch, depth, columns, dtypes.float32)
        known = summed(multiplied(left.known, right.known), longest(depth))
        # The reference rounds alike, unless a sum of squares that is not exact comes out otherwise.
        is_same = left.known.whole and right.known.whole and max(left.known.bound, right.known.bound) < 180
        error = known.error + known.bound * (1e-6 if is_same else 2e-3)
        w.let(f"in_shorts({left}, {right}, {width})", Known(known.bound * 1.01, False, error))


def quantized_product(w):
    format = w.one_of(*FORMATS)
    depth = 256 * w.one_of(1, 2, 3) if format.endswith("_k") else 32 * w.one_of(1, 2, 3, 4, 17)
    depth += w.one_of(0, 5) if format in ("int8", "fp8_e4m3") else 0
    x = _matrices(w, [2] * w.one_of(0, 0, 1), _sized(w, 1, 1, 2, 3, 5, 13, 70, 140), depth, w.float_dtype())
    rounds, columns = w.chance(0.5), w.one_of(1, 7, 16, 33, 64, 130)
    need(not (rounds and x.known.error))
    if rounds and x.dtype == dtypes.float32 and w.chance(0.3):
        # The compiler rounds before it scales, so a value between two codes may get the other.
        bound = min(x.known.bound, math.sqrt(depth))
        x = w.let(f"bg.rms_norm({x}, {depth}, eps=1.0)", Known(bound, False, bound / 63))
    for _ in range(w.one_of(1, 1, 2, 3)):
        columns = w.one_of(columns, columns, 48)
        matrix = f"quantized('{format}', {columns}, {depth}, {w.below(3)})"
        known = summed(multiplied(x.known, Known(1.5)), depth)
        w.let(f"{'rounding_linear' if rounds else 'bg.linear'}({x}, {matrix})", known)
    if w.chance(0.2):
        w.let(f"bg.embedding({w.leaf([w.length()], 'int32', (0, columns - 1))}, {matrix})", Known(1.5, False, 1e-6))


def indexed_product(w):
    count, rows, depth = w.one_of(1, 3, 8), _sized(w, 1, 2, 4, 13, 140), w.one_of(32, 96, 256)
    x = _matrices(w, [], rows, depth, dtypes.float32)
    indices = w.leaf((rows,), "int32", (0, w.one_of(0, count - 1, count - 1)))
    rounds, columns = w.chance(0.5) and not x.known.error, w.one_of(64, 64, 128, 19)
    for _ in range(w.one_of(1, 2)):
        format = w.one_of("q8_0", "q4_0", "q5_1", "q6_k" if depth == 256 else "iq4_nl")
        stack = f"quantized('{format}', {columns}, {depth}, {w.below(3)}, {count})"
        if w.chance(0.3):
            stack = w.leaf(
                (count, columns, depth), w.one_of("float32", "float16"), (-1, 1), w.one_of("weight", "input")
            )
        known = summed(multiplied(x.known, Known(1.5)), depth)
        w.let(f"{'rounding_linear' if rounds else 'bg.indexed_linear'}({x}, {stack}, {indices})", known)


def paged_heads(w):
    batch, rows, depth = _sized(w, 1, 3), _sized(w, 1, 2, 5, 70), w.one_of(8, 19, 64)
    pages, length, shared = w.one_of(1, 5), w.one_of(1, 7, 64, 270), w.one_of(1, 2, 4)
    q = _matrices(w, [batch, 4], rows, depth, dtypes.float32)
    k, v = (_matrices(w, [pages, shared], length, depth, dtypes.float32) for _ in range(2))
    table = w.leaf((batch, w.one_of(1, 3)), "int32", (0, pages - 1))
    scores = summed(multiplied(q.known, k.known), depth)
    scale = 12 / scores.bound
    known = Known(v.known.bound + 1, False, v.known.error + 2 * (scale * scores.error + 1e-5) * v.known.bound)
    options = ", ".join(each for each in ["is_causal=True", "window_size=(70, 3)", "kv_len=100"] if w.chance(0.4))
    options = f"scale={scale}, enable_gqa=True, page_table={table}, {options}"
    w.let(f"bg.scaled_dot_product_attention({q}, {k}, {v}, {options})", known)


def dequantized_product(w):
    """With a weight that is written as `(codes - zero) * scale`, and perhaps a left side that is too."""

    def dequantized(rows, role):
        dtype = w.one_of("int8", "uint8")
        codes = w.leaf((rows, depth), dtype, (-128, 127) if dtype == "int8" else (0, 255), role)
        scale = w.one_of("2", w.leaf((rows, 1), "float32", (1, 2), role))
        return w.let(f"({codes}.astype('float32') - {w.one_of(0, 3, 127)}) * {scale}", Known(510, True))

    depth, rows = w.one_of(32, 5, 64, 96, 130), _sized(w, 1, 2, 5, 13, 70)
    weight = dequantized(w.one_of(1, 7, 16, 33, 70), "weight")
    x = dequantized(rows, "input") if w.chance(0.6) else w.operand((rows, depth), dtypes.float32, tame=True)
    bound = x.known.bound * 510 * depth
    w.let(f"bg.linear({x}, {weight}) / 512", Known(bound / 512, False, (x.known.error * depth + bound * 1e-9) * 1.01))


def dequantized_convolution(w):
    """Of codes with zero points, whose sums are exact. They may be rounded to codes again."""

    def centred(shape, role):
        dtype, lowest, zero = w.one_of(("int8", -128, 0), ("int8", -128, -5), ("uint8", 0, 0), ("uint8", 0, 131))
        largest = w.one_of(255, 255, 200)
        codes = w.leaf(shape, dtype, (lowest + 255 - largest, lowest + largest), role)
        return f"({codes}.astype('float32') - {zero})"

    rank, groups = w.one_of(1, 2, 2), w.one_of(1, 1, 1, 2, 8, 19)
    width, made = w.one_of(1, 1, 3, 4, 8, 24), w.one_of(1, 1, 4, 9, 40)
    sizes, stride, dilation = [w.one_of(1, 2, 3) for _ in range(rank)], w.one_of(1, 1, 2), w.one_of(1, 1, 2)
    x = centred((_sized(w, 1, 2), groups * width, *(w.one_of(*SIDES[4:]) for _ in sizes)), "input")
    weight = centred((groups * made, width, *sizes), "weight")
    options = f"stride={stride}, padding={w.one_of(0, 1, 2)}, dilation={dilation}, groups={groups}"
    y = w.let(f"bg.conv{rank}d({x}, {weight}, {options})", Known(255**2 * width * math.prod(sizes), True))
    if w.chance(0.6):
        dtype, lowest = w.one_of(("int8", -128), ("uint8", 0))
        steps = f"bg.round({y} / 512) + {w.one_of(0, 3, 100)}"
        w.let(f"bg.clip({steps}, {lowest}, {lowest + 255}).astype('{dtype}')", Known(255, True))


def heads(w):
    """Attention at a model's sizes, whole or in the pieces that exporters write."""
    batch, dtype = [_sized(w, 1, 2, 3) for _ in range(w.one_of(0, 1, 2, 2))], w.float_dtype()
    rows, depth = _sized(w, 1, 1, 2, 4, 5, 30, 66, 130, 260), w.one_of(1, 8, 19, 32, 64, 80)
    count, columns = w.one_of(rows, _sized(w, 1, 7, 70, 257, 530)), w.one_of(depth, depth, 5, 64, 128)
    need(longest(*batch, rows, count) <= 150_000)
    is_whole = w.chance(0.5)
    stored = dtypes.float16 if dtype == dtypes.float32 and w.chance(0.15) else dtype
    shared = [*batch[:-1], 1] if batch and w.chance(0.3) else batch
    q = _matrices(w, batch, rows, depth, dtype)
    k, v = (_matrices(w, shared, count, length, stored) for length in (depth, columns))
    scores = summed(multiplied(q.known, k.known), depth)
    scale = 12 / scores.bound
    error = scale * scores.error + 1e-5
    known = Known(v.known.bound + 1, False, v.known.error + 2 * error * v.known.bound)
    mask = w.leaf(w.one_of((rows, count), (count,), (*batch, 1, count)), "bool")
    if is_whole:
        choices = ["is_causal=True", "window_size=(70, 3)", f"attn_mask={mask}", f"kv_len={w.one_of(0, 1, 60, 300)}"]
        options = ", ".join(each for each in [*choices, "enable_gqa=True"] if w.chance(0.3))
        w.let(f"bg.scaled_dot_product_attention({q}, {k}, {v}, scale={scale}, {options})", known)
        return
    need(dtype in dtypes.WIDE_FLOATS)
    text = w.one_of(f"{q} @ {k}.mT * {scale}", f"({q} * {scale}) @ {k}.mT", f"{q} @ ({k} / {1 / scale}).mT")
    for _ in range(w.one_of(0, 1, 1, 2)):
        bias, fill = w.leaf((rows, count), dtype, (-2, 2)), w.one_of("-float('inf')", "-1e35", "-3e38", "-1e4")
        forms = [f"({text}) + {bias}", f"{bias} + ({text})", f"({text}) * 0.5"]
        text = w.one_of(*forms, f"bg.where({mask}, {text}, {fill})", f"bg.where({mask}, {fill}, {text})")
    w.let(f"bg.softmax({text}, axis=-1) @ {v}", known)


LAYERS = {
    padded: 4,
    running: 4,
    pooled: 4,
    resized: 3,
    convolved: 12,
    widely_convolved: 3,
    deep_product: 5,
    product_in_shorts: 1,
    quantized_product: 4,
    indexed_product: 4,
    paged_heads: 2,
    dequantized_product: 3,
    dequantized_convolution: 4,
    heads: 5,
}
