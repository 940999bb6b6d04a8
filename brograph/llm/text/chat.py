"""From a conversation to the text of a prompt, by a template that came with the model and is not trusted."""

import dataclasses
import secrets
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from brograph import limits
from brograph.llm.text.rendering import rendered


def plain_data(value: Any, for_strings: Callable[[str], str], depth: int = 0) -> Any:
    """A copy of what is given to a template, made of Python's own types, with `for_strings` applied to each string."""
    limits.require_count(depth, limits.MAX_BRACKETS, "levels in a message or a template's variable")
    if isinstance(value, str):
        return for_strings(str.__str__(value))
    if value is None or type(value) in (bool, int, float):
        return value
    if isinstance(value, list | tuple):
        return [plain_data(each, for_strings, depth + 1) for each in value]
    if isinstance(value, Mapping):
        return dict(plain_data(list(value.items()), for_strings, depth - 1))
    if isinstance(value, np.generic):
        return plain_data(value.item(), for_strings, depth + 1)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return plain_data(dataclasses.asdict(value), for_strings, depth)
    if hasattr(value, "model_dump"):
        return plain_data(value.model_dump(), for_strings, depth + 1)
    raise TypeError(f"chat: a template takes strings, numbers, lists and dicts, but got {value!r:.60}")


def prompt_text(templates: Mapping[str, str], messages: list[dict[str, Any]], variables: dict[str, Any]) -> str:
    """As transformers' `apply_chat_template`. The arguments are plain data, and may be changed."""
    name = "tool_use" if variables.get("tools") is not None and "tool_use" in templates else "default"
    if name not in templates:
        raise ValueError("chat: the model has no chat template: use generate")
    for message in messages:
        # Templates know a model's reasoning by several names.
        for key in ("reasoning_content", "thinking", "reasoning"):
            if message.get(key) is not None:
                message.setdefault("thinking", message[key])
                message["reasoning_content"] = message[key]
                break
    continues = bool(variables.pop("continue_final_message", False))
    variables = {"tools": None, "documents": None, "add_generation_prompt": not continues, **variables}
    if not continues:
        return rendered(templates[name], variables | {"messages": messages})
    if variables["add_generation_prompt"] or not isinstance(messages[-1].get("content"), str):
        raise ValueError("chat: continue_final_message needs a string as the last content, and no generation prompt")
    end = str(secrets.randbits(96))
    messages[-1]["content"] += end + " "
    text, found, rest = rendered(templates[name], variables | {"messages": messages}).rpartition(end)
    if not found:
        raise ValueError("chat: the model's chat template leaves out the final message, so it cannot be continued")
    # A template that trimmed the space after the mark would have trimmed the message.
    return text if rest.startswith(" ") else text.rstrip()
