"""Makes the way from one integer convolution to the next short, and keeps what lies between them in unsigned bytes."""

from brograph.ir import build
from brograph.ir.dtypes import bits_of, extremes, float32, int8, int32, uint8
from brograph.ir.node import Node, elementwise
from brograph.ir.passes.quantized.codes import BYTES, constant_of, unsigned_origin, widens_bytes, with_other_sign
from brograph.ir.primitives.elementwise import bitcast

# Adding this rounds a small `float32` to a whole number, ties to even, and leaves that in the low bits.
_ROUNDER = 1.5 * 2**23
# How far a scale is moved back through sums and views.
_MAX_STEPS = 8
# With a scale of this order, multiplying scales together neither overflows nor vanishes.
_ORDINARY_SCALES = (1e-12, 1e12)


def kept_as_codes(node: Node) -> Node:
    """The same as `node`, which follows an integer convolution, up to the last bit of what it rounds."""
    first = node.operands[0]
    if node.name == "convert" and node.dtype in BYTES and first.dtype == float32:
        return _quantized(node) or node
    if node.name == "convert" and node.dtype == float32 and (unsigned := unsigned_origin(first)) is not None:
        return build.convert(unsigned, float32) - 128
    if (
        node.name == "subtract"
        and node.dtype == float32
        and first.name == "subtract"
        and widens_bytes(first.operands[0])
    ):
        zeros = constant_of(first.operands[1]), constant_of(node.operands[1])
        if zeros[0] == 128 and zeros[1] is not None and zeros[1] in range(-128, 128):
            return first.operands[0] - (zeros[1] + 128)
    return node


def _with_constant(node: Node, name: str) -> tuple[Node, float | None]:
    """The two operands, if `node` is that operation and the second is a constant."""
    value = constant_of(node.operands[1]) if node.name == name else None
    return (node, None) if value is None else (node.operands[0], value)


def _quantized(codes: Node) -> Node | None:
    """`clip(round(steps) + zero, lowest, highest)` as bytes, in integer instructions."""
    inner, highest = _with_constant(codes.operands[0], "clip_above")
    inner, lowest = _with_constant(inner, "clip_below")
    inner, zero = _with_constant(inner, "add")
    least, most = extremes(codes.dtype)
    numbers = [int(each) for each in (lowest, highest, zero or 0) if each in range(least, most + 1)]
    if inner.name != "round" or len(numbers) < 3:
        return None
    low, high, zero = (each - least for each in numbers)
    steps, scale = _with_constant(inner.operands[0], "divide")
    if scale is None or not _ORDINARY_SCALES[0] < scale < _ORDINARY_SCALES[1]:
        steps = inner.operands[0]
    else:
        steps = _absorbing(steps, 1 / scale, _MAX_STEPS) or steps * (1 / scale)
    # An odd zero point would turn the ties the other way, so its last 1 comes afterwards.
    odd = zero % 2
    bits, origin = bitcast(steps + (_ROUNDER + zero - odd), dtype=int32), bits_of(_ROUNDER, float32) - odd
    clipped = elementwise("minimum", elementwise("maximum", bits, origin + low), origin + high)
    unsigned = build.convert(clipped + odd, uint8)
    return with_other_sign(unsigned) if codes.dtype == int8 else unsigned


def _absorbing(node: Node, factor: float, steps: int) -> Node | None:
    """`node` times a positive `factor`, if its own scales and biases can take that up."""
    if (value := constant_of(node)) is not None:
        return build.full_like(node, value * factor)
    if node.name == "broadcast":
        return node * factor
    if node.name == "multiply" and (node.operands[1].name == "broadcast" or constant_of(node.operands[1]) is not None):
        operands = node.operands[0], _absorbing(node.operands[1], factor, steps)
    elif steps and node.name in ("add", "permute", "reshape", "relu", "clip_below", "clip_above"):
        operands = tuple(_absorbing(each, factor, steps - 1) for each in node.operands)
    else:
        return None
    absorbed = tuple(each for each in operands if each is not None)
    return node.with_operands(absorbed) if len(absorbed) == len(operands) else None
