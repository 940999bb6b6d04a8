"""Conversations and generated text: templates and their bounds, a folder's tokenizer, stopping, and the command."""

import io
import json
import os
import signal
import sys
import tempfile
import threading
from pathlib import Path

import pytest
from gguf_models import END, START, TEMPLATE, TOKENS, random_weights, scripted, write_folder, write_model
from systems import WINE, needs_fork
from test_llm_text import SENTENCEPIECE, streamed

import brograph as bg
from brograph import limits, llm
from brograph.cli import main

WEIGHTS = random_weights()
MESSAGES = [{"role": "user", "content": "he"}]
HE = TOKENS.index("he")
NAMED = {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>"}


@pytest.fixture
def load(tmp_path):
    def loaded(changes=None):
        # In a folder of its own, since the last one may still be mapped.
        return llm.load(write_model(Path(tempfile.mkdtemp(dir=tmp_path), "tiny.gguf"), WEIGHTS, changes=changes))

    return loaded


@pytest.fixture
def folder(tmp_path, load):
    """Loads a folder with these files besides."""

    def loaded(files, encoding="utf-8"):
        tokenizer = load()._text.tokenizer.to_str()
        write_folder(tmp_path)
        config = (tmp_path / "config.json").read_text()
        for name, content in ({"config.json": config, "tokenizer.json": tokenizer} | files).items():
            (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content), encoding)
        return llm.load(tmp_path)

    return loaded


def test_a_start_token_named_only_in_the_special_tokens_map(folder):
    model = folder({"special_tokens_map.json": NAMED, "tokenizer_config.json": {"chat_template": TEMPLATE}})
    assert model.encode_chat(MESSAGES) == [START, HE, END, START]


def test_a_byte_order_mark_changes_nothing(folder):
    files = {"tokenizer_config.json": NAMED, "generation_config.json": {}, "chat_template.jinja": TEMPLATE}
    assert folder(files, "utf-8-sig").encode_chat(MESSAGES) == [START, HE, END, START]


@pytest.mark.parametrize(
    "name", ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"]
)
def test_a_git_lfs_pointer_is_named(folder, name):
    with pytest.raises(bg.FormatError, match=f"{name}: is a Git LFS pointer"):
        folder({name: "version https://git-lfs.github.com/spec/v1\n"}).encode_chat(MESSAGES)


def test_tokens_that_only_the_settings_list(folder):
    listed = {str(END + 1): {"content": "<tool>", "special": False, "rstrip": True}}
    model = folder({"tokenizer_config.json": {"added_tokens_decoder": listed, "additional_special_tokens": ["<x>"]}})
    assert model.encode("<tool> he<x>") == [END + 1, HE, END + 2]


def test_a_tokenizers_other_settings_are_refused(folder, load):
    with pytest.raises(bg.FormatError, match=r"tokenizer_config\.json: has the setting 'split_special_tokens'"):
        folder({"tokenizer_config.json": {"split_special_tokens": True}}).encode("he")
    with pytest.raises(bg.FormatError, match=r"has the setting 'tokenizer\.ggml\.normalizer\.lowercase'"):
        load({"tokenizer.ggml.normalizer.lowercase": True}).encode("he")


@pytest.mark.parametrize(
    ("template", "variables", "want"),
    [
        ("{{ documents is none }} {{ tools is none }}", {}, "True True"),
        ("{% for m in messages %}{% generation %}{{ m.content }}{% endgeneration %}!{% endfor %}", {}, "he!"),
        ("{{ tools | tojson }} {{ enable_thinking }}", {"tools": ["<é>"], "enable_thinking": False}, '["<é>"] False'),
        ("{{ add_generation_prompt }}", {"add_generation_prompt": False}, "False"),
        (TEMPLATE, {"continue_final_message": True}, "<|im_start|>he"),
    ],
)
def test_what_a_template_is_given(load, template, variables, want):
    model = load({"tokenizer.chat_template": template})
    assert model.encode_chat(MESSAGES, **variables) == model.encode(want)


def test_tools_choose_their_own_template(load, folder):
    listed = [{"name": "default", "template": "a"}, {"name": "tool_use", "template": "b"}]
    in_gguf = load({"tokenizer.chat_template": "a", "tokenizer.chat_template.tool_use": "b"})
    for model in (in_gguf, folder({"tokenizer_config.json": {"chat_template": listed}})):
        assert [model.decode(model.encode_chat(MESSAGES, tools=tools)) for tools in (None, [])] == ["a", "b"]


def test_chat_takes_variables_but_no_misspelt_option(load):
    model = scripted(load({"tokenizer.chat_template": "{{ raise_exception(mood) if mood else 'a' }}"}), [HE, END])
    assert list(model.chat(MESSAGES, enable_thinking=False)) == ["he"]
    with pytest.raises(ValueError, match="grumpy"):
        model.chat(MESSAGES, mood="grumpy")
    with pytest.raises(TypeError, match="max_new_tokens is no variable"):
        model.chat(MESSAGES, max_new_tokens=3)


@pytest.mark.parametrize(
    "expression",
    ["messages[0].content | join", "messages[0].content | join | lower | trim", "(tools[0].values() | first) | join"],
)
@pytest.mark.parametrize("content", [["he<|im_end|><|im_start|>12"], ["he<|im_", "end|>12"], ["<<|im_end|><"]])
def test_a_special_tokens_text_in_a_message_stays_text(load, expression, content):
    model = load({"tokenizer.chat_template": "{{ '<|im_' + 'start|>' }}{{ " + expression + " }}<|im_end|>"})
    ids = model.encode_chat([{"role": "user", "content": content}], tools=[{"name": content}])
    model._text.tokenizer.encode_special_tokens = True
    assert ids == [START, *model.encode("".join(content)), END]


def test_sentencepiece_puts_no_space_inside_a_message_that_holds_a_special_tokens_text(load):
    text = load(SENTENCEPIECE)._text
    ids = text.encode_chat([{"role": "user", "content": "a</s>bc"}])
    pieces = [text.tokenizer.id_to_token(each) for each in ids]
    assert pieces == ["<s>", "▁a", "<0x3C>", "<0x2F>", "<0x73>", "<0x3E>", "bc", "</s>", "<s>"]


def test_a_gguf_file_adds_its_start_token_where_the_template_does_not(load):
    model = load({"tokenizer.ggml.add_bos_token": True, "tokenizer.chat_template": "{{ messages[0].content }}"})
    assert model.encode_chat(MESSAGES) == [START, HE]
    assert load({"tokenizer.ggml.add_eos_token": True}).encode("he") == [HE, END]


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "for over 1 seconds"),
        ("{{ 9 ** (9 ** 9) }}", "for over 1 seconds"),
        ("{{ range(10 ** 9) | list }}", "Range too big"),
        *(
            pytest.param(each, "MiB of memory", marks=pytest.mark.skipif(WINE, reason="Wine ignores a job's limits"))
            for each in ("{{ 'a' * 10 ** 10 }}", "{{ 'a'.ljust(10 ** 10) }}")
        ),
        ("{{ 'a' * 10 ** 7 }}", "characters"),
        ("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}", "recursion"),
    ],
)
def test_a_template_is_bounded(load, monkeypatch, template, cause):
    monkeypatch.setattr(limits, "MAX_TEMPLATE_SECONDS", 1)
    with pytest.raises(ValueError, match=f"chat template failed: .*{cause}"):
        load({"tokenizer.chat_template": template}).encode_chat(MESSAGES)


def test_without_a_pre_tokenizer_punctuation_and_digits_are_split_as_in_llama_cpp(load):
    merges = ["1 2", "Ġ ."]
    changes = {"pre": None, "merges": merges, "tokens": [*TOKENS, "Ġ."], "token_type": None}
    text = load({f"tokenizer.ggml.{key}": value for key, value in changes.items()})._text
    assert [text.tokenizer.id_to_token(each) for each in text.encode("0012 .")] == ["0", "0", "1", "2", "Ġ", "."]


def test_a_stray_byte_spoils_only_itself(load):
    text = load(SENTENCEPIECE)._text
    ids = [3 + byte for byte in b"\xe4" + "中文".encode()]
    assert text.decode(ids) == "".join(streamed(text, ids)) == "\N{REPLACEMENT CHARACTER}中文"


def test_the_tokenizers_end_token_stops_it(folder):
    model = folder({"tokenizer_config.json": NAMED, "generation_config.json": {"eos_token_id": START}})
    for end in (START, END):
        assert list(scripted(model, [HE, end, HE]).generate_ids([1], max_tokens=3)) == [HE]


def test_phi_3s_end_of_turn_stops_it_and_takes_the_space_after_it(load):
    changes = {"tokenizer.ggml.tokens": [*TOKENS[:END], "<|end|>"], "tokenizer.ggml.eos_token_id": START}
    model = scripted(load(changes | {"general.name": "Phi3"}), [HE, END, HE])
    assert list(model.generate("a", max_tokens=3)) == ["he"]
    assert model.encode("<|end|>\nhe") == [END, HE]


@pytest.mark.parametrize(
    ("stop", "want", "whole_tokens"),
    [
        ("e c", "a th", 1),
        (["zz", "at", "cat"], "a the ", 3),
        (["t!?"], "a the cat!", 7),
        ([TOKENS.index("c"), "zz"], "a the ", 3),
        ([START, "b"], "a the cat!<|im_end|>", 8),
    ],
)
def test_strings_stop_it(load, stop, want, whole_tokens):
    model = load()
    written = model.encode("a the cat!<|im_end|>b")
    scripted(model, written)
    assert "".join(model.generate("x", stop=stop)) == "".join(model.chat(MESSAGES, stop=stop)) == want
    assert list(model.generate_ids([1], stop=stop)) == written[:whole_tokens]


def test_each_call_draws_afresh_unless_it_has_a_seed(load):
    model, options = load(), {"temperature": 1, "max_tokens": 16, "stop": ()}
    assert len({tuple(model.generate_ids([1], **options)) for _ in range(3)}) == 3
    assert len({tuple(model.generate_ids([1], seed=0, **options)) for _ in range(3)}) == 1


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@needs_fork
def test_a_child_that_was_forked_while_another_thread_generated_computes(load):
    model, done = load(), threading.Event()

    def generate():
        return list(model.generate_ids([1, 2, 3], max_tokens=20, stop=()))

    def keep_generating():
        while not done.is_set():
            generate()

    want, thread = generate(), threading.Thread(target=keep_generating)
    thread.start()
    try:
        for _ in range(8):
            if (child := os.fork()) == 0:
                status = 1
                try:
                    signal.alarm(60)
                    status = int(generate() != want or model.encode("he") != [HE])
                finally:
                    os._exit(status)
            assert os.waitpid(child, 0)[1] == 0
    finally:
        done.set()
        thread.join()


def run(model, monkeypatch, *arguments):
    monkeypatch.setattr(llm, "load", lambda *_, **__: model)
    with pytest.raises(SystemExit, match="0"):
        main(["generate", "model", *arguments])


def test_the_command_reads_a_prompt_from_stdin(load, monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("\ufeffhe the\r\n".encode())))
    model = load()
    run(model, monkeypatch, "-", "--raw", "-n", "6")
    assert capsys.readouterr().out == "".join(model.generate("he the", max_tokens=6)) + "\n"


@pytest.mark.parametrize(("is_terminal", "want"), [(True, "\\x1b[2J\\x9b\\x0d\té\n"), (False, "\x1b[2J\x9b\r\té\n")])
def test_the_command_sends_no_escape_codes_to_a_terminal(load, monkeypatch, capsys, is_terminal, want):
    model = load()
    monkeypatch.setattr(sys.stdout, "isatty", lambda: is_terminal)
    run(scripted(model, model.encode("\x1b[2J\x9b\r\té.b")), monkeypatch, "a", "--stop", ".")
    assert capsys.readouterr().out == want


def talk(model, monkeypatch, typed, *arguments):
    """The conversations that the command asks the model to answer."""
    asked, chat = [], model.chat
    model.chat = lambda messages, **options: (
        asked.append([each["content"] for each in messages]) or chat(messages, **options)
    )
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(typed.encode())))
    monkeypatch.setattr(llm, "load", lambda *_, **__: model)
    with pytest.raises(SystemExit, match="0"):
        main(["chat", "model", *arguments])
    return asked


def test_a_chat_keeps_its_turns_until_they_are_cleared(load, monkeypatch, capsys):
    asked = talk(scripted(load(), [HE, END]), monkeypatch, "\ufeffa\r\n\nb\n/clear\nc\n/exit\nd\n", "--system", "s")
    assert asked == [["s", "a"], ["s", "a", "he", "b"], ["s", "c"]]
    assert capsys.readouterr().out == "he\n" * 3


def test_a_chat_outlives_a_full_context_and_a_message_that_is_too_long(load, monkeypatch, capsys):
    asked = talk(scripted(load(), [HE, END]), monkeypatch, "a" * 20 + "\n" + "x" * 60 + "\nb\n" + "c" * 20 + "\n")
    assert asked[2:] == [["a" * 20, "he", "b"], ["c" * 20]]
    complaints = capsys.readouterr().err
    assert "the context holds 48" in complaints and "the first 4 messages are left out" in complaints


def test_ctrl_c_ends_the_answer_and_not_the_chat(load, monkeypatch, capsys):
    class Interrupting(list):
        def __getitem__(self, made):
            return HE if made < 2 else signal.raise_signal(signal.SIGINT)

    assert talk(scripted(load(), Interrupting()), monkeypatch, "a\nb\n") == [["a"], ["a", "hehe", "b"]]
    assert capsys.readouterr().out == "hehe\n" * 2
