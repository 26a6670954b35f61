"""HTTP errors in OpenAI's JSON format."""

from collections.abc import Mapping
from http import HTTPStatus

from starlette.responses import JSONResponse


def create_error_response(status: int, message: str, headers: Mapping[str, str] | None = None) -> JSONResponse:
    error_type = "server_error" if HTTPStatus(status).is_server_error else "invalid_request_error"
    error = {"message": message, "type": error_type, "param": None, "code": HTTPStatus(status).name.lower()}
    return JSONResponse({"error": error}, status, headers)
