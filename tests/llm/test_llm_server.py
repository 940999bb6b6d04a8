"""A real server on loopback, driven by OpenAI's client."""

import concurrent.futures
import contextlib
import gc
import http.client
import json
import random
import signal
import socket
import subprocess
import sys
import threading
import time

import openai
import pydantic
import pytest
from gguf_models import random_weights, write_model
from systems import not_on_windows
from test_llm_tools import TOOLS

from brograph import llm
from brograph.cli import main
from brograph.llm.engine.request import Request
from brograph.llm.server import app, guard, listening

# The client says so of plain completions.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

CONTEXT, PLACES = 2048, 20
ASKED = [{"role": "user", "content": "the cat"}]
# It writes until the context is full.
ENDLESS = {"prompt": "a", "max_tokens": CONTEXT, "logit_bias": {"70": 100}}


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llm")
    return write_model(folder / "tiny.gguf", random_weights(), changes={"llama.context_length": CONTEXT})


@pytest.fixture(scope="module")
def model(file):
    return llm.load(file, parallel=4)


@contextlib.contextmanager
def serving(model, api_key=None, places=PLACES):
    server = listening.Server(app.create_app(model, "tiny", api_key, places))
    with listening.bound("127.0.0.1", 0, False) as listener:
        listener.listen()
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        try:
            yield listener.getsockname()[1]
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture(scope="module")
def port(model):
    with serving(model) as port:
        yield port


def client_of(port, key="none"):
    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key=key, max_retries=0, http_client=direct)


@pytest.fixture(scope="module")
def client(port):
    with client_of(port) as client:
        yield client


def send(port, body, path="/v1/completions", headers=(), method="POST"):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=120)
    connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body, dict(headers))
    return connection


def ask(*arguments, **options):
    with contextlib.closing(send(*arguments, **options)) as connection:
        response = connection.getresponse()
        return response.status, json.loads(response.read())


def eventually(holds):
    deadline = time.monotonic() + 120
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextlib.contextmanager
def paused(model):
    """No step runs meanwhile."""
    with model._scheduler._turn:
        yield


def test_models_and_health(client, port):
    assert [each.id for each in client.models.list()] == [client.models.retrieve("tiny").id] == ["tiny"]
    assert ask(port, None, "/health", method="GET") == (200, {"status": "ok"})
    assert ask(port, {}, "/v1/embeddings")[1]["error"]["message"] == "Not Found: POST /v1/embeddings"


def test_a_chat_whole_and_streamed(client, model):
    options = {"max_tokens": 12, "temperature": 0.8, "seed": 3, "top_p": 0.9, "presence_penalty": 0.5}
    want = model.chat(ASKED, min_p=0.01, logprobs=2, **options)
    text = "".join(want)
    options |= {"model": "any", "messages": ASKED, "extra_body": {"min_p": 0.01}, "logprobs": True, "top_logprobs": 2}
    whole = client.chat.completions.create(**options)
    openai.types.chat.ChatCompletion.model_validate(whole.to_dict())
    (choice,), usage, count = whole.choices, whole.usage, len(model.encode_chat(ASKED))
    assert (choice.message.content, choice.finish_reason) == (text, "length")
    assert (usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens, usage.total_tokens) == (
        count,
        count - 1,
        count + 12,
    )
    assert [each.logprob for each in choice.logprobs.content] == pytest.approx(
        [each.logprob for each in want.logprobs], abs=1e-4
    )
    assert b"".join(bytes(each.bytes) for each in choice.logprobs.content).decode(errors="replace") == text
    assert {len(each.top_logprobs) for each in choice.logprobs.content} == {2}

    *chunks, last = client.chat.completions.create(**options, stream=True, stream_options={"include_usage": True})
    for chunk in (*chunks, last):
        openai.types.chat.ChatCompletionChunk.model_validate(chunk.to_dict())
    parts = [chunk.choices[0] for chunk in chunks]
    assert (parts[0].delta.role, "".join(each.delta.content or "" for each in parts)) == ("assistant", text)
    assert [each.finish_reason for each in parts] == [None] * (len(parts) - 1) + ["length"]
    assert sum(len(each.logprobs.content) for each in parts[1:]) == 12
    assert (last.choices, last.usage) == ([], usage)


def test_completions_of_several_prompts_and_choices(client, model):
    prompts, options = ["the", "a cat"], {"model": "tiny", "temperature": 1, "seed": 7}
    answer = client.completions.create(prompt=prompts, n=2, echo=True, **options)
    openai.types.Completion.model_validate(answer.to_dict())
    want = [
        each + "".join(model.generate(each, max_tokens=16, temperature=1, seed=seed))
        for each in prompts
        for seed in (7, 8)
    ]
    assert [(each.index, each.text) for each in answer.choices] == list(enumerate(want))
    assert answer.usage.prompt_tokens == sum(len(model.encode(each)) for each in prompts)
    streamed = client.completions.create(prompt=model.encode("the"), stream=True, **options)
    assert "the" + "".join(chunk.choices[0].text for chunk in streamed) == want[0]


def test_stop_strings_and_the_older_log_probabilities(client, model):
    biases = {token: 100 for token in model.encode("abcd")}
    options = {"temperature": 0, "frequency_penalty": 2, "max_tokens": 8}
    text = "".join(model.generate("x", logit_bias=biases, **options))
    (choice,) = client.completions.create(
        model="tiny", prompt="x", logit_bias=biases, stop=text[2:4], logprobs=1, **options
    ).choices
    count = text.index(text[2:4])
    assert (choice.text, choice.finish_reason) == (text[:count], "stop")
    assert (choice.logprobs.tokens, choice.logprobs.text_offset) == (list(text[:count]), list(range(1, count + 1)))


def test_a_schema_and_a_round_of_tools(client):
    class Pet(pydantic.BaseModel):
        legs: int = pydantic.Field(ge=0, le=8)
        is_tame: bool

    assert isinstance(
        client.chat.completions.parse(model="tiny", messages=ASKED, response_format=Pet).choices[0].message.parsed, Pet
    )
    options = {
        "model": "tiny",
        "tools": TOOLS,
        "tool_choice": {"type": "function", "function": {"name": "add"}},
        "seed": 1,
    }
    (choice,) = client.chat.completions.create(messages=ASKED, **options).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, set(json.loads(call.function.arguments))) == (
        "tool_calls",
        None,
        {"a", "b"},
    )
    with client.chat.completions.stream(messages=ASKED, **options) as stream:
        streamed = stream.get_final_completion().choices[0].message
    assert streamed.tool_calls[0].function.arguments == call.function.arguments
    for message in (choice.message, streamed):
        history = [
            *ASKED,
            message,
            {"role": "tool", "tool_call_id": call.id, "content": [{"type": "text", "text": "3"}]},
        ]
        assert client.chat.completions.create(
            model="tiny", messages=history, tools=TOOLS, max_tokens=2
        ).usage.completion_tokens


@pytest.mark.parametrize(
    ("path", "body", "named"),
    [
        *(("completions", {"prompt": "a", name: value}, name) for name, value in [
            ("suffix", "b"), ("best_of", 2), ("mirostat", 2), ("temperature", "hot"), ("top_p", 2), ("n", PLACES + 1),
            ("logprobs", 21), ("logit_bias", {"x": 1}), ("logit_bias", {"9999": 1}), ("stop", ""), ("max_tokens", 1.5),
        ]),
        ("completions", {"prompt": "a", "echo": True, "logprobs": 1}, "echo"),
        ("completions", {"prompt": "a" * (CONTEXT + 1)}, f"the context holds {CONTEXT}"),
        ("completions", {"prompt": [10**30]}, "out of range"),
        ("completions", {"prompt": []}, "at least one token"),
        ("completions", {}, "prompt"),
        ("completions", b'{"prompt": "\\ud800"}', "JSON"),
        ("completions", b'{"prompt": "a", "temperature": NaN}', "temperature"),
        ("completions", b"[" * 10_000, "JSON"),
        ("completions", b"[]", "the body"),
        *(("chat/completions", {"messages": ASKED, name: value}, name) for name, value in [
            ("audio", {"voice": "a"}), ("modalities", ["audio"]), ("functions", [{"name": "f"}]), ("top_logprobs", 2),
            ("reasoning_effort", "low"), ("web_search_options", {}), ("tool_choice", "required"),
            ("response_format", {"type": "xml"}), ("chat_template_kwargs", {"seed": 1}),
            ("tools", [{"type": "custom"}]),
        ]),
        ("chat/completions", {"messages": []}, "messages"),
        ("chat/completions", {"messages": [{"role": "user"}]}, "needs its content"),
        ("chat/completions", {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "be 'text'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)  # fmt: skip
def test_a_bad_request_gets_a_400_that_names_the_cause(port, path, body, named):
    status, answer = ask(port, body, f"/v1/{path}")
    assert status == 400 and named in answer["error"]["message"]


def test_what_changes_no_result_is_taken(port):
    body = {"prompt": "a", "max_tokens": 1, "user": "u", "best_of": 1, "suffix": None, "store": True, "unknown": None}
    assert ask(port, b"\xef\xbb\xbf" + json.dumps(body).encode())[0] == 200


def test_a_large_body_gets_a_413_whether_or_not_it_says_its_length(port):
    assert ask(port, None, headers={"Content-Length": "2000000"})[0] == 413
    assert ask(port, iter([b" " * 2**16] * 17))[0] == 413


@pytest.mark.parametrize("headers", [{"Origin": "http://pages.test"}, {"Origin": "null"}, {"Host": "pages.test:80"}])
def test_a_web_page_cannot_use_it(port, headers):
    assert ask(port, {"prompt": "a"}, headers=headers)[0] == ask(port, None, "/v1/models", headers, "GET")[0] == 403


def test_a_key(model):
    with serving(model, "sesame") as port, client_of(port, "sesame") as right, client_of(port, "sesamo") as wrong:
        assert right.models.list().data and ask(port, None, "/health", method="GET")[0] == 200
        with pytest.raises(openai.AuthenticationError):
            wrong.models.list()
        assert ask(port, {"prompt": "a"}, headers={"Authorization": "Bearer é"})[0] == 401


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_gives_a_429_until_its_clients_vanish(model, stream):
    with serving(model, places=2) as port, paused(model):
        before, nothing = len(model._scheduler._arrivals), {"prompt": "a", "logprobs": 99}
        waiting = [send(port, ENDLESS | {"stream": stream}) for _ in range(2)]
        eventually(lambda: len(model._scheduler._arrivals) == before + 2)
        assert ask(port, nothing)[0] == 429
        for connection in waiting:
            connection.close()
        eventually(lambda: ask(port, nothing)[0] == 400)


def test_a_stalled_client_holds_nothing_up_and_is_dropped(model, monkeypatch):
    monkeypatch.setattr(guard, "CLIENT_SECONDS", 1)
    with serving(model, places=2) as port:
        silent = send(port, None, headers={"Content-Length": "10"})
        with socket.socket() as deaf:
            deaf.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
            deaf.connect(("127.0.0.1", port))
            body = json.dumps(ENDLESS | {"stream": True, "logprobs": 20}).encode()
            deaf.sendall(
                b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)
            )
            assert deaf.recv(12) == b"HTTP/1.1 200"
            assert ask(port, {"prompt": "a"})[0] == 200
            assert silent.getresponse().status == 408
            eventually(lambda: ask(port, {"prompt": "a", "n": 2})[0] == 200)
        silent.close()


def test_200_mixed_requests_from_16_clients(client, port, model, file):
    alone, opening = llm.load(file, parallel=1), "the cat sat on the mat " * 20

    def one(number):
        chance = random.Random(number)
        prompt = opening[: chance.randrange(len(opening))] + str(number)
        options = {"max_tokens": chance.randrange(1, 40), "temperature": chance.choice([0, 0, 1]), "seed": number}
        messages, kind = [{"role": "user", "content": prompt}], number % 8
        if kind == 0:
            return ask(port, json.dumps({"prompt": prompt}).encode()[: -chance.randrange(1, 9)])[0] == 400
        if kind == 1:
            with contextlib.closing(send(port, ENDLESS | {"stream": number % 16 == 1})) as connection:
                return number % 16 != 1 or connection.getresponse().status == 200
        if kind < 4:
            answer = client.completions.create(model="tiny", prompt=prompt, **options)
            return answer.choices[0].text == "".join(alone.generate(prompt, **options))
        chunks = client.chat.completions.create(model="tiny", messages=messages, stream=True, **options)
        return "".join(each.choices[0].delta.content or "" for each in chunks) == "".join(
            alone.chat(messages, **options)
        )

    def with_patience(number):
        while True:
            with contextlib.suppress(openai.RateLimitError):
                return one(number)

    with concurrent.futures.ThreadPoolExecutor(16) as clients:
        assert [number for number, is_right in enumerate(clients.map(with_patience, range(200))) if not is_right] == []
    eventually(lambda: ask(port, {"prompt": "a", "max_tokens": 1, "n": PLACES})[0] == 200)
    assert model._scheduler._cache.touched <= 40
    gc.collect()
    assert sum(isinstance(each, Request) for each in gc.get_objects()) <= 3 * PLACES


@not_on_windows("cannot send SIGTERM")
def test_the_command_drains_on_sigterm_and_logs_no_prompt(file):
    command = [sys.executable, "-m", "brograph", "serve", str(file), "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            ready = server.stderr.readline()
            assert ready.startswith("Serving tiny at http://127.0.0.1:")
            with client_of(int(ready.rpartition(":")[2].partition("/")[0])) as client:
                chunks = client.completions.create(model="tiny", stream=True, **ENDLESS | {"prompt": "secret"})
                next(chunks)
                server.send_signal(signal.SIGTERM)
                assert list(chunks)[-1].choices[0].finish_reason == "length"
            log = server.communicate(timeout=120)[1]
        finally:
            server.kill()
    assert server.returncode == 0 and "6 tokens read" in log and "secret" not in log


def test_the_command_refuses_an_open_door_and_a_port_in_use(file, port, capsys, monkeypatch):
    monkeypatch.delenv("BROGRAPH_API_KEY", raising=False)
    for arguments, message in [
        (["--host", "0.0.0.0"], "needs --api-key"),
        (["--host", "0.0.0.0", "--api-key", ""], "cannot be empty"),
        (["--port", str(port)], "in use"),
    ]:
        with pytest.raises(SystemExit, match="2"):
            main(["serve", str(file), *arguments])
        assert message in capsys.readouterr().err
