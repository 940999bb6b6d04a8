"""A seeded part of PyTorch's own OpInfo entries. `op_infos.py` runs them all."""

import random

import pytest

pytest.importorskip("torch")
pytest.importorskip("expecttest")
from op_infos import ENTRIES, verdict

pytestmark = pytest.mark.peers


@pytest.mark.parametrize("gradients", [False, True])
def test_a_seeded_part_matches_and_most_of_it_is_native(gradients):
    names = random.Random(gradients).sample(sorted(ENTRIES), 60)
    verdicts = {name: verdict(ENTRIES[name], 2, gradients) for name in names}
    differing = {name: reason for name, (kind, reason) in verdicts.items() if kind == "differs"}
    # Along a negative axis PyTorch traces this one wrongly, which must be a clear error.
    assert "other ranks" in differing.pop("unique_consecutive", "other ranks")
    assert not differing
    kinds = [kind for kind, _ in verdicts.values() if kind != "left out"]
    assert len(kinds) > 35 and kinds.count("native") >= 0.75 * len(kinds)
