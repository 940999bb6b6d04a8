"""`brograph compile`: a source to an artifact."""

from pathlib import Path
from typing import Annotated

import typer

from brograph.cli.arguments import (
    DimsOption,
    InputsOption,
    PrecisionOption,
    QuantizeOption,
    SourceArgument,
    approximating,
    listed,
    parse_target_option,
)
from brograph.cli.output import UserError, say, size_text
from brograph.cli.overwriting import require_safe_outputs
from brograph.cli.sources import load_program
from brograph.compiler.options import TARGET
from brograph.formats.bgx.container import is_artifact
from brograph.formats.bgx.manifest import NotSavable


def compile(
    source: SourceArgument,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE.bgx", help="The artifact to write.")],
    targets: Annotated[
        list[str] | None,
        typer.Option(
            "--target",
            metavar="TARGET",
            help="host, x86-64-v2, x86-64-v3, x86-64-v4 or aarch64, perhaps with features (x86-64-v4+avx512vnni), "
            "and for another system after linux/, macos/ or windows/. "
            "May be repeated: the weights are packed for the first.",
        ),
    ] = None,
    inputs: InputsOption = None,
    dims: DimsOption = None,
    matmul_precision: PrecisionOption = None,
    quantize: QuantizeOption = None,
) -> None:
    """Compile ahead of time, into one file that holds the code and the weights."""
    names = list(dict.fromkeys(parse_target_option(name).spelling for name in targets or [TARGET.get()]))
    with approximating(matmul_precision, quantize):
        program = load_program(source, inputs or (), dims or (), native=False)
    # An artifact may be compiled again in place, which loses nothing.
    require_safe_outputs((output, ".bgx"), may_replace=source if is_artifact(source) else None)
    try:
        program.save(output, targets=names)
    except NotSavable as error:
        raise UserError(f"{source}: {error}") from None
    say(f"Wrote {output} ({size_text(output.stat().st_size)}) for {listed(names)}.")
