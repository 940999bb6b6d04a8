"""The step of random programs that holds complex numbers. No other reads them, since most ops are only for reals."""

import contextlib

from brograph.ir import dtypes
from brograph.ir.primitives.complex_functions import NAMES
from fuzz.programs import Known, Unsuitable, added, longest, multiplied, need, summed
from fuzz.steps import gathered, view


def _leaf(w, shape):
    is_static = all(isinstance(length, int) for length in shape)
    return w.leaf(shape, "complex64", (-3, 3), "weight" if is_static and w.chance(0.3) else "input")


def _arithmetic(w, z):
    other = _leaf(w, z.shape[w.below(2) :]) if w.chance(0.6) else w.operand(z.shape, dtypes.float32, tame=True)
    form = w.one_of("{} + {}", "{} * {}", "bg.conj({}) - {}")
    w.let(form.format(z, other), (multiplied if "*" in form else added)(z.known, other.known))


def _summed(w, z):
    axis = w.axis(z)
    w.let(f"bg.sum({z}, axis={axis})", summed(z.known, longest(z.shape[axis])))


def _transformed(w, z):
    name, axis = w.one_of("fft", "ifft", "rfft", "irfft"), w.axis(z)
    # Powers of two, other products and primes each have an algorithm, and so do long lines.
    length = w.one_of(None, None, None, 8, 30, 67, 256, 263, 1000)
    terms = 2 * (longest(z.shape[axis]) + 1)
    known = summed(z.known._replace(whole=False), terms)
    operand = f"bg.real({z})" if name == "rfft" else z
    w.let(
        f"bg.fft.{name}({operand}, n={length}, axis={axis}, norm='{'forward' if name[0] == 'i' else 'backward'}')",
        known,
    )


def _function(w, z):
    """Of the point's direction, halved and moved, which lies far from every pole and cut."""
    need(z.known.whole and not z.known.error)
    name = w.one_of(*NAMES)
    near = f"bg.sign({z}) * 0.25 + (0.5 + 0.5j)"
    w.let(f"bg.{name}({near}{f', {near}' if name == 'pow' else ''})", Known(8, False, 1e-5))


def through_complex(w):
    if w.chance(0.5):
        x = w.pick_float(rank=1)
        y = w.operand(x.shape, x.dtype, tame=True)
        z = w.let(f"bg.complex({x}, {y})", added(x.known, y.known))
    else:
        z = _leaf(w, w.new_shape(1))
    for _ in range(w.one_of(1, 2, 3)):
        with contextlib.suppress(Unsuitable):
            w.one_of(_arithmetic, _arithmetic, view, gathered, _summed, _function, _transformed, _transformed)(w, z)
            z = w.values[-1]
        need(z.dtype == dtypes.complex64)
    if w.chance(0.2):
        w.let(f"abs({z})", Known(z.known.bound + 1, False, z.known.error + 1e-6 * z.known.bound))
    elif w.chance(0.7):
        w.let(f"bg.{w.one_of('real', 'imag')}({z})", z.known)
