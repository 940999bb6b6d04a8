"""Answers that are held to a schema, and tool calls."""

import json

import jsonschema
import pytest
from gguf_models import END, TEMPLATE, random_weights, scripted, write_model

from brograph import llm


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


WORD, COUNT = {"type": "string", "maxLength": 4}, {"type": "integer", "minimum": -5, "maximum": 120}
TREE = record(value=COUNT, left={"anyOf": [{"type": "null"}, {"$ref": "#/$defs/tree"}]})
SCHEMAS = [
    record(name=WORD, address=record(city=WORD, zip={"type": "string", "pattern": "^[0-9]{5}$"})),
    {"type": "array", "items": record(id=COUNT, tags={"type": "array", "items": WORD, "maxItems": 2}), "maxItems": 3},
    record(root={"$ref": "#/$defs/tree"}) | {"$defs": {"tree": TREE}},
    record(
        shape={"anyOf": [record(kind={"const": "dot"}), record(kind={"enum": ["é", 'a"b']}, on={"type": "boolean"})]}
    ),
    record(
        rows={"type": "array", "items": {"type": "array", "items": COUNT, "minItems": 2, "maxItems": 2}, "maxItems": 2}
    ),
]
NESTED = record(at={"$ref": "#/$defs/place"}) | {"$defs": {"place": record(x=COUNT, name=WORD)}}
TOOLS = [
    {"type": "function", "function": {"name": "add", "parameters": record(a=COUNT, b=COUNT)}},
    {"type": "function", "function": {"name": "grow", "parameters": NESTED}},
    {"type": "function", "function": {"name": "wait"}},
]
ASKED = [{"role": "user", "content": "he"}]
CALL = '{"name": "add", "arguments": {"a": 1, "b": 2}}'
# A template that knows of tools, and what its model writes for two calls.
STYLES = {
    "unknown": ("", f"<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{CALL}</tool_call>"),
    "tags": ("tools </tool_call>", f"<tool_call>\n{CALL}\n</tool_call>\n<tool_call>\n{CALL}\n</tool_call>"),
    "granite": ("tools <|tool_call|>", f"<|tool_call|>[{CALL}, {CALL}]"),
    "mistral": ("tools [TOOL_CALLS]", f"[TOOL_CALLS] [{CALL}, {CALL}]"),
    "llama": ("tools <|python_tag|>", f"<|python_tag|>{CALL}; {CALL}".replace("arguments", "parameters")),
}


def load(folder, style="unknown"):
    changes = {"llama.context_length": 2048, "tokenizer.chat_template": f"{{# {STYLES[style][0]} #}}{TEMPLATE}"}
    return llm.load(write_model(folder / "m.gguf", random_weights(), changes=changes))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return load(tmp_path_factory.mktemp("llm"))


def held_to(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


@pytest.mark.parametrize("schema", SCHEMAS)
def test_every_whole_answer_fits_its_schema(model, schema):
    answers = [
        model.chat(ASKED, response_format=held_to(schema), temperature=1, seed=seed, max_tokens=200)
        for seed in range(20)
    ]
    whole = [text for text, answer in [("".join(each), each) for each in answers] if answer.finish_reason == "stop"]
    assert len(whole) >= 15 and len(set(whole)) > 1
    for text in whole:
        jsonschema.validate(json.loads(text), schema)


@pytest.mark.parametrize(
    ("form", "message"),
    [
        ({"type": "yaml"}, "must have the type"),
        ({"type": "json_schema"}, "needs its schema"),
        (held_to({"type": "array", "uniqueItems": True}), "cannot be enforced.*uniqueItems"),
        (held_to({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}), "cannot be enforced"),
        (held_to({"$ref": "http://localhost/schema"}), "cannot be enforced"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused(model, form, message):
    with pytest.raises(ValueError, match=message):
        model.chat(ASKED, response_format=form)


@pytest.mark.parametrize("style", STYLES)
def test_required_calls_fit_their_tools(tmp_path, style):
    model, names = load(tmp_path, style), set()
    for seed in range(8):
        answer = model.chat(
            ASKED, tools=TOOLS, tool_choice="required", parallel_tool_calls=False, temperature=1, seed=seed
        )
        assert ("".join(answer), answer.finish_reason) == ("", "tool_calls")
        ((_, name, arguments),) = answer.tool_calls
        schemas = {tool["function"]["name"]: tool["function"].get("parameters", record()) for tool in TOOLS}
        jsonschema.validate(arguments, schemas[name])
        names.add(name)
    assert len(names) > 1
    answer = model.chat(ASKED, tools=TOOLS, tool_choice={"type": "function", "function": {"name": "wait"}})
    assert not list(answer) and [call[1:] for call in answer.tool_calls] == [("wait", {})]


@pytest.mark.parametrize("style", STYLES)
def test_calls_are_taken_out_of_the_text(tmp_path, style):
    model = load(tmp_path, style)
    text = "I <will> add. " + STYLES[style][1]
    scripted(model, [*model.encode(text), END])
    model._constrain = lambda *_: None
    answer = model.chat(ASKED, tools=TOOLS, tool_choice="auto")
    assert ("".join(answer), answer.finish_reason) == ("I <will> add.", "tool_calls")
    assert [call[1:] for call in answer.tool_calls] == [("add", {"a": 1, "b": 2})] * 2
    assert len({call.id for call in answer.tool_calls}) == 2
    assert "".join(model.chat(ASKED, tools=TOOLS)) == text
    cut = model.chat(ASKED, tools=TOOLS, tool_choice="auto", max_tokens=50)
    assert ("".join(cut), cut.finish_reason, cut.tool_calls) == (model.decode(model.encode(text)[:50]), "length", [])


def test_a_free_answer_is_held_to_the_tools_once_it_starts_a_call(tmp_path):
    model = load(tmp_path)
    list(model.generate_ids([1], max_tokens=1))
    _, sampler = model._scheduler._compiled
    start, choose = model.encode("So <tool_call>"), sampler.choose
    sampler.choose = lambda *given: start[given[3]] if given[3] < len(start) else choose(*given)
    answer = model.chat(ASKED, tools=TOOLS[:1], tool_choice="auto", parallel_tool_calls=False, temperature=1)
    assert ("".join(answer), answer.finish_reason) == ("So", "tool_calls")
    jsonschema.validate(answer.tool_calls[0].arguments, TOOLS[0]["function"]["parameters"])


def test_a_template_that_knows_no_tools_still_shows_them_and_their_results(model):
    call = {"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1, "b": 2}'}}
    history = [*ASKED, {"role": "assistant", "content": None, "tool_calls": [call]}, {"role": "tool", "content": "3"}]
    prompt = model.decode(model.encode_chat(history, tools=TOOLS, tool_choice="auto"))
    assert '{"name": "wait"}' in prompt and f"<tool_call>\n{CALL}\n</tool_call>" in prompt
    assert "<tool_response>\n3\n</tool_response>" in prompt
    assert "wait" not in model.decode(model.encode_chat(history, tools=TOOLS, tool_choice="none"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tool_choice": "required"}, "there are no tools"),
        ({"tools": TOOLS, "tool_choice": "always"}, "tool_choice must be"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "fly"}}}, "names 'fly'"),
        ({"tools": [{"type": "function"}], "tool_choice": "auto"}, "need functions with a name"),
    ],
)
def test_refused_tools(model, options, message):
    with pytest.raises(ValueError, match=message):
        model.chat(ASKED, **options)


@pytest.mark.parametrize(
    ("arguments", "is_allowed"),
    [
        ('{"city": "a", "days": 3, "unit": "x"}', True),
        ('{"unit": "", "at": {"y": 1, "x": 2}, "city": "a"}', True),
        ('{"days": 3}', False),
        ('{"city": "a", "city": "a"}', False),
        ('{"city": "a", "days": 300}', False),
        ('{"city": "a", "other": 1}', False),
    ],
)
def test_arguments_may_come_in_any_order(model, arguments, is_allowed):
    properties = {
        "unit": {"type": "string", "pattern": "^(?!y)"},
        "days": COUNT,
        "at": record(x=COUNT, y=COUNT),
        "city": WORD,
    }
    tool = {"name": "weather", "parameters": {"type": "object", "properties": properties, "required": ["city"]}}
    constraint = model.chat(ASKED, tools=[tool], tool_choice="required")._request.constraint
    ids = [*model.encode(f'<tool_call>{{"name": "weather", "arguments": {arguments}}}</tool_call>'), END]
    assert all(constraint.allowed(ids[:n])[token // 32] >> token % 32 & 1 for n, token in enumerate(ids)) == is_allowed
    with pytest.raises(ValueError, match=r"for weather\.unit, cannot be enforced: .*look-around"):
        model.chat(ASKED, tools=[tool | {"strict": True}], tool_choice="auto")
