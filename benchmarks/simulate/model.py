"""Plays the pool's way of sharing tasks on any number of cores.

A task takes as long as it did on one thread. Caches, and the distance between cores, count only through `STEP_SECONDS`.
"""

import heapq
import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

# What announcing a step and waiting for its end add to it.
STEP_SECONDS = 2e-6


class Launch(NamedTuple):
    name: str
    memory_bytes: int
    task_seconds: Sequence[float]


def seconds_on(launch: Launch, cores: int, bytes_per_second: float = math.inf) -> float:
    return STEP_SECONDS + max(_last_task_ends(launch.task_seconds, cores), launch.memory_bytes / bytes_per_second)


def _last_task_ends(tasks: Sequence[float], cores: int) -> float:
    """Each thread works through its own share from the front, and then takes from the back of the next that has any."""
    team = min(cores, len(tasks))
    shares = [deque(tasks[thread * len(tasks) // team : (thread + 1) * len(tasks) // team]) for thread in range(team)]
    free = [(0.0, thread, thread) for thread in range(team)]
    for _ in tasks:
        now, thread, owner = heapq.heappop(free)
        while not shares[owner]:
            owner = (owner + 1) % team
        seconds = shares[owner].popleft() if owner == thread else shares[owner].pop()
        heapq.heappush(free, (now + seconds, thread, owner))
    return max(free)[0]
