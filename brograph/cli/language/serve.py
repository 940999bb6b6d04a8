"""`brograph serve`: a language model behind OpenAI's protocol."""

import logging
from pathlib import Path
from typing import Annotated

import typer

from brograph.cli.language import shared
from brograph.cli.output import UserError
from brograph.system.errors import printable


def serve(
    source: shared.Source,
    host: Annotated[str, typer.Option(help="Where to listen. Beyond loopback it needs a key.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any that is free.")] = 8000,
    api_key: Annotated[
        str | None, typer.Option(metavar="KEY", envvar="BROGRAPH_API_KEY", help="What clients must send.")
    ] = None,
    parallel: Annotated[int, typer.Option(min=1, help="The most generations that run at once.")] = 8,
    queue: Annotated[int, typer.Option(min=0, help="The most that wait. Others get a 429.")] = 64,
    adapter: shared.Adapter = None,
    ignore: shared.Ignore = None,
    quantize: shared.Quantize = None,
    context: shared.Context = None,
    int8_activations: shared.Int8Activations = True,
) -> None:
    """Answer OpenAI's completions and chat completions with a language model."""
    if api_key is not None and (not api_key or api_key != api_key.strip()):
        raise UserError("--api-key cannot be empty, or start or end with white space")
    with shared.as_user_errors("serve", "serve"):
        from brograph.llm.server import app, listening

        with listening.bound(host, port, api_key is not None) as listener:
            options = {"quantize": quantize, "context": context, "int8_activations": int8_activations}
            model = shared.load(source, ignore, adapter=adapter, parallel=parallel, **options)
            # A tokenizer that cannot be read is an error now, and not at each request.
            model.encode("")
            shared.compile_now(model)
            # Clients are not told where the file lies.
            name = Path(source).resolve().name.removesuffix(".gguf") if Path(source).expanduser().exists() else source
            app.log.addHandler(logging.StreamHandler())
            app.log.setLevel(logging.INFO)
            ready = f"Serving {printable(name)} at {listening.url_of(listener)}"
            routes = app.create_app(model, name, api_key, parallel + queue)
            listening.run(routes, listener, lambda: typer.echo(ready, err=True))
