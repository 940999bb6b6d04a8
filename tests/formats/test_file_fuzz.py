"""A short run of the fuzzer in `file_fuzz/`, which says how to make a long one."""

import json
import subprocess
import sys
from pathlib import Path

from systems import not_on_windows


@not_on_windows("refuses to write into a mapped file")
def test_a_damaged_file_gives_a_right_load_or_a_refusal():
    command = [sys.executable, "-m", "file_fuzz", "0:800"]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    counts = json.loads(done.stdout)
    assert len(counts) == 7
    # Damage that is always refused, or never, would be reaching little.
    assert all(outcomes.keys() == {"loaded", "refused"} for outcomes in counts.values())
