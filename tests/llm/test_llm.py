"""Language models: their logits against NumPy, generation, and what is refused."""

import concurrent.futures
import itertools
import json
import signal
import threading

import gguf
import ml_dtypes
import numpy as np
import pytest
from gguf_models import CONTEXT, END, TOKENS, random_weights, reference_logits, write_folder, write_model
from systems import press_ctrl_c

import brograph as bg
from brograph import llm
from brograph.cli import main
from brograph.llm.engine import scheduler
from brograph.llm.text.tokens import Piece, Text
from brograph.runtime.runner import Runner

WEIGHTS = random_weights()
IDS = np.random.default_rng(1).integers(0, 256, 21).tolist()


def assert_close(got, want, tolerance=2e-5):
    np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * np.abs(want).max())


def greedy(ids, count):
    for _ in range(count):
        ids = [*ids, int(reference_logits(WEIGHTS, ids)[-1].argmax())]
    return ids[-count:]


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("llm") / "tiny.gguf", WEIGHTS)


@pytest.fixture(scope="module")
def model(file):
    return llm.load(file)


@pytest.fixture(autouse=True)
def short_chunks(monkeypatch):
    monkeypatch.setattr(scheduler, "PROMPT_CHUNK", 16)


@pytest.fixture
def eager():
    with bg.options(eager=True):
        yield


def test_logits(model):
    assert_close(model.logits(np.array(IDS, np.int32)), reference_logits(WEIGHTS, IDS))
    assert model.logits([]).shape == (0, len(TOKENS))


def test_nothing_is_traced_or_compiled_after_the_first_token(model):
    next(model.generate_ids([1], max_tokens=1))
    before = bg.stats()
    for length in (1, 2, 7, 16, 17, 21):
        assert list(model.generate_ids(IDS[:length], max_tokens=9, stop=())) == greedy(IDS[:length], 9)
    after = bg.stats()
    assert [getattr(after, name) - getattr(before, name) for name in ("traces", "kernels_compiled", "eager_ops")] == [
        0
    ] * 3


def test_one_native_call_makes_one_token(model, monkeypatch):
    tokens, calls, run = model.generate_ids(IDS, stop=()), [], Runner.run
    next(tokens)
    monkeypatch.setattr(Runner, "run", lambda *arguments, **options: calls.append(run(*arguments, **options)))
    assert list(itertools.islice(tokens, 5)) == greedy(IDS, 6)[1:]
    assert len(calls) == 5


def test_where_generation_ends(model):
    want = greedy(IDS, CONTEXT - len(IDS) + 1)
    assert list(model.generate_ids(IDS, max_tokens=1000, stop=())) == want
    assert list(model.generate_ids(IDS, max_tokens=0)) == []
    assert list(model.generate_ids(IDS, stop=[want[4]])) == want[: want.index(want[4])]


def test_the_files_end_token_stops_it(tmp_path, eager):
    want = greedy(IDS, 5)
    model = llm.load(write_model(tmp_path / "m.gguf", WEIGHTS, changes={"tokenizer.ggml.eos_token_id": want[4]}))
    assert model._end_tokens == {want[4], END}
    assert list(model.generate_ids(IDS)) == want[: want.index(want[4])]


def test_tokens_are_drawn_as_sample_logits_draws_them(model):
    for temperature, seed in [(0.8, 3), (1.7, -1)]:
        options = {"temperature": temperature, "top_k": 40, "top_p": 0.9}
        traces = bg.stats().traces
        drawn = list(model.generate_ids(IDS, max_tokens=12, seed=seed, stop=(), **options))
        logits = reference_logits(WEIGHTS, IDS + drawn)[len(IDS) - 1 : -1].astype(np.float32)
        with bg.options(eager=True):
            assert drawn == bg.sample_logits(logits, seed, **options).tolist() != greedy(IDS, 12)
    assert bg.stats().traces == traces


def test_generations_may_be_interleaved(model):
    prompts = [IDS[:length] for length in (3, 9, 20)]
    want = [greedy(prompt, 6) for prompt in prompts]
    turns = []
    for turn in zip(*(model.generate_ids(prompt, max_tokens=6, stop=()) for prompt in prompts), strict=True):
        turns.append(turn)
        model.logits(IDS[::-1])
    assert np.transpose(turns).tolist() == want
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda ids: list(model.generate_ids(ids, max_tokens=6, stop=())), prompts)) == want


def test_ctrl_c_at_any_moment_stops_generation_and_leaves_the_model_working(model):
    want = greedy(IDS, 4)
    for delay in np.linspace(0.001, 0.01, 20):
        assert list(model.generate_ids(IDS, max_tokens=4, stop=())) == want
        timer = threading.Timer(delay, press_ctrl_c)
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            for _ in range(10_000):
                list(model.generate_ids([5, 6, 7], stop=()))
        timer.join()


def test_a_file_of_16_bit_floats(tmp_path, eager):
    stored, widened = dict(WEIGHTS), dict(WEIGHTS)
    for name in (name for name, weight in WEIGHTS.items() if weight.ndim == 2):
        narrow = WEIGHTS[name].astype(ml_dtypes.bfloat16 if "ffn" in name else np.float16)
        stored[name] = (narrow.view(np.uint8), "BF16") if "ffn" in name else narrow
        widened[name] = narrow.astype(np.float32)
    model = llm.load(write_model(tmp_path / "halves.gguf", stored))
    assert_close(model.logits(IDS), reference_logits(widened, IDS))
    assert {weight.dtype.itemsize for weight in model._decoder.weights.values() if weight.ndim == 2} == {2}


def test_a_file_that_mixes_block_formats(tmp_path):
    stored, decoded = dict(WEIGHTS), dict(WEIGHTS)
    for name in (name for name, weight in WEIGHTS.items() if weight.ndim == 2):
        kind = gguf.GGMLQuantizationType["Q4_0" if "ffn" in name else "Q5_1" if "attn_v" in name else "Q8_0"]
        stored[name] = gguf.quantize(WEIGHTS[name], kind), kind.name
        decoded[name] = gguf.dequantize(stored[name][0], kind)
    file, want = write_model(tmp_path / "mixed.gguf", stored), reference_logits(decoded, IDS)
    assert_close(llm.load(file, int8_activations=False).logits(IDS), want)
    rounded = llm.load(file).logits(IDS).numpy()
    assert 1e-4 < np.abs(rounded - want).max() / np.abs(want).max() < 0.05


def test_quantising_at_load_falls_back_where_blocks_do_not_fit(file, eager):
    model = llm.load(file, quantize="q4_k", int8_activations=False)
    decoded = {name: bg.dequantize(bg.quantize(w, "q8_0")).numpy() if w.ndim == 2 else w for name, w in WEIGHTS.items()}
    assert_close(model.logits(IDS), reference_logits(decoded, IDS))


@pytest.mark.parametrize("architecture", ["qwen2", "qwen3"])
def test_qwen(architecture, tmp_path, eager):
    weights = random_weights(architecture)
    write_model(tmp_path / "qwen.gguf", weights, architecture)
    assert_close(llm.load(tmp_path).logits(IDS), reference_logits(weights, IDS, interleaved=False))


def test_rope_scaling(tmp_path, eager):
    divisors = np.linspace(1, 8, 8, dtype=np.float32)
    weights, linear = WEIGHTS | {"rope_freqs.weight": divisors}, {"llama.rope.scaling.factor": 2.0}
    model = llm.load(write_model(tmp_path / "scaled.gguf", weights, changes=linear))
    assert_close(model.logits(IDS), reference_logits(WEIGHTS, IDS, slowdown=2 * divisors))


def test_a_llama_gguf_gives_the_logits_of_its_safetensors_copy(tmp_path, eager):
    def interleaved(matrix):
        """A GGUF file has side by side the two rows of a head that RoPE turns together."""
        return matrix.reshape(-1, 2, 8, 64).swapaxes(1, 2).reshape(matrix.shape)

    turned = {name: interleaved(value) for name, value in WEIGHTS.items() if "attn_q" in name or "attn_k" in name}
    assert "output.weight" not in WEIGHTS
    copy = llm.load(write_folder(tmp_path, model_type="llama", sliding_window=None))
    assert_close(llm.load(write_model(tmp_path / "m.gguf", WEIGHTS | turned)).logits(IDS), copy.logits(IDS).numpy())


def test_a_folder_with_a_sliding_window(tmp_path, model, eager):
    loaded = llm.load(str(write_folder(tmp_path)))
    assert_close(loaded.logits(IDS), reference_logits(WEIGHTS, IDS, interleaved=False, window=5))
    with pytest.raises(bg.FormatError, match=r"text needs its tokenizer\.json"):
        loaded.encode("the")
    model._text.tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": {"content": "<|im_end|>"}}))
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].content }}{{ eos_token }}")
    assert loaded.encode_chat([{"role": "user", "content": "the"}]) == [*model.encode("the"), END]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba"}, "its architecture, 'mamba', is not one of llama"),
        ({"hidden_act": "gelu"}, "its activation, 'gelu', is not silu"),
        ({"hidden_size": "64"}, "the setting hidden_size cannot be '64'"),
        ({"rope_scaling": {"type": "longrope"}}, "its RoPE scaling, 'longrope', is not"),
        ({"tie_word_embeddings": False}, "lacks the tensor lm_head.weight"),
        ({"quantization_config": {"bits": 4}}, "quantised by another library"),
    ],
)
def test_refused_folders(tmp_path, changes, message):
    with pytest.raises(bg.FormatError, match=f"{tmp_path.name}: .*{message}"):
        llm.load(write_folder(tmp_path, **changes))


@pytest.mark.parametrize(
    ("architecture", "changes", "tensors", "message"),
    [
        ("mamba", {}, {}, "its architecture, 'mamba', is not one of llama, qwen2, qwen3"),
        ("llama", {"llama.block_count": None}, {}, "lacks the setting llama.block_count"),
        ("llama", {"llama.block_count": 3}, {}, "lacks the tensor blk.2.attn_norm.weight"),
        ("llama", {"llama.block_count": 1}, {}, "has the tensor blk.1.attn_k.weight, which is no part"),
        ("llama", {"llama.attention.head_count": 0}, {}, "head_count must be positive"),
        ("llama", {"llama.attention.head_count_kv": 3}, {}, "4 heads cannot share 3"),
        ("llama", {"llama.feed_forward_length": 32}, {}, r"must have shape \(64, 32\), but has \(64, 96\)"),
        ("llama", {"split.count": 2}, {}, "is one of 2 parts, whose names must end"),
        ("llama", {}, {"output_norm.weight": np.ones(64, np.int32)}, "must be of floats, but is int32"),
        ("llama", {}, {"output.weight": (np.zeros((len(TOKENS), 34), np.uint8), "MXFP4")}, "block type MXFP4"),
    ],
)
def test_refused_files(tmp_path, architecture, changes, tensors, message):
    with pytest.raises(bg.FormatError, match=rf"bad\.gguf: .*{message}"):
        llm.load(write_model(tmp_path / "bad.gguf", WEIGHTS | tensors, architecture, changes))


def test_refused_sources_and_options(tmp_path, file):
    (tmp_path / "cut").write_bytes(file.read_bytes()[:-100])
    (tmp_path / "empty").touch()
    for source, options, error, message in [
        (tmp_path / "cut", {}, bg.FormatError, "is cut short"),
        (tmp_path / "empty", {}, bg.FormatError, "not a GGUF file"),
        (tmp_path, {}, bg.FormatError, "holds no config.json and no GGUF file"),
        (tmp_path / "missing", {}, FileNotFoundError, "No such file or folder"),
        (file, {"context": CONTEXT + 1}, ValueError, f"trained on at most {CONTEXT} tokens"),
        (file, {"context": 0}, ValueError, "context must be at least 1"),
        (file, {"quantize": "q9"}, ValueError, "format must be"),
    ]:
        with pytest.raises(error, match=message):
            llm.load(source, **options)


@pytest.mark.parametrize(
    ("ids", "options", "error", "message"),
    [
        ([1, len(TOKENS)], {}, IndexError, f"token id {len(TOKENS)} is out of range"),
        ([-1], {}, IndexError, "token id -1 is out of range"),
        ([1] * (CONTEXT + 1), {}, ValueError, f"has {CONTEXT + 1} tokens, but the context holds {CONTEXT}"),
        ([], {}, ValueError, "at least one token"),
        ([1.0], {}, TypeError, "a token id must be an int"),
        ("text", {}, TypeError, "needs a sequence of token ids"),
        ([1], {"stop": [1.5]}, TypeError, "stop: a token id must be an int"),
        ([1], {"stop": ""}, ValueError, "a string in stop cannot be empty"),
        ([1], {"repetition_penalty": 0}, ValueError, "repetition_penalty must be above 0"),
        ([1], {"max_tokens": -1}, ValueError, "max_tokens must be at least 0"),
        ([1], {"temperature": np.nan}, ValueError, "temperature must be in"),
        ([1], {"top_k": 0}, ValueError, "top_k must be at least 1"),
        ([1], {"top_p": 1.5}, ValueError, "top_p must be in"),
    ],
)
def test_a_refused_call_raises_at_once_and_leaves_the_model_working(model, ids, options, error, message):
    with pytest.raises(error, match=message):
        model.generate_ids(ids, **options)
    assert list(model.generate_ids(IDS, max_tokens=2)) == greedy(IDS, 2)


def test_the_command(file, model, capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as ended:
            main(["generate", str(file), *arguments])
        return ended.value.code, *capsys.readouterr()

    status, text, speeds = run("the cat", "-n", "9")
    assert (status, text) == (0, "".join(model.chat([{"role": "user", "content": "the cat"}], max_tokens=9)) + "\n")
    assert "generated: 9 tokens" in speeds and speeds.count("tokens/s") == 2
    report = json.loads(run("the cat", "--raw", "-n", "9", "--json")[1])
    assert report["text"] == model.decode(greedy(model.encode("the cat"), 9))
    assert report["prompt"]["tokens"] == 6 and report["generated"]["tokens_per_second"] > 0
    assert run("x" * 49, "--raw") == (2, "", "Error: generate: the prompt has 49 tokens, but the context holds 48\n")
    assert run("x", "--raw", "--system", "y")[0] == 2


def test_ctrl_c_ends_the_command_without_a_traceback(file, capsys, monkeypatch, eager):
    def two_pieces(*_, **__):
        yield from (Piece([1], text) for text in "ab")
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(Text, "pieces", two_pieces)
    with pytest.raises(SystemExit, match="130"):
        main(["generate", str(file), "the cat"])
    assert capsys.readouterr() == ("ab\n", "")
