"""Lowers the groups that are plain loop nests: maps, reductions and updates.

The loops are `outer`, `inner` and `lane`, the last of which steps by vectors. `Rows` reduces along `inner` and `lane`.
`Columns` reduces along `inner` alone, with a separate result in each lane; a map is the same without `inner`.
"""

from collections.abc import Callable

from brograph.codegen.emit.body import KernelBody, loop_index
from brograph.codegen.emit.emitter import NEAR
from brograph.codegen.kernels.blocking import even_blocks, scratch_regions
from brograph.codegen.kernels.loops.crosswise import Interleaved, Turned
from brograph.codegen.kernels.loops.nests import Columns, Rows, Scatter
from brograph.codegen.lower import lowers
from brograph.codegen.target import Target
from brograph.codegen.units import SCRATCH_HEADER, KernelSpec, Launch
from brograph.ir import dtypes, lengths
from brograph.ir.indexing import Pattern, Strided, part_of, pattern_of
from brograph.ir.lengths import Length, ceil_div, estimate, maximum, product
from brograph.ir.node import PRIMITIVES
from brograph.ir.schedule.groups import Group

# The cost of a task, in vector instructions times lanes: a few microseconds, or far more than handing it to a thread.
_TASK_COST = 2**17
_MIN_TASK_ELEMENTS = 1024
_OTHER_COSTS = {"load": 2, "store": 2, "look_up": 16, "at_least": 1, "at_most": 1}
# A transposing map works in tiles this wide, so that the cache lines of one line serve the next.
_TILE_WIDTH = 64
_TILE_ELEMENTS = 2**12
# With fewer rows or columns, most of each square that is transposed would be waste.
_LEAST_TURNED = 4
_MOST_INTERLEAVED = 8
_MOST_UNROLLED_OPS = 512
# For lines as short as a pixel's colours. A gather costs as much for a lane that is masked off as for any other.
_NARROW_LANES = 4
_MAX_STASHED = 2**20
_SCATTER_TASKS = 8
_MIN_SCATTER_WIDTH = 64
_SCATTER_WIDTH = 1024
_LINE_ELEMENTS = 16
_SHARD_ELEMENTS = 2**13
_MOST_SHARDS = 8
# Where each lane has a place of its own, scalar loads and stores beat a vector's, unless there is more work than this.
_SCALAR_SCATTER_COST = 2

# (body, position, position among the rows) -> the stores inside the inner loops
_Filler = Callable[[KernelBody, Length, Length], list[int]]


@lowers("map", "rows", "update")
def lower(group: Group, target: Target) -> Launch:
    root = group.roots[0]
    if root.name == "scatter":
        return _scatter(group, target)
    if group.pattern and group.pattern[-1][1]:
        return _rows(group, group.pattern, target)
    fill = _fill_slice if root.name == "update_slice" else _fill_roots
    return _columns(group, group.pattern or ((group.size, False),), fill, target)


def _rows(group: Group, pattern: Pattern, target: Target) -> Launch:
    kept, reduced = part_of(pattern, marked=False), part_of(pattern, marked=True)
    rows, row_length = product(kept.shape), product(reduced.shape)

    def build(lines: Length, span: Length) -> tuple[KernelBody, list[int]]:
        body, row = KernelBody(group, ("outer", "inner", "lane"), aligned="lane"), lengths.index("outer", rows)
        along = lengths.index("inner", lines) * span + loop_index("lane", span)
        return body, _fill_roots(body, kept.at(row) + reduced.at(along), row)

    body, stores, lines, span = without_dividing_lanes(build, row_length)
    # Several vectors hide the latency of each other's work, but a last partial step costs as much as a whole one.
    lanes = _lanes(body, target)
    lanes *= 4 if lengths.at_most(128 * lanes, span) else 2 if estimate(span) >= 12 * lanes else 1
    # A row that may be most of a huge operand is not kept between stages, unless the result is as large anyway.
    may_be_huge = row_length > _MAX_STASHED if isinstance(row_length, int) else isinstance(rows, int)
    spec = Rows(tuple(body.ops), lanes, tuple(stores), may_stash=bool(stores) or not may_be_huge)
    per_task = maximum(_task_elements(body) // maximum(row_length, 1), 1)
    stash_bytes = lengths.round_up(
        row_length * max((spec.ops[op].dtype.itemsize for op in spec.stashed), default=0), 64
    )
    return body.launch(
        spec,
        ceil_div(rows, per_task),
        {"inner_count": lines, "span": span},
        {"rows": rows, "rows_per_task": per_task, "stash_bytes": stash_bytes},
        SCRATCH_HEADER + stash_bytes * len(spec.stashed),
    )


def _scatter(group: Group, target: Target) -> Launch:
    (root,) = group.roots
    pattern = pattern_of(root.operands[-1].shape, [root.attributes.axis])
    kept, scattered = part_of(pattern, marked=False), part_of(pattern, marked=True)
    depth = product(scattered.shape)

    def build(lines: Length, span: Length) -> tuple[KernelBody, list[int]]:
        """With the body comes the op that gives the place along the axis."""
        body = KernelBody(group, ("outer", "inner", "lane"))
        column = lengths.index("outer", lines) * span + loop_index("lane", span)
        return body, _fill_scatter(body, kept.at(column) + scattered.at(lengths.index("inner", depth)))

    if pattern and pattern[-1][1]:
        # Along the axis, elements may collide and must be taken in turn.
        span: Length = 1
        lines, lanes, narrowest = product(kept.shape), 1, 4
        body, (place,) = build(lines, span)
    else:
        body, (place,), lines, span = without_dividing_lanes(build, product(kept.shape))
        only_moves = sum(node.primitive.cost for node in group.inlined) <= _SCALAR_SCATTER_COST
        lanes = 1 if only_moves and body.looks_up_along("lane") else _lanes_along(span, body, target)
        narrowest = _MIN_SCATTER_WIDTH
    elements = _task_elements(body) // maximum(depth, 1)
    # Long pieces stream through memory, but there have to be several for the threads.
    streaming = lengths.minimum(maximum(lines * span // _SCATTER_TASKS, narrowest), _SCATTER_WIDTH)
    width = lengths.round_up(maximum(elements, streaming), lanes)
    # Shards take different rows of the result, if each fills a cache line. They all read every index.
    has_rows = lengths.at_most(_LINE_ELEMENTS, span) and body.is_inside(place, "inner")
    has_rows &= not any(op.name == "check" and body.is_inside(number, "lane") for number, op in enumerate(body.ops))
    spec = Scatter(tuple(body.ops), lanes, (), place if has_rows else None)
    launch = _in_rectangles(body, spec, {"span": span, "inner_count": depth}, lines, elements, width)
    if has_rows:
        launch.shards = maximum(lengths.minimum(depth * width // _SHARD_ELEMENTS, _MOST_SHARDS), 1)
    return launch


def _columns(group: Group, pattern: Pattern, fill: _Filler, target: Target) -> Launch:
    kept, reduced = part_of(pattern, marked=False), part_of(pattern, marked=True)
    depth = product(reduced.shape)

    def build(lines: Length, span: Length) -> tuple[KernelBody, list[int]]:
        body = KernelBody(group, ("outer", "lane", "inner"), aligned="lane")
        column = lengths.index("outer", lines) * span + loop_index("lane", span)
        return body, fill(body, kept.at(column) + reduced.at(lengths.index("inner", depth)), column)

    body, stores, lines, span = without_dividing_lanes(build, product(kept.shape))
    if group.kind == "map" and (
        launch := _interleaved(body, lines, span, target) or _turned(body, lines, span, target)
    ):
        return launch
    lanes = _lanes_along(span, body, target)
    if depth != 1:
        # Each step of the inner loop jumps to another cache line, so it should take a few at once.
        lanes *= 4 if estimate(span) >= 16 * lanes else 2 if estimate(span) >= 4 * lanes else 1
    elements = _task_elements(body) // maximum(depth, 1)
    transposes = any(abs(estimate(stride)) >= 16 for stride in body.strides["lane"]) and lines != 1
    width = lengths.round_up(maximum(lengths.minimum(elements, _TILE_WIDTH) if transposes else elements, 1), lanes)
    spec = Columns(tuple(body.ops), lanes, tuple(stores) if group.kind == "rows" else ())
    sizes = {"span": span} | ({} if group.kind == "map" else {"inner_count": depth})
    return _in_rectangles(body, spec, sizes, lines, elements, width)


def _by_rows(group: Group, lines: Length, between: Length, span: Length) -> tuple[KernelBody, Length, Length]:
    """A map over `(outer, row, middle, lane)`, with its lengths of the first two. Those of the others are given."""

    def build(outer: Length, rows: Length) -> tuple[KernelBody, list[int]]:
        body = KernelBody(group, ("outer", "middle", "row", "lane"))
        row = lengths.index("outer", outer) * rows + loop_index("row", rows)
        position = (row * between + lengths.index("middle", between)) * span + loop_index("lane", span)
        return body, _fill_roots(body, position, position)

    body, _, outer, rows = without_dividing_lanes(build, lines, "row")
    return body, outer, rows


def _is_near(step: Length | None) -> bool:
    return isinstance(step, int) and 0 <= step <= NEAR


def _interleaved(plain: KernelBody, lines: Length, span: Length, target: Target) -> Launch | None:
    """For lines of a few elements, such as the copies of a pixel in an enlarged image."""
    lanes = _lanes(plain, target)
    if not (isinstance(span, int) and 1 < span < min(lanes, _MOST_INTERLEAVED + 1)) or lines == 1:
        return None
    body, lines, rows = _by_rows(plain.group, lines, 1, span)
    if estimate(rows) <= span or not all(map(_is_near, body.load_steps("row").values())):
        return None
    if body.divisors["row"] or len(body.ops) * span > _MOST_UNROLLED_OPS:
        return None
    elements = _task_elements(body) // span
    spec = Interleaved(tuple(body.ops), lanes, span)
    return _in_rectangles(body, spec, {"span": rows}, lines, elements, lengths.round_up(elements, lanes))


def _turned(plain: KernelBody, lines: Length, span: Length, target: Target) -> Launch | None:
    """For a map that reads across the lines of an operand, if some other axis runs along them."""
    if all(map(_is_near, plain.load_steps("lane").values())) or estimate(span) < _LEAST_TURNED:
        return None
    between: Length = 1
    while lines != 1:
        body, lines, rows = _by_rows(plain.group, lines, between, span)
        across, down = body.load_steps("lane"), body.load_steps("row")
        turned = tuple(load for load in across if down[load] == 1 and not _is_near(across[load]))
        if turned and estimate(rows) >= _LEAST_TURNED:
            break
        if rows == 1:
            return None
        between = between * rows
    else:
        return None
    lanes = _lanes(body, target)
    width = even_blocks(span, _TILE_WIDTH, lanes)
    height = even_blocks(rows, lengths.round_up(ceil_div(_TILE_ELEMENTS // len(turned), width), lanes), lanes)
    pieces, bands = ceil_div(span, width), ceil_div(rows, height)
    tiles, per_task = product((lines, between, bands, pieces)), maximum(_task_elements(body) // (width * height), 1)
    regions = {f"tile{load}": width * height * body.ops[load].dtype.itemsize for load in turned}
    offsets, scratch = scratch_regions(**regions)
    others = {"between": between, "width": width, "height": height, "pieces": pieces, "bands": bands}
    others |= {"tiles": tiles, "tiles_per_task": per_task} | offsets
    spec = Turned(tuple(body.ops), lanes, turned)
    return body.launch(spec, ceil_div(tiles, per_task), {"span": span, "rows": rows}, others, scratch)


def _in_rectangles(
    body: KernelBody, spec: KernelSpec, sizes: dict[str, Length], lines: Length, elements: Length, width: Length
) -> Launch:
    """Each task takes `width` of as many lines as give it `elements`."""
    per_task = maximum(elements // maximum(lengths.minimum(sizes["span"], width), 1), 1)
    pieces = ceil_div(sizes["span"], width)
    others = {"lines": lines, "lines_per_task": per_task, "pieces": pieces, "piece_width": width}
    return body.launch(spec, ceil_div(lines, per_task) * pieces, sizes, others)


def without_dividing_lanes(
    build: Callable[[Length, Length], tuple[KernelBody, list[int]]], size: Length, loop: str = "lane"
) -> tuple[KernelBody, list[int], Length, Length]:
    """Cuts `size` into lines that are as long as they can be while no position divides the index along a line."""
    lines: Length = 1
    span = size
    while True:
        body, stores = build(lines, span)
        cuts = [(divisor, lengths.divide_exactly(span, divisor)) for divisor in body.divisors[loop]]
        even = [(divisor, count) for divisor, count in cuts if count is not None and count != 1]
        if not even:
            return body, stores, lines, span
        span, count = min(even, key=lambda cut: estimate(cut[0]))
        lines = lines * count


def _fill_roots(body: KernelBody, position: Length, row: Length) -> list[int]:
    group = body.group
    for root in group.roots:
        body.compute(root, position if root.name == "reduce" or root.size == group.size else row)
    for root in group.writes:
        if root.size != group.size:
            body.store_root(root, row)
    return [body.store_root(root, position) for root in group.writes if root.size == group.size]


def _fill_slice(body: KernelBody, position: Length, _row: Length) -> list[int]:
    (root,) = body.group.roots
    window = Strided.contiguous(root.shape).windowed(root.attributes)
    return [body.store(root, window.at(position), body.value(root.operands[1], position))]


def _fill_scatter(body: KernelBody, position: Length) -> list[int]:
    (root,) = body.group.roots
    _, positions, source = root.operands
    destination, guard = body.looked_up(root.shape, root.attributes.axis, positions, position, None)
    place = body.lookups[-1]
    body.store(root, destination, body.value(source, position), root.attributes.combine, guard)
    return [place]


def _lanes(body: KernelBody, target: Target) -> int:
    return target.lanes(dtypes.float64 if any(op.dtype == dtypes.float64 for op in body.ops) else dtypes.float32)


def _lanes_along(span: Length, body: KernelBody, target: Target) -> int:
    lanes = _lanes(body, target)
    accesses = [op.dtype for op in body.ops if op.name in ("load", "store")]
    if set(accesses) <= {dtypes.int8, dtypes.uint8} and all(stride in (0, 1) for stride in body.strides["lane"]):
        # Bytes that are only moved, as into a padded image, go in whole vectors if there is no partial one.
        only_moves = all(op.dtype in (*accesses, dtypes.int64, dtypes.bool_) or op.name == "word" for op in body.ops)
        runs = [span, *(op.detail for op in body.ops if op.name == "coarse")]
        if body.group.kind == "map" and only_moves and not body.divisors["lane"]:
            lanes = next((count * lanes for count in (4, 2) if all(run % (count * lanes) == 0 for run in runs)), lanes)
    return min(lanes, _NARROW_LANES) if lengths.at_most(span, _NARROW_LANES) else lanes


def _task_elements(body: KernelBody) -> int:
    cost = sum(PRIMITIVES[op.name].cost if op.name in PRIMITIVES else _OTHER_COSTS.get(op.name, 0) for op in body.ops)
    return max(_TASK_COST // max(cost, 1), _MIN_TASK_ELEMENTS)
