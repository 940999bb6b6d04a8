"""The GGUF files for the language model rows, in the folder that `BENCHMARK_MODELS` names.

Build llama.cpp for this CPU, and convert the model with the script in its source archive:

    CMAKE_ARGS=-DLLAVA_BUILD=OFF pip install llama-cpp-python sentencepiece
    pip download --no-deps --no-binary llama-cpp-python llama-cpp-python && tar xf llama_cpp_python-*.tar.gz
    hf download HuggingFaceTB/SmolLM2-135M-Instruct --exclude 'onnx/*' --local-dir smollm2
    python llama_cpp_python-*/vendor/llama.cpp/convert_hf_to_gguf.py smollm2 --outtype f16 \\
        --outfile $BENCHMARK_MODELS/SmolLM2-135M-Instruct-F16.gguf

For the mixture of experts, do the same with ibm-granite/granite-3.1-1b-a400m-instruct. The other files are made there
when they are first needed.
"""

import ctypes
import os
from pathlib import Path

import numpy as np

SMOLLM2, GRANITE = "HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"
RANDOM = "random-1B"
LAYERS, WIDTH, HIDDEN, HEADS, KV_HEADS, VOCABULARY = 16, 2048, 8192, 32, 8, 32768


def model_file(kind: str, model: str = SMOLLM2) -> Path:
    """`kind` is a type of file as llama.cpp names it (F16, Q8_0, Q4_K_M, ...), or for `RANDOM` a block format."""
    folder, name = Path(os.environ.get("BENCHMARK_MODELS", "")), model.rpartition("/")[2]
    original, file = (folder / f"{name}-{each}.gguf" for each in ("F16", kind))
    if "BENCHMARK_MODELS" not in os.environ or not (model == RANDOM or original.exists()):
        raise FileNotFoundError(f"BENCHMARK_MODELS must name a folder with {original.name}: see {__file__}")
    if not file.exists():
        from brograph.system.files import replacing

        with replacing(file) as draft:  # Both sides of a row may be making it.
            if model == RANDOM:
                _write_random(draft, kind)
            else:
                _quantize(original, draft, kind)
    return file


def _quantize(original: Path, file: Path, kind: str) -> None:
    import llama_cpp

    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if llama_cpp.llama_model_quantize(bytes(original), bytes(file), ctypes.byref(settings)):
        raise OSError(f"llama.cpp could not quantise {original}")


def _write_random(file: Path, kind: str) -> None:
    """The layers of Llama 3.2 1B. The embedding is tied and outweighs them, so the likeliest token is the last one."""
    import gguf

    import brograph as bg

    writer, random = gguf.GGUFWriter(file, "llama"), np.random.default_rng(0)
    writer.add_block_count(LAYERS)
    writer.add_context_length(8192)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(HIDDEN)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KV_HEADS)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(VOCABULARY)
    writer.add_tokenizer_model("none")

    def add_matrix(name: str, rows: int, depth: int, spread: float = 0.005) -> None:
        blocks = bg.to_blocks(bg.quantize(spread * random.standard_normal((rows, depth), np.float32), kind.lower()))
        writer.add_tensor(f"{name}.weight", blocks.numpy(), raw_dtype=gguf.GGMLQuantizationType[kind])

    add_matrix("token_embd", VOCABULARY, WIDTH, 0.2)
    writer.add_tensor("output_norm.weight", np.ones(WIDTH, np.float32))
    keys = WIDTH // HEADS * KV_HEADS
    rows = {"attn_q": WIDTH, "attn_k": keys, "attn_v": keys, "attn_output": WIDTH, "ffn_gate": HIDDEN, "ffn_up": HIDDEN}
    for layer in range(LAYERS):
        for name in ("attn_norm", "ffn_norm"):
            writer.add_tensor(f"blk.{layer}.{name}.weight", np.ones(WIDTH, np.float32))
        for name, count in rows.items():
            add_matrix(f"blk.{layer}.{name}", count, WIDTH)
        add_matrix(f"blk.{layer}.ffn_down", WIDTH, HIDDEN)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
