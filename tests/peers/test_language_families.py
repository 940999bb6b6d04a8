"""A small random model of each family against transformers, and its GGUF file against both that and llama.cpp."""

import copy

import numpy as np
import pytest

pytestmark = pytest.mark.peers

SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"num_key_value_heads": 2, "vocab_size": 200, "max_position_embeddings": 128, "initializer_range": 0.15}
SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SCALED = {"rope_theta": 1000.0, "factor": 4.0, "original_max_position_embeddings": 32}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **SCALED}
YARN, LINEAR = {"rope_type": "yarn", **SCALED}, {"rope_type": "linear", "rope_theta": 1000.0, "factor": 4.0}
LONG = {"rope_type": "longrope", "rope_theta": 1000.0, "partial_rotary_factor": 0.75}
LONG |= {"short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5], "long_factor": [1.0, 2.0, 3.0, 5.0, 8.0, 13.0]}
GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 9}
GEMMA3 = GEMMA | {"num_hidden_layers": 7, "rope_parameters": {"full_attention": LINEAR, "sliding_attention": None}}
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.6, "attention_multiplier": 0.1, "logits_scaling": 2.0}
GPT2 = {"n_inner": 128}
QWEN3_MOE = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 64, "head_dim": 32}
MODELS = {
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama 3": ("llama", {"rope_parameters": LLAMA3, "tie_word_embeddings": True}),
    "linear scaling": ("llama", {"rope_parameters": LINEAR}),
    "yarn from a top-level context": ("llama", {"rope_parameters": YARN, "original_max_position_embeddings": 16}),
    "mistral": ("mistral", {"sliding_window": 9}),
    "mistral with layer types": (
        "mistral",
        {"sliding_window": 9, "layer_types": ["full_attention", "sliding_attention"]},
    ),
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "mixtral with a window": ("mixtral", {"num_local_experts": 4, "sliding_window": 9, "intermediate_size": 96}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
    "qwen3 with yarn": ("qwen3", {"head_dim": 32, "rope_parameters": YARN}),
    "qwen3 experts": ("qwen3_moe", QWEN3_MOE | {"norm_topk_prob": True}),
    "qwen3 experts in some layers": ("qwen3_moe", QWEN3_MOE | {"mlp_only_layers": [0]}),
    "gemma 2": ("gemma2", GEMMA | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 5.0}),
    "gemma 2 with its own scale": ("gemma2", GEMMA | {"query_pre_attn_scalar": 20}),
    "gemma 3": ("gemma3_text", GEMMA3),
    "phi-3": ("phi3", {"sliding_window": 9}),
    "phi-3, long from the start": ("phi3", {"rope_parameters": LONG, "original_max_position_embeddings": 32}),
    "phi-3, long on the way": ("phi3", {"rope_parameters": LONG, "original_max_position_embeddings": 60}),
    "smollm3": ("smollm3", {"num_hidden_layers": 5}),
    "smollm3 with a window": ("smollm3", {"no_rope_layers": [0, 1], "use_sliding_window": True, "sliding_window": 9}),
    "gpt-2": ("gpt2", GPT2),
    "gpt-2 with other scales": (
        "gpt2",
        GPT2 | {"scale_attn_by_inverse_layer_idx": True, "activation_function": "relu"},
    ),
    "granite": ("granite", GRANITE),
    "granite experts": ("granitemoe", GRANITE | {"num_local_experts": 5, "num_experts_per_tok": 3}),
}
# The setting that the format has no key for.
NOT_IN_GGUF = {
    "qwen3 experts in some layers": "shares_add_to_one",
    "gemma 2 with its own scale": "query_pre_attn_scalar",
    "smollm3 with a window": "layers_without_rope",
    "gpt-2 with other scales": "activation_function",
}
# It has no window in these architectures, and chooses Phi-3's RoPE by the size of its cache.
OTHER_IN_LLAMA_CPP = {"mistral", "mistral with layer types", "mixtral with a window", "qwen2", "phi-3"}
OTHER_IN_LLAMA_CPP |= {"phi-3, long on the way"}
IDS = np.random.default_rng(0).integers(3, 200, 50).tolist()


@pytest.fixture(scope="module")
def torch():
    import torch

    with torch.no_grad():
        yield torch


def saved(torch, config, folder, kind="AutoModelForCausalLM", **options):
    import transformers

    torch.manual_seed(0)
    model = getattr(transformers, kind).from_config(config)
    # Biases start at 0 and norms at 1, which would hide their absence.
    for parameter in (each for each in model.parameters() if each.ndim == 1):
        parameter += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder, **options)
    # Only that attention has Gemma 2's cap.
    return getattr(transformers, kind).from_pretrained(folder, attn_implementation="eager")


def configured(name):
    import transformers

    architecture, options = MODELS[name]
    unknown = ("intermediate_size", "num_key_value_heads") if architecture == "gpt2" else ()
    sizes = {key: value for key, value in SIZES.items() if key not in unknown}
    return transformers.AutoConfig.for_model(architecture, **copy.deepcopy(sizes | options))


def logits_of(torch, model, ids=IDS):
    return model(torch.tensor([ids])).logits[0].numpy()


def assert_close(got, want):
    np.testing.assert_allclose(got, want, rtol=0, atol=2e-4)


@pytest.mark.parametrize("name", MODELS)
def test_logits_and_generation(name, torch, tmp_path):
    from brograph import llm

    theirs, ours = saved(torch, configured(name), tmp_path), llm.load(tmp_path)
    assert_close(ours.logits(IDS), logits_of(torch, theirs))
    made = list(ours.generate_ids(IDS, max_tokens=24, stop=()))
    assert made == [logits_of(torch, theirs, IDS + made[:count])[-1].argmax() for count in range(24)]
    if name in NOT_IN_GGUF:
        with pytest.raises(ValueError, match=f"cannot hold this model's {NOT_IN_GGUF[name]}"):
            ours.save(tmp_path / "model.gguf")
        return
    ours.save(tmp_path / "model.gguf")
    assert_close(llm.load(tmp_path / "model.gguf").logits(IDS), logits_of(torch, theirs))


@pytest.mark.parametrize("name", [name for name in MODELS if name not in {*NOT_IN_GGUF, *OTHER_IN_LLAMA_CPP}])
def test_llama_cpp_reads_what_is_saved(name, torch, tmp_path):
    llama_cpp = pytest.importorskip("llama_cpp", reason="it needs a C++ compiler: see benchmarks/gguf_models.py")
    from brograph import llm

    exact = logits_of(torch, saved(torch, configured(name), tmp_path))

    def errors(quantize):
        llm.load(tmp_path, quantize=quantize).save(file := tmp_path / f"{quantize}.gguf")
        peer = llama_cpp.Llama(str(file), n_ctx=128, logits_all=True, verbose=False, n_threads=1, n_threads_batch=1)
        peer.eval(IDS)
        # Medians, since a rounding may send a token to another expert.
        return [
            np.median(np.abs(each - exact)) for each in (llm.load(file).logits(IDS).numpy(), peer.scores[: len(IDS)])
        ]

    assert errors(None)[1] < 5e-3
    ours, theirs = errors("q4_0")
    assert 0.8 < ours / theirs < 1.25


@pytest.mark.parametrize("name", ["mixtral", "qwen3 experts", "granite experts"])
def test_experts_under_the_names_that_transformers_has_for_all(name, torch, tmp_path):
    from brograph import llm

    theirs = saved(torch, configured(name), tmp_path, save_original_format=False)
    assert_close(llm.load(tmp_path).logits(IDS), logits_of(torch, theirs))


def test_the_text_of_a_gemma_3_with_images(torch, tmp_path):
    import transformers

    from brograph import llm

    images = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(text_config=configured("gemma 3").to_dict(), vision_config=images)
    theirs = saved(torch, config, tmp_path, "AutoModelForImageTextToText")
    assert_close(llm.load(tmp_path).logits(IDS), logits_of(torch, theirs))


@pytest.mark.parametrize(
    ("name", "targets", "whole"),
    [
        ("gpt-2", ["c_attn", "c_proj", "wpe"], ["ln_2"]),
        ("phi-3", ["qkv_proj", "gate_up_proj"], []),
        ("gemma 3", ["k_proj"], ["post_attention_layernorm"]),
        ("granite experts", ["q_proj", "v_proj"], []),
    ],
)
def test_an_adapter_merges_into_a_folder_and_into_its_gguf_file(name, targets, whole, torch, tmp_path):
    import peft

    from brograph import llm

    base, lora = saved(torch, configured(name), tmp_path / "base"), tmp_path / "lora"
    settings = peft.LoraConfig(r=4, target_modules=targets, modules_to_save=whole, fan_in_fan_out=name == "gpt-2")
    theirs = peft.get_peft_model(base, settings).eval()
    for parameter in (each for each in theirs.parameters() if each.requires_grad):
        parameter += 0.05 * torch.randn_like(parameter)
    theirs.save_pretrained(lora)
    llm.load(tmp_path / "base").save(tmp_path / "base.gguf")
    for source in ("base", "base.gguf"):
        assert_close(llm.load(tmp_path / source, adapter=lora).logits(IDS), logits_of(torch, theirs))


@pytest.mark.parametrize(
    "name", ["llama 3", "gpt-2", "phi-3, long from the start", "gemma 2", "qwen3 experts in some layers"]
)
@pytest.mark.parametrize("source", ["base", "base.gguf"])
def test_an_adapter_that_was_trained_here_is_pefts(name, source, torch, tmp_path):
    import peft

    import brograph as bg
    from brograph import llm

    base = saved(torch, configured(name), tmp_path / "base")
    if source != "base" and name not in NOT_IN_GGUF:
        llm.load(tmp_path / "base").save(tmp_path / source)
    source = tmp_path / (source if name not in NOT_IN_GGUF else "base")
    ours, ids = llm.LoRA(llm.load(source), rank=4, targets="q_proj" if "experts" in name else None), np.array([IDS])
    for state in ours.parameters().values():
        state.value = state.value + 0.05 * bg.random.normal(0, state.shape)
    ours.save(tmp_path / "lora")
    theirs = peft.PeftModel.from_pretrained(base, tmp_path / "lora", is_trainable=True).eval()
    assert_close(llm.load(source, adapter=tmp_path / "lora").logits(IDS), logits_of(torch, theirs))

    loss, grads = bg.jit(bg.nn.value_and_grad(ours, lambda: bg.cross_entropy(ours(ids)[0, :-1], ids[0, 1:])))()
    with torch.enable_grad():
        (expected := theirs(torch.tensor(ids), labels=torch.tensor(ids)).loss).backward()
    assert_close(loss, expected.item())
    trained = {key.replace(".default", ""): each.grad for key, each in theirs.named_parameters() if each.requires_grad}
    bg.tree_map(assert_close, grads, trained)
