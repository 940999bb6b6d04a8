"""`brograph generate`: streams text from a language model."""

import io
import json
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from brograph.cli.language import shared
from brograph.cli.output import UserError

if TYPE_CHECKING:
    from brograph.llm import Generation


def generate(
    source: shared.Source,
    prompt: Annotated[
        str, typer.Argument(metavar="PROMPT", help="What to answer, or with --raw to continue. - reads stdin.")
    ],
    raw: Annotated[bool, typer.Option("--raw", help="Do not use the model's chat template.")] = False,
    system: shared.System = None,
    stop: shared.Stop = None,
    max_tokens: shared.MaxTokens = 256,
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
    as_json: Annotated[bool, typer.Option("--json", help="Print the text and the speeds as JSON, at the end.")] = False,
) -> None:
    """Stream text from a language model, and report its speed on stderr."""
    options: dict[str, Any] = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed, "min_p": min_p}
    options |= {"repetition_penalty": repetition_penalty, "max_tokens": max_tokens, "stop": stop or None}
    with shared.as_user_errors("generate"):
        if prompt == "-":
            # The last line's end belongs to the file, and not to the prompt.
            prompt = io.TextIOWrapper(io.BytesIO(sys.stdin.buffer.read()), "utf-8-sig").read().removesuffix("\n")
        model = shared.load(
            source,
            ignore,
            quantize=quantize,
            context=context,
            int8_activations=int8_activations,
            adapter=adapter,
            parallel=1,
        )
        is_chat = model.has_chat_template and not raw
        if system is not None and not is_chat:
            raise UserError("--system needs a model with a chat template, and cannot go with --raw")
        turns = [{"role": role, "content": text} for role, text in (("system", system), ("user", prompt))]
        generation = model.chat(turns[system is None :], **options) if is_chat else model.generate(prompt, **options)
    # So that the speeds are those of the model.
    shared.compile_now(model)
    waits: list[tuple[float, int]] = []
    if as_json:
        text = "".join(_timed(generation, waits))
        typer.echo(json.dumps({"text": text, **_speeds(generation, waits)}, indent=2))
        return
    shared.print_pieces(_timed(generation, waits))
    speeds = _speeds(generation, waits)
    parts = [f"{name}: {each['tokens']} tokens{_rate(each['tokens_per_second'])}" for name, each in speeds.items()]
    is_full = generation.usage.prompt_tokens + generation.usage.completion_tokens > model.context
    typer.echo("; ".join(parts + ["the context is full"] * is_full).capitalize(), err=True)


def _timed(generation: "Generation[str]", waits: list[tuple[float, int]]) -> Iterator[str]:
    """Notes how long each piece took, without the time spent showing it, and how many tokens there were by then."""
    start = time.perf_counter()
    for piece in generation:
        waits.append((time.perf_counter() - start, generation.usage.completion_tokens))
        yield piece
        start = time.perf_counter()


def _speeds(generation: "Generation[str]", waits: list[tuple[float, int]]) -> dict[str, dict[str, Any]]:
    """The time to the first piece is that of reading the prompt."""
    read, _, made = generation.usage
    later = sum(seconds for seconds, _ in waits[1:])
    return {
        "prompt": {"tokens": read, "tokens_per_second": read / waits[0][0] if waits else None},
        "generated": {"tokens": made, "tokens_per_second": (waits[-1][1] - waits[0][1]) / later if later else None},
    }


def _rate(tokens_per_second: float | None) -> str:
    return "" if tokens_per_second is None else f", {tokens_per_second:.1f} tokens/s"
