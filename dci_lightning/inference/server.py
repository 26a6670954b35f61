"""One HTTP server for the page and the API."""

from concurrent.futures import ThreadPoolExecutor

import uvicorn
from fastapi import FastAPI

from dci_lightning.inference.access import HEALTH_PATH, AccessMiddleware
from dci_lightning.inference.api import create_api
from dci_lightning.inference.page import mount_page
from dci_lightning.inference.predictor import Predictor

# An open page keeps a connection that never finishes.
SHUTDOWN_TIMEOUT_SECONDS = 2


def create_server(predictor: Predictor, model_name: str, api_key: str) -> uvicorn.Server:
    # A model is not thread-safe: it keeps the latest images' features, and sets torch's global precision.
    executor = ThreadPoolExecutor(1, "model")
    app = FastAPI(openapi_url=None)

    @app.get(HEALTH_PATH)
    async def get_health() -> dict[str, str]:
        return {"status": "ok"}

    app.mount("/v1", create_api(predictor, executor, model_name))
    mount_page(app, predictor, executor)
    app.add_middleware(AccessMiddleware, api_key)
    # The access log would have the names of uploaded files.
    config = uvicorn.Config(app, log_level="warning", ws="none", timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS)
    return uvicorn.Server(config)
