"""Renders a chat template. This file is a script, which `rendering.py` runs in a process of its own.

Jinja's sandbox keeps a template from Python's objects, but not from taking any amount of time or memory, in more ways
than can be listed. The system's limits on a process cover them all. Requests come on stdin, and each answer is
a line of JSON.
"""

import contextlib
import ctypes
import faulthandler
import functools
import json
import marshal
import math
import signal
import sys
import time
from collections.abc import Iterator
from typing import Any, NoReturn

if sys.platform != "win32":
    import resource


@functools.lru_cache(4)
def compiled(source: str) -> Any:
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
    return environment.from_string(source)


if sys.platform == "win32":
    _kernel32 = ctypes.WinDLL("kernel32")
    _kernel32.CreateJobObjectW.restype = ctypes.c_void_p
    _job = ctypes.c_void_p(_kernel32.CreateJobObjectW(None, None))
    _EXTENDED_LIMITS, _LIMIT_PROCESS_MEMORY = 9, 0x100

    @contextlib.contextmanager
    def limited(seconds: int, size: int) -> Iterator[None]:
        # The words of `JOBOBJECT_EXTENDED_LIMIT_INFORMATION`.
        limits = (ctypes.c_uint64 * 18)()
        limits[2], limits[14] = _LIMIT_PROCESS_MEMORY, size
        _kernel32.SetInformationJobObject(_job, _EXTENDED_LIMITS, limits, ctypes.sizeof(limits))
        _kernel32.AssignProcessToJobObject(_job, ctypes.c_void_p(-1))
        # A job's limit on time is checked only now and then. This watchdog needs no GIL.
        faulthandler.dump_traceback_later(seconds, exit=True)
        yield
        faulthandler.cancel_dump_traceback_later()

else:

    @contextlib.contextmanager
    def limited(seconds: int, size: int) -> Iterator[None]:
        # The parent may have ignored it, and it is what ends a template that computes for too long.
        signal.signal(signal.SIGXCPU, signal.SIG_DFL)
        end = math.ceil(time.process_time()) + seconds
        for kind, most in {resource.RLIMIT_CPU: end, resource.RLIMIT_AS: size, resource.RLIMIT_CORE: 0}.items():
            # Fails where the hard limit is lower already.
            with contextlib.suppress(ValueError):
                resource.setrlimit(kind, (most, resource.getrlimit(kind)[1]))
        yield


def answer_to(request: dict[str, Any]) -> dict[str, str]:
    try:
        with limited(request["seconds"], request["bytes"]):
            text = compiled(request["source"]).render(request["variables"])
        is_too_long = len(text) > request["characters"]
        return {"error": f"it wrote over {request['characters']:,} characters"} if is_too_long else {"text": text}
    except MemoryError:
        return {"error": f"it needs over {request['bytes'] >> 20:,} MiB of memory"}
    # A template is a program, and can fail in any way.
    except Exception as error:
        return {"error": f"{error!s:.1000}"}


def main() -> None:
    sys.path += sys.argv[1:]
    compiled("")  # Importing Jinja is no part of a template's time.
    with contextlib.suppress(EOFError):
        while True:
            print(json.dumps(answer_to(marshal.load(sys.stdin.buffer))), flush=True)


if __name__ == "__main__":
    main()
