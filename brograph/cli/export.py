"""`brograph export`: an artifact to files for a C program."""

import re
from pathlib import Path
from typing import Annotated

import typer

from brograph.cli.arguments import parse_target_option
from brograph.cli.output import UserError, say, size_text
from brograph.cli.overwriting import require_safe_outputs
from brograph.formats.bgx.container import Artifact


def export(
    file: Annotated[Path, typer.Argument(metavar="FILE.bgx", help="The artifact.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="The folder to write into.")],
    name: Annotated[
        str | None,
        typer.Option(
            "--name", metavar="NAME", help="Names the files and starts every C name. By default, the artifact's."
        ),
    ] = None,
    target: Annotated[
        str | None, typer.Option("--target", metavar="TARGET", help="The CPU. By default, the artifact's first.")
    ] = None,
) -> None:
    """Write a C header, an object file and the weights, for use without Python."""
    from brograph.export import export as write_files, exported_paths
    from brograph.export.interface import identifier

    if name is not None and not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII):
        raise UserError(f"--name {name}: must be a letter followed by letters, digits and underscores")
    artifact = Artifact.open(file)
    chosen = parse_target_option(target or next((each.target for each in artifact.manifest.native), "host"))
    prefix = name or identifier(file.stem).rstrip("_")
    require_safe_outputs(*((path, path.suffix) for path in exported_paths(output, prefix)))
    for path in write_files(artifact, output, prefix, chosen):
        say(f"Wrote {path} ({size_text(path.stat().st_size)})")
