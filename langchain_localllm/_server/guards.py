"""The checks of a request's host name, API key, content type, size and upload time."""

import asyncio
import hmac
import ipaddress
import json
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from starlette.exceptions import HTTPException
from starlette.requests import Request

from .shapes import Json

_JSON = "application/json"
# Open requests may together hold this many bodies of the largest size.
_FULL_BODIES = 16
# So much of each body is not counted, so that large uploads cannot lock ordinary requests out.
_FREE_BYTES = 128 << 10


@dataclass
class Guards:
    api_keys: Collection[str] = field(default=(), repr=False)
    hosts: Collection[str] = ()
    """The names that the server answers to, besides "localhost" and any IP address."""
    origins: Collection[str] = ()
    """The sites whose pages a browser lets call the server."""
    max_body_bytes: int = 16 << 20
    upload_timeout: float = 60
    _held_bytes: int = field(default=0, init=False)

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

    def check(self, request: Request) -> str | None:
        """Check the host and the API key. Return that key, or None if the server has none."""
        self.check_host(request)
        if not self.api_keys:
            return None
        scheme, _, sent = request.headers.get("authorization", "").partition(" ")
        found = [
            k for k in self.api_keys if hmac.compare_digest(sent.encode("latin-1"), k.encode())
        ]
        if scheme.lower() != "bearer" or not found:
            raise HTTPException(401, "Send the server's API key as `Authorization: Bearer KEY`.")
        return found[0]

    @asynccontextmanager
    async def body_of(self, request: Request) -> AsyncIterator[Json]:
        """Read a request's JSON body. Its size counts as held until the block ends."""
        # A browser needs a CORS preflight before another site's page may post JSON.
        if request.headers.get("content-type", "").split(";")[0].strip().lower() != _JSON:
            raise HTTPException(415, f"Send the header `Content-Type: {_JSON}`.")
        raw, held = bytearray(), 0
        try:
            try:
                async with asyncio.timeout(self.upload_timeout):
                    async for part in request.stream():
                        raw += part
                        more = max(0, len(raw) - _FREE_BYTES) - held
                        self._check_size(len(raw), more)
                        held, self._held_bytes = held + more, self._held_bytes + more
                body = _parse(raw)
            except TimeoutError:
                problem = f"The body was not complete after {self.upload_timeout:g} seconds."
                raise HTTPException(408, f"{problem} See --upload-timeout.") from None
            finally:
                raw.clear()
            yield body
        finally:
            self._held_bytes -= held

    def _check_size(self, size: int, more_held: int) -> None:
        # Starlette's own `max_body_size` answers in plain text, with no advice.
        if size > self.max_body_bytes:
            raise HTTPException(
                413, f"The body is over {self.max_body_bytes:,} bytes. See --max-body-bytes."
            )
        if self._held_bytes + more_held > _FULL_BODIES * self.max_body_bytes:
            raise HTTPException(429, "The server holds too many large requests. Try again later.")


def _parse(raw: bytearray) -> Json:
    try:
        body = json.loads(raw)
    except (ValueError, RecursionError) as error:
        raise HTTPException(400, f"The body is not JSON: {error}") from None
    if not isinstance(body, dict):
        raise HTTPException(400, "The body must be a JSON object.")
    return body
