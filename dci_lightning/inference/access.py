"""Access control for the page and the API: the API key, cross-site requests and DNS rebinding."""

import base64
import ipaddress
import secrets
from dataclasses import dataclass
from http import HTTPStatus
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from dci_lightning.inference.http_errors import create_error_response

HEALTH_PATH = "/health"


def is_loopback(host: str) -> bool:
    """No name is resolved, as DNS rebinding makes any name resolve to loopback."""
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


@dataclass
class AccessMiddleware:
    """Refuses a request from its headers, before its body is read. `api_key` is empty if none is required."""

    app: ASGIApp
    api_key: str

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = None if scope["type"] == "lifespan" else self._find_refusal(scope)
        await (refusal or self.app)(scope, receive, send)

    def _find_refusal(self, scope: Scope) -> Response | None:
        headers = Headers(scope=scope)
        # A browser sends no credentials to a rebound name, so with a key any name is safe.
        if not self.api_key and not _has_loopback_host(headers):
            message = "Without an API key, the Host header must be localhost or a loopback address."
            return create_error_response(HTTPStatus.FORBIDDEN, message)
        if _is_cross_origin(headers) and not _is_link_to_page(scope, headers):
            return create_error_response(HTTPStatus.FORBIDDEN, "Requests from other sites' pages are refused.")
        if not self.api_key or scope["path"] == HEALTH_PATH:
            return None
        if secrets.compare_digest(_read_credential(headers), self.api_key.encode()):
            return None
        return create_error_response(
            HTTPStatus.UNAUTHORIZED,
            "The API key is missing or incorrect. Send it as a bearer token, or as the password in a browser.",
            {"WWW-Authenticate": 'Basic realm="dci-lightning"'},
        )


def _has_loopback_host(headers: Headers) -> bool:
    try:
        return is_loopback(urlsplit(f"//{headers.get('host', '')}").hostname or "")
    except ValueError:
        return False


def _is_cross_origin(headers: Headers) -> bool:
    """Browsers send Sec-Fetch-Site only to loopback and HTTPS. Other clients send neither header."""
    if "sec-fetch-site" in headers:
        return headers["sec-fetch-site"] not in ("same-origin", "none")
    return "origin" in headers and headers["origin"].partition("://")[2] != headers.get("host")


def _is_link_to_page(scope: Scope, headers: Headers) -> bool:
    return (scope.get("method"), scope["path"], headers.get("sec-fetch-dest")) == ("GET", "/", "document")


def _read_credential(headers: Headers) -> bytes:
    """Return the bearer token, or the password of basic authentication."""
    scheme, _, value = headers.get("authorization", "").partition(" ")
    try:
        if scheme.lower() == "basic":
            return base64.b64decode(value).partition(b":")[2]
    except ValueError:
        return b""
    return value.encode() if scheme.lower() == "bearer" else b""
