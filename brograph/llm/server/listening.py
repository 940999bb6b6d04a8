"""The socket, and the server's life from ready to drained."""

import contextlib
import errno
import os
import signal
import socket
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import uvicorn

from brograph.llm.server.guard import Guard, is_loopback


@contextlib.contextmanager
def bound(host: str, port: int, has_key: bool) -> Iterator[socket.socket]:
    """A socket that does not listen yet, so that a port in use is found before a model is loaded."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    except (OSError, UnicodeError) as error:
        raise ValueError(f"cannot listen on {host!r}: {error}") from None
    if not has_key and not is_loopback(str(address[0])):
        raise ValueError(f"other machines can reach {host}, so it needs --api-key or BROGRAPH_API_KEY")
    with socket.socket(family, kind, protocol) as listener:
        # On Windows, SO_REUSEADDR would share a port that is in use.
        listener.setsockopt(socket.SOL_SOCKET, getattr(socket, "SO_EXCLUSIVEADDRUSE", socket.SO_REUSEADDR), 1)
        try:
            listener.bind(address)
        except OSError as error:
            cause = "it is in use" if error.errno == errno.EADDRINUSE else error.strerror
            raise ValueError(f"cannot listen on {host}, port {port}: {cause}") from None
        yield listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"


class Server(uvicorn.Server):
    """On SIGTERM or Ctrl-C it takes no new request, and returns when those that it has are answered."""

    def __init__(self, app: Guard) -> None:
        # The access log would show query strings, and a proxy's headers are not to be trusted.
        quiet: dict[str, Any] = {"log_level": "error", "access_log": False, "proxy_headers": False}
        super().__init__(uvicorn.Config(app, lifespan="off", ws="none", server_header=False, **quiet))

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if self.should_exit and sig == signal.SIGINT:
            # Nothing is left to save, and the threads that are computing cannot be cancelled.
            signal.signal(sig, signal.SIG_DFL)
            signal.raise_signal(sig)
        self.should_exit = True
        os.write(2, b"Finishing the open requests. Ctrl-C ends them.\n")


def run(app: Guard, listener: socket.socket, announce: Callable[[], object]) -> None:
    server = Server(app)
    # For a signal that comes before uvicorn has installed the same handler.
    signal.signal(signal.SIGTERM, server.handle_exit)
    listener.listen()
    announce()
    server.run([listener])
