"""Mixtures of experts, split files, and saving."""

import json

import gguf
import numpy as np
import pytest
from gguf_models import END, random_weights, reference_logits, with_experts, write_folder, write_model
from test_llm_text import SENTENCEPIECE

import brograph as bg
from brograph import llm

WEIGHTS, EXPERTS = random_weights(), with_experts(random_weights())
MIXTRAL = {"llama.expert_count": 4, "llama.expert_used_count": 2, "llama.feed_forward_length": 64}
IDS = np.random.default_rng(1).integers(0, 256, 21).tolist()


def assert_close(got, want, tolerance=2e-5):
    np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * np.abs(want).max())


@pytest.fixture
def eager():
    with bg.options(eager=True):
        yield


@pytest.mark.parametrize("kind", ["F32", "Q8_0"])
def test_experts_run_compiled(tmp_path, kind):
    ggml = gguf.GGMLQuantizationType[kind]
    blocks = {name: gguf.quantize(weight, ggml) for name, weight in EXPERTS.items() if weight.ndim == 3}
    decoded = EXPERTS | {name: gguf.dequantize(raw, ggml) for name, raw in blocks.items()}
    file = write_model(
        tmp_path / "m.gguf", EXPERTS | {name: (raw, kind) for name, raw in blocks.items()}, changes=MIXTRAL
    )
    model = llm.load(file, int8_activations=False)
    before, made = bg.stats().eager_ops, list(model.generate_ids(IDS, max_tokens=6, stop=()))
    want = reference_logits(decoded, IDS + made)
    assert_close(model.logits(IDS + made), want)
    assert (made, bg.stats().eager_ops) == (want[len(IDS) - 1 : -1].argmax(-1).tolist(), before)


def test_experts_that_an_older_file_has_one_by_one(tmp_path, eager):
    stored = {name: weight for name, weight in EXPERTS.items() if weight.ndim < 3}
    for name in EXPERTS.keys() - stored:
        stored |= {name.replace("_exps", f".{number}"): matrix for number, matrix in enumerate(EXPERTS[name])}
    assert_close(
        llm.load(write_model(tmp_path / "m.gguf", stored, changes=MIXTRAL)).logits(IDS), reference_logits(EXPERTS, IDS)
    )
    del stored["blk.1.ffn_up.2.weight"]
    with pytest.raises(bg.FormatError, match=r"lacks the tensor blk\.1\.ffn_up\.2\.weight"):
        llm.load(write_model(tmp_path / "n.gguf", stored, changes=MIXTRAL))
    with pytest.raises(bg.FormatError, match="cannot take 5 of its 4 experts"):
        llm.load(write_model(tmp_path / "o.gguf", EXPERTS, changes=MIXTRAL | {"llama.expert_used_count": 5}))


def test_a_split_file(tmp_path, eager):
    write_model(tmp_path / "m.gguf", WEIGHTS, split_max_tensors=8)
    first, second, third = sorted(tmp_path.iterdir())
    for source in (first, third, tmp_path):
        assert_close(llm.load(source).logits(IDS), reference_logits(WEIGHTS, IDS))
    second.write_bytes(third.read_bytes())
    with pytest.raises(bg.FormatError, match=f"{second.name} is not part 2"):
        llm.load(first)
    second.unlink()
    with pytest.raises(bg.FormatError, match=f"{second.name} is missing"):
        llm.load(first)


@pytest.mark.parametrize(
    ("weights", "changes", "quantize"),
    [
        (WEIGHTS, {"tokenizer.ggml.pre": "llama-bpe", "llama.attention.sliding_window": 5}, "q4_0"),
        (WEIGHTS, SENTENCEPIECE | {"tokenizer.chat_template.tool_use": "b"}, None),
        (
            WEIGHTS | {"rope_freqs.weight": np.linspace(1, 8, 8, dtype=np.float32)},
            {"tokenizer.ggml.pre": "qwen2"},
            None,
        ),
        (EXPERTS, MIXTRAL | {"general.sampling.top_k": 3, "general.sampling.penalty_repeat": 1.5}, "q8_0"),
    ],
)
def test_a_saved_file_is_the_same_model(tmp_path, weights, changes, quantize, eager):
    if "tokenizer.ggml.tokens" in changes:
        weights = weights | {"token_embd.weight": np.resize(weights["token_embd.weight"], (266, 64))}
    model = llm.load(file := write_model(tmp_path / "m.gguf", weights, changes=changes), quantize=quantize)
    model.save(file)
    saved, text = llm.load(file), "abc the 12 é</s><|im_end|>"
    assert_close(saved.logits(IDS), model.logits(IDS).numpy())
    assert (saved.encode(text), saved._defaults) == (model.encode(text), model._defaults)
    assert saved._text.chat_templates == model._text.chat_templates
    kinds = {tensor.tensor_type.name for tensor in gguf.GGUFReader(file).tensors}
    assert kinds == {"F32", (quantize or "f32").upper()}


def test_a_folder_is_saved_in_the_order_of_llama_cpp(tmp_path, eager):
    tokenizer = llm.load(write_model(tmp_path / "m.gguf", WEIGHTS))._text.tokenizer
    tokenizer.save(str(write_folder(tmp_path) / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|im_end|>", "chat_template": "a"}))
    model = llm.load(tmp_path, quantize="q8_0")
    model.save(tmp_path / "saved.gguf")
    saved = llm.load(tmp_path / "saved.gguf")
    assert saved._decoder.has_pairs_together and END in saved._end_tokens and saved.has_chat_template
    assert_close(saved.logits(IDS), model.logits(IDS).numpy(), 1e-2)


def test_what_cannot_be_saved_leaves_no_file(tmp_path):
    file = write_model(tmp_path / "m.gguf", WEIGHTS)
    with pytest.raises(ValueError, match="cannot hold int8"):
        llm.load(file, quantize="int8").save(tmp_path / "saved.gguf")
    with pytest.raises(ValueError, match="the name says a safetensors file"):
        llm.load(file).save(tmp_path / "saved.safetensors")
    assert list(tmp_path.iterdir()) == [file]
