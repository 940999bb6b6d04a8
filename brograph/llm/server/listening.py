"""The socket, and the server's life from ready to drained."""

import contextlib
import signal
import socket
from collections.abc import Iterator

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
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            listener.bind(address)
        except OSError as error:
            raise ValueError(f"cannot listen on {host}, port {port}: {error.strerror}") from None
        yield listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"


def server_for(app: Guard) -> uvicorn.Server:
    # The access log would show query strings, and a proxy's headers are not to be trusted.
    quiet = {"log_level": "error", "access_log": False, "proxy_headers": False, "server_header": False}
    return uvicorn.Server(uvicorn.Config(app, lifespan="off", ws="none", **quiet))  # type: ignore[arg-type]


def run(app: Guard, listener: socket.socket) -> None:
    """Until SIGTERM or Ctrl-C. It then takes no new request, and returns when those that it has are answered."""
    server = server_for(app)
    # uvicorn raises the signal again when it is done. This handler also serves until it has installed its own.
    signal.signal(signal.SIGTERM, server.handle_exit)
    server.run([listener])
