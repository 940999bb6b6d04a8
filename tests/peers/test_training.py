"""The training examples: the GPT against PyTorch's, and LoRA on the real all-MiniLM-L6-v2."""

import importlib
import re
from pathlib import Path

import numpy as np
import pytest

import brograph as bg

pytestmark = pytest.mark.peers

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    monkeypatch.syspath_prepend(ROOT / "examples")


def test_fifty_adamw_steps_of_the_gpt_track_pytorch():
    import torch

    gpt, torch_gpt = importlib.import_module("gpt"), importlib.import_module("benchmarks.torch_gpt")
    torch.manual_seed(0)
    size = {"words": 4096, "context": 128, "layers": 4, "width": 256, "heads": 4}
    ours, theirs = gpt.GPT(**size), torch_gpt.GPT(**size)
    ours.load_state_dict(theirs.state_dict())
    our_step = gpt.training_step(ours, bg.optim.AdamW(ours.parameters(), lr=1e-3))
    their_step = torch_gpt.training_step(theirs, torch.optim.AdamW(theirs.parameters(), lr=1e-3))
    # Words with the frequencies of a language, so that there is something to learn.
    texts = np.random.default_rng(0).zipf(1.3, (50, 8, 129)) % size["words"]
    batches = [(text[:, :-1].copy(), text[:, 1:].copy()) for text in texts]
    before = bg.stats().eager_ops
    actual = [our_step(*batch).item() for batch in batches]
    expected = [their_step(*map(torch.from_numpy, batch)).item() for batch in batches]
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-3)
    assert actual[-1] < actual[0] - 3
    assert bg.stats().eager_ops == before


def test_lora_learns_the_samples_and_saves_only_what_it_trained(tmp_path, capsys):
    before = bg.stats()
    importlib.import_module("finetune").main(["--save", str(tmp_path / "adapters.safetensors")])
    output = capsys.readouterr().out
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
    assert losses[-1] < losses[0] / 10
    assert "16 of 16" in output.splitlines()[-1]
    saved = bg.load_weights(tmp_path / "adapters.safetensors")
    assert sum(tensor.size for tensor in saved.values()) == 6 * 2 * 2 * 384 * 8 + 2 * 385
    assert all(tensor.numpy().any() for tensor in saved.values())
    assert (bg.stats().traces, bg.stats().eager_ops) == (before.traces + 2, before.eager_ops)
