"""Who may use the dashboard.

Any site that an operator visits can make the browser send requests here. Two rules stop that:

- Without a token, the `Host` header must name this machine. This defeats DNS rebinding.
- A change must come from the dashboard's own pages, with or without a token, because a browser adds
  its cookies and Basic credentials to other sites' requests too.
"""

import base64
import hmac
from collections.abc import Mapping
from typing import Literal
from urllib.parse import urlsplit

from litestar.exceptions import NotAuthorizedException, PermissionDeniedException

from receiver.util.loopback import is_loopback

# The sidecar's admin listener, `app.dashboard` and `app.unguarded_dashboard`.
Place = Literal["listener", "mounted", "behind sign-in"]

# Sent with every answer.
HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


def check(
    method: str, path: str, headers: Mapping[str, str], admin_token: str | None, place: Place
) -> None:
    """Raise 401 or 403 unless the request may go on."""
    if place == "behind sign-in":
        pass
    elif admin_token:
        if path != "/metrics" and not _has_token(headers.get("authorization", ""), admin_token):
            raise NotAuthorizedException(
                "Give admin_token as a Bearer token, or as the password with any user name.",
                headers={"WWW-Authenticate": 'Basic realm="receiver", charset="UTF-8"'},
            )
    elif place == "mounted":  # whoever reaches the host can send any Host header
        raise PermissionDeniedException(
            "This dashboard needs a token. Set RECEIVER_ADMIN_TOKEN, or admin_token in "
            "receiver.toml, and restart. A host with its own sign-in mounts "
            "app.unguarded_dashboard instead."
        )
    elif not _names_loopback(headers.get("host", "")):
        raise PermissionDeniedException(
            "The Host header does not name this machine. "
            "Use localhost or 127.0.0.1, or set admin_token."
        )
    if method not in ("GET", "HEAD") and not _is_same_origin(path, headers):
        raise PermissionDeniedException("A change must come from the dashboard's own pages.")


def is_for_programs(path: str) -> bool:
    """Whether a route takes and gives JSON, and is no page."""
    return path in ("/push-configs", "/api") or path.startswith("/api/")


def _names_loopback(host: str) -> bool:
    try:
        return is_loopback(urlsplit(f"//{host}").hostname or "")
    except ValueError:
        return False


def _has_token(authorization: str, admin_token: str) -> bool:
    scheme, _, credential = authorization.partition(" ")
    given = credential.strip().encode("latin-1")
    if scheme.lower() == "basic":
        try:
            given = base64.b64decode(given).partition(b":")[2]
        except ValueError:
            return False
    elif scheme.lower() != "bearer":
        return False
    return hmac.compare_digest(given, admin_token.encode())


def _is_same_origin(path: str, headers: Mapping[str, str]) -> bool:
    # Prefer Sec-Fetch-Site, which is also right behind a proxy that rewrites Host.
    if site := headers.get("sec-fetch-site"):
        return site == "same-origin"
    if origin := headers.get("origin"):
        host = headers.get("host", "")
        return origin in (f"http://{host}", f"https://{host}")
    # A browser always sends one of the two headers with a POST, so this is a program.
    return is_for_programs(path)
