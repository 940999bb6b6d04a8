"""The routes. Each generation is read by a thread of its own, which never waits for the client."""

import asyncio
import json
import logging
import time
import traceback
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from brograph.llm.generation import Generation
from brograph.llm.model import Model
from brograph.llm.server.answers import Answer, ChatAnswer, Json, TextAnswer
from brograph.llm.server.errors import Refusal, json_response
from brograph.llm.server.guard import Guard, body_of
from brograph.llm.server.requests import Asking, ChatAsking, TextAsking

log = logging.getLogger("brograph.serve")
_LEAST_BODY_BYTES = 2**20
_BODY_BYTES_PER_TOKEN = 64


def create_app(model: Model, name: str, api_key: str | None, places: int) -> Guard:
    """`places` is the most generations that may be running or waiting."""
    app, service = FastAPI(openapi_url=None, redirect_slashes=False), _Service(model, name, places)
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "brograph"}

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        return Refusal(error.status_code, f"{error.detail}: {request.method} {request.url.path:.100}").response()

    @app.get("/health")
    async def health() -> Response:
        return json_response({"status": "ok"})

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [card]})

    @app.get("/v1/models/{wanted:path}")
    async def one_model(wanted: str) -> Response:
        missing = Refusal(404, f"this server has only the model {name}", "model", "model_not_found")
        return json_response(card) if wanted == name else missing.response()

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await service.respond(request, TextAsking, TextAnswer)

    @app.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return await service.respond(request, ChatAsking, ChatAnswer)

    return Guard(app, api_key)


class _Service:
    """Its own state is touched only by the event loop."""

    def __init__(self, model: Model, name: str, places: int) -> None:
        self._model, self._name, self._places, self._taken = model, name, places, 0
        self._most_bytes = max(_LEAST_BODY_BYTES, _BODY_BYTES_PER_TOKEN * model.context)
        self._threads = ThreadPoolExecutor(places, "brograph-reader")
        # The loop holds its tasks only weakly.
        self._watchers: set[asyncio.Task[None]] = set()

    async def respond(self, request: Request, kind: type[Asking], make_answer: Callable[..., Answer]) -> Response:
        try:
            asking = kind.parse(await body_of(request, self._most_bytes))
            generations, answer = await self._prepared(asking, make_answer)
        except Exception as error:
            return _refusal(error).response()
        chunks: asyncio.Queue[Json | None] | None = asyncio.Queue() if asking.stream else None
        reading = self._start_reading(generations, answer, chunks)
        self._watchers.add(watcher := asyncio.create_task(_close_on_leaving(request, generations)))
        watcher.add_done_callback(self._watchers.discard)
        if chunks is not None:
            reading.add_done_callback(lambda _: chunks.put_nowait(None))
            events = _events(answer, reading, chunks)
            return StreamingResponse(events, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})
        try:
            return json_response(await asyncio.to_thread(answer.whole, _texts(await reading)))
        except Refusal as refusal:
            return refusal.response()

    async def _prepared(
        self, asking: Asking, make_answer: Callable[..., Answer]
    ) -> tuple[list[Generation[str]], Answer]:
        """Takes a place for each generation, and runs the template and the tokenizer away from the loop."""
        if (count := asking.choices) > self._places:
            raise Refusal(400, f"n and prompt ask for {count} choices, but the limit is {self._places}", "n")
        if self._taken + count > self._places:
            raise Refusal(
                429, f"the queue is full: {self._taken} generations are running or waiting", code="queue_full"
            )

        def prepare() -> tuple[list[Generation[str]], Answer]:
            generations = asking.generations(self._model)
            return generations, make_answer(self._model, self._name, asking, generations)

        self._taken += count
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, prepare)
        except BaseException:
            self._taken -= count
            raise

    def _start_reading(
        self, generations: Sequence[Generation[str]], answer: Answer, chunks: asyncio.Queue[Json | None] | None
    ) -> asyncio.Future[list[Any]]:
        """Gives the text of each, or its refusal, and frees their places."""
        loop, start = asyncio.get_running_loop(), time.perf_counter()

        def emit(chunk: Json | None) -> None:
            if chunk is not None and chunks is not None:
                loop.call_soon_threadsafe(chunks.put_nowait, chunk)

        def read(index: int, generation: Generation[str]) -> str | Refusal:
            try:
                return "".join(generation) if chunks is None else _stream(index, generation, answer, emit)
            except Exception as error:
                _close(generations)
                return _refusal(error)

        def finish(_: object) -> None:
            self._taken -= len(generations)
            usage, reasons = answer.usage(), ", ".join(str(each.finish_reason) for each in generations)
            counts = usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"], usage["completion_tokens"]
            log.info(
                "%d tokens read (%d cached), %d made, in %.2f s: %s", *counts, time.perf_counter() - start, reasons
            )

        reading = asyncio.gather(*(loop.run_in_executor(self._threads, read, *each) for each in enumerate(generations)))
        reading.add_done_callback(finish)
        return reading


def _stream(index: int, generation: Generation[str], answer: Answer, emit: Callable[[Json | None], None]) -> str:
    emit(answer.first_chunk(index))
    shown = 0
    for text in generation:
        emit(answer.chunk(index, text, generation.logprobs[shown:], is_last=False))
        shown = len(generation.logprobs)
    if generation.finish_reason != "cancelled":
        emit(answer.chunk(index, "", generation.logprobs[shown:], is_last=True))
    return ""


async def _events(
    answer: Answer, reading: asyncio.Future[list[Any]], chunks: asyncio.Queue[Json | None]
) -> AsyncIterator[str]:
    while (chunk := await chunks.get()) is not None:
        yield _event(chunk)
    try:
        _texts(reading.result())
    except Refusal as refusal:
        yield _event(refusal.body)
        return
    yield (_event(last) if (last := answer.last_chunk()) else "") + "data: [DONE]\n\n"


def _event(body: Json) -> str:
    return f"data: {json.dumps(body)}\n\n"


def _texts(results: list[Any]) -> list[str]:
    if refusals := [each for each in results if isinstance(each, Refusal)]:
        raise refusals[0]
    return results


async def _close_on_leaving(request: Request, generations: Sequence[Generation[str]]) -> None:
    """uvicorn reports a disconnect when the client has gone, and also when the answer is complete."""
    while (await request.receive())["type"] != "http.disconnect":
        pass
    _close(generations)


def _close(generations: Sequence[Generation[str]]) -> None:
    for generation in generations:
        generation.close()


def _refusal(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, ValueError | TypeError | IndexError | ClientDisconnect):
        message = str(error).removeprefix("generate: ").removeprefix("chat: ")
        return Refusal(400, message, code="context_length_exceeded" if "the context holds" in message else None)
    # Its message may quote the prompt.
    log.error("%s in\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))
    return Refusal(500, f"the server failed with {type(error).__name__}")
