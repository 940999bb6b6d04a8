"""Convolution with the channels first. It computes its own operand, pads it, and has the epilogue of a product."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from brograph.codegen.emit.body import KernelBody, loop_index
from brograph.codegen.emit.emitter import PARTS, Emitter, Register, Scope, effects
from brograph.codegen.kernels.blocking import even_blocks, scratch_regions
from brograph.codegen.kernels.convolution.lines import FETCHED_BYTES, Combine, Correlate, Shuffle
from brograph.codegen.kernels.convolution.stencil import lower_stencil
from brograph.codegen.kernels.epilogue import epilogue, foreseeable, lower_epilogue, wanted_rows
from brograph.codegen.kernels.products.dots import choose_dot
from brograph.codegen.kernels.products.tiles import CACHE_LINE, Tile
from brograph.codegen.lower import lowers
from brograph.codegen.target import Target
from brograph.codegen.types import Type
from brograph.codegen.units import Kernel, KernelSpec, Launch, Op, Pointer, Unit
from brograph.ir import lengths
from brograph.ir.indexing import without_reshapes
from brograph.ir.lengths import Length, ceil_div, estimate, maximum, minimum, product, round_up
from brograph.ir.node import Node
from brograph.ir.primitives.convolutions.planar import is_stencil
from brograph.ir.schedule.groups import Group
from brograph.ir.sliding import Slide

# Each vector of a tile takes a general register for its address.
_MAX_VECTORS = 8
# A unit's sums and what it stages stay in the L2 cache, and what one strip reads at a time in the L1 cache.
_SUMS_BYTES = 2**17
_STAGED_BYTES = 3 * 2**16
_STRIP_BYTES = 20 * 2**10
_MAX_DEPTH = 512
_BLOCK_PLACES = 1024
# Up to so many outputs are summed at once, so that nothing staged has to be kept. More are taken in smaller blocks.
_SINGLE_BLOCK_OUTPUTS = 64
_BLOCK_OUTPUTS = 24
# Units are smaller where that is needed to keep many threads busy to the end, and even wasteful to keep a few.
_ENOUGH_UNITS = 16
_FEW_UNITS = 4
_MIN_BLOCK_PLACES = 96
_MIN_SHARE = 12
_MAX_WANTED = 2048
# Staging fetches a later input, of which the CPU sees too little to foresee it. That is at least so many places on.
_AHEAD_PLACES = 384
# In multiply-adds: what is worth handing to another thread, moving a value in or out, and what repays staging one.
_TASK_PRODUCTS = 2**17
_MOVE_PRODUCTS = 8
_STAGED_USES = 128


class _Axis(NamedTuple):
    """An axis in *turns*. Each reads `step` positions further on than the one before, and gives `spread` results.

    It is staged as `planes` copies, so that a tap reads consecutive places in consecutive turns: place `i` of copy `p`
    holds position `origin + i * step + p`. Each of `phases` has taps of its own, and adds to one of `sums` for a turn.
    """

    given: Length
    made: Length
    origin: Length
    # How many more places than turns a copy has, and how many more positions the turns read than they step over.
    halo: Length
    beyond: Length
    taps: int
    # How far apart the taps of a phase are.
    lag: int
    step: int = 1
    spread: int = 1
    planes: int = 1
    phases: int = 1
    sums: int = 1
    # In Winograd's form, so many neighbouring turns have their positions interleaved.
    run: int = 1
    # In a transposed convolution, the first tap of phase `p` adds to result `p * dilation + skew`, counted over turns.
    dilation: int = 1
    skew: Length = 0

    @classmethod
    def plain(cls, slide: Slide, given: Length, made: Length) -> "_Axis":
        size, step, dilation, before, _ = slide
        halo, planes = (slide.reach - 1) // step, min(step, slide.reach)
        return cls(given, made, -before, halo, slide.reach - step, size, dilation, step, planes=planes)

    @classmethod
    def transposed(cls, slide: Slide, given: Length, made: Length) -> "_Axis":
        size, spread, dilation, before, _ = slide
        skew = -before % spread
        halo = (slide.reach - 1 + skew) // spread
        axis = cls(given, made, -(-before // spread) - halo, halo, halo, size, slide.lag, spread=spread, sums=spread)
        return axis._replace(phases=min(size, slide.period), dilation=dilation, skew=skew)

    def in_tiles(self, side: int, points: int, chunks: int) -> "_Axis":
        halo = chunks * self.lag
        axis = self._replace(halo=halo, beyond=halo * side, taps=chunks * points, run=self.lag)
        return axis._replace(step=side, spread=side, planes=points, phases=points, sums=points)

    @property
    def turns(self) -> Length:
        return ceil_div(self.made, self.spread * self.run) * self.run

    def idle_taps(self) -> tuple[Length, Length]:
        """How many of a plain axis's first taps, and of its last, meet only padding, as in a very thin image."""
        last_turn = self.origin + (self.made - 1) * self.step
        reaching = ceil_div(self.given - self.origin, self.lag)
        return maximum(ceil_div(-last_turn, self.lag), 0), maximum(self.taps - reaching, 0)

    def arguments(self, name: str, blocks: Length, multiple: int) -> dict[str, Length]:
        fields = "given", "made", "origin", "halo", "lag", "planes", "phases", "dilation", "skew", "turns", "taps"
        values = {field: getattr(self, field) for field in fields}
        values |= {"fewest": self.taps // self.phases, "longer": self.taps % self.phases}
        values |= {"blocks": blocks, "multiple": multiple, "multiples": ceil_div(self.turns, multiple)}
        return {f"{name}_{field}": value for field, value in values.items()}


@dataclass(frozen=True)
class Planar(KernelSpec):
    ops: tuple[Op, ...]
    # The op that gives the operand at `column` of `line` of `plane`.
    operand: int
    correlate: Correlate
    transposed: bool
    # Down and across.
    steps: tuple[int, int]
    spreads: tuple[int, int]
    # Whether no tap adds to some of a turn's results.
    has_gaps: bool
    # What a staged line goes through, and what its sums do.
    deal: Shuffle | None
    evaluate: Combine | None
    interpolate: Combine | None
    weave: Shuffle | None

    def callees(self) -> tuple[Unit, ...]:
        return tuple(filter(None, (self.correlate, self.deal, self.evaluate, self.interpolate, self.weave)))

    def source(self, kernel: Kernel, target: Target) -> str:
        tile = self.correlate.tile
        emitter = Emitter(kernel, self.ops, tile.lanes, target)
        entry, roots = Scope(emitter), effects(self.ops)
        entry.hoist([*roots, self.operand])
        scopes = {"entry": entry}
        for name, around, wanted in (
            ("plane", "entry", [self.operand]),
            ("line", "plane", [self.operand]),
            ("outer", "entry", roots),
        ):
            scopes[name] = scopes[around].inside(**{name: Register(f"%{name}")})
            scopes[name].hoist(wanted)
        reads = {}
        for part in PARTS:
            scope = scopes["line"].in_vector_loop("column", "column", part)
            scope.hoist([self.operand])
            value = scope.vector(scope.values[self.operand], tile.dtype)
            reads[part] = scope.take(), value
        later, fetched = self._later_reads(scopes)
        touched = entry.inside(outer=Register("%touched"))
        corners, stored = wanted_rows(touched, "%y.made.start", "%y.made.second", "%x.made.start")
        row, step = epilogue(scopes["outer"], roots, 1)
        code = {name: scope.take() for name, scope in scopes.items()}
        values = {"code": code, "reads": reads, "row": row, "step": step, "corners": corners, "wanted": stored}
        values |= {"later": later, "fetched": fetched}
        sizes = {"line": CACHE_LINE // tile.dtype.itemsize, "piece": FETCHED_BYTES, "ahead": _AHEAD_PLACES}
        return emitter.render("planar", **sizes, **values)

    def _later_reads(self, scopes: dict[str, Scope]) -> tuple[dict[str, str], dict[str, list[tuple[Type, str, str]]]]:
        """Code for each loop that finds where the operand is read in plane `%later`, and those places."""
        loads, code, scope = list(foreseeable(self.ops, "column")), {}, scopes["entry"]
        for index, register in (("plane", "%later"), ("line", "%line")):
            scope = scope.inside(**{index: Register(register)})
            scope.hoist(op.operands[0] for op in loads)
            code[index] = scope.take()
        word, places = scope.emitter.word, {}
        for part in PARTS:
            step = scope.inside(column=Register(f"%column.{part}"))
            step.hoist(op.operands[0] for op in loads)
            code[part] = step.take()
            places[part] = [(Type(op.dtype), str(word[op.detail]), step.values[op.operands[0]].text) for op in loads]
        return code, places


def _widest_tile(rows: int, node: Node, target: Target) -> Tile:
    """Beside the sums, the registers hold the shorter side of the tile and one vector of the longer."""
    free = target.registers - (1 if target.registers > 16 or "fma" in target.features else 2)
    vectors = max(each for each in range(1, _MAX_VECTORS + 1) if rows * each + min(rows, each) <= free)
    return Tile(node.dtype, target.lanes(node.dtype), rows, vectors)


def _body(group: Group, node: Node, down: _Axis, across: _Axis) -> tuple[KernelBody, int]:
    x, body = node.operands[0], KernelBody(group, ("plane", "line", "column", "outer", "inner", "lane"))
    line = lengths.index("plane", product(x.shape[:2])) * down.given + lengths.index("line", down.given)
    operand = body.value(x, line * across.given + loop_index("column", across.given))
    lower_epilogue(body, [node], (product(node.shape[:2]), down.made, across.made))
    return body, operand


def _axes(group: Group, node: Node) -> tuple[_Axis, _Axis]:
    """An image whose pixels are convolved one by one is a single line, unless finding them would take divisions."""
    attributes, given, made = node.attributes, node.operands[0].shape[2:], node.shape[2:]
    single = _Axis.plain(Slide(1), 1, 1)
    down, across = [
        single,
        *map(_Axis.transposed if attributes.transposed else _Axis.plain, attributes.slides, given, made),
    ][-2:]
    if attributes.matrices:
        return down, across.in_tiles(attributes.side, attributes.points, attributes.taps[-1])
    if given == made and all(slide == Slide(1) for slide in attributes.slides):
        line = _Axis.plain(Slide(1), product(made), product(made))
        body, _ = _body(group, node, single, line)
        if not body.divisors["column"] and not body.divisors["lane"]:
            return single, line
    return down, across


class _Blocks(NamedTuple):
    """The most that is multiplied at a time."""

    places: int
    outputs: int
    inputs: int


def _blocks(inputs: int, outputs: int, down: _Axis, across: _Axis, tile: Tile) -> _Blocks:
    planes, sums, itemsize = down.planes * across.planes, down.sums * across.sums, tile.dtype.itemsize
    is_single = outputs <= _SINGLE_BLOCK_OUTPUTS and outputs * sums * _MIN_BLOCK_PLACES * itemsize <= _SUMS_BYTES
    block_outputs = estimate(even_blocks(outputs, outputs if is_single else _BLOCK_OUTPUTS, tile.rows))
    places = min(_SUMS_BYTES // (block_outputs * sums * itemsize), _BLOCK_PLACES)
    places = places if is_single else min(places, _STAGED_BYTES // (inputs * planes * itemsize))
    places = round_up(max(places, _MIN_BLOCK_PLACES, across.run), tile.width)

    taps = -(-down.taps // down.phases), -(-across.taps // across.phases)
    read = tile.width * itemsize + CACHE_LINE
    line_bytes = min(taps[1] * read, -(-across.planes // across.phases) * (read + estimate(across.halo) * itemsize))
    most_inputs = min(_STRIP_BYTES // (taps[0] * line_bytes), _MAX_DEPTH // math.prod(taps))
    most_inputs = min(most_inputs, _STAGED_BYTES // (planes * places * itemsize)) if is_single else most_inputs
    return _Blocks(places, block_outputs, estimate(even_blocks(inputs, max(most_inputs, 1), 1)))


class _Cuts(NamedTuple):
    """Into how many parts the lines, the turns of a line and a group's outputs are cut. The kernel makes them alike."""

    down: Length
    across: Length
    shares: Length
    # The turns of a line are cut at multiples of this.
    multiple: int
    # No unit has more.
    lines: Length
    span: Length


def _multiple(across: _Axis, tile: Tile, wanted: int, most: int) -> int:
    """A cut must leave whole runs, and whole vectors of results, since the epilogue may have no code for others."""
    multiples = [math.lcm(across.run, each) for each in (wanted, tile.lanes // math.gcd(tile.lanes, across.spread))]
    return multiples[multiples[0] > most]


def _cuts(node: Node, down: _Axis, across: _Axis, tile: Tile, most: int) -> _Cuts:
    groups, bundles, depth, bundle = map(estimate, node.operands[1].shape)
    staged = estimate(node.operands[0].shape[1]) // groups * down.planes * across.planes * (1 + (across.step > 1))
    # Outputs are shared out first, for as long as each unit still repays what it stages.
    repaying = -(-_STAGED_USES * staged // (depth + down.sums * across.sums * _MOVE_PRODUCTS))
    free_shares, most_shares = (
        1 << max(bundles * bundle // outputs, 1).bit_length() - 1 for outputs in (max(repaying, _MIN_SHARE), _MIN_SHARE)
    )
    images, places = maximum(node.shape[0] * groups, 1), maximum(down.turns * across.turns, 1)
    # Even numbers, since a few units would otherwise leave one of two threads idle.
    needed = minimum(2 * ceil_div(places, 2 * most), 2 * ceil_div(places, most) - 1)
    # Threads fight over the cache line at each cut of each result, which sharing out the outputs avoids.
    least = _MIN_BLOCK_PLACES * max(bundles * bundle // staged, 1)
    useful = minimum(ceil_div(_ENOUGH_UNITS // free_shares or 1, images), places // (2 * least) * 2)
    parts = maximum(needed, useful)
    cuts: tuple[Length, Length]
    if down.turns == 1:
        multiple = _multiple(across, tile, tile.width, most)
        longest, cuts = most, (1, minimum(parts, ceil_div(across.turns, multiple)))
    else:
        # A block of few lines would stage mostly those around it.
        multiple = _multiple(across, tile, tile.lanes, _MIN_BLOCK_PLACES)
        longest = max(most // (1 + estimate(down.halo)), _MIN_BLOCK_PLACES, multiple)
        columns = ceil_div(across.turns, longest)
        cuts = minimum(ceil_div(parts, maximum(columns, 1)), down.turns), columns
    earlier = (_ENOUGH_UNITS - 1) // (images * parts)
    shares = maximum(minimum(earlier + 1, free_shares), minimum(earlier * _FEW_UNITS // _ENOUGH_UNITS + 1, most_shares))
    lines = minimum(down.turns, most // minimum(maximum(across.turns, 1), longest // 2) + 1)
    return _Cuts(*cuts, shares, multiple, lines, minimum(across.turns, longest + multiple))


def _spec(body: KernelBody, operand: int, node: Node, down: _Axis, across: _Axis, correlate: Correlate) -> Planar:
    vector, matrices = correlate.tile.vector, node.attributes.matrices
    return Planar(
        tuple(body.ops),
        operand,
        correlate,
        node.attributes.transposed,
        (down.step, across.step),
        (down.spread, across.spread),
        has_gaps=down.phases * across.phases < down.sums * across.sums,
        deal=Shuffle(vector, across.step, across.run, min(across.planes, across.step)) if across.step > 1 else None,
        evaluate=Combine(vector, matrices[0], across.step, across.run) if matrices else None,
        interpolate=Combine(vector, matrices[1], across.sums, 0) if matrices else None,
        weave=Shuffle(vector, across.spread, across.run, None) if across.spread > 1 else None,
    )


@lowers("planar")
def lower(group: Group, target: Target) -> Launch:
    (node,) = group.named("planar")
    x, weight = node.operands
    groups, bundles, depth, bundle = map(estimate, weight.shape)
    inputs, outputs = estimate(x.shape[1]) // groups, estimate(node.shape[1]) // groups
    slides, transposed, _, matrices = node.attributes
    if bundle == outputs and not matrices and is_stencil(slides, transposed, inputs, outputs):
        return lower_stencil(group, node, target)
    tile = _widest_tile(bundle, node, target)
    down, across = _axes(group, node)
    body, operand = _body(group, node, down, across)
    blocks = _blocks(inputs, outputs, down, across, tile)
    cuts = _cuts(node, down, across, tile, blocks.places)
    sums, is_kept = down.sums * across.sums, blocks.outputs < outputs
    place_products = outputs * (depth + sums * _MOVE_PRODUCTS) + inputs * _MOVE_PRODUCTS
    units = product((node.shape[0], groups, cuts.down, cuts.across, cuts.shares))
    worthwhile = product((node.shape[0], groups, down.turns, across.turns, place_products)) // (2 * _TASK_PRODUCTS) * 2
    tasks = minimum(units, maximum(worthwhile, 1))

    arguments: dict[str, Pointer | Length] = {"weights": Pointer(without_reshapes(weight)), "x_beyond": across.beyond}
    arguments |= down.arguments("y", cuts.down, 1) | across.arguments("x", cuts.across, cuts.multiple)
    arguments |= {"groups": groups, "inputs": inputs, "outputs": outputs, "bundles": bundles, "depth": depth}
    arguments |= {"block_inputs": blocks.inputs, "block_outputs": blocks.outputs, "is_kept": int(is_kept)}
    arguments |= {"sums": sums, "shares": cuts.shares, "units": units, "tasks": tasks, "run": across.run}
    before, after = (0, 0) if transposed else down.idle_taps()
    arguments |= {"y_idle_before": before, "y_idle": minimum(before + after, down.taps)}
    arguments["most_wanted"] = _MAX_WANTED
    arguments["passes"] = ceil_div(inputs, blocks.inputs) * down.phases * across.phases
    arguments["aligned"] = math.lcm(tile.lanes, across.run)
    # These bound the strides that the kernel works out, with all that it adds to them.
    pitch, slack = cuts.span + across.halo, tile.width + across.run + 3 * CACHE_LINE
    plane, row = (cuts.lines + down.halo) * pitch + slack, cuts.lines * pitch + slack
    regions = {
        # The vectors that fill the last tile may each lie in a further line.
        "staged": (inputs if is_kept else blocks.inputs) * down.planes * across.planes * plane + tile.vectors * pitch,
        "sums": sums * blocks.outputs * row,
        "whole": across.step * plane + down.spread * across.spread * row,
        "dealt": across.step * plane,
    }
    sizes = {name: (size + slack) * node.dtype.itemsize for name, size in regions.items()}
    offsets, scratch = scratch_regions(
        wanted=_MAX_WANTED * 8 + 8, offsets=blocks.inputs * down.taps * across.taps * 16, **sizes
    )
    spec = _spec(body, operand, node, down, across, Correlate(choose_dot(node.dtype, target), tile))
    return body.launch(spec, tasks, {"columns": across.made}, arguments | offsets, scratch)
