"""How kernels cut their work into blocks, and their scratch memory into regions."""

from brograph.codegen.units import SCRATCH_HEADER
from brograph.ir.lengths import Length, ceil_div, maximum, minimum, round_up


def even_blocks(length: Length, largest: Length, multiple: int) -> Length:
    """The size, a positive multiple of `multiple`, that cuts `length` into the fewest blocks and makes them alike."""
    length = maximum(length, 1)
    return round_up(ceil_div(length, ceil_div(length, largest)), multiple)


def in_odd_lines(count: Length) -> Length:
    """A stride for so many 4-byte values: an odd number of cache lines, with room for a copy that runs over."""
    return round_up(count, 32) + 16


def is_at_most(length: Length, limit: Length) -> Length:
    """1 or 0, for a choice that a symbolic length leaves open until the call."""
    return minimum(limit // maximum(length, 1), 1)


def scratch_regions(**sizes: Length) -> tuple[dict[str, Length], Length]:
    """The argument `<name>_at` for each region of so many bytes, and the bytes that they all take."""
    offsets = {}
    end: Length = SCRATCH_HEADER
    for name, size in sizes.items():
        offsets[f"{name}_at"], end = end, end + round_up(size, SCRATCH_HEADER)
    return offsets, end
