"""The process-wide counters behind `brograph.stats`."""

from dataclasses import dataclass


@dataclass(slots=True)
class Counters:
    traces: int = 0
    kernels_compiled: int = 0
    cache_hits: int = 0
    kernel_launches: int = 0
    eager_ops: int = 0


# CPython switches threads only at calls and backward jumps, so `counters.name += n` loses no count.
counters = Counters()
