"""Language models against transformers: adapters, tokenizers and real models."""

import json

import numpy as np
import pytest

import brograph as bg

pytestmark = pytest.mark.peers

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = ["Zoë ordered crème brûlée in 東京 🙂👩‍👩‍👧.", "  it's 1234.5 km\n\n\tI'LL go<|im_end|> ", "e\u0301 ½ ²", ""]
SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"num_key_value_heads": 2, "vocab_size": 200, "max_position_embeddings": 128, "initializer_range": 0.15}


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


@pytest.mark.parametrize("architecture", ["llama", "mistral", "mixtral", "phi3", "granite"])
@pytest.mark.parametrize("settings", [{}, {"legacy": True}, {"add_prefix_space": False}, {"tokenizer_class": None}])
def test_a_sentencepiece_folder_gives_transformers_ids(architecture, settings, tmp_path):
    import transformers
    from test_llm_text import SENTENCEPIECE

    from brograph.llm.settings import Settings
    from brograph.llm.text import folder, vocabulary

    stored = {
        key: np.array(value) if key.endswith(("type", "scores")) else value for key, value in SENTENCEPIECE.items()
    }
    vocabulary.read_text(Settings(stored, "tokenizer.")).tokenizer.save(str(tmp_path / "tokenizer.json"))
    usual = {"tokenizer_class": "LlamaTokenizer", "chat_template": "{{ bos_token }}{{ messages[0].content }}</s>ab"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(usual | settings))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": architecture}))
    ours, theirs = (
        folder.read_text(tmp_path, architecture, ()),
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
    from brograph.llm.settings import Settings
    from brograph.llm.text.vocabulary import read_text

    ours, _, tokenizer = smollm2
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    kinds = np.array([3 if number in tokenizer.added_tokens_decoder else 1 for number in range(len(tokens))])
    merges = [" ".join(pair) for pair in json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]]
    stored = {"model": "gpt2", "pre": "smollm", "tokens": tokens, "token_type": kinds, "merges": merges}
    rebuilt = read_text(Settings({f"ggml.{key}": value for key, value in stored.items()}))
    for text in TEXTS:
        assert ours.encode(text) == rebuilt.encode(text) == tokenizer.encode(text)
        assert (
            ours.decode(ours.encode(text)) == "".join(each.text for each in rebuilt.pieces(ours.encode(text))) == text
        )


def test_smollm2_quantised_at_load_stays_close(smollm2):
    from brograph import llm

    ours, _, _ = smollm2
    ids = ours.encode("The committee met again on Tuesday, and after a long debate it decided nothing at all.")
    exact, close = (bg.log_softmax(each.logits(ids)).numpy() for each in (ours, llm.load(SMOLLM2, quantize="q8_0")))
    assert 0 < (np.exp(exact) * (exact - close)).sum(-1).mean() < 0.01


def test_gpt2_gives_the_same_text_and_so_does_its_gguf_file(torch, tmp_path):
    import transformers

    from brograph import llm

    name, text = "openai-community/gpt2", "The history of the steam engine begins in 1698, when"
    ours, theirs = llm.load(name), transformers.AutoModelForCausalLM.from_pretrained(name)
    ids = ours.encode(text)
    assert ids == transformers.AutoTokenizer.from_pretrained(name).encode(text)
    np.testing.assert_allclose(ours.logits(ids), theirs(torch.tensor([ids])).logits[0], rtol=0, atol=1e-3)
    ours.save(tmp_path / "gpt2.gguf")
    want = ours.decode(greedy(torch, theirs, ids, 24))
    assert "".join(llm.load(tmp_path / "gpt2.gguf").generate(text, max_tokens=24)) == want


def test_smollm2_fills_in_a_schema_and_calls_a_tool(smollm2):
    ours, _, _ = smollm2
    city = {"type": "object", "properties": {"city": {"type": "string", "maxLength": 40}}, "required": ["city"]}
    city["additionalProperties"] = False
    asked = [{"role": "user", "content": "What is the weather in Paris?"}]
    answer = ours.chat(asked, response_format={"type": "json_schema", "json_schema": {"schema": city}}, max_tokens=99)
    assert json.loads("".join(answer))["city"]
    answer = ours.chat(asked, tools=[{"name": "weather", "parameters": city}], tool_choice="required", max_tokens=99)
    assert ("".join(answer), answer.finish_reason, answer.tool_calls[0].name) == ("", "tool_calls", "weather")
