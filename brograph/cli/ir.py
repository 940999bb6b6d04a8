"""`brograph ir`: the IR at any stage of compiling."""

from typing import Annotated

import typer

from brograph.cli.arguments import DimsOption, InputsOption, SourceArgument, listed
from brograph.cli.output import UserError
from brograph.cli.sources import load_graph


def ir(
    source: SourceArgument,
    stage: Annotated[
        str, typer.Option(metavar="STAGE", help="graph, the name of a pass, kernels, llvm or asm.")
    ] = "graph",
    inputs: InputsOption = None,
    dims: DimsOption = None,
) -> None:
    """Print the IR at a stage of compiling."""
    from brograph.frontend.stages import STAGES, stage_text

    if stage not in STAGES:
        raise UserError(f"--stage {stage}: there is no such stage (there are {listed(STAGES)})")
    typer.echo(stage_text(load_graph(source, inputs or (), dims or ()), stage).rstrip("\n"))
