"""The steps that random programs are made of. Each adds a few lines, or raises `Unsuitable`."""

import contextlib
import math

from random_gradients import differentiate
from random_layers import LAYERS
from random_programs import (
    DTYPES,
    FLOATS,
    SYMBOLS,
    Known,
    Unsuitable,
    Writer,
    listed,
    longest,
    multiplied,
    need,
    summed,
    union,
)

from brograph.ir import dtypes
from brograph.ir.requirements import collecting


def fresh(w):
    w.leaf([w.length() for _ in range(w.one_of(0, 1, 1, 2, 2, 2, 3, 3, 4))], w.one_of(*FLOATS * 2, *DTYPES))


def generated(w):
    x = w.pick()
    axis = w.axis(x)
    shape = [length if each == axis else 1 for each, length in enumerate(x.lengths())]
    made = w.one_of(
        f"bg.arange({shape[axis]}).reshape({listed(shape)})", f"bg.full({listed(x.lengths())}, {shape[axis]})"
    )
    y = w.let(made, Known(longest(x.shape[axis]), True))
    w.let(f"{x} + {y}.astype('{x.dtype}')", x.known._replace(bound=x.known.bound + y.known.bound))


def unary(w):
    x = w.pick()
    if w.chance(0.5):
        w.let(w.one_of("-{}", "abs({})", "bg.relu({})", "bg.tril({})", "bg.clip({}, -1, 2)").format(x), x.known)
    else:
        need(x.known.error == 0)
        name = w.one_of("floor", "round", "isnan", "logical_not", "bitwise_invert")
        w.let(f"bg.{name}({x})", Known(x.known.bound + 1, True))


def smooth(w):
    x = w.pick_float()
    name = w.one_of("tanh", "sigmoid", "sin", "erf", "gelu", "silu", "softplus", "swiglu", "geglu")
    bound = x.known.bound + 1 if name in ("gelu", "silu", "softplus") else 1
    known = Known(bound, False, 1.2 * x.known.error + 1e-6 * bound)
    w.let(f"bg.{name}({x})", multiplied(known._replace(bound=x.known.bound), x.known) if "glu" in name else known)


def cast(w):
    x, dtype = w.pick(), dtypes.as_dtype(w.one_of(*FLOATS, *DTYPES))
    if x.dtype in dtypes.FLOATS and dtype in dtypes.INTEGERS:
        # What a float outside the integer's range turns into is not specified.
        need(x.known.bound < 127 and dtype in dtypes.SIGNED)
    w.let(f"{x}.astype('{dtype}')", x.known)


def partner(w, x):
    """Something that broadcasts with `x`."""
    if w.chance(0.5):
        return w.pick(lambda y: all(a == b or 1 in (a, b) for a, b in zip(x.shape[::-1], y.shape[::-1], strict=False)))
    return w.leaf([1 if w.chance(0.3) else length for length in x.shape[w.one_of(0, 0, 1, 2) :]], x.dtype)


def binary(w, x=None):
    x = x or w.pick()
    if w.chance(0.25):
        y = w.one_of(0, 1, 2, -1, -2, 3, 0.5, -0.0, True)
        other = Known(abs(y), y == int(y))
    else:
        y = partner(w, x)
        other = y.known
    first, second = (x, y) if w.chance(0.6) else (y, x)
    known = Known(x.known.bound + other.bound, x.known.whole and other.whole, x.known.error + other.error)
    if w.chance(0.5):
        form = w.one_of("{} + {}", "{} + {}", "{} - {}", "bg.maximum({}, {})", "bg.minimum({}, {})")
    elif w.chance(0.5):
        form, known = "{} * {}", multiplied(x.known, other)
    elif w.chance(0.3):
        condition = w.leaf(x.shape[w.one_of(0, 1) :], "bool")
        form = f"bg.where({condition}, {{}}, {{}})"
    else:
        need(known.error == 0)
        forms = ["{} < {}", "{} == {}", "{} / (abs({}) + 1)"]
        if not dtypes.FLOATS & {x.dtype, getattr(y, "dtype", x.dtype)} and not isinstance(y, float):
            forms += ["{} // {}", "{} % {}", "{} & {}", "{} ^ {}"]
        form, known = w.one_of(*forms), Known()
    w.let(form.format(first, second), known)


def view(w, x=None):
    x = x or w.pick()
    for _ in range(w.one_of(1, 1, 2, 3)):
        x = w.let(w.one_of(_permuted, _sliced, _sliced, _reshaped, _reshaped, _repeated)(w, x), x.known)


def _permuted(w, x):
    return f"bg.permute_dims({x}, {listed(w.random.sample(range(len(x.shape)), len(x.shape)))})"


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
        w.random.shuffle(shape)
    else:
        length = x.shape[axis]
        factor = w.one_of(1, *(each for each in range(2, 17) if length % each == 0))
        shape[axis : axis + 1] = w.random.sample([str(factor), f"{shape[axis]} // {factor}"], 2)
    return f"{x}.reshape({listed(shape)})"


def _repeated(w, x):
    shape, axis = x.lengths(), w.random.randint(0, len(x.shape))
    if w.chance(0.3):
        return f"bg.repeat({x}, {w.one_of(2, 3)}, axis={w.axis(x)})"
    shape.insert(axis, w.one_of(2, 3, 17, *w.pick().lengths()))
    return f"bg.broadcast_to(bg.expand_dims({x}, {axis}), {listed(shape)})"


def with_length(x, axis, length):
    return (*x.shape[:axis], length, *x.shape[axis + 1 :])


def concatenated(w):
    x = w.pick()
    axis, count = w.axis(x), w.one_of(1, 1, 2, 3, 5)
    pieces = [x, *(w.operand(with_length(x, axis, w.one_of(x.shape[axis], w.length())), x.dtype) for _ in range(count))]
    w.random.shuffle(pieces)
    w.let(f"bg.{w.one_of('concat', 'concat', 'stack')}({listed(pieces)}, axis={axis})", union(*pieces))


def _computed_indices(w, x, axis):
    y = w.pick(lambda y: y.dtype in dtypes.INTEGERS)
    return w.let(f"{y}.astype('int64') % {x.lengths()[axis]}", Known(longest(x.shape[axis]), True))


def gathered(w):
    x = w.pick()
    axis = w.axis(x)
    if w.chance(0.3):
        indices = w.indices(with_length(x, axis, w.length()), x.shape[axis])
        w.let(f"bg.take_along_axis({x}, {indices}, axis={axis})", x.known)
        return
    shape = [w.length() for _ in range(w.one_of(0, 1, 1, 2))]
    indices = _computed_indices(w, x, axis) if w.chance(0.3) else w.indices(shape, x.shape[axis])
    w.let(f"bg.take({x}, {indices}, axis={axis})", x.known)


def scattered(w, x=None):
    x = x or w.pick()
    axis, count = w.axis(x), w.length()
    indices, source = w.indices([count], x.shape[axis]), w.operand(with_length(x, axis, count), x.dtype)
    if w.chance(0.5):
        w.let(f"bg.index_copy({x}, {axis}, {indices}, {source})", union(x, source))
    else:
        w.let(f"bg.index_add({x}, {axis}, {indices}, {source})", summed(union(x, source), longest(count) + 1))


def slice_scattered(w, x=None):
    x = x or w.pick()
    axis = w.axis(x)
    start, end, step = w.one_of((0, None, 2), (1, None, 1), (0, 1, 1), (1, -1, 3), (0, -1, 1), (0, None, 1))
    source = w.let(f"{x}[{':, ' * axis}{start}:{end}:{step}]", x.known)
    source = w.let(f"bg.flip({source})", x.known) if w.chance(0.3) else w.operand(source.shape, x.dtype)
    w.let(f"bg.slice_scatter({x}, {source}, axis={axis}, start={start}, end={end}, step={step})", union(x, source))


def reduced(w):
    x = w.pick()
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
        w.let(f"{x} - {y}", Known(x.known.bound + y.known.bound, union(x, y).whole, x.known.error + y.known.error))


def normalised(w):
    x = w.pick_float(rank=1)
    if w.chance(0.5):
        w.let(f"bg.softmax({x}, axis={w.axis(x)})", Known(1, False, 2 * x.known.error + 1e-5))
    else:
        bound = math.sqrt(longest(x.shape[-1]) + 1)
        known = Known(bound, False, (x.known.error + 1e-6 * x.known.bound + 1e-6) * (2 + bound))
        w.let(f"bg.{w.one_of('layer_norm', 'rms_norm')}({x}, {listed(x.lengths()[-1:])}, eps=1.0)", known)


def ranked(w):
    x = w.pick(lambda x: x.known.error == 0)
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
    axes = w.random.sample(range(len(x.shape) - 1), len(x.shape) - 1)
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
    options += [each for each in ("is_causal=True", "window_size=(3, 20)", "softcap=2.0") if w.chance(0.2)]
    known = Known(v.known.bound + 1, False, v.known.error + 2 * error * v.known.bound)
    y = w.let(f"bg.scaled_dot_product_attention({q}, {k}, {v}, {', '.join(options)})", known)
    w.one_of(binary, _heads_split)(w, y)


def custom(w):
    x, y = w.pick(), w.pick()
    w.let(w.one_of(f"flipped({x})", f"swapped({x}, {y})[1]"), x.known)


def state_changed(w, x=None):
    need(w.states)
    w.one_of(binary, binary, scattered, slice_scattered, _shifted, _shifted)(w, x or w.one_of(*w.states.values()))


def _shifted(w, x):
    w.let(w.one_of(f"bg.concat([{x}[:1], {x}[:-1]])", f"{x}[::-1]", f"{x}.mT", f"{x}"), x.known)
    if w.chance(0.5):
        binary(w, w.values[-1])


STEPS = {
    **{fresh: 1, generated: 1, unary: 2, smooth: 2, cast: 2, binary: 7, view: 6, concatenated: 2, gathered: 2},
    **{scattered: 1, slice_scattered: 1, reduced: 4, normalised: 1, ranked: 1, product: 3, attended: 2},
    **{custom: 0.5, state_changed: 3},
}


def random_program(seed):
    w = Writer(seed)
    if w.is_symbolic:
        # Whatever else is drawn, this input gives both lengths their values.
        w.leaf(SYMBOLS, w.one_of(*FLOATS))
        del w.values[: w.chance(0.7)]
    count = w.one_of(3, 6, 10, 16, 24)
    # Leaving some steps out makes the others meet more often.
    steps = STEPS | LAYERS if seed % 5 < 2 else STEPS
    weights = [weight * w.one_of(0.05, 1, 1, 3) for weight in steps.values()]
    with collecting():
        while len(w.program.lines) < count:
            with contextlib.suppress(Unsuitable):
                (w.random.choices(list(steps), weights)[0] if w.values else fresh)(w)
    read = {value for values in w.program.operands.values() for value in values}
    ends = [value for value in w.values if value not in read and value.text in w.program.lines]
    w.program.outputs = ends[-4:] + [w.one_of(*w.values) for _ in range(w.one_of(0, 0, 1, 2))]
    for name, old in list(w.states.items()):
        with contextlib.suppress(Unsuitable), collecting():
            need(w.chance(0.85))
            if w.chance(0.6):
                state_changed(w, old)
            w.program.assigned[name] = w.pick(lambda x, old=old: (x.shape, x.dtype) == (old.shape, old.dtype))
    if w.chance(0.5 if seed % 5 < 2 else 0.2):
        with contextlib.suppress(Unsuitable), collecting():
            differentiate(w)
    return w.program.pruned()
