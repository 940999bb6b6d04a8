"""The `brograph` command, with a file for each subcommand."""

import sys
from collections.abc import Sequence

import typer

from brograph.cli import cache, check, compile, demo, export, info, ir, profile, run
from brograph.cli.language import chat, generate, serve
from brograph.cli.output import UserError, print_error, warnings_as_text, write_any_text
from brograph.cli.overwriting import noting_reads
from brograph.compiler.options import get_options
from brograph.system.errors import FormatError, cause_of

# Help and usage errors are plain text, in which `int64[batch,seq]` is not taken for markup.
app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command("demo")(demo.demo)
app.command("ir")(ir.ir)
app.command("compile")(compile.compile)
app.command("run")(run.run)
app.command("profile")(profile.profile)
app.command("check")(check.check)
app.command("info")(info.info)
app.add_typer(cache.app, name="cache")
app.command("export")(export.export)
app.command("generate")(generate.generate)
app.command("chat")(chat.chat)
app.command("serve")(serve.serve)


@app.callback(help="A graph-compiling tensor runtime for CPUs.")
def _set_up(context: typer.Context) -> None:
    context.with_resource(noting_reads())
    context.with_resource(warnings_as_text())
    try:
        get_options()  # Refuses a variable with a bad value.
    except ValueError as error:
        raise UserError(str(error)) from None


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs the command and exits. A user's mistake gives one message and status 2, and our own fault a traceback."""
    write_any_text()
    try:
        app(arguments, prog_name="brograph")
    except (UserError, FormatError) as error:
        print_error(str(error))
    except OSError as error:
        print_error(f"{error.filename}: {cause_of(error)}" if error.filename else str(error))
    sys.exit(2)
