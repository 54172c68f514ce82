"""Who may call the server: the key, and on loopback the names under which a browser may reach it."""

import hmac
import ipaddress
import re
from collections.abc import Sequence
from dataclasses import dataclass

from starlette.datastructures import Headers

from hf_mod.model.errors import MoDError
from hf_mod.serve.errors import ApiError


@dataclass(frozen=True)
class Access:
    """`host` is the loopback address or name that the server listens on, and None for any other address."""

    host: str | None = "127.0.0.1"
    api_key: str | None = None
    origins: Sequence[str] = ()

    def __post_init__(self) -> None:
        if self.api_key is not None and not (isinstance(self.api_key, str) and re.fullmatch(r"[!-~]+", self.api_key)):
            raise MoDError("The API key must be one or more ASCII characters, with no spaces.")
        for origin in self.origins:
            if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/\s*A-Z]+", origin):
                raise MoDError(f'--allow-origin takes * or an origin such as https://example.com, not "{origin}".')

    def check_site(self, headers: Headers) -> None:
        """A page can make a browser call loopback, directly or by pointing its own name there (DNS rebinding)."""
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        if "*" in self.origins:
            return
        allowed = {self.host, "", *(_name(each.partition("://")[2]) for each in self.origins)}
        if self.host is not None and _name(host) not in allowed and not _is_loopback(_name(host)):
            raise ApiError(403, f'This server does not answer under the Host "{host[:100]}". See --allow-origin.')
        if origin is not None and origin not in self.origins and origin.partition("://")[2] != host:
            raise ApiError(403, f'This server does not answer pages from "{origin[:100]}". See --allow-origin.')

    def check_key(self, headers: Headers) -> None:
        if self.api_key is None:
            return
        scheme, _, given = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(given.strip().encode(), self.api_key.encode()):
            raise ApiError(401, "The API key is missing or wrong. Send it as a bearer token.", "invalid_api_key")


def access_for(host: str, address: str, api_key: str | None, no_api_key: bool, origins: Sequence[str]) -> Access:
    """For a server on this `host`, which resolves to `address`."""
    if no_api_key and api_key is not None:
        raise MoDError("--no-api-key contradicts --api-key or HF_MOD_API_KEY. Give only one.")
    if not _is_loopback(address) and api_key is None and not no_api_key:
        raise MoDError(
            f"Other machines could reach a server on {address}. Set HF_MOD_API_KEY or --api-key, "
            "or give --no-api-key if something else guards it."
        )
    origins = [origins] if isinstance(origins, str) else origins
    return Access(host.lower() if _is_loopback(address) else None, api_key, [each.rstrip("/") for each in origins])


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.rstrip(".") == "localhost"


def _name(authority: str) -> str:
    return re.sub(r":\d*$", "", authority).strip("[]")
