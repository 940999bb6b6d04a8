"""Shows whether two commits compile a broad set of programs to the same plans and kernels, up to names.

    python tools/replay.py OLD [NEW]

NEW is the working tree if it is left out. Each side is recorded by its own `replay_record.py`, so the two may have
nothing else in common. It exits with 1 if they differ, and then prints how.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent


def start_recording(commit: str | None, scratch: Path, into: Path) -> subprocess.Popen[bytes]:
    tree = ROOT
    if commit is not None:
        tree = Path(tempfile.mkdtemp(dir=scratch))
        archive = subprocess.run(["git", "archive", commit], cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout
        subprocess.run(["tar", "-x"], input=archive, cwd=tree, check=True)
    environment = os.environ | {"PYTHONPATH": str(tree), "BROGRAPH_CACHE_DIR": str(scratch / "cache")}
    return subprocess.Popen([sys.executable, "tools/replay_record.py", into], cwd=tree, env=environment)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("old")
    parser.add_argument("new", nargs="?")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        sides = [start_recording(commit, scratch, scratch / side) for side, commit in vars(args).items()]
        if any([side.wait() for side in sides]):
            return 2
        differ = subprocess.run(
            ["git", "diff", "--no-index", "--stat", "--patch", "old", "new"], cwd=scratch
        ).returncode
        plans, kernels = (len(list((scratch / "new").glob(f"*/*.{suffix}"))) for suffix in ("plan", "ll"))
        print(f"{plans} plans and {kernels} functions: {'they differ' if differ else 'all the same'}")
        return differ


if __name__ == "__main__":
    sys.exit(main())
