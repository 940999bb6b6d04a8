"""The arithmetic of the Fourier kernel: complex numbers whose parts are LLVM vectors, and transforms of a few."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from brograph.codegen.types import Type


class Pair(NamedTuple):
    """The names of a real and an imaginary part."""

    re: str
    im: str


class Arithmetic:
    """Writes instructions, which the back end may contract to fused multiply-adds. The template `take`s them."""

    def __init__(self, vector: Type, inverse: bool) -> None:
        self._vector, self._inverse = vector, inverse
        self._lines: list[str] = []
        self._numbers = itertools.count()

    def take(self) -> str:
        text, self._lines = "\n".join(self._lines), []
        return text

    def product(self, a: Pair, b: Pair) -> Pair:
        re = self._emit("fsub", self._emit("fmul", a.re, b.re), self._emit("fmul", a.im, b.im))
        return Pair(re, self._emit("fadd", self._emit("fmul", a.re, b.im), self._emit("fmul", a.im, b.re)))

    def butterfly(self, x: Sequence[Pair]) -> list[Pair]:
        """The transform of 1, 2, 4 or 8 values, or of an odd number."""
        if len(x) % 2:
            return self._odd_butterfly(x)
        half = len(x) // 2
        joined = []
        for k, (even, odd) in enumerate(zip(self.butterfly(x[::2]), self.butterfly(x[1::2]), strict=True)):
            quarters, eighths = divmod(4 * k // half, 2)
            if eighths:
                odd = self._scaled(self._with_quarter_turn(odd, odd)[0], math.sqrt(0.5))
            joined.append((self._with_quarter_turn if quarters else self._sum_and_difference)(even, odd))
        return [pair[side] for side in (0, 1) for pair in joined]

    def mirrored(self, a: Pair, b: Pair, factor: Pair) -> tuple[Pair, Pair]:
        """Two bins of a real transform from those of its samples taken in pairs, or with another factor the reverse."""
        even = self._scaled(Pair(self._emit("fadd", a.re, b.re), self._emit("fsub", a.im, b.im)), 0.5)
        odd = self.product(Pair(self._emit("fsub", a.re, b.re), self._emit("fadd", a.im, b.im)), factor)
        return self._add(even, odd), Pair(self._emit("fsub", even.re, odd.re), self._emit("fsub", odd.im, even.im))

    def _odd_butterfly(self, x: Sequence[Pair]) -> list[Pair]:
        """Bins `k` and `-k` share their cosine terms, and differ in the sign of their sine terms."""
        radix = len(x)
        folded = [self._sum_and_difference(x[j], x[-j]) for j in range(1, (radix + 1) // 2)]
        y = list(x)
        for total, _ in folded:
            y[0] = self._add(y[0], total)
        for k in range(1, len(folded) + 1):
            cosines, sines = x[0], None
            for j, (total, difference) in enumerate(folded, 1):
                angle = math.tau * j * k / radix
                cosines = self._add(self._scaled(total, math.cos(angle)), cosines)
                term = self._scaled(difference, math.sin(angle))
                sines = term if sines is None else self._add(term, sines)
            assert sines is not None
            y[k], y[-k] = self._with_quarter_turn(cosines, sines)
        return y

    def _with_quarter_turn(self, a: Pair, b: Pair) -> tuple[Pair, Pair]:
        """`a + w * b` and `a - w * b`, where `w` is -i, or i for an inverse transform."""
        clockwise = Pair(self._emit("fadd", a.re, b.im), self._emit("fsub", a.im, b.re))
        other = Pair(self._emit("fsub", a.re, b.im), self._emit("fadd", a.im, b.re))
        return (other, clockwise) if self._inverse else (clockwise, other)

    def _sum_and_difference(self, a: Pair, b: Pair) -> tuple[Pair, Pair]:
        return self._add(a, b), Pair(self._emit("fsub", a.re, b.re), self._emit("fsub", a.im, b.im))

    def _add(self, a: Pair, b: Pair) -> Pair:
        return Pair(self._emit("fadd", a.re, b.re), self._emit("fadd", a.im, b.im))

    def _scaled(self, a: Pair, factor: float) -> Pair:
        return Pair(*(self._emit("fmul", part, self._vector.constant(factor)) for part in a))

    def _emit(self, instruction: str, first: str, second: str) -> str:
        name = f"%term{next(self._numbers)}"
        self._lines.append(f"{name} = {instruction} contract {self._vector} {first}, {second}")
        return name
