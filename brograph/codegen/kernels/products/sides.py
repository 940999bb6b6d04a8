"""A product is a left side, a right side and a dot instruction. How each side is read follows from how it lies."""

from typing import Literal, NamedTuple

from brograph.codegen.emit.body import KernelBody
from brograph.codegen.kernels.blocking import even_blocks, in_odd_lines
from brograph.codegen.kernels.products.dots import Dot
from brograph.codegen.kernels.products.quantized import Decode, IntegerMultiply
from brograph.codegen.kernels.products.rounding.routines import ShortenPanel, ShortenRows
from brograph.codegen.kernels.products.tiles import (
    MAX_PAIRED_DEPTH,
    Multiply,
    Pack,
    Panel,
    Routine,
    RowDots,
    Rows,
    Stream,
    Tile,
)
from brograph.codegen.units import Pointer
from brograph.ir import dtypes, lengths
from brograph.ir.buffer import Panels
from brograph.ir.dtypes import DType
from brograph.ir.graph import in_order
from brograph.ir.indexing import Strided, without_reshapes
from brograph.ir.lengths import Length, ceil_div, estimate, maximum, minimum, product, round_up
from brograph.ir.node import Node, WeightUse
from brograph.ir.passes.fold import can_run_early, packable
from brograph.ir.primitives.indexed import entries
from brograph.ir.primitives.shorts import PART
from brograph.ir.quantized.storage import CHUNK, PANEL
from brograph.ir.schedule.groups import Group

# A transposed left side whose lines are closer than this is read as it lies.
_NARROWEST_STAGED = 48
# A plain right side that at most so many rows use is not packed.
STREAMED_ROWS = 6
# So much of a panel is multiplied by all of a block's rows at a time, and is then mostly read from the L1 cache.
_PANEL_BLOCK_BYTES = 2**15
MAX_DEPTH_BLOCK = 512
# A right side of this size is soon all in the cache.
_CACHED_ELEMENTS = 2**14
# A larger matrix comes from memory at each step of a loop, however it lies.
_MOST_PACKED_FOR_A_LOOP = 2**22
# Decoded weights may be used only once, and then should go no further than the L1 cache.
_DECODED_DEPTH_BLOCK = 96

Arguments = dict[str, Pointer | Length]


class Left(NamedTuple):
    # The last three are how floats lie that are to be rounded to shorts.
    order: Rows | Literal["whole", "collected", "transposed"]
    stored: DType
    # The op that gives where the batch entry starts, if there can be a batch.
    start: int | None = None
    unit_step: bool = True
    # Whether it is first copied to scratch memory, to widen it or to bring its lines together.
    is_staged: bool = False
    # If it is indirect, the ops that give where row `inner` and segment `segment` of the depth start.
    tables: tuple[int, ...] = ()
    # The routines that round it to shorts.
    shorten: tuple[Routine, ...] = ()


class Right(NamedTuple):
    # An encoded matrix is multiplied as the codes that it holds.
    panel: Panel | Literal["encoded"]
    stored: DType
    start: int | None = None
    # What makes a copied panel.
    pack: Pack | Decode | None = None
    format: str = ""
    # What does without the copy, if the rows turn out to be few.
    stream: Stream | RowDots | None = None
    # Whether what the next panel is copied from is fetched while this one is multiplied.
    is_foreseen: bool = False


class Product(NamedTuple):
    left: Left
    right: Right
    dot: Dot

    @property
    def starts(self) -> dict[str, int]:
        starts = {"left_start": self.left.start, "right_start": self.right.start}
        return {name: start for name, start in starts.items() if start is not None}

    def multiply(self, tile: Tile) -> Multiply | IntegerMultiply:
        left, right, dot = self
        if right.panel == "encoded":
            return IntegerMultiply(dot, tile, right.format, 128 if left.stored == dtypes.int16 else 256)
        if left.order == "whole" or left.order == "collected" or left.order == "transposed":
            return Multiply(dot, tile, "rows", left.order != "transposed", right.panel, tile.dtype, has_epilogue=True)
        stored = tile.dtype if right.pack else right.stored
        coming = tile.width * right.stored.itemsize * right.is_foreseen
        return Multiply(
            dot, tile, left.order, left.unit_step, right.panel, stored, has_epilogue=True, coming_bytes=coming
        )


def has_encoded_matrix(node: Node) -> bool:
    return node.primitive.weights is WeightUse.ENCODED


def matrix_operand(
    body: KernelBody, node: Node, position: int, entry: str = "outer"
) -> tuple[Pointer, int, Length, Length]:
    """An operand's buffer, the op that gives where the batch entry starts in it, and its innermost strides."""
    base, (batch, rows, columns) = body.group.strided[node, position]
    start = batch.at(lengths.index(entry, product(batch.shape))) - batch.offset
    return Pointer(base, batch.offset), body.integer(start), rows.strides[-1], columns.strides[-1]


def lower_product(body: KernelBody, node: Node, dot: Dot, tile: Tile) -> tuple[Product, Arguments]:
    if has_encoded_matrix(node) and dot.right.itemsize == 1:
        return _product_of_codes(body, node, dot)
    if node.name == "short_matmul":
        return _product_of_shorts(body, node, dot, tile)
    _, view = body.group.strided[node, 0]
    segments, run = Strided(view.columns.shape[:-1], view.columns.strides[:-1]), view.columns.shape[-1]
    left, arguments = _left_side(body, node, segments)
    right, pointer, depth_stride, column_stride = _right_side(body, node, dot, tile, left)
    depth_block = min(_PANEL_BLOCK_BYTES // (tile.width * tile.dtype.itemsize), MAX_DEPTH_BLOCK)
    depth_block = _DECODED_DEPTH_BLOCK if has_encoded_matrix(node) else depth_block
    if dot.saturates:
        depth_block, pairings = MAX_PAIRED_DEPTH, node.operands[3]
        arguments |= {"pairings": Pointer(without_reshapes(pairings)), "quads": pairings.shape[-1]}
        arguments["entry_pairings"] = product(pairings.shape[-2:])
    arguments |= {"right": pointer, "depth_stride": depth_stride, "column_stride": column_stride}
    arguments |= {"run": run, "segments": product(segments.shape), "run_block": even_blocks(run, depth_block, CHUNK)}
    arguments["segment_block"] = even_blocks(product(segments.shape), maximum(depth_block // maximum(run, 1), 1), 1)
    return Product(left, right, dot), arguments


def _left_side(body: KernelBody, node: Node, segments: Strided) -> tuple[Left, Arguments]:
    pointer, start, row_stride, step = matrix_operand(body, node, 0)
    _, view = body.group.strided[node, 0]
    left = Left("rows", pointer.node.dtype, start, step == 1)
    if not view.is_even:
        left = left._replace(order="indirect", tables=_tables(body, node, segments))
    elif left.stored in dtypes.HALVES or (row_stride == 1 and not lengths.at_most(step, _NARROWEST_STAGED)):
        left = left._replace(order="rows" if left.unit_step else "tiles", is_staged=True)
    return left, {"left": pointer, "row_stride": row_stride, "step": step}


def _tables(body: KernelBody, node: Node, segments: Strided) -> tuple[int, int]:
    _, view = body.group.strided[node, 0]
    row, segment = lengths.index("inner", node.shape[-2]), lengths.index("segment", product(segments.shape))
    return body.integer(view.rows.at(row)), body.integer(segments.at(segment))


def _right_side(
    body: KernelBody, node: Node, dot: Dot, tile: Tile, left: Left
) -> tuple[Right, Pointer, Length, Length]:
    """With it come its buffer, and its strides along the depth and the columns."""
    matrix, entry = node.operands[1], "choice" if node.primitive.is_indexed else "outer"
    if has_encoded_matrix(node):
        right = Right("copied", matrix.dtype, _encoded_start(body, node), Decode(tile, node.attributes.format))
        return right, Pointer(without_reshapes(matrix)), 0, _row_bytes(matrix)
    *batch, depth, columns = matrix.shape
    if weight := _packed_beforehand(body.group, node):
        start = body.integer(lengths.index(entry, product(batch)) * depth * round_up(columns, tile.width))
        pointer = Pointer(weight[0], 0, Panels(tile.width, transposed=weight[1]))
        return Right("packed", matrix.dtype, start), pointer, tile.width, depth
    pointer, start, depth_stride, column_stride = matrix_operand(body, node, 1, entry)
    pack = Pack.for_strides(tile, matrix.dtype, depth_stride, column_stride)
    stream: Stream | RowDots | None = None
    if left.order == "rows" and dot.depth == 1 and not lengths.at_most(STREAMED_ROWS + 1, node.shape[-2]):
        if pack.order == "columns":
            stream = Stream(dot, matrix.dtype)
        elif pack.order == "depth" and left.unit_step and not lengths.at_most(depth, dot.lanes - 1):
            stream = RowDots(dot, matrix.dtype)
    is_foreseen = pack.order == "columns" or (pack.order == "depth" and column_stride == depth)
    is_foreseen &= not lengths.at_most(depth * columns, _CACHED_ELEMENTS)
    right = Right("copied", matrix.dtype, start, pack, stream=stream, is_foreseen=is_foreseen)
    return right, pointer, depth_stride, column_stride


def _packed_beforehand(group: Group, node: Node) -> tuple[Node, bool] | None:
    """What a right side that need not be packed at each launch is made from, and whether that is transposed."""
    matrix, (base, layout) = node.operands[1], group.strided[node, 1]
    if (weight := packable(matrix)) and weight[0] is base:
        return weight
    if base not in group.lasting or base.attributes.weight or not all(map(can_run_early, in_order([matrix]))):
        return None
    # The copy costs memory, so a matrix that is broadcast gets none.
    is_small = 0 < estimate(matrix.size) <= min(estimate(base.size), _MOST_PACKED_FOR_A_LOOP)
    is_streamed = lengths.at_most(node.shape[-2], STREAMED_ROWS) and layout.columns.strides == (1,)
    return (matrix, False) if node.name == "matmul" and is_small and not is_streamed else None


def _encoded_start(body: KernelBody, node: Node) -> int:
    if not node.primitive.is_indexed:
        return body.integer(0)
    count, entry = entries(node.attributes, node.operands[1].shape)
    return body.integer(lengths.index("choice", count) * product(entry))


def _product_of_codes(body: KernelBody, node: Node, dot: Dot) -> tuple[Product, Arguments]:
    codes, matrix, *factors = node.operands[: -1 if node.primitive.is_indexed else None]
    pointers = {"codes": codes, "sums": factors[0], "scales": factors[-1], "right": matrix}
    arguments: Arguments = {name: Pointer(without_reshapes(each)) for name, each in pointers.items()}
    arguments |= {"column_stride": _row_bytes(matrix), "groups": factors[0].shape[1]}
    depth = codes.shape[1] * codes.dtype.itemsize
    arguments |= {"panel_bytes": _row_bytes(matrix) * PANEL, "depth": depth, "chunks": depth // CHUNK}
    right = Right("encoded", matrix.dtype, _encoded_start(body, node), format=node.attributes.format)
    return Product(Left("rows", codes.dtype), right, dot), arguments


def _product_of_shorts(body: KernelBody, node: Node, dot: Dot, tile: Tile) -> tuple[Product, Arguments]:
    (_, view), depth, panels = body.group.strided[node, 0], node.operands[0].shape[-1], node.operands[1]
    pointer, start, row_stride, step = matrix_operand(body, node, 0)
    segments = Strided(view.columns.shape[:-1], view.columns.strides[:-1])
    left = Left("whole", pointer.node.dtype, start, step == 1, is_staged=True, shorten=(ShortenRows(tile.lanes),))
    if view.is_even and row_stride == 1 and step != 1:
        floats = tile.of(node.dtype)
        left = left._replace(order="transposed", shorten=(Pack(floats, left.stored, "columns"), ShortenPanel(floats)))
    elif not view.is_even or step != 1 or left.stored != node.dtype:
        left = left._replace(order="collected", tables=_tables(body, node, segments))
    right_start = body.integer(lengths.index("outer", product(panels.shape[:-3])) * product(panels.shape[-3:]))
    pairs, most = ceil_div(depth, 2), _PANEL_BLOCK_BYTES // (tile.width * tile.dtype.itemsize)
    arguments: Arguments = {"left": pointer, "row_stride": row_stride, "step": step, "depth": depth, "pairs": pairs}
    arguments |= {"run": view.columns.shape[-1], "segments": product(segments.shape)}
    arguments |= {"right": Pointer(without_reshapes(panels)), "panel_rows": panels.shape[-2]}
    arguments["pair_block"] = even_blocks(minimum(pairs, PART // 2), most, 2)
    return Product(left, Right("packed", panels.dtype, right_start), dot), arguments


def staging_of(
    group: Group, node: Node, left: Left, block_rows: Length, tile: Tile
) -> tuple[Length, dict[str, Length]]:
    """The stride of a staged left side, and the bytes of the regions of scratch memory that it needs."""
    depth, size = node.operands[0].shape[-1], node.dtype.itemsize
    if not left.shorten:
        stride = in_odd_lines(depth)
        # Even one row of an indexed product is copied as a whole tile.
        return stride, {"staged": round_up(block_rows, tile.rows) * stride * size}
    pairs, wide_rows = ceil_div(depth, 2), round_up(block_rows, tile.width)
    stride, lines = (
        (in_odd_lines(wide_rows), pairs) if left.order == "transposed" else (in_odd_lines(pairs), block_rows)
    )
    regions = {"staged": lines * stride * size, "row_scales": (ceil_div(depth, PART) * block_rows + tile.width) * size}
    if left.order == "transposed":
        regions["line"] = (PART + 1) * wide_rows * size
    elif left.order == "collected":
        segments = product(group.strided[node, 0][1].columns.shape[:-1])
        regions |= {"line": (depth + tile.lanes) * size, "starts": segments * 8}
    return stride, regions


def _row_bytes(matrix: Node) -> Length:
    return product(matrix.shape[1:]) // PANEL
