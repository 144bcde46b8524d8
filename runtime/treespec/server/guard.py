"""Who may call. A web page can reach loopback too, by its own origin or by a name that it points there."""

import ipaddress
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from treespec.errors import TreespecError
from treespec.server.errors import Refusal, error_response

_LOOPBACK = ("localhost", "127.0.0.1", "::1")


@dataclass(frozen=True)
class Access:
    key: str | None
    hosts: frozenset[str]
    origins: list[str]

    @classmethod
    def of(cls, host: str, key: str | None, hosts: Sequence[str], origins: Sequence[str]) -> "Access":
        """For a server that listens on `host`."""
        if key is not None and not (key.isascii() and key.isprintable() and key and key == key.strip()):
            raise TreespecError("The API key must be printable ASCII, with no space around it. Choose another.")
        if key is None and not _is_loopback(host):
            raise TreespecError(
                f"Other machines can reach {host or 'that address'}, so it needs a key. Pass --api-key."
            )
        origins = [origin.lower().rstrip("/") for origin in origins]
        for origin in origins:
            if origin not in ("*", "null") and ("://" not in origin or origin.count("/") != 2):
                raise TreespecError(f"{origin} is no origin. Write it like http://localhost:3000.")
        names = {_name_in(name) or name for name in hosts} | ({host.lower()} - {"", "0.0.0.0", "::"})
        return cls(key, frozenset({*_LOOPBACK, *names}), origins)


@dataclass
class _Guard:
    app: ASGIApp
    access: Access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self.refusal(scope, Headers(scope=scope)) if scope["type"] == "http" else None
        await (error_response(refusal) if refusal else self.app)(scope, receive, send)

    def refusal(self, scope: Scope, headers: Headers) -> Refusal | None:
        raise NotImplementedError


class HeaderGuard(_Guard):
    def refusal(self, scope: Scope, headers: Headers) -> Refusal | None:
        host, (address, _) = headers.get("host", ""), scope["server"]
        if _name_in(host) not in {*self.access.hosts, address} and "*" not in self.access.hosts:
            return Refusal(403, f"The Host {host!r:.80} is not this server's. Allow it with --allow-host.", "bad_host")
        for origin in headers.getlist("origin"):
            if (
                origin.lower() not in (f"http://{host.lower()}", *self.access.origins)
                and "*" not in self.access.origins
            ):
                return Refusal(
                    403, f"The Origin {origin!r:.80} is foreign. Allow it with --allow-origin.", "bad_origin"
                )
        return None


class KeyGuard(_Guard):
    def refusal(self, scope: Scope, headers: Headers) -> Refusal | None:
        if self.access.key is None or scope["path"] == "/health":
            return None
        scheme, _, key = headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and secrets.compare_digest(key.strip().encode(), self.access.key.encode()):
            return None
        return Refusal(
            401, "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`.", "invalid_api_key"
        )


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _name_in(host: str) -> str | None:
    """Without its port."""
    try:
        parts = urlsplit(f"//{host}")
        return parts.hostname if parts.netloc == host and "@" not in host else None
    except ValueError:
        return None
