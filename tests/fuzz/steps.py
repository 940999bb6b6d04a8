"""The steps of random programs that move and combine elements. Each adds a few lines, or raises `Unsuitable`."""

import contextlib
import math

from brograph.ir import dtypes
from fuzz.elementwise import binary, margin
from fuzz.programs import (
    DTYPES,
    FLOATS,
    Known,
    Unsuitable,
    added,
    listed,
    longest,
    multiplied,
    need,
    summed,
    union,
)


def fresh(w):
    w.leaf(w.new_shape(), w.one_of(*FLOATS * 2, *DTYPES))


def generated(w):
    x = w.pick_any(rank=1)
    axis = w.axis(x)
    shape = [length if each == axis else 1 for each, length in enumerate(x.lengths())]
    made = w.one_of(
        f"bg.arange({shape[axis]}).reshape({listed(shape)})", f"bg.full({listed(x.lengths())}, {shape[axis]})"
    )
    y = w.let(made, Known(longest(x.shape[axis]), True))
    w.let(f"{x} + {y}.astype('{x.dtype}')", x.known._replace(bound=x.known.bound + y.known.bound))


def view(w, x=None):
    x = x or w.pick_any(rank=1)
    for _ in range(w.one_of(1, 1, 2, 3)):
        x = w.let(w.one_of(_permuted, _sliced, _sliced, _reshaped, _reshaped, _repeated, _loosened)(w, x), x.known)


def _permuted(w, x):
    return f"bg.permute_dims({x}, {listed(w.shuffled(range(len(x.shape))))})"


def _sliced(w, x):
    def part(length):
        if w.chance(0.4):
            return ":"
        half = f"{length} // 2"
        return w.one_of("1:", ":-1", "::-1", "::2", "1::2", "::-3", f":{half}", f"{half}:", "0", "-1", ":1", "2:5")

    need(x.shape)
    return f"{x}[{', '.join(map(part, x.lengths()))}]"


def _reshaped(w, x):
    shape, axis = x.lengths(), w.axis(x)
    if w.chance(0.5):
        shape[axis : axis + 2] = [" * ".join(shape[axis : axis + 2])]
    elif w.chance(0.3):
        shape = w.shuffled(shape)
    else:
        length = x.shape[axis]
        factor = w.one_of(1, *(each for each in range(2, 17) if length % each == 0))
        shape[axis : axis + 1] = w.shuffled([str(factor), f"{shape[axis]} // {factor}"])
    return f"{x}.reshape({listed(shape)})"


def _repeated(w, x):
    shape, axis = x.lengths(), w.below(len(x.shape) + 1)
    if w.chance(0.3):
        return f"bg.repeat({x}, {w.one_of(2, 3)}, axis={w.axis(x)})"
    shape.insert(axis, w.one_of(2, 3, 17, *w.pick().lengths()))
    return f"bg.broadcast_to(bg.expand_dims({x}, {axis}), {listed(shape)})"


def _loosened(w, x):
    """A slice that clamps, or one that is the whole axis if that is odd and else its first element, broadcast back."""
    need(x.shape)
    axis = w.axis(x)
    length, before = x.lengths()[axis], ":, " * axis
    clamped = f"{x}[{before}{w.one_of(':5', '-3:', '2:-1', '6:1:-2', f'{length} - 4:')}]"
    stretched = f"bg.broadcast_to({x}[{before}:bg.maximum({length} * ({length} % 2), 1)], {listed(x.lengths())})"
    return f"bg.loose_lengths()(lambda: {w.one_of(clamped, stretched)})()"


def with_length(x, axis, length):
    return (*x.shape[:axis], length, *x.shape[axis + 1 :])


def concatenated(w):
    x = w.pick_any(rank=1)
    axis, count = w.axis(x), w.one_of(1, 1, 2, 3, 5)
    pieces = [x, *(w.operand(with_length(x, axis, w.one_of(x.shape[axis], w.length())), x.dtype) for _ in range(count))]
    pieces = w.shuffled(pieces)
    w.let(f"bg.{w.one_of('concat', 'concat', 'stack')}({listed(pieces)}, axis={axis})", union(*pieces))


def _computed_indices(w, x, axis):
    y = w.pick(lambda y: y.dtype in dtypes.INTEGERS)
    return w.let(f"{y}.astype('int64') % {x.lengths()[axis]}", Known(longest(x.shape[axis]), True))


def gathered(w, x=None):
    x = x or w.pick_any(rank=1)
    axis = w.axis(x)
    if w.chance(0.3):
        indices = w.indices(with_length(x, axis, w.length()), x.shape[axis])
        w.let(f"bg.take_along_axis({x}, {indices}, axis={axis})", x.known)
        return
    shape = [w.length() for _ in range(w.one_of(0, 1, 1, 2))]
    indices = _computed_indices(w, x, axis) if w.chance(0.3) else w.indices(shape, x.shape[axis])
    w.let(f"bg.take({x}, {indices}, axis={axis})", x.known)


def scattered(w, x=None):
    x = x or w.pick_any(rank=1)
    axis, count = w.axis(x), w.length()
    indices, source = w.indices([count], x.shape[axis]), w.operand(with_length(x, axis, count), x.dtype)
    if w.chance(0.5):
        w.let(f"bg.index_copy({x}, {axis}, {indices}, {source})", union(x, source))
    else:
        w.let(f"bg.index_add({x}, {axis}, {indices}, {source})", summed(union(x, source), longest(count) + 1))


def slice_scattered(w, x=None):
    x = x or w.pick_any(rank=1)
    axis = w.axis(x)
    start, end, step = w.one_of((0, None, 2), (1, None, 1), (0, 1, 1), (1, -1, 3), (0, -1, 1), (0, None, 1))
    source = w.let(f"{x}[{':, ' * axis}{start}:{end}:{step}]", x.known)
    source = w.let(f"bg.flip({source})", x.known) if w.chance(0.3) else w.operand(source.shape, x.dtype)
    w.let(f"bg.slice_scatter({x}, {source}, axis={axis}, start={start}, end={end}, step={step})", union(x, source))


def reduced(w):
    x = w.pick_any(rank=1)
    axes = sorted({w.one_of(w.axis(x), len(x.shape) - 1) for _ in range(w.one_of(1, 1, 1, 2, 3))})
    name = w.one_of("sum", "sum", "sum", "max", "max", "min", "any", "argmax", "prod")
    known, axis = x.known, listed(axes)
    if name == "sum" and x.dtype in dtypes.FLOATS:
        known = summed(known, longest(*(x.shape[each] for each in axes)))
    elif name not in ("max", "min"):
        need(known.error == 0 and not (name == "prod" and x.dtype in dtypes.FLOATS))
        known, axis = Known(), axes[0] if name == "argmax" else axis
    y = w.let(f"bg.{name}({x}, axis={axis}, keepdims={w.chance(0.7)})", known)
    if w.chance(0.5):
        w.let(f"{x} - {y}", added(x.known, y.known))


def normalised(w):
    x = w.pick_float(rank=1)
    if w.chance(0.5):
        w.let(f"bg.softmax({x}, axis={w.axis(x)})", Known(1, False, 2 * x.known.error + 1e-5))
    elif w.chance(0.3):
        bound = 2 * x.known.bound + 12
        w.let(f"bg.log_softmax({x}, axis={w.axis(x)})", Known(bound, False, 2 * x.known.error + 1e-6 * bound))
    else:
        bound = math.sqrt(longest(x.shape[-1]) + 1)
        known = Known(bound, False, (x.known.error + 1e-6 * x.known.bound + 1e-6) * (2 + bound))
        w.let(f"bg.{w.one_of('layer_norm', 'rms_norm')}({x}, {listed(x.lengths()[-1:])}, eps=1.0)", known)


def ranked(w):
    x = w.pick_any(rank=1)
    need(x.known.error == 0)
    axis, which = w.axis(x), w.one_of(0, 1)
    count = w.one_of(0, 1, 2, 5, x.lengths()[axis])
    w.let(f"bg.topk({x}, {count}, axis={axis}, largest={w.chance(0.5)})[{which}]", Known() if which else x.known)


def product(w):
    x = w.pick_float(rank=1)
    depth, columns = x.shape[-1], w.one_of(x.shape[-1], w.length(), w.length())
    for _ in range(w.one_of(1, 1, 2, 3)):
        dtype = x.dtype if w.chance(0.8) else dtypes.as_dtype(w.one_of(*FLOATS))
        if w.chance(0.4):
            right = w.operand((columns, depth), dtype, tame=True)
            text = f"bg.linear({x}, {right})"
        else:
            right = w.operand((*x.shape[w.one_of(0, 1, 5) : -2], depth, columns), dtype, tame=True)
            text = f"{x} @ {right}"
        y = w.let(text, summed(multiplied(x.known, right.known), longest(depth)))
        with contextlib.suppress(Unsuitable):
            w.one_of(binary, binary, view, _gated, _heads_split)(w, y)


def _gated(w, x):
    half = f"{x}.shape[-1] // 2"
    first, second = w.one_of(("::2", "1::2"), (f":{half}", f"{half}:"))
    w.let(f"{x}[..., {first}] * {x}[..., {second}]", multiplied(x.known, x.known))


def _heads_split(w, x):
    need(len(x.shape) > 1)
    axes = w.shuffled(range(len(x.shape) - 1))
    w.let(f"bg.permute_dims({x}, {listed([*axes, len(axes)])})", x.known)


def attended(w):
    q = w.pick_float(rank=2)
    *batch, rows, depth = q.shape
    count = w.one_of(rows, w.length())
    need(longest(*batch, rows, count) <= 10**6)
    k = w.operand((*batch[w.one_of(0, 0, 1) :], count, depth), q.dtype, tame=True)
    v = w.operand((*batch, count, w.one_of(depth, w.length())), q.dtype, tame=True)
    scores = summed(multiplied(q.known, k.known), longest(depth))
    scale = 4 / scores.bound
    options, error = [f"scale={scale}"], scale * scores.error + 1e-5
    if w.chance(0.4):
        bias = w.operand((rows, count), dtypes.as_dtype(w.one_of("bool", q.dtype)))
        need(bias.known.bound < 100)
        options, error = [*options, f"attn_mask={bias}"], error + bias.known.error
    if w.chance(0.2):
        options.append(f"kv_len=bg.take({w.leaf([5], 'int32', (0, 20))}, {w.indices([], 5)})")
    options += [o for o in ("is_causal=True", "window_size=(3, 20)", "softcap=2.0", "sinks=1.0") if w.chance(0.2)]
    known = Known(v.known.bound + 1, False, v.known.error + 2 * error * v.known.bound)
    y = w.let(f"bg.scaled_dot_product_attention({q}, {k}, {v}, {', '.join(options)})", known)
    w.one_of(binary, _heads_split)(w, y)


def spoiled(w):
    """Sums of whole numbers among which are NaN and infinities, which come out the same in any order."""
    x = w.leaf(w.new_shape(1), w.float_dtype(), (-1, 1), is_spoiled=True)
    need(x.shape and max(map(longest, x.shape)) <= 1100)
    if w.chance(0.5):
        right = w.leaf((x.shape[-1], w.length()), x.dtype, (-1, 1), is_spoiled=w.chance(0.5))
        w.let(f"{x} @ {right}", Known())
    elif w.chance(0.3):
        name = w.one_of("softmax", "log_softmax")
        w.let(f"bg.{name}({x}, axis={w.axis(x)})", Known(relative_error=margin(x.dtype) + 1e-5))
    else:
        w.let(f"bg.{w.one_of('sum', 'prod', 'cumulative_sum', 'cumulative_prod')}({x}, axis={w.axis(x)})", Known())


def multiplied_along(w):
    """Of -1, 0 and 1, so that it neither grows nor rounds."""
    x = w.pick_float(rank=1)
    need(x.known.whole and not x.known.error)
    signs, axis = w.let(f"bg.sign({x})", Known(1, True)), w.axis(x)
    if w.chance(0.5):
        w.let(f"bg.grad(lambda x: bg.cumulative_prod(x, axis={axis}).sum())({signs})", Known())
    else:
        w.let(f"bg.cumulative_prod({signs}, axis={axis})", Known(1, True))


def scanned(w):
    xs = w.pick_float(rank=1)
    start = w.operand(xs.shape[1:], xs.dtype, tame=True)
    need(xs.dtype in dtypes.WIDE_FLOATS)
    body = w.one_of("(c + x, c)", "(x, c - x)", "(bg.flip(c) + x, x)", "(x - c, c + x)")
    known = summed(union(xs, start), longest(xs.shape[0]) + 2)
    w.let(f"bg.scan(lambda c, x: {body}, {start}, {xs}, reverse={w.chance(0.3)})[{w.below(2)}]", known)


def recurred(w):
    """Products in a loop, whose matrix is the same at every step."""
    x = w.pick_float(rank=2)
    depth = x.shape[-1]
    right = w.operand((depth, depth), x.dtype, tame=True)
    need(x.dtype in dtypes.WIDE_FLOATS)
    matrix = w.one_of(f"{right}", f"{right}.mT", f"{right}[::-1]")
    known = summed(multiplied(x.known, right.known), longest(depth))
    w.let(f"bg.scan(lambda c, _: (-c, c @ {matrix}), {x}, length={w.one_of(1, 2, 3)})[1][-1]", known)


def branched(w):
    x, flag = w.pick_any(), w.leaf((), "bool")
    y = w.operand(x.shape, x.dtype)
    branches = [w.one_of("x", f"{y}", "bg.flip(x)", f"x + {y}") for _ in range(2)]
    w.let(f"bg.cond({flag}, lambda x: {branches[0]}, lambda x: {branches[1]}, {x})", added(x.known, y.known))


def looped(w):
    x, count = w.pick_any(), w.leaf((), "int32", (0, 3))
    y = w.operand(x.shape, x.dtype)
    need(not x.known.error and not y.known.error)
    carries = w.one_of("c[2], c[1]", "bg.flip(c[1]), c[2]", "c[1] + c[2], c[2]", f"c[2], c[1] + {y}")
    loop = f"bg.while_loop(lambda c: c[0] > 0, lambda c: (c[0] - 1, {carries}), ({count}, {x}, {y}))"
    w.let(f"{loop}[{w.one_of(1, 2)}]", Known(4 * union(x, y).bound, union(x, y).whole))


def measured(w):
    """Goes by way of lengths that depend on data, and ends with the shape that it began with."""
    x = w.pick_any(rank=1)
    mask, count, flag = w.leaf(x.shape[:1], "bool"), w.leaf((), "int32", (0, 3)), w.leaf((), "bool")
    step = f"lambda c: (c[0] - 1, bg.concat([{x}[{mask}], c[1]]))"
    longer = w.one_of(
        f"bg.concat([{x}[{mask}], {x}[~{mask}]])",
        f"bg.concat([{x}[{count}:], {x}[:{count}]])",
        f"bg.cond({flag}, lambda: bg.concat([{x}[1:], {x}]), lambda: bg.flip({x}))",
        f"bg.while_loop(lambda c: c[0] > 0, {step}, ({count}, {x}))[1]",
    )
    w.let(f"{longer}[:{x.lengths()[0]}]", x.known)


def custom(w):
    x, y = w.pick_any(), w.pick_any()
    w.let(w.one_of(f"flipped({x})", f"swapped({x}, {y})[1]"), x.known)


def state_changed(w, x=None):
    if not w.states:
        w.leaf([length if isinstance(length, int) else 17 for length in w.new_shape(1)], w.float_dtype(), role="state")
    w.one_of(binary, binary, scattered, slice_scattered, _shifted, _shifted)(w, x or w.one_of(*w.states.values()))


def _shifted(w, x):
    w.let(w.one_of(f"bg.concat([{x}[:1], {x}[:-1]])", f"{x}[::-1]", f"{x}.mT", f"{x}"), x.known)
    if w.chance(0.5):
        binary(w, w.values[-1])


STEPS = {
    **{view: 12, reduced: 9, concatenated: 4, gathered: 4, scattered: 3, slice_scattered: 2, fresh: 1, generated: 2},
    **{normalised: 3, ranked: 2, product: 5, attended: 2, spoiled: 3, multiplied_along: 1},
    **{scanned: 2, recurred: 2, branched: 1, looped: 1, measured: 2, custom: 1, state_changed: 4},
}
