"""The instructions that products multiply and add with. Each is a record here and a macro in `dots.ll.j2`."""

from typing import NamedTuple

from brograph.codegen.target import Target
from brograph.codegen.types import Type
from brograph.ir.dtypes import DType, float32, float64, int8, int16, int32, uint8


class Dot(NamedTuple):
    """Adds `depth` products to each lane of `sums`. That lane of an operand holds their factors side by side."""

    macro: str
    left: DType
    right: DType
    sums: DType
    # The vector registers that a tile leaves free, beside its sums and one row of the right side.
    spare: int
    # What a target must have. With no `lanes`, its vectors may have any width.
    features: tuple[str, ...] = ()
    lanes: int = 0
    intrinsics: tuple[str, ...] = ()
    # Whether products are first added in 16 bits, which large codes would saturate.
    saturates: bool = False

    @property
    def depth(self) -> int:
        return self.sums.itemsize // self.left.itemsize

    @property
    def vector(self) -> Type:
        return Type(self.sums, self.lanes)

    @property
    def operand(self) -> Type:
        return Type(self.left, self.lanes * self.depth)


def _pairs(spare: int, feature: str, lanes: int, *intrinsics: str) -> Dot:
    return Dot("pairs", int8, uint8, int32, spare, (feature,), lanes, intrinsics, saturates=True)


# The best comes first.
DOTS = (
    Dot("fused", float32, float32, float32, 1),
    Dot("fused", float64, float64, float64, 1),
    Dot("intrinsic", int8, int8, int32, 4, ("dotprod",), 4, ("aarch64.neon.sdot.v4i32.v16i8",)),
    Dot("intrinsic", int8, uint8, int32, 4, ("avx512vnni",), 16, ("x86.avx512.vpdpbusd.512",)),
    Dot("intrinsic", int8, uint8, int32, 4, ("avxvnni",), 8, ("x86.avx512.vpdpbusd.256",)),
    _pairs(12, "avx512bw", 16, "x86.avx512.pmaddubs.w.512", "x86.avx512.pmaddw.d.512"),
    _pairs(6, "avx2", 8, "x86.avx2.pmadd.ub.sw", "x86.avx2.pmadd.wd"),
    _pairs(6, "ssse3", 4, "x86.ssse3.pmadd.ub.sw.128", "x86.sse2.pmadd.wd"),
    Dot("plain", int8, int8, int32, 4),
    Dot("intrinsic", int16, int16, int32, 1, ("avx512vnni",), 16, ("x86.avx512.vpdpwssd.512",)),
    Dot("intrinsic", int16, int16, int32, 1, ("avxvnni",), 8, ("x86.avx512.vpdpwssd.256",)),
    Dot("of_shorts", int16, int16, int32, 2, ("avx512bw",), 16, ("x86.avx512.pmaddw.d.512",)),
    Dot("of_shorts", int16, int16, int32, 2, ("avx2",), 8, ("x86.avx2.pmadd.wd",)),
    Dot("of_shorts", int16, int16, int32, 2, ("ssse3",), 4, ("x86.sse2.pmadd.wd",)),
    Dot("plain", int16, int16, int32, 4),
)


def choose_dot(left: DType, target: Target) -> Dot:
    """The target's best instruction for a left side of this dtype. Unsigned bytes take the instruction's right."""
    if left == uint8:
        # Nothing is decoded in registers, so few are needed.
        return choose_dot(int8, target)._replace(spare=2)
    lanes = target.lanes(left)
    fitting = (dot for dot in DOTS if dot.left == left and dot.lanes in (0, lanes))
    return next(dot for dot in fitting if target.features.issuperset(dot.features))._replace(lanes=lanes)
