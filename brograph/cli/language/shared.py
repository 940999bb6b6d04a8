"""The options that these commands share, loading their model, and printing its text."""

import contextlib
import sys
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from brograph.cli.output import UserError

if TYPE_CHECKING:
    from brograph.llm import Model

Source = Annotated[
    str,
    typer.Argument(metavar="MODEL", help="A GGUF file, a folder, or on the hub owner/name or owner/name/FILE.gguf."),
]
Adapter = Annotated[str | None, typer.Option(metavar="FOLDER", help="A PEFT LoRA adapter to merge.")]
Ignore = Annotated[list[str] | None, typer.Option(metavar="KEY", help="Run without this setting.")]
Quantize = Annotated[str | None, typer.Option(metavar="FORMAT", help="For float weights, such as q8_0.")]
Context = Annotated[int | None, typer.Option(min=1, help="The most tokens of a prompt and its answer.")]
Int8Activations = Annotated[bool, typer.Option(help="Round activations for quantised products.")]

System = Annotated[str | None, typer.Option(metavar="TEXT", help="A system message for the chat.")]
Stop = Annotated[list[str] | None, typer.Option(metavar="TEXT", help="End before this. May be repeated.")]
MaxTokens = Annotated[int | None, typer.Option("--max-tokens", "-n", min=0, help="The most tokens to make.")]
Temperature = Annotated[float, typer.Option(min=0, help="0 always takes the likeliest token.")]
TopK = Annotated[int | None, typer.Option(min=1, help="Draw among this many tokens.")]
TopP = Annotated[float | None, typer.Option(min=0, max=1, help="Draw among tokens of this much mass.")]
MinP = Annotated[float | None, typer.Option(min=0, max=1, help="Least share of the top probability.")]
RepetitionPenalty = Annotated[float | None, typer.Option(help="Above 1, repeats become less likely.")]
Seed = Annotated[int | None, typer.Option(help="Of the random draws. By default a new one.")]

# The control characters, other than a tab and the end of a line.
_ESCAPES = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\t\n"}


@contextlib.contextmanager
def as_user_errors(command: str, extra: str = "llm") -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise UserError(f"{command} needs the package {error.name}: pip install 'brograph[{extra}]'") from None
    except (ValueError, IndexError, ImportError) as error:
        raise UserError(str(error)) from None


def load(source: str, ignore: list[str] | None, **options: Any) -> "Model":
    from brograph import llm

    return llm.load(source, ignore=ignore or (), **options)


def compile_now(model: "Model") -> None:
    list(model.generate_ids([0], max_tokens=1))


def print_pieces(pieces: Iterable[str]) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    # A model can write anything, and a terminal would obey it. A file or a pipe gets the text as it is.
    escapes = _ESCAPES if sys.stdout.isatty() else {}
    try:
        for piece in pieces:
            print(piece.translate(escapes).encode(encoding, "replace").decode(encoding), end="", flush=True)
    finally:
        print(flush=True)
