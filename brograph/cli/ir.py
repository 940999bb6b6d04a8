"""`brograph ir`: the IR at any stage of compiling, as text or as a picture."""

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
)
from brograph.cli.output import UserError
from brograph.cli.overwriting import require_safe_outputs
from brograph.cli.sources import load_graph
from brograph.ir.graph import Graph
from brograph.system.files import replacing

_DIFF_COLOURS = {"+": "green", "-": "red", "@": "cyan"}


def ir(
    source: SourceArgument,
    stage: Annotated[
        str | None,
        typer.Option("--stage", metavar="STAGE", help="graph (the default), the name of a pass, kernels, llvm or asm."),
    ] = None,
    inputs: InputsOption = None,
    dims: DimsOption = None,
    matmul_precision: PrecisionOption = None,
    quantize: QuantizeOption = None,
    diff: Annotated[
        bool, typer.Option("--diff", help="Print what each pass changes, or only the pass that --stage names.")
    ] = False,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a page with the kernels, their source and their code.")
    ] = None,
    dot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the kernels, or the graph at --stage, for Graphviz.")
    ] = None,
) -> None:
    """Print the IR at a stage of compiling, or draw it."""
    from brograph.compiler.listing import STAGES, stage_text
    from brograph.debug.dot import stage_dot
    from brograph.debug.html import graph_page
    from brograph.ir.passes.pipeline import PASSES

    if stage is not None and stage not in STAGES:
        raise UserError(f"--stage {stage}: there is no such stage (there are {listed(STAGES)})")
    if diff and stage is not None and stage not in PASSES:
        raise UserError(f"--diff needs a pass as its stage ({listed(PASSES)}) or no stage, but got {stage}")
    with approximating(matmul_precision, quantize):
        graph = load_graph(source, inputs or (), dims or ())
    require_safe_outputs((html, ".html"), (dot, ".dot"))
    if html is not None:
        _write(html, graph_page(graph, source))
    if dot is not None:
        _write(dot, stage_dot(graph, stage or "kernels"))
    if diff:
        _print_diffs(graph, stage)
    elif stage is not None or (html is None and dot is None):
        typer.echo(stage_text(graph, stage or "graph").rstrip("\n"))


def _print_diffs(graph: Graph, stage: str | None) -> None:
    from brograph.debug.diff import pass_diffs

    for name, lines in pass_diffs(graph, stage):
        for line in lines or [f"# {name} changes nothing"]:
            typer.secho(line, fg=_DIFF_COLOURS.get(line[0]))


def _write(path: Path, text: str) -> None:
    with replacing(path) as draft:
        # A file's name need not be valid Unicode.
        draft.write_text(text, "utf-8", "backslashreplace")
