"""Holds an answer to a JSON schema or to calls of tools, through llguidance."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import llguidance
import numpy as np

from brograph.llm.text.tokens import Text
from brograph.llm.text.tools import Tools

# JSON goes on one line, so that a model cannot lose itself in white space.
_LAYOUT = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
_DEFINITIONS = ("$defs", "definitions")
_RECORD_KEYWORDS = {"type", "properties", "required", "additionalProperties", "title", "description", "default"}
_RECORD_KEYWORDS |= {"$schema", *_DEFINITIONS}
# The bits of a rule's parameter.
_MOST_KEYS = 64
_NO_ARGUMENTS = {"type": "object", "properties": {}}


def schema_of(response_format: Any) -> dict[str, Any] | None:
    """From the protocol's forms. Plain text has none."""
    kind = response_format.get("type") if isinstance(response_format, Mapping) else None
    if kind == "text":
        return None
    if kind not in ("json_object", "json_schema"):
        raise ValueError("generate: response_format must have the type 'text', 'json_object' or 'json_schema'")
    holder = response_format.get("json_schema", response_format)
    schema = holder.get("schema", {"type": "object"}) if isinstance(holder, Mapping) else None
    if not isinstance(schema, Mapping) or (
        kind == "json_schema" and holder is response_format and "schema" not in holder
    ):
        raise ValueError('generate: response_format needs its schema as {"json_schema": {"schema": {...}}}')
    return dict(schema)


def _closed(schema: dict[str, Any]) -> dict[str, Any]:
    """Otherwise a model may go on to make up arguments."""
    return {"additionalProperties": False} | schema if "properties" in schema else schema


def _is_record(schema: dict[str, Any]) -> bool:
    """Whether it is an object that is described by its properties alone, none of which refers to the whole."""
    properties, required = schema.get("properties"), schema.get("required", [])
    if schema.get("type") != "object" or not isinstance(properties, dict) or not isinstance(required, list):
        return False
    return (
        0 < len(properties) <= _MOST_KEYS
        and schema.keys() <= _RECORD_KEYWORDS
        and schema["additionalProperties"] is False
        and all(isinstance(each, dict) for each in properties.values())
        and all(key in list(properties) for key in required)
        and not re.search(r'"\$ref": "#(?!/\$defs/|/definitions/)', json.dumps(schema))
    )


def _reason(problem: str) -> str:
    """Without its place in the grammar, and the listing of that."""
    return re.sub(r"^at \d+\(\d+\): |\s+\d+ \| .*|\s*<state>.*", "", " ".join(problem.split()))[:300]


class Grammars:
    """What llguidance knows of one model's tokens."""

    def __init__(self, text: Text, vocabulary: int, ends: Collection[int]) -> None:
        self.text, self.vocabulary = text, vocabulary
        self.ends = sorted(end for end in ends if 0 <= end < vocabulary)
        if not self.ends:
            raise ValueError("generate: response_format and tool_choice need a model that has an end token")
        size = max(vocabulary, text.tokenizer.get_vocab_size())
        self.tokenizer = llguidance.LLTokenizer(text.tokenizer.to_str(), n_vocab=size, eos_token=self.ends)

    def constraint(self, schema: dict[str, Any] | None, tools: Tools | None) -> "Matching":
        rules: dict[str, str] = {}
        triggers: tuple[str, ...] = ()
        if tools is not None:
            rules |= self._call_rules(tools)
            triggers = () if tools.is_required or schema is not None else tools.syntax.triggers
        if schema is not None and not (tools and tools.is_required):
            rules["answer"] = self._json("response_format", schema, is_strict=True)
        rules["start"] = " | ".join(name for name in ("calls", "answer") if name in rules)
        return Matching(self, "\n".join(f"{name}: {rule}" for name, rule in rules.items()), triggers)

    def special(self, mark: str) -> int | None:
        """The token, if `mark` is one that no text in a grammar matches."""
        number = self.text.tokenizer.token_to_id(mark)
        return number if number is not None and self.tokenizer.is_special_token(number) else None

    def _call_rules(self, tools: Tools) -> dict[str, str]:
        syntax, rules = tools.syntax, {"GAP": r"/[ \n]{1,2}/"}
        for number, (name, function) in enumerate(tools.functions.items()):
            schema = function.get("parameters") or _NO_ARGUMENTS
            if not isinstance(schema, dict):
                raise ValueError(f"chat: in tools, the parameters of {name} must be a JSON schema")
            schema = _closed({"type": "object"} | schema)
            start = f'{{"name": {json.dumps(name, ensure_ascii=False)}, "{syntax.key}": '
            rules[f"call{number}"] = f'{json.dumps(start, ensure_ascii=False)} arguments{number} "}}"'
            rules |= self._value_rules(f"arguments{number}", name, schema, bool(function.get("strict")))
        rules["call"] = " | ".join(f"call{number}" for number in range(len(tools.functions)))
        opening = f"({' | '.join(map(self._literal, syntax.openings))}) GAP?" if syntax.openings else ""
        if syntax.is_list:
            more = '(", " call)*' if tools.is_parallel else ""
            rules["calls"] = f'{opening} "[" call {more} "]"'
        elif syntax.closing:
            rules["tagged"] = f"{opening} call GAP? {self._literal(syntax.closing)}"
            rules["calls"] = "tagged (GAP? tagged)*" if tools.is_parallel else "tagged"
        else:
            rules["calls"] = "call"
        return rules

    def _value_rules(self, rule: str, path: str, schema: Any, is_strict: bool) -> dict[str, str]:
        """llguidance keeps keys in the schema's order, so a model that began with a later one would lose the others."""
        if not _is_record(schema):
            try:
                return {rule: self._json(f"tools, for {path},", schema, is_strict)}
            except ValueError:
                if is_strict:
                    raise
                return {
                    rule: self._json(
                        f"tools, for {path},", {key: schema[key] for key in schema.keys() & {"type"}}, False
                    )
                }
        required, shared = schema.get("required", []), {key: schema[key] for key in _DEFINITIONS if key in schema}
        # A bit for each key says that it has been written. The required ones have the lowest.
        keys, pairs = sorted(schema["properties"], key=lambda key: key not in required), []
        rules: dict[str, str] = {}
        for bit, key in enumerate(keys):
            inner = schema["properties"][key]
            rules |= self._value_rules(f"{rule}_{bit}", f"{path}.{key}", _closed(shared | inner), is_strict)
            pairs.append(f"{json.dumps(json.dumps(key, ensure_ascii=False) + ': ', ensure_ascii=False)} {rule}_{bit}")
        firsts = [f'"{{" {pair} {rule}_rest::{1 << bit:#x}' for bit, pair in enumerate(pairs)]
        nexts = [f'", " {pair} {rule}_rest::set_bit({bit}) %if bit_clear({bit})' for bit, pair in enumerate(pairs)]
        end = f'"}}" %if is_ones([0:{len(set(required))}])' if required else '"}"'
        return rules | {
            rule: " | ".join(firsts + ['"{}"'] * (not required)),
            f"{rule}_rest::_": "\n  | ".join([end, *nexts]),
        }

    def _literal(self, mark: str) -> str:
        return json.dumps(mark) if (number := self.special(mark)) is None else f"<[{number}]>"

    def _json(self, option: str, schema: dict[str, Any], is_strict: bool) -> str:
        """Unless it is strict, keywords that cannot be enforced are passed over."""
        rule = "%json " + json.dumps(schema | {"x-guidance": _LAYOUT | {"lenient": not is_strict}}, allow_nan=False)
        if problem := llguidance.LLMatcher.validate_grammar(f"start: {rule}", self.tokenizer):
            raise ValueError(f"generate: the schema in {option} cannot be enforced: {_reason(problem)}")
        return rule


class Matching:
    """One answer's way through a grammar. With `triggers` it is free until it writes one, where the grammar starts."""

    def __init__(self, grammars: Grammars, grammar: str, triggers: Sequence[str]) -> None:
        self._grammars, self._triggers = grammars, [each.encode() for each in triggers]
        self._fresh = llguidance.LLMatcher(grammars.tokenizer, grammar, log_level=0)
        self._start_again()
        self._require_no_error()

    def _start_again(self) -> None:
        self._matcher, self._is_free, self._tail = self._fresh.deep_copy(), bool(self._triggers), b""
        # None while it is being changed, so that after an interrupt it starts again.
        self._seen: int | None = 0

    def allowed(self, made: Sequence[int]) -> np.ndarray | None:
        if self._seen is None:
            self._start_again()
        seen, self._seen = self._seen, None
        for token in made[seen:]:
            if self._is_free:
                self._watch(token)
            else:
                self._matcher.consume_token(token)
        self._seen = len(made)
        if self._is_free:
            return None
        words = np.frombuffer(self._matcher.compute_bitmask(), np.int32)
        self._require_no_error()
        return words[: -(-self._grammars.vocabulary // 32)]

    def _watch(self, token: int) -> None:
        grammars = self._grammars
        tail = self._tail + grammars.text.token_bytes(token)
        self._tail = tail[-max(map(len, self._triggers)) :]
        for trigger in (each for each in self._triggers if each in tail):
            text, number = tail[tail.index(trigger) :], grammars.special(trigger.decode())
            start, text = ([], text) if number is None else ([number], text[len(trigger) :])
            tokens = start + grammars.tokenizer.greedy_tokenize(text.decode(errors="replace"))
            # The token that ends a trigger may go on in a way that no call does.
            if self._matcher.validate_tokens(tokens) == len(tokens):
                self._is_free = not self._matcher.consume_tokens(tokens)
                return

    def _require_no_error(self) -> None:
        if self._matcher.is_error():
            raise ValueError(f"generate: the schema cannot be enforced: {_reason(self._matcher.get_error())}")
