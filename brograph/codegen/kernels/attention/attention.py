"""Attention and its gradient in tiles: the scores of a block of queries never leave the cache."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from brograph.codegen.emit.body import KernelBody, loop_index
from brograph.codegen.emit.emitter import PARTS, Emitter, Lanes, Register, Scope, effects, needed_for
from brograph.codegen.kernels.blocking import in_odd_lines, scratch_regions
from brograph.codegen.kernels.epilogue import epilogue, lower_epilogue
from brograph.codegen.kernels.products.dots import choose_dot
from brograph.codegen.kernels.products.rounding.routines import ShortenPanel, ShortenRows
from brograph.codegen.kernels.products.sides import matrix_operand
from brograph.codegen.kernels.products.tiles import MAX_ROWS, Multiply, Pack, RowDots, Stream, Tile, choose_tile
from brograph.codegen.lower import lowers
from brograph.codegen.target import Target
from brograph.codegen.units import Kernel, KernelSpec, Launch, Op, Pointer, Unit
from brograph.ir import dtypes, lengths
from brograph.ir.indexing import Strided
from brograph.ir.lengths import Length, ceil_div, maximum, minimum, product, round_up
from brograph.ir.primitives.attention import HIDING_BIAS, AttentionOperands
from brograph.ir.primitives.shorts import PART
from brograph.ir.schedule.groups import Group

# Keys and values are packed once for each block of queries, but a causal mask saves more with small blocks.
_BLOCK_QUERIES = 128
_BLOCK_CAUSAL_QUERIES = 64
_BLOCK_KEYS = 256
# For so many queries keys are not packed, and for so many values are not either.
_FEW_QUERIES = 3
_FEWEST_QUERIES = 2
_MOST_SUMS = 12
_TASK_PRODUCTS = 2**15
_ENOUGH_UNITS = 8
_LEAST_HALVED = 12
_LOOPS = ("outer", "slot", "inner", "key", "lane")


class Scoring(NamedTuple):
    """The ops that give where a batch entry's matrices start, a query's range of keys, the scale and a score."""

    starts: tuple[int, ...]
    bounds: tuple[int, int]
    scale: int
    score: int

    def code(self, entry: Scope, others: list[int]) -> tuple[Scope, dict[str, Any]]:
        """The scope of a batch entry, and the text that `attention_parts` needs. `others` are hoisted too."""
        entry.hoist([*others, self.score, *self.bounds])
        batch = entry.inside(outer=Register("%outer"))
        batch.hoist([*others, self.score, *self.bounds, *self.starts])
        following = entry.inside(outer=Register("%next_outer"))
        following.hoist(self.starts)
        batch.write(f"%next_outer = add i64 %outer, 1\n{following.take()}")
        ranges = batch.inside(inner=Register("%ranged"))
        ranges.hoist(self.bounds)
        query = batch.inside(inner=Register("%query"))
        query.hoist([self.score])
        scores = {}
        for part in PARTS:
            step = query.in_vector_loop("key", "key", part, dot=Register(f"%dot.{part}", Lanes.VARYING))
            step.hoist([self.score])
            scores[part] = (step.take(), step.values[self.score].text)
        code: dict[str, Any] = {name: scope.take() for name, scope in {"entry": entry, "batch": batch}.items()}
        code |= {"ranges": ranges.take(), "query": query.take(), "scores": scores, "hidden": -math.inf}
        code |= {"starts": [batch.values[start].text for start in self.starts], "scale": batch.values[self.scale].text}
        code["next_starts"] = [following.values[start].text for start in self.starts]
        return batch, code | {"bounds": [ranges.values[bound].text for bound in self.bounds]}


def _with_narrowed(*routines: Unit | None) -> tuple[Unit, ...]:
    wide = [
        each for each in routines if isinstance(each, Multiply) and each.right == "copied" and each.tile.vectors > 1
    ]
    return *filter(None, routines), *(each.narrowed for each in wide)


@dataclass(frozen=True)
class Attention(KernelSpec):
    ops: tuple[Op, ...]
    scoring: Scoring
    pack_keys: Pack
    score: Multiply
    pack_values: Pack
    weigh: Multiply
    # For a block of few queries, if there can be one and the strides allow.
    dots: RowDots | Stream | None
    weigh_in_place: Multiply | None
    # The ops from here on are the epilogue.
    epilogue_start: int
    drops_nan: bool
    blind_is_nan: bool
    # The op that gives a query's sink, if it has one.
    sink: int | None
    # If its products are in shorts: what rounds queries and weights, a panel of keys, and one of values.
    shorten: tuple[ShortenRows, ShortenPanel, ShortenPanel] | None
    # If keys and values lie in pages, the op that gives the page in the place `slot` of the table.
    page: int | None
    with_masses: bool

    def callees(self) -> tuple[Unit, ...]:
        routines = self.pack_keys, self.score, self.pack_values, self.weigh, self.dots, self.weigh_in_place
        return _with_narrowed(*routines, *(self.shorten or ()))

    def source(self, kernel: Kernel, target: Target) -> str:
        emitter = Emitter(kernel, self.ops, self.score.tile.lanes, target)
        roots = effects(self.ops, self.epilogue_start)
        batch, code = self.scoring.code(Scope(emitter), roots)
        row, steps = epilogue(batch, roots, 1)
        if self.sink is not None:
            query = batch.inside(inner=Register("%inner"))
            query.hoist([self.sink])
            code["sink"] = query.take(), query.values[self.sink].text
        code["streams"] = isinstance(self.dots, Stream)
        if self.page is not None:
            listed = batch.inside(slot=Register("%slot"))
            listed.hoist([self.page])
            code["page"] = listed.take(), listed.values[self.page].text
        return emitter.render(
            "attention", row=row, step=steps, few_rows=_FEW_QUERIES, fewest_rows=_FEWEST_QUERIES, **code
        )


@dataclass(frozen=True)
class AttentionGradient(KernelSpec):
    ops: tuple[Op, ...]
    scoring: Scoring
    pack_keys: Pack
    score: Multiply
    # For the products of the cotangents with the values.
    pack_values: Pack
    pull: Multiply
    for_queries: tuple[Pack, Multiply]
    for_keys: tuple[Pack, Multiply]
    for_values: tuple[Pack, Multiply]

    def callees(self) -> tuple[Unit, ...]:
        sums = (*self.for_queries, *self.for_keys, *self.for_values)
        return _with_narrowed(self.pack_keys, self.score, self.pack_values, self.pull, *sums)

    def source(self, kernel: Kernel, target: Target) -> str:
        emitter = Emitter(kernel, self.ops, self.score.tile.lanes, target)
        return emitter.render("attention_gradient", **self.scoring.code(Scope(emitter), [])[1])


class _Lowering:
    """What lowering the two kernels has in common. `names` are those of the operands that are read through strides."""

    def __init__(self, group: Group, operands: AttentionOperands, names: tuple[str, ...], target: Target) -> None:
        (self.node,) = group.named(group.kind)
        self.dtype, self.body = self.node.dtype, KernelBody(group, _LOOPS)
        *batch, self.rows, self.depth = operands.queries.shape
        self.batch, self.key_count, self.columns = product(batch), operands.bias.shape[-1], operands.values.shape[-1]
        self.stored = {name: operand.dtype for name, operand in zip(names, self.node.operands, strict=False)}
        self.arguments: dict[str, Pointer | Length] = {"rows": self.rows, "key_count": self.key_count}
        self.strides: dict[str, tuple[Length, Length]] = {}
        starts = []
        for position, name in enumerate(names):
            pointer, start, down, across = self._operand(name, position)
            self.arguments |= {name: pointer, f"{name}_stride": down, f"{name}_step": across}
            self.strides[name] = down, across
            starts.append(start)
        self.row = lengths.index("outer", self.batch) * self.rows + lengths.index("inner", self.rows)
        self.scoring = self._scoring(operands, tuple(starts))
        may_be_short = self.node.name == "attention" and self.node.attributes.in_shorts
        self.in_shorts = may_be_short and self.strides["queries"][1] == 1 and lengths.at_most(self.depth, PART)
        self.dot = choose_dot(dtypes.int16 if self.in_shorts else self.dtype, target)
        self.float_dot = choose_dot(self.dtype, target)
        # How many keys a call sees is rarely known, and one tile for all lengths means one kernel.
        self.key_tile = choose_tile(_BLOCK_KEYS // 2, self.dot, target)
        for_bounds = (self.body.ops[op] for op in needed_for(self.body.ops, self.scoring.bounds, set()))
        is_causal = any(op.name == "index" and op.detail == "inner" for op in for_bounds)
        most = (_BLOCK_CAUSAL_QUERIES if is_causal else _BLOCK_QUERIES) * (2 if self.in_shorts else 1)
        blocks = ceil_div(maximum(self.rows, 1), most)
        if self.node.name == "attention":
            # Of a few units, an odd one would leave a thread idle.
            units = self.batch * blocks
            blocks += minimum(minimum(units % 2, maximum(_ENOUGH_UNITS - units, 0)), self.rows // _LEAST_HALVED)
        self.block_rows = ceil_div(maximum(self.rows, 1), blocks)

    def _operand(self, name: str, position: int) -> tuple[Pointer, int, Length, Length]:
        """As `matrix_operand`. In a pool, a batch entry starts with the page 0."""
        operand = self.node.operands[position]
        if operand.ndim == self.node.operands[0].ndim:
            return matrix_operand(self.body, self.node, position)
        base, (batch, rows, columns) = self.body.group.strided[self.node, position]
        self.arguments |= {f"{name}_page_stride": batch.strides[-1], "page_length": operand.shape[-2]}
        self.arguments["last_page"] = operand.shape[-3] - 1
        start = Strided(batch.shape[:-1], batch.strides[:-1]).at(lengths.index("outer", self.batch))
        return Pointer(base, batch.offset), self.body.integer(start), rows.strides[-1], columns.strides[-1]

    def _scoring(self, operands: AttentionOperands, starts: tuple[int, ...]) -> Scoring:
        body, dtype, row = self.body, self.dtype, self.row
        bounds = body.value(operands.first, row), body.value(operands.stop, row)
        scale = body.value(operands.scale, 0)
        score = body.add("multiply", dtype, body.add("given", dtype, detail="dot"), scale)
        if operands.cap is not None:
            cap = body.value(operands.cap, 0)
            score = body.add("multiply", dtype, cap, body.add("tanh", dtype, body.add("divide", dtype, score, cap)))
        bias = body.value(operands.bias, row * self.key_count + loop_index("key", self.key_count))
        if self.node.name == "attention" and self.node.attributes.bias_hides:
            zero, limit = (body.add("constant", dtype, detail=value) for value in (0.0, HIDING_BIAS))
            score = body.add("where", dtype, body.add("less_equal", dtypes.bool_, bias, limit), zero, score)
        return Scoring(starts, bounds, scale, body.add("add", dtype, score, bias))

    def dot_rows(self, left: str, right: str) -> tuple[Pack, Multiply]:
        """The routines for the products of the rows of two operands."""
        down, across = self.strides[right]
        pack = Pack.for_strides(self.key_tile.of(self.dtype), self.stored[right], across, down)
        return pack, Multiply(self.dot, self.key_tile, "rows", self.strides[left][1] == 1, "copied", self.dot.sums)

    def sum_rows(self, right: str, tile: Tile, transposed: bool = False) -> tuple[Pack, Multiply]:
        """The routines for weighted sums of an operand's rows."""
        pack = Pack.for_strides(tile.of(self.dtype), self.stored[right], *self.strides[right])
        return pack, Multiply(self.dot, tile, "rows", not transposed, "copied", self.dot.sums)

    def in_place(self, value_tile: Tile) -> tuple[RowDots | Stream | None, Multiply | None]:
        """The routines for few queries. Only `RowDots` sums in another order than many queries are summed in."""
        if lengths.at_most(_FEW_QUERIES + 1, self.rows):
            return None, None
        steps = {name: across for name, (_, across) in self.strides.items()}
        dots: RowDots | Stream | None = None
        if steps["queries"] == steps["keys"] == 1:
            dots = RowDots(self.float_dot, self.stored["keys"])
        elif self.strides["keys"][0] == 1:
            dots = Stream(self.float_dot, self.stored["keys"])
        if steps["values"] != 1 or not isinstance(self.columns, int) or self.columns % value_tile.lanes != 0:
            return dots, None
        # One row has enough sums in flight only if it takes most of a value at once.
        vectors = self.columns // value_tile.lanes
        most = max(n for n in range(1, _MOST_SUMS + 1) if vectors % n == 0)
        low_tile = Tile(self.dtype, value_tile.lanes, rows=1, vectors=most)
        return dots, Multiply(
            self.float_dot, low_tile, "rows", unit_step=True, right="in_place", stored=self.stored["values"]
        )

    def launch(self, spec: Any, units: Length, unit_rows: Length, score_stride: Length, **regions: Length) -> Launch:
        """`regions` are those of the scratch memory that only this kernel has, in elements."""
        size, rows = self.dtype.itemsize, self.block_rows
        regions |= {"peaks": rows, "masses": rows, "scores": (rows + MAX_ROWS) * score_stride}
        offsets, scratch = scratch_regions(
            firsts=rows * 8, stops=rows * 8, **{name: count * size for name, count in regions.items()}
        )
        per_task = maximum(_TASK_PRODUCTS // maximum(unit_rows * self.key_count * (self.depth + self.columns), 1), 1)
        arguments = self.arguments | offsets | {"block_rows": rows, "score_stride": score_stride, "depth": self.depth}
        arguments |= {"units": units, "units_per_task": per_task}
        sizes = {"columns": self.columns}
        if isinstance(spec, Attention) and spec.with_masses:
            sizes = {"columns": self.columns + 2, "features": self.columns}
        return self.body.launch(spec, ceil_div(units, per_task), sizes, arguments, scratch)


@lowers("attention")
def lower(group: Group, target: Target) -> Launch:
    (node,) = group.named("attention")
    attributes = node.attributes
    operands = AttentionOperands(*node.operands[: -1 if attributes.paged else None])
    operands = operands if attributes.capped else operands._replace(cap=None)
    shared = _Lowering(group, operands, ("queries", "keys", "values"), target)
    sink = None if operands.sinks is None else shared.body.value(operands.sinks, shared.row)
    page = None
    if attributes.paged:
        table = node.operands[-1]
        place = lengths.index("outer", shared.batch) * table.shape[-1] + lengths.index("slot", table.shape[-1])
        page = shared.body.value(table, place)
    epilogue_start = len(shared.body.ops)
    lower_epilogue(shared.body, [node])
    key_tile, value_tile = shared.key_tile, choose_tile(shared.columns, shared.dot, target)
    routines = (*shared.dot_rows("queries", "keys"), *shared.sum_rows("values", value_tile))
    block_keys, sum_stride = _BLOCK_KEYS // key_tile.width * key_tile.width, round_up(node.shape[-1], value_tile.width)
    blocks = ceil_div(shared.rows, shared.block_rows)
    shared.arguments |= {"blocks": blocks, "block_keys": block_keys, "sum_stride": sum_stride}
    in_place = shared.in_place(value_tile)
    panel = maximum(round_up(shared.depth, key_tile.lanes) * key_tile.width, block_keys * value_tile.width)
    regions, shorten = {"panel": panel, "sums": (shared.block_rows + MAX_ROWS) * sum_stride}, None
    if shared.in_shorts:
        shorten = ShortenRows(key_tile.lanes), ShortenPanel(routines[0].tile), ShortenPanel(routines[2].tile)
        regions |= {"panel_codes": panel, "panel_scales": max(key_tile.width, value_tile.width)}
        for name, depth in (("query", shared.depth), ("weight", block_keys)):
            shared.arguments[f"{name}_codes_stride"] = stride = in_odd_lines(ceil_div(depth, 2))
            regions |= {f"{name}_codes": shared.block_rows * stride, f"{name}_scales": shared.block_rows}
    rules: Any = attributes.drops_nan, attributes.blind_is_nan, sink, shorten, page, attributes.with_masses
    return shared.launch(
        Attention(tuple(shared.body.ops), shared.scoring, *routines, *in_place, epilogue_start, *rules),
        shared.batch * blocks,
        shared.block_rows,
        # A vector more than a block, since a row's last vector may start anywhere.
        block_keys + key_tile.lanes,
        **regions,
    )


@lowers("attention_gradient")
def lower_gradient(group: Group, target: Target) -> Launch:
    (node,) = group.roots
    queries, keys, values, _, *others = node.operands
    operands = AttentionOperands(queries, keys, values, *others, None)  # type: ignore[call-arg]
    shared = _Lowering(group, operands, ("queries", "keys", "values", "cotangents"), target)
    key_tile, depth, columns = shared.key_tile, shared.depth, shared.columns
    depth_tile, column_tile = (choose_tile(length, shared.dot, target) for length in (depth, columns))
    spec = AttentionGradient(
        tuple(shared.body.ops),
        shared.scoring,
        *shared.dot_rows("queries", "keys"),
        *shared.dot_rows("cotangents", "values"),
        shared.sum_rows("keys", depth_tile),
        shared.sum_rows("queries", depth_tile, transposed=True),
        shared.sum_rows("cotangents", column_tile, transposed=True),
    )
    depth_stride, column_stride = round_up(depth, depth_tile.width), round_up(columns, column_tile.width)
    shared.arguments |= {"results": Pointer(node), "result_size": node.shape[-1]}
    shared.arguments |= {"depth_stride": depth_stride, "column_stride": column_stride}
    score_stride, tall = round_up(shared.key_count, key_tile.width) + key_tile.lanes, shared.block_rows + MAX_ROWS
    deepest = maximum(maximum(depth, columns), maximum(shared.key_count, shared.block_rows))
    return shared.launch(
        spec,
        shared.batch,
        shared.rows,
        score_stride,
        slopes=tall * score_stride,
        query_sums=tall * depth_stride,
        key_sums=shared.key_count * depth_stride,
        value_sums=shared.key_count * column_stride,
        panel=round_up(deepest, key_tile.lanes) * max(key_tile.width, depth_tile.width, column_tile.width),
    )
