"""Tool calls: how a model is told of tools, how it writes a call, and how that is read back."""

import json
import re
import secrets
import string
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from brograph.llm.text.chat import plain_data
from brograph.llm.text.tokens import require_messages


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: dict[str, Any]


class Syntax(NamedTuple):
    """A call is a JSON object with a `name`, and its arguments under `key`."""

    # What comes before one, or before a list of them. The first is the usual. With none, the object starts the call.
    openings: tuple[str, ...]
    closing: str = ""
    is_list: bool = False
    key: str = "arguments"

    @property
    def triggers(self) -> tuple[str, ...]:
        return self.openings or ('{"name"',)

    def written(self, calls: Sequence[Mapping[str, Any]]) -> str:
        objects = [{"name": call.get("name"), self.key: call.get("arguments", {})} for call in calls]
        texts = [json.dumps(each, ensure_ascii=False) for each in ([objects] if self.is_list else objects)]
        gap = "\n" if self.closing else ""
        return "\n".join("".join(self.openings[:1]) + gap + text + gap + self.closing for text in texts)


# Llama may put this before a call.
_LLAMAS_TAG = "<|python_tag|>"
_TAGS = Syntax(("<tool_call>",), "</tool_call>")
# By what a template that knows of tools has in its text: Granite's, Qwen's and SmolLM's, Mistral's, and Llama's.
_SYNTAXES = {
    "<|tool_call|>": Syntax(("<|tool_call|>", "<tool_call>"), is_list=True),
    "</tool_call>": _TAGS,
    "[TOOL_CALLS]": Syntax(("[TOOL_CALLS]",), is_list=True),
    _LLAMAS_TAG: Syntax((), key="parameters"),
}
_INSTRUCTIONS = """You can call these functions, each given as a JSON object:
{tools}

To call one, answer in this form:
<tool_call>
{{"name": "its name", "arguments": {{"an argument": "its value"}}}}
</tool_call>"""


class Tools:
    """The tools of one chat. A model whose template knows of none is told in its system message."""

    def __init__(self, templates: Mapping[str, str], tools: Any, choice: Any, is_parallel: bool) -> None:
        self._template = templates.get("tool_use") or templates.get("default", "")
        own = [syntax for mark, syntax in _SYNTAXES.items() if mark in self._template]
        self._is_known = bool(own and re.search(r"\btools\b", self._template))
        self.syntax, self.is_parallel = own[0] if self._is_known else _TAGS, is_parallel
        self._described = plain_data([] if tools is None or choice == "none" else tools, str)
        if not isinstance(self._described, list):
            raise TypeError(f"chat: tools must be a list, but got {tools!r:.60}")
        # Those that may be called, by name.
        self.functions = {function["name"]: function for function in map(_function, self._described)}
        self.is_required = choice not in ("none", "auto")
        if isinstance(choice, Mapping):
            name = _function(choice)["name"]
            if name not in self.functions:
                raise ValueError(f"chat: tool_choice names {name!r}, which is not among the tools")
            self.functions, self.is_parallel = {name: self.functions[name]}, False
        elif choice not in ("none", "auto", "required"):
            raise ValueError(f"chat: tool_choice must be 'none', 'auto', 'required' or a function, not {choice!r:.60}")
        elif self.is_required and not self.functions:
            raise ValueError("chat: tool_choice is 'required', but there are no tools")

    def for_template(self, messages: Any) -> tuple[list[dict[str, Any]], list[Any] | None]:
        """The messages, and the template's variable `tools`."""
        require_messages(messages)
        turns: list[dict[str, Any]] = []
        for message in plain_data(messages, str):
            is_result, turn = message["role"] == "tool", self._turn(message)
            if is_result and turns and turns[-1]["role"] == turn["role"] == "user":
                turns[-1]["content"] += f"\n{turn['content']}"
            else:
                turns.append(turn)
        if self._is_known or not self._described:
            return turns, self._described or None
        listed = "\n".join(json.dumps(_function(each), ensure_ascii=False) for each in self._described)
        system = [turns.pop(0)["content"]] if turns[0]["role"] == "system" else []
        return [{"role": "system", "content": "\n\n".join([*system, _INSTRUCTIONS.format(tools=listed)])}, *turns], None

    def _turn(self, message: dict[str, Any]) -> dict[str, Any]:
        message["content"] = message.get("content") or ""
        if message["role"] == "tool" and not self._is_known:
            return {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
        calls = [_function(call) for call in message.get("tool_calls") or ()]
        for call in calls:
            # The protocol has them as text, and templates as an object.
            if isinstance(text := call.get("arguments"), str):
                try:
                    call["arguments"] = json.loads(text or "{}")
                except (ValueError, RecursionError):
                    raise ValueError(f"chat: the arguments of an earlier call of {call['name']} are not JSON") from None
        if calls and not (self._is_known and "tool_calls" in self._template):
            message["content"] += self.syntax.written(calls)
            calls = []
        return message if calls else {key: value for key, value in message.items() if key != "tool_calls"}


def _function(tool: Any) -> dict[str, Any]:
    """Of a tool, a choice or a call, each of which may be the function itself or hold it."""
    function = tool.get("function", tool) if isinstance(tool, Mapping) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError(f"chat: tools, tool_choice and tool_calls need functions with a name, but got {tool!r:.80}")
    return function


class CallReader:
    """Lets an answer's text through until its calls begin."""

    def __init__(self, tools: Tools) -> None:
        self._tools, self._held, self._has_begun = tools, "", False
        syntax = tools.syntax
        marks = "|".join(map(re.escape, filter(None, [*syntax.openings, syntax.closing])))
        self._between = re.compile(rf"(\s|{marks or ';'})*")

    def text(self, piece: str) -> str:
        """What is now known to be no part of a call."""
        self._held += piece
        if self._has_begun:
            return ""
        held, triggers = self._held, (*self._tools.syntax.triggers, _LLAMAS_TAG)
        found = [held.index(each) for each in triggers if each in held]
        undecided = (at for at in range(len(held)) if any(each.startswith(held[at:]) for each in triggers))
        free = len(held[: min(found) if found else next(undecided, len(held))].rstrip())
        self._held, self._has_begun = held[free:], bool(found)
        return held[:free]

    def finish(self) -> tuple[str, list[ToolCall]]:
        """What was held back: as calls, or as text if it is not all whole calls of the tools."""
        rest = self._held.lstrip().removeprefix(_LLAMAS_TAG)
        values: list[Any] = []
        while self._has_begun and (rest := self._between.sub("", rest, count=1)):
            try:
                value, end = json.JSONDecoder().raw_decode(rest)
            except (ValueError, RecursionError):
                return self._held, []
            values, rest = values + (value if isinstance(value, list) else [value]), rest[end:]
        key = self._tools.syntax.key
        if not values or not all(map(self._is_call, values)):
            return self._held, []
        return "", [ToolCall(_new_id(), each["name"], each[key]) for each in values]

    def _is_call(self, value: Any) -> bool:
        has_arguments = isinstance(value, dict) and isinstance(value.get(self._tools.syntax.key), dict)
        return has_arguments and value.get("name") in list(self._tools.functions)


def _new_id() -> str:
    """Mistral's templates take only nine letters and digits."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
