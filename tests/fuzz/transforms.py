"""The steps of random programs that map an earlier line over a batch, update elements, or solve small systems."""

import numpy as np

import brograph as bg
from brograph.ir import dtypes
from fuzz.programs import NAMES, Known, longest, need, summed, union


def _agreeing(margin):
    """A check of `vmap` itself, whose faults would be the same compiled and eagerly."""

    def first(mapped, plain):
        is_real = mapped.dtype in dtypes.FLOATS
        np.testing.assert_allclose(*(each.astype(float) if is_real else each for each in (mapped, plain)), 0, margin)
        return mapped

    return bg.custom_op(first, lambda mapped, _: mapped)


NAMES["agreeing"] = _agreeing


def mapped(w):
    y = w.pick(lambda y: w.program.operands.get(y.text) and "agreeing" not in w.program.lines[y.text])
    chosen = w.shuffled(w.program.operands[y.text])[: w.one_of(1, 1, 2, 3)]
    axes = [w.below(len(x.shape) + 1) for x in chosen]
    # The further examples hold the same values in other places, so the same is known of their results.
    others = w.one_of("", "bg.flip({0})", "bg.flip({0}), {0}")
    batches = [f"bg.stack([{x}, {others.format(x)}], axis={axis})" for x, axis in zip(chosen, axes, strict=True)]
    function = f"lambda {', '.join(map(str, chosen))}: {w.program.lines[y.text]}"
    results = w.let(f"bg.vmap({function}, {axes})({', '.join(batches)})", y.known)
    if w.chance(0.4):
        w.let(f"agreeing({2 * results.known.error})({results}[0], {y})", results.known)


def updated(w):
    x = w.pick_any(rank=1)
    axis, count = w.axis(x), w.length()
    mask = w.leaf(x.shape[axis : axis + 1], "bool")
    entry = w.one_of(str(w.indices([count], x.shape[axis])), str(mask), "::-2", "1:", "-1")
    key = ":, " * axis + entry
    # A mask's count is not known, so the values are the same for all that it picks.
    shape = x.shape[axis + 1 :] if entry == str(mask) else w.let(f"{x}[{key}]", x.known).shape
    values = w.operand(shape[w.one_of(0, 0, 1, 5) :], x.dtype)
    method = w.one_of("set", "add", "max", "multiply")
    if method == "multiply":
        need(values.known.whole and not values.known.error and not x.known.error)
        values = w.let(f"bg.sign({values})", Known(1, True))
    known = summed(union(x, values), longest(count) + 1) if method == "add" else union(x, values)
    w.let(f"{x}.at[{key}].{method}({values})", known)


def solved(w):
    """Of matrices whose diagonal outweighs the rest, with their rows reversed if they may be."""
    rows = w.one_of(1, 2, 3, 5, 16, 17)
    x = w.leaf([*w.new_shape()[:2], rows, rows], w.one_of("float32", "float64"), (-1, 1))
    matrices = w.let(f"({x} + {x}.mT) / {4 * rows} + bg.eye({rows})", Known(2, False, 1e-6))
    form = w.one_of("inv({0}[..., ::-1, :])", "solve({0}, {0}[..., ::-1] * 2)", "cholesky({0})", "slogdet({0})[1]")
    w.let(f"bg.linalg.{form.format(matrices)}", Known(16, False, 1e-4))


TRANSFORMS = {mapped: 8, updated: 3, solved: 1}
