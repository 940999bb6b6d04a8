"""The search example on the real all-MiniLM-L6-v2, against transformers."""

import importlib
import shutil
from pathlib import Path

import numpy as np
import pytest

import brograph as bg

pytestmark = pytest.mark.peers

TEXTS = {
    "one sentence": ["The ferry crosses the strait twice a day."],
    "padded": ["Yes.", "Zoë ordered crème brûlée in 東京.", "The committee met again and decided nothing. " * 9],
    "truncated": ["It rained all day. " * 100, "It stopped."],
    "several batches": [f"Chapter {number} is {'very ' * (number % 7)}long." for number in range(35)],
}


@pytest.fixture(scope="module")
def example():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parents[2] / "examples")
        return importlib.import_module("embed")


@pytest.fixture(scope="module")
def folder(example):
    return example.find_model(example.MODEL, example.MODEL_FILES)


@pytest.fixture(scope="module")
def encode(example, folder):
    return example.Encoder(folder)


@pytest.fixture(scope="module")
def reference(example):
    """A function from texts to transformers' tokens, hidden states and embeddings."""
    import torch
    from transformers import AutoModel, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(example.MODEL)
    model = AutoModel.from_pretrained(example.MODEL).eval()

    @torch.inference_mode()
    def run(texts):
        tokens = tokenizer(texts, padding=True, truncation=True, max_length=256, return_tensors="pt")
        hidden = model(**tokens).last_hidden_state
        mask = tokens["attention_mask"][..., None]
        embeddings = torch.nn.functional.normalize((hidden * mask).sum(1) / mask.sum(1))
        inputs = [tokens[name].numpy() for name in ("input_ids", "attention_mask", "token_type_ids")]
        return inputs, hidden.numpy(), embeddings.numpy()

    return run


@pytest.mark.parametrize("texts", TEXTS.values(), ids=TEXTS)
def test_embeddings_match_transformers(encode, reference, texts):
    _, _, expected = reference(texts)
    np.testing.assert_allclose(encode(texts).numpy(), expected, rtol=0, atol=1e-4)


def test_hidden_states_match_transformers(example, folder, reference):
    inputs, expected, _ = reference(TEXTS["padded"])
    program = bg.compile(example.Bert.load(folder).hidden_states, *[example.TOKENS] * 3)
    np.testing.assert_allclose(program(*inputs).numpy(), expected, rtol=0, atol=1e-4)


def test_one_native_program_serves_every_batch_size_and_length(encode):
    before = bg.stats()
    for shape in [(1, 1), (1, 16), (3, 37), (8, 128), (33, 5), (1, 512)]:
        ones = np.ones(shape, np.int64)
        assert encode.program(ones, ones, ones).shape == (shape[0], 384)
    after = bg.stats()
    assert after.kernel_launches > before.kernel_launches
    assert after.eager_ops == before.eager_ops
    assert (after.traces, after.kernels_compiled) == (before.traces, before.kernels_compiled)


def test_search_finds_a_document_by_meaning(example, folder, capsys):
    example.main(["what should I cook tonight?", "--model", str(folder), "--top", "2"])
    best, _ = capsys.readouterr().out.splitlines()
    assert "lentils" in best


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_damaged_model_file_is_named(example, folder, tmp_path, capsys, name):
    for file in example.MODEL_FILES:
        shutil.copyfile(folder / file, tmp_path / file)
    (tmp_path / name).write_bytes((folder / name).read_bytes()[:100])
    with pytest.raises(SystemExit) as stopped:
        example.main(["tea", "--model", str(tmp_path)])
    assert stopped.value.code == 2
    assert name in capsys.readouterr().err
