"""Measures the working tree against another commit, in paired runs. A ratio above 1 means that it has become faster."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks.measure import measure
from benchmarks.process import SideError
from benchmarks.row import OURS, Run
from benchmarks.rows import all_rows

ROOT = Path(__file__).parent.parent
BEFORE = "before"


def _side(package_folder: Path, name: str, scratch: str, threads: int) -> Run:
    """Our side of a row, with brograph from that folder. Files such as artifacts are made by that side too."""
    assert "brograph" not in sys.modules
    sys.path.insert(0, str(package_folder))
    os.environ["PYTHONPATH"], tempfile.tempdir = str(package_folder), scratch
    os.chdir(package_folder)
    return next(row for row in all_rows() if row.name == name).sides()[OURS](threads)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compare", description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("-k", dest="patterns", action="append", metavar="PATTERN", help="as for the benchmark")
    parser.add_argument("--rounds", type=int, metavar="N")
    args = parser.parse_args()
    from benchmarks.report import quantity  # It imports brograph, which a side's process must not do yet.

    ratios, failed = [], False
    with tempfile.TemporaryDirectory(prefix="brograph-benchmark-") as scratch:
        archive = subprocess.run(["git", "archive", args.commit, "brograph"], cwd=ROOT, check=True, capture_output=True)
        subprocess.run(["tar", "-x"], input=archive.stdout, cwd=scratch, check=True)
        for row in (row for row in all_rows() if any(pattern in row.name for pattern in args.patterns or [""])):
            folders = {OURS: ROOT, BEFORE: Path(scratch)}
            sides = {side: partial(_side, folder, row.name, scratch) for side, folder in folders.items()}
            try:
                samples = measure(replace(row, sides=sides.copy), len(os.sched_getaffinity(0)), args.rounds)
            except SideError as error:
                print(f"{row.name}: {error}", file=sys.stderr)
                failed = True
                continue
            ratios.append(statistics.median(old / new for old, new in zip(samples[BEFORE], samples[OURS], strict=True)))
            now, before = (quantity(statistics.median(samples[side]), row.metric) for side in folders)
            print(f"{row.name:42} {ratios[-1]:5.2f}  {now}, before {before}", flush=True)
    if ratios:
        print(f"geometric mean of {len(ratios)} rows: {statistics.geometric_mean(ratios):.3f}")
    return int(failed or not ratios)


if __name__ == "__main__":
    sys.exit(main())
