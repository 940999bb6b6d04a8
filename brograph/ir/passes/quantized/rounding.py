"""Makes the way from one integer convolution to the next short, and keeps what lies between them in unsigned bytes."""

from typing import NamedTuple

from brograph.ir import build
from brograph.ir.dtypes import bits_of, extremes, float32, int8, int32, uint8
from brograph.ir.node import Node, elementwise
from brograph.ir.passes.quantized.codes import BYTES, constant_of, unsigned_origin, widens_bytes, with_other_sign
from brograph.ir.primitives.elementwise import bitcast

# Adding this rounds a small `float32` to a whole number, ties to even, and leaves that in the low bits.
_ROUNDER = 1.5 * 2**23
# How far a scale or a rounding is moved back.
_MAX_STEPS = 8
# With a scale of this order, multiplying scales together neither overflows nor vanishes.
_ORDINARY_SCALES = (1e-12, 1e12)
# These only pick elements of their first operand, so it is all one whether that is rounded before or after.
_PICKING = frozenset({"reshape", "permute", "slice", "broadcast", "gather"})


class _Rounding(NamedTuple):
    """`clip(round(x / scale) + zero, 0, 255)`, as `uint8`."""

    scale: float
    zero: int

    def of(self, x: Node) -> Node:
        """In integer instructions, and with no division."""
        steps = x if self.scale == 1 else _absorbing(x, 1 / self.scale, _MAX_STEPS) or x * (1 / self.scale)
        # An odd zero point would turn the ties the other way, so its last 1 comes afterwards.
        odd = self.zero % 2
        bits, lowest = bitcast(steps + (_ROUNDER + self.zero - odd), dtype=int32), bits_of(_ROUNDER, float32) - odd
        return build.convert(elementwise("minimum", elementwise("maximum", bits, lowest), lowest + 255) + odd, uint8)

    def of_codes(self, x: Node, steps: int) -> Node | None:
        """The same, if `x` only picks from codes that were dequantised. It then picks from bytes."""
        centred, scale = _with_constant(x, "multiply")
        wide, zero = _with_constant(centred, "subtract")
        if widens_bytes(wide) and scale is not None:
            is_same = wide.operands[0].dtype == uint8 and (scale, zero or 0) == self
            return wide.operands[0] if is_same else self.of(x)
        is_maximum = x.name == "pooling" and x.attributes.combine == "maximum"
        if not steps or not (is_maximum or x.name in _PICKING or x.name == "concat"):
            return None
        count = len(x.operands) if x.name == "concat" else 1
        found = [self.of_codes(each, steps - 1) for each in x.operands[:count]]
        if not any(found):
            return None
        pieces = (codes or self.of(each) for codes, each in zip(found, x.operands, strict=False))
        return x.primitive.make((*pieces, *x.operands[count:]), x.attributes, x.source)


def kept_as_codes(node: Node) -> Node:
    """The same as `node`, which follows an integer convolution, up to the last bit of what it rounds."""
    first = node.operands[0]
    if node.name == "convert" and node.dtype in BYTES and first.dtype == float32:
        return _quantized(node) or node
    if node.name == "convert" and node.dtype == float32 and (unsigned := unsigned_origin(first)) is not None:
        return build.convert(unsigned, float32) - 128
    centred, zero = _with_constant(node, "subtract")
    wide, earlier = _with_constant(centred, "subtract")
    if node.dtype == float32 and widens_bytes(wide) and zero in range(-128, 256) and earlier in (None, 128):
        total = (zero or 0) + (earlier or 0)
        return wide - total if total else wide
    return node


def _with_constant(node: Node, name: str) -> tuple[Node, float | None]:
    """The two operands, if `node` is that operation and the second is a constant."""
    value = constant_of(node.operands[1]) if node.name == name else None
    return (node, None) if value is None else (node.operands[0], value)


def _quantized(codes: Node) -> Node | None:
    inner, highest = _with_constant(codes.operands[0], "clip_above")
    inner, lowest = _with_constant(inner, "clip_below")
    inner, zero = _with_constant(inner, "add")
    least, most = map(int, extremes(codes.dtype))
    if inner.name != "round" or (lowest, highest) != (least, most) or (zero or 0) not in range(least, most + 1):
        return None
    x, scale = _with_constant(inner.operands[0], "divide")
    if scale is None or not _ORDINARY_SCALES[0] < scale < _ORDINARY_SCALES[1]:
        x, scale = inner.operands[0], 1
    rounding = _Rounding(scale, int(zero or 0) - least)
    unsigned = rounding.of_codes(x, _MAX_STEPS) or rounding.of(x)
    return with_other_sign(unsigned) if codes.dtype == int8 else unsigned


def _absorbing(node: Node, factor: float, steps: int) -> Node | None:
    """`node` times a positive `factor`, if its own scales and biases can take that up."""
    if (value := constant_of(node)) is not None:
        return build.full_like(node, value * factor)
    if node.name == "broadcast":
        return node * factor
    if node.name == "multiply" and (node.operands[1].name == "broadcast" or constant_of(node.operands[1]) is not None):
        operands = [node.operands[0], _absorbing(node.operands[1], factor, steps)]
    elif steps and node.name in ("add", "permute", "reshape", "relu", "clip_below", "clip_above"):
        operands = [_absorbing(each, factor, steps - 1) for each in node.operands]
    else:
        return None
    return node.with_operands(tuple(filter(None, operands))) if all(operands) else None
