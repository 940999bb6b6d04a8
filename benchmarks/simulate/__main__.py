"""Predicts the time of programs on many cores from their tasks' measured times, and names the steps that limit it."""

import argparse
import math
from collections import defaultdict

from benchmarks.simulate.model import Launch, seconds_on
from benchmarks.simulate.tasks import measure
from benchmarks.simulate.workloads import WORKLOADS

REAL_THREADS = 2


def report(launches: list[Launch], work: float, cores: int, bytes_per_second: float, listed: int) -> None:
    """`work` is the time on one thread, so what shards do twice is no use of a core."""
    total, idle = 0.0, defaultdict[tuple[str, int], list[float]](list)
    for launch in launches:
        total += (seconds := seconds_on(launch, cores, bytes_per_second))
        idle[launch.name, len(launch.task_seconds)].append(seconds - sum(launch.task_seconds) / cores)
    print(f"  {cores} cores: {total * 1e3:.2f} ms, using {work / cores / total:.0%} of them")
    for (name, tasks), losses in sorted(idle.items(), key=lambda item: -sum(item[1]))[:listed]:
        print(f"    {sum(losses) / total:6.1%} lost in {len(losses):3} steps of {tasks:4} tasks: {name}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.simulate", description=__doc__)
    parser.add_argument("-k", dest="patterns", action="append", metavar="PATTERN", help=f"in {', '.join(WORKLOADS)}")
    parser.add_argument("--cores", type=int, nargs="+", default=[16, 64], metavar="N")
    parser.add_argument("--bandwidth", type=float, default=math.inf, metavar="GB/S", help="default: no limit")
    parser.add_argument("--steps", type=int, default=3, metavar="N", help="how many of the limiting steps to name")
    parser.add_argument("--runs", type=int, default=9, metavar="N", help="a task's time is the median of so many")
    args = parser.parse_args()
    for name, make in WORKLOADS.items():
        if any(pattern in name for pattern in args.patterns or [""]):
            by_cores, real, real_bandwidth = measure(*make(), REAL_THREADS, [1, *args.cores], args.runs)
            launches, work = by_cores[REAL_THREADS], sum(sum(launch.task_seconds) for launch in by_cores[1])
            predicted = sum(seconds_on(launch, REAL_THREADS, real_bandwidth) for launch in launches)
            print(f"{name}: {len(launches)} steps, {sum(len(each.task_seconds) for each in launches)} tasks")
            print(f"  {REAL_THREADS} real threads: {real * 1e3:.2f} ms, and predicted {predicted / real - 1:+.0%}")
            for cores in args.cores:
                report(by_cores[cores], work, cores, args.bandwidth * 1e9, args.steps)


if __name__ == "__main__":
    main()
