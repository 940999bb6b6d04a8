"""Measures brograph against its peers. Exits with 1 if a side fails or disagrees; a missed goal is only reported."""

import argparse
import os
import sys
from pathlib import Path

from benchmarks import report
from benchmarks.limits import measure_limits
from benchmarks.measure import DEFAULT_ROUNDS, measure
from benchmarks.outcome import judge
from benchmarks.process import SideError
from benchmarks.rows import all_rows


def main() -> int:
    parser = _parser()
    args = parser.parse_args()
    rows = [row for row in all_rows() if any(pattern in row.name for pattern in args.patterns or [""])]
    if not rows:
        parser.error(f"no row matches; the rows are {', '.join(row.name for row in all_rows())}")
    if args.json and (args.json.is_dir() or not args.json.parent.is_dir()):
        parser.error(f"--json must name a file in a folder that exists, not {args.json}")

    limits = measure_limits(args.threads)
    print(report.heading(args.threads, limits), flush=True)
    outcomes, failures = [], {}
    for row in rows:
        try:
            outcomes.append(judge(row, measure(row, args.threads, args.rounds), limits))
            print(report.line(outcomes[-1]), flush=True)
        except (SideError, ImportError, OSError) as error:  # The last two: a row could not fetch its model.
            failures[row.name] = str(error)
            print(f"{row.name}: {error}", file=sys.stderr)
    if args.json:
        args.json.write_text(report.as_json(args.threads, limits, outcomes, failures))
    return 1 if failures else 0


def _parser() -> argparse.ArgumentParser:
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    rounds = ", ".join(f"{count} for {metric.value}" for metric, count in DEFAULT_ROUNDS.items())
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "-k", dest="patterns", action="append", metavar="PATTERN", help="only rows whose name contains this; repeatable"
    )
    parser.add_argument("--threads", type=_count, default=cpus, metavar="N", help="for each side (default: every CPU)")
    parser.add_argument("--rounds", type=_count, metavar="N", help=f"turns for each side (default: {rounds})")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every sample to this file")
    return parser


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, not {text!r}")
    return int(text)


if __name__ == "__main__":
    sys.exit(main())
