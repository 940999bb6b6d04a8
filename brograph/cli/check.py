"""`brograph check`: compiled against eager."""

import json
from pathlib import Path
from typing import Annotated

import typer

from brograph.cli.arguments import DimsOption, InputsOption, JsonOption, SourceArgument
from brograph.cli.overwriting import require_safe_outputs
from brograph.cli.run import write_npz
from brograph.cli.sources import load_call, users_code
from brograph.ir.node import Array


def check(
    source: SourceArgument,
    inputs: InputsOption = None,
    dims: DimsOption = None,
    save: Annotated[
        Path | None,
        typer.Option(metavar="FILE.npz", help="Write the inputs, and what each kernel stores, compiled and eager."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Compare compiled with eager, and name the first pass or kernel that differs or makes a NaN.

    Inputs that no file gives are random. The exit status is 1 if something differs.
    """
    from brograph.debug import check as checker

    program, arrays = load_call(source, inputs or (), dims or (), make_up=True)
    require_safe_outputs((save, ".npz"))
    kept: dict[str, Array] = {}
    with users_code(source):
        report = checker.check(program, *arrays, keep=None if save is None else kept)
    if save is not None:
        write_npz(save, kept)
    typer.echo(json.dumps(report.as_json(), indent=2) if as_json else str(report))
    if not report.agrees:
        raise typer.Exit(1)
