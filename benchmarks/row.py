"""What a benchmark is: one piece of work, the sides that do it, and the goal."""

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from numpy.typing import ArrayLike

OURS = "brograph"

Run = Callable[[], ArrayLike]
"""Does the work once, and returns the result that the sides must agree on."""

Setup = Callable[[int], Run]
"""Given the number of threads, prepares one side in that side's own process.

It is pickled, so it is a module's function or a `partial` of one. It imports its library itself, so that no side pays
for another's.
"""


class Metric(enum.Enum):
    TIME = "time"  # of a call, once warm
    FIRST_CALL = "first call"  # the time of the first call, in a new process with empty caches
    PEAK_MEMORY = "peak memory"  # of a new process with empty caches, through its setup and several calls
    CHILDREN_MEMORY = "children's memory"  # of all the processes that the setup leaves running; shared pages count once


@dataclass(frozen=True)
class Work:
    """What no implementation can avoid: the products' FLOPs in direct form, and reading weights from memory."""

    flops: int
    weight_bytes: int = 0


@dataclass(frozen=True)
class Row:
    name: str
    # Called only if the row is chosen, and in the harness's process, so this is the place to download.
    sides: Callable[[], dict[str, Setup]]
    # The least ratio of the best peer's figure to ours. Above 1, we must be faster or smaller.
    goal: float = 1.0
    metric: Metric = Metric.TIME
    # None where the machine sets no limit, as for work that fits in cache.
    work: Work | None = None
    # How far results may differ, as a share of the largest value.
    tolerance: float = 1e-5
    # What is compared in place of a result, where equally right ones differ in detail.
    summary: Callable[[Any], Any] | None = None
    # Peers that are left out, with a note, if they cannot be set up for the work or give another result.
    optional: tuple[str, ...] = ()
    # Fewer than the default, for work that takes seconds.
    rounds: int | None = None
