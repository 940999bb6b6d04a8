"""Language models against transformers: small random ones of each architecture, and SmolLM2."""

import copy
import json

import numpy as np
import pytest

import brograph as bg

pytestmark = pytest.mark.peers

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = ["Zoë ordered crème brûlée in 東京 🙂👩‍👩‍👧.", "  it's 1234.5 km\n\n\tI'LL go<|im_end|> ", "e\u0301 ½ ²", ""]
SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"num_key_value_heads": 2, "vocab_size": 200, "max_position_embeddings": 128, "initializer_range": 0.15}
SCALED = {"rope_theta": 1000.0, "factor": 4.0, "original_max_position_embeddings": 32}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **SCALED}
YARN = {"rope_type": "yarn", **SCALED}
RANDOM_MODELS = {
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama 3": ("llama", {"rope_parameters": LLAMA3, "tie_word_embeddings": True}),
    "linear scaling": ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 1000.0, "factor": 4.0}}),
    "mistral": ("mistral", {"sliding_window": 9}),
    "mistral with layer types": (
        "mistral",
        {"sliding_window": 9, "layer_types": ["full_attention", "sliding_attention"]},
    ),
    "yarn from a top-level context": ("llama", {"rope_parameters": YARN, "original_max_position_embeddings": 16}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
    "qwen3 with yarn": ("qwen3", {"head_dim": 32, "rope_parameters": YARN}),
}


@pytest.fixture(scope="module")
def torch():
    import torch

    with torch.no_grad():
        yield torch


@pytest.fixture(scope="module")
def smollm2(torch):
    import transformers

    from brograph import llm

    theirs = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    # AutoTokenizer would replace the file's pre-tokenizer with GPT-2's, which does not split off digits.
    return llm.load(SMOLLM2, context=256), theirs, transformers.PreTrainedTokenizerFast.from_pretrained(SMOLLM2)


def greedy(torch, model, ids, count):
    return model.generate(torch.tensor([ids]), max_new_tokens=count, do_sample=False, eos_token_id=None)[0, -count:]


@pytest.mark.parametrize("name", RANDOM_MODELS)
def test_random_models(name, torch, tmp_path):
    import transformers

    from brograph import llm

    torch.manual_seed(0)
    architecture, options = RANDOM_MODELS[name]
    config = transformers.AutoConfig.for_model(architecture, **SIZES, **copy.deepcopy(options))
    theirs = transformers.AutoModelForCausalLM.from_config(config).eval()
    # Biases start at 0 and norms at 1, which would hide their absence.
    for parameter in (each for each in theirs.parameters() if each.ndim == 1):
        parameter += 0.2 * torch.randn_like(parameter)
    theirs.save_pretrained(tmp_path)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    ours, ids = llm.load(tmp_path), np.random.default_rng(0).integers(3, 200, 50).tolist()
    np.testing.assert_allclose(ours.logits(ids), theirs(torch.tensor([ids])).logits[0], rtol=0, atol=1e-4)
    assert list(ours.generate_ids(ids, max_tokens=64, stop=())) == greedy(torch, theirs, ids, 64).tolist()


def test_a_lora_adapter_and_a_repetition_penalty(torch, tmp_path):
    import peft
    import transformers

    from brograph import llm

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model("llama", **SIZES, tie_word_embeddings=True)
    base = transformers.AutoModelForCausalLM.from_config(config)
    base.generation_config.repetition_penalty = 1.3
    base.save_pretrained(tmp_path / "base")
    options = {
        "target_modules": ["q_proj", "down_proj", "embed_tokens"],
        "modules_to_save": ["post_attention_layernorm"],
    }
    options |= {"r": 4, "rank_pattern": {"q_proj": 2}, "alpha_pattern": {"down_proj": 3}, "task_type": "CAUSAL_LM"}
    theirs = peft.get_peft_model(base, peft.LoraConfig(**options)).eval()
    for parameter in (each for each in theirs.parameters() if each.requires_grad):
        parameter += 0.05 * torch.randn_like(parameter)
    theirs.save_pretrained(tmp_path / "lora", save_embedding_layers=True)
    ours, ids = llm.load(tmp_path / "base", adapter=tmp_path / "lora"), list(range(3, 30))
    np.testing.assert_allclose(ours.logits(ids), theirs(torch.tensor([ids])).logits[0], rtol=0, atol=1e-4)
    assert list(ours.generate_ids(ids, max_tokens=32, stop=())) == greedy(torch, theirs, ids, 32).tolist()


@pytest.mark.parametrize("architecture", ["llama", "mistral"])
@pytest.mark.parametrize("settings", [{}, {"legacy": True}, {"add_prefix_space": False}, {"tokenizer_class": None}])
def test_a_sentencepiece_folder_gives_transformers_ids(architecture, settings, tmp_path):
    import transformers
    from test_llm_text import SENTENCEPIECE

    from brograph.llm import folder_text, vocabulary
    from brograph.llm.settings import Settings

    stored = {
        key: np.array(value) if key.endswith(("type", "scores")) else value for key, value in SENTENCEPIECE.items()
    }
    vocabulary.read_text(Settings(stored, "tokenizer.")).tokenizer.save(str(tmp_path / "tokenizer.json"))
    usual = {"tokenizer_class": "LlamaTokenizer", "chat_template": "{{ bos_token }}{{ messages[0].content }}</s>ab"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(usual | settings))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": architecture}))
    ours, theirs = (
        folder_text.read_text(tmp_path, architecture, ()),
        transformers.AutoTokenizer.from_pretrained(tmp_path),
    )
    for text in (" a", "a</s>bc", "abc é"):
        assert ours.encode(text) == theirs.encode(text)
    messages = [{"role": "user", "content": "ab c"}]
    assert ours.encode_chat(messages) == theirs.apply_chat_template(messages, return_dict=False)


def test_smollm2_gives_the_same_64_tokens(torch, smollm2):
    ours, theirs, _ = smollm2
    ids = ours.encode("The history of the steam engine begins")
    assert list(ours.generate_ids(ids, max_tokens=64, stop=())) == greedy(torch, theirs, ids, 64).tolist()


def test_smollm2_gives_the_same_answer(torch, smollm2):
    ours, theirs, tokenizer = smollm2
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    answer = theirs.generate(**inputs, max_new_tokens=64, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    assert "".join(ours.chat(messages, max_tokens=64)) == tokenizer.decode(answer, skip_special_tokens=True)


def test_smollm2s_tokenizer_from_its_folder_and_from_a_gguf_vocabulary(smollm2):
    from brograph.llm.vocabulary import read_text

    from brograph.llm.settings import Settings

    ours, _, tokenizer = smollm2
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    kinds = np.array([3 if number in tokenizer.added_tokens_decoder else 1 for number in range(len(tokens))])
    merges = [" ".join(pair) for pair in json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]]
    stored = {"model": "gpt2", "pre": "smollm", "tokens": tokens, "token_type": kinds, "merges": merges}
    rebuilt = read_text(Settings({f"ggml.{key}": value for key, value in stored.items()}))
    for text in TEXTS:
        assert ours.encode(text) == rebuilt.encode(text) == tokenizer.encode(text)
        assert ours.decode(ours.encode(text)) == "".join(rebuilt.stream(ours.encode(text))) == text


def test_smollm2_quantised_at_load_stays_close(smollm2):
    from brograph import llm

    ours, _, _ = smollm2
    ids = ours.encode("The committee met again on Tuesday, and after a long debate it decided nothing at all.")
    exact, close = (bg.log_softmax(each.logits(ids)).numpy() for each in (ours, llm.load(SMOLLM2, quantize="q8_0")))
    assert 0 < (np.exp(exact) * (exact - close)).sum(-1).mean() < 0.01
