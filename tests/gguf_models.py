"""Tiny language models, written with the `gguf` package, and their logits in plain NumPy."""

import json

import gguf
import numpy as np
from tokenizers.pre_tokenizers import ByteLevel

import brograph as bg

LAYERS, WIDTH, HIDDEN, HEADS, KV_HEADS, HEAD_SIZE, CONTEXT, BASE = 2, 64, 96, 4, 2, 16, 48, 500.0
MERGES = ["Ġ t", "h e", "Ġt he", "1 2"]
TOKENS = [*sorted(ByteLevel.alphabet()), *(merge.replace(" ", "") for merge in MERGES), "<|im_start|>", "<|im_end|>"]
START, END = len(TOKENS) - 2, len(TOKENS) - 1
TEMPLATE = (
    "{% for message in messages %}{{ bos_token + message.content + eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}{{ bos_token }}{% endif %}"
)


def random_weights(architecture="llama"):
    random, keys = np.random.default_rng(0), KV_HEADS * HEAD_SIZE
    shapes = {"attn_norm": (WIDTH,), "attn_q": (WIDTH, WIDTH), "attn_k": (keys, WIDTH), "attn_v": (keys, WIDTH)}
    shapes |= {"attn_output": (WIDTH, WIDTH), "ffn_norm": (WIDTH,), "ffn_down": (WIDTH, HIDDEN)}
    shapes |= {"ffn_gate": (HIDDEN, WIDTH), "ffn_up": (HIDDEN, WIDTH)}
    shapes |= {"attn_q_norm": (HEAD_SIZE,), "attn_k_norm": (HEAD_SIZE,)} if architecture == "qwen3" else {}
    shapes = {f"{name}.weight": shape for name, shape in shapes.items()}
    if architecture == "qwen2":
        shapes |= {"attn_q.bias": (WIDTH,), "attn_k.bias": (keys,), "attn_v.bias": (keys,)}
    shapes = {f"blk.{layer}.{name}": shape for layer in range(LAYERS) for name, shape in shapes.items()}
    shapes |= {"token_embd.weight": (len(TOKENS), WIDTH), "output_norm.weight": (WIDTH,)}
    shapes |= {} if architecture == "llama" else {"output.weight": (len(TOKENS), WIDTH)}
    return {name: 0.15 * random.standard_normal(shape, np.float32) + ("norm" in name) for name, shape in shapes.items()}


def write_gguf(path, tensors, metadata=None, architecture="llama", **splitting):
    """A tensor is an array, or its bytes and the name of its type. Metadata that is None is left out."""
    writer = gguf.GGUFWriter(path, architecture, **splitting)
    for key, value in (metadata or {}).items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        if isinstance(tensor, tuple):
            writer.add_tensor(name, tensor[0], raw_dtype=gguf.GGMLQuantizationType[tensor[1]])
        else:
            writer.add_tensor(name, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_model(path, weights, architecture="llama", changes=None, **splitting):
    sizes = {"block_count": LAYERS, "embedding_length": WIDTH, "feed_forward_length": HIDDEN, "context_length": CONTEXT}
    sizes |= {"attention.head_count": HEADS, "attention.head_count_kv": KV_HEADS, "rope.freq_base": BASE}
    sizes |= {"attention.layer_norm_rms_epsilon": 1e-5}
    vocabulary = {"model": "gpt2", "pre": "smollm", "tokens": TOKENS, "merges": MERGES, "bos_token_id": START}
    vocabulary |= {"eos_token_id": END, "token_type": [1] * START + [3, 3]}
    metadata = {f"{architecture}.{key}": value for key, value in sizes.items()}
    metadata |= {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}
    metadata |= {"tokenizer.chat_template": TEMPLATE} | (changes or {})
    return write_gguf(path, weights, metadata, architecture, **splitting)


def folder_weights(weights):
    """By the names that transformers gives them."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, LAYERS)
    parts = ["input_layernorm", "post_attention_layernorm", *(f"self_attn.{name}_proj" for name in "qkvo")]
    parts += ["self_attn.q_norm", "self_attn.k_norm", *(f"mlp.{name}_proj" for name in ("gate", "up", "down"))]
    theirs = ["model.embed_tokens", "model.norm", "lm_head"]
    theirs += [f"model.layers.{layer}.{part}" for layer in range(LAYERS) for part in parts]
    ours = {f"{names.get_name(name)}.{kind}": f"{name}.{kind}" for name in theirs for kind in ("weight", "bias")}
    return {ours[name]: weight for name, weight in weights.items()}


def write_folder(folder, weights=None, **changes):
    """A setting that is `...` is left out."""
    bg.save_weights(folder / "model.safetensors", folder_weights(weights or random_weights()))
    config = {"model_type": "mistral", "num_hidden_layers": LAYERS, "hidden_size": WIDTH, "intermediate_size": HIDDEN}
    config |= {"num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS, "max_position_embeddings": CONTEXT}
    config |= {"rms_norm_eps": 1e-5, "rope_theta": BASE, "tie_word_embeddings": True, "sliding_window": 5}
    config = {key: value for key, value in (config | changes).items() if value is not ...}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def scripted(model, ids):
    """Makes the model write `ids`, whatever it reads."""
    list(model.generate_ids([1], max_tokens=1))
    _, sampler = model._scheduler._compiled
    sampler.choose = lambda _logits, _sampling, _tokens, made, _allowed: ids[made]
    # With a penalty, even a greedy choice is the sampler's.
    model._defaults = model._defaults._replace(repetition_penalty=2)
    return model


def with_experts(weights, count=4, hidden=64):
    """The same model, with so many experts in each layer."""
    random = np.random.default_rng(3)
    shapes = {"gate_inp": (count, WIDTH), "down_exps": (count, WIDTH, hidden)}
    shapes |= dict.fromkeys(["gate_exps", "up_exps"], (count, hidden, WIDTH))
    dense = tuple(f"ffn_{part}.weight" for part in ("gate", "up", "down"))
    return {name: weight for name, weight in weights.items() if not name.endswith(dense)} | {
        f"blk.{layer}.ffn_{part}.weight": 0.15 * random.standard_normal(shape, np.float32)
        for layer in range(LAYERS)
        for part, shape in shapes.items()
    }


def _two_experts(x, router, gates, ups, downs):
    scores = np.exp(x @ router.T)
    shares = np.where(scores >= np.sort(scores)[:, -2:-1], scores, 0)
    gate, up = x @ gates.mT, x @ ups.mT
    return np.einsum("te,etw->tw", shares / shares.sum(-1, keepdims=True), gate / (1 + np.exp(-gate)) * up @ downs.mT)


def reference_logits(weights, ids, interleaved=True, slowdown=1.0, window=CONTEXT, magnitude=1.0):
    """`window` is one for all layers, or one for each."""
    count = len(ids)

    def norm(x, name):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-5) * weights[f"{name}.weight"]

    def linear(x, name):
        return x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)

    def heads(x, name):
        y = linear(x, name).reshape(count, -1, HEAD_SIZE).swapaxes(0, 1)
        y = norm(y, f"{name}_norm") if f"{name}_norm.weight" in weights else y
        return y.repeat(HEADS // len(y), 0)

    def turned(x):
        pairs = x[..., 0::2] + 1j * x[..., 1::2] if interleaved else x[..., :8] + 1j * x[..., 8:]
        return magnitude * pairs * np.exp(1j * np.arange(count)[:, None] * BASE ** -(np.arange(8) / 8) / slowdown)

    x = weights["token_embd.weight"][ids].astype(np.float64)
    for layer, seen in enumerate(np.broadcast_to(window, LAYERS)):
        block = f"blk.{layer}."
        q, k, v = (heads(norm(x, block + "attn_norm"), f"{block}attn_{name}") for name in "qkv")
        shares = np.triu(np.tril(np.exp((turned(q) @ turned(k).conj().mT).real / HEAD_SIZE**0.5)), 1 - seen)
        attended = shares / shares.sum(-1, keepdims=True) @ v
        x = x + linear(attended.swapaxes(0, 1).reshape(count, -1), block + "attn_output")
        if f"{block}ffn_gate_inp.weight" in weights:
            parts = (weights[f"{block}ffn_{part}.weight"] for part in ("gate_inp", "gate_exps", "up_exps", "down_exps"))
            x = x + _two_experts(norm(x, block + "ffn_norm"), *parts)
            continue
        gate, up = (linear(norm(x, block + "ffn_norm"), block + name) for name in ("ffn_gate", "ffn_up"))
        x = x + linear(gate / (1 + np.exp(-gate)) * up, block + "ffn_down")
    return linear(norm(x, "output_norm"), "output" if "output.weight" in weights else "token_embd")
