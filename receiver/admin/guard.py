"""Who may use the admin listener.

A browser on the operator's machine reaches loopback too, on behalf of any site that it shows. So
without a token the `Host` must be ours, which stops DNS rebinding, and with or without one a change
must come from our own pages, because a browser adds Basic credentials to any site's requests.
"""

import base64
import hmac
from collections.abc import Mapping
from urllib.parse import urlsplit

from litestar.exceptions import NotAuthorizedException, PermissionDeniedException

from receiver.settings.values import is_loopback


def check(method: str, path: str, headers: Mapping[str, str], admin_token: str | None) -> None:
    """Raise 401 or 403 unless the request may go on."""
    if not admin_token:
        if not _names_loopback(headers.get("host", "")):
            raise PermissionDeniedException(
                "The Host header does not name this machine. "
                "Use localhost or 127.0.0.1, or set admin_token."
            )
    elif path != "/metrics" and not _has_token(headers.get("authorization", ""), admin_token):
        raise NotAuthorizedException(
            "Give admin_token as a Bearer token, or as the password with any user name.",
            headers={"WWW-Authenticate": 'Basic realm="receiver", charset="UTF-8"'},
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
    # The browser's own verdict comes first: it also holds behind a proxy that rewrites Host.
    if site := headers.get("sec-fetch-site"):
        return site == "same-origin"
    if origin := headers.get("origin"):
        host = headers.get("host", "")
        return origin in (f"http://{host}", f"https://{host}")
    # No browser posts without either header. This is a program, and one path is meant for those.
    return is_for_programs(path)
