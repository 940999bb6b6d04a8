"""The Fourier transform. Each vector lane has a line of its own, so no butterfly needs a shuffle.

A group of lines is brought into scratch memory, transformed there in place by decimation in frequency, and written out.
That leaves the bins out of order, which costs nothing: a bin is a whole vector, and a table says where it is.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from brograph.codegen.emit.body import KernelBody, loop_index
from brograph.codegen.emit.emitter import PARTS, Emitter, Register, Scope, effects
from brograph.codegen.kernels.blocking import scratch_regions
from brograph.codegen.kernels.fourier.butterflies import Arithmetic, Pair
from brograph.codegen.lower import lowers
from brograph.codegen.target import Target
from brograph.codegen.types import Type
from brograph.codegen.units import Kernel, KernelSpec, Launch, Op, Pointer
from brograph.ir import dtypes, lengths
from brograph.ir.lengths import ceil_div
from brograph.ir.node import Array
from brograph.ir.primitives.fourier import (
    ALONG,
    ODD_RADICES,
    Fourier,
    bluestein,
    convolution_points,
    has_small_factors,
    roots_of_unity,
)
from brograph.ir.schedule.groups import Group

_TASK_POINTS = 2**13
# So many floats of each line are computed at a time, to be transposed while they are in the first-level cache.
_STAGED_FLOATS = 256


class Pass(NamedTuple):
    """Splits a transform of `radix * step` points into `radix` transforms of `step`."""

    radix: int
    step: int


def _passes(points: int) -> list[Pass]:
    eights, left = divmod((points & -points).bit_length() - 1, 3)
    # The last pass has no twiddle factors, which saves most where the radix is largest.
    radices = [4, 4] + [8] * (eights - 1) if left == 1 and eights else [2**left] * bool(left) + [8] * eights
    for radix in ODD_RADICES:
        while points % radix ** (radices.count(radix) + 1) == 0:
            radices.insert(0, radix)
    steps = points // np.cumprod(radices, dtype=np.int64)
    return [Pass(radix, int(step)) for radix, step in zip(radices, steps, strict=True)]


def _places(passes: list[Pass]) -> Array:
    """Where the passes leave each bin."""
    places = np.zeros(1, np.int64)
    for radix, step in reversed(passes):
        places = (places[:, None] + np.arange(radix) * step).ravel()
    return places


def _worked_points(points: int) -> int:
    return points if has_small_factors(points) else convolution_points(points)


def _tables(transform: Fourier, passes: list[Pass]) -> dict[str, Array]:
    """The kernel's constants, by their names in the template. Factors are computed in `float64` and rounded once."""
    points, inverse = transform.points, transform.inverse
    tables = {
        f"twiddles{level}": roots_of_unity(np.outer(np.arange(step), np.arange(1, radix)), radix * step, inverse)
        for level, (radix, step) in enumerate(passes[:-1])
    }
    places = _places(passes)
    if not has_small_factors(points):
        tables["chirp"], tables["filter"] = bluestein(points, inverse)
        # A second transform in the same direction is the inverse one, read backwards.
        tables["spectrum_places"], tables["convolved_places"] = places, places[-np.arange(points)]
        places = np.arange(points)
    # A real transform has one more bin, which is kept after the others.
    tables["places"] = places = np.append(places, points)
    if transform.real:
        places = np.arange(points + 1) if inverse else places
        # In the order of memory: neighbouring bins lie whole pages apart, where loads wait for each other's stores.
        bins = np.argsort(places[: points // 2 + 1])
        tables["low_places"], tables["high_places"] = places[bins], places[points - bins]
        tables["mirror"] = roots_of_unity(bins, transform.length, inverse) * (0.5j if inverse else -0.5j)
    return {name: table.astype("<c8" if table.dtype.kind == "c" else "<i4") for name, table in tables.items()}


@dataclass(frozen=True)
class Transforms(KernelSpec):
    ops: tuple[Op, ...]
    # The op that gives an element of the operand.
    element: int
    vector: Type
    transform: Fourier

    def source(self, kernel: Kernel, target: Target) -> str:
        emitter = Emitter(kernel, self.ops, self.vector.lanes, target)
        roots, dtype = [*effects(self.ops), self.element], self.ops[self.element].dtype
        entry = Scope(emitter)
        entry.hoist(roots)
        row = entry.inside(outer=Register("%outer"), inner=Register("%inner"))
        row.hoist(roots)
        step, element = {}, {}
        for part in PARTS:
            scope = row.in_vector_loop("lane", "lane", part)
            scope.run(roots)
            element[part] = scope.vector(scope.values[self.element], dtype)
            step[part] = scope.take()
        worked = _worked_points(self.transform.points)
        passes = _passes(worked)
        tables = _tables(self.transform, passes)
        return emitter.render(
            "fourier",
            entry=entry.take(),
            row=row.take(),
            step=step,
            element=element,
            element_type=self.vector.of(dtype),
            worked=worked,
            passes=passes,
            tables={name: (table.nbytes, "\\" + table.tobytes().hex("\\")) for name, table in tables.items()},
            staged=_STAGED_FLOATS,
            arithmetic=Arithmetic(self.vector, self.transform.inverse),
            Pair=Pair,
            pair=lambda name: Pair(f"%{name}.re", f"%{name}.im"),
            along=ALONG,
        )


@lowers("fourier")
def lower(group: Group, target: Target) -> Launch:
    (root,) = group.roots
    (x,), transform = root.operands, root.attributes
    outer, rows, span = x.shape
    body = KernelBody(group, ("outer", "inner", "lane"))
    position = (lengths.index("outer", outer) * rows + lengths.index("inner", rows)) * span + loop_index("lane", span)
    element = body.value(x, position)

    vector = Type(dtypes.float32, target.lanes(dtypes.float32))
    lines, worked = rows if transform.axis == ALONG else span, _worked_points(transform.points)
    groups = ceil_div(lines, vector.lanes)
    per_task = max(_TASK_POINTS // (worked * vector.lanes), 1)
    # The transposition fills whole squares, and so may run past the last point.
    work_bytes = (worked + vector.lanes) * 2 * target.vector_bytes
    offsets, scratch = scratch_regions(
        stage=_STAGED_FLOATS * target.vector_bytes, work=work_bytes, spare=work_bytes * (worked != transform.points)
    )
    arguments = {"result": Pointer(root), "lines": lines, "groups": groups, "units": outer * groups}
    return body.launch(
        Transforms(tuple(body.ops), element, vector, transform),
        ceil_div(outer * groups, per_task),
        {},
        arguments | {"units_per_task": per_task} | offsets,
        scratch,
    )
