"""Renders a chat template. This file is a script, which `chat.py` runs in a process of its own.

Jinja's sandbox keeps a template from Python's objects, but not from taking any amount of time or memory, in more ways
than can be listed. The system's limits on a process cover them all. The request comes on stdin, and the answer is JSON.
"""

import contextlib
import json
import marshal
import resource
import sys
import time
from typing import Any, NoReturn


def render(source: str, variables: dict[str, Any]) -> str:
    """A template gets what transformers gives it, and nothing else."""
    from jinja2 import ext, nodes, sandbox

    class Generation(ext.Extension):
        """The tag that marks an assistant's text, for training."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> nodes.Node:
            next(parser.stream)
            return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))

    def to_json(value: Any, ensure_ascii: Any = False, indent: Any = None, *others: Any, **options: Any) -> str:
        options.update(zip(("separators", "sort_keys"), others, strict=False))
        return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)

    def refuse(message: str) -> NoReturn:
        raise ValueError(message)

    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[ext.loopcontrols, Generation]
    )
    environment.filters["tojson"] = to_json
    environment.globals.update(raise_exception=refuse, strftime_now=lambda format: time.strftime(format))
    return environment.from_string(source).render(variables)


def main() -> None:
    request = marshal.load(sys.stdin.buffer)
    sys.path += request["path"]
    bounds = {resource.RLIMIT_CPU: request["seconds"], resource.RLIMIT_AS: request["bytes"], resource.RLIMIT_CORE: 0}
    for kind, most in bounds.items():
        # Fails where the limit is lower already.
        with contextlib.suppress(ValueError):
            resource.setrlimit(kind, (most, most))
    try:
        text = render(request["source"], request["variables"])
        is_too_long = len(text) > request["characters"]
        answer = {"error": f"it wrote over {request['characters']:,} characters"} if is_too_long else {"text": text}
    except MemoryError:
        answer = {"error": f"it needs over {request['bytes'] >> 20:,} MiB of memory"}
    # A template is a program, and can fail in any way.
    except Exception as error:
        answer = {"error": f"{error!s:.1000}"}
    json.dump(answer, sys.stdout)


if __name__ == "__main__":
    main()
