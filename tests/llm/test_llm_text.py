"""A GGUF file's tokenizer and chat template, and streaming text."""

import pytest
from gguf_models import END, START, TOKENS, random_weights, write_model

import brograph as bg
from brograph import llm

PIECES = {"▁": -9.0, "a": -9.0, "b": -9.0, "c": -9.0, "ab": -2.0, "bc": -1.0, "▁a": -3.0}
SENTENCEPIECE = {
    "tokenizer.ggml.model": "llama",
    "tokenizer.ggml.tokens": ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *PIECES],
    "tokenizer.ggml.token_type": [2, 3, 3] + [6] * 256 + [1] * len(PIECES),
    "tokenizer.ggml.scores": [0.0] * 259 + list(PIECES.values()),
    "tokenizer.ggml.bos_token_id": 1,
    "tokenizer.ggml.eos_token_id": 2,
}
MESSAGES = [{"role": "user", "content": "he"}]


def streamed(text, ids, after=()):
    return [piece.text for piece in text.pieces(ids, after) if piece.text]


@pytest.fixture
def load(tmp_path):
    return lambda changes=None: llm.load(write_model(tmp_path / "tiny.gguf", random_weights(), changes=changes))


@pytest.mark.parametrize(
    ("name", "want"),
    [
        ("smollm", ["Ġthe", "1", "2", "e", "Ì", "ģ", "<|im_end|>"]),
        ("default", ["Ġthe", "12", "e", "Ì", "ģ", "<|im_end|>"]),
        ("llama-bpe", ["<|im_start|>", "Ġthe", "12", "e", "Ì", "ģ", "<|im_end|>"]),
        ("tekken", ["<|im_start|>", "Ġthe", "1", "2", "e", "Ì", "ģ", "<|im_end|>"]),
        ("qwen2", ["Ġthe", "1", "2", "Ã", "©", "<|im_end|>"]),
    ],
)
def test_each_pre_tokenizer(load, name, want):
    ids = load({"tokenizer.ggml.pre": name}).encode(" the12e\N{COMBINING ACUTE ACCENT}<|im_end|>")
    assert [TOKENS[number] for number in ids] == want


def test_sentencepiece_merges_by_score_and_falls_back_to_bytes(load):
    text, tokens = load(SENTENCEPIECE)._text, SENTENCEPIECE["tokenizer.ggml.tokens"]
    ids = text.encode("abc é</s>")
    assert [tokens[number] for number in ids] == ["<s>", "▁a", "bc", "▁", "<0xC3>", "<0xA9>", "</s>"]
    assert text.decode(ids[1:]) == "abc é</s>"
    # The space that starts a text is dropped, but not one that follows a prompt.
    assert streamed(text, ids[1:3]) == ["a", "bc"]
    assert streamed(text, ids[1:3], after=ids[:-1]) == [" a", "bc"]


@pytest.mark.parametrize("changes", [{}, SENTENCEPIECE])
def test_text_streams_in_whole_characters(load, changes):
    text = load(changes)._text
    ids = text.encode("é🙂🙂 東a")[len(text.start) :]
    assert streamed(text, ids) == list("é🙂🙂 東a")
    assert streamed(text, ids[-4:], after=ids[:-5]) == list("東a")
    assert "".join(streamed(text, ids[:-2])) == text.decode(ids[:-2])


def test_a_chat_starts_with_one_start_token(load):
    model = load({"tokenizer.ggml.add_bos_token": True})
    assert model.encode("he") == [START, TOKENS.index("he")]
    assert model._text.encode_chat(MESSAGES) == [START, TOKENS.index("he"), END, START]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "has no chat template"),
        ("{% for %}", "chat template failed"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.__class__.__name__ }}", "is unsafe"),
        ("{{ messages.clear() }}", "is unsafe"),
    ],
)
def test_refused_templates(load, template, message):
    with pytest.raises(ValueError, match=message):
        load({"tokenizer.chat_template": template}).chat(MESSAGES)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tokenizer.ggml.model": "bert"}, "its tokenizer is 'bert'"),
        ({"tokenizer.ggml.pre": "falcon"}, "its pre-tokenizer, 'falcon', is not one of"),
        ({"tokenizer.ggml.merges": ["no such"]}, "merges do not fit"),
        ({"tokenizer.ggml.token_type": [1]}, "has 1 entries"),
    ],
)
def test_a_bad_tokenizer_is_refused_only_when_text_is_wanted(load, changes, message):
    model = load(changes)
    with pytest.raises(bg.FormatError, match=rf"tiny\.gguf: .*{message}"):
        model.encode("the")


def test_refused_arguments(load):
    model = load()
    for call, argument, error, message in [
        (model.encode, b"bytes", TypeError, "needs a string"),
        (model.encode, "a\udc80", ValueError, "not valid Unicode at character 1"),
        (model.decode, [len(TOKENS)], IndexError, "out of range"),
        (model.chat, "hello", TypeError, "list of dicts"),
        (model.chat, [], ValueError, "at least one message"),
    ]:
        with pytest.raises(error, match=message):
            call(argument)
