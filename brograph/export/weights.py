"""The file of weights that an exported object maps: a stamp, and then arrays at offsets that only the object knows."""

import hashlib
from typing import IO, NamedTuple

import numpy as np

from brograph.compiler import driver
from brograph.formats.bgx.container import Artifact
from brograph.ir.buffer import ALIGNMENT, bytes_of
from brograph.ir.node import Array
from brograph.programs.loading import mapped_value, mapped_weights
from brograph.runtime.plan import Plan

_MAGIC = b"\x89BGW\r\n\x1a\n"


class WeightFile(NamedTuple):
    # The bytes that the file starts with. They hold its digest, so the object can tell it from another model's.
    stamp: bytes
    size: int
    checksum: int
    # The offset of each of the plan's weights, and of each state's first value unless that is all zeros.
    weights: list[int]
    states: list[int | None]


def write_weights(file: IO[bytes], artifact: Artifact, plan: Plan) -> WeightFile:
    digest = hashlib.sha256()

    def add(array: Array) -> int:
        file.write(bytes(-file.tell() % ALIGNMENT))
        offset = file.tell()
        file.write(bytes_of(array))
        digest.update(bytes_of(array))
        return offset

    file.write(bytes(len(_MAGIC) + digest.digest_size))
    sources = mapped_weights(artifact)
    sources += [driver.folded(fold, [sources[source] for source in fold.sources]) for fold in plan.folds]
    weights = [add(sources[weight.source].borrow(weight.layout)) for weight in plan.weights]
    states = [add(mapped_value(artifact, each).borrow()) if each.forms else None for each in artifact.manifest.written]
    file.write(bytes(-file.tell() % ALIGNMENT))
    size, stamp = file.tell(), _MAGIC + digest.digest()
    file.seek(0)
    file.write(stamp)
    return WeightFile(stamp, size, _checksum(file), weights, states)


def _checksum(file: IO[bytes]) -> int:
    """The sum of each 64-bit word times an odd number for its place, which C can check with no library."""
    file.seek(0)
    total = count = 0
    while len(words := np.frombuffer(file.read(2**20), "<u8")):
        total += int(words @ (2 * np.arange(count, count + len(words), dtype=np.uint64) + 1))
        count += len(words)
    return total % 2**64
