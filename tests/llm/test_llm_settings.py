"""Whatever a language model's files say is honoured, or refused by name."""

import json
import math

import gguf
import numpy as np
import pytest
from gguf_models import BASE, CONTEXT, TOKENS, random_weights, reference_logits, write_folder, write_model

import brograph as bg
from brograph import llm

WEIGHTS, QWEN3 = random_weights(), random_weights("qwen3")
IDS = np.random.default_rng(1).integers(0, 256, 21).tolist()
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12345\n"
FULL, SLIDING = "full_attention", "sliding_attention"


@pytest.fixture(autouse=True)
def eager():
    with bg.options(eager=True):
        yield


def assert_logits(model, weights, **options):
    want = reference_logits(weights, IDS, **options)
    np.testing.assert_allclose(model.logits(IDS), want, rtol=0, atol=2e-5 * np.abs(want).max())


def yarn_slowdown(factor, original):
    """Of the 8 pairs, those that turn 32 times in the original context keep their speed, and those below once slow."""
    fast, slow = (8 * math.log(original / (2 * math.pi * turns)) / math.log(BASE) for turns in (32, 1))
    share = np.interp(range(8), [max(math.floor(fast), 0), math.ceil(slow)], [0, 1])
    return 1 / (1 - share + share / factor)


@pytest.mark.parametrize(("pattern", "window"), [(None, 5), ([False, True], [CONTEXT, 5]), (2, [5, CONTEXT])])
def test_a_gguf_files_sliding_window(tmp_path, pattern, window):
    changes = {"llama.attention.sliding_window": 5, "llama.attention.sliding_window_pattern": pattern}
    assert_logits(llm.load(write_model(tmp_path / "m.gguf", WEIGHTS, changes=changes)), WEIGHTS, window=window)


@pytest.mark.parametrize(
    ("changes", "windows"),
    [
        ({"sliding_window": ...}, {0: 4096, 1: 4096}),
        ({"sliding_window": None}, {}),
        ({"model_type": "qwen3", "sliding_window": ..., "use_sliding_window": True, "max_window_layers": 1}, {1: 4096}),
        ({"model_type": "qwen3", "use_sliding_window": True}, {}),
        ({"model_type": "qwen3", "max_window_layers": 0}, {}),
    ],
)
def test_a_window_that_is_absent_is_transformers_default(tmp_path, changes, windows):
    folder = write_folder(tmp_path, QWEN3 if "model_type" in changes else WEIGHTS, head_dim=16, **changes)
    assert llm.load(folder)._decoder.windows == windows


def test_layer_types(tmp_path):
    model = llm.load(write_folder(tmp_path, layer_types=[FULL, SLIDING]))
    assert_logits(model, WEIGHTS, interleaved=False, window=[CONTEXT, 5])


@pytest.mark.parametrize(("key", "scale"), [("attn_factor", 0.8), ("yarn_attn_factor", 1)])
def test_yarn_in_a_gguf_file_is_llama_cpps_and_reaches_its_longer_context(tmp_path, key, scale):
    scaling = {"type": "yarn", "factor": 4.0, "original_context_length": CONTEXT, key: 0.8}
    changes = {f"qwen3.rope.scaling.{name}": value for name, value in scaling.items()}
    model = llm.load(write_model(tmp_path / "m.gguf", QWEN3, "qwen3", changes), context=4 * CONTEXT)
    magnitude = scale * (1 + 0.1 * math.log(4))
    assert_logits(model, QWEN3, interleaved=False, slowdown=yarn_slowdown(4, CONTEXT), magnitude=magnitude)
    assert len(list(model.generate_ids([1] * (4 * CONTEXT - 1), stop=()))) == 2


def test_the_original_context_at_the_top_of_a_config(tmp_path):
    scaling = {"type": "yarn", "factor": 8.0, "original_max_position_embeddings": 40}
    model = llm.load(write_folder(tmp_path, rope_scaling=scaling, original_max_position_embeddings=12))
    options = {"slowdown": yarn_slowdown(8, 12), "magnitude": 1 + 0.1 * math.log(8)}
    assert_logits(model, WEIGHTS, interleaved=False, window=5, **options)
    assert model.context == 96


@pytest.mark.parametrize(
    "changes",
    [
        {"is_causal": False},
        {"use_bidirectional_attention": True},
        {"architectures": ["LlamaBidirectionalModel"]},
        {"auto_map": {"AutoModelForCausalLM": "modeling.Other"}},
        {"partial_rotary_factor": 0.5},
        {"rope_interleaved": True},
        {"final_logit_softcapping": 30.0},
        {"layer_types": [FULL, "linear_attention"]},
        {"layer_types": [FULL]},
        {"num_beams": 4},
    ],
)
def test_a_configs_other_settings_are_refused_unless_they_are_to_be_ignored(tmp_path, changes):
    (key,) = changes
    with pytest.raises(bg.FormatError, match=rf"has the setting '{key}'.*ignore=\['{key}'\]"):
        llm.load(write_folder(tmp_path, **changes))
    assert_logits(llm.load(tmp_path, ignore=[key]), WEIGHTS, interleaved=False, window=5)


@pytest.mark.parametrize(
    ("changes", "tensors", "message"),
    [
        ({"rope_scaling": {"rope_type": "default", "mrope_section": [2, 3, 3]}}, {}, "mrope_section"),
        ({"rope_parameters": {FULL: {"rope_theta": 9.0}}}, {}, FULL),
        ({"eos_token_id": [2.5]}, {}, "eos_token_id must hold token ids"),
        ({"model_type": "llama", "attention_bias": True}, {}, r"lacks the tensor blk\.0\.attn_k\.bias"),
        ({}, {"blk.1.ffn_up.bias": np.ones(96, np.float32)}, r"has the tensor blk\.1\.ffn_up\.bias"),
    ],
)
def test_refused_folders(tmp_path, changes, tensors, message):
    with pytest.raises(bg.FormatError, match=message):
        llm.load(write_folder(tmp_path, WEIGHTS | tensors, **changes))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("llama.attention.causal", False),
        ("llama.attention.scale", 0.5),
        ("llama.attention.value_length", 8),
        ("llama.attention.max_alibi_bias", 8.0),
        ("llama.logit_scale", 2.0),
        ("llama.pooling_type", 1),
        ("llama.rope.scaling.yarn_ext_factor", 0.5),
        ("general.sampling.mirostat", 2),
        ("adapter.type", "lora"),
    ],
)
def test_a_gguf_files_other_settings_are_refused_unless_they_are_to_be_ignored(tmp_path, key, value):
    file = write_model(tmp_path / "m.gguf", WEIGHTS, changes={key: value})
    with pytest.raises(bg.FormatError, match=f"has the setting '{key}'"):
        llm.load(file)
    assert_logits(llm.load(file, ignore=key), WEIGHTS)


def test_the_settings_of_published_models_are_known(tmp_path):
    usual = {
        "_name_or_path": "a/b",
        "architectures": ["MistralForCausalLM"],
        "attention_dropout": 0.0,
        "use_cache": True,
    }
    usual |= {"torch_dtype": "bfloat16", "transformers_version": "4.51.0", "unsloth_fixed": True, "pad_token_id": 0}
    usual |= {"initializer_range": 0.02, "pretraining_tp": 1, "use_mrope": False, "rope_scaling": None, "top_k": 50}
    usual |= {"is_causal": True, "num_beams": 1, "id2label": {"0": "LABEL_0"}, "pruned_heads": {}, "max_length": 20}
    assert_logits(llm.load(write_folder(tmp_path, **usual)), WEIGHTS, interleaved=False, window=5)
    usual = {"general.name": "x", "general.tags": ["y"], "quantize.imatrix.file": "z", "general.sampling.temp": 0.6}
    usual |= {"llama.vocab_size": len(TOKENS), "llama.expert_count": 0, "llama.attention.value_length": 16}
    assert_logits(llm.load(write_model(tmp_path / "m.gguf", WEIGHTS, changes=usual)), WEIGHTS)


def test_tied_weights_saved_only_as_the_head(tmp_path):
    renamed = {name.replace("token_embd", "output"): weight for name, weight in WEIGHTS.items()}
    assert_logits(llm.load(write_folder(tmp_path, renamed)), WEIGHTS, interleaved=False, window=5)


@pytest.mark.parametrize("kind", ["F32", "Q8_0"])
def test_fused_qkv(tmp_path, kind):
    decoded = random_weights("qwen2")
    stored, ggml = dict(decoded), gguf.GGMLQuantizationType[kind]
    for block in ("blk.0.", "blk.1."):
        stored[f"{block}attn_qkv.bias"] = np.concatenate([stored.pop(f"{block}attn_{part}.bias") for part in "qkv"])
        parts = {name: gguf.quantize(stored.pop(name), ggml) for name in (f"{block}attn_{p}.weight" for p in "qkv")}
        stored[f"{block}attn_qkv.weight"] = np.concatenate(list(parts.values())), kind
        decoded |= {name: gguf.dequantize(part, ggml) for name, part in parts.items()}
    model = llm.load(write_model(tmp_path / "m.gguf", stored, "qwen2"), int8_activations=False)
    assert_logits(model, decoded, interleaved=False)


def test_iq4_nl_tensors_run_compiled(tmp_path):
    stored, decoded = dict(WEIGHTS), dict(WEIGHTS)
    for name in (name for name, weight in WEIGHTS.items() if weight.ndim == 2):
        stored[name] = bg.to_blocks(bg.quantize(WEIGHTS[name], "iq4_nl")).numpy(), "IQ4_NL"
        decoded[name] = gguf.dequantize(stored[name][0], gguf.GGMLQuantizationType.IQ4_NL)
        assert np.std(decoded[name] - WEIGHTS[name]) < 0.1 * np.std(WEIGHTS[name])
    model = llm.load(write_model(tmp_path / "m.gguf", stored), int8_activations=False)
    with bg.options(eager=False):
        before = bg.stats().eager_ops
        assert_logits(model, decoded)
        assert bg.stats().eager_ops == before
    with pytest.raises(ValueError, match=r"quantize is 'q8_0', but .* is quantised already \(iq4_nl\)"):
        llm.load(tmp_path / "m.gguf", quantize="q8_0")


def with_generation(folder, **settings):
    (write_folder(folder) / "generation_config.json").write_text(json.dumps(settings))
    return llm.load(folder)


def greedy(count, penalty=1, suppressed=(), last=CONTEXT, **options):
    ids = list(IDS)
    for _ in range(count):
        logits = reference_logits(WEIGHTS, ids, **({"interleaved": False, "window": 5} | options))[-1]
        seen = ids[-last:]
        logits[seen] = np.minimum(logits[seen] / penalty, logits[seen] * penalty)
        logits[list(suppressed)] = -np.inf
        ids.append(int(logits.argmax()))
    return ids[len(IDS) :]


def test_an_end_token_with_a_decimal_point(tmp_path):
    want = greedy(6)
    model = with_generation(tmp_path, eos_token_id=[float(want[-1])])
    assert list(model.generate_ids(IDS)) == want[: want.index(want[-1])]


def test_penalties_and_lengths_in_a_generation_config(tmp_path):
    plain = greedy(12)
    model = with_generation(tmp_path, repetition_penalty=3.0, suppress_tokens=plain[:1], max_new_tokens=12)
    with bg.options(eager=False):
        assert list(model.generate_ids(IDS, stop=())) == greedy(12, 3, plain[:1]) != greedy(12, 1, plain[:1])
        assert list(model.generate_ids(IDS, stop=(), repetition_penalty=1, max_tokens=13)) == greedy(13, 1, plain[:1])
    assert list(with_generation(tmp_path, max_length=len(IDS) + 3).generate_ids(IDS, stop=())) == plain[:3]


def test_a_gguf_files_penalty_has_a_window(tmp_path):
    changes = {"general.sampling.penalty_repeat": 3.0, "general.sampling.penalty_last_n": 2}
    model = llm.load(write_model(tmp_path / "m.gguf", WEIGHTS, changes=changes))
    want = greedy(20, 3, last=2, interleaved=True, window=CONTEXT)
    assert list(model.generate_ids(IDS, max_tokens=20, stop=())) == want


@pytest.mark.parametrize(
    "filters", [{"top_k": 3}, {"top_p": 0.1}, {"min_p": 0.5}, {"min_p": 0.15, "top_p": 0.4, "top_k": 9}]
)
def test_sampling_uses_the_files_filters_in_order(tmp_path, filters):
    logits = reference_logits(WEIGHTS, IDS[:1], interleaved=False)[-1]
    order = np.argsort(-logits)[: filters.get("top_k")]
    shares = np.exp(logits[order]) / np.exp(logits[order]).sum()
    kept = (shares.cumsum() - shares < filters.get("top_p", 1)) & (shares >= filters.get("min_p", 0) * shares[0])
    model = with_generation(tmp_path, **filters)
    with bg.options(eager=False):
        drawn = {next(model.generate_ids(IDS[:1], temperature=1, seed=seed, stop=())) for seed in range(300)}
    assert drawn == set(order[kept].tolist())


@pytest.mark.parametrize(
    "settings", [{"no_repeat_ngram_size": 3}, {"bad_words_ids": [[1]]}, {"forced_eos_token_id": 2}]
)
def test_other_settings_for_generation_are_refused(tmp_path, settings):
    with pytest.raises(bg.FormatError, match=rf"generation_config\.json: has the setting '{min(settings)}'"):
        with_generation(tmp_path, **settings)


def write_adapter(folder, **changes):
    """Returns what it adds to each of the model's matrices."""
    random, tensors, added = np.random.default_rng(2), {}, {}
    modules = {"model.layers.1.self_attn.k_proj": "blk.1.attn_k.weight", "lm_head": "output.weight"}
    for module, name in modules.items():
        rows, columns = WEIGHTS.get(name, WEIGHTS["token_embd.weight"]).shape
        down, up = (0.1 * random.standard_normal(shape, np.float32) for shape in [(4, columns), (rows, 4)])
        tensors |= {f"base_model.model.{module}.lora_A.weight": down, f"base_model.model.{module}.lora_B.weight": up}
        added[name] = up @ down
    folder.mkdir(exist_ok=True)
    bg.save_weights(folder / "adapter_model.safetensors", tensors)
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 4, "lora_alpha": 12} | changes))
    return added


def adapted(added, scale):
    untied = WEIGHTS | {"output.weight": WEIGHTS["token_embd.weight"]}
    return untied | {name: untied[name] + scale * change for name, change in added.items()}


def test_an_adapter_beside_the_model_is_merged(tmp_path):
    added = write_adapter(write_folder(tmp_path))
    assert_logits(llm.load(tmp_path), adapted(added, 3), interleaved=False, window=5)


def test_a_named_adapter_is_merged_into_a_gguf_file(tmp_path):
    added = write_adapter(tmp_path / "lora", use_rslora=True)
    turned = {
        name: weight.reshape(-1, 2, 8, 64).swapaxes(1, 2).reshape(weight.shape)
        for name, weight in WEIGHTS.items()
        if "attn_q" in name or "attn_k" in name
    }
    model = llm.load(write_model(tmp_path / "m.gguf", WEIGHTS | turned), adapter=tmp_path / "lora")
    assert_logits(model, adapted(added, 6), interleaved=False)
    with pytest.raises(bg.FormatError, match="holds only a LoRA adapter"):
        llm.load(tmp_path / "lora")


@pytest.mark.parametrize("changes", [{"use_dora": True}, {"peft_type": "IA3"}, {"init_lora_weights": "pissa"}])
def test_other_adapters_are_refused(tmp_path, changes):
    write_adapter(write_folder(tmp_path), **changes)
    with pytest.raises(bg.FormatError, match=f"has the setting '{min(changes)}'"):
        llm.load(tmp_path)


@pytest.mark.parametrize(
    "name", ["config.json", "generation_config.json", "model.safetensors", "adapter_model.safetensors", "m.gguf"]
)
def test_a_git_lfs_pointer_is_named(tmp_path, name):
    write_adapter(write_folder(tmp_path))
    (tmp_path / name).write_text(LFS_POINTER)
    with pytest.raises(bg.FormatError, match=f"{name}: is a Git LFS pointer"):
        llm.load(tmp_path / name if name == "m.gguf" else tmp_path)


def test_a_gated_repository_is_named(monkeypatch):
    import huggingface_hub.errors

    class Gated(huggingface_hub.errors.GatedRepoError):
        def __init__(self):
            Exception.__init__(self, "401 Client Error.")

    def refuse(*_, **__):
        raise Gated

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse)
    with pytest.raises(OSError, match=r"owner/name: is a gated repository.*HF_TOKEN"):
        llm.load("owner/name")
