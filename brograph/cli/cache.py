"""`brograph cache`: the folder of compiled kernels and plans."""

import json

import typer

from brograph.cli.arguments import JsonOption
from brograph.cli.output import UserError, size_text
from brograph.compiler.disk_cache import DiskCache
from brograph.compiler.options import CACHE_DIR

app = typer.Typer(help="Describe or empty the kernel cache.", no_args_is_help=True, rich_markup_mode=None)


@app.command()
def info(as_json: JsonOption = False) -> None:
    """Print where the cache is and how much it holds."""
    cache = DiskCache(CACHE_DIR.get())
    entries, size = cache.usage()
    if as_json:
        report = {"folder": str(cache.folder), "entries": entries, "bytes": size, "limit_bytes": cache.limit_bytes}
        typer.echo(json.dumps(report, indent=2))
    else:
        typer.echo(
            f"Folder:  {cache.folder}\nEntries: {entries}\nSize:    {size_text(size)} of {size_text(cache.limit_bytes)}"
        )


@app.command()
def clear() -> None:
    """Remove every entry. Other files in the folder stay."""
    cache = DiskCache(CACHE_DIR.get())
    entries, size = cache.usage()
    cache.clear()
    if left := cache.usage()[0]:
        raise UserError(f"{cache.folder}: {left} entries remain: the folder is not writable, or a process is compiling")
    typer.echo(f"Removed {entries} entries ({size_text(size)}) from {cache.folder}")
