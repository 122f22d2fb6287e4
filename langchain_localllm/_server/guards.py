"""The checks of a request's host name, API key, content type and size."""

import hmac
import ipaddress
import json
from collections.abc import Collection
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.exceptions import HTTPException
from starlette.requests import Request

from .shapes import Json

_JSON = "application/json"


@dataclass(frozen=True)
class Guards:
    api_key: str | None
    hosts: Collection[str]
    """The names that the server answers to, besides "localhost" and any IP address."""
    max_body_bytes: int

    def check_host(self, request: Request) -> None:
        """Refuse unknown host names, through which a web page could reach us by DNS rebinding."""
        host = request.headers.get("host", "")
        try:
            host = urlsplit(f"//{host}").hostname or ""
            if host not in ("localhost", *(name.lower() for name in self.hosts)):
                ipaddress.ip_address(host)
        except ValueError:
            advice = f"Start the server with --allow-host {host:.100}."
            raise HTTPException(403, f"This host's name is not allowed. {advice}") from None

    def check(self, request: Request) -> None:
        self.check_host(request)
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        if self.api_key and not (
            scheme.lower() == "bearer"
            and hmac.compare_digest(key.encode("latin-1"), self.api_key.encode())
        ):
            raise HTTPException(401, "Send the server's API key as `Authorization: Bearer KEY`.")

    async def body_of(self, request: Request) -> Json:
        """Check a request, and return its JSON body."""
        self.check(request)
        # A browser needs a CORS preflight before another site's page may post JSON.
        if request.headers.get("content-type", "").split(";")[0].strip().lower() != _JSON:
            raise HTTPException(415, f"Send the header `Content-Type: {_JSON}`.")
        raw = bytearray()  # Starlette's `max_body_size` answers in plain text, with no advice.
        async for part in request.stream():
            raw += part
            if len(raw) > self.max_body_bytes:
                raise HTTPException(
                    413, f"The body is over {self.max_body_bytes:,} bytes. See --max-body-bytes."
                )
        try:
            body = json.loads(raw)
        except (ValueError, RecursionError) as error:
            raise HTTPException(400, f"The body is not JSON: {error}") from None
        if not isinstance(body, dict):
            raise HTTPException(400, "The body must be a JSON object.")
        return body
