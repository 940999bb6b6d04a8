"""Recognises 8-bit codes and their scales behind floats."""

from typing import NamedTuple

from brograph.ir import build
from brograph.ir.dtypes import int8, uint8
from brograph.ir.graph import in_order
from brograph.ir.lengths import Sym
from brograph.ir.node import Kind, Node, elementwise
from brograph.ir.primitives.elementwise import bitcast

BYTES = (int8, uint8)


class Dequantized(NamedTuple):
    """`(codes - zero) * scale`. All three have its shape."""

    codes: Node
    zero: Node
    scale: Node


def widens_bytes(node: Node) -> bool:
    return node.name == "convert" and node.operands[0].dtype in BYTES


def is_weight(node: Node) -> bool:
    """Whether it comes from weights alone, in a way that can be computed early."""
    nodes = in_order([node])
    inputs = [each for each in nodes if each.name == "input"]
    is_static = all(isinstance(each.size, int) and each.size > 0 for each in nodes)
    is_pure = not any(each.kind is Kind.EAGER or each.name == "check" for each in nodes)
    return is_static and is_pure and bool(inputs) and all(each.attributes.weight for each in inputs)


def dequantized(matrix: Node) -> Dequantized | None:
    views = []
    while matrix.name in ("reshape", "permute", "straight_through"):
        views += [matrix] if matrix.kind is Kind.VIEW else []
        matrix = matrix.operands[-1]
    orders = (matrix.operands, matrix.operands[::-1]) if matrix.name == "multiply" else ()
    for centred, scale in orders or [(matrix, build.full_like(matrix, 1))]:
        codes, zero = centred.operands if centred.name == "subtract" else (centred, build.full_like(matrix, 0))
        if widens_bytes(codes):
            parts = [codes.operands[0], zero, scale]
            for view in reversed(views):
                parts = [view.primitive.make((part,), view.attributes) for part in parts]
            return Dequantized(*parts)
    return None


def source_of(node: Node) -> Node:
    """The node whose elements `node` only rearranges."""
    while node.name in ("reshape", "permute", "broadcast", "slice"):
        node = node.operands[0]
    return node


def constant_of(node: Node) -> float | None:
    source = source_of(node)
    while source.name == "convert" and source.operands[0].dtype in BYTES and source.dtype.itemsize > 2:
        source = source_of(source.operands[0])
    is_known = source.name == "full" and not isinstance(source.attributes.value, Sym)
    return float(source.attributes.value) if is_known else None


def with_other_sign(codes: Node) -> Node:
    """Signed codes plus 128, or unsigned ones less 128."""
    if codes.dtype == int8:
        return elementwise("bitwise_xor", bitcast(codes, dtype=uint8), 128)
    return bitcast(elementwise("bitwise_xor", codes, 128), dtype=int8)


def unsigned_origin(codes: Node) -> Node | None:
    """The unsigned codes of which these are `with_other_sign`, if they were written so."""
    flipped = codes.operands[0] if codes.name == "bitcast" and codes.dtype == int8 else codes
    is_flipped = flipped is not codes and flipped.name == "bitwise_xor" and constant_of(flipped.operands[1]) == 128
    return flipped.operands[0] if is_flipped else None
