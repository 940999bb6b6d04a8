"""Attention in tiles, with a running softmax: the scores of a block of queries never leave the cache."""

import math
from dataclasses import dataclass

from brograph.codegen.body import Body, loop_index
from brograph.codegen.emit import PARTS, Emitter, Form, Scope, Value, effects
from brograph.codegen.kernels.matmul import epilogue, even_blocks, lower_epilogue, matrix_operand, scratch_regions
from brograph.codegen.kernels.tiles import Multiply, Pack, choose_tile
from brograph.codegen.target import Target
from brograph.codegen.units import Kernel, Launch, Op, Pointer, Unit
from brograph.ir import lengths
from brograph.ir.groups import Group
from brograph.ir.lengths import Length, ceil_div, maximum, product, round_up
from brograph.ir.node import Node
from brograph.ir.primitives.products import AttentionOperands

# Keys and values are packed once for each block of queries, but a causal mask saves more with small blocks.
_BLOCK_QUERIES = 128
_BLOCK_KEYS = 256
_TASK_PRODUCTS = 2**16


@dataclass(frozen=True)
class Attention:
    ops: tuple[Op, ...]
    pack_keys: Pack
    score: Multiply
    pack_values: Pack
    weigh: Multiply
    # The ops that give where this batch entry's queries, keys and values start, a query's range of keys, and a score.
    starts: tuple[int, ...]
    bounds: tuple[int, int]
    final_score: int
    # The ops from here on are the epilogue.
    epilogue_start: int

    def callees(self) -> tuple[Unit, ...]:
        return self.pack_keys, self.score, self.pack_values, self.weigh

    def source(self, kernel: Kernel, target: Target) -> str:
        emitter = Emitter(kernel, self.ops, self.score.tile.lanes, target)
        roots = effects(self.ops, self.epilogue_start)
        entry = Scope(emitter)
        entry.hoist([*roots, self.final_score, *self.bounds])
        batch = entry.inside(outer=Value("%outer"))
        batch.hoist([*roots, self.final_score, *self.bounds, *self.starts])
        ranges = batch.inside(inner=Value("%ranged"))
        ranges.hoist(self.bounds)
        query = batch.inside(inner=Value("%query"))
        query.hoist([self.final_score])
        scores = {}
        for part in PARTS:
            step = query.in_vector_loop("key", "key", part, dot=Value(f"%dot.{part}", Form.VARYING))
            step.hoist([self.final_score])
            scores[part] = (step.take(), step.values[self.final_score].text)
        row, steps = epilogue(batch, roots, 1)
        return emitter.render(
            "attention",
            entry=entry.take(),
            batch=batch.take(),
            starts=[batch.values[start].text for start in self.starts],
            ranges=ranges.take(),
            bounds=[ranges.values[bound].text for bound in self.bounds],
            query=query.take(),
            scores=scores,
            row=row,
            step=steps,
            hidden=-math.inf,
            block_keys=_block_keys(self.score),
            score_stride=_score_stride(self.score),
        )


def lower(group: Group, target: Target) -> Launch:
    (node,) = group.named("attention")
    operands = AttentionOperands(*node.operands)
    *batch, rows, columns = node.shape
    key_count, depth = operands.keys.shape[-2:]
    body = Body(group, ("outer", "inner", "key", "lane"))
    queries, keys, values = (matrix_operand(body, node, position) for position in range(3))
    row = lengths.index("outer", product(batch)) * rows + lengths.index("inner", rows)
    bounds = body.value(operands.first, row), body.value(operands.stop, row)
    final_score = _score(body, node, row * key_count + loop_index("key", key_count))
    epilogue_start = len(body.ops)
    lower_epilogue(body, [node])

    dtype = node.dtype
    # How many keys a call sees is rarely known, and one tile for all lengths means one kernel.
    key_tile, value_tile = choose_tile(_BLOCK_KEYS // 2, dtype, target), choose_tile(columns, dtype, target)
    spec = Attention(
        tuple(body.ops),
        Pack.for_strides(key_tile, operands.keys.dtype, keys[3], keys[2]),
        Multiply(key_tile, dtype, queries[3] == 1, prefetch=False),
        Pack.for_strides(value_tile, operands.values.dtype, values[2], values[3]),
        Multiply(value_tile, dtype, True, prefetch=False),
        (queries[1], keys[1], values[1]),
        bounds,
        final_score,
        epilogue_start,
    )
    block_rows = even_blocks(rows, _BLOCK_QUERIES, 1)
    blocks = ceil_div(rows, block_rows)
    units = product(batch) * blocks
    per_task = maximum(_TASK_PRODUCTS // maximum(block_rows * key_count * (depth + columns), 1), 1)
    arguments: dict[str, Pointer | Length] = {"rows": rows, "key_count": key_count, "depth": depth}
    for name, (pointer, _, down, across) in {"queries": queries, "keys": keys, "values": values}.items():
        arguments |= {name: pointer, f"{name}_stride": down, f"{name}_step": across}
    arguments |= {"block_rows": block_rows, "blocks": blocks, "units": units, "units_per_task": per_task}

    tall, sum_stride = block_rows + max(key_tile.rows, value_tile.rows), round_up(columns, value_tile.width)
    panel = maximum(round_up(depth, key_tile.lanes) * key_tile.width, _block_keys(spec.score) * value_tile.width)
    offsets, scratch = scratch_regions(
        firsts=block_rows * 8,
        stops=block_rows * 8,
        peaks=block_rows * dtype.itemsize,
        masses=block_rows * dtype.itemsize,
        scores=tall * _score_stride(spec.score) * dtype.itemsize,
        sums=tall * sum_stride * dtype.itemsize,
        panel=panel * dtype.itemsize,
    )
    arguments["sum_stride"] = sum_stride
    return body.launch(spec, ceil_div(units, per_task), {"columns": columns}, arguments | offsets, scratch)


def _score(body: Body, node: Node, position: Length) -> int:
    operands, dtype = AttentionOperands(*node.operands), node.dtype
    score = body.add("multiply", dtype, body.add("given", dtype, detail="dot"), body.value(operands.scale, 0))
    if node.attributes.capped:
        cap = body.value(operands.cap, 0)
        score = body.add("multiply", dtype, cap, body.add("tanh", dtype, body.add("divide", dtype, score, cap)))
    return body.add("add", dtype, score, body.value(operands.bias, position))


def _block_keys(score: Multiply) -> int:
    return _BLOCK_KEYS // score.tile.width * score.tile.width


def _score_stride(score: Multiply) -> int:
    """A vector more than a block, since a row's last vector may start anywhere."""
    return _block_keys(score) + score.tile.lanes
