"""`python -m benchmarks.sweep --seed 1 --count 500` lists the draws that do worst against ONNX Runtime."""

import argparse
import statistics
import sys
from itertools import islice

from benchmarks.sweep.draws import KINDS, draw, draws
from benchmarks.sweep.timing import Timing, measure, prepare

BATCH = 20
"""How many draws are prepared, and so held in memory, before they are timed."""

CLIFF = 0.7


def report(timings: list[Timing], worst: int) -> None:
    for each in sorted(timings, key=lambda each: each.ratio)[:worst]:
        print(each)
    print(f"\n{'kind':12} draws  median  worst  at 1.0x  under {CLIFF}x")
    for kind in [*KINDS, "all"]:
        if ratios := [each.ratio for each in timings if kind in (each.draw.kind, "all")]:
            level, cliffs = statistics.mean(each >= 1 for each in ratios), sum(each < CLIFF for each in ratios)
            median = statistics.median(ratios)
            print(f"{kind:12} {len(ratios):5} {median:7.2f} {min(ratios):6.2f} {level:8.0%} {cliffs:11}")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=500)
    parser.add_argument("--kind", type=lambda text: text.split(","), help=f"some of {','.join(KINDS)}")
    parser.add_argument("--only", type=lambda text: map(int, text.split(",")), help="the draws with these numbers")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--worst", type=int, default=25, help="how many draws to list")
    options = parser.parse_args()
    if unknown := set(options.kind or ()) - KINDS.keys():
        parser.error(f"no kind is called {min(unknown)}")
    chosen = islice(draws(options.seed, options.kind), options.count)
    if options.only:
        chosen = islice((draw(options.seed, index) for index in options.only), None)
    timings, failures = [], 0
    while batch := list(islice(chosen, BATCH)):
        pairs = []
        for each in batch:
            try:
                pairs.append(prepare(each, options.threads))
            except Exception as error:
                failures += 1
                print(f"FAILED {each}: {type(error).__name__}: {error}", flush=True)
        timings += measure(pairs)
    report(timings, options.worst)
    if failures:
        print(f"{failures} failed, and are not counted above")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
