"""The bodies of requests, and the generations that they ask for. A parameter that is not listed here is refused."""

import codecs
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from brograph.llm.generation import Generation
from brograph.llm.model import Model
from brograph.llm.server.errors import Refusal

_Stop = Annotated[str, Field(min_length=1, max_length=1024)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)
    # These change no result: they concern accounts, storage or speed.
    harmless: ClassVar[frozenset[str]] = frozenset()
    # These would, with any other value.
    neutral: ClassVar[dict[str, Any]] = {}

    @model_validator(mode="before")
    @classmethod
    def _without_what_says_nothing(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        said = {key: value for key, value in values.items() if value is not None and key not in cls.harmless}
        return {key: value for key, value in said.items() if value != cls.neutral.get(key)}


class _StreamOptions(_Strict):
    harmless = frozenset({"include_obfuscation"})
    include_usage: bool = False


class Asking(_Strict):
    """What the two kinds of request share. The server has one model, whatever a client calls it."""

    harmless = frozenset(
        {"model", "user", "metadata", "store", "service_tier", "safety_identifier", "prediction", "cache_prompt"}
        | {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
    )
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    temperature: Annotated[float, Field(ge=0)] = 1.0
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    # As on other servers, 0 and -1 keep every token.
    top_k: Annotated[int, Field(ge=-1)] | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    repetition_penalty: Annotated[float, Field(gt=0)] | None = None
    # llama.cpp's name for it.
    repeat_penalty: Annotated[float, Field(gt=0)] | None = None
    logit_bias: dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]] = {}
    seed: int | None = None
    stop: _Stop | Annotated[list[_Stop], Field(max_length=64)] | None = None
    response_format: dict[str, Any] | None = None
    n: Annotated[int, Field(ge=1)] = 1
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            return cls.model_validate_json(body.removeprefix(codecs.BOM_UTF8))
        except ValidationError as error:
            raise _refusal(error) from None

    @property
    def choices(self) -> int:
        return self.n

    def generations(self, model: Model) -> list[Generation[str]]:
        """One for each choice. They have computed nothing yet."""
        raise NotImplementedError

    def _options(self, choice: int) -> dict[str, Any]:
        names = "max_tokens temperature top_p min_p presence_penalty frequency_penalty response_format"
        return {name: getattr(self, name) for name in names.split()} | {
            "top_k": self.top_k if self.top_k is None or self.top_k > 0 else 2**31,
            "repetition_penalty": self.repetition_penalty or self.repeat_penalty,
            "logit_bias": {int(token): bias for token, bias in self.logit_bias.items()},
            "seed": None if self.seed is None else self.seed + choice,
            "stop": self.stop or None,
        }


class TextAsking(Asking):
    neutral: ClassVar[dict[str, Any]] = {"best_of": 1, "suffix": ""}
    prompt: str | list[int] | list[str] | list[list[int]]
    max_tokens: Annotated[int, Field(ge=0)] | None = 16
    logprobs: Annotated[int, Field(ge=0)] | None = None
    echo: bool = False

    @property
    def prompts(self) -> list[Any]:
        is_one = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        return [self.prompt] if is_one else list(self.prompt)

    @property
    def choices(self) -> int:
        return self.n * len(self.prompts)

    def generations(self, model: Model) -> list[Generation[str]]:
        if self.echo and self.logprobs is not None:
            raise Refusal(400, "echo is not supported together with logprobs", "echo")
        prompts = [model.encode(each) if isinstance(each, str) else each for each in self.prompts]
        options: list[Any] = [self._options(choice) | {"logprobs": self.logprobs} for choice in range(self.n)]
        return [model.generate(ids, **each) for ids in prompts for each in options]


class _TextPart(_Strict):
    harmless = frozenset({"cache_control", "prompt_cache_breakpoint"})
    type: Literal["text"]
    text: str


class _Function(_Strict):
    harmless = frozenset({"parsed_arguments"})
    name: str
    arguments: str


class _Call(_Strict):
    harmless = frozenset({"index"})
    id: str = ""
    type: Literal["function"] = "function"
    function: _Function


class _Message(_Strict):
    harmless = frozenset({"annotations", "parsed"})
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_TextPart] | None = None
    refusal: str | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None

    def for_template(self) -> dict[str, Any]:
        if self.content is None and self.role != "assistant":
            raise Refusal(400, f"a message with the role {self.role} needs its content", "messages")
        content = self.content or self.refusal or ""
        return self.model_dump(exclude_none=True) | {
            "role": self.role.replace("developer", "system"),
            "content": content if isinstance(content, str) else "\n".join(part.text for part in content),
        }


class _Tool(_Strict):
    type: Literal["function"]
    function: dict[str, Any]


class ChatAsking(Asking):
    neutral: ClassVar[dict[str, Any]] = {"modalities": ["text"], "verbosity": "medium"}
    messages: Annotated[list[_Message], Field(min_length=1)]
    max_completion_tokens: Annotated[int, Field(ge=0)] | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0)] = 0
    tools: list[_Tool] = []
    tool_choice: Literal["none", "auto", "required"] | _Tool = "auto"
    parallel_tool_calls: bool = True
    # Variables for the template, which refuses any that it does not read.
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: str | None = None

    def generations(self, model: Model) -> list[Generation[str]]:
        if self.top_logprobs and not self.logprobs:
            raise Refusal(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        own = self.model_dump(
            include={"tools", "tool_choice", "parallel_tool_calls", "reasoning_effort"}, exclude_none=True
        )
        own["logprobs"] = self.top_logprobs if self.logprobs else None
        own |= {} if self.max_completion_tokens is None else {"max_tokens": self.max_completion_tokens}
        if taken := self.chat_template_kwargs.keys() & {*own, *self._options(0), "messages", "self"}:
            raise Refusal(400, f"chat_template_kwargs cannot hold {min(taken)}", "chat_template_kwargs")
        messages = [message.for_template() for message in self.messages]
        return [model.chat(messages, **self._options(n) | own | self.chat_template_kwargs) for n in range(self.n)]


def _refusal(error: ValidationError) -> Refusal:
    # Of the forms that a value may have, the one that it came closest to.
    problems = error.errors(include_url=False, include_input=False)
    worst = max(problems, key=lambda each: (each["loc"][:1] == problems[0]["loc"][:1], len(each["loc"])))
    path = [
        str(each) for each in worst["loc"] if "[" not in str(each) and not str(each).startswith(("_", "constrained"))
    ]
    name = ".".join(each for each in path if each not in ("str", "int"))[:200]
    if worst["type"] == "extra_forbidden":
        return Refusal(400, f"the parameter {name} is not supported", name, "unsupported_parameter")
    return Refusal(400, f"{name or 'the body'}: {worst['msg']}", name or None)
