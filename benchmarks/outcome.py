"""What a row's samples come to: paired ratios, the share of the machine's limit, and whether the goal is met."""

from dataclasses import dataclass

import numpy as np

from benchmarks.limits import Limits
from benchmarks.measure import Samples
from benchmarks.row import OURS, Metric, Row

# This close to the machine's limit there is little left to win, so being no slower than any peer meets the goal.
SHARE_THAT_SUFFICES = 0.85


@dataclass(frozen=True)
class Outcome:
    name: str
    metric: Metric
    samples: Samples
    medians: dict[str, float]
    best_peer: str
    ratio: float  # The median over the rounds of the best peer's figure divided by ours.
    ratio_quartiles: tuple[float, float]
    goal: float
    share_of_limit: float | None
    met: bool


def judge(row: Row, samples: Samples, limits: Limits) -> Outcome:
    medians = {name: float(np.median(values)) for name, values in samples.items()}
    ratios = {name: np.divide(values, samples[OURS]) for name, values in samples.items() if name != OURS}
    best_peer = min(ratios, key=lambda name: np.median(ratios[name]))
    low, ratio, high = np.quantile(ratios[best_peer], [0.25, 0.5, 0.75]).tolist()
    share = limits.seconds(row.work) / medians[OURS] if row.work else None
    met = ratio >= row.goal or (ratio >= 1 and share is not None and share >= SHARE_THAT_SUFFICES)
    return Outcome(row.name, row.metric, samples, medians, best_peer, ratio, (low, high), row.goal, share, met)
