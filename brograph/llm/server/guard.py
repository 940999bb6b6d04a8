"""What a request must pass before it is looked at, and the most time that a client may take."""

import asyncio
import ipaddress
import secrets
import urllib.parse

from fastapi import Request
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from brograph.llm.server.errors import Refusal

# To send its body, or to make room for one piece of the answer.
CLIENT_SECONDS = 30.0


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class Guard:
    def __init__(self, app: ASGIApp, api_key: str | None) -> None:
        self._app, self._api_key = app, api_key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if refusal := self._refusal(Headers(scope=scope), scope["path"]):
            return await refusal.response()(scope, receive, send)
        is_given_up = False

        async def send_in_time(message: Message) -> None:
            nonlocal is_given_up
            try:
                async with asyncio.timeout(CLIENT_SECONDS):
                    await send(message)
            except TimeoutError:
                is_given_up = True
                raise

        try:
            await self._app(scope, receive, send_in_time)
        except Exception:
            # uvicorn closes the connection of an answer that is left unfinished.
            if not is_given_up:
                raise

    def _refusal(self, headers: Headers, path: str) -> Refusal | None:
        # The server has no page of its own, so any that calls it is of another origin.
        if "origin" in headers or headers.get("sec-fetch-site", "none") != "none":
            return Refusal(403, "web pages cannot use this server")
        if self._api_key is None:
            # A page's own name may have been pointed at this machine.
            if not is_loopback(_hostname(headers.get("host", "localhost"))):
                return Refusal(403, "without an API key, this server answers only as localhost or a loopback address")
            return None
        scheme, _, key = headers.get("authorization", "").partition(" ")
        has_key = scheme.lower() == "bearer" and secrets.compare_digest(key.encode("latin-1"), self._api_key.encode())
        if has_key or path == "/health":
            return None
        return Refusal(401, "this server needs its API key, as `Authorization: Bearer KEY`", code="invalid_api_key")


def _hostname(host: str) -> str:
    try:
        return urllib.parse.urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return ""


async def body_of(request: Request, most_bytes: int) -> bytes:
    too_large = Refusal(413, f"the body is larger than the limit of {most_bytes:,} bytes")
    if int(request.headers.get("content-length", 0)) > most_bytes:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(CLIENT_SECONDS):
            async for part in request.stream():
                body += part
                if len(body) > most_bytes:
                    raise too_large
    except TimeoutError:
        raise Refusal(408, f"the body did not arrive within {CLIENT_SECONDS:g} seconds") from None
    return bytes(body)
