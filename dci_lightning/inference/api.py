"""OpenAI's `/models` and `/chat/completions`, for one model."""

import asyncio
import json
import time
import uuid
from concurrent.futures import Executor
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response

from dci_lightning.inference.chat_request import ChatRequest
from dci_lightning.inference.http_errors import create_error_response
from dci_lightning.inference.predictor import Predictor
from dci_lightning.inference.prompts import Prompt
from dci_lightning.inference.uploads import decode_uploads
from dci_lightning.models.base import Answer
from dci_lightning.utils.errors import UserError

MAX_BODY_BYTES = 64_000_000
# Further requests wait with their bodies unread, which bounds the memory.
MAX_BUFFERED_REQUESTS = 16
BODY_TIMEOUT_SECONDS = 120
# Tokens are not counted, but clients read these fields.
USAGE = {"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0}


def create_api(predictor: Predictor, executor: Executor, model_name: str) -> FastAPI:
    """`executor` runs every call to `predictor`."""
    errors = (HTTPException, UserError, ClientDisconnect, Exception)
    api = FastAPI(openapi_url=None, exception_handlers=dict.fromkeys(errors, _handle_error))
    model = {"id": model_name, "object": "model", "created": int(time.time()), "owned_by": "dci-lightning"}
    buffer_slots, model_lock = asyncio.Semaphore(MAX_BUFFERED_REQUESTS), asyncio.Lock()

    def compute_answer(images: list[bytes], prompt: Prompt) -> Answer:
        return predictor.ask(decode_uploads(predictor, images), prompt.question, list(prompt.letters))

    @api.get("/models")
    async def list_models() -> Response:
        return JSONResponse({"object": "list", "data": [model]})

    @api.post("/chat/completions")
    async def complete_chat(request: Request) -> Response:
        _check_body_size(int(request.headers.get("content-length", 0)))
        async with buffer_slots:
            chat = ChatRequest.from_json(await _read_body(request))
            prompt, images = chat.read_prompt(), chat.read_images()
            async with model_lock:
                # Clients retry after a timeout, so a slow model would fall behind on abandoned requests.
                if await request.is_disconnected():
                    raise ClientDisconnect
                answer = await asyncio.wrap_future(executor.submit(compute_answer, images, prompt))
        return _create_response(chat, prompt, answer, model_name)

    return api


def _check_body_size(byte_count: int) -> None:
    if byte_count > MAX_BODY_BYTES:
        message = f"The request body is over the limit of {MAX_BODY_BYTES:,} bytes."
        raise HTTPException(HTTPStatus.CONTENT_TOO_LARGE, message)


async def _read_body(request: Request) -> bytearray:
    """Starlette's own size limit responds in plain text."""
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_TIMEOUT_SECONDS):
            async for chunk in request.stream():
                body += chunk
                _check_body_size(len(body))
    except TimeoutError:
        message = f"The request body did not arrive within {BODY_TIMEOUT_SECONDS} seconds."
        raise HTTPException(HTTPStatus.REQUEST_TIMEOUT, message) from None
    return body


async def _handle_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return create_error_response(error.status_code, error.detail, error.headers)
    if isinstance(error, UserError | ClientDisconnect):
        return create_error_response(HTTPStatus.BAD_REQUEST, str(error))
    return create_error_response(
        HTTPStatus.INTERNAL_SERVER_ERROR, "The request failed. The server's log has the cause."
    )


def _create_response(chat: ChatRequest, prompt: Prompt, answer: Answer, model_name: str) -> Response:
    # The reason is not in `content`, where a harness could score it as an answer.
    message = {
        "role": "assistant",
        "content": prompt.letters.get(answer.answer, answer.answer),
        "refusal": None if answer.answer else answer.reason,
    }
    header = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": model_name}
    details = answer.to_dict() | {"question": prompt.question}
    if not chat.stream:
        choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": "stop"}
        return JSONResponse(header | details | {"object": "chat.completion", "choices": [choice], "usage": USAGE})
    chunks: list[dict[str, Any]] = [
        {"choices": [{"index": 0, "delta": message, "finish_reason": None}]},
        {"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]},
    ]
    if chat.stream_options and chat.stream_options.include_usage:
        chunks.append({"choices": [], "usage": USAGE})
    events = [*(json.dumps(header | details | {"object": "chat.completion.chunk"} | c) for c in chunks), "[DONE]"]
    return Response("".join(f"data: {event}\n\n" for event in events), media_type="text/event-stream")
