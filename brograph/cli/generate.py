"""`brograph generate`: streams text from a language model."""

import io
import json
import sys
import time
from collections.abc import Iterable, Iterator
from typing import Annotated, Any

import typer

from brograph.cli.output import UserError

# The control characters, other than a tab and the end of a line.
_ESCAPES = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\t\n"}


def generate(
    source: Annotated[
        str,
        typer.Argument(
            metavar="MODEL", help="A GGUF file, a folder, or on the hub owner/name or owner/name/FILE.gguf."
        ),
    ],
    prompt: Annotated[
        str, typer.Argument(metavar="PROMPT", help="What to answer, or with --raw to continue. - reads stdin.")
    ],
    raw: Annotated[bool, typer.Option("--raw", help="Do not use the model's chat template.")] = False,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system message for the chat.")] = None,
    stop: Annotated[list[str] | None, typer.Option(metavar="TEXT", help="End before this. May be repeated.")] = None,
    max_tokens: Annotated[int, typer.Option("--max-tokens", "-n", min=0, help="The most tokens to make.")] = 256,
    temperature: Annotated[float, typer.Option(min=0, help="0 always takes the likeliest token.")] = 0.0,
    top_k: Annotated[int | None, typer.Option(min=1, help="Draw among this many tokens.")] = None,
    top_p: Annotated[float | None, typer.Option(min=0, max=1, help="Draw among tokens of this much mass.")] = None,
    min_p: Annotated[float | None, typer.Option(min=0, max=1, help="Least share of the top probability.")] = None,
    repetition_penalty: Annotated[float | None, typer.Option(help="Above 1, repeats become less likely.")] = None,
    seed: Annotated[int | None, typer.Option(help="Of the random draws. By default a new one.")] = None,
    adapter: Annotated[str | None, typer.Option(metavar="FOLDER", help="A PEFT LoRA adapter to merge.")] = None,
    ignore: Annotated[list[str] | None, typer.Option(metavar="KEY", help="Run without this setting.")] = None,
    quantize: Annotated[str | None, typer.Option(metavar="FORMAT", help="For float weights, such as q8_0.")] = None,
    context: Annotated[int | None, typer.Option(min=1, help="The most tokens that the cache holds.")] = None,
    int8_activations: Annotated[bool, typer.Option(help="Round activations for quantised products.")] = True,
    as_json: Annotated[bool, typer.Option("--json", help="Print the text and the speeds as JSON, at the end.")] = False,
) -> None:
    """Stream text from a language model, and report its speed on stderr."""
    try:
        from brograph import llm
        from brograph.llm.model import stream_text
    except ModuleNotFoundError as error:
        raise UserError(f"generate needs the package {error.name}: pip install 'brograph[llm]'") from None
    sampling: dict[str, Any] = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
    sampling |= {"min_p": min_p, "repetition_penalty": repetition_penalty}
    try:
        if prompt == "-":
            # The last line's end belongs to the file, and not to the prompt.
            prompt = io.TextIOWrapper(io.BytesIO(sys.stdin.buffer.read()), "utf-8-sig").read().removesuffix("\n")
        model = llm.load(
            source,
            quantize=quantize,
            context=context,
            int8_activations=int8_activations,
            adapter=adapter,
            ignore=ignore or (),
        )
        is_chat = model.has_chat_template and not raw
        if system is not None and not is_chat:
            raise UserError("--system needs a model with a chat template, and cannot go with --raw")
        turns = [{"role": role, "content": text} for role, text in (("system", system), ("user", prompt))]
        ids = model.encode_chat(turns[system is None :]) if is_chat else model.encode(prompt)
        options = {"max_tokens": max_tokens, "stop": stop or None, **sampling}
        seconds: list[float] = []
        pieces = stream_text(model, ids, () if is_chat else ids, options, lambda tokens: _timed(tokens, seconds))
    except (ValueError, IndexError, ImportError) as error:
        raise UserError(str(error)) from None
    # Compiles, so that the speeds are those of the model.
    list(model.generate_ids(ids[:1], max_tokens=min(max_tokens, 1), **sampling))
    if as_json:
        text = "".join(pieces)
        typer.echo(json.dumps({"text": text, **_speeds(len(ids), seconds)}, indent=2))
        return
    _print(pieces)
    speeds = _speeds(len(ids), seconds)
    parts = [f"{name}: {each['tokens']} tokens{_rate(each['tokens_per_second'])}" for name, each in speeds.items()]
    is_full = len(ids) + len(seconds) > model.context
    typer.echo("; ".join(parts + ["the context is full"] * is_full).capitalize(), err=True)


def _timed(tokens: Iterator[int], seconds: list[float]) -> Iterator[int]:
    """Notes how long each token took, without the time spent showing it."""
    start = time.perf_counter()
    for token in tokens:
        seconds.append(time.perf_counter() - start)
        yield token
        start = time.perf_counter()


def _speeds(prompt_tokens: int, seconds: list[float]) -> dict[str, dict[str, Any]]:
    """The time to the first token is that of reading the prompt."""
    later = seconds[1:]
    return {
        "prompt": {"tokens": prompt_tokens, "tokens_per_second": prompt_tokens / seconds[0] if seconds else None},
        "generated": {"tokens": len(seconds), "tokens_per_second": len(later) / sum(later) if later else None},
    }


def _rate(tokens_per_second: float | None) -> str:
    return "" if tokens_per_second is None else f", {tokens_per_second:.1f} tokens/s"


def _print(pieces: Iterable[str]) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    # A model can write anything, and a terminal would obey it. A file or a pipe gets the text as it is.
    escapes = _ESCAPES if sys.stdout.isatty() else {}
    try:
        for piece in pieces:
            print(piece.translate(escapes).encode(encoding, "replace").decode(encoding), end="", flush=True)
    finally:
        print(flush=True)
