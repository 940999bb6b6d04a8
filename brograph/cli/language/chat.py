"""`brograph chat`: a conversation in the terminal."""

import contextlib
import io
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import typer

from brograph.cli.language import shared
from brograph.cli.output import UserError, print_error

if TYPE_CHECKING:
    from brograph.llm import Model

_HELP = "Ctrl-C ends an answer. /clear starts again, and /exit or Ctrl-D leaves."
# The share of the context that is kept free for an answer, and that is filled once turns have to be left out.
_LEAST_ROOM, _AFTER_CUTTING = 1 / 8, 1 / 2

Turn = dict[str, str]


def chat(
    source: shared.Source,
    system: shared.System = None,
    stop: shared.Stop = None,
    max_tokens: shared.MaxTokens = None,
    temperature: shared.Temperature = 0.0,
    top_k: shared.TopK = None,
    top_p: shared.TopP = None,
    min_p: shared.MinP = None,
    repetition_penalty: shared.RepetitionPenalty = None,
    seed: shared.Seed = None,
    adapter: shared.Adapter = None,
    ignore: shared.Ignore = None,
    quantize: shared.Quantize = None,
    context: shared.Context = None,
    int8_activations: shared.Int8Activations = True,
) -> None:
    """Talk with a language model. From a pipe, each line is a turn."""
    options: dict[str, Any] = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed, "min_p": min_p}
    options |= {"repetition_penalty": repetition_penalty, "max_tokens": max_tokens, "stop": stop or None}
    opening = [] if system is None else [{"role": "system", "content": system}]
    with shared.as_user_errors("chat"):
        model = shared.load(
            source,
            ignore,
            quantize=quantize,
            context=context,
            int8_activations=int8_activations,
            adapter=adapter,
            parallel=1,
        )
        if not model.has_chat_template:
            raise UserError(f"{source} has no chat template: use brograph generate")
        # Bad options are found before anything is typed.
        model.generate_ids([0], **options)
        shared.compile_now(model)
        turns: list[Turn] = []
        for line in _typed_lines() if sys.stdin.isatty() else io.TextIOWrapper(sys.stdin.buffer, "utf-8-sig"):
            if (text := line.strip()) == "/exit":
                break
            if text == "/clear":
                turns = []
            elif text == "/help":
                typer.echo(_HELP, err=True)
            elif text:
                turns = _with_answer(model, opening, turns, {"role": "user", "content": text}, options)


def _typed_lines() -> Iterator[str]:
    """The history of lines stays in memory."""
    from prompt_toolkit import PromptSession

    typer.echo(_HELP, err=True)
    session: PromptSession[str] = PromptSession("> ")
    with contextlib.suppress(EOFError):
        while True:
            with contextlib.suppress(KeyboardInterrupt):
                yield session.prompt()


def _with_answer(
    model: "Model", opening: list[Turn], turns: list[Turn], asked: Turn, options: dict[str, Any]
) -> list[Turn]:
    """The turns after this one. As much of an answer as was shown stays in them."""
    shown: list[str] = []
    try:
        kept = _latest_that_fit(model, opening, turns, asked)
        answer = model.chat([*opening, *kept, asked], **options)
        if len(kept) < len(turns):
            typer.echo(f"(The context is full, so the first {len(turns) - len(kept)} messages are left out.)", err=True)
        with contextlib.closing(answer):
            shared.print_pieces(_noted(answer, shown))
    except KeyboardInterrupt:
        if not shown:
            return turns
    except ValueError as error:
        print_error(str(error))
        return turns
    return [*kept, asked, {"role": "assistant", "content": "".join(shown)}]


def _latest_that_fit(model: "Model", opening: list[Turn], turns: list[Turn], asked: Turn) -> list[Turn]:
    """Many are left out at once, since each cut has the model read the rest again."""
    most = model.context * (1 - _LEAST_ROOM)
    while turns and len(model.encode_chat([*opening, *turns, asked])) > most:
        turns, most = turns[2:], model.context * _AFTER_CUTTING
    return turns


def _noted(pieces: Iterator[str], shown: list[str]) -> Iterator[str]:
    for piece in pieces:
        shown.append(piece)
        yield piece
