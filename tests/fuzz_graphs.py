"""Checks random graphs, compiled against eager, and prints each failure shrunk. Exits with 1 if there is one."""

import argparse
import functools
import os
import sys
import tempfile

from fuzz.campaign import BATCH, campaign


def _positive(text):
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, not {text!r}")
    return int(text)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=_positive, default=1000, help="different graphs, at least (default: 1000)")
    parser.add_argument("--seed", type=int, default=1, help=f"of the first {BATCH} draws; each further batch adds 1")
    parser.add_argument("--processes", type=_positive, default=1)
    parser.add_argument("--max-failures", type=_positive, default=10, help="stop after this many (default: 10)")
    parser.add_argument("--no-shrink", action="store_true", help="print a failure as it was drawn")
    args = parser.parse_args()

    say = functools.partial(print, flush=True)
    with tempfile.TemporaryDirectory() as cache:
        # The workers share one cache, but not the user's, from which they would evict what is useful.
        os.environ.setdefault("BROGRAPH_CACHE_DIR", cache)
        os.environ.setdefault("OMP_NUM_THREADS", "1")
        found = campaign(args.count, args.seed, args.processes, not args.no_shrink, args.max_failures, say)
    say(f"{len(found.ran)} different graphs ran, and {len(found.failures)} failed.")
    say(f"In {len(found.refused)} of them both sides refused every call.")
    say(f"{len(found.reached)} primitives were reached. Not reached: {', '.join(found.missed) or 'none'}.")
    return 1 if found.failures else 0


if __name__ == "__main__":
    sys.exit(main())
